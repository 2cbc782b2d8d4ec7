"""The cases as asv benchmarks. A family is measured in one process, in `setup_cache`, so that CUDA starts once.

asv tells caches apart by the line that defines them, so each family needs a `setup_cache` of its own.
"""

import math

from .case import OURS, fastest_peer
from .cases import cases
from .measure import empty_store, has_gpu, measure

Times = dict[str, dict[str, float]]  # by case, then by contender; empty where there is no GPU


class _Family:
    param_names = ("case",)
    timeout = 900
    unit = "seconds"

    def __init_subclass__(cls) -> None:
        cls.cases = {f"{case.group} {case.variant}": case for case in cases([cls.__name__.lower()])}
        cls.params = [list(cls.cases)]
        cls.setup_cache.timeout = cls.timeout

    def measured(self) -> Times:
        with empty_store():
            return {name: measure(case) for name, case in self.cases.items()} if has_gpu() else {}

    def track_flexgemm(self, times: Times, case: str) -> float:
        return times[case][OURS] if times else math.nan

    def track_fastest_peer(self, times: Times, case: str) -> float:
        return fastest_peer(times[case]) if times else math.nan


class Squares(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Llama(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Odd(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Mixed(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Wide(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Middling(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Single(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Double(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Dgemm(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Int8(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Fp8(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Weights(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Deep(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Decode(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Thin(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Ampere(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Derivation(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Fused(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Paper(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Structured(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Pairs(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Semirings(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Batched(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Ragged(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Gradients(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Grouped(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Engines(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Inception(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Contractions(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Spgemm(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Tiled(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Reused(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Spmm(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Training(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Host(_Family):
    def setup_cache(self) -> Times:
        return self.measured()


class Interfaces(_Family):
    def setup_cache(self) -> Times:
        return self.measured()
