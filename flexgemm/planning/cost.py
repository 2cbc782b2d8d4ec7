"""A model of a schedule's time: waves of tiles, each bound by its arithmetic or its bytes."""

import math

from ..backends import Target
from ..kernels.routes_in import vector_bytes
from ..kernels.schedule import Schedule
from ..lang import ceil_div
from .problem import Problem

CLOCK = 1.7e9
TERMS_PER_CYCLE = {"wgmma": 2048, "mma": 1024, "scalar": 96}


class Model:
    def __init__(self, problem: Problem, target: Target) -> None:
        self.problem, self.target = problem, target
        self.alignments = [
            min(0 if view is None else vector_bytes(view, matrix.inner) for view in matrix.views)
            for matrix in (problem.a, problem.b)
        ]

    def seconds(self, schedule: Schedule) -> float:
        problem, (tm, tn, tk), (cm, cn) = self.problem, schedule.tile, schedule.cluster
        m, n = (problem.n, problem.m) if schedule.swap else (problem.m, problem.n)
        tiles = math.prod(problem.batch) * ceil_div(m, tm * cm) * ceil_div(n, tn * cn) * cm * cn
        waves, steps = ceil_div(tiles, self.target.sms), ceil_div(problem.k, tk)
        size = problem.a.dtypes[0].itemsize
        step = (
            tm * tn * tk / TERMS_PER_CYCLE[schedule.core]
            + (tm / cn + tn / cm) * tk * size / 256
            + (tm + tn) * tk * size / 512
            + 20
        )
        epilogue = (
            tm
            * tn
            / 16
            * (0.3 if schedule.pingpong and waves > 1 else 1)
            * (1 if problem.results[0].inner ^ schedule.swap else 2)
        )
        cycles = waves * (steps * step + epilogue) + (1000 if cm * cn > 1 else 0)
        indirect = [x < (16 if schedule.loop == "specialised" else 4) for x in self.alignments]
        if any(indirect) and schedule.pack:
            cycles += 8000 + sum(
                math.prod(x.shape) * size * 2 / 1500 for x, i in zip((problem.a, problem.b), indirect, strict=True) if i
            )
        elif any(indirect):
            cycles += waves * steps * (800 + (tm + tn) * tk / 8)
        return float(cycles / CLOCK)
