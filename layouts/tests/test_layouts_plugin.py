import numpy as np
import scipy.linalg
from flexgemm_layouts import BlockDiagonal, Toeplitz

import flexgemm as fg
from flexgemm.testing import check


def test_they_are_found_by_entry_points():
    assert (fg.layouts.Toeplitz, fg.layouts.BlockDiagonal) == (Toeplitz, BlockDiagonal)


def test_toeplitz():
    dense = fg.matmul(Toeplitz(np.arange(6.0), 4), np.eye(4))
    np.testing.assert_array_equal(dense, scipy.linalg.toeplitz([3, 4, 5], [3, 2, 1, 0]))
    check(lambda draw, m, n, k: {"a": Toeplitz(draw(m + k - 1), k), "b": Toeplitz(draw(k + n - 1), n)}, np.float16)


def test_block_diagonal():
    blocks = np.arange(12.0).reshape(2, 2, 3)
    np.testing.assert_array_equal(fg.matmul(BlockDiagonal(blocks), np.eye(6)), scipy.linalg.block_diag(*blocks))
    check(lambda draw, m, n, k: {"a": BlockDiagonal(draw(2, m, k)), "b": draw(2 * k, n)}, np.float16)
    check(
        lambda draw, m, n, k: {
            "a": draw(m, 2 * k),
            "b": BlockDiagonal(draw(2, k, n)),
            "operator": fg.operators.MinPlus(),
        }
    )
