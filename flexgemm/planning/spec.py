"""The fields of a kernel spec, and what each accepts."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from ..compilable import Compilable
from ..component import Role, roles
from ..kernels.schedule import Schedule
from ..lang import dtypes
from ..lang.dtypes import DType, boolean
from ..operators import Operator, Product
from .forms import Form

PRECISIONS = ("highest", "high", "tf32", "native")


def _function(spec: Any, field: Any, value: Any) -> None:
    if value is not None and (not callable(value) or isinstance(value, type)):
        raise TypeError(f"{field.name} must be a function, or an instance of a component, not {value!r:.60}")


def _operator(value: Any) -> Operator:
    if value is not None and not isinstance(value, Operator):
        raise TypeError(f"operator must be an instance of fg.Operator, not {value!r:.60}")
    if value is not None and any(role is not Role.STATIC for _, role in roles(type(value))):
        raise TypeError(
            f"operator {type(value).__name__} has fg.Array or fg.Scalar fields, but its fields must be static"
        )
    return value or Product()


def _precision(spec: Any, field: Any, value: Any) -> None:
    if not isinstance(value, str) or value not in PRECISIONS:
        raise ValueError(f"precision is {value!r:.60}; it must be one of {', '.join(map(repr, PRECISIONS))}")


def named_dtype(value: Any, name: str) -> DType:
    """PyTorch names its types as NumPy and ml_dtypes do."""
    return dtypes.supported(str(value).removeprefix("torch.") if type(value).__module__ == "torch" else value, name)


def _out_dtype(value: Any) -> Any:
    if isinstance(value, tuple):
        if not value:
            raise ValueError("out_dtype must have a type for each result, but it is empty")
        return tuple(map(_out_dtype, value))
    return None if value is None else named_dtype(value, "out_dtype")


def _schedule(value: Any) -> Schedule:
    if value is not None and not isinstance(value, Schedule):
        raise TypeError(f"schedule must be an fg.Schedule, not {value!r:.60}")
    return value or Schedule()


def _workspace(value: Any) -> int | None:
    if value is not None and (not isinstance(value, int | np.integer) or value < 0):
        raise ValueError(f"workspace must be a number of bytes, as an int, or None, not {value!r:.60}")
    return None if value is None else int(value)


@attrs.frozen(kw_only=True)
class Spec(Compilable):
    transform_a: Callable[..., Any] | None = attrs.field(default=None, validator=_function)
    transform_b: Callable[..., Any] | None = attrs.field(default=None, validator=_function)
    operator: Operator = attrs.field(default=None, converter=_operator)
    epilogue: Callable[..., Any] | None = attrs.field(default=None, validator=_function)
    precision: str = attrs.field(default="highest", validator=_precision)
    out_dtype: Any = attrs.field(default=None, converter=_out_dtype)
    schedule: Schedule = attrs.field(default=None, converter=_schedule)
    workspace: int | None = attrs.field(default=None, converter=_workspace)
    # Entry points set this one.
    form: Form = attrs.field(default=Form(), validator=attrs.validators.instance_of(Form), repr=False)

    def stored_type(self, natural: DType, out: DType | None = None) -> DType:
        """The type that the product itself is stored as, if there is no epilogue; otherwise its natural one."""
        wanted = self.out_dtype[0] if isinstance(self.out_dtype, tuple) else self.out_dtype
        return natural if self.epilogue else dtypes.part(next(x for x in (wanted, out, natural) if x is not None))

    @property
    def counts_booleans(self) -> bool:
        """Whether a product of booleans is to give counts, rather than or-and."""
        wanted = self.out_dtype if isinstance(self.out_dtype, tuple) else [self.out_dtype]
        return any(dtype is not None and dtype != boolean for dtype in wanted)
