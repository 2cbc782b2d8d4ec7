"""`einsum`: any number of operands, contracted two at a time."""

import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from .api import linear_epilogue, matmul, rename_operands
from .backends.emulator import EMULATOR
from .calling.arguments import Arguments
from .calling.borrowing import shape_of, viewed
from .calling.dispatch import call_named
from .compilable import compilable
from .component import Role
from .lang import dtypes
from .lang.dtypes import FLOATS, FP8, DType, boolean, f32, i32
from .lang.functions import promote
from .lang.graph import Graph
from .layouts import Layout
from .memo import memoised
from .planning.contraction import Contraction
from .planning.spec import Spec, named_dtype
from .planning.subscripts import Subscripts, from_sublists, parsed
from .planning.tracing import symbolic

Step = tuple[int, int, Contraction]  # two arrays leave the list, and their product joins its end


@attrs.frozen
class _One(Layout):
    """What a lone operand is multiplied by."""

    dtype: DType

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    def element(self) -> Any:
        return np.ones((), self.dtype)


@attrs.frozen
class _Cast:
    part: DType

    def __call__(self, x: Any) -> Any:
        return x.astype(dtypes.like(x.dtype, promote(self.part, f32) if dtypes.is_complex(x.dtype) else self.part))


@compilable
def einsum(
    subscripts: Any,
    *arrays: Any,
    alpha: Any = 1,
    beta: Any = 0,
    out: Any = None,
    stream: Any = None,
    optimize: Any = True,
    **fields: Any,
) -> Any:
    """A sum of products over named axes, with the subscripts of `numpy.einsum` and the fields of `matmul`.

    Arrays beyond the subscripts are the epilogue's operands. The epilogue gets `alpha * sum + beta * out`.
    NumPy's other form, `einsum(a, [0, 1], b, [1, 2], [0, 2])`, has no place for those. `optimize` has no effect.
    """
    if not isinstance(subscripts, str):
        subscripts, arrays = from_sublists((subscripts, *arrays))
    is_plain = type(alpha) is type(beta) is int and alpha == 1 and not beta
    if is_plain and not fields and out is stream is None and len(arrays) < 3:
        return call_named(subscripts, arrays, _one_call)
    count = _count(subscripts, arrays, fields.get("epilogue"))
    linear = None if is_plain else linear_epilogue(alpha, beta, fields.get("epilogue"))
    if beta and (out is None or isinstance(out, tuple)):
        raise ValueError("beta scales what out holds, so it needs an out, of one array")
    operands, others = list(arrays[:count]), arrays[count:]
    if count != 2 and (paired := [x for x in ("transform_a", "transform_b") if fields.get(x) is not None]):
        raise ValueError(f"{paired[0]} is for one of two operands, but the subscripts name {count}")
    if count != 2 and fields.get("operator") is not None and not getattr(fields["operator"], "is_product", True):
        raise ValueError(f"{type(fields['operator']).__name__} takes two operands, but the subscripts name {count}")

    *earlier, (i, j, form) = _steps(subscripts, tuple(map(shape_of, operands)) if count > 2 else ())
    operands += [_One(_part_type(operands[0]))] if count == 1 else []
    shared = _earlier_fields(operands, fields) if earlier else {}
    for first, second, inner in earlier:
        operands.append(matmul(operands[first], operands[second], stream=stream, form=inner, **shared))
        del operands[second], operands[first]
    if alpha != 1 or beta:
        fields["epilogue"] = linear
        try:
            return matmul(
                operands[i], operands[j], out if beta else 0, *others, out=out, stream=stream, form=form, **fields
            )
        except (TypeError, ValueError) as error:
            rename_operands(error, "out")
            raise
    return matmul(operands[i], operands[j], *others, out=out, stream=stream, form=form, **fields)


def _count(subscripts: str, arrays: Sequence[Any], epilogue: Any) -> int:
    """How many of the arrays are operands."""
    count = len(parsed(subscripts).operands)
    if len(arrays) < count or (len(arrays) > count and epilogue is None):
        raise ValueError(f"the subscripts {subscripts!r:.80} name {count} operands, but {len(arrays)} were given")
    return count


def _one_call(subscripts: str, arrays: Sequence[Any]) -> tuple[Any, Any, tuple[()], dict[str, Any]]:
    """The factors and the fields, for one operand or two and nothing else."""
    a, b = arrays if _count(subscripts, arrays, None) == 2 else (arrays[0], _One(_part_type(arrays[0])))
    return a, b, (), {"form": _steps(subscripts, ())[0][2]}


def _part_type(x: Any) -> DType:
    """A layout's is found by tracing it."""
    if hasattr(x := viewed(x), "dtype") and not isinstance(x, Layout):
        return dtypes.part(named_dtype(x.dtype, "an operand"))
    arguments = Arguments.of(x, x, (), {}, None).checked()
    arguments = arguments.outlined(EMULATOR) if arguments.home().device is None else arguments
    return dtypes.part(symbolic(Graph(), arguments.slotted(itertools.count()).values["a"], Role.ARRAY).dtype)


def _earlier_fields(operands: Sequence[Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Partial results have the type of all the operands together, so that the order of the steps cannot matter."""
    parts, spec = set(map(_part_type, operands)), Spec(out_dtype=fields.get("out_dtype"))
    common = promote(*parts, *[i32] * (parts == {boolean} and spec.counts_booleans))
    shared: dict[str, Any] = {name: fields[name] for name in ("operator", "precision", "workspace") if name in fields}
    if parts - {common, *FLOATS}:  # they would wrap, or give or-and
        shared |= dict.fromkeys(("transform_a", "transform_b"), _Cast(common))
    return shared | ({"epilogue": _Cast(common)} if len(parts) > 1 and common in FLOATS and common not in FP8 else {})


@memoised
def _steps(text: str, shapes: Sequence[tuple[int, ...]]) -> list[Step]:
    subscripts = parsed(text)
    if len(subscripts.operands) <= 2:
        return [(0, 1, Contraction(attrs.evolve(subscripts, operands=(*subscripts.operands, "")[:2])))]
    import opt_einsum  # it is slow to import

    (*terms, result), _ = subscripts.resolved(shapes)
    path, _ = opt_einsum.contract_path(f"{','.join(terms)}->{result}", *shapes, shapes=True)
    steps = []
    while len(terms) > 1:  # the path may end by taking all that are left at once
        i, j = sorted(path.pop(0))[:2] if path and len(path[0]) == 2 else (0, 1)
        right, left = terms.pop(j), terms.pop(i)
        kept = "".join(x for x in dict.fromkeys(left + right) if x in "".join([*terms, result])) if terms else result
        steps.append((i, j, Contraction(Subscripts((left, right), kept))))
        terms.append(kept)
    return steps
