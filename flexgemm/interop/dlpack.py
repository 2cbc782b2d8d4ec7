"""DLPack's capsules, read and written.

`cuda.core` has no fp8 in either direction, so the struct is read here. No deleter is written in Python: a capsule that
is read stays unconsumed, and so frees its tensor when it goes, and one that is written is NumPy's, relabelled.
"""

import ctypes
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ..lang import dtypes
from ..lang.dtypes import DType
from ..lang.tensor import row_major
from .base import ArrayInfo

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13  # kinds of device
LEGACY_STREAM, NO_STREAM = 1, -1
VERSION = 1, 1  # the first with fp8
_READ_ONLY, _COPIED = 1, 2

_KINDS = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_NARROW = {dtypes.bf16: 4, dtypes.c32: 5, dtypes.e4m3: 10, dtypes.e5m2: 12}
_CODES = {x: _NARROW.get(x) or _KINDS[x.kind] for x in dtypes.ALL if x != dtypes.bc32}
_TYPES = {(code, 8 * x.itemsize, 1): x for x, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_ARGUMENTS = ctypes.py_object, ctypes.c_char_p
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, *_ARGUMENTS)(("PyCapsule_IsValid", ctypes.pythonapi))
_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, *_ARGUMENTS)(("PyCapsule_GetPointer", ctypes.pythonapi))


class Memory(NamedTuple):
    """Strided memory, which lasts as long as its `owner`."""

    pointer: int  # of the first element
    info: ArrayInfo
    writable: bool
    owner: object

    def as_numpy(self) -> np.ndarray:
        """A view. Making it touches none of the memory."""
        dtype, shape, strides = self.info
        if 0 in shape:  # it may have no address
            return np.empty(shape, dtype)
        interface = {
            "version": 3,
            "data": (self.pointer, not self.writable),
            "typestr": _carrier(dtype).str,
            "shape": shape,
            "strides": tuple(stride * dtype.itemsize for stride in strides),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner)).view(dtype)


def _carrier(dtype: DType) -> DType:
    """A type of the same size that NumPy can export."""
    return dtypes.unsigned(dtype.itemsize) if dtype.itemsize < 16 else dtypes.c128


def _opened(capsule: object, name: str) -> tuple[Any, Any]:
    """Its tensor, and the versioned struct round that, if it has one."""
    if not _is_named(capsule, b"dltensor_versioned"):
        if _is_named(capsule, b"dltensor"):
            return _Tensor.from_address(_address(capsule, b"dltensor")), None
        raise TypeError(f"{name}.__dlpack__() must give an unused DLPack capsule, not {capsule!r:.60}")
    managed = _Versioned.from_address(_address(capsule, b"dltensor_versioned"))
    if managed.version[0] != VERSION[0]:
        raise TypeError(f"{name} is of DLPack {managed.version[0]}, but flexgemm reads DLPack {VERSION[0]}")
    return managed.tensor, managed


def imported(x: Any, name: str, stream: int | None) -> Memory:
    """The producer makes `stream`, which is None on the host, wait for the array."""
    asked = {} if stream is None else {"stream": stream or LEGACY_STREAM}
    try:
        try:
            capsule = x.__dlpack__(max_version=VERSION, **asked)
        except TypeError:  # it is from before DLPack 1.0
            capsule = x.__dlpack__(**asked)
    except BufferError as error:
        raise ValueError(f"{name} cannot be exported through DLPack: {error}") from error
    tensor, managed = _opened(capsule, name)
    if (dtype := _TYPES.get((tensor.code, tensor.bits, tensor.lanes))) is None:
        raise TypeError(
            f"{name} has DLPack's type code {tensor.code}, with {tensor.lanes} x {tensor.bits} bits; "
            f"the supported types are {', '.join(map(str, _CODES))}"
        )
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else row_major([x or 1 for x in shape])
    # Byte offsets wrap as they do in C, in case a producer divided a negative one as if it were unsigned.
    if strides and not -(2**58) < min(strides) <= max(strides) < 2**58:
        strides = tuple(ctypes.c_int64(x * dtype.itemsize).value // dtype.itemsize for x in strides)
    writable = managed is None or not managed.flags & (_READ_ONLY | _COPIED)  # a write to a copy would be lost
    return Memory(tensor.data + tensor.byte_offset, ArrayInfo(dtype, shape, strides), writable, (x, capsule))


def exported(array: np.ndarray, device: tuple[int, int], max_version: tuple[int, int] | None, copied: bool) -> Any:
    """A capsule that keeps `array` alive, and says that its memory is on `device`."""
    if (dtype := array.dtype) not in _CODES:
        raise BufferError(f"DLPack has no {dtype}")
    capsule = array.view(_carrier(dtype)).__dlpack__(max_version=max_version)
    tensor, managed = _opened(capsule, "an array")
    tensor.device[:], tensor.code = device, _CODES[dtype]
    if not array.size:
        tensor.data = 0
    if managed is not None:
        managed.version[1] = max(managed.version[1], VERSION[1])
        managed.flags |= _COPIED * copied
    return capsule
