"""Helpers for the tests."""

import ml_dtypes
import numpy as np

import flexgemm as fg
from flexgemm import lang
from flexgemm.backends import device_for_host_arrays
from flexgemm.interop.base import ArrayInfo
from flexgemm.interop.mirror import Mirror
from flexgemm.lang.dtypes import is_complex

bf16, e4m3, e5m2 = map(np.dtype, (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2))
GUARD = 0xA5


def small(rng, shape, dtype="f2", order="C"):
    """Small signed integers, whose products and sums are exact in every type, so that tests can ask for equality."""
    low = 0 if np.dtype(dtype).kind in "ub" else -3
    values = rng.integers(low, 2 if dtype == "?" else 4, shape)
    values = values + 1j * rng.integers(low, 4, shape) if is_complex(np.dtype(dtype)) else values
    return np.asarray(values.astype(dtype), order=order)


def precise(x):
    return np.asarray(x).astype(complex if is_complex(np.asarray(x).dtype) else float)


def exact(a, b):
    return precise(a) @ precise(b)


def assert_same(result, expected):
    """Equal in shape and, once `expected` is rounded to the result's type, in every element."""
    result = result.to_numpy() if isinstance(result, Mirror) else np.asarray(result)
    assert result.shape == np.shape(expected)
    wide = result.dtype if result.dtype.kind in "iub" else precise(result).dtype
    np.testing.assert_array_equal(result.astype(wide), np.asarray(expected).astype(result.dtype).astype(wide))


class Placed:
    """Values on the device, with chosen strides and alignment, in a buffer whose other bytes are guards."""

    def __init__(self, values, strides=None, offset=0):
        size = values.itemsize
        strides = strides or [stride // size for stride in np.array(values, order="K").strides]
        ends = [max(n - 1, 0) * stride for n, stride in zip(values.shape, strides, strict=True)]
        self.first = 256 + (offset - sum(end for end in ends if end < 0)) * size
        self.info = ArrayInfo(values.dtype, values.shape, tuple(strides))
        length = self.first + (sum(end for end in ends if end > 0) + 1) * size + 256
        aligned = np.full(length + 16, GUARD, np.uint8)
        self.memory = aligned[-aligned.ctypes.data % 16 :][:length]
        self._view(self.memory)[...] = values
        device = device_for_host_arrays()
        self.array = Mirror(device, self.info, device.upload(self.memory, 0), self.first)

    def _view(self, memory):
        dtype, shape, strides = self.info
        return np.ndarray(shape, dtype, memory, self.first, [stride * dtype.itemsize for stride in strides])

    def view(self, shape, strides, offset=0):
        """Another array in the same memory."""
        info = ArrayInfo(self.info.dtype, shape, strides)
        return Mirror(self.array.device, info, self.array.buffer, self.first + offset * info.dtype.itemsize)

    def values(self):
        """What the array holds now. No byte outside it may have changed."""
        memory = np.empty_like(self.memory)
        self.array.device.download(self.array.buffer.pointer, memory, 0)
        values = self._view(memory).copy()
        self._view(memory)[...] = np.full(self.info.dtype.itemsize, GUARD, np.uint8).view(self.info.dtype)[0]
        assert (memory == GUARD).all(), "a byte outside the array was written"
        return values


def checked_product(a, b, *operands, dtype=None, strides=None, **fields):
    """Run a spec into a guarded array of NaNs, and hold it against the reference."""
    spec = fg.Gemm(**fields)
    expected = spec.reference(a, b, *operands)
    dtype = np.dtype(dtype or a.dtype)
    out = Placed(np.full(expected.shape, 77).astype(dtype), strides)
    inputs = [Placed(x).array if isinstance(x, np.ndarray) else x for x in (a, b, *operands)]
    spec(*inputs, out=out.array)
    assert_same(out.values(), expected)
    return spec.plan(*inputs, out=out.array)


def describe(function, blocks, *arrays):
    """A launch of a kernel whose arguments are these arrays. A callable makes a tensor map of the one before."""
    arguments = []
    for x in arrays:
        slot = lang.Slot(sum(isinstance(argument, lang.Tensor) for argument in arguments))
        arguments.append(x(arguments[-1].pointer) if callable(x) else lang.Tensor.of(slot, x.dtype, x.shape))
    return lang.launch(function, blocks, *arguments)


def run(function, blocks, *arrays, device=None):
    """Run a kernel on copies of the arrays, and give what they hold afterwards."""
    device = device or device_for_host_arrays()
    data = [np.array(x, order="C") for x in arrays if not callable(x)]
    buffers = [device.allocate(x.nbytes, 0) for x in data]
    for buffer, x in zip(buffers, data, strict=True):
        source = device.upload(x, 0)
        device.copy(buffer.pointer, source.pointer, x.nbytes, 0)
    device.load([describe(function, blocks, *arrays)])([buffer.pointer for buffer in buffers], 0)
    for buffer, x in zip(buffers, data, strict=True):
        device.download(buffer.pointer, x, 0)
    return data
