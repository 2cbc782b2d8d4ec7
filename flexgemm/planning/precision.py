"""How the ordinary product is computed, at the precision that a spec asks for. docs/precision.md has the table."""

import math

import attrs

from ..backends import Rates, Target
from ..kernels.schedule import Schedule
from ..lang import dtypes
from ..lang.dtypes import BYTES, COMPLEX, FP8, HALVES, PARTS, bf16, f32, f64, i32, tf32
from ..lang.symbol import Symbol
from ..operators import Operator, Ozaki, Product, Promoted, ScaledSplit, Split, Types
from ..operators.interleaved import InterleavedProduct
from ..operators.ozaki import MAX_DEPTH
from .factors import Factors, k_block, rows_by_k
from .forms import Member
from .scheduling.fitting import PACKED_DEPTH, THIN, is_split_in_loop
from .spec import Spec

# The terms, and the least of M and N, from which splitting repays its launches and its passes over the operands.
SPLIT_FROM = 2**25, 96
INTERLEAVED_SPLIT_FROM = 2**27, 96  # the alternative is then one launch, which loads less for each term
SCALED_SPLIT_FROM = 2**32, 512
GROUP_SPLIT_FROM = 2**26  # terms. A group's operands are split as they are gathered
# As `THIN`: for a batch of pairs, and for one product whose planes would not stay in L2.
THIN_COMPLEX, THIN_UNCACHED, CACHED = 90, 80, 2**22
SPLIT_CAPABILITIES = 80, 90  # consumer GPUs' tensor cores never repay it
DOUBLE_SHARE, BYTE_SHARE = 0.88, 0.72  # of their peaks, that products of float64 and of int8 reach
OZAKI_OPERAND, OZAKI_RESULT, OZAKI_LAUNCHES = 1.1e-11, 6e-12, 4e-5  # seconds: for an element of each, and in all
FEW = 2**20  # results, under which the vendor's library cuts K up, and so has shorter sums than one thread's
# The K past which sums are taken in two levels. For 16-bit floats, the tensor cores' truncation would then show.
LONG = {f32: 64, f64: 1024, tf32: 1024, **dict.fromkeys(HALVES, 2**17)}
LONG_SPLIT, LONG_DOUBLE = 2**13, 2**17  # the K past which the second level is compensated: `Split`'s, and float64's
BROAD, RUN = 2**17, 256  # from so many results of float64, the vendor's first level has at least so many terms


def member(results: float, terms: float) -> Member:
    """The form for the products of a group that has so many in all."""
    return Member(bool(results < FEW), bool(terms >= GROUP_SPLIT_FROM and terms >= 100 * results))


def with_method(spec: Spec, plain: Factors, target: Target, *, dense: bool) -> Factors:
    """With the operator and the types that do the work. `dense` says that no element is absent."""
    if type(plain.operator) is not Product:
        return plain
    factors = _unscaled(plain) if dense and not plain.matrices.slices else plain
    a, b = (dtypes.part(x.dtype) for x in (factors.a, factors.b))
    operator, types = factors.operator, factors.types
    interleaved = dense and _is_interleaved(spec, factors, types)
    along_k = spec.schedule.core != "scalar" and not plain.matrices.slices  # as tiles of fp8 and tf32 must run
    if a in FP8 and b in FP8 and target.capability >= 89 and along_k:
        types = attrs.evolve(types, factor=a)
        operator = operator if spec.precision == "native" else Promoted()
    elif types.factor == f32 and spec.precision == "tf32" and along_k:
        types = attrs.evolve(types, factor=tf32)
        operator = Promoted() if _has_few_results(factors) and factors.sizes[2] > LONG[tf32] else operator
    elif types.factor in HALVES and spec.precision != "native" and factors.sizes[2] > LONG[types.factor]:
        operator = Promoted()
    elif types.factor in (f32, f64) and spec.precision != "native":
        operator = (
            _single(spec, factors, target, interleaved) if types.factor == f32 else _double(spec, factors, target.rates)
        )
        types = operator.types(f64, f64) if isinstance(operator, Ozaki) else types
    if interleaved and type(operator) in (Product, Promoted) and types.factor != tf32:
        operator = InterleavedProduct(operator)
    scales = [x for x in factors.scales if x is not None]
    if any(map(k_block, scales)) or (scales and types.accumulator == i32 and factors.sizes[2] > 2**15):  # it might wrap
        operator, types = Promoted(), Types(types.factor, f32, f32, partial=types.accumulator)
    return attrs.evolve(factors, operator=operator, types=types)


def _unscaled(plain: Factors) -> Factors:
    """If the operands are narrow numbers times scales that are constant over stages: those, with the scales apart."""
    (a, a_scale), (b, b_scale) = _scale_apart(plain.a, 0), _scale_apart(plain.b, 1)
    if (a_scale is None and b_scale is None) or a.dtype in PARTS or b.dtype in PARTS:
        return plain
    if plain.matrices.groups is not None and a_scale is not None and k_block(a_scale):  # their tiles must be aligned
        return plain
    types = plain.operator.types(a.dtype, b.dtype)
    if plain.types.accumulator != f32 or not (types.factor in HALVES or (a.dtype in BYTES and b.dtype in BYTES)):
        return plain
    return attrs.evolve(plain, a=a, b=b, types=types, scales=(a_scale, b_scale))


