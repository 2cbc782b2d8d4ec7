"""A traced function means what it means in NumPy."""

import attrs
import numpy as np
import pytest

import flexgemm as fg
from flexgemm.calling import dispatch

from .support import assert_same, e4m3
from .test_components import Rows, Toeplitz

A, EYE = np.float32([[-1, 2], [3, -4]]), np.eye(2, dtype="f4")


def traced(function, *operands, dtype="f4"):
    return fg.matmul(A.astype(dtype), EYE.astype(dtype), *operands, epilogue=function)


def test_updates_in_place_are_seen_by_the_caller():
    def halve(x):
        x *= 0.5

    def epilogue(acc, offsets):
        halve(acc)
        halve(offsets)
        np.maximum(acc, -1, out=acc)
        acc[acc > 1] = 7
        return np.clip(acc + offsets, a_min=None, a_max=7.25).round(1).astype("f4")

    offsets = np.float64([1, 0.25])
    expected = fg.Gemm(epilogue=epilogue).reference(A, EYE, offsets)
    assert offsets.tolist() == [1, 0.25]
    np.testing.assert_allclose(traced(epilogue, offsets), expected)
    with pytest.raises(TypeError, match="in place"):
        traced(halve, dtype="i4")
    with pytest.raises(fg.TraceError, match="is a view"):
        traced(lambda acc: halve(acc[:, :1]))


def test_masks_select_rows_and_new_arrays_are_copies():
    def epilogue(x):
        x[x.max(axis=1) > 2] = 0
        for copy in (x**1, np.conj(x), np.clip(x, None, None)):
            copy *= 2
        total = same = x.sum()
        same += 1
        return x + total

    assert_same(traced(epilogue), epilogue(A.copy()))


@pytest.mark.parametrize("axes", [(0, 0), (3, 2), (1,)])
def test_a_transpose_needs_each_axis_once(axes):
    with pytest.raises(ValueError, match=r"axis|axes"):
        traced(lambda acc, x: acc + x.transpose(*axes), A)
    assert_same(traced(lambda acc, x: acc + x.transpose(None) + x.transpose((-1, 0)), A), A + 2 * A.T)


def test_a_vector_has_no_matrix_transpose_and_a_bool_is_no_index():
    with pytest.raises(ValueError, match="ndim < 2"):
        traced(lambda acc, x: acc + x.mT, A[0])
    with pytest.raises(fg.TraceError, match="True or False"):
        traced(lambda acc, x: acc + x[True], A[0])


@pytest.mark.parametrize("power", [np.square, lambda x: x**2, lambda x: np.power(x, 3)])
def test_powers_of_booleans_are_integers(power):
    assert traced(lambda acc: power(acc > 0) + power(acc > 0)).tolist() == [[0, 2], [2, 0]]


def test_integer_scalars_never_wrap():
    labels = np.uint8([255, 0])
    assert traced(np.less, 2**31, dtype="i4").all()
    assert traced(lambda x: x < 2**31, dtype="i4").all()
    assert_same(traced(lambda x, y, t: np.where(y == t, 0, x), labels, -1), A)
    assert_same(traced(lambda x, y: np.where(y == -1, 0, x), labels), A)
    assert_same(traced(lambda x, y: x + np.where(x > 0, 1000, 1) * y, labels), A + np.where(A > 0, 1000, 1) * labels)
    assert traced(np.greater, -1, dtype="u8").all() and not traced(lambda x: x == -1, dtype="u8").any()
    assert_same(traced(lambda x, s: x * (1 << s), 40), A * 2**40)
    for alpha in (2**32, np.int64(2**30)):
        assert_same(fg.gemm(np.int32(A), np.int32(EYE), np.zeros((2, 2), "i8"), alpha=alpha), np.int64(A) * alpha)


