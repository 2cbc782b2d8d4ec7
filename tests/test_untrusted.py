"""What a user supplies stays data: no name becomes code, and no function is traced without end."""

import itertools
import time
import types

import attrs
import numpy as np
import pytest
import scipy.sparse

import flexgemm as fg
from flexgemm import lang
from flexgemm.backends import device_for_host_arrays
from flexgemm.backends.cuda import compiler, printer
from flexgemm.lang.dtypes import boolean, f32, u32
from flexgemm.operators import Semiring

from .support import assert_same, describe, run, small

CODE = 'x"); }\n#error stray \\'
A = np.ones((4, 4), "f4")


def spec_and_layout(text, field):
    """One of each component, in which every class, function, plane and path is called `text`."""

    def named(function):
        code = function.__code__.replace(co_name=text, co_qualname=text, co_filename=text)
        return types.FunctionType(code, function.__globals__, closure=function.__closure__)

    def component(base, kind, **body):
        cls = attrs.frozen(type("Component", (base,), {"__annotations__": {field: kind} if kind else {}, **body}))
        cls.__name__ = cls.__qualname__ = text
        return cls

    layout = component(
        fg.Layout, fg.Array, shape=(24, 24), element=named(lambda self, i, j: getattr(self, field)[i + j])
    )
    transform = component(fg.Transform, fg.Scalar, __call__=named(lambda self, x: x * getattr(self, field)))
    operator = component(
        fg.Operator,
        None,
        planes=named(lambda self, x, types: {text: x}),
        step=named(lambda self, state, stage: state.add_product(stage.a[text], stage.b[text])),
    )
    spec = fg.Gemm(transform_b=transform(2.0), operator=operator(), epilogue=named(lambda acc: acc.max(1)))
    return spec, layout(np.arange(47, dtype="f2") % 3)


@pytest.mark.parametrize(("text", "field"), [(CODE, "asm"), ("float", "größe")], ids=["code", "keyword"])
def test_the_names_in_components_never_reach_the_source(text, field, rng):
    b = small(rng, (24, 24))
    (spec, a), (plain, plain_a) = spec_and_layout(text, field), spec_and_layout("value", "values")
    assert_same(spec(a, b), (2 * (np.add.outer(range(24), range(24)) % 3) @ b).max(1))
    assert [x.source for x in spec.plan(a, b).kernels] == [x.source for x in plain.plan(plain_a, b).kernels]


def test_subscripts_never_reach_the_source(monkeypatch):
    device, kernels = device_for_host_arrays(), []
    load = device.load
    monkeypatch.setattr(device, "load", lambda launches: kernels.extend(x.kernel for x in launches) or load(launches))
    for rows, subscripts in ((5, "if,fo->oi"), (6, "XY,YZ->ZX")):  # new sizes, so that each is loaded
        assert_same(fg.einsum(subscripts, np.ones((rows, 13), "f4"), np.ones((13, 3), "f4")), np.full((3, rows), 13))
    assert len(kernels) == 2 and printer.source(kernels[0]) == printer.source(kernels[1])
    with pytest.raises(ValueError, match="a term is letters"):
        fg.einsum(f"ij,jk->{CODE}", A, A)


NAMES = [CODE, "", "int", "exp", "maximum", "p", "FOR", "shared_base", "shared_memory", "kept_0", "größe", "9"]


def test_an_instruction_a_port_or_a_variable_may_have_any_name():
    """Each instruction doubles its operand. None may hide a function that the kernel calls, or be hidden itself."""

    def doubling(name, port):
        ports = {"twice": lang.out(f32), port: f32, CODE: boolean}
        return lang.instruction(f"add.rn.f32 $twice, ${port}, ${port};", ports, name=name)(lambda _, x, flag: x + x)

    ports = itertools.cycle(["float", "default", "DEVICE", "größe", "0"])
    instructions = [doubling(name, next(ports)) for name in [*NAMES, "exp"]]

    def kernel(x):
        lang.configure(threads=32)
        lang.comment(CODE)
        value = lang.variable(x[lang.thread_index()], name="kept")
        for name, instruction in zip([*NAMES, "exp"], instructions, strict=True):
            value[...] = instruction(value, True).named(name)
        x[lang.thread_index()] = np.maximum(value, np.exp(value * 0))

    kernel.__name__ = CODE
    source = printer.source(describe(kernel, 1, x := np.arange(32, dtype="f4")).kernel)
    assert "\n#error" not in source and compiler.ptx(source, "sm_80").count("add.rn.f32") == len(instructions)
    assert_same(run(kernel, 1, x)[0], np.maximum(x * 2 ** len(instructions), 1))


def test_an_instruction_does_not_stand_in_for_the_function_of_its_name():
    @lang.instruction("popc.b32 $count, $bits;", {"count": lang.out(u32), "bits": u32}, pure=True)
    def negated(threads, bits):
        return np.bitwise_count(bits)

    def kernel(x):
        x[0] = negated(x[1]) ^ -x[2]

    ptx = compiler.ptx(printer.source(describe(kernel, 1, x := np.uint32([0, 7, 1])).kernel), "sm_80")
    assert ptx.count("popc.b32") == 1 and run(kernel, 1, x)[0][0] == 3 ^ (2**32 - 1)


def endless(step):
    def function(x, *others):
        while True:
            x = step(x)

    return function


SQUARING = endless(lambda x: x * x)


@attrs.frozen
class Endless(fg.Layout):
    matrix: fg.Array
    shape = (4, 4)

    def element(self, i, j):
        return SQUARING(self.matrix[i, j])


def sparse_product(x, **fields):
    return fg.spgemm(scipy.sparse.csr_array(x), scipy.sparse.csr_array(x), **fields)


WITH_GRADIENTS = {
    "epilogue": lambda x: fg.matmul(x, x, epilogue=SQUARING),
    "views": lambda x: fg.matmul(x, x, transform_a=endless(lambda y: (y * y).T)),
    "grouped": lambda x: fg.grouped_matmul([x], [x], epilogue=SQUARING),
    "ragged": lambda x: fg.ragged_matmul(x, x[None], [4], transform_b=SQUARING),
    "einsum": lambda x: fg.einsum("ij,jk", x, x, epilogue=SQUARING),
}
WITHOUT = {
    "layout": lambda x: fg.matmul(Endless(x), x),
    "semiring": lambda x: fg.matmul(x, x, operator=Semiring(np.add, SQUARING, 0)),
    "spgemm": lambda x: sparse_product(x, operator=Semiring(SQUARING, np.add, 0)),
}


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("name", "recorded"), [*((x, False) for x in WITH_GRADIENTS | WITHOUT), *((x, True) for x in WITH_GRADIENTS)]
)
def test_an_endless_function_is_refused_quickly(name, recorded):
    x = pytest.importorskip("torch").ones(4, 4, requires_grad=True) if recorded else A
    fg.matmul(x, x)  # which imports all that is needed
    start = time.thread_time()
    with pytest.raises(fg.TraceError, match="more than 8000 operations"):
        (WITH_GRADIENTS | WITHOUT)[name](x)
    assert time.thread_time() - start < 5
    assert (fg.matmul(x, x) == 4).all()
