"""Cores: the ways that a group of warps can multiply two tiles in shared memory."""

from .base import WarpGrid
from .dmma import DmmaCore
from .mma import MmaCore
from .scalar import ScalarCore
from .wgmma import WgmmaCore

CORES: dict[str, type[WarpGrid]] = {"wgmma": WgmmaCore, "mma": MmaCore, "dmma": DmmaCore, "scalar": ScalarCore}

__all__ = ["CORES", "WarpGrid"]
