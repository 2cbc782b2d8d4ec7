"""Matrix products for NVIDIA GPUs, composed in Python and compiled at run time.

The public names are in `__init__.pyi`. They load on first use: importing ml_dtypes alone can take most of a second.
"""

from typing import Any

import lazy_loader

__version__ = "0.1.0"
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    return globals().setdefault(name, _load(name))
