"""Timing launches on the GPU alone. They are captured in graphs, so that the host's time to launch is left out."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver as cu

from .driver import check


class Timer:
    def __init__(
        self, context: contextlib.AbstractContextManager[None], works: Sequence[Callable[[int], None]]
    ) -> None:
        self._context, self._handles = context, contextlib.ExitStack()
        weakref.finalize(self, self._handles.close).atexit = False
        with context:
            check(cu.cuStreamSynchronize(0))  # its own stream does not wait for the default one
            flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
            self._stream = self._owned(cu.cuStreamCreate(flags), cu.cuStreamDestroy)
            self._events = [self._owned(cu.cuEventCreate(0), cu.cuEventDestroy) for _ in range(len(works) + 1)]
            self._graphs = [self._captured(work) for work in works]

    def _owned(self, result: tuple[Any, ...], destroy: Callable[[Any], Any]) -> Any:
        self._handles.callback(destroy, handle := check(result))
        return handle

    def _captured(self, work: Callable[[int], None]) -> Any:
        check(cu.cuStreamBeginCapture(self._stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            work(int(self._stream))
        finally:
            graph = self._owned(cu.cuStreamEndCapture(self._stream), cu.cuGraphDestroy)
        runnable = self._owned(cu.cuGraphInstantiate(graph, 0), cu.cuGraphExecDestroy)
        check(cu.cuGraphUpload(runnable, self._stream))
        return runnable

    def __call__(self) -> list[float]:
        """The last graph also runs first, untimed, so that the host is ahead from the start."""
        with self._context:
            try:
                for graph, event in zip((self._graphs[-1], *self._graphs), self._events, strict=True):
                    check(cu.cuGraphLaunch(graph, self._stream))
                    check(cu.cuEventRecord(event, self._stream))
            finally:  # even if interrupted, for the caller may then free the memory that they use
                check(cu.cuStreamSynchronize(self._stream))
            return [check(cu.cuEventElapsedTime(*ends)) / 1e3 for ends in itertools.pairwise(self._events)]
