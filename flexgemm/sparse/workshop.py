"""A device as one call uses it: its framework's arrays and stream."""

from typing import Any

import numpy as np

from ..backends import Device, device_for_host_arrays
from ..interop import UNREADY, Framework, framework_of
from ..interop.base import stream_handle
from ..interop.mirror import FRAMEWORK as MIRRORS
from ..interop.mirror import Mirror
from ..lang.dtypes import DType, u8
from .binding import Vector
from .queue import Queue

_checked: dict[Any, tuple[DType, Device]] = {}  # by an array's key, less its shape


class Workshop(Queue):
    """Use it in a `with`. It works where the array `like` is or, if that is on the host, on mirrors."""

    def __init__(self, like: Any, stream: Any) -> None:
        theirs = framework_of(type(like))
        assert theirs is not None
        self.theirs, device = theirs, theirs.device(like)
        self.is_mirrored, self.device = device is None, device or device_for_host_arrays()
        self.framework: Framework = self.theirs if device else MIRRORS
        self.like = like if device else Mirror.outline(np.empty(0), self.device)
        self._context = None if stream is None else self.framework.stream_setter(self.like)(stream_handle(stream))

    def __enter__(self) -> "Workshop":
        if self._context:
            self._context.__enter__()
        self.stream = self.framework.stream_getter(self.like)()
        return self

    def __exit__(self, *error: Any) -> None:
        if self._context:
            self._context.__exit__(*error)

    def vector(self, x: Any, name: str) -> Vector:
        """For an array of one axis. On a device it must be contiguous, but on the host it may have any strides."""
        framework: Any = framework_of(type(x))
        key = framework.read(x, [])
        if key is UNREADY or (known := _checked.get(key[1:])) is None:
            framework.check(x, name)
            if x.ndim != 1:
                raise ValueError(f"{name} must have one axis, not the shape {tuple(x.shape)}")
            if (device := framework.device(x)) is not None:
                known = _checked[key[1:]] = framework.info(x).dtype, device
            elif self.is_mirrored:
                mirror = Mirror.of(np.ascontiguousarray(framework.to_numpy(x)), self.device)
                return Vector(mirror.pointer, mirror.info.dtype, len(x), mirror)
            else:
                raise ValueError(f"{name} is on the host, but the other arrays are on {self.device.label}")
        self.admit((framework, known[1]), name)
        return Vector(framework.pointer(x), known[0], x.shape[0], x)

    def admit(self, home: tuple[Framework, Device], name: str) -> None:
        """Refuse what is somewhere else."""
        framework, device = home
        if device is not self.device or (self.is_mirrored and framework is not MIRRORS):
            there, here = (
                "the host" if x is MIRRORS else y.label for x, y in ((framework, device), (self.framework, self.device))
            )
            raise ValueError(f"{name} is on {there}, but the other arrays are on {here}")
        if framework is not self.framework:
            raise TypeError(f"{name} is a {framework.name} array, but the other arrays are {self.framework.name}'s")

    def exported(self, x: Vector) -> Any:
        """One that `empty` made, as an array of the caller's."""
        return self.theirs.from_numpy(x.owner.to_numpy()) if self.is_mirrored else x.owner

    def empty(self, length: int, dtype: DType) -> Vector:
        return self.several((length, dtype))[0]

    def several(self, *wanted: tuple[int, DType], purpose: str = "a sparse product's own use") -> list[Vector]:
        """New arrays, for these lengths and types."""
        framework, made = self.framework, []
        try:
            for length, dtype in wanted:
                if length * dtype.itemsize > self.device.target.memory_bytes:
                    raise MemoryError
                array = framework.allocator(self.like, (length,), dtype)()
                made.append(Vector(framework.pointer(array), dtype, length, array))
        except (framework.out_of_memory, MemoryError):
            made.clear()
            size = sum(length * dtype.itemsize for length, dtype in wanted)
            raise MemoryError(f"{self.device.label} has no room for the {size:,} bytes of {purpose}") from None
        return made

    def carved(self, *wanted: tuple[int, DType]) -> list[Vector]:
        """The same, from one allocation."""
        starts = [0]
        for length, dtype in wanted:
            starts.append(starts[-1] + (length * dtype.itemsize + 15 & -16))
        whole = self.empty(starts[-1], u8)
        return [Vector(whole.address + at, x[1], x[0], whole.owner) for at, x in zip(starts, wanted, strict=False)]

    def copy(self, x: Vector) -> Vector:
        copy = self.empty(x.length, x.dtype)
        if x.length:
            self.device.copy(copy.address, x.address, x.length * x.dtype.itemsize, self.stream)
        return copy

    def cleared(self, x: Vector) -> Vector:
        if x.length:
            self.device.clear(x.address, x.length * x.dtype.itemsize, self.stream)
        return x
