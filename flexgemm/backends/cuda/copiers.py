"""Threads that copy host memory.

They are reached only through `SimpleQueue`s: a `KeyboardInterrupt` can leave the lock of an executor's future held.
"""

import functools
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np


class Copiers:
    def __init__(self, count: int) -> None:
        """Raises `RuntimeError` if threads cannot be started."""
        self._tasks: SimpleQueue[Any] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        try:
            for _ in range(count):
                (thread := threading.Thread(target=self._serve, name="flexgemm-copier", daemon=True)).start()
                self._threads.append(thread)
        except BaseException:
            for _ in range(count):
                self._tasks.put(None)
            raise

    def start(self, target: np.ndarray, source: Any) -> Callable[[], None]:
        """Start a copy, and give a function to call once, which waits for it."""
        outcome: SimpleQueue[Exception | None] = SimpleQueue()
        self._tasks.put((target, source, outcome))
        return functools.partial(_wait, outcome)

    def close(self) -> None:
        """Wait for every copy, and end the threads."""
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        while task := self._tasks.get():
            outcome, failure = task[2], None
            try:
                np.copyto(*task[:2])
            except Exception as error:
                failure = error
            del task  # so that no array is held once its copy is reported
            outcome.put(failure)


def _wait(outcome: SimpleQueue[Exception | None]) -> None:
    if (failure := outcome.get()) is not None:
        raise failure
