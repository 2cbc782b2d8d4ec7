"""The test matrix of GemmKernels.jl (Faingnaert, Besard and De Sutter), and the cases that it leaves out.

Its inputs are positive and its tolerance is 3%. Here they are signed, and each element must be within the rounding that
its types explain. A seeded sample of each group runs, or with `--whole-matrix` all of it; on the emulator, up to 256^3.
"""

import itertools
import math
import random

import attrs
import ml_dtypes
import numpy as np

import flexgemm as fg
from flexgemm.backends import device_for_host_arrays
from flexgemm.epilogues import Bias
from flexgemm.lang.dtypes import c32, part
from flexgemm.layouts import Diagonal, Dual, Interleaved, Padded, Planar

from .support import precise

TRANSPOSES = ("NN", "NT", "TN", "TT")
SAMPLE = 6  # from each group


@attrs.frozen
class Case:
    """`D = alpha * A @ B + beta * C`, column-major."""

    kind: str
    inputs: object
    outputs: object
    shape: tuple
    transposes: str
    alpha: float = 1
    beta: float = 1
    schedule: fg.Schedule = attrs.Factory(fg.Schedule)

    def __str__(self):
        chosen = (x for x in attrs.astuple(self.schedule, recurse=False) if x is not None)
        types = np.dtype(self.inputs), np.dtype(self.outputs)
        return "-".join(map(str, (self.kind, *types, *self.shape, self.transposes, self.alpha, self.beta, *chosen)))


def grid(kind, types, shapes, transposes=TRANSPOSES, factors=((1, 1),), schedules=(None,)):
    choices = itertools.product(types, shapes, transposes, factors, schedules)
    return [Case(kind, *pair, shape, order, *both, how or fg.Schedule()) for pair, shape, order, both, how in choices]


def cubes(*sizes):
    return [(n, n, n) for n in sizes]


def blocks(core, tiles, warps, stages=(None,)):
    return [
        fg.Schedule(core=core, tile=tile, warps=grid, stages=count, swap=False)
        for tile, grid, count in itertools.product(tiles, warps, stages)
    ]


# Their three WMMA shapes have no counterpart, so the tensor cores' two instructions and the padded layout stand in.
# Their single-stage and pipelined kernels become two and three stages, and their scalar shapes, grids of warps.
TENSOR = [None, fg.Schedule(core="mma"), fg.Schedule(core="mma", shared=Padded())]
BLOCKS = [
    (m, n, k) for m, n in [(64, 64), (64, 128), (128, 64), (128, 128), (64, 256), (256, 64)] for k in (16, 32, 64)
]
WARPS = [(1, 4), (4, 1), (2, 2), (2, 4), (4, 2), (4, 4)]
FOUR, SCALED = [*cubes(128, 256), (256, 256, 128), (128, 128, 256)], [(2, 3)]
HALF, SINGLE, RAGGED = [("f2", "f4")], [("f4", "f4")], [(1, 1, 1), (33, 7, 130), (129, 65, 31), (0, 5, 5), (5, 5, 0)]
SCALAR = [*HALF, *SINGLE, ("f4", "f8"), *((x, x) for x in ("f8", "i2", "i4", "i8"))]
RANDOM = [(0.37, 0.81)]

GROUPS = {
    "scalar types": grid("plain", SCALAR, cubes(128, 256, 2048), TRANSPOSES, SCALED, [fg.Schedule(core="scalar")]),
    "scalar shapes": grid("plain", SINGLE, cubes(128), TRANSPOSES, SCALED, blocks("scalar", [(128, 64, 32)], WARPS)),
    "tropical": grid("tropical", SINGLE, FOUR),
    "tensor cores": grid("plain", HALF, [*FOUR, *cubes(2048)], TRANSPOSES, SCALED, TENSOR),
    "half results": grid(
        "plain", [("f2", "f2")], [*cubes(256, 512, 2048), (512, 512, 256), (256, 256, 512)], TRANSPOSES, SCALED, TENSOR
    ),
    "parameters": grid("plain", HALF, cubes(256), TRANSPOSES, [(2, 3), (2, 0)], blocks("mma", BLOCKS, WARPS, (2, 3))),
    "bias": grid("bias", HALF, cubes(128, 256, 4096), schedules=TENSOR),
    "diagonal": grid("diagonal", HALF, cubes(128, 256, 4096), ("NN", "NT")),
    "complex": grid("interleaved", [(c32, "c8")], cubes(128, 256, 2048), schedules=TENSOR),
    "dual": grid("dual", HALF, cubes(128, 256, 2048), schedules=TENSOR),
    **{
        f"BLAS {inputs} {outputs}": grid(
            "blas", [(inputs, outputs)], itertools.product((10, d, 1000), repeat=3), factors=RANDOM
        )
        for inputs, outputs, d in [("f2", "f2", 256), ("f2", "f4", 128), ("f4", "f4", 128)]
    },
    # What it does not test.
    "zero factors": grid("blas", [*HALF, *SINGLE], RAGGED, factors=[(0, 3), (2, 0), (0, 0)]),
    **{f"ragged {kind}": grid(kind, HALF, RAGGED) for kind in ("bias", "dual", "strided", "shifted")},
    "ragged tropical": grid("tropical", SINGLE, RAGGED),
    "ragged complex": grid("conjugated", [(c32, "c8"), ("c8", "c8"), ("c16", "c16")], RAGGED, factors=[(2 - 1j, 3j)]),
    "tile orders": grid(
        "plain", HALF, [(330, 200, 40)], schedules=[fg.Schedule(tile=(64, 32, 32), band=n) for n in (1, 2, 4, 7)]
    ),
}


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        largest, chosen = (256 if device_for_host_arrays().in_host_memory else 4096) ** 3, []
        for name, group in GROUPS.items():
            cases = [case for case in group if math.prod(case.shape) <= largest]
            whole = metafunc.config.getoption("--whole-matrix") or len(cases) <= SAMPLE
            chosen += cases if whole else random.Random(name).sample(cases, SAMPLE)
        metafunc.parametrize("case", chosen, ids=str)


