"""`python -m asv_bench.latency`: what the first call costs, each figure from fresh processes."""

import os
import statistics
import subprocess
import sys
import tempfile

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


if __name__ == "__main__":
    main()
