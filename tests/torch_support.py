"""For the tests of PyTorch's gradients, compiler and sharding."""

import contextlib
from unittest import mock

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
