"""A call's arguments: checked, and reduced to what planning sees."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

from ..backends import Device, Target
from ..component import Role, map_arguments
from ..interop import Framework, framework_for
from ..interop.mirror import FRAMEWORK as MIRRORS
from ..interop.mirror import Mirror
from ..interop.numpy import FRAMEWORK as NUMPY
from ..kernels.schedule import Schedule
from ..lang import Long, Slot, Tensor
from ..lang.dtypes import f64
from ..lang.tensor import Conjugated
from ..planning.lowering import Lowered, lower
from ..planning.posing import Posed, pose
from ..planning.scheduling.store import Findings, stored
from ..planning.spec import Spec
from .fingerprint import Volatile, fingerprint
from .keys import READERS, scalar_type

_ROLES = {"operands": Role.OPERAND, **dict.fromkeys(("a", "b", "lefts", "rights", "out"), Role.ARRAY)}


@attrs.frozen
class Found:
    """An array among the arguments."""

    array: Any
    name: str
    framework: Framework

    @property
    def device(self) -> Device | None:
        return self.framework.device(self.array)

    def tensor(self, slot: int) -> Tensor:
        """As planning sees it, once it is on a device."""
        kind = Conjugated if self.framework.is_conjugated(self.array) else Tensor
        return kind.of(Slot(slot, residue=self.framework.pointer(self.array) % 16), *self.framework.info(self.array))

    def on_stream(self, handle: int | None) -> contextlib.AbstractContextManager[Any]:
        framework = MIRRORS if self.device is None else self.framework
        return contextlib.nullcontext() if handle is None else framework.stream_setter(self.array)(handle)


@attrs.frozen
class Arguments:
    """a, b and operands, any fields of a spec, and out: by name, in the order of their words.

    For a whole group, lefts and rights stand for a and b, and each argument is a tuple.
    """

    values: dict[str, Any]

    @classmethod
    def of(cls, a: Any, b: Any, operands: tuple[Any, ...], fields: dict[str, Any], out: Any) -> "Arguments":
        if unknown := fields.keys() - attrs.fields_dict(Spec):
            known = ", ".join(field.name for field in attrs.fields(Spec) if field.repr)
            raise TypeError(f"unknown keyword {unknown.pop()!r}; a spec has {known}")
        spec = Spec(**fields)
        return cls({"a": a, "b": b, "operands": operands, **{key: getattr(spec, key) for key in fields}, "out": out})

    def parts(self) -> tuple[Any, Any, tuple[Any, ...], dict[str, Any], Any]:
        """What `of` takes."""
        fields = dict(self.values)
        a, b, operands, out = map(fields.pop, ("a", "b", "operands", "out"))
        return a, b, operands, fields, out

    def map(self, function: Callable[[Any, Role, str], Any]) -> "Arguments":
        items = self.values.items()
        return Arguments({key: map_arguments(function, x, _ROLES.get(key, Role.STATIC), key) for key, x in items})

    def map_arrays(self, function: Callable[[Found], Any]) -> "Arguments":
        def visit(x: Any, role: Role, name: str) -> Any:
            framework = framework_for(x)
            return function(Found(x, name, framework)) if framework else x

        return self.map(visit)

    def arrays(self) -> dict[int, Found]:
        """By their places among the words."""
        leaves: list[tuple[Any, str]] = []
        self.map(lambda x, role, name: leaves.append((x, name)))
        return {at: Found(x, name, kind) for at, (x, name) in enumerate(leaves) if (kind := framework_for(x))}

    def checked(self) -> "Arguments":
        """With lists made arrays, and NumPy's 0-d arrays made scalars where those will do. Raises for anything else."""

        def check(x: Any, role: Role, name: str) -> Any:
            if role is not Role.ARRAY:
                x = x[()] if type(x) is np.ndarray and x.ndim == 0 else x
                if scalar_type(x) is not None:
                    return x
                if role is not Role.OPERAND or np.isscalar(x):
                    kinds = "an array, or a scalar" if role is Role.OPERAND else "a scalar"
                    raise TypeError(f"{name} must be {kinds} that fits int64, float64 or complex128, not {x!r:.60}")
            if not name.startswith("out") and (isinstance(x, list) or scalar_type(x) is not None):
                try:
                    x = np.asarray(x)
                except ValueError as error:
                    raise ValueError(f"{name} is not an array: {error}") from None
            if (framework := framework_for(x)) is None:
                kind = type(x).__name__
                raise TypeError(f"{name} must be an array that has DLPack or the CUDA array interface, not {kind}")
            framework.check(x, name)
            return x

        lists = {f"{name}[{at}]": x for name in ("lefts", "rights") for at, x in enumerate(self.values.get(name, ()))}
        for name, x in (lists or {name: self.values[name] for name in "ab"}).items():
            if x is None or isinstance(x, tuple):
                raise TypeError(f"{name} must be an array or a layout, not {type(x).__name__}")
        return self.map(check)

    def home(self) -> Found:
        """The first array, once it is certain that they are all on its device and, if that is a GPU, of its kind."""
        arrays = iter(self.arrays().values())
        first = next(arrays, Found(None, "a", NUMPY))  # layouts may need no storage at all
        for other in arrays:
            if other.device is not first.device:
                raise ValueError(f"{first.name} is on {_place(first)}, but {other.name} is on {_place(other)}")
            if first.device is not None and other.framework is not first.framework:
                raise TypeError(
                    f"{first.name} is a {first.framework.name} array, but {other.name} is a {other.framework.name} "
                    "array. Each has its own streams, so convert one with `from_dlpack`"
                )
        return first

    def resolved(self) -> "Arguments":
        return self.map_arrays(lambda found: found.framework.resolved(found.array))

    def uploaded(self, device: Device) -> "Arguments":
        """With mirrors of its host arrays."""
        return self.map_arrays(lambda found: Mirror.of(found.framework.to_numpy(found.array), device))

    def outlined(self, device: Device) -> "Arguments":
        """Host arrays as they would be on `device`."""
        return self.map_arrays(lambda found: Mirror.outline(found.framework.to_numpy(found.array), device))

    def words(self) -> list[Any]:
        words: list[Any] = []
        self.map(lambda x, role, name: READERS[type(x)](x, words))
        return words

    def planned(
        self,
        target: Target,
        available: float = math.inf,
        check: Callable[[int], None] = lambda operations: None,
        findings: Findings | None = None,
    ) -> tuple[Posed, Lowered]:
        """Within the spec's bound on the workspace, and the bytes `available`.

        It is tried whole, in panels, with K not shared, and with no packing.
        `findings` stand in for those that are stored.
        """
        findings = findings or stored(target)
        target = findings.calibrated(target)
        (posed, wanted), asked = self.posed(target), self.values.get("workspace")
        check(posed.job.operations)
        bound = int(min(target.memory_bytes // 4 if asked is None else asked, available))
        lowered = lower(posed.job, target, wanted, bound, findings)
        if lowered.workspace_bytes > bound and (frugal := _frugal(lowered)) != wanted:
            with contextlib.suppress(ValueError):  # the rest of the schedule may not allow it
                return Arguments(self.values | {"schedule": frugal}).planned(target, available, check, findings)
        if asked is not None and lowered.workspace_bytes > asked:
            raise ValueError(
                f"workspace is {asked:,} bytes, which is too few for this product even in panels; "
                f"whole, it takes {lowered.workspace_bytes:,}"
            )
        return posed, lowered

    def slotted(self, slots: Iterator[int]) -> "Arguments":
        """As `pose` takes them, with each word's number in its place."""

        def replace(x: Any, role: Role, name: str) -> Any:
            slot, dtype = next(slots), scalar_type(x) or f64
            if framework := framework_for(x):
                return Found(x, name, framework).tensor(slot)
            return Long(x) if role is Role.SIZE and dtype.kind == "i" else Slot(slot, dtype)

        return self.map(replace)

    def posed(self, target: Target) -> tuple[Posed, Schedule]:
        """The problem, and what was asked of its schedule."""
        a, b, operands, fields, out = self.slotted(slots := itertools.count()).parts()
        spec = Spec(**fields)
        try:
            identity = fingerprint(spec.operator)
        except Volatile:
            identity = object()
        return pose(spec, a, b, operands, out, identity, next(slots), target), spec.schedule


def _frugal(lowered: Lowered) -> Schedule:
    """What was wanted, less the next thing that takes workspace."""
    wanted = lowered.wanted
    shares = any(one.schedule.shares_k for one in lowered.passes) and not (wanted.split or wanted.stream)
    return Schedule(**({"split": 1, "stream": 0} if shares else {"pack": False}) | wanted.given)


def _place(found: Found) -> str:
    return "the host" if found.device is None else found.device.label