def test_int64_wraps_in_the_kernel_as_in_numpy():
    def dropout(x):
        return np.where((fg.indices(x)[0] & 1023) * 6364136223846793005 < 0, x * 12345.0, 0)

    ones = np.ones((8, 8), "f4")
    spec = fg.Gemm(epilogue=dropout)
    assert_same(spec(ones, ones), dropout(ones @ ones))
    assert "6364136223846793005" in spec.plan(ones, ones).ptx


def test_result_types():
    assert traced(np.reciprocal, dtype="f2").dtype == traced(np.ones_like, dtype="f2").dtype == "f2"
    assert traced(np.add, np.int32([100000, 0]), dtype="i2")[0, 0] == 99999
    assert_same(fg.gemm(EYE > 0, EYE > 0, np.zeros((2, 2), "f4"), alpha=2.0), 2 * EYE)
    assert fg.matmul([[1 + 2**-11 + 2**-30]], [[1.0]], out_dtype="f2") == np.float16(1 + 2**-10)
    assert fg.matmul(A, EYE, out_dtype="u1").tolist() == [[255, 2], [3, 252]]
    with pytest.raises(ValueError, match="sm_89"):
        fg.Gemm(out_dtype=e4m3).plan(A, EYE, arch="sm_80")


@attrs.frozen
class Corner(fg.Layout):
    matrix: fg.Array
    n: int

    @property
    def shape(self):
        return self.n, self.n

    def address(self, i, j):
        return self.matrix, (i, j)


def test_a_layout_inside_another_keeps_its_bounds():
    eye, frame = np.eye(3, dtype="f4"), np.zeros((3, 3), "f4")
    fg.matmul(eye + 1, eye, out=Corner(Corner(frame, 2), 3))
    assert frame.tolist() == [[2, 1, 0], [1, 2, 0], [0, 0, 0]]
    assert fg.matmul(Corner(Toeplitz(np.float32([1, 2, 3]), 2), 3), eye).tolist() == [[2, 1, 0], [3, 2, 0], [0, 0, 0]]
    spec = fg.Gemm(epilogue=lambda x, v: x + (v + 1)[fg.indices(x)[1] - 1] + v[1:][fg.indices(x)[1] - 1])
    assert_same(spec(A, EYE, np.float32([5, 70])), spec.reference(A, EYE, np.float32([5, 70])))


def test_only_the_array_that_is_written_must_be_writable():
    out = np.zeros((2, 2), "f4")
    fg.matmul(A, EYE, out=Rows(out, np.broadcast_to([1, 0], 2)))
    assert_same(out, A[::-1])


GAIN = 2


class Holder:
    def __init__(self):
        self.gain = GAIN

    def __getitem__(self, key):
        return GAIN


def test_state_in_objects_is_part_of_the_key(monkeypatch):
    @attrs.define(slots=False)
    class Open(fg.Epilogue):
        def __call__(self, acc):
            return acc * self.gain

    holder, component, polynomial, gains = Holder(), Open(), np.poly1d([0.0, 1.0]), [0]
    everything, unit = slice(None), 1j
    functions = [
        lambda x: x * Holder().gain, lambda x: x * holder[0], lambda x: x * holder.gain, component,
        lambda x: x * gains[0], lambda x: x[everything] * (gains[0] * unit.imag), lambda x: x * float(polynomial(0)),
    ]  # fmt: skip
    for gain in (2, 3):
        monkeypatch.setitem(globals(), "GAIN", gain)
        holder.gain = component.gain = polynomial[0] = gains[0] = gain
        for function in functions:
            assert_same(traced(function), gain * A)
    monkeypatch.setattr(dispatch, "_cold_call", None)  # all but the opaque polynomial are now warm calls
    for function in functions[:-1]:
        assert_same(traced(function), 3 * A)


def test_a_fresh_lambda_is_a_warm_call(monkeypatch):
    for turn in range(2):
        assert_same(traced(lambda x, y: np.maximum(x, y), float(turn)), np.maximum(A, turn))
        monkeypatch.setattr(dispatch, "_cold_call", None)
