"""The kernel language: it means what NumPy means, on the emulator and through the printer."""

import attrs
import numpy as np
import pytest
import scipy.special

from flexgemm import lang
from flexgemm.backends.cuda import compiler, printer
from flexgemm.lang import dtypes, functions, loop, loop_while, otherwise, variable, when
from flexgemm.lang.digits import Divisor

from .support import bf16, describe, e4m3, e5m2, run

FLOATS = [0.0, -0.0, 0.3, -0.7, 1, -1, 2.5, -3.5, 7, 60, -60, 1e-3, np.inf, -np.inf, np.nan, 0.5]
INTEGERS = [0, 1, -1, 2, -2, 3, 7, -7, 8, 31, 32, 63, 100, -100, 127, -127]


def compiles(function, *arrays):
    return compiler.cubin(printer.source(describe(function, 1, *arrays).kernel), "sm_90a").registers > 0


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u2", "i4", "u4", "i8", "u8", "?"])
def test_every_function_matches_numpy(dtype):
    values = np.array(FLOATS if dtype[0] == "f" else INTEGERS).astype(dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(values, values))
    expected = {}
    for ufunc in [*functions.UFUNCS.values(), scipy.special.erf, scipy.special.erfc]:
        if dtype == "?" and ufunc.__name__ in ("subtract", "negative", "positive", "sign"):
            continue
        if dtype[0] == "f" and ufunc.__name__.startswith(("bitwise", "invert", "left", "right")):
            continue
        operands = (x, np.abs(y) % 8 if ufunc is np.power and dtype[0] in "iu" else y)[: ufunc.nin]
        with np.errstate(all="ignore"):
            expected[ufunc] = ufunc(*operands)

    def kernel(xs, ys, results):
        lang.configure(threads=256)
        t = lang.thread_index()
        a, b = xs[t], ys[t]
        for row, ufunc in enumerate(expected):
            value = ufunc(*(a, abs(b) % 8 if ufunc is np.power and dtype[0] in "iu" else b)[: ufunc.nin])
            types[ufunc] = value.dtype
            results[row, t] = value.astype("f8").view("i8") if value.dtype.kind == "f" else value

    types = {}
    arrays = x, y, np.zeros((len(expected), 256), np.int64)
    assert compiles(kernel, *arrays)
    for (ufunc, wanted), row in zip(expected.items(), run(kernel, 1, *arrays)[2], strict=True):
        assert types[ufunc] == wanted.dtype or ufunc.__name__.startswith("erf"), ufunc
        if wanted.dtype.kind == "f":
            limits = np.finfo(types[ufunc])
            wanted = wanted.astype(types[ufunc])
            np.testing.assert_allclose(row.view("f8"), wanted, 8 * limits.eps, limits.tiny, err_msg=str(ufunc))
        else:
            np.testing.assert_array_equal(row, wanted.astype("i8"), err_msg=str(ufunc))


