"""The layout contract."""

from typing import Any

from ..component import Component, Role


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

    def element(self, *index: Any) -> Any:
        """The element at an in-range index, one int64 array for each axis: traced in a kernel, NumPy's in `reference`.

        Reading a field outside its bounds gives zero; negative indices do not wrap.
        """
        array, position = self.address(*index)
        return array[position]

    def address(self, *index: Any) -> tuple[Any, tuple[Any, ...]]:
        """The array field that holds this element, and the index in it. A layout that defines this can be an `out`.

        Different elements must have different addresses. A write outside the array's bounds is dropped.
        """
        raise TypeError(f"{type(self).__name__} defines no `address`, so it cannot be written to")
