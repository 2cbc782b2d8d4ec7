"""What the tests of JAX share. Importing it skips them if there is no JAX."""

import os

import numpy as np
import pytest

import flexgemm as fg
from flexgemm.epilogues import Bias, Gated

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other tests share the GPU
jax = pytest.importorskip("jax")
jnp = jax.numpy
jax.config.update("jax_default_matmul_precision", "highest")


def drawn(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape), dtype) for shape in shapes]


def assert_close(found, expected, tolerance=1e-4):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for x, y in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert isinstance(x, jax.Array) and (x.dtype, x.shape) == (y.dtype, y.shape)
        np.testing.assert_allclose(np.complex128(x), np.complex128(y), atol=tolerance, rtol=tolerance)


def gated(z):
    return jax.nn.silu(z[:, :3]) * z[:, 3:]


PAIRS = {
    "activation": (
        lambda a, b, c: fg.matmul(a, b, c, 0.5, epilogue=lambda acc, c, s: np.tanh(acc * s + c), transform_b=np.sin),
        lambda a, b, c: jnp.tanh(a @ jnp.sin(b) * 0.5 + c),
    ),
    "gated": (lambda a, b, c: fg.matmul(a, b, epilogue=Bias(c) | Gated()), lambda a, b, c: gated(a @ b + c)),
    "log-sum-exp": (
        lambda a, b, c: fg.matmul(a, b, c, epilogue=lambda acc, c: np.logaddexp.reduce(acc + c, axis=1)),
        lambda a, b, c: jax.nn.logsumexp(a @ b + c, 1),
    ),
    "max": (
        lambda a, b, c: fg.matmul(a, b, c, epilogue=lambda acc, c: (acc * c).max(1)),
        lambda a, b, c: (a @ b * c).max(1),
    ),
    "einsum": (lambda a, b, c: fg.einsum("ij,jk,k->ki", a, b, c), lambda a, b, c: jnp.einsum("ij,jk,k->ki", a, b, c)),
    "grouped": (
        lambda a, b, c: jnp.concatenate(fg.grouped_matmul([a, a[:2]], [b, -b], c, epilogue=np.add)),
        lambda a, b, c: jnp.concatenate([a @ b + c, c - a[:2] @ b]),
    ),
    "ragged": (
        lambda a, b, c: fg.ragged_matmul(a, jnp.stack([b, -b]), jnp.array([1, 3]), c, epilogue=np.multiply),
        lambda a, b, c: a @ b * c * jnp.array([1, -1, -1, -1, 0])[:, None],
    ),
}
SHAPES = (5, 4), (4, 6), (6,)
