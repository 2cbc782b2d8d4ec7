"""What kernels tell the host: faults in the operands, and sums."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from ..backends import Device
from ..lang import ceil_div
from ..lang.dtypes import DType, i32, i64, u64
from .binding import Vector
from .kernels.analysis import Relisting
from .kernels.matrices import END, Csr
from .kernels.posting import ARRIVALS, Mail, post_alone, posting
from .kernels.prefix import MAX_STRETCHES, Tally, scan, stretches
from .kernels.survey import BROKEN, FINDINGS, STRAY, UNSORTED, Words, survey
from .kernels.team import BLOCK
from .queue import Queue
from .workshop import Workshop

WARP_ENTRIES = 256  # that a warp should survey
POSTING_BLOCKS = 2**13  # past which counting them would take longer than another launch
AXES = "row", "column"
_LENGTHS, _TOTALS, _SUMS = 12, 16, ARRIVALS + 1  # the words where those start, after three operands' findings
_WORDS, _numbers = _SUMS + 3 * 2 * MAX_STRETCHES, struct.Struct(f"{_TOTALS}i3q").unpack_from
_spare: dict[Device, list["Ledger"]] = {}


class Reading(NamedTuple):
    lengths: tuple[int, ...]
    totals: tuple[int, ...]
    unsorted: list[Csr]


class Ledger:
    """It starts as zeros. Reading it gives it back, for any call to take."""

    def __init__(self, device: Device, stream: int) -> None:
        self.mailbox = device.mailbox(4 * _WORDS, stream)
        self.page = page = Vector(self.mailbox.page, i32, _WORDS, None)
        self.mail = Mail(page, Vector(self.mailbox.slate, i32, _SUMS, None), _WORDS)
        self.findings = [page.part(FINDINGS * at, FINDINGS) for at in range(3)]
        self.lengths = page.part(_LENGTHS, 4)  # of the lists of rows
        self.tallies = [
            Tally(page.part(_SUMS + 2 * MAX_STRETCHES * at, MAX_STRETCHES, u64), page.part(_TOTALS + 2 * at, 1, u64))
            for at in range(3)
        ]
        self.surveyed: list[tuple[Csr, str, str, str]] = []

    @classmethod
    def taken(cls, queue: Queue) -> "Ledger":
        try:
            return _spare[queue.device].pop()
        except LookupError:
            _spare.setdefault(queue.device, [])
            return cls(queue.device, queue.stream)

    def survey(self, queue: Queue, x: Csr, name: str, words: Words | None = None, axes: tuple[str, str] = AXES) -> None:
        run = max(1, min(32, WARP_ENTRIES * x.rows // (x.entries or 1)))
        queue.run(survey, ceil_div(x.rows or 1, run * BLOCK // 32), x, run, self.watching(x, name, axes), words)

    def watching(self, x: Csr, name: str, axes: tuple[str, str]) -> Vector:
        """A place for the findings on one more operand."""
        self.surveyed.append((x, name, *axes))
        return self.findings[len(self.surveyed) - 1]

    def pointers(
        self, work: Workshop, counts: Vector, dtype: DType, relisting: Relisting | None = None
    ) -> tuple[Vector, Reading]:
        """The running sums of the counts, from 0. The last is the reading's first total."""
        count, pointers = counts.length, work.empty(counts.length + 1, dtype)
        self.close(work, scan, stretches(count), counts, count, self.tallies[0], pointers, relisting)
        return pointers, self.read(work)

    def close(self, queue: Queue, kernel: Callable[..., None] = post_alone, blocks: int = 0, *arguments: Any) -> None:
        """Run the last kernel that writes to it."""
        if 0 < blocks <= POSTING_BLOCKS:
            queue.run(posting(kernel), blocks, self.mail, *arguments)
        else:
            queue.run(kernel, blocks, *arguments)
            queue.run(post_alone, 1, self.mail)

    def read(self, queue: Queue) -> Reading:
        """It waits for that kernel, and raises if an operand is not sound."""
        numbers, surveyed, unsorted = _numbers(self.mailbox.wait(queue.stream)), self.surveyed, []
        self.surveyed = []
        _spare[queue.device].append(self)
        for at, operand in enumerate(surveyed):
            broken, stray = numbers[FINDINGS * at + BROKEN], numbers[FINDINGS * at + STRAY]
            if broken or stray:
                raise ValueError(_fault(queue, END - (broken or stray), bool(broken), *operand))
            if numbers[FINDINGS * at + UNSORTED]:
                unsorted.append(operand[0])
        return Reading(numbers[_LENGTHS:_TOTALS], numbers[_TOTALS:], unsorted)


def _fault(queue: Queue, at: int, is_pointer: bool, x: Csr, name: str, major: str, minor: str) -> str:
    if is_pointer:
        ends = queue.read(x.pointers.part(at, 1 + (at < x.rows))).tolist()
        return (
            f"{name} has a broken {major} pointer: {major} {at} runs from {ends[0]} to {ends[-1]}. "
            f"They must start at 0, never fall, and end within the {x.entries} entries"
        )
    (index,) = queue.read(x.columns.part(at, 1))
    return f"{name} has the {minor} index {index} at entry {at}, which is out of range for its {x.width} {minor}s"


def index_type(entries: int, least: DType) -> DType:
    return least if entries < 2**31 else i64