def draw(rng, shape, dtype, transposed=False):
    """Signed floats, or integers of the whole range, whose products wrap."""
    dtype = np.dtype(dtype)
    if dtype.kind == "i":
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    else:
        real, imag = rng.uniform(-1, 1, (2, *shape))
        values = (real if part(dtype) == dtype else real + 1j * imag).astype(dtype)
    return np.asarray(values, order="C" if transposed else "F")


def assert_close(result, case, terms, *addends):
    """`result` is the sum of the products in `terms` and of `addends`, but for its rounding and that of a long sum."""
    if result.dtype.kind == "i":
        return np.testing.assert_array_equal(
            result, sum(np.einsum("ik,kj", x, y) for x, y in terms) + sum(addends), strict=True
        )
    expected = sum(precise(x) @ precise(y) for x, y in terms) + sum(map(precise, addends))
    size = sum(abs(precise(x)) @ abs(precise(y)) for x, y in terms) + sum(abs(precise(x)) for x in addends)
    summed_in = "f8" if part(np.dtype(case.inputs)) == "f8" else "f4"
    bound = (
        ml_dtypes.finfo(part(result.dtype)).eps / 2 * abs(expected)
        + 8 * np.finfo(summed_in).eps * size
        + 2**-25 * (result.dtype == "f2")
    )
    assert result.dtype == case.outputs and result.shape == expected.shape
    assert (abs(precise(result) - expected) <= bound).all()


def scaled(factor, x):
    return factor * (x if x.dtype.kind == "i" else precise(x))


def test_case(case, rng):
    (m, n, k), alpha, beta, kind = case.shape, case.alpha, case.beta, case.kind
    (a, da), (b, db) = (
        [draw(rng, shape, case.inputs, order == "T") for _ in range(2)]
        for shape, order in zip([(m, k), (k, n)], case.transposes, strict=True)
    )
    c, dc, d, dd = (draw(rng, (m, n), case.outputs) for _ in range(4))

    def gemm(a, b, c=c, out=d, **fields):
        return fg.gemm(a, b, c, alpha=alpha, beta=beta, out=out, schedule=case.schedule, **fields)

    match kind:
        case "plain":
            assert_close(gemm(a, b), case, [(scaled(alpha, a), b)], scaled(beta, c))
        case "blas":  # in place; what a zero factor leaves out may be NaN
            result = gemm(a if alpha else a * np.nan, b, c.copy() if beta else c * np.nan, None)
            assert_close(result, case, [(scaled(alpha, a), b)], scaled(beta, c))
        case "tropical":
            fg.matmul(a, b, c, operator=fg.operators.MaxPlus(), epilogue=np.maximum, out=d)
            np.testing.assert_array_equal(d, np.maximum(c, (a[:, :, None] + b).max(1, initial=-np.inf)))
        case "bias":
            bias = draw(rng, (n,), case.outputs)
            assert_close(gemm(a, b, epilogue=Bias(bias)), case, [(a, b)], c, bias)
        case "diagonal":
            assert_close(gemm(Diagonal(a[0]), b), case, [(np.diag(a[0]), b)], c)
        case "interleaved":
            gemm(*(Interleaved(x[..., None].view(part(x.dtype))) for x in (a, b, c, d)))
            assert_close(d, case, [(a, b)], c)
        case "conjugated":
            real, imag = np.moveaxis(b[..., None].view(part(b.dtype)), -1, 0)
            result = gemm(a, Planar(real, imag), transform_a=np.conj)
            assert_close(result, case, [(alpha * precise(a).conj(), b)], scaled(beta, c))
        case "dual":
            gemm(Dual(a, da), Dual(b, db), Dual(c, dc), Dual(d, dd))
            assert_close(d, case, [(a, b)], c)
            assert_close(dd, case, [(a, db), (da, b)], dc)
        case "strided":
            left, right = a.repeat(2, 1)[::-1, ::2], b.repeat(3, 0)[1::3]
            assert_close(gemm(left, right, out=d.repeat(2, 0)[::2]), case, [(a[::-1], b)], c)
        case "shifted":  # transforms that make something of a zero
            result = gemm(a, b, transform_a=lambda x: x + 1, transform_b=lambda x: 1 - x * x)
            assert_close(result, case, [(a + 1, (1 - np.float32(b) ** 2).astype(b.dtype))], c)


def test_every_schedule_in_the_matrix_is_legal():
    x = np.zeros((256, 256), "f2")
    for schedule in {case.schedule for cases in GROUPS.values() for case in cases}:
        assert fg.Gemm(schedule=schedule).plan(x, x, arch="sm_90a").schedule.stages >= 2
