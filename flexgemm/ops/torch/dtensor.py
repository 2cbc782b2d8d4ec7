"""Sharded tensors. Each axis of the mesh shards one of a call's own axes, or none, and each process makes a local call.

An axis can be sharded if the elements along it are independent. If it is summed, the result is left as partial sums,
which is right only if the epilogue is linear. Any operand that is sharded otherwise is redistributed.
"""

import collections
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ...calling.groups.group import Group
from ...lang.tensor import row_major
from ...taping.axes import Label, Labels
from ...taping.calls import Call, arrays_in
from ...taping.frozen import Frozen
from ...taping.labelling import Labelling
from ..bundle import Bundle, assembled, members
from .plain import run
from .tensors import outlines, result_shapes


def call(a: Any, b: Any, operands: tuple[Any, ...], fields: dict[str, Any], out: Any, stream: Any) -> Any:
    return run([(Call(a, b, operands, fields), out)], None, stream, _sharded)[0]


def shortcut(*arguments: Any) -> None:
    """A key says nothing of placements."""


group_shortcut = shortcut


def call_group(group: Group, stream: Any) -> list[Any]:
    return run(list(members(group)), group, stream, _sharded)


def _sharded(bundle: Bundle, leaves: list[Any]) -> list[Any]:
    meshes = {x.device_mesh for x in leaves if isinstance(x, DTensor)}
    if len(meshes) != 1:
        raise ValueError(f"the operands must be DTensors of one device mesh, but they have {len(meshes)}")
    for x, name in zip(leaves, bundle.names, strict=True):
        if isinstance(x, torch.Tensor) and not isinstance(x, DTensor) and x.ndim and name != "form.sizes":
            raise TypeError(f"{name} is a plain tensor among DTensors; distribute it, or use DTensor.from_local")
    (mesh,), frozen = meshes, bundle.frozen(outlines(bundle, leaves))
    plans = [_Sharding.of(x, own, mesh) for x, own in zip(frozen, bundle.each(leaves), strict=True)]
    local = attrs.evolve(bundle, calls=[x.call for x in frozen]).made([x for plan in plans for x in plan.local()])
    return assembled(frozen, [x for plan, own in zip(plans, local, strict=True) for x in plan.whole(arrays_in(own))])


@attrs.frozen
class _Sharding:
    frozen: Frozen
    labelling: Labelling
    leaves: Sequence[Any]
    mesh: Any
    chosen: list[Label]  # for each axis of the mesh

    @classmethod
    def of(cls, frozen: Frozen, leaves: Sequence[Any], mesh: Any) -> "_Sharding":
        """Of the axes that will do, each takes the one that leaves the most elements where they are."""
        labelling, chosen = Labelling.of(frozen), []
        for along in range(mesh.ndim):
            staying: collections.Counter[Label] = collections.Counter()
            for hole, x in enumerate(leaves):
                if isinstance(x, DTensor) and type(placement := x.placements[along]) is Shard:
                    staying[labelling.axes[labelling.holes[hole][placement.dim]]] += frozen.outlines[hole].size
            chosen.append(next((x for x, _ in staying.most_common() if labelling.can_shard(x)), None))
        return cls(frozen, labelling, leaves, mesh, chosen)

    def _placements(self, labels: Labels, otherwise: Any) -> list[Any]:
        """`otherwise` is for an array that lacks a sharded axis."""
        own = [self.labelling.axes[label] for label in labels]
        return [Replicate() if x is None else Shard(own.index(x)) if x in own else otherwise for x in self.chosen]

    def local(self) -> list[Any]:
        def piece(hole: int, x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return x
            labels = self.labelling.holes[hole]
            x = x if isinstance(x, DTensor) else DTensor.from_local(x, self.mesh, run_check=False)
            moved = x.redistribute(placements=self._placements(labels, Replicate()))
            return moved.to_local(grad_placements=self._placements(labels, Partial()))

        return [piece(hole, x) for hole, x in enumerate(self.leaves)]

    def whole(self, arrays: Sequence[Any]) -> list[Any]:
        shapes = result_shapes(self.frozen, self.labelling, self.leaves)
        return [
            DTensor.from_local(
                x, self.mesh, self._placements(labels, Partial()), shape=torch.Size(shape), stride=row_major(shape)
            )
            for x, labels, shape in zip(arrays, self.labelling.results, shapes, strict=True)
        ]
