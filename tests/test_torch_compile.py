"""Under torch.compile a call is one operator, in a graph with no breaks."""

import argparse
import collections
import enum
import functools

import attrs
import numpy as np
import pytest
import scipy.special

import flexgemm as fg
from flexgemm.epilogues import GELU, Bias, Gated
from flexgemm.ops.bundle import Bundle
from flexgemm.taping.calls import Call

from .torch_support import DEVICE, drawn, torch

SLOPE, ROOT, Pair = 0.1, np.sqrt(2), collections.namedtuple("Pair", "first second")
SPEC = fg.Gemm(epilogue=lambda acc, bias: scipy.special.expit(acc + bias), transform_a=np.abs)


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def leaky(acc, bias, slope=None):
    return np.where(acc + bias > 0, acc + bias, (slope or SLOPE) * (acc + bias))


def check(function, *arrays, backend="aot_eager", compiled=None, **options):
    if compiled is None:
        compiled = torch.compile(function, fullgraph=True, backend=backend, **options)
    found, expected = (f(*arrays) for f in (compiled, function))
    torch.testing.assert_close(found, expected)
    if wanted := [x for x in arrays if x.requires_grad]:
        gradients = (torch.autograd.grad(x.square().sum(), wanted, allow_unused=True) for x in (found, expected))
        torch.testing.assert_close(*gradients)
    return compiled


CALLS = {
    "function": lambda a, b, bias: fg.matmul(a, b, bias, epilogue=leaky),
    "lambda": lambda a, b, bias: fg.matmul(a, b, bias, 2.0, epilogue=lambda acc, x, y: np.tanh(acc * y + x)),
    "partial": lambda a, b, bias: fg.matmul(a, b, bias, epilogue=functools.partial(leaky, slope=0.5)),
    "components": lambda a, b, bias: fg.matmul(a, b, epilogue=Bias(bias) | Gated(GELU())),
    "spec": lambda a, b, bias: SPEC(a, b, bias),
    "schedule": lambda a, b, bias: fg.matmul(a, b, schedule=fg.Schedule(split=1)),
    "reduction": lambda a, b, bias: fg.matmul(a, b, epilogue=lambda acc: np.logaddexp.reduce(acc, axis=1)),
    "out_dtype": lambda a, b, bias: fg.matmul(a, b, out_dtype=torch.float32) + fg.matmul(a, b, out_dtype=np.float32),
    "gemm": lambda a, b, bias: fg.gemm(a, b, a @ b, alpha=2.0, beta=0.5),
    "einsum": lambda a, b, bias: fg.einsum("ij,jk,k->i", a, b, bias),
    "grouped": lambda a, b, bias: torch.cat(fg.grouped_matmul([a, a[:2]], [b, b], bias, epilogue=leaky)),
    "ragged": lambda a, b, bias: fg.ragged_matmul(
        a, torch.stack([b, -b]), [2, 2], fg.per_group(torch.stack([bias, bias])), epilogue=leaky
    ),
    "layout": lambda a, b, bias: fg.matmul(a, fg.layouts.Transposed(b.detach().T)),
}


@pytest.mark.parametrize("name", CALLS)
def test_calls(name):
    check(CALLS[name], *drawn((5, 3), (3, 6), (6,)))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo hashes a callable object before it is made")
def test_a_spec_made_in_the_compiled_function():
    check(lambda a, b: fg.Gemm(out_dtype="float32")(a, b), *drawn((5, 3), (3, 6)))


def test_inductor():
    check(CALLS["function"], *drawn((5, 3), (3, 6), (6,)), backend="inductor" if DEVICE == "cuda" else "eager")


def test_with_no_gradients():
    def nearest(a, b, out):
        fg.matmul(a, b, out=out, operator=fg.operators.MinPlus())
        return fg.matmul(a, b, epilogue=lambda acc: acc.argmin(1)), out

    a, b, out = (x.detach() for x in drawn((5, 3), (3, 6), (5, 6)))
    torch.compile(nearest, fullgraph=True, backend="aot_eager")(a, b, out)
    torch.testing.assert_close(out, (a[:, :, None] + b).amin(1))
    check(nearest, a, b, out)


