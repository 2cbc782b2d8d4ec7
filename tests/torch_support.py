"""For the tests of PyTorch's gradients, compiler and sharding."""

import contextlib
import ctypes
import weakref
from unittest import mock

import numpy as np
import pytest

from flexgemm.backends import device_for_host_arrays
from flexgemm.calling import dispatch
from flexgemm.calling.groups import dispatch as group_dispatch

torch = pytest.importorskip("torch")
DEVICE = "cpu" if device_for_host_arrays().in_host_memory else "cuda"


def drawn(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype).to(DEVICE).requires_grad_() for shape in shapes]


def check_gradients(function, *arrays):
    """Also that the results are those of a call with no gradients."""

    def floats(*arrays):
        results = function(*arrays)
        return tuple(x for x in (results if isinstance(results, tuple | list) else [results]) if x.dtype != torch.bool)

    torch.testing.assert_close(floats(*arrays), floats(*(x.detach() for x in arrays)))
    assert torch.autograd.gradcheck(floats, arrays, fast_mode=DEVICE == "cpu")


@contextlib.contextmanager
def launches():
    """A list of the calls that reach a device."""
    made = []

    def spied(kind):
        run = kind.run
        return mock.patch.object(kind, "run", lambda self, *rest: made.append(self) or run(self, *rest))

    with spied(dispatch.DeviceCall), spied(group_dispatch.GroupCall):
        yield made


@contextlib.contextmanager
def tensors_on_device():
    """With no GPU, the CPU's tensors count as the emulator's own, and so take the paths that a GPU's do."""
    from flexgemm.calling import keys
    from flexgemm.interop import UNREADY
    from flexgemm.interop.torch import Torch, torch_type

    device, buffers, on_host = device_for_host_arrays(), weakref.WeakKeyDictionary(), Torch.read

    def pointer(x):
        if (storage := x.untyped_storage()).nbytes():
            memory = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
            buffers[storage] = device.memory.adopt(np.ctypeslib.as_array(memory))
        return x.data_ptr()

    def read(self, x, words):
        if (key := on_host(self, x, [])) is UNREADY:
            return key
        words.append(pointer(x))
        return x.shape, x.stride(), words[-1] & 15, x.dtype, key[-1]

    members = {
        "read": read,
        "pointer": staticmethod(pointer),
        "device": lambda self, x: device,
        "is_at_hand": lambda self, x: False,
        "allocator": lambda self, like, shape, dtype: lambda: torch.empty(shape, dtype=torch_type(dtype)),
        "list_allocator": lambda self, like, shapes, dtypes: (
            lambda: [torch.empty(tuple(x), dtype=torch_type(y)) for x, y in zip(shapes, dtypes, strict=True)]
        ),
        "stream_getter": lambda self, like: int,
    }
    with contextlib.ExitStack() as stack:
        if DEVICE == "cpu":
            stack.enter_context(mock.patch.multiple(Torch, **members))
            stack.enter_context(mock.patch.dict(keys.READERS))
            stack.callback(dispatch.forget_calls)
            for kind in (torch.Tensor, torch.nn.Parameter):
                keys.READERS.pop(kind, None)
            dispatch.forget_calls()
        yield
