"""Caches that cannot grow without bound."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])
Item = TypeVar("Item")


def memoised(function: Function) -> Function:
    """It keeps the function's signature, which matters to mypy when that takes a class."""
    return cast(Function, functools.lru_cache(maxsize=512)(function))


class Bounded(dict[Any, Item]):
    """It forgets everything when it is full, so that a hit costs no more than a look-up."""

    def __init__(self, most: int) -> None:
        self.most = most

    def __setitem__(self, key: Any, item: Item) -> None:
        if len(self) >= self.most:
            self.clear()
        super().__setitem__(key, item)
