"""The emulator as a `Device`: a small GPU whose memory is the host's."""

import collections
import functools
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from ...lang import Launch, Slot, TensorMap
from ...lang.arguments import Table
from ..device import Program
from ..targets import TARGETS, Target
from ..transfers import Transfers
from .errors import KernelError
from .interpreter import Cluster
from .memory import GlobalMemory, HostBuffer, HostMailbox

SMS, CACHE_BYTES = 4, 2**10
MAX_OPERATIONS = 2**31


class Emulator:
    label = "the emulator"
    in_host_memory = True

    def __init__(self, arch: str = "sm_90a") -> None:
        like = TARGETS[arch]
        self.target = Target.queried(self.label, like.arch, SMS, like.shared_bytes, CACHE_BYTES, like.memory_bytes)
        self.memory = GlobalMemory()

    def check_size(self, operations: int) -> None:
        if operations > MAX_OPERATIONS:
            raise ValueError(
                f"this product is too large for the emulator: it has about {operations:,} terms, "
                f"and the limit is {MAX_OPERATIONS:,}. It needs an NVIDIA GPU"
            )

    def load(self, launches: Sequence[Launch]) -> Program:
        def run(words: Sequence[Any], stream: int) -> None:
            with np.errstate(all="ignore"):
                for launch in launches:
                    tables = {x: self._filled(x, words) for x in launch.arguments if isinstance(x, Table)}
                    arguments = [tables[x].pointer if x in tables else _resolve(x, words) for x in launch.arguments]
                    self._run(attrs.evolve(launch, blocks=_resolve(launch.blocks, words)), arguments)

        return run

    def _filled(self, table: Table, words: Sequence[Any]) -> HostBuffer:
        table.filler(data := table.data.copy())(words)
        return self.memory.adopt(data)

    def _run(self, launch: Launch, arguments: list[Any]) -> None:
        """Blocks start in order as SMs come free, and take turns."""
        kernel = launch.kernel
        if kernel.shared_bytes > self.target.shared_bytes or launch.blocks % kernel.cluster or kernel.threads % 32:
            raise KernelError(f"{kernel.name} has too much shared memory, a partial cluster or a partial warp")
        unstarted = collections.deque(range(0, launch.blocks, kernel.cluster))
        running: list[Cluster] = []
        while unstarted or running:
            while unstarted and len(running) * kernel.cluster < SMS:
                running.append(Cluster(kernel, unstarted.popleft(), launch.blocks, arguments, self.memory))
            running = [cluster for cluster in running if cluster.advance()]

    def allocate(self, size: int, stream: int) -> HostBuffer:
        return self.memory.allocate(size)

    def upload(self, memory: np.ndarray, stream: int) -> HostBuffer:
        return self.memory.adopt(memory)

    def download(self, pointer: int, memory: np.ndarray, stream: int) -> None:
        if memory.nbytes and pointer != memory.ctypes.data:
            memory.reshape(-1).view(np.uint8)[:] = self.memory.span(pointer, pointer + memory.nbytes)

    def transfers(self, stream: int) -> Transfers:
        return Transfers(self, stream)

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        self.memory.span(target, target + size)[:] = self.memory.span(source, source + size)

    def clear(self, pointer: int, size: int, stream: int) -> None:
        self.memory.span(pointer, pointer + size)[:] = 0

    def mailbox(self, size: int, stream: int) -> HostMailbox:
        return HostMailbox(self.memory, size)

    def timer(self, works: Sequence[Callable[[int], None]]) -> Callable[[], list[float]]:
        return lambda: [timeit.timeit(functools.partial(work, 0), number=1) for work in works]


def _resolve(argument: Any, words: Sequence[Any]) -> Any:
    if isinstance(argument, Slot):
        word = words[argument.index]
        return np.frombuffer(word, argument.dtype) if isinstance(word, bytes) else word + argument.offset
    if not isinstance(argument, TensorMap):
        return argument
    tensor = attrs.evolve(argument, pointer=_resolve(argument.pointer, words))
    aligned = all(0 <= x < 2**40 and x % 16 == 0 for x in tensor.strides) and tensor.pointer % 16 == 0  # type: ignore[operator]
    sized = all(0 < x <= 2**32 for x in tensor.shape) and all(0 < x <= 256 for x in tensor.box)
    row = tensor.box[0] * tensor.itemsize
    if not (aligned and sized and row % 16 == 0 and (tensor.swizzle == 16 or row <= tensor.swizzle in (32, 64, 128))):
        raise KernelError(f"the driver would refuse this tensor map: {tensor}")
    return tensor


EMULATOR = Emulator()