@pytest.mark.parametrize("dtype", [np.dtype("f2"), bf16, e4m3, e5m2], ids=str)
def test_narrow_floats_convert_both_ways(dtype, rng):
    bits = np.arange(256 if dtype.itemsize == 1 else 65536).astype(f"u{dtype.itemsize}").view(dtype)
    bits = bits[:: len(bits) // 256] if dtype.itemsize == 1 else bits[rng.integers(0, 65536, 256)]
    wide = np.float32([*FLOATS, 448, 464, 465, 6e4, 7e4, -1e30, 2e-3, 1e-7, *rng.standard_normal(232) * 30])

    def kernel(narrow_in, wide_out, wide_in, narrow_out):
        lang.configure(threads=256)
        t = lang.thread_index()
        wide_out[t], narrow_out[t] = narrow_in[t], wide_in[t]

    _, widened, _, narrowed = run(kernel, 1, bits, np.zeros(256, "f4"), wide, np.zeros(256, dtype))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(widened, bits.astype("f4"))
        np.testing.assert_array_equal(narrowed.astype("f4"), dtypes.cast(wide, dtype).astype("f4"))
    if dtype == e4m3:
        assert narrowed[FLOATS.index(np.inf)] == 448


def test_threads_diverge_in_loops_and_branches():
    def collatz(steps, sums):
        lang.configure(threads=64)
        t = lang.block_index() * 64 + lang.thread_index()
        n, count, total = variable(t + 1), variable(0), variable(0)
        for _ in loop_while(lambda: n != 1):  # noqa: B023
            with when(n % 2 == 0):
                n //= 2
            with otherwise():
                n[...] = 3 * n + 1
            count += 1
        for i in loop(t % 3, t, 2):
            total += i
        steps[t], sums[t] = count, total

    def length(n):
        return 0 if n == 1 else 1 + length(n // 2 if n % 2 == 0 else 3 * n + 1)

    arrays = np.zeros((2, 384), "i4")
    assert compiles(collatz, *arrays)
    steps, sums = run(collatz, 6, *arrays)
    assert steps.tolist() == [length(t + 1) for t in range(384)]
    assert sums.tolist() == [sum(range(t % 3, t, 2)) for t in range(384)]


def test_register_arrays_index_broadcast_and_assign_as_numpys_do(rng):
    def arithmetic(x, make):
        y = make(x.reshape(3, 4))
        y[1:, ::2] += x[[7, 0]] * np.int32([[2], [5]])
        y[...] = y[::-1] + 1
        before = y[0, 0] * 1
        y[0, 0] = 9
        return (y.T * x[:3] + before).reshape(-1)

    def kernel(xs, ys):
        lang.configure(threads=32)
        at = lang.thread_index(), lang.arange(12)
        ys[at] = arithmetic(xs[at], variable)

    x = rng.integers(-9, 9, (32, 12)).astype("i4")
    assert compiles(kernel, x, x)
    np.testing.assert_array_equal(run(kernel, 1, x, x)[1], [arithmetic(row, np.copy) for row in x])


def test_indices_outside_a_tensor_read_zero_and_write_nothing():
    def kernel(x, y):
        lang.configure(threads=32)
        t = lang.thread_index()
        y[t - 4] = x[t.astype("i8") * 2**31 - 2**32 + 1] + x[t - 8] + 100

    y = run(kernel, 1, np.int32([1, 2, 3]), np.zeros(10, "i4"))[1]
    assert y.tolist() == [100] * 4 + [101, 102, 103] + [100] * 3


def test_a_part_of_a_complex_choice_is_printed_whole():
    def kernel(x, y):
        t = lang.thread_index()
        y[t] = np.where(t > 0, x[t], x[t + 1]).real

    assert compiles(kernel, np.zeros(32, "c8"), np.zeros(32, "f4"))


def _escapes(x):
    with when(lang.thread_index() < 3):
        inner = x[0]
    x[1] = inner


def _breaks(x):
    for _ in loop(0, 4):
        break


def _branches(x):
    if x[0] > 0:
        x[1] = 0


def _forgets_variable(x):
    total = x[0]
    for i in loop(0, 4):
        total += i


@pytest.mark.parametrize(
    ("kernel", "message"),
    [(_escapes, "outside the block"), (_breaks, "break"), (_branches, "np.where"), (_forgets_variable, "variable")],
)
def test_mistakes_are_refused_while_tracing(kernel, message):
    with pytest.raises(lang.TraceError, match=message):
        describe(kernel, 1, np.zeros(4, "i4"))


def test_names_and_comments_stay_text():
    def kernel(x):
        lang.comment("one\n#error two \\")
        x[0] = x[1].named('int"); #error') + variable(1, name="for")

    source = printer.source(describe(kernel, 1, np.zeros(4, "i4")).kernel)
    assert "\n#error" not in source and "#include" not in source
    assert compiler.cubin(source, "sm_80").registers > 0


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 24, 641, 2**16 + 1, 2**30 - 1, 2**30 + 1, 2**31 - 1])
def test_a_divisor_is_exact_up_to_the_largest_index(divisor, rng):
    def quotients(x):
        lang.configure(threads=128)
        magic = Divisor(*(lang.as_value(int(y), "i4") for y in attrs.astuple(Divisor.of(divisor))))
        x[lang.thread_index()] = magic.quotient(x[lang.thread_index()])

    multiples = rng.integers(1, (2**31 - 1) // divisor + 1, 63) * divisor
    x = np.uint32([0, 2**31 - 1, *multiples, *multiples - 1])
    np.testing.assert_array_equal(run(quotients, 1, x)[0], x // divisor)
