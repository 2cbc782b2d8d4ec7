"""What kernels tell the host: faults in the operands, and sums."""

from ..lang import ceil_div, round_up
from ..lang.dtypes import DType, i32, i64, u64
from .binding import Vector
from .kernels.analysis import THREADS, Relisting
from .kernels.matrices import END, Csr
from .kernels.prefix import scan
from .kernels.survey import BROKEN, FINDINGS, STRAY, UNSORTED, Words, survey
from .kernels.team import BLOCK
from .workshop import Workshop

MAX_STRETCHES = 512
WARP_ENTRIES = 256  # that a warp should survey
AXES = "row", "column"
_LENGTHS, _TOTALS, _SUMS = 12, 20, 26  # where those start, after three operands' findings
LEDGER = _SUMS + 3 * 2 * MAX_STRETCHES, i32


class Ledger:
    def __init__(self, work: Workshop, memory: Vector | None = None) -> None:
        self.work, self.memory = work, work.cleared(memory or work.empty(*LEDGER))
        self.surveyed: list[tuple[Csr, str, str, str]] = []

    def lengths(self, which: int) -> Vector:
        """Of the lists of rows: 0 for counting, and 1 for filling."""
        return self.memory.part(_LENGTHS + 4 * which, 4)

    def totals(self, which: int) -> Vector:
        return self.memory.part(_TOTALS + 2 * which, 1, u64)

    def pointers(self, counts: Vector, which: int, dtype: DType, relisting: Relisting | None = None) -> Vector:
        """The running sums of the counts, from 0. The last is left in that one of the totals."""
        count, sums = counts.length, self.memory.part(_SUMS + 2 * MAX_STRETCHES * which, MAX_STRETCHES, u64)
        stretch, pointers = round_up(ceil_div(count or 1, MAX_STRETCHES), THREADS), self.work.empty(count + 1, dtype)
        arguments = counts, count, stretch, sums, self.totals(which), pointers, relisting
        self.work.run(scan, ceil_div(count or 1, stretch), *arguments)
        return pointers

    def survey(self, x: Csr, name: str, words: Words | None = None, axes: tuple[str, str] = AXES) -> None:
        run = max(1, min(32, WARP_ENTRIES * x.rows // (x.entries or 1)))
        self.work.run(survey, ceil_div(x.rows or 1, run * BLOCK // 32), x, run, self.watching(x, name, axes), words)

    def watching(self, x: Csr, name: str, axes: tuple[str, str]) -> Vector:
        """A place for the findings on one more operand."""
        self.surveyed.append((x, name, *axes))
        return self.memory.part(FINDINGS * (len(self.surveyed) - 1), FINDINGS)

    def read(self) -> "Reading":
        """It waits for the stream, and raises if an operand is not sound."""
        numbers = self.work.read(self.memory.part(0, _SUMS))
        reading = Reading(numbers.tolist(), numbers[_TOTALS:].view(i64).tolist())
        for at, operand in enumerate(self.surveyed):
            broken, stray = reading.numbers[FINDINGS * at + BROKEN], reading.numbers[FINDINGS * at + STRAY]
            if broken or stray:
                raise ValueError(self._fault(END - (broken or stray), bool(broken), *operand))
        return reading

    def _fault(self, at: int, is_pointer: bool, x: Csr, name: str, major: str, minor: str) -> str:
        if is_pointer:
            ends = self.work.read(x.pointers.part(at, 1 + (at < x.rows))).tolist()
            return (
                f"{name} has a broken {major} pointer: {major} {at} runs from {ends[0]} to {ends[-1]}. "
                f"They must start at 0, never fall, and end within the {x.entries} entries"
            )
        (index,) = self.work.read(x.columns.part(at, 1))
        return f"{name} has the {minor} index {index} at entry {at}, which is out of range for its {x.width} {minor}s"


class Reading:
    def __init__(self, numbers: list[int], totals: list[int]) -> None:
        self.numbers, self.totals = numbers, totals

    def is_unsorted(self, operand: int) -> bool:
        return bool(self.numbers[FINDINGS * operand + UNSORTED])

    def lengths(self, which: int) -> list[int]:
        return self.numbers[_LENGTHS + 4 * which :][:4]


def index_type(entries: int, least: DType) -> DType:
    return least if entries < 2**31 else i64