@pytest.mark.parametrize("name", ["function", "components", "reduction"])
def test_one_graph_serves_any_number_of_rows(name):
    compiled = check(CALLS[name], *drawn((5, 3), (3, 6), (6,)), dynamic=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(CALLS[name], *drawn((9, 3), (3, 6), (6,)), compiled=compiled)


def test_a_size_that_a_function_looks_at_is_guarded():
    def function(a, b):
        return fg.matmul(a, b, epilogue=lambda acc: acc / acc.shape[0])

    check(function, *drawn((9, 3), (3, 6)), compiled=check(function, *drawn((5, 3), (3, 6)), dynamic=True))


@attrs.frozen
class Shifted(fg.Epilogue):
    def __call__(self, acc):
        return acc + SLOPE


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scale = torch.nn.Parameter(drawn((6, 3))[0]), 2.0

    def activation(self, acc):
        return np.tanh(acc) * self.scale

    def forward(self, x):
        first = fg.matmul(x, self.weight.T, epilogue=lambda acc: np.sin(acc * self.scale))
        return first + fg.matmul(x, self.weight.T, epilogue=self.activation)


def test_a_changed_attribute_is_noticed():
    compiled = check(layer := Layer(), *drawn((5, 3)))
    layer.scale = 3.0
    check(layer, *drawn((5, 3)), compiled=compiled)


@pytest.mark.parametrize("call", [CALLS["function"], lambda a, b, bias: fg.matmul(a, b, epilogue=Shifted())])
def test_a_changed_global_is_noticed(call, monkeypatch):
    compiled = check(call, *(arrays := drawn((5, 3), (3, 6), (6,))))
    monkeypatch.setitem(globals(), "SLOPE", 0.7)
    check(call, *arrays, compiled=compiled)


class Mode(enum.Enum):
    PLAIN, DOUBLE = range(2)


class Settings:
    shift = 1.0

    def __init__(self):
        self.mode, self.on, self.extra = Mode.DOUBLE, True, 2.0

    def __bool__(self):
        return self.on

    @property
    def half(self):
        return self.extra / 2

    def scaled(self, acc):
        return acc * self.extra


class Activation(torch.nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.settings = settings

    def forward(self, acc):
        return acc * self.settings.extra * self.training


CAPTURES = {
    "an enum": lambda x: lambda acc: acc * (2 if x.mode is Mode.DOUBLE else 3),
    "its truth": lambda x: lambda acc: acc * (2 if x else 3),
    "its type": lambda x: lambda acc: acc * (x.extra if isinstance(x, Settings) else 0),
    "getattr": lambda x: lambda acc: acc * getattr(x, "extra", 0),
    "a property": lambda x: lambda acc: acc * x.half,
    "a class": lambda x: lambda acc: acc + Settings.shift,
    "a namespace": lambda x: lambda acc, held=argparse.Namespace(own=x): acc * held.own.extra,  # noqa: B008
    "a method": lambda x: x.scaled,
    "a module": Activation,
    "a NumPy scalar": lambda x: lambda acc: acc * ROOT,
    "containers": lambda x: lambda acc, held=collections.OrderedDict(own=Pair(x, 1)): acc * held["own"].first.extra,  # noqa: B008
}


@pytest.mark.parametrize("name", CAPTURES)
def test_what_is_captured_behaves_as_it_does_eagerly(name, monkeypatch):
    a, b = (x.detach() for x in drawn((5, 3), (3, 6)))
    epilogue = CAPTURES[name](settings := Settings())
    compiled = check(function := lambda a, b: fg.matmul(a, b, epilogue=epilogue), a, b)
    before = function(a, b)
    settings.mode, settings.on, settings.extra = Mode.PLAIN, False, 5.0
    monkeypatch.setattr(Settings, "shift", 4.0)
    monkeypatch.setitem(globals(), "ROOT", np.sqrt(3))
    check(function, a, b, compiled=compiled)
    assert not torch.equal(function(a, b), before)


def test_of_a_captured_tensor_only_the_shape_can_be_used():
    a, b, bias = drawn((5, 3), (3, 6), (6,))
    check(lambda a, b: fg.matmul(a, b, epilogue=lambda acc: acc / bias.shape[0]), a, b)
    with pytest.raises(Exception, match="used a Tensor that it was not given"):
        check(lambda a, b: fg.matmul(a, b, epilogue=lambda acc: acc + bias), a, b)


def test_another_closure_is_noticed():
    def scaled(factor):
        return lambda acc: acc * factor

    a, b = drawn((5, 3), (3, 6))
    compiled = torch.compile(lambda f: fg.matmul(a, b, epilogue=f), fullgraph=True, backend="aot_eager")
    for factor in (2.0, 3.0, 4.0):
        torch.testing.assert_close(compiled(scaled(factor)), factor * a @ b)


def test_autocast():
    def function(a, b):
        with torch.autocast(DEVICE, torch.bfloat16):
            return fg.matmul(a, b, epilogue=np.tanh)

    check(function, *(arrays := drawn((8, 16), (16, 8), dtype=torch.float32)))
    assert function(*arrays).dtype == torch.bfloat16


@pytest.mark.parametrize("epilogue", [leaky, lambda acc, bias: (acc + bias).max(1)], ids=["elementwise", "reduced"])
def test_opcheck(epilogue):
    from flexgemm.ops.torch.operator import operator_arguments

    a, b, bias = drawn((5, 3), (3, 6), (6,))
    arguments = operator_arguments(*Bundle.of([Call(a, b, (bias,), {"epilogue": epilogue})]))
    assert set(torch.library.opcheck(torch.ops.flexgemm.products, arguments).values()) == {"SUCCESS"}


def test_meta_tensors_give_shapes():
    a, b = torch.empty(7, 5, 3, device="meta"), torch.empty(3, 6, device="meta")
    result = fg.matmul(a, b, epilogue=lambda acc: acc.argmax(-1))
    assert (result.shape, result.dtype, result.is_meta) == ((7, 5), torch.int64, True)
