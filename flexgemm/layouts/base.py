"""The layout contract."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..component import Component, Role, roles
from ..lang.dtypes import part


class Layout(Component):
    """A matrix, or a batch of them, that is defined by its storage and a rule for each element.

    Subclass it with `@attrs.frozen`, and give `shape` and either `element` or `address`. How the elements reach the
    kernel is derived from that rule: if it is an affine index into one array, they are copied straight from there.
    """

    __slots__ = ()
    _scalar_role = Role.SIZE

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError(f"{type(self).__name__} must define `shape`")

    # Each of these takes an in-range index, one int64 array for each axis: traced in a kernel, NumPy's in `reference`.

    element: Callable[..., Any]
    """The element there. Reading a field outside its bounds gives zero; negative indices do not wrap."""

    address: Callable[..., tuple[Any, tuple[Any, ...]]]
    """The array field that holds the element, and the index in it. It can stand for `element`, and makes the layout
    writable. Different elements must have different addresses. A write outside the array's bounds is dropped."""

    stored: Callable[..., Any]
    """Optional: whether there is an element at all. One that is absent adds nothing to a sum, even against Inf."""

    # Optional, to skip what `stored` excludes. Ranges include both ends, and may overhang the matrix or be empty.

    columns_of: Callable[[Any, Any], tuple[Any, Any]]
    """The first and last columns in which the rows from `first` to `last` have elements."""

    rows_of: Callable[[Any, Any], tuple[Any, Any]]
    """The first and last rows in which the columns from `first` to `last` have elements."""


def addressed(layout: Layout, index: Sequence[Any]) -> Any:
    if not hasattr(layout, "address"):
        raise TypeError(f"{type(layout).__name__} defines no `address`, so it cannot be written to")
    array, position = layout.address(*index)
    return array[position]


def elements(layout: Layout, index: Sequence[Any]) -> Any:
    """With zeros for those that are absent."""
    if not hasattr(layout, "element") and not hasattr(layout, "address"):
        raise TypeError(f"{type(layout).__name__} must define `element` or `address`")
    values = layout.element(*index) if hasattr(layout, "element") else addressed(layout, index)
    if not hasattr(layout, "stored"):
        return values
    # NumPy will not promote the narrow complex types with their parts.
    zero = np.zeros((), values.dtype if isinstance(values, np.ndarray) else part(values.dtype))
    return np.where(layout.stored(*index), values, zero)


def check_nesting(layout: Layout) -> None:
    """A layout sees the layouts in its fields as plain arrays, and so cannot pass on what they lack."""
    for name, _ in roles(type(layout)):
        if isinstance(inner := getattr(layout, name), Layout) and hasattr(inner, "stored"):
            raise TypeError(
                f"{type(inner).__name__} has absent elements, so it cannot be inside {type(layout).__name__}"
            )
