"""The emulator runs the real kernels on NumPy, and turns races, stray accesses and deadlocks into Python errors."""

from .device import EMULATOR, Emulator
from .errors import DeadlockError, KernelError, MemoryFault, RaceError

__all__ = ["EMULATOR", "DeadlockError", "Emulator", "KernelError", "MemoryFault", "RaceError"]
