"""The stock layouts, absent elements, and the tile order that skips them."""

import attrs
import numpy as np
import pytest

import flexgemm as fg
from flexgemm.layouts import Banded, Diagonal, Gather, Symmetric, Transposed, Triangular, Zero
from flexgemm.operators import MinPlus
from flexgemm.planning import variants
from flexgemm.testing import check

from .support import assert_same, exact, small
from .test_components import Lopsided
from .test_schedules import CORES


def structured(rng, n, dtype="f2"):
    """Each layout with the dense matrix that it stands for. What must not be used from its storage is NaN."""
    x, v = small(rng, (n, n), dtype), small(rng, n, dtype)
    i, j = np.indices((n, n))
    in_band = (i - j <= 2) & (j - i <= 5)
    bands = np.full((8, n), np.nan, dtype)
    bands[(5 + i - j)[in_band], j[in_band]] = x[in_band]
    lower, upper = np.where(j <= i, x, np.nan), np.where(j >= i, x, np.nan)
    return [
        (Diagonal(v), np.diag(v)),
        (Triangular(lower), np.tril(x)),
        (Triangular(upper, lower=False), np.triu(x)),
        (Banded(bands, 2, 5), x * in_band),
        (Symmetric(lower), np.tril(x) + np.tril(x, -1).T),
        (Symmetric(upper, lower=False), np.triu(x) + np.triu(x, 1).T),
        (Zero(n, n, dtype), 0 * x),
        (Gather(x, rows := rng.integers(0, n, n)), x[rows]),
    ]


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("swap", [False, True])
def test_stock_layouts_on_either_side(core, swap, rng):
    b, spec = small(rng, (150, 24)), fg.Gemm(schedule=fg.Schedule(core=core, swap=swap, tile=(64, 32, 32)))
    for layout, dense in structured(rng, 150):
        for result in (spec(layout, b), spec.reference(layout, b)):
            assert_same(result, exact(dense, b))
        assert_same(spec(b.T, layout), exact(b.T, dense))


@pytest.mark.parametrize(
    "fields",
    [
        {"core": "mma"},
        *(
            pytest.param({"core": "wgmma", "pingpong": pingpong, "cluster": cluster}, marks=pytest.mark.hopper)
            for pingpong, cluster in [(False, (1, 2)), (True, (1, 1)), (True, (2, 1))]
        ),
    ],
    ids=str,
)
def test_k_ranges_differ_between_tiles_and_may_be_empty(fields, rng):
    a, b = small(rng, (2, 300, 300))
    spec = fg.Gemm(schedule=fg.Schedule(tile=(64, 64, 64), warps=(4, 1), swap=False, **fields))
    assert_same(spec(Triangular(a), Triangular(b)), exact(np.tril(a), np.tril(b)))


def test_skipped_ranges_really_are_skipped(rng):
    @attrs.frozen
    class Lying(Triangular):
        def stored(self, i, j):
            return j >= 0

    a, schedule = np.ones((128, 128), "f2"), fg.Schedule(core="mma", tile=(64, 64, 32), swap=False)
    assert fg.matmul(Lying(a), a, schedule=schedule)[[0, 127], 0].tolist() == [64, 128]


def test_a_narrow_band_is_never_written_out():
    n = 2**16
    plan = fg.Gemm().plan(Banded(np.zeros((9, n), "f2"), 4, 4), np.zeros((n, 256), "f2"), arch="sm_90a")
    assert plan.workspace_bytes < n * 256


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("lower", [False, True])
def test_packing_skips_only_what_the_tiles_skip(order, lower, rng, monkeypatch):
    """An unwritten element that was loaded would be a NaN, which the retry would hide. So it is taken away."""
    monkeypatch.setattr(variants, "_with_retry", lambda first, *retry: first.split())
    a, b = small(rng, (203, 203), order=order), small(rng, (203, 8))
    spec = fg.Gemm(schedule=fg.Schedule(core="mma", tile=(48, 16, 32), warps=(1, 1), pack=True, swap=False))
    assert_same(spec(Triangular(a, lower), b), exact((np.tril if lower else np.triu)(a), b))
    assert [kernel.name for kernel in spec.plan(Triangular(a), b).kernels] == ["pack", "multistage"]


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_absent_elements_add_nothing_even_against_inf(dtype, rng):
    a, b = abs(small(rng, (2, 40, 40), dtype)) + 1
    spec = fg.Gemm(epilogue=lambda acc: (acc, acc.min(1)), transform_a=lambda x: x + 1)
    for poison in (1, np.inf, np.nan, 2):
        b[30, 3] = poison
        with np.errstate(invalid="ignore"):
            expected = np.where(np.tri(40)[:, :, None], (a[:, :, None] + 1.0) * b, 0).sum(1, dtype="f8")
        for values, least in (spec(Triangular(a), b), spec.reference(Triangular(a), b)):
            assert_same(values, expected)
            assert_same(least, expected.min(1))


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_absent_elements_in_a_semiring(dtype, rng):
    a, b = abs(small(rng, (2, 40, 40), dtype)) + 5
    spec = fg.Gemm(operator=MinPlus())
    for result in (spec(Triangular(a), b), spec.reference(Triangular(a), b)):
        assert_same(result, np.where(np.tri(40)[:, :, None], a[:, :, None] + b, 999).min(1))


