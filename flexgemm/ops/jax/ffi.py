"""A handler for XLA's foreign function interface, which hands Python a custom call's addresses and its stream.

It reads the structs of `xla/ffi/api/c_api.h` as 64-bit words, since ctypes' fields would take longer than the launch.
"""

import ctypes
import itertools
import operator
import secrets
import threading
import traceback
from collections.abc import Callable, Generator
from types import SimpleNamespace
from typing import Any, cast

import jax

from ...memo import memoised

Target = Callable[[list[int], int | None], None]  # of the operands' and results' addresses, and the stream if any
NAME = "flexgemm"
VERSION = 0, 3  # of the interface. XLA refuses a handler whose structs it no longer has.

# The words at which fields lie, by struct.
_EXTENSION, _API, _CONTEXT, _OPERANDS, _RESULTS, _ATTRIBUTES = 1, 2, 3, 5, 10, 15  # CallFrame
_COUNT, _ITEMS, _VALUES = 2, 4, 5  # Args and Rets; Attrs
_DATA, _SCALAR = 3, 1  # Buffer; Scalar
_KIND, _METADATA = 1, 3  # Metadata_Extension
_VERSION, _TRAITS = 3, 4  # Metadata
_CREATE_ERROR, _GET_STREAM = 6, 10  # Api
_ASKS_FOR_METADATA, _INTERNAL_ERROR = 1, 13

_memory = memoryview((ctypes.c_char * (2**63 - 8)).from_address(0)).cast("B").cast("Q")  # by address // 8
_Arguments = ctypes.c_uint64 * 4  # both functions take their struct's size, an extension, and two fields

# Nothing tells when XLA has dropped the last executable with a number, so they stay. Another process's is not found.
_targets: dict[int, Target] = {}
_numbers = itertools.count(secrets.randbits(62))


@memoised
def number_of(target: Target) -> int:
    """A custom call to `NAME` runs the target whose number is its only attribute, a uint64."""
    _targets[number := next(_numbers)] = target
    return number


@memoised
def _function(address: int) -> Any:
    """One of XLA's. It is too short to release the GIL for."""
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)


def _run(frame: int, api: int, has_stream: bool) -> Any:
    """Null, or an error."""
    memory = _memory
    if (extension := memory[frame + _EXTENSION] >> 3) and memory[extension + _KIND] % 2**32 == _ASKS_FOR_METADATA:
        metadata = memory[extension + _METADATA] >> 3
        memory[metadata + _VERSION], memory[metadata + _TRAITS] = VERSION[0] | VERSION[1] << 32, 0
        return None
    addresses, stream = [], None
    for buffers in (frame + _OPERANDS, frame + _RESULTS):
        first = memory[buffers + _ITEMS] >> 3
        for buffer in memory[first : first + memory[buffers + _COUNT]]:
            addresses.append(memory[(buffer >> 3) + _DATA])
    if has_stream:
        arguments = _Arguments(32, 0, memory[frame + _CONTEXT])
        if error := _function(memory[api + _GET_STREAM])(arguments):
            return error
        stream = arguments[3]
    attribute = memory[memory[frame + _ATTRIBUTES + _VALUES] >> 3] >> 3
    if (target := _targets.get(memory[memory[attribute + _SCALAR] >> 3])) is None:
        raise LookupError("this function was compiled in another process, and flexgemm's calls hold only there")
    return target(addresses, stream)


class _Handler(threading.local):
    """Nothing may be raised into ctypes, which would print it and return rubbish to XLA.

    A Ctrl-C that came while XLA had the thread is raised as soon as Python has it, before a function could reach a
    `try`. So calling this resumes the thread's own generator, which is already within one.
    """

    __call__: Any = property(operator.attrgetter("send"))

    def __init__(self, has_stream: bool, xla: SimpleNamespace) -> None:
        self.send = self._answers(has_stream, xla).send
        self.send(cast(int, None))

    @staticmethod
    def _answers(has_stream: bool, xla: SimpleNamespace) -> Generator[Any, int, None]:
        answer = None
        while True:
            try:
                while True:
                    frame = (yield answer) >> 3
                    xla.api = _memory[frame + _API] >> 3  # kept, for an interrupt loses the frame
                    answer = _run(frame, xla.api, has_stream)
            except GeneratorExit:
                return
            except BaseException:
                message = ctypes.create_string_buffer(traceback.format_exc().encode(errors="replace"))
                create = _function(_memory[xla.api + _CREATE_ERROR])
                answer = create(_Arguments(28, 0, ctypes.addressof(message), _INTERNAL_ERROR))


_Callback = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
HANDLERS = {platform: _Callback(_Handler(platform == "CUDA", SimpleNamespace())) for platform in ("cpu", "CUDA")}
for _platform, _handler in HANDLERS.items():
    jax.ffi.register_ffi_target(NAME, jax.ffi.pycapsule(_handler), _platform)
