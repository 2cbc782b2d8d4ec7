"""A bounded `functools.cache` that keeps a function's signature, which matters to mypy when it takes a class."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def memoised(function: Function) -> Function:
    return cast(Function, functools.lru_cache(maxsize=512)(function))
