"""A call with DLPack or CUDA-interface arrays: borrow them, make it on the views, and give them back."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from ..backends.cuda.events import Event
from ..backends.cuda.gpu import Gpu
from ..component import Role, map_arguments
from ..interop import framework_for
from ..interop.base import stream_handle
from ..interop.device_array import DeviceArray
from ..interop.foreign import FRAMEWORK as FOREIGN
from ..interop.loans import Loan, borrow, repay
from ..interop.mirror import Mirror
from .arguments import Arguments, Found


def has_foreign(arguments: Arguments) -> bool:
    return any(found.framework is FOREIGN for found in arguments.arrays().values())


def call_on_loan(arguments: Arguments, stream: Any, call: Callable[[Arguments], Any]) -> Any:
    """`call` gets the views, and so is warm or cold as any other is. A group's results and `out` are tuples here."""
    handle = 0 if stream is None else stream_handle(stream)
    loans: list[tuple[Loan, bool]] = []
    others: list[Found] = []

    def view(found: Found) -> Any:
        if found.framework is not FOREIGN:
            others.append(found)
            return found.array
        loans.append((loan := borrow(found.array, found.name, handle, is_out := found.name.startswith("out")), is_out))
        if is_out and "." not in found.name and isinstance(loan.view, Mirror) and not loan.view.writable:
            raise ValueError(f"{found.name} is read-only")  # a layout's arrays are checked once it is known which
        return loan.view

    views, out = arguments.map_arrays(view), arguments.values["out"]
    devices = {loan.view.device if isinstance(loan.view, Mirror) else None for loan, _ in loans}
    if devices == {None}:
        result = call(views)
        return result if out is None else out
    if others or len(devices) > 1:
        arguments.checked().home()  # it names any that differ; NumPy's 0-d arrays pass as scalars
    try:
        result = call(views)
    finally:  # a group may fail after some of its launches
        repay(loans, done := Event(cast(Gpu, devices.pop()), handle), handle)
    if out is not None:
        return out
    return map_arguments(lambda x, role, name: DeviceArray(x, done, handle), result, Role.ARRAY, "")


def viewed(x: Any, name: str = "an operand") -> Any:
    """An array or a layout, with views in place of foreign arrays: enough to learn its shape and its type from."""

    def view(leaf: Any, role: Role, name: str) -> Any:
        return borrow(leaf, name, 0).view if framework_for(leaf) is FOREIGN else leaf

    return map_arguments(view, x, Role.ARRAY, name)


def shape_of(x: Any, name: str = "an operand") -> tuple[int, ...]:
    """As `numpy.shape`, but neither protocol asks an array to have a `shape`."""
    try:
        return tuple(x.shape)
    except AttributeError:
        return tuple(np.shape(viewed(x, name)))


def rank_of(x: Any) -> int:
    """The number of an array's axes, and 0 for a list or anything else that is none."""
    return len(shape_of(x) if framework_for(x) else getattr(x, "shape", ()))
