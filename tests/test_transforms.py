"""The stock transforms, blocks, and reductions on the way in."""

import numpy as np
import pytest
import scipy.linalg

import flexgemm as fg
from flexgemm.transforms import Hadamard, Rotary, Scale

from .support import assert_same, exact, small


def both(a, b, **fields):
    spec = fg.Gemm(**fields)
    return spec(a, b), spec.reference(a, b)


def test_scale_takes_a_scalar_or_an_array(rng):
    a, b, rows = small(rng, (20, 24)), small(rng, (24, 16)), small(rng, (24, 1))
    for result in both(a, b, transform_a=Scale(0.5), transform_b=Scale(rows)):
        assert_same(result, exact(a / 2, b * rows))


def test_rotary_pairs(rng):
    a, b, angles = (
        rng.standard_normal((2, 20, 24), "f4"),
        rng.standard_normal((24, 16), "f4"),
        rng.random((20, 12), "f4"),
    )
    turned = (a.view("c8") * np.exp(1j * angles)).view("f4")
    for result in both(a, b, transform_a=Rotary(np.cos(angles), np.sin(angles))):
        np.testing.assert_allclose(result, exact(turned, b), atol=1e-4)


@pytest.mark.parametrize("block", [2, 16, 128])
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_hadamard_blocks(block, dtype, rng):
    a, b = small(rng, (24, 256), dtype), small(rng, (256, 40), dtype)
    rotation = np.kron(np.eye(256 // block), scipy.linalg.hadamard(block)) / np.sqrt(block)
    slack = {"f2": 0.2, "f4": 2e-4}[dtype]  # the sums reach about 200
    for result in both(a, b, transform_a=Hadamard(block)):
        np.testing.assert_allclose(result, exact(a @ rotation, b), atol=slack)
    for result in both(a, b, transform_a=Hadamard(block), transform_b=Hadamard(block, axis=-2)):
        np.testing.assert_allclose(result, exact(a, b), atol=slack)  # the two rotations cancel


def test_a_block_must_divide_its_axis(rng):
    with pytest.raises(ValueError, match=r"transform_a has blocks of 16.*axis of 24"):
        fg.matmul(small(rng, (4, 24)), small(rng, (24, 4)), transform_a=Hadamard(16))


def test_a_transform_may_reduce(rng):
    def rms_norm(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True))

    a, b = rng.standard_normal((2, 40, 70), "f4"), rng.standard_normal((70, 30), "f4")
    np.testing.assert_allclose(fg.matmul(a, b, transform_a=rms_norm), exact(rms_norm(a), b), atol=1e-4)
