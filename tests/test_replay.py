"""Warm steps on a device, which are replayed. Each is held against PyTorch's gradient of the same formula."""

from unittest import mock

import attrs
import numpy as np
import pytest

import flexgemm as fg
from flexgemm.calling.prepared import DeviceCall, OutOfMemory

from .torch_support import DEVICE, drawn, launches, tensors_on_device, torch

SHAPES = (5, 3), (6, 3), (6,)


@pytest.fixture(autouse=True)
def on_device():
    with tensors_on_device():
        yield


def ours(x, w, bias, scale=0.5):
    return fg.matmul(x, w.T, bias, scale, epilogue=lambda acc, bias, scale: np.tanh(acc + bias) * scale)


def theirs(x, w, bias, scale=0.5):
    return (x @ w.T + bias).tanh() * scale


def step(function, arrays, *others, seed=None):
    result = function(*arrays, *others)
    return result, *torch.autograd.grad(result, arrays, torch.ones_like(result) if seed is None else seed)


def fresh(shapes=SHAPES, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True) for shape in shapes]


def test_a_warm_step_only_launches():
    step(ours, first := fresh())
    with mock.patch("flexgemm.taping.replay.call", None), mock.patch("flexgemm.taping.calls.call", None):
        for scale in (0.25, -2.0):
            with launches() as made:
                found = step(ours, arrays := fresh(), scale)
            torch.testing.assert_close(found, step(theirs, arrays, scale))
            assert len(made) == 5
    assert all(x.grad is None for x in first)


@pytest.mark.parametrize("bias", [(), (1, 6), (5, 1), (2, 1, 6)], ids=str)
def test_sums_along_any_axes(bias):
    for _ in range(2):
        arrays = fresh([(2, 5, 3), (6, 3), bias])
        torch.testing.assert_close(step(ours, arrays), step(theirs, arrays))


def test_a_long_sum_of_halves_is_rounded_once():
    x, w, bias = drawn((2**14, 1), (1, 8), (8,), dtype=torch.bfloat16)
    for _ in range(2):
        result = fg.matmul(x.detach(), w.detach(), bias, epilogue=np.add)
        seed = torch.randint_like(result, -8, 9)
        assert torch.equal(*torch.autograd.grad(result, bias, seed), seed.float().sum(0).bfloat16())


def test_seeds_and_saved_tensors_may_change_their_layouts():
    arrays, (wide,) = fresh(), drawn((7, 7))
    wide = wide.detach()
    for seed in [
        wide[:5, :6],
        wide[:5, 1:],
        wide.T[:5, :6],
        wide[0, 0].expand(5, 6),
        torch._neg_view(wide[:5, :6]),
    ] * 2:
        torch.testing.assert_close(step(ours, arrays, seed=seed), step(theirs, arrays, seed=seed))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().t().contiguous().t(), lambda x: x):
        torch.testing.assert_close(step(ours, arrays), step(theirs, arrays))


def test_a_seed_of_zeros_that_has_no_memory():
    for _ in range(2):
        step(ours, arrays := fresh())
        assert not any(x.any() for x in step(lambda *x: ours(*x).sgn(), arrays)[1:])


def test_second_derivatives():
    def second(function):
        slopes = torch.autograd.grad(function(*arrays).sum(), arrays, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in slopes), arrays)

    step(ours, arrays := fresh())
    torch.testing.assert_close(second(ours), second(theirs))


def test_a_changed_input_is_noticed():
    step(ours, arrays := fresh())
    result = ours(*arrays)
    arrays[0].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_replay_that_runs_out_of_memory_is_planned_again():
    def run(self, words, out):
        if self in made:
            raise OutOfMemory(2**20)
        return plain(self, words, out)

    with launches() as made:
        step(ours, fresh())
    arrays, plain = fresh(), DeviceCall.run
    with mock.patch.object(DeviceCall, "run", run):
        torch.testing.assert_close(step(ours, arrays), step(theirs, arrays))


def test_a_float_in_a_layout_may_change():
    @attrs.frozen
    class Shifted(fg.layouts.Layout):
        matrix: fg.Array
        shift: fg.Scalar
        shape = property(lambda self: self.matrix.shape)

        def element(self, *index):
            return self.matrix[index] + self.shift

    def shifted(b, shift):
        return fg.matmul(Shifted(a, shift), b)

    a, arrays = fresh()[0].detach(), fresh([(3, 6)])
    for shift in (1.5, 2.0, -3.0):
        torch.testing.assert_close(step(shifted, arrays, shift), step(lambda b, x: (a + x) @ b, arrays, shift))
