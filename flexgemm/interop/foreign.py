"""Any other library's arrays, through DLPack or the CUDA array interface; and `DeviceArray`, which they get back.

No kernel is launched on them as they are. `calling/borrowing.py` makes each call on views of them instead.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ..backends.cuda.events import Event
from ..backends.cuda.gpu import Gpu
from .base import UNREADY, Framework
from .device_array import DeviceArray
from .loans import borrow, device_of
from .mirror import Mirror, current_stream, on_stream


class Foreign(Framework):
    name = "DLPack or CUDA-interface"

    def read(self, x: Any, words: list[Any]) -> object:
        return UNREADY

    def check(self, x: Any, name: str) -> None:
        borrow(x, name, current_stream())

    def device(self, x: Any) -> Gpu | None:
        return device_of(x, "an array")

    def resolved(self, x: Any) -> Mirror | np.ndarray:
        """Nothing orders its owner after work on this view, so that work must be waited for."""
        return borrow(x, "an array", current_stream()).view

    def to_numpy(self, x: Any) -> np.ndarray:
        view = self.resolved(x)
        return view.to_numpy() if isinstance(view, Mirror) else view

    def beside(self, like: Any, x: np.ndarray) -> Any:
        if (device := self.device(like)) is None:
            return x
        mirror, stream = Mirror.of(np.array(x, order="C"), device), current_stream()
        return DeviceArray(mirror, Event(device, stream), stream)

    def stream_setter(self, like: Any) -> Callable[[int], AbstractContextManager[Any]]:
        return on_stream


FRAMEWORK = Foreign()
