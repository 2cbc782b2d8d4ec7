"""The method: the same data for all, every result checked, contenders interleaved, and medians."""

import contextlib
import functools
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from .case import OURS, Case

ROUNDS = 20
SAMPLE_SECONDS = 1e-3  # roughly, for one replay of a graph
LONG_SECONDS = 8e-3  # a replay that takes longer evens out the clock by itself, and gets fewer rounds
RIDGE = 250  # operations a byte, under which a case is bound by memory and so is timed with a cold L2
HOST_CALLS = 200
PEER_ERROR = 8  # cuBLAS may round its partial sums to the result's type

Timer = Callable[[], float]


def has_gpu() -> bool:
    try:
        import torch
    except ImportError:
        return False
    return bool(torch.cuda.is_available())


@contextlib.contextmanager
def empty_store() -> Iterator[None]:
    """So that what the user has tuned is neither timed nor changed."""
    from flexgemm.calling.dispatch import forget_calls
    from flexgemm.planning.scheduling import store

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(store, "cache_folder", lambda: Path(folder)):
        forget_calls()
        yield


@functools.cache
def _side_stream() -> Any:
    import torch

    return torch.cuda.Stream()


def device_timer(calls: list[Callable[[], Any]]) -> Timer:
    """Captures the calls in a CUDA graph. The timer replays it, and gives the seconds for one call."""
    import torch

    graph, stream = torch.cuda.CUDAGraph(), _side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        calls[0]()  # cuBLAS sets up its workspace for each stream
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    stream.synchronize()

    def timer() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # so that the timed replay is queued behind work, and the host's delay is not counted
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / len(calls)

    return timer


def host_timer(call: Callable[[], Any], calls: int) -> Timer:
    import torch

    def timer() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - start) / calls

    return timer


def wall_timer(call: Callable[[], Any], calls: int) -> Timer:
    import torch

    def timer() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    return timer


def _by_the_clock(contenders: dict[str, Callable[[], Any]]) -> dict[str, float]:
    import cupy
    import torch

    once = race({name: wall_timer(call, 1) for name, call in contenders.items()}, 1)
    timers = {name: wall_timer(call, math.ceil(SAMPLE_SECONDS / once[name])) for name, call in contenders.items()}
    times = race(timers, ROUNDS if max(once.values()) < LONG_SECONDS else ROUNDS // 5)
    cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()
    return times


def race(timers: dict[str, Timer], rounds: int = ROUNDS) -> dict[str, float]:
    """The tuner's `medians`, with the contenders taking turns in alternating order."""
    from flexgemm.tuning.search import medians

    samples = [{name: timers[name]() for name in list(timers)[:: -1 if turn % 2 else 1]} for turn in range(rounds)]
    return dict(zip(timers, medians([[sample[name] for name in timers] for sample in samples]), strict=True))


def measure(case: Case) -> dict[str, float]:
    """Seconds a call, for each contender."""
    import torch

    torch.manual_seed(0)
    cold = case.clock == "device" and case.operations < RIDGE * case.bytes if case.cold is None else case.cold
    cache = torch.cuda.get_device_properties().L2_cache_size
    trials = [case.build() for _ in range(min(math.ceil(3 * cache / case.bytes), 1024) if cold else 1)]
    for name, contender in trials[0].contenders.items():
        check = trials[0].error if name == OURS else trials[0].peer_error or trials[0].error
        if not (error := check(contender())) <= (1 if name == OURS else PEER_ERROR):
            raise AssertionError(f"{case.name}: {name}'s result is wrong, by {error:.3g} units")
    if case.clock == "host":
        return race(
            {name: host_timer(call, max(HOST_CALLS // case.calls, 10)) for name, call in trials[0].contenders.items()}
        )
    if case.clock == "wall":
        return _by_the_clock(trials[0].contenders)
    estimate = max(case.operations / 6e14, case.bytes / 3e12, 1e-5, 3e-6 * case.calls)
    turns = trials * max(1 + 3 * (case.calls > 1), round(SAMPLE_SECONDS / estimate / len(trials)))
    timers = {name: device_timer([trial.contenders[name] for trial in turns]) for name in trials[0].contenders}
    times = race(timers, ROUNDS if timers[OURS]() * len(turns) < LONG_SECONDS else ROUNDS // 5)
    if torch.cuda.memory_reserved() > torch.cuda.get_device_properties().total_memory / 2:
        torch.cuda.empty_cache()  # what the graphs held
    return times
