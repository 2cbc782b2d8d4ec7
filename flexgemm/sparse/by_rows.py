"""The row-wise product: analyse, count, and fill."""

import functools
from collections.abc import Callable, Sequence

from ..backends import Target
from ..lang import ceil_div
from ..lang.dtypes import DType, i32, i64, u8
from ..operators.termwise import Termwise
from .binding import Vector
from .kernels.analysis import THREADS, Light, Lists, Relisting, analyse
from .kernels.matrices import Csr
from .kernels.merge import count_light_rows, fill_light_rows
from .kernels.rows import Job, count_rows, fill_rows
from .kernels.survey import Words
from .kernels.team import BLOCK, Size
from .ledger import AXES, Ledger, index_type
from .workshop import Workshop

SIZES = Size(32, 256, 256), Size(128, 1280, 1280), Size(512, 4352, 6144), Size(1024, 8192, 16384)
NARROW, WIDE = Light(8, 128), Light(12, 144)  # the second, if the mean row has too many entries for just the first
ORDER = 3, 2, 1, None, 0  # of the sizes, with light rows as None: those that take longest start first
Kernels = tuple[Callable[..., None], Callable[..., None]]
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
        self.mask, self.sizes = mask, _sizes(work.device.target)
        work.device.check_size(TERM_COST * (a.entries + b.entries + a.rows + b.rows))
        pitch = min(a.rows, a.entries)
        self.outlines, self.counts, self.listed, *words = work.carved(
            (4 * a.rows, i32), (a.rows, i32), (len(SIZES) * pitch, i32), (4 * b.rows, i32), (2 * b.entries, i32)
        )
        self.words, self.pitch, ledger = Words(*words), pitch, Ledger.taken(work)
        ledger.survey(work, b, names[1] or "b", self.words, axes)
        if a is not b and names[0]:
            ledger.survey(work, a, names[0])
        if mask and names[2]:
            ledger.survey(work, mask, names[2])
        shift = min(5, (a.entries // (LANE_ENTRIES * a.rows or 1)).bit_length())
        self.light = WIDE if NARROW.ways < a.entries / (a.rows or 1) <= WIDE.ways else NARROW
        self.patterns = a.holding(None), b.holding(None)
        found = self.outlines, Lists(self.listed, pitch, ledger.lengths), ledger.tallies[0].total
        arguments = *self.patterns, self.words, shift, ledger.page, *found, self.light, self.sizes
        ledger.close(work, analyse, ceil_div(a.rows, THREADS >> shift), *arguments)
        self.lengths, (self.terms, self.word_terms, _), self.unsorted = ledger.read(work)  # less those of light rows


class RowProduct:
    """Making it counts the rows of the result."""

    def __init__(self, work: Workshop, analysis: Analysis, index: DType, deterministic: bool = False) -> None:
        work.device.check_size(ROW_COST * sum(analysis.lengths) + TERM_COST * analysis.terms)
        (a, b), counts, outlines = analysis.patterns, analysis.counts, analysis.outlines
        self.sizes, self.light, self.lengths = analysis.sizes, analysis.light, analysis.lengths
        self.listed, self.pitch, self.mask = analysis.listed, analysis.pitch, analysis.mask
        self.job, self.deterministic = Job(a, b, analysis.words, self.mask, bool(self.mask), outlines), deterministic
        self.light_blocks, has_teams = ceil_div(a.rows, BLOCK) if sum(self.lengths) < a.rows else 0, any(self.lengths)
        self._run(work, self.job, (count_rows, count_light_rows), counts)
        ledger = Ledger.taken(work)
        lists = Lists(self.listed, self.pitch, ledger.lengths)
        relisting = Relisting(outlines, lists, self.sizes) if has_teams else None
        self.pointers, (self.lengths, (self.entries, *_), _) = ledger.pointers(work, counts, index, relisting)
        if index_type(self.entries, index) != index:
            self.pointers = Ledger.taken(work).pointers(work, counts, i64)[0]

    def _run(self, work: Workshop, job: Job, kernels: Kernels, *arguments: object) -> None:
        """For the teams, and for light rows, beside each other. Each takes as many of the `arguments` as it needs."""
        beside = False
        for at in ORDER:
            if at is None and self.light_blocks:
                light = job.a, job.b, self.mask, job.outlines, self.light
                work.run(kernels[1], self.light_blocks, *light, *arguments[:2], beside=beside)
            elif at is not None and (count := self.lengths[at]):
                size, listed = self.sizes[at], self.listed.part(at * self.pitch, count)
                work.run(kernels[0], ceil_div(count, size.teams), job, listed, count, size, *arguments, beside=beside)
            else:
                continue
            beside = True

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
            self._run(work, job, (fill_rows, fill_light_rows), c, arithmetic, self.deterministic)
        c.entries = min(self.entries, 2**31 - 1)
        return c
