"""The kernel spec."""

import functools
from typing import Any

import attrs

from .backends import TARGETS, device_for_host_arrays
from .backends.emulator import EMULATOR
from .calling.arguments import Arguments
from .calling.dispatch import call
from .plan import Plan
from .planning.spec import Spec
from .reference import reference

_DEFAULTS = attrs.asdict(Spec(), recurse=False)


@attrs.frozen(kw_only=True)
class Gemm(Spec):
    """A matrix product, as its components: `epilogue(operator(transform_a(a), transform_b(b)), *operands)`.

    transform_a, transform_b: a function of an operand, or an `fg.Transform`.
    operator:  an `fg.Operator`; by default the ordinary product.
    epilogue:  a function of the product and any further operands, or an `fg.Epilogue`.
    precision: the least accuracy that will do: "highest", "high", "tf32" or "native".
    out_dtype: the result's type, or a tuple of them.
    schedule:  an `fg.Schedule`, whose open fields the planner fills in.
    workspace: the most bytes that a call may take for its own use; by default a quarter of the device's memory.
    """

    @functools.cached_property
    def _fields(self) -> dict[str, Any]:
        """Those that are not at their defaults, so that a call is keyed by no more than it must be."""
        fields = {name: getattr(self, name) for name in _DEFAULTS}
        return {name: x for name, x in fields.items() if type(x) is not type(_DEFAULTS[name]) or x != _DEFAULTS[name]}

    def __call__(self, a: Any, b: Any, *operands: Any, out: Any = None, stream: Any = None) -> Any:
        """Run the product. See `fg.matmul`."""
        return call(a, b, operands, self._fields, out, stream)

    def reference(self, a: Any, b: Any, *operands: Any) -> Any:
        """The same result in plain NumPy, on the host. Floats are computed in float64, and are not rounded."""
        return reference(Arguments.of(a, b, operands, self._fields, None))

    def plan(self, a: Any, b: Any, *operands: Any, out: Any = None, arch: str | None = None) -> Plan:
        """What a call with these arguments would launch: on their device, or on a GPU of `arch`, such as "sm_80"."""
        if arch is not None and arch not in TARGETS:
            raise ValueError(f"arch is {arch!r}; it must be one of {', '.join(TARGETS)}")
        arguments = Arguments.of(a, b, operands, self._fields, out).checked()
        arguments = arguments.map_arrays(lambda found: found.framework.resolved(found.array))
        if (device := arguments.home().device) is None:
            device = EMULATOR if arch else device_for_host_arrays()
            arguments = arguments.outlined(device)
        target = TARGETS[arch] if arch else device.target
        _, lowered = arguments.planned(target)
        pinned = attrs.evolve(self, schedule=lowered.passes[0].schedule) if len(lowered.passes) == 1 else self
        return Plan(pinned, lowered, target)
