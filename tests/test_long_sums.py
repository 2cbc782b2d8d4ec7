"""Sums in which no element is used twice are folds, which are cut into parts if their results are few."""

import numpy as np
import pytest

import flexgemm as fg
from flexgemm.calling.dispatch import forget_calls
from flexgemm.kernels import folding
from flexgemm.planning import lowering, problem
from flexgemm.planning.contraction import Contraction
from flexgemm.planning.subscripts import parsed

from .support import assert_same, small

SUMS = [
    ("i->", (8200,)),
    ("i,i->", (8191,)),
    ("ij,ij->i", (3, 4104)),
    ("ij,ij->i", (301, 15)),
    ("ij,ij->i", (37, 264)),
    ("ij,ij->j", (259, 24)),
    ("ij,ij->", (129, 264)),
    ("ij->j", (601, 7)),
    ("ij->j", (5, 1000)),
    ("ij->i", (70, 72)),
    ("ijk->kj", (67, 5, 16)),
    ("ijk,ik->ik", (5, 67, 16)),
    ("ijk,ijk->j", (33, 5, 32)),
]


@pytest.fixture
def all_are_long(monkeypatch):
    monkeypatch.setattr(problem, "LONG_FOLD", 2**8)
    monkeypatch.setattr(folding, "LEAST_LOADS", 2)
    yield
    lowering.lower.cache_clear()
    forget_calls()


def drawn(rng, subscripts, shape, dtype):
    terms = subscripts.partition("->")[0].split(",")
    return [small(rng, [shape[terms[0].index(x)] for x in term], dtype) for term in terms]


@pytest.mark.parametrize(("dtype", "order"), [("f2", "C"), ("f4", "F"), ("f8", "C"), ("i4", "C"), ("c8", "C")])
@pytest.mark.parametrize(("subscripts", "shape"), SUMS)
@pytest.mark.sampled
def test_sums(rng, all_are_long, subscripts, shape, dtype, order):
    arrays = [np.asarray(x, order=order) for x in drawn(rng, subscripts, shape, dtype)]
    expected = np.einsum(subscripts, *(x.astype(np.promote_types(dtype, "f8")) for x in arrays))
    assert_same(fg.einsum(subscripts, *arrays), expected.astype(dtype))


def test_vectors_with_an_epilogue_and_an_out_that_is_an_input(rng, all_are_long):
    a, b = small(rng, (6, 1, 1000), "f4"), small(rng, 1000, "f4")
    rights = np.stack([b] * 6)[..., None]
    assert_same(fg.matmul(a, rights, 2.0, epilogue=np.multiply), 2 * a @ rights)
    expected = a.ravel() @ a.ravel()
    fg.matmul(a.ravel(), a.ravel(), out=a[0, 0, 0, ...])
    assert a[0, 0, 0] == expected


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("reduce", [np.argmax, np.min, np.logaddexp.reduce, np.hypot.reduce])
def test_any_reduction_can_be_cut_into_parts(rng, all_are_long, reduce, axis):
    a, x = np.ones((1, 1), "f4"), small(rng, (72, 200), "f4")
    _, found = fg.matmul(a, a, x, epilogue=lambda acc, x: (acc, reduce(x, axis)))
    assert np.allclose(found, reduce(x, axis), rtol=1e-5)


@pytest.mark.parametrize(
    ("subscripts", "shape"), [("i,i->", (2**24,)), ("ij,ij->i", (4096, 4096)), ("ij,ij->j", (2**20, 16))]
)
def test_a_long_sum_fills_the_gpu_with_vector_loads(subscripts, shape):
    x = np.empty(shape, "f2")
    plan = fg.Gemm(form=Contraction(parsed(subscripts))).plan(x, x, arch="H100")
    first = plan.kernels[0]
    assert {kernel.name for kernel in plan.kernels} == {"fold"} and first.launch.blocks >= 2 * plan.target.sms
    assert "ld.global.v4" in first.ptx and not first.resources.spilled_bytes
    assert plan.workspace_bytes < x.nbytes // 8


def test_with_no_workspace_a_main_loop_takes_the_sum():
    x = np.empty(2**20, "f4")
    assert fg.Gemm(workspace=0).plan(x, x, arch="H100").workspace_bytes == 0


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2048, 4096), (2047, 4099), (3, 2**21), (2**21, 12)])
@pytest.mark.parametrize("subscripts", ["ij,ij->i", "ij,ij->", "ij->j"])
def test_long_positive_sums_are_within_four_roundings(rng, subscripts, shape):
    arrays = [rng.random(shape, np.float32)] * (1 + subscripts.count(","))
    expected = np.einsum(subscripts, *arrays, dtype="f8")
    assert np.allclose(fg.einsum(subscripts, *arrays), expected, rtol=4 * 2.0**-24, atol=0)
