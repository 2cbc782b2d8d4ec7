"""The cases as asv benchmarks. All are measured in one process, in `setup_cache`, so that CUDA starts once."""

import math

from .cases import OURS, cases
from .measure import has_gpu, measure

CASES = {case.name: case for case in cases()}


class Products:
    params = [list(CASES)]  # noqa: RUF012
    param_names = ("case",)

    def setup_cache(self) -> dict[str, dict[str, float]]:
        return {name: measure(case) for name, case in CASES.items()} if has_gpu() else {}

    setup_cache.timeout = 1800

    def track_seconds(self, times: dict[str, dict[str, float]], case: str) -> float:
        return times[case][OURS] if times else math.nan

    track_seconds.unit = "seconds"

    def track_seconds_of_fastest_peer(self, times: dict[str, dict[str, float]], case: str) -> float:
        return min(times[case][peer] for peer in CASES[case].peers) if times else math.nan

    track_seconds_of_fastest_peer.unit = "seconds"
