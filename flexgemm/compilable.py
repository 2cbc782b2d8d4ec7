"""What torch.compile traces in place of our entry points and constructors. It costs a plain call nothing."""

import types
from typing import Any, ClassVar, cast

import attrs

from .memo import Function


def compilable(entry: Function) -> Function:
    plain = types.FunctionType(entry.__code__, entry.__globals__, None, entry.__defaults__)  # which is not marked
    plain.__kwdefaults__ = entry.__kwdefaults__

    def traced(*args: Any, **options: Any) -> Any:
        from .ops.torch import dynamo

        return dynamo.traced(plain, args, options)

    cast(Any, entry)._torchdynamo_inline = traced
    return entry


def traced_call(self: Any, *args: Any, **options: Any) -> Any:
    """For a `__call__`. Dynamo loses track of a marked method's closure, so this has none, nor has `_traced_init`."""
    from .ops.torch import dynamo

    return dynamo.traced(self, args, options)


def _traced_init(self: Any, *args: Any, **options: Any) -> None:
    names, defaults = type(self).__parameters_and_defaults__
    for alias, value in {**defaults, **dict(zip(names, args, strict=False)), **options}.items():
        object.__setattr__(self, names[alias], value)


class Compilable:
    """A base for attrs classes. Their converters and validators then run when an entry point gets them."""

    __slots__ = ()
    __parameters_and_defaults__: ClassVar[tuple[dict[str, str], dict[str, Any]]]

    @classmethod
    def __attrs_init_subclass__(cls) -> None:
        fields = sorted((x for x in attrs.fields(cast(Any, cls)) if x.init), key=lambda x: x.kw_only)
        constant = (x for x in fields if x.default is not attrs.NOTHING and not hasattr(x.default, "factory"))
        cls.__parameters_and_defaults__ = {x.alias: x.name for x in fields}, {x.alias: x.default for x in constant}
        if (init := vars(cls).get("__init__")) and init.__code__.co_filename.startswith("<attrs"):
            init._torchdynamo_inline = _traced_init
