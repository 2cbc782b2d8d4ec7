"""JAX's arrays: eagerly, and under jit, grad and vmap. Each is held against the same formula in jax.numpy."""

import numpy as np
import pytest

import flexgemm as fg

from .jax_support import PAIRS, SHAPES, assert_close, drawn, jax, jnp


@pytest.mark.parametrize("name", PAIRS)
def test_eagerly_and_under_jit_and_grad(name):
    arrays, (ours, theirs) = drawn(*SHAPES), PAIRS[name]
    assert_close(ours(*arrays), theirs(*arrays))
    found, expected = (jax.value_and_grad(lambda *x, f=f: jnp.sin(f(*x)).sum(), (0, 1, 2)) for f in PAIRS[name])
    assert_close(jax.jit(found)(*arrays), expected(*arrays))


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        *(("activation", axes) for axes in [(0, None, None), (None, 0, None), (None, None, 0), (1, 2, 0)]),
        *((name, (0, 0, None)) for name in PAIRS if name != "activation"),
    ],
    ids=str,
)
def test_vmap(name, axes):
    arrays = drawn(*(x if at is None else (*x[:at], 3, *x[at:]) for x, at in zip(SHAPES, axes, strict=True)))
    assert_close(*(jax.vmap(f, axes)(*arrays) for f in PAIRS[name]))


def test_transformations_nest():
    a, b, c = drawn((2, 3, 5, 4), (4, 6), (6,))

    def nested(f):
        each = jax.vmap(jax.vmap(jax.grad(lambda b, a: f(a, b, c).sum()), (None, 0)), (None, 0))
        return jax.grad(lambda b: jnp.square(each(b, a)).sum())(b)

    assert_close(*map(nested, PAIRS["activation"]), 1e-3)


@pytest.mark.parametrize("wrapped", [lambda f: f, jax.jit, jax.checkpoint], ids=["bare", "jit", "checkpoint"])
def test_equal_calls_may_need_different_gradients(wrapped):
    a, w = drawn((3, 3), (3, 3))

    def slopes(layer):
        return jax.grad(lambda w: (layer(a, w) + layer(layer(w, a), w)).sum())(w)

    assert_close(slopes(wrapped(lambda x, y: fg.matmul(x, y, epilogue=np.tanh))), slopes(lambda x, y: jnp.tanh(x @ y)))


def test_frozen_layouts_and_integers_may_be_beside_what_is_trained():
    a, b, c = drawn((4, 4), (4, 4), (4,))
    found = jax.grad(lambda a: fg.matmul(a, fg.layouts.Triangular(b)).sum())(a)
    assert_close(found, jax.grad(lambda a: (a @ jnp.tril(b)).sum())(a))
    a, b = a.astype("int8"), b.astype("int8")
    assert_close(jax.grad(lambda c: fg.matmul(a, b, c, epilogue=np.multiply).sum())(c), (a @ b).sum(0) * 1.0)


def test_a_batch_is_one_call():
    a, b = drawn((7, 5, 4), (4, 6))
    text = str(jax.make_jaxpr(jax.vmap(lambda a: fg.matmul(a, b, epilogue=np.tanh)))(a))
    assert text.count("flexgemm[") == 1 and "scan" not in text


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "int8", "complex64"])
def test_types(dtype):
    a, b = (x.round().astype(dtype) for x in drawn((16, 32), (32, 16)))
    found = fg.matmul(a, b)
    expected = fg.matmul(np.asarray(a), np.asarray(b))
    assert found.dtype == expected.dtype and np.array_equal(found, expected)


def test_the_gradient_of_complex_numbers_is_not_conjugated():
    a, b = (x + 1j * x[::-1] for x in drawn((5, 4), (4, 6)))
    assert_close(*(jax.grad(lambda a, b, f=f: jnp.abs(f(a, b)).sum(), (0, 1))(a, b) for f in (fg.matmul, jnp.matmul)))


def test_several_results_layouts_and_empty_arrays():
    a, b = drawn((5, 4), (4, 6))
    found = jax.jit(lambda a, b: fg.matmul(a, fg.layouts.Transposed(b.T), epilogue=lambda x: (x, x.argmax(1))))(a, b)
    assert_close(found, (a @ b, (a @ b).argmax(1)))
    assert_close(fg.matmul(a[:, :0], b[:0]), jnp.zeros((5, 6)))
    assert_close(fg.matmul(np.asarray(a), b), a @ b)


def test_a_new_scalar_gives_a_new_result():
    a, b = drawn((5, 4), (4, 6))
    for scale in (2.0, 3.0, jnp.float32(4)):
        assert_close(fg.matmul(a, b, scale, epilogue=np.multiply), a @ b * scale)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda a, b: fg.matmul(a, a), ValueError, "inner sizes differ"),
        (lambda a, b: fg.gemm(a, b, a @ b), TypeError, "nothing is written in place"),
        (lambda a, b: fg.matmul(a, b, stream=0), TypeError, "XLA chooses the stream"),
        (
            jax.grad(lambda a, b: fg.matmul(a, b, operator=fg.operators.MinPlus()).sum()),
            ValueError,
            "MinPlus has no gradient",
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message):
        call(*drawn((5, 4), (4, 6)))


@pytest.mark.gpu
def test_it_is_ordered_on_xlas_stream_and_stays_on_the_device():
    a, b = (x.round() for x in drawn((2048, 2048), (2048, 2048), dtype="bfloat16"))

    def chain(matmul):
        return jax.jit(lambda x, w: jax.lax.fori_loop(0, 20, lambda _, x: jnp.sign(matmul(x * 2, w)), x))(a, b)

    with jax.transfer_guard_device_to_host("disallow"):
        found = chain(fg.matmul).block_until_ready()
    assert a.devices().pop().platform == "gpu" and np.array_equal(found, chain(jnp.matmul))
