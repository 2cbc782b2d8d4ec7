"""What flexgemm needs from an array library."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from ..backends import Device
from ..lang.dtypes import DType

UNREADY = "unready"  # the key of an array that a kernel cannot use as it is: it must be copied, or refused


class ArrayInfo(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements


class Framework:
    name: str
    has_byte_strides = False  # in its keys
    out_of_memory: type[Exception] = MemoryError  # what its allocator raises

    # Any of its arrays

    def read(self, x: Any, words: list[Any]) -> object:
        """Add the array's word to `words`, and give a key for all else that a plan or a check depends on.

        The word is its address or, on the host, its NumPy view; JAX's is the array itself.
        Every call does this, so it validates nothing.
        Only on a device has the key over three items: first its shape, its strides, and its address modulo 16.
        """
        raise NotImplementedError

    def check(self, x: Any, name: str) -> None:
        """Raise if this array cannot be used."""

    def check_writable(self, x: Any, name: str) -> None: ...

    def device(self, x: Any) -> Device | None:
        """None for an array on the host."""
        return None

    def resolved(self, x: Any) -> Any:
        """The array with its values really in its memory. If that is `x` itself, its key may be cached."""
        return x

    def to_numpy(self, x: Any) -> np.ndarray:
        """A view of a host array, or a copy of a device array."""
        raise NotImplementedError

    def beside(self, like: Any, x: np.ndarray) -> Any:
        """A copy or a view of `x`, as an array of this kind on `like`'s device."""
        return self.from_numpy(x)

    def written(self, x: Any) -> None:
        """Note that an array's elements have been changed, or those of each in a list."""

    # Its own operations

    def operation(self, x: Any, name: str) -> str | None:
        """If a call with this array must be one of the framework's operations, the module of `ops` that makes it so.

        Such an array's key must differ from that of any other.
        """
        return None

    def is_at_hand(self, x: Any) -> bool:
        """Whether its elements can be read without waiting for a device or leaving a trace."""
        return self.device(x) is None

    # Its arrays on the host

    def from_numpy(self, x: np.ndarray) -> Any:
        raise NotImplementedError

    # Its arrays on a device

    def info(self, x: Any) -> ArrayInfo:
        raise NotImplementedError

    def is_conjugated(self, x: Any) -> bool:
        """Whether its memory holds the complex conjugates of its elements."""
        return False

    def allocator(self, like: Any, shape: tuple[int, ...], dtype: DType) -> Callable[[], Any]:
        """A function that makes a contiguous array on the current stream of `like`'s device."""
        raise NotImplementedError

    def list_allocator(
        self, like: Any, shapes: Sequence[Sequence[int]], dtypes: Sequence[DType]
    ) -> Callable[[], list[Any]]:
        each = [self.allocator(like, tuple(shape), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
        return lambda: [allocate() for allocate in each]

    pointer: Callable[[Any], int]

    def stream_getter(self, like: Any) -> Callable[[], int]:
        """A function that gives the current stream of `like`'s device."""
        raise NotImplementedError

    def stream_setter(self, like: Any) -> Callable[[int], AbstractContextManager[Any]]:
        """A function whose result, in a `with`, makes a stream of `like`'s device the current one."""
        raise NotImplementedError


def stream_handle(stream: Any) -> int:
    """The driver's handle for an int, or for a stream of PyTorch, CuPy or anything with `__cuda_stream__`."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is not int or handle < 0:
        raise TypeError(f"stream must be a CUDA stream or its handle, not {stream!r}")
    return handle
