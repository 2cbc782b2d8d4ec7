"""Multigrid's coarse operator R A P, for the heat equation on a cube.

When the time step changes, A gets new values on the same pattern. Two `SparsePlan`s then do the arithmetic alone.
"""

import functools

import numpy as np
import scipy.sparse as sp
import typer
from harness import GPU, OURS, timed

import flexgemm as fg

if GPU:
    from cupyx.scipy.sparse import csr_matrix
else:
    from scipy.sparse import csr_matrix


def heat(side, step):
    """I + step * L for the 7-point Laplacian L: one step of backward Euler."""
    line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return (sp.eye_array(side**3) + step * functools.reduce(sp.kronsum, [line] * 3)).tocsr()


def prolongation(side):
    """Trilinear interpolation from every second point."""
    line = sp.diags_array([0.5, 1.0, 0.5], offsets=[-1, 0, 1], shape=(side, side), format="csr")[:, 1::2]
    return functools.reduce(functools.partial(sp.kron, format="csr"), [line] * 3)


def check(result, expected):
    result = result.get() if GPU else result
    np.testing.assert_array_less(abs(result - expected).max(), 1e-13 * abs(expected).max())


def main(full: bool = GPU):
    side = 101 if full else 7
    a, later, p = heat(side, 0.1), heat(side, 0.3), prolongation(side)
    r = p.T.tocsr() / 8
    R, A, Later, P = map(csr_matrix, (r, a, later, p))  # on the GPU, if there is one

    print(f"R A P from {p.shape[0]:,} unknowns to {p.shape[1]:,}, in float64")
    coarse = timed(OURS, lambda: fg.spgemm(R, fg.spgemm(A, P)))

    right = fg.SparsePlan(A, P)
    left = fg.SparsePlan(R, right(A.data, P.data))
    updated = timed(f"{OURS}, planned, on new values", lambda: left(R.data, right(Later.data, P.data).data))

    if GPU:
        timed("cuSPARSE, through CuPy", lambda: R @ (A @ P))
    check(coarse, timed("SciPy (CPU only, one core)", lambda: r @ (a @ p), warm=False))
    check(updated, r @ (later @ p))
    print(f"Both results match SciPy's, with {coarse.nnz:,} entries each.")


if __name__ == "__main__":
    typer.run(main)
