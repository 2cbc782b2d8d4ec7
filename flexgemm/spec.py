"""The kernel spec."""

import functools
import numbers
from collections.abc import Iterable
from typing import Any

import attrs

from .backends import TARGETS, device_for_host_arrays
from .backends.emulator import EMULATOR
from .calling.arguments import Arguments
from .calling.borrowing import rank_of
from .calling.dispatch import call
from .calling.groups.dispatch import call_group
from .calling.groups.group import Group
from .compilable import traced_call
from .group_plan import GroupPlan
from .layouts import Layout
from .plan import Plan, Tuned
from .planning.scheduling.derivations import refusal, rewritten
from .planning.scheduling.rules import Rule
from .planning.spec import Spec
from .reference import reference
from .sparse.layouts import as_layout

_DEFAULTS = attrs.asdict(Spec(), recurse=False)


@attrs.frozen(kw_only=True)
class Gemm(Spec):
    """A matrix product, as its components: `epilogue(operator(transform_a(a), transform_b(b)), *operands)`.

    - transform_a, transform_b: a function of an operand, or an `fg.Transform`.
    - operator: an `fg.Operator`; by default the ordinary product.
    - epilogue: a function of the product and any further operands, or an `fg.Epilogue`.
    - precision: the least accuracy that will do: "highest", "high", "tf32" or "native".
    - out_dtype: the result's type, or a tuple of them.
    - schedule: an `fg.Schedule`, whose open fields the planner fills in.
    - workspace: the most bytes that a call may take for its own use; by default a quarter of the device's memory.
    """

    @functools.cached_property
    def _fields(self) -> dict[str, Any]:
        """Those that are not at their defaults, so that a call is keyed by no more than it must be."""
        fields = {name: getattr(self, name) for name in _DEFAULTS}
        return {name: x for name, x in fields.items() if type(x) is not type(_DEFAULTS[name]) or x != _DEFAULTS[name]}

    def __call__(self, a: Any, b: Any, *operands: Any, out: Any = None, stream: Any = None) -> Any:
        """Run the product. See `fg.matmul` or, for lists of matrices, `fg.grouped_matmul`."""
        if type(a) is list and _is_group(a):
            return call_group(Group.of(a, b, operands, out, self._fields, None), stream)
        return call(a, b, operands, self._fields, out, stream)

    __call__._torchdynamo_inline = traced_call  # type: ignore[attr-defined]

    def reference(self, a: Any, b: Any, *operands: Any) -> Any:
        """The same result in plain NumPy, on the host. Floats are computed in float64, and are not rounded."""
        if _is_group(a):
            group = Group.of(a, b, operands, None, self._fields, None)
            return [reference(Arguments.of(*group.product(at))) for at in range(len(group))]
        return reference(Arguments.of(as_layout(a, 0), as_layout(b, 1), operands, self._fields, None))

    def plan(
        self,
        a: Any,
        b: Any,
        *operands: Any,
        out: Any = None,
        arch: str | None = None,
        rules: Iterable[Rule] = (),
        batching: str | None = None,
    ) -> Any:
        """What a call with these arguments would launch: on their device, or on `arch`, such as "sm_80" or "L4".

        `rules` rewrite its schedule, one after another. Each step must be legal. For lists of matrices it is an
        `fg.GroupPlan`, which takes `batching` instead; otherwise an `fg.Plan`.
        """
        if arch is not None and arch not in TARGETS:
            raise ValueError(f"arch is {arch!r}; it must be one of {', '.join(TARGETS)}")
        a, b = as_layout(a, 0), as_layout(b, 1)
        group = Group.of(a, b, operands, out, self._fields, batching) if _is_group(a) else None
        rules = _checked(rules)
        if rules if group else batching:
            raise TypeError("rules are for one product, and batching is for lists of them")
        arguments = (group.arguments if group else Arguments.of(a, b, operands, self._fields, out)).checked().resolved()
        if (device := arguments.home().device) is None:
            device = EMULATOR if arch else device_for_host_arrays()
            arguments = arguments.outlined(device)
        target = TARGETS[arch] if arch else device.target
        if group:
            return GroupPlan(group, group.replaced(arguments), target)
        _, lowered = arguments.planned(target)
        pinned = attrs.evolve(self, schedule=lowered.passes[0].schedule) if len(lowered.passes) == 1 else self
        plan = Plan(pinned, lowered)
        for rule in rules:
            plan = attrs.evolve(self, schedule=rewritten(plan.schedule, rule)).plan(a, b, *operands, out=out, arch=arch)
            if objection := refusal(plan.schedule, plan.problem, plan.target, rule):
                raise ValueError(f"schedule cannot be used: {objection}")
        return plan

    def tune(
        self, a: Any, b: Any, *operands: Any, out: Any = None, budget: float = 15, rules: Iterable[Rule] = ()
    ) -> Tuned:
        """Time schedules for these arguments, for up to about `budget` seconds, and store the fastest for later.

        It works on copies, and writes to none of the arrays. `rules` are tried beside the stock ones.
        """
        from rich.console import Console  # these are slow to import
        from rich.progress import Progress

        from .tuning.search import tune

        if not isinstance(budget, numbers.Real) or not budget > 0:
            raise ValueError(f"budget must be a positive number of seconds, not {budget!r:.60}")
        arguments, console = Arguments.of(a, b, operands, self._fields, out).checked().resolved(), Console(stderr=True)
        arguments = arguments.uploaded(device_for_host_arrays()) if arguments.home().device is None else arguments
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("Tuning", total=1)
            trials = tune(arguments, budget, _checked(rules), lambda share: bar.update(task, completed=share))
        return Tuned(self.plan(a, b, *operands, out=out), trials)


def _is_group(a: Any) -> bool:
    """Any other list is one array, as it is to NumPy."""
    return isinstance(a, list) and any(isinstance(x, Layout) or rank_of(x) > 1 for x in a)


def _checked(rules: Iterable[Rule]) -> list[Rule]:
    listed = list(rules) if isinstance(rules, Iterable) else None
    if listed is None or not all(isinstance(rule, Rule) for rule in listed):
        raise TypeError(f"rules must be a list of instances of fg.rules.Rule, not {rules!r:.60}")
    return listed
