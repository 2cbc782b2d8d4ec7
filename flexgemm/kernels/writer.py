"""The epilogue. It runs a patch at a time, each warp on its own: registers, formula, a small shared tile, the route."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from ..lang import Tensor, Tile, Value, allocate, comment, empty, loop, stack, sync_warp, when
from ..lang.formula import Formula
from ..lang.fragment import Placement
from ..lang.isa.copies import tma_stores
from ..lang.monoids import along
from .merging import Merging
from .order import Work
from .routes_out import Partials, PredicatedOut, TmaOut
from .staged import Staged
from .stages import stage_bytes
from .stash import Stash

HEAVY = 24  # instructions an element, past which the patches are a loop: unrolled, they compile slowly and spill

Patches = Iterator[tuple[Any, list[Value]]]  # each one's number, and its part of the accumulators
Operands = tuple[list[int], list[Value]]  # reads of the epilogue that are made early: their nodes, and their values


@attrs.frozen
class Output:
    """The epilogue's outputs are one for each route, and then the states of each reduction."""

    epilogue: Formula
    routes: tuple[TmaOut | PredicatedOut, ...]
    partials: tuple[Partials, ...]
    alarm: Tensor | None  # set if any sum is not finite
    stash: Stash | None  # if there are rounds
    width: int  # of a patch
    spare_registers: int  # that the main loop leaves a thread
    swap: bool
    hopper: bool  # `stmatrix` exists
    staged: Staged | None = None
    merging: Merging | None = None  # if K is shared

    @property
    def asynchronous(self) -> bool:
        return any(isinstance(route, TmaOut) for route in self.routes)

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

    def _run(self, placement: Placement) -> tuple[int, int]:
        return -2 if self.output.swap else -1, placement.arrangement.columns.run

    def begin(self, warp: Value, work: Work, placement: Placement) -> Operands:
        """What is done for a tile before its products."""
        if self.output.merging:
            self.output.merging.prepare(warp, work.share)
        return self._read_ahead(work, placement)

    def _read_ahead(self, work: Work, placement: Placement) -> Operands:
        """Begin the epilogue's loads before the products, as far as spare registers allow, to hide their latency."""
        formula, (rows, columns), (along, run) = self.output.epilogue, placement.held, self._run(placement)

        def registers(number: int) -> float:
            axes, tensor = formula.axes(number), formula.arguments[formula.nodes[number].detail]
            paired = tensor.whole and along in axes and run > 1 and tensor.is_contiguous_along(max(along, -tensor.ndim))
            count = (columns if along in axes else 1) * (rows if -3 - along in axes else 1)
            return float(count * max(tensor.dtype.itemsize, 2 if paired else 4) / 4)

        reads = sorted((n for n in formula.free_reads if n not in self.staged), key=registers)
        totals = itertools.accumulate(map(registers, reads))
        early = [number for number, total in zip(reads, totals, strict=True) if total <= self.output.spare_registers]
        if not early:
            return early, []
        comment("The epilogue's operands")
        index = [origin + offsets for origin, offsets in zip(work.origin, placement.coordinates(), strict=True)]
        coordinates = (*work.problem, *index[:: -1 if self.output.swap else 1])
        return early, attrs.evolve(formula, outputs=tuple(early))(coordinates, run=(along, run))

    def write(
        self,
        warp: Value,
        work: Work,
        placement: Placement,
        acc: Value | Sequence[Value],
        operands: Operands,
        read: Any = None,
    ) -> None:
        """Run the epilogue on this warp's share of a tile, and store the results. `read` is `Staged`'s."""
        sums, merging = [acc] if isinstance(acc, Value) else list(acc), self.output.merging
        for totals in merging.totals(warp, work.share, sums) if merging else [sums]:
            self._finish(warp, work, placement, totals, operands, read)

    def _finish(
        self, warp: Value, work: Work, placement: Placement, sums: list[Value], operands: Operands, read: Any
    ) -> None:
        output = self.output
        if output.alarm is not None:
            largest = along(0)(np.maximum, stack([abs(x) for x in sums if x.dtype == sums[0].dtype]).reshape(-1))[0]
            with when(~np.isfinite(largest)):
                output.alarm[0, 0] = True
        numbers, rounds = range(placement.count(output.width)), output.stash.rounds if output.stash else 1
        parts = [[x[placement.part(number, output.width)] for x in (*sums, *operands[1])] for number in numbers]
        epilogue = output.epilogue.given([*operands[0], *self.staged], len(sums) * rounds)
        if output.stash is None:
            self._store(warp, work, placement, epilogue, self._patches(parts), read)
        else:
            output.stash.put(work.round, parts)
            with when(work.round == rounds - 1):
                self._store(warp, work, placement, epilogue, output.stash.patches(parts), read)

    def _store(
        self, warp: Value, work: Work, placement: Placement, epilogue: Formula, patches: Patches, read: Any
    ) -> None:
        output, run = self.output, self._run(placement)
        buffers = (self.address + warp * output.bytes_per_warp).named("buffers")
        if output.asynchronous and placement.count(output.width) * len(output.routes) % 2:
            tma_stores.wait()  # the last tile ended on the buffer that this one starts on
        for number, values in patches:
            comment("Epilogue, one patch")
            patch = placement.patch(number, output.width)
            values = values if read is None else [*values, read(patch)]
            row, column = (work.origin[axis] + patch.origin[axis] for axis in (0, 1))
            i, j = patch.arrangement.coordinates(patch.shape)
            index = row + i, column + j
            results = iter(epilogue((*work.problem, *index[:: -1 if output.swap else 1]), values, run))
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
