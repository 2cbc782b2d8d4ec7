"""Twelve kernels for the layers of a network, whose M changes from call to call, and would else need about thirty.

They are those with which the model loses least, over fourteen layers' sizes and M up to 4096.
"""

import functools
from typing import Any

import numpy as np

from ..problem import Problem
from .space import Space, Traits

MARGIN = 1.15  # by which any other must be predicted to win
MAX_ROWS, LAYER_UNIT = 4096, 128
KERNELS = (  # the tile, the warps down it, ping-pong, the cluster, and swap
    (64, 16, 128, 4, True, 1, 1, True),
    (64, 32, 128, 4, True, 1, 2, False),
    (64, 64, 128, 4, True, 1, 2, False),
    (64, 160, 64, 4, False, 2, 1, False),
    (128, 64, 64, 8, False, 1, 2, False),
    (128, 96, 64, 4, True, 2, 1, True),
    (128, 128, 64, 4, True, 1, 2, False),
    (128, 160, 64, 4, True, 1, 2, False),
    (128, 160, 64, 4, True, 2, 1, True),
    (128, 192, 64, 4, True, 2, 1, False),
    (128, 192, 64, 4, True, 2, 1, True),
    (128, 256, 64, 8, False, 2, 1, False),
)


def is_layer(problem: Problem, traits: Traits) -> bool:
    *batch, m, n = problem.shape
    is_plain = traits.hopper and (traits.itemsize, traits.planes) == (2, 2) and not any(traits.sources)
    sized = not batch and m <= MAX_ROWS and n % LAYER_UNIT == 0 and problem.k % LAYER_UNIT == 0
    return is_plain and sized


@functools.lru_cache(maxsize=16)
def stocked(space: Space) -> Any:
    """Its places that are among them."""
    kinds = np.column_stack([*space.tile, space.warps[0], space.pingpong, *space.cluster, space.swap])
    return np.flatnonzero((kinds[:, None] == np.array(KERNELS)).all(2).any(1) & space.specialised)
