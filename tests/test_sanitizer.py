"""A small, checked call for every family of kernels, and the same calls under NVIDIA's compute-sanitizer."""

import functools
import itertools
import shutil
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp

import flexgemm as fg
from flexgemm.layouts import Gather, Im2col, Scaled, Scatter, Triangular
from flexgemm.operators import MinPlus

from .sparse_support import assert_product, checked, drawn, with_rows
from .support import assert_same, e4m3, exact, small


def product(rng, shape=(136, 200, 328), dtype="f2", batch=(), wrap=lambda a, b: (a, b), **fields):
    (m, n, k), spec = shape, fg.Gemm(**fields)
    a, b = wrap(small(rng, (*batch, m, k), dtype), small(rng, (*batch, k, n), dtype))
    results, expected = spec(a, b), spec.reference(a, b)
    for pair in zip(results, expected, strict=True) if isinstance(results, tuple) else [(results, expected)]:
        assert_same(*pair)


def scheduled(*arguments, **fields):
    return lambda rng: product(rng, *arguments, schedule=fg.Schedule(**fields))


def plain(*arguments, **fields):
    return lambda rng: product(rng, *arguments, **fields)


def with_operands(rng):
    a, b, c, bias = (small(rng, shape) for shape in ((136, 72), (72, 200), (136, 200), 200))
    assert_same(fg.matmul(a, b, c, bias, epilogue=lambda acc, c, bias: acc + c + bias), exact(a, b) + c + bias)


def grouped(rng, dtype):
    sizes = [(5, 40, 7), (70, 72, 136), (0, 8, 2), (136, 128, 64)]
    lefts, rights = ([small(rng, x[at : at + 2], dtype) for x in sizes] for at in (0, 1))
    for result, a, b in zip(fg.grouped_matmul(lefts, rights), lefts, rights, strict=True):
        assert_same(result, exact(a, b))


def experts(rng, core):
    x, w, rows, out = small(rng, (50, 64)), small(rng, (3, 64, 72)), rng.integers(0, 50, 90), np.zeros((50, 72), "f4")
    fg.ragged_matmul(Gather(x, rows), w, [70, 0, 20], out=Scatter(out, rows, np.add), schedule=fg.Schedule(core=core))
    assert_same(out, np.eye(50)[rows].T @ np.concatenate([exact(x[rows[:70]], w[0]), exact(x[rows[70:]], w[2])]))
    assert_same(fg.ragged_matmul(x.T, x, [30, 20], schedule=fg.Schedule(core=core))[1], exact(x[30:].T, x[30:]))


def contraction(rng):
    a, b = small(rng, (8, 24, 16)), small(rng, (24, 5, 8))
    assert_same(fg.einsum("akb,kcd->cadb", a, b), np.einsum("akb,kcd->cadb", a, b))


def convolution(rng):
    filters, unfolded = small(rng, (16, 72)), Im2col(small(rng, (8, 9, 9)), 3, padding=1)
    assert_same(fg.matmul(filters, unfolded), fg.Gemm().reference(filters, unfolded))


def rows_of_every_size(rng):
    checked(with_rows(rng, [2, 12, 40, 150, 600], 600), with_rows(rng, [3] * 20 + [40] * 580, 2**17), method="rows")


def light_rows(rng):
    for length in (3, 10):  # each has its own merge
        checked(with_rows(rng, [length] * 40, 60), with_rows(rng, [4] * 60, 50), method="rows")


def sparse_formats(rng):
    a = drawn(rng, (40, 40), 0.1)
    checked(a.tocoo(), a.tocsc(), mask=a, deterministic=True)
    assert_product(fg.SparsePlan(a, a)(a, a), a, a)


def tiles(rng):
    a = sp.block_diag([drawn(rng, (20, 20), density) for density in (0.9, 0.05)], format="csr")
    checked(a, a, method="tiles")
    assert_product(fg.spgemm(fg.Tiled(a), fg.Tiled(a)).tocsr(), a, a)
    assert_product(fg.SparsePlan(a, a, method="tiles")(a, a), a, a)


def sparse_times_dense(rng):
    a, b = with_rows(rng, [0, 3, 300, 9], 400), rng.standard_normal((400, 40))
    for _ in range(2):  # a warm call has another check
        np.testing.assert_allclose(fg.matmul(a, b), a @ b, atol=1e-12)


