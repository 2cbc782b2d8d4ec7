"""What the examples share: where they run, and a stopwatch."""

import math
import time

import torch

from flexgemm.backends import device_for_host_arrays

GPU = torch.cuda.is_available() and not device_for_host_arrays().in_host_memory
DEVICE = "cuda" if GPU else "cpu"
OURS = "flexgemm, emulated" if device_for_host_arrays().in_host_memory else "flexgemm"


def _clock():
    if GPU:
        torch.cuda.synchronize()  # the whole device, so CuPy's work too
    return time.perf_counter()


def _run(function, calls=1):
    start = _clock()
    for _ in range(calls):
        result = function()
    return result, (_clock() - start) / calls


def timed(name, function, *, warm=True):
    """Print how long a call takes by the clock, and return its result.

    A first call compiles and warms up, unless `warm` is false. Quick calls are timed as the best of five 20 ms bursts.
    """
    if warm:
        function()
    result, seconds = _run(function)
    if seconds < 0.1:
        seconds = min(_run(function, math.ceil(0.02 / seconds))[1] for _ in range(5))
    print(f"  {name:<44}{seconds * 1e3:10.3f} ms")
    return result


def relative_error(result, expected):
    """Of two tensors, in the Frobenius norm."""
    return float((result.float() - expected).norm() / expected.norm())
