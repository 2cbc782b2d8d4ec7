"""Components from other packages, which name them in the entry points `flexgemm.layouts` and so on."""

from collections.abc import Callable
from typing import Any


def finder(group: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, which loads a plugin when it is first named."""

    def find(name: str) -> Any:
        if not name.startswith("_"):
            from importlib.metadata import entry_points  # it is slow to import

            for entry in entry_points(group=group, name=name):
                return entry.load()
        raise AttributeError(f"{group} has no {name!r}, and no installed plugin provides it")

    return find
