"""`python -m asv_bench.latency`: what the first call and the command line cost, each figure from fresh processes."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

REPEATS = 3

# CUDA and the library are loaded, by a product of another type, before the clock starts.
PROGRAM = """
import gc, time
start = time.perf_counter()
import flexgemm as fg
imported = time.perf_counter()
fg.matmul
print(imported - start, time.perf_counter() - imported)
import torch
fg.matmul(*torch.ones(2, 8, 8, device="cuda"))
for n in (4096, 4095):
    a = torch.ones(n, n, device="cuda", dtype=torch.bfloat16)
    torch.cuda.synchronize()
    gc.collect()  # a full collection of PyTorch's objects would take longer than the call
    start = time.perf_counter()
    fg.matmul(a, a)
    print(time.perf_counter() - start)
"""
LABELS = ("import flexgemm", "loading it, at first use", "first 4096^3 (one kernel)", "first 4095^3 (two kernels)")
SCRIPT = "import numpy as np{}; a, b = np.load('a.npy'), np.load('b.npy'); np.save('c.npy', {})"
COMMANDS = {
    "flexgemm matmul": ["-m", "flexgemm", "matmul", "a.npy", "b.npy", "-o", "c.npy"],
    "NumPy": ["-c", SCRIPT.format("", "a @ b")],
    "CuPy": ["-c", SCRIPT.format(", cupy", "cupy.asnumpy(cupy.asarray(a) @ cupy.asarray(b))")],
}


def command_line(n: int) -> list[float]:
    """The seconds that each command takes, from float32 files to a file. A first run fills the caches."""
    a, b = np.random.default_rng().standard_normal((2, n, n), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/a.npy", a)
        np.save(f"{folder}/b.npy", b)
        expected, paths = a @ b, os.pathsep.join(map(os.path.abspath, sys.path))

        def timed(arguments: list[str]) -> float:
            start = time.perf_counter()
            subprocess.check_output([sys.executable, *arguments], cwd=folder, env=os.environ | {"PYTHONPATH": paths})
            seconds = time.perf_counter() - start
            np.testing.assert_array_less(abs(np.load(f"{folder}/c.npy") - expected).max(), 1e-4 * n**0.5)
            os.remove(f"{folder}/c.npy")
            return seconds

        return [statistics.median([timed(x) for _ in range(1 + REPEATS)][1:]) for x in COMMANDS.values()]


def run(cache: str) -> list[float]:
    settings = {"FLEXGEMM_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}  # NVRTC has a cache of its own, in the driver
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=os.environ | settings)
    return list(map(float, output.split()))


def main() -> None:
    cold, warm = [], []
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(run(cache))
            warm.append(run(cache))
    print(f"{'ms':30}{'empty cache':>12}{'from disk':>12}")
    for at, label in enumerate(LABELS):
        print(f"{label:30}" + "".join(f"{1e3 * statistics.median(x[at] for x in runs):12.0f}" for runs in (cold, warm)))
    print(f"\n{'ms, from files to a file':30}" + "".join(f"{name:>16}" for name in COMMANDS))
    for n in (256, 4096):
        print(f"{f'{n}^3 in float32':30}" + "".join(f"{1e3 * seconds:16.0f}" for seconds in command_line(n)))


if __name__ == "__main__":
    main()
