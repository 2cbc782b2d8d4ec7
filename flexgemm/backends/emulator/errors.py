"""What the emulator reports."""

import linecache

from ...lang import ir


class KernelError(RuntimeError):
    """A kernel did something that is undefined on the hardware."""


class MemoryFault(KernelError):
    """An access outside any array, a misaligned one, or a read of what nothing wrote."""


class RaceError(KernelError):
    """Two accesses conflict, and no barrier or wait orders them."""


class DeadlockError(KernelError):
    """Every remaining thread is waiting."""


def located(where: ir.Where) -> str:
    """The kernel's lines, as in a traceback."""
    return "".join(
        f'\n  File "{code.co_filename}", line {line}, in {code.co_name}\n'
        f"    {linecache.getline(code.co_filename, line).strip()}"
        for code, line in reversed(where)
    )
