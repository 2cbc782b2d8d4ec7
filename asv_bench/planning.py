"""`python -m asv_bench.planning`: what choosing schedules costs on the host. It plans for an H100, with no GPU."""

import random
import statistics
import time

import numpy as np

import flexgemm as fg

LAYERS = (1024, 1024), (4096, 4096), (28672, 4096), (4096, 14336)  # N and K


def plan(m: int, n: int, k: int) -> fg.Plan:
    return fg.Gemm().plan(np.empty((m, k), np.float16), np.empty((n, k), np.float16).T, arch="H100")


def main() -> None:
    draw, seen, times = random.Random(0), set(), []
    for _ in range(500):
        sizes, start = [8 * round(2 ** draw.uniform(3, 11)) for _ in "mnk"], time.perf_counter()
        (kernel,) = plan(*sizes).kernels
        times += [time.perf_counter() - start] * (id(kernel.launch.kernel) in seen)
        seen.add(id(kernel.launch.kernel))
    print(f"A new shape, whose kernel has been traced: {statistics.median(times) * 1e3:.2f} ms")
    for n, k in LAYERS:
        kernels = {id(x.launch.kernel) for m in range(1, 4097) for x in plan(m, n, k).kernels}
        print(f"M from 1 to 4096, with N = {n} and K = {k}: {len(kernels)} kernels")


if __name__ == "__main__":
    main()
