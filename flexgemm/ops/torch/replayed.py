"""A node of PyTorch's graph for all the calls of one key, on a GPU. Both of its passes are replayed."""

from collections.abc import Sequence
from typing import Any

import torch

from ...calling.keys import READERS, is_unready
from ...interop.torch import torch_type
from ...memo import Bounded
from ...taping.calls import Hole
from ...taping.program import Program
from ...taping.replay import Replay
from ..bundle import Gradients
from . import autograd

MAX_REPLAYS = 16


class Passes:
    """Of a single call. The backward pass is keyed anew, for seeds vary, and hooks may change what was saved."""

    def __init__(self, gradients: Gradients, leaves: Sequence[Any]) -> None:
        (gradient,), count = gradients.each, len(leaves)
        self.gradients, self.gradient, self.count = gradients, gradient, gradients.result_count
        program = Program(gradient.backward.library, count)
        made = program.calls(gradient.forward(list(map(Hole, range(count)))), self.count + gradient.saved_count)
        self.forward, self.backwards = Replay(program, count, [x.number for x in made]), Bounded[Replay](MAX_REPLAYS)
        self.kept = [at for at in gradient.kept if isinstance(leaves[at], torch.Tensor)]
        self.places = [
            *self.kept,
            *range(count, count + gradient.saved_count),
        ]  # of the saved tensors, among the inputs
        self.scalars = [at for at in gradient.kept if at not in self.kept]
        self.blank = [None] * (count + gradient.saved_count)
        self.reads = [
            at for at in range(len(self.blank) + self.count) if at in {*gradient.backward.reads, *gradient.found}
        ]
        device = next(x.device for x in leaves if isinstance(x, torch.Tensor))
        self.results = [(x.shape, torch_type(x.dtype), device) for x in gradient.frozen.results]

    def __call__(self, leaves: Sequence[Any]) -> Any:
        return self.gradient.frozen.assembled(_apply(self, *leaves))

    def backward(self, inputs: list[Any]) -> list[Any] | None:
        """None unless the inputs are plain."""
        words: list[Any] = []
        key = tuple([READERS[type(x := inputs[at])](x, words) for at in self.reads])
        if (replay := self.backwards.get(key)) is None:
            if is_unready(key):
                return None
            replay = self.backwards[key] = Replay(self.gradient.backward, len(inputs), self.gradient.found)
        return replay(inputs)


class _Replayed(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, passes: Passes, *leaves: Any) -> tuple[Any, ...]:
        arrays = passes.forward(leaves)
        ctx.passes, ctx.inputs = passes, passes.blank.copy()
        for at in passes.scalars:
            ctx.inputs[at] = leaves[at]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*map(leaves.__getitem__, passes.kept), *arrays[passes.count :])
        return tuple(arrays[: passes.count])

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        passes, inputs = ctx.passes, ctx.inputs.copy()
        for at, x in zip(passes.places, ctx.saved_tensors, strict=True):
            inputs[at] = x
        inputs += autograd.filled(seeds, passes.results)
        is_recorded = torch.is_grad_enabled() or torch._C._are_functorch_transforms_active()
        with torch._C._DisableAutocast():
            found = None if is_recorded else passes.backward(inputs)
        if found is None:
            gradient, saved = passes.gradient, inputs[len(passes.gradient.found) : len(passes.blank)]
            found = autograd.pulled(
                passes.gradients, [inputs[at] for at in gradient.kept], saved, inputs[len(passes.blank) :]
            )
        return None, *found


_apply = super(torch.autograd.Function, _Replayed).apply
