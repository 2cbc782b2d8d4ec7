"""What the four kinds of component share: attrs classes whose `Array` and `Scalar` fields are kernel arguments."""

import enum
import typing
from collections.abc import Callable
from typing import Annotated, Any

import attrs

from .compilable import Compilable
from .lang.arguments import rebuilt
from .memo import memoised


class Role(enum.Enum):
    STATIC = enum.auto()  # compiled into the kernel
    ARRAY = enum.auto()
    SCALAR = enum.auto()  # may change from call to call at no cost
    SIZE = (
        enum.auto()
    )  # a layout's scalar: its shape may depend on it, so a new value is planned anew, but not compiled
    OPERAND = enum.auto()  # an array or a scalar


Array = Annotated[Any, Role.ARRAY]
Scalar = Annotated[Any, Role.SCALAR]
Operand = Annotated[Any, Role.OPERAND]


class Component(Compilable):
    """Base of `Layout`, `Transform`, `Operator` and `Epilogue`."""

    __slots__ = ()
    _scalar_role = Role.SCALAR


def _role(annotation: Any) -> Role:
    if isinstance(annotation, Role):
        return annotation
    return next((role for role in map(_role, typing.get_args(annotation)) if role is not Role.STATIC), Role.STATIC)


@memoised
def roles(cls: type[Component]) -> tuple[tuple[str, Role], ...]:
    scalar = cls._scalar_role
    if not attrs.has(cls):
        raise TypeError(f"{cls.__name__} must be an attrs class: decorate it with @attrs.frozen")
    hints = typing.get_type_hints(cls, include_extras=True)
    found = {field.name: _role(hints.get(field.name, field.type)) for field in attrs.fields(cls)}
    return tuple((name, scalar if role is Role.SCALAR else role) for name, role in found.items())


def map_arguments(
    function: Callable[[Any, Role, str], Any],
    tree: Any,
    role: Role,
    name: str,
    finish: Callable[[Any, Any, Role], Any] = lambda old, new, role: new,
) -> Any:
    """`tree` with `function(argument, role, name)` in place of each array and scalar in it, depth first.

    Each component then becomes `finish(itself, its copy with the new fields, role)`.
    """
    if tree is None:
        return None
    if isinstance(tree, Component):
        fields = {
            key: map_arguments(function, getattr(tree, key), inner, f"{name}.{key}", finish)
            for key, inner in roles(type(tree))
        }
        return finish(tree, rebuilt(tree, **fields), role)
    if type(tree) is tuple:
        return tuple([map_arguments(function, item, role, f"{name}[{at}]", finish) for at, item in enumerate(tree)])
    return tree if role is Role.STATIC else function(tree, role, name)
