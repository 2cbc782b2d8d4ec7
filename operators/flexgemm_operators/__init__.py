"""Modular and Hamming products. Once this package is installed, they are also found under `fg.operators`."""

import operator
from typing import Any

import attrs
import numpy as np

import flexgemm as fg
from flexgemm.operators import Core, Stage, Types

INT32, UINT32, INT64 = map(np.dtype, ("int32", "uint32", "int64"))


@attrs.frozen
class Modular(fg.Operator):
    """The product of integer matrices modulo `modulus`, such as a prime, below 2**31. The result is int32."""

    modulus: int = attrs.field(converter=operator.index, validator=[attrs.validators.ge(2), attrs.validators.lt(2**31)])

    tensor_cores = False

    def types(self, a: np.dtype[Any], b: np.dtype[Any]) -> Types:
        if a.kind not in "iu" or b.kind not in "iu":
            raise TypeError(f"Modular takes integers, not {a} and {b}")
        return Types(INT64, INT64, INT32)

    def planes(self, x: Any, types: Types) -> dict[str, Any]:
        return {"residue": (self.widened(x, INT64) % self.modulus).astype(UINT32)}

    def start(self, core: Core) -> Any:
        return core, fg.lang.variable(0, INT64, shape=core.placement.held)

    def step(self, state: Any, stage: Stage) -> None:
        """The sum is kept below the modulus squared, which takes no division."""
        core, total = state
        for x, y, _ in core.terms(stage.a["residue"], stage.b["residue"], stage.depth):
            total += x * y
            total[...] = np.where(total < self.modulus**2, total, total - self.modulus**2)

    def finish(self, state: Any) -> Any:
        return state[1] % self.modulus

    def reference(self, a: np.ndarray, b: np.ndarray) -> Any:
        return (a.astype(object) @ b.astype(object) % self.modulus).astype(INT64)


@fg.lang.instruction("popc.b32 $count, $bits;", {"count": fg.lang.out(INT32), "bits": INT32}, pure=True)
def popcount(threads: fg.lang.Threads, bits: np.ndarray) -> Any:
    return np.bitwise_count(bits.view(UINT32))


@attrs.frozen
class Hamming(fg.Operator):
    """How many bits differ between each row of A and each column of B, whose elements are words of up to 32 bits."""

    tensor_cores = False

    def types(self, a: np.dtype[Any], b: np.dtype[Any]) -> Types:
        if a != b or a.kind != "u" or a.itemsize > 4:
            raise TypeError(f"Hamming takes uint8, uint16 or uint32 on both sides, not {a} and {b}")
        return Types(INT32, INT32, INT32)

    def start(self, core: Core) -> Any:
        return core, fg.lang.variable(0, INT32, shape=core.placement.held)

    def step(self, state: Any, stage: Stage) -> None:
        core, total = state
        for x, y, _ in core.terms(stage.a["value"], stage.b["value"], stage.depth):
            total += popcount(x ^ y)

    def finish(self, state: Any) -> Any:
        return state[1]

    def reference(self, a: np.ndarray, b: np.ndarray) -> Any:
        return np.bitwise_count((a[..., None] ^ b[..., None, :, :]).view(UINT32)).sum(-2, dtype=INT32)
