"""The primitive that XLA runs as a call to `ffi`'s handler. It has no rules but that: see `operation`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from . import ffi

_primitive = Primitive(ffi.NAME)
_primitive.multiple_results = True


def custom_call(target: ffi.Target, results: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    """`results` have the shapes and types of those that `target` writes. All are row-major."""
    shaped = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in results)
    return list(_primitive.bind(*arrays, target=target, results=shaped))


def _eagerly(*arrays: Any, **parameters: Any) -> Any:
    with jax.disable_jit(False):
        return _jitted(**parameters)(*arrays)


@functools.lru_cache(maxsize=1024)
def _jitted(**parameters: Any) -> Any:
    return jax.jit(functools.partial(_primitive.bind, **parameters))


def _lowered(context: Any, *arrays: Any, target: ffi.Target, results: Any) -> Any:
    if "cpu" in context.module_context.platforms:
        # XLA then runs it before the call returns. A thread of its own could want the GIL while Python is exiting.
        context.module_context.add_host_callback(target)
    return jax.ffi.ffi_lowering(ffi.NAME)(context, *arrays, number=np.uint64(ffi.number_of(target)))


_primitive.def_impl(_eagerly)
_primitive.def_abstract_eval(lambda *arrays, target, results: results)
mlir.register_lowering(_primitive, _lowered)
