"""Copies of a call's arrays, on which candidates are checked and timed. The caller's own are only ever read."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from .. import lang
from ..backends import Program
from ..calling.arguments import Arguments
from ..kernels.comparing import THREADS, compare, draw, verdict
from ..lang import Slot, Tensor, ceil_div, dtypes, round_up
from ..lang.dtypes import FLOATS, f64
from ..lang.tensor import span
from ..planning.posing import Posed
from ..reference import leaves, reference

DRAWN, EXPECTED, TRIAL, TIMED = range(4)  # the copies; those that are timed come last, and are the caller's data
MAX_COPIES, MAX_HALVINGS = 4096, 5
# NumPy takes about a second for so many bytes of arrays; and for so many terms, of the ordinary product and of others.
REFERENCE_BYTES, REFERENCE_TERMS = 2**26, {True: 2**34, False: 2**27}


@attrs.frozen
class Place:
    """Where an array lies in each copy."""

    tensor: Tensor
    start: int  # of its lowest byte
    low: int  # from its first element to that
    bytes: int

    @property
    def flat(self) -> Tensor:
        """All the real numbers that it spans, in the copy that the first word points to."""
        dtype = dtypes.part(self.tensor.dtype)
        return Tensor.of(Slot(0) + self.start, dtype, [self.bytes // dtype.itemsize])

    def within(self, copy: np.ndarray) -> np.ndarray:
        dtype, strides = self.tensor.dtype, [x * self.tensor.dtype.itemsize for x in self.tensor.strides]
        return np.ndarray(self.tensor.shape, dtype, copy, self.start - self.low, strides)


class Scratch:
    def __init__(self, arguments: Arguments, posed: Posed, k: int, cold: bool) -> None:
        """If `cold`, there are enough copies that the L2 cache has lost each before its next turn."""
        home = arguments.home()
        assert home.device is not None
        self.device, self.stream = home.device, home.framework.stream_getter(home.array)()
        self.arguments, self.posed, self._words = arguments, posed, arguments.words()
        tensors = {at: found.tensor(at) for at, found in arguments.arrays().items()}
        self.places, self.size = {}, 256
        for at, tensor in (tensors | {x.pointer.index: x for x in posed.written}).items():
            low, high = span(tensor.shape, tensor.strides, tensor.dtype.itemsize)
            self.places[at] = Place(tensor, self.size + (tensor.pointer.residue + low) % 16, low, high - low)
            self.size += round_up(high - low + 16, 256)
        self.copies = min(ceil_div(3 * self.device.target.cache_bytes, self.size), MAX_COPIES) if cold else 1
        self._memory, self._turns = self._allocate((TIMED + self.copies) * self.size), itertools.count()
        self._workspace, self._workspace_bytes = self._allocate(0), 0

        for at in tensors:
            place = self.places[at]
            self.device.copy(self._at(DRAWN) + place.start, self._words[at] + place.low, place.bytes, self.stream)
        for number in range(self.copies):
            self._copy(TIMED + number, DRAWN)
        floats = (x for at, x in self.places.items() if x.flat.dtype in FLOATS or at not in tensors)
        halvings = lang.Size(min(k.bit_length() // 2, MAX_HALVINGS))  # so that sums stay small enough for `exp`
        self._launch(
            [self._kernel(draw, x.flat, lang.Size(x.start % 2**31), halvings) for x in floats], [self._at(DRAWN)]
        )

    def _allocate(self, size: int) -> Any:
        return self.device.allocate(size, self.stream)

    def _at(self, copy: int) -> int:
        return int(self._memory.pointer + copy * self.size)

    def _copy(self, target: int, source: int) -> None:
        self.device.copy(self._at(target), self._at(source), self.size, self.stream)

    def _kernel(self, function: Callable[..., None], *arguments: Any) -> lang.Launch:
        return lang.launch(function, 2 * self.device.target.sms, *arguments)

    def _launch(self, launches: Sequence[lang.Launch], words: list[int]) -> None:
        self.device.load(launches)(words, self.stream)

    def reserve(self, workspace_bytes: int) -> None:
        """Before programs that need so much are run or captured."""
        if workspace_bytes > self._workspace_bytes:
            self._workspace, self._workspace_bytes = self._allocate(workspace_bytes), workspace_bytes

    def _run(self, program: Program, copy: int, stream: int) -> None:
        words = dict(enumerate(self._words)) | {at: self._at(copy) + x.start - x.low for at, x in self.places.items()}
        program([*words.values(), self._workspace.pointer], stream)

    def timed(self, program: Program, calls: int, stream: int) -> None:
        for turn in itertools.islice(self._turns, calls):
            self._run(program, TIMED + turn % self.copies, stream)

    def expect(self, untuned: Program, is_product: bool) -> None:
        """NumPy's results for the drawn data. If it would be slow, or cannot lay them out, those of `untuned`."""
        self._copy(EXPECTED, DRAWN)
        names = [found.name for found in self.arguments.arrays().values()]
        is_large = self.size > REFERENCE_BYTES or self.posed.job.operations > REFERENCE_TERMS[is_product]
        if is_large or any(name.startswith("out") and "." in name for name in names):
            return self._run(untuned, EXPECTED, self.stream)
        self.device.download(self._at(DRAWN), copy := np.empty(self.size, np.uint8), self.stream)
        places = iter(self.places.values())

        def drawn(found: Any) -> np.ndarray:
            array = next(places).within(copy)
            return array.conj() if found.framework.is_conjugated(found.array) else array.copy()

        for tensor, values in zip(self.posed.written, leaves(reference(self.arguments.map_arrays(drawn))), strict=True):
            with np.errstate(all="ignore"):
                self.places[tensor.pointer.index].within(copy)[...] = dtypes.cast(values, tensor.dtype)
        uploaded = self.device.upload(copy, self.stream)
        self.device.copy(self._at(EXPECTED), uploaded.pointer, self.size, self.stream)

    @functools.cached_property
    def _comparisons(self) -> list[tuple[Program, Any, np.ndarray]]:
        found = []
        for tensor in self.posed.written:
            flat, findings = self.places[tensor.pointer.index].flat, np.empty((2, 2 * self.device.target.sms * THREADS))
            other = attrs.evolve(flat, pointer=attrs.evolve(flat.pointer, index=1))
            program = self.device.load([self._kernel(compare, flat, other, Tensor.of(Slot(2), f64, findings.shape))])
            found.append((program, self._allocate(findings.nbytes), findings))
        return found

    def agrees(self, program: Program) -> bool:
        self._copy(TRIAL, DRAWN)
        self._run(program, TRIAL, self.stream)
        for comparison, buffer, findings in self._comparisons:
            comparison([self._at(TRIAL), self._at(EXPECTED), buffer.pointer], self.stream)
            self.device.download(buffer.pointer, findings, self.stream)
        return all(verdict(findings) for _, _, findings in self._comparisons)
