"""What a warm call with layouts or borrowed arrays skips, and what it must still notice."""

import attrs
import numpy as np
import pytest

import flexgemm as fg
from flexgemm import contracting
from flexgemm.calling.arguments import Arguments

from .test_dlpack import OnlyDLPack

ONES = np.ones((8, 8), "f4")


def test_a_warm_call_on_borrowed_arrays_makes_no_spec(monkeypatch):
    def scaled(factor):
        return fg.matmul(OnlyDLPack(ONES), OnlyDLPack(ONES), factor, epilogue=np.multiply, out_dtype="f8")

    scaled(1.0)
    monkeypatch.setattr(Arguments, "of", None)
    assert (scaled(2.0) == 16).all()


def test_a_method_that_is_replaced_added_or_removed_is_noticed():
    @attrs.frozen
    class Shifted(fg.layouts.Layout):
        matrix: fg.Array

        @property
        def shape(self):
            return self.matrix.shape

        def element(self, i, j):
            return self.matrix[i, j] + getattr(self, "shift", 0)

    def corner():
        return fg.matmul(Shifted(ONES), ONES)[0, 0]

    assert corner() == corner() == 8
    Shifted.shift = 1
    assert corner() == 16
    Shifted.shift = 2
    assert corner() == 24
    del Shifted.shift
    assert corner() == 8
    Shifted.element = lambda self, i, j: -self.matrix[i, j]
    assert corner() == -8


def test_autograd_learns_of_writes_through_layouts_and_tuples():
    torch = pytest.importorskip("torch")
    a, first, second = torch.ones(8, 8), torch.zeros(8, 8), torch.zeros(8, 8)
    for count in (1, 2):
        fg.matmul(a, a, epilogue=lambda acc: (acc, -acc), out=(first, fg.layouts.Transposed(second)))
        assert (a._version, first._version, second._version) == (0, count, count)


@pytest.mark.parametrize(("subscripts", "count"), [("ij->j", 1), ("ij->i", 1), ("ij,ij->", 2), ("ij,jk", 2)])
def test_a_warm_einsum_does_not_read_its_subscripts(monkeypatch, rng, subscripts, count):
    first, second = rng.integers(-3, 4, (2, count, 8, 8)).astype("f4")
    fg.einsum(subscripts, *first)
    with monkeypatch.context() as patch:
        patch.setattr(contracting, "parsed", None)
        assert np.array_equal(fg.einsum(subscripts, *second), np.einsum(subscripts, *second))
    assert fg.einsum(subscripts, *second.astype("f8")).dtype == "f8"
    with pytest.raises(ValueError, match=f"name {count} operands, but {3 - count} were given"):
        fg.einsum(subscripts, *[ONES] * (3 - count))
