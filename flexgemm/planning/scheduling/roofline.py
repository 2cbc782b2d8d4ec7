"""What a product would take at a GPU's peaks, in microseconds."""

import math
from typing import Any

import numpy as np

from ...backends import Target
from ...kernels.schedule import CORES
from ...lang.dtypes import f64
from ..problem import Matrix, Problem
from .space import Traits


def stored_size(matrix: Matrix) -> float:
    """The bytes that are read for an element of an operand."""
    reads = (node.dtype.itemsize for node in matrix.formula.nodes if node.op == "read")
    return matrix.codes.bits / 8 if matrix.codes else max(reads, default=0)


def term_times(problem: Problem, target: Target) -> Any:
    """For each core, one term of the product at the whole GPU's peak."""
    rates, total = target.rates, problem.accumulator
    products = max(problem.operator.products, len(problem.a.dtypes), len(problem.b.dtypes))
    scalar = rates.double if total == f64 else rates.single * 4 / total.itemsize
    tensor = 2 / problem.b.dtypes[0].itemsize
    return 2e-6 * products / np.array([rates.wgmma * tensor, rates.mma * tensor, rates.dmma, scalar])


def roofline(problem: Problem, target: Target) -> tuple[float, float]:
    """The times that the fastest core's arithmetic, and the least traffic to memory, would take at their peaks."""
    term = term_times(problem, target)[CORES.index(Traits.of(problem, target).cores[0])]
    moved = sum(math.prod(x.distinct_shape) * stored_size(x) for x in (problem.a, problem.b, *problem.results))
    terms = problem.count * math.prod(problem.shape[-2:]) * problem.k * problem.operator.rounds
    return terms * term, moved / target.rates.memory / 1e6