def test_a_product_with_a_diagonal_needs_no_main_loop(rng):
    v, b = small(rng, 48), small(rng, (2, 48, 48))
    b[0, 3, 4] = np.inf
    spec = fg.Gemm(epilogue=lambda acc: (acc, acc[..., ::2] - acc[..., 1::2], acc.argmin(-1)))
    with np.errstate(invalid="ignore"):
        for operands, product in [((Diagonal(v), b), v[:, None] * b), ((b, Diagonal(v)), b * v)]:
            for result, expected in zip(spec(*operands), spec.epilogue(product), strict=True):
                np.testing.assert_array_equal(result, expected, strict=True)
            assert {kernel.name for kernel in spec.plan(*operands).kernels} == {"fold"}


def test_a_reduction_alone_still_waits_for_what_the_operands_need(rng):
    a, b = small(rng, (2, 30, 30), "i4")
    assert fg.matmul(Triangular(a.astype("f4")), b.astype("f4"), epilogue=np.sum) == exact(np.tril(a), b).sum()
    assert fg.matmul(a, b, operator=MinPlus(), epilogue=np.sum) == (a[:, :, None] + b).min(1).sum()


def test_batches_of_structured_matrices(rng):
    v, x, b = small(rng, (3, 20)), small(rng, (3, 20, 20)), small(rng, (20, 8))
    assert_same(fg.matmul(Diagonal(v), b), v[:, :, None] * b)
    assert_same(fg.matmul(Triangular(x), b), exact(np.tril(x), b))


def test_what_cannot_be_combined_is_named(rng):
    a = small(rng, (8, 8))
    with pytest.raises(TypeError, match="Triangular cannot be used with Lopsided"):
        fg.matmul(Triangular(a), a, operator=Lopsided())
    with pytest.raises(TypeError, match="cannot be inside Transposed"):
        fg.matmul(Transposed(Triangular(a)), a)
    with pytest.raises(ValueError, match="Banded has 8 bands"):
        fg.matmul(Banded(a, 1, 1), a)
    with pytest.raises(AttributeError, match="no installed plugin"):
        fg.layouts.Circulant  # noqa: B018


def test_check_passes_a_sound_component_and_finds_an_unsound_one():
    @attrs.frozen
    class Wrong(Lopsided):
        def reference(self, a, b):
            return super().reference(a, b) + (a.shape[-1] == 33)

    check(fg.epilogues.SiLU(), "f2")
    check(fg.transforms.Hadamard(4), multiple=4)
    with pytest.raises(AssertionError, match="at M = 67, N = 2, K = 33"):
        check(Wrong())


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize(
    "options", [{"window": 3, "padding": 1}, {"window": (2, 3), "stride": (2, 1), "padding": (0, 3), "dilation": 2}]
)
def test_im2col_makes_a_convolution(options, pack, rng):
    images, layout = small(rng, (2, 3, 9, 7), "f2"), fg.layouts.Im2col(np.empty((3, 9, 7)), **options)
    weights = small(rng, (5, 3, *layout.window), "f2")
    padded = np.pad(images, [(0, 0), (0, 0), *((x, x) for x in layout.padding)])
    spans = [gap * (size - 1) + 1 for gap, size in zip(layout.dilation, layout.window, strict=True)]
    steps = (slice(None, None, x) for x in (*layout.stride, *layout.dilation))
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, (2, 3))[..., *steps]
    spec = fg.Gemm(schedule=fg.Schedule(pack=pack))
    result = spec(weights.reshape(5, -1), fg.layouts.Im2col(images, **options))
    assert_same(result.reshape(2, 5, *layout.places), np.einsum("ncyxrs,fcrs->nfyx", windows, weights))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [((4, 4), {}, "channels, height, width"), ((1, 2, 4), {}, "does not fit"), ((1, 4, 4), {"stride": 0}, "stride")],
)
def test_bad_convolutions(shape, options, message):
    with pytest.raises(ValueError, match=message):
        fg.matmul(np.ones((1, 9), "f2"), fg.layouts.Im2col(np.ones(shape, "f2"), 3, **options))


@pytest.mark.hopper
def test_a_first_tile_that_lies_past_an_odd_k_asks_for_nothing_misaligned(rng):
    a, b = small(rng, (200, 37)), small(rng, (37, 16))
    schedule = fg.Schedule(loop="specialised", tile=(64, 16, 64), swap=False)
    assert_same(fg.matmul(Triangular(a, lower=False), b, schedule=schedule), exact(np.triu(a), b))
