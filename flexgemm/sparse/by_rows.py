"""The row-wise product: analyse, count, and fill."""

import functools
from collections.abc import Callable, Sequence

from ..backends import Target
from ..lang import ceil_div
from ..lang.dtypes import DType, i32, u8
from ..operators.termwise import Termwise
from .binding import Vector
from .kernels.analysis import THREADS, Lists, Relisting, analyse
from .kernels.matrices import Csr
from .kernels.merge import count_light_rows, fill_light_rows
from .kernels.rows import Job, count_rows, fill_rows
from .kernels.survey import Words
from .kernels.team import BLOCK, Size
from .ledger import AXES, LEDGER, Ledger, index_type
from .workshop import Workshop

SIZES = Size(32, 256, 256), Size(128, 1280, 1280), Size(512, 4352, 6144), Size(1024, 8192, 16384)
LANE_ENTRIES = 6  # of a row, that each of its lanes should analyse
ROW_COST, TERM_COST = 2**18, 2**10  # to the emulator, in a dense product's terms


@functools.cache
def _sizes(target: Target) -> tuple[Size, ...]:
    """With less room, on a GPU that has less shared memory than an H100."""
    shares = (min(1, (target.shared_bytes - 20 * x.threads - 512) / (8 * (x.nodes + x.cells))) for x in SIZES)
    return tuple(Size(x.threads, int(x.nodes * y), int(x.cells * y)) for x, y in zip(SIZES, shares, strict=True))


class Analysis:
    """It surveys the operands too. If `unsorted` has any of them, nothing else here holds.

    An A or a mask with no name is known to be sound, and then A's rows may be in any order. `axes` are B's.
    """

    def __init__(
        self,
        work: Workshop,
        a: Csr,
        b: Csr,
        mask: Csr | None,
        names: Sequence[str | None] = (None,) * 3,
        axes: tuple[str, str] = AXES,
    ) -> None:
        self.a, self.b, self.mask, self.sizes = a, b, mask, _sizes(work.device.target)
        work.device.check_size(TERM_COST * (a.entries + b.entries + a.rows + b.rows))
        pitch = min(a.rows, a.entries)
        memory, self.outlines, self.counts, listed, *words = work.carved(
            LEDGER,
            (4 * a.rows, i32),
            (a.rows, i32),
            (len(SIZES) * pitch, i32),
            (4 * b.rows, i32),
            (2 * b.entries, i32),
        )
        self.ledger = ledger = Ledger(work, memory)
        self.words, self.lists = Words(*words), Lists(listed, pitch, ledger.lengths(0))
        ledger.survey(b, names[1] or "b", self.words, axes)
        if a is not b and names[0]:
            ledger.survey(a, names[0])
        if mask and names[2]:
            ledger.survey(mask, names[2])
        shift = min(5, (a.entries // (LANE_ENTRIES * a.rows or 1)).bit_length())
        arguments = a.holding(None), b.holding(None), self.words, shift, memory, self.outlines, self.lists
        work.run(analyse, ceil_div(a.rows, THREADS >> shift), *arguments, ledger.totals(0), self.sizes)
        reading = ledger.read()
        self.unsorted = [x for at, (x, *_) in enumerate(ledger.surveyed) if reading.is_unsorted(at)]
        self.lengths, (self.terms, self.word_terms) = reading.lengths(0), reading.totals[:2]  # less those of light rows


class RowProduct:
    """Making it counts the rows of the result."""

    def __init__(self, work: Workshop, analysis: Analysis, index: DType, deterministic: bool = False) -> None:
        work.device.check_size(ROW_COST * sum(analysis.lengths) + TERM_COST * analysis.terms)
        a, b, ledger, counts = analysis.a.holding(None), analysis.b.holding(None), analysis.ledger, analysis.counts
        self.sizes, self.lists, self.lengths = analysis.sizes, analysis.lists, analysis.lengths
        self.mask, self.deterministic = analysis.mask, deterministic
        self.job = job = Job(a, b, analysis.words, self.mask, self.mask is not None, analysis.outlines)
        self.light_blocks = ceil_div(a.rows, BLOCK) if sum(self.lengths) < a.rows else 0
        self._run_teams(work, count_rows, job, counts)
        work.run(count_light_rows, self.light_blocks, a, b, self.mask, job.outlines, counts, beside=any(self.lengths))
        lists = Lists(self.lists.rows, self.lists.pitch, ledger.lengths(1))
        relisting = Relisting(job.outlines, lists, self.sizes) if any(self.lengths) else None
        self.pointers, reading = ledger.pointers(counts, 2, index, relisting), ledger.read()
        self.lengths, self.entries = reading.lengths(1), reading.totals[2]
        if index_type(self.entries, index) != index:
            self.pointers = ledger.pointers(counts, 2, index_type(self.entries, index))

    def _run_teams(self, work: Workshop, kernel: Callable[..., None], job: Job, *arguments: object) -> None:
        """The largest first, for they take longest. The others run beside them."""
        for at in reversed(range(len(self.sizes))):
            if count := self.lengths[at]:
                size, listed = self.sizes[at], self.lists.rows.part(at * self.lists.pitch, count)
                beside = any(self.lengths[at + 1 :])
                work.run(kernel, ceil_div(count, size.teams), job, listed, count, size, *arguments, beside=beside)

    def keep_pattern(self, work: Workshop) -> None:
        """So that later results find their columns there, and not from the terms."""
        self.job.guide, self.job.words = self.result(work), None

    def result(
        self,
        work: Workshop,
        left: Vector | None = None,
        right: Vector | None = None,
        arithmetic: Termwise | None = None,
        dtype: DType = u8,
    ) -> Csr:
        """With these values of A and B; or with no `arithmetic`, just the pattern. Its pointers are not a copy."""
        wanted = [(self.entries, self.pointers.dtype), (self.entries, dtype)][: 1 + bool(arithmetic)]
        arrays = work.several(*wanted, purpose=f"a result with {self.entries:,} entries")
        old = self.job
        a, b, c = old.a.holding(left), old.b.holding(right), Csr(old.a.rows, old.b.width, 0, self.pointers, *arrays)
        if self.entries:
            job = Job(a, b, old.words, old.guide, old.is_masked, old.outlines)
            self._run_teams(work, fill_rows, job, c, arithmetic, self.deterministic)
            light = a, b, self.mask, old.outlines, c, arithmetic
            work.run(fill_light_rows, self.light_blocks, *light, beside=any(self.lengths))
        c.entries = min(self.entries, 2**31 - 1)
        return c
