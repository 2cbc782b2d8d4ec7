import numpy as np
import pytest
from flexgemm_operators import Hamming, Modular

import flexgemm as fg
from flexgemm.testing import check


def test_they_are_found_by_entry_points():
    assert (fg.operators.Modular, fg.operators.Hamming) == (Modular, Hamming)


def test_modular():
    prime = 2**31 - 1
    a, b = np.random.default_rng(0).integers(-(2**63), 2**63, (2, 40, 40))
    np.testing.assert_array_equal(fg.matmul(a, b, operator=Modular(prime)), a.astype(object) @ b.astype(object) % prime)
    check(Modular(7), np.int8)
    with pytest.raises(TypeError, match="integers"):
        fg.matmul(a / 2, b, operator=Modular(7))


def test_hamming_brings_its_own_instruction():
    a, b = np.random.default_rng(0).random((2, 20, 256)) < 0.5
    words = np.packbits(a, 1).view("u4"), np.packbits(b, 1).view("u4").T
    np.testing.assert_array_equal(fg.matmul(*words, operator=Hamming()), (a[:, None] != b).sum(-1))
    assert "popc.b32" in fg.Gemm(operator=Hamming()).plan(*words).ptx
    check(Hamming(), np.uint8)