def _scale_apart(x: Symbol, side: int) -> tuple[Symbol, Symbol | None]:
    """bfloat16 keeps its scales, for its sums might overflow without them."""
    graph, product = x.graph, x.graph.nodes[x.node]
    for values, scale in (product.args, product.args[::-1]) if product.op == "multiply" and x.size else ():
        cast, scales = graph.nodes[values], rows_by_k(Symbol(graph, scale, x.shape), side)
        if (
            cast.op == "cast"
            and x.dtype == f32
            and graph.nodes[cast.args[0]].dtype != bf16
            and k_block(scales) % 32 == 0
        ):
            return Symbol(graph, cast.args[0], x.shape), scales
    return x, None


def _splits(schedule: Schedule, pays: bool) -> bool:
    """A schedule decides, if it names a core or forbids packing."""
    return schedule.core in ("wgmma", "mma") if schedule.core else pays and schedule.pack is not False


def _single(spec: Spec, factors: Factors, target: Target, interleaved: bool) -> Operator:
    (m, n, k), count, capability = factors.sizes, math.prod(factors.batch), target.capability
    batched = THIN_COMPLEX if len(factors.sums) > 1 else THIN
    thin = m * n < (m + n) * (batched if count > 1 else THIN_UNCACHED * ((m + n) * k > CACHED))
    terms = 0 if thin else count * m * n * k * sum(map(len, factors.sums))
    split_from = INTERLEAVED_SPLIT_FROM if interleaved and spec.schedule.tile is None else SPLIT_FROM
    pays, scaling_pays = (
        terms >= least and min(m, n) >= size and k >= PACKED_DEPTH and capability in SPLIT_CAPABILITIES
        for least, size in (split_from, SCALED_SPLIT_FROM)
    )
    may_fit = spec.schedule.core or not spec.schedule.given  # a plan's own schedule must give the same method
    if may_fit and factors.a.dtype == factors.b.dtype == f32 and not factors.matrices.slices:
        is_fitted = factors.matrices.groups is None and is_split_in_loop(factors.sizes, count, target)
        pays = pays or (is_fitted and capability in SPLIT_CAPABILITIES)
    if group := factors.matrices.member:
        pays, scaling_pays = group.repays_splitting and capability in SPLIT_CAPABILITIES, False
    if not _splits(spec.schedule, pays):
        return _multiply_add(factors)
    # Rows' scales will not do for a tangent, which has its own, nor for groups along K.
    duals = any(dtypes.is_dual(x.dtype) for x in (factors.a, factors.b))
    scaled = spec.precision == "high" and not (duals or group or factors.matrices.slices) and (scaling_pays or not pays)
    return (ScaledSplit if scaled else Split)(compensated=_has_few_results(factors) and k > LONG_SPLIT)


def _double(spec: Spec, factors: Factors, rates: Rates) -> Operator:
    m, n, k = factors.sizes
    is_whole = not (factors.matrices.slices or factors.matrices.member)
    if spec.precision != "highest" and k <= MAX_DEPTH and len(factors.sums) == 1 and is_whole:
        double, byte = 2e-12 / (DOUBLE_SHARE * rates.dmma), 1e-12 / (BYTE_SHARE * rates.wgmma)  # seconds a term
        saved = m * n * k * (double - Ozaki().moduli * byte) - (m + n) * k * OZAKI_OPERAND - m * n * OZAKI_RESULT
        if _splits(spec.schedule, math.prod(factors.batch) * saved > OZAKI_LAUNCHES):
            return Ozaki()
    return _multiply_add(factors)


def _is_interleaved(spec: Spec, factors: Factors, types: Types) -> bool:
    """Whether both are arrays of the complex type that is summed, which a core can then take as they lie.

    For complex128, `InterleavedProduct` is scheduled only on the tensor cores.
    """
    if types.factor not in (f32, f64) or (types.factor == f64 and spec.schedule.core == "scalar"):
        return False
    views = (
        x.graph.formula(x).view(x.shape) if x.dtype == COMPLEX[types.factor] else None for x in (factors.a, factors.b)
    )
    return all(view is not None and view.size > 0 and 1 in view.strides[-2:] for view in views)


def _multiply_add(factors: Factors) -> Operator:
    """A part of a complex sum has twice the terms, and the vendor keeps them apart."""
    k, dtype = factors.sizes[2], factors.types.factor
    if not _has_few_results(factors) or k <= LONG[f32 if len(factors.sums) > 1 else dtype]:
        return Product()
    if dtype == f32 or k > LONG_DOUBLE:
        return Promoted(compensated=True)
    is_broad = len(factors.sums) == 1 and not factors.matrices.member and math.prod(factors.sizes[:2]) >= BROAD
    return Promoted(length=RUN * is_broad)


def _has_few_results(factors: Factors) -> bool:
    m, n, _ = factors.sizes
    if factors.matrices.member:
        return factors.matrices.member.has_few_results
    return math.prod(factors.batch) * m * n < FEW or min(m, n) <= 16