def block_scaled(a, b):
    return Scaled(a, np.full((136, 2), 2, "f4"), block=(1, 128)), Scaled(b, np.ones((2, 2), "f4"), block=(128, 128))


ODD = 67, 45, 131
DENSE = {
    "wgmma": scheduled(core="wgmma", tile=(128, 128, 64), stages=3),
    "ping-pong": scheduled((520, 264, 136), pingpong=True, tile=(64, 64, 64)),
    "multicast": scheduled(cluster=(2, 2), tile=(128, 64, 64)),
    "split K": scheduled(split=2),
    "stream K": scheduled((136, 200, 1096), stream=1),
    "mma": scheduled(core="mma"),
    "packed": scheduled(ODD, core="wgmma"),
    "gathered": scheduled(ODD, pack=False),
    "dmma by TMA": scheduled((72, 80, 136), "f8", core="dmma", loop="specialised"),
    "dmma": scheduled(ODD, "f8", core="dmma", loop="multistage"),
    "scalar": scheduled(ODD, "i4"),
}
NUMBERS = {
    "split float32": plain(dtype="f4", operator=fg.operators.Split()),
    "Ozaki": plain(ODD, "f8", operator=fg.operators.Ozaki()),
    "float64 in runs": plain((72, 80, 328), "f8", operator=fg.operators.Promoted(length=128)),
    "complex": plain(ODD, "c8"),
    "complex128": plain(ODD, "c16"),
    "split complex": plain(ODD, "c8", operator=fg.operators.Split()),
    "int8": plain(dtype="i1"),
    "fp8": plain((136, 256, 256), e4m3, wrap=block_scaled, out_dtype="f4"),
    "int4": plain((16, 128, 256), wrap=lambda a, b: (a, fg.quantise(np.sign(b) * 7, bits=4))),
    "min-plus": plain(ODD, "f4", operator=MinPlus(witness=True)),
}
COMPOSED = {
    "operands": with_operands,
    "transform": plain(transform_a=np.abs),
    "reduction": plain(epilogue=lambda acc: (acc.max(0), acc.argmin(1))),
    "triangular": plain((200, 72, 200), wrap=lambda a, b: (Triangular(a), b)),
    "long sum": plain((1, 1, 2**18), "i4"),
    "batch": plain((9, 9, 9), batch=(140,)),
    "odd batch": scheduled(
        (75, 37, 101), "f2", (2,), core="mma", tile=(80, 48, 112), warps=(5, 1), stages=1, pack=False
    ),
    "covered batch": scheduled((101, 99, 37), "f4", (2,), core="mma", tile=(64, 112, 16), warps=(4, 1), pack=False),
    "tiny batch": plain((3, 3, 3), batch=(140,)),
    "grouped": functools.partial(grouped, dtype="f2"),
    "grouped float32": functools.partial(grouped, dtype="f4"),
    "experts": functools.partial(experts, core="wgmma"),
    "experts by mma": functools.partial(experts, core="mma"),
    "einsum": contraction,
    "convolution": convolution,
}
SPARSE = {
    "rows": rows_of_every_size,
    "light rows": light_rows,
    "formats": sparse_formats,
    "tiles": tiles,
    "times dense": sparse_times_dense,
}
SETS = {"dense": DENSE, "numbers": NUMBERS, "composed": COMPOSED, "sparse": SPARSE}


@pytest.mark.hopper
@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind, calls in SETS.items() for name in calls])
def test_family(rng, kind, name):
    SETS[kind][name](rng)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.skipif(shutil.which("compute-sanitizer") is None, reason="needs compute-sanitizer")
@pytest.mark.timeout(300)
@pytest.mark.parametrize(("tool", "kind"), list(itertools.product(["memcheck", "racecheck", "synccheck"], SETS)))
def test_the_sanitizer_finds_nothing(tool, kind):
    tests = [f"{__file__}::test_family[{kind}-{name}]" for name in SETS[kind]]
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", sys.executable, "-m", "pytest", *tests]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and f"{len(tests)} passed" in done.stdout, done.stdout[:6000] + done.stdout[-2000:]
