"""Ordinary loads, stores and atomics. Global addresses are uint64; shared ones are int32."""

import functools
from typing import Any

import numpy as np

from ..dtypes import DType, boolean, f32, f64, i32, u16, u32, u64, unsigned
from ..instruction import Issuer, Space, Threads, instruction, out, vector
from ..value import Value
from .threads import REDUCTIONS

ADDRESS = {"global": u64, "shared": i32}


@instruction("", {"address": out(i32)}, pure=True)
def shared_base(threads: Threads) -> Any:
    """Where the block's shared memory starts, a multiple of 1024. The printer declares the memory and defines this."""
    return 0


def _words(size: int, doubles: bool = False) -> tuple[DType, DType, int, str]:
    """For an access of `size` bytes: its words in memory and in registers, their number, and PTX's suffix for them."""
    word = f64 if doubles else unsigned(min(size, 4))
    count = size // word.itemsize
    return word, u16 if size == 1 else word, count, f"{f'.v{count}' * (count > 1)}.{word.kind}{8 * word.itemsize}"


@functools.cache
def load_bytes(space: Space, size: int, masked: bool, doubles: bool) -> Issuer:
    """Doubles that are put together from halves are copied before the tensor cores take them."""
    word, register, count, suffix = _words(size, doubles)
    ports: dict[str, Any] = {"words": out(register, count), "address": ADDRESS[space]}
    ptx = f"ld.{space}{suffix} $words, [$address];"
    if masked:
        ports["mask"] = boolean
        ptx = "".join(f"mov.b{8 * register.itemsize} $words[{i}], 0; " for i in range(count)) + f"@$mask {ptx}"

    @instruction(ptx, ports, name=f"load_{space}_{size}{'_if' * masked}")
    def meaning(threads: Threads, address: np.ndarray, mask: Any = True) -> Any:
        return threads.load(space, address, word, count, mask).swapaxes(-1, -2)

    return meaning


@functools.cache
def store_bytes(space: Space, size: int, masked: bool) -> Issuer:
    word, register, count, suffix = _words(size)
    ports: dict[str, Any] = {"address": ADDRESS[space], "words": vector(register, count)}
    ptx = f"{'@$mask ' * masked}st.{space}{suffix} [$address], $words;"

    @instruction(ptx, ports | ({"mask": boolean} if masked else {}), name=f"store_{space}_{size}{'_if' * masked}")
    def meaning(threads: Threads, address: np.ndarray, words: np.ndarray, mask: Any = True) -> None:
        threads.store(space, address, words.swapaxes(-1, -2).astype(word), mask)

    return meaning


def load(space: Space, address: Any, dtype: DType, count: int = 1, mask: Any = True) -> Value:
    """`count` consecutive elements (16 bytes at most) from each address, on a new last axis; zeros where masked."""
    size, masks = dtype.itemsize * count, [] if mask is True else [mask]
    words: Value = load_bytes(space, size, bool(masks), dtype == f64)(address, *masks)
    return words.astype(_words(size, dtype == f64)[0]).view(dtype)


def store(space: Space, address: Any, values: Value, mask: Any = True) -> None:
    """Store the last axis of `values` (16 bytes at most) at each address where `mask` holds."""
    size, masks = values.dtype.itemsize * values.shape[-1], [] if mask is True else [mask]
    store_bytes(space, size, bool(masks))(address, values.view(_words(size)[0]), *masks)


@instruction("st.release.sys.global.s32 [$address], $word;", {"address": u64, "word": i32})
def publish(threads: Threads, address: np.ndarray, word: np.ndarray) -> None:
    """Whoever sees this word, even the host, also sees the accesses before it."""
    threads.store("global", address, word[..., None], True)


@functools.cache
def load_parameter(word: DType) -> Issuer:
    """A word of a `Table`, through the constant cache. That is fast if the whole warp reads the same one."""
    ptx = f"{{ .reg .u64 p; cvta.to.param.u64 p, $address; ld.param.u{8 * word.itemsize} $word, [p]; }}"

    @instruction(ptx, {"word": out(word), "address": u64}, name=f"load_parameter_{word.itemsize}", pure=True)
    def meaning(threads: Threads, address: np.ndarray) -> Any:
        return threads.load("global", address, word, 1)[..., 0]

    return meaning


_ATOMIC_TYPES = {i32: "s32", u32: "u32", u64: "u64", f32: "f32", f64: "f64"}
_COMBINE: dict[str, Any] = {
    **REDUCTIONS,
    "and": np.bitwise_and,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


@functools.cache
def atomic(operation: str, space: Space, dtype: DType, *, ordered: bool = False) -> Issuer:
    """`old = atomic(...)(address, value)`; "cas" takes the expected value before the new one.

    One that is `ordered` publishes the accesses before it, and sees what the earlier such ones published.
    """
    values = {"expected": dtype, "value": dtype} if operation == "cas" else {"value": dtype}
    suffix = _ATOMIC_TYPES[dtype] if operation in ("add", "min", "max") else f"b{8 * dtype.itemsize}"
    opcode = f"atom{'.acq_rel.gpu' * ordered}.{space}.{operation}.{suffix}"
    ptx = f"{opcode} $old, [$address], {', '.join('$' + key for key in values)};"
    ports: dict[str, Any] = {"old": out(dtype), "address": ADDRESS[space], **values}

    @instruction(ptx, ports, name=f"atomic_{operation}_{space}{'_ordered' * ordered}")
    def meaning(threads: Threads, address: np.ndarray, *operands: np.ndarray) -> Any:
        found, waiting = np.zeros(address.shape, dtype), np.arange(address.size)
        while len(waiting):  # of those at one address, one at a time
            firsts, now = np.unique(address.flat[waiting], return_index=True)[1], np.zeros(address.shape, bool)
            now.flat[waiting[firsts]], waiting = True, np.delete(waiting, firsts)
            old = threads.load(space, address, dtype, 1, now, queue="atomic")[..., 0]
            threads.store(space, address, _COMBINE[operation](old, *operands)[..., None], now, queue="atomic")
            found[now] = old[now]
        return found

    return meaning
