"""The epilogue. It runs a patch at a time, each warp on its own: registers, formula, a small shared tile, the route."""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from ..lang import Tensor, Tile, Value, allocate, comment, empty, loop, stack, sync_warp, when
from ..lang.formula import Formula
from ..lang.fragment import Patch, Placement
from ..lang.isa.copies import tma_stores
from ..lang.monoids import along
from .ahead import Held, read_ahead
from .group import any_in_block
from .merging import Merging
from .order import Work
from .routes_out import Partials, PredicatedOut, TmaOut
from .staged import Staged
from .stages import stage_bytes
from .stash import Stash

HEAVY = 24  # instructions an element, past which the patches are a loop: unrolled, they compile slowly and spill

Patches = Iterator[tuple[Any, list[Value]]]  # each one's number, and its part of the accumulators


@attrs.frozen
class Output:
    """The epilogue's outputs are one for each route, and then the states of each reduction."""

    epilogue: Formula
    routes: tuple[TmaOut | PredicatedOut, ...]
    alarm: Tensor | Value | None  # set if any sum is not finite. A variable is the block's, which then stores nothing
    width: int  # of a patch
    swap: bool
    hopper: bool  # `stmatrix` exists
    ragged: bool  # tiles start at any row of the result
    littered: bool  # the sums outside the result may be anything
    partials: tuple[Partials, ...] = ()
    stash: Stash | None = None  # if there are rounds
    spare_registers: int = 0  # that the main loop leaves a thread
    staged: Staged | None = None
    merging: Merging | None = None  # if K is shared

    @property
    def asynchronous(self) -> bool:
        return any(isinstance(route, TmaOut) for route in self.routes)

    def run(self, placement: Placement) -> tuple[int, int]:
        """See `Formula.__call__`."""
        return -1 - self.swap, placement.arrangement.columns.run if not (self.ragged and self.swap) else 1

    @property
    def buffer_bytes(self) -> int:
        return max((stage_bytes([route.layout]) for route in self.routes), default=0)

    @property
    def bytes_per_warp(self) -> int:
        """Two buffers where TMA reads one while the warp fills the other."""
        return self.buffer_bytes * (1 + self.asynchronous)


class Writer:
    def __init__(self, output: Output, warps: int) -> None:
        self.output, self.staged = output, [output.staged.node] if output.staged else []
        self.address = allocate(warps * output.bytes_per_warp, name="patches")

    def begin(self, warp: Value, work: Work, placement: Placement) -> list[Held]:
        """What is done for a tile before its products."""
        output = self.output
        if output.merging:
            output.merging.prepare(warp, work.share)
        formula, run = output.epilogue, output.run(placement)
        reads = [number for number in formula.free_reads if number not in self.staged]
        return read_ahead(formula, reads, work, placement, *run, width=output.width, spare=output.spare_registers)

    def write(
        self,
        warp: Value,
        work: Work,
        placement: Placement,
        acc: Value | Sequence[Value],
        operands: list[Held],
        read: Any = None,
    ) -> None:
        """Run the epilogue on this warp's share of a tile, and store the results. `read` is `Staged`'s."""
        sums, merging = [acc] if isinstance(acc, Value) else list(acc), self.output.merging
        for totals in merging.totals(warp, work.share, sums) if merging else [sums]:
            with when(self._watch(work, placement, totals)):
                self._finish(warp, work, placement, totals, operands, read)

    def _watch(self, work: Work, placement: Placement, sums: list[Value]) -> Any:
        """Raise the alarm if need be, and say whether to go on."""
        if (alarm := self.output.alarm) is None:
            return True
        inside = _inside(work, placement) if self.output.littered else None
        sizes: Any = stack([abs(x) for x in sums if x.dtype == sums[0].dtype])
        sizes = sizes if inside is None else np.where(inside, sizes, 0)
        failed = ~np.isfinite(along(0)(np.maximum, sizes.reshape(-1))[0])
        if isinstance(alarm, Value):
            alarm[...] = any_in_block(failed)
            return ~alarm
        with when(failed):
            alarm[0, 0] = True
        return True

    def _finish(
        self, warp: Value, work: Work, placement: Placement, sums: list[Value], operands: list[Held], read: Any
    ) -> None:
        output = self.output
        numbers, rounds = range(placement.count(output.width)), output.stash.rounds if output.stash else 1
        held = [*(Held(0, x) for x in sums), *operands]
        parts = [[x.part(placement, number, output.width) for x in held] for number in numbers]
        epilogue = output.epilogue.given([*(x.node for x in operands), *self.staged], len(sums) * rounds)

        def inputs(patch: Patch, values: list[Value]) -> list[Value]:
            count = len(values) - len(operands)
            early = (x.of(patch, part) for x, part in zip(operands, values[count:], strict=True))
            return [*values[:count], *early, *([read(patch)] if read else [])]

        if output.stash is None:
            self._store(warp, work, placement, epilogue, self._patches(parts), inputs)
        else:
            output.stash.put(work.round, parts)
            with when(work.round == rounds - 1):
                self._store(warp, work, placement, epilogue, output.stash.patches(parts), inputs)

    def _store(
        self, warp: Value, work: Work, placement: Placement, epilogue: Formula, patches: Patches, inputs: Any
    ) -> None:
        output, run = self.output, self.output.run(placement)
        buffers = (self.address + warp * output.bytes_per_warp).named("buffers")
        if output.asynchronous and placement.count(output.width) * len(output.routes) % 2:
            tma_stores.wait()  # the last tile ended on the buffer that this one starts on
        for number, values in patches:
            comment("Epilogue, one patch")
            patch = placement.patch(number, output.width)
            row, column = (work.origin[axis] + patch.origin[axis] for axis in (0, 1))
            i, j = patch.arrangement.coordinates(patch.shape)
            index = row + i, column + j
            results = iter(epilogue((*work.problem, *index[:: -1 if output.swap else 1]), inputs(patch, values), run))
            for at, route in enumerate(output.routes):
                turn = (number * len(output.routes) + at) % (1 + output.asynchronous)
                tile = Tile(route.layout, buffers + turn * output.buffer_bytes)
                if output.asynchronous:
                    tma_stores.wait(pending=1)  # until this buffer's last store has been read
                sync_warp()
                patch.store(tile, next(results), stmatrix=output.hopper)
                route.store(tile, work, row, column)
                if output.asynchronous:
                    tma_stores.commit()
            for partials in output.partials:
                partials.store(patch, work, index, [next(results) for _ in partials.tensors])

    def _patches(self, parts: list[list[Value]]) -> Patches:
        if self.output.epilogue.weight <= HEAVY or len(parts) == 1:
            yield from enumerate(parts)
            return
        for turn in loop(0, len(parts), name="patch"):
            values = [empty(x.shape, x.dtype, name="part") for x in parts[0]]
            for number, part in enumerate(parts):  # registers cannot be indexed at run time
                with when(turn == number):
                    for value, x in zip(values, part, strict=True):
                        value[...] = x
            yield turn, values

    def close(self) -> None:
        """Shared memory must outlive the stores that read it."""
        if self.output.asynchronous:
            tma_stores.wait()


def _inside(work: Work, placement: Placement) -> Any:
    rows, columns = (work.origin[at] + x < work.extents[at] for at, x in enumerate(placement.coordinates()))
    return rows & columns
