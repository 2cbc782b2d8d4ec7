"""A program run again on inputs with the same keys: its calls are then known, so only their words are found anew."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from ..calling.dispatch import call, ready
from ..calling.fingerprint import Immutable
from ..calling.keys import READERS, words_of
from ..calling.prepared import OutOfMemory
from ..component import Role
from ..interop import framework_of
from ..lang.dtypes import FLOATS, DType
from .calls import Call, Hole, arrays_in
from .program import Program

Action = Callable[[list[Any]], Sequence[Any]]  # from the values so far, to the next ones


class _Task(NamedTuple):
    work: Any  # a call with holes, or a function of the values that it `reads` and then `static`
    reads: Sequence[int]
    static: tuple[Any, ...] = ()
    skipped: int = 0  # values that it stands for, and does not make

    def applied(self, values: list[Any]) -> Sequence[Any]:
        return (self.work(*map(values.__getitem__, self.reads), *self.static),)


class Replay:
    """For arrays on a device that need no gradient. The caller sees to it that the inputs' keys never change."""

    def __init__(self, program: Program, inputs: int, outputs: Sequence[int | None]) -> None:
        self.program, self.outputs, self.tasks = program, outputs, list(_tasks(program, inputs, outputs))
        self.actions: list[tuple[Action, slice]] | None = None

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        if self.actions is not None:
            values = [*inputs, *[None] * (self.program.count - len(inputs))]
            try:
                for action, place in self.actions:
                    values[place] = action(values)
                return [None if at is None else values[at] for at in self.outputs]
            except OutOfMemory:  # an ordinary call finds a smaller plan
                del values
        values = self._recorded(list(inputs))
        return [None if at is None else values[at] for at in self.outputs]

    def _recorded(self, values: list[Any]) -> list[Any]:
        """Make ordinary calls, and keep what they prepared. A transpose that only calls read is not made again."""
        tasks, actions, bases = self.tasks, [], dict[int, int]()
        used = {*self.outputs, *(at for task in tasks if type(task.work) is not Call for at in task.reads)}
        for task in tasks:
            values += [None] * task.skipped
            action: Any = task.applied
            if type(task.work) is Call:
                result = call(*task.work.filled(values), None, None)
                action, results = _launch(task.work, values, bases, result), arrays_in(result)
            else:
                results = action(values)
            if task.work is self.program.library.flipped and len(values) not in used:
                bases[len(values)] = task.reads[0]
            else:
                actions.append((action, slice(len(values), len(values) + len(results))))
            values += results
        self.actions = actions if all(action for action, _ in actions) else None
        return values


def _word(x: Any) -> Any:
    return words_of(x)[0]


def _launch(template: Call, values: list[Any], bases: dict[int, int], result: Any) -> Action | None:
    """What a warm call would do, if this one is now warm. `bases` gives values that have another's address."""
    if (found := ready(*template.filled(values))) is None:
        return None
    (prepared, constants), words, patches = found, list[Any](), []

    def note(x: Any, role: Role, name: str) -> None:
        if type(x) is Hole:
            x, number = values[x.number], bases.get(x.number, x.number)
            patches.append((len(words), number, prepared.pointer if framework_of(type(x)) else _word))
        READERS[type(x)](x, words)

    template.map(note)
    is_flat = type(result) is tuple and all(framework_of(type(x)) for x in result)

    def launch(values: list[Any]) -> Any:
        words = constants.copy()
        for at, number, word in patches:
            words[at] = word(values[number])
        result = prepared.run(words, None)
        return result if is_flat else arrays_in(result)

    return launch if words == constants else None


def _tasks(program: Program, count: int, outputs: Sequence[int | None]) -> Iterator[_Task]:
    """In order, after `count` inputs. A real sum becomes a call, which takes in the views and casts that follow it."""
    library, holes = program.library, list(map(Hole, range(program.count)))
    uses = collections.Counter([*outputs, *(at for x in program.rounds for _, reads, _ in x.steps for at in reads)])
    uses.update(at for x in program.rounds if x.call for at in x.call(holes).holes)
    for steps, filler, results in program.rounds:
        waiting = collections.deque(_Task(*step) for step in steps)
        while waiting:
            task, first = waiting.popleft(), count
            if task.work is library.total and task.static[1] in FLOATS:
                (axes, wide), keys = task.static, list[Any]()
                dtype = wide
                while waiting and waiting[0].reads == (count,) and uses[count] == 1:
                    if waiting[0].work is library.picked:
                        keys += waiting.popleft().static
                    elif waiting[0].work is library.converted and dtype == wide:
                        (dtype,) = waiting.popleft().static
                    else:
                        break
                    count += 1
                total = Call.without_product(_Total(axes, wide, keys), [holes[task.reads[0]]], dtype)
                task = _Task(total, (), skipped=count - first)
            yield task
            count += 1
        if filler is not None:
            yield _Task(filler(holes), ())
            count += results


@attrs.frozen(eq=False)
class _Total(Immutable):
    axes: tuple[int, ...]
    dtype: DType
    keys: list[Any]

    def __call__(self, acc: Any, x: Any) -> Any:
        x = x.converted(self.dtype).sum(self.axes, keepdims=True)
        for key in self.keys:
            x = x[key]
        return x
