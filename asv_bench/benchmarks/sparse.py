"""Sparse products in float64, against cuSPARSE. They are timed by the clock, with their allocations and waits."""

import concurrent.futures
import functools
import itertools
import os
import pathlib
import random
from collections.abc import Callable, Iterator
from typing import Any

from . import matrices
from .case import OURS, Case, Trial

Matrices = dict[str, Callable[[], Any]]
SIZES = 1e7, 1e8, 1e9  # terms in a square


def generated(draw: random.Random | None, sizes: tuple[float, ...] = SIZES) -> Matrices:
    made: Matrices = {}
    for terms in sizes:
        terms *= draw.uniform(0.6, 1) if draw else 1
        cube, square, fem = (
            round((terms / 729) ** (1 / 3) + 1.4),
            round((terms / 25) ** 0.5),
            round((terms / 19683) ** (1 / 3) + 1.4),
        )
        scale = 13 + (terms > 2e7) * 2 + (terms > 2e8) * 2
        degree = round((scale - 2) * (draw.uniform(0.7, 1) if draw else 1))
        made |= {
            f"FEM, 3 x {fem}^3": functools.partial(matrices.mesh, fem, 3, corners=True, unknowns=3),
            f"27-point, {cube}^3": functools.partial(matrices.mesh, cube, 3, corners=True),
            f"5-point, {square}^2": functools.partial(matrices.mesh, square, 2, corners=False),
            f"R-MAT, 2^{scale} x {degree}": functools.partial(matrices.rmat, scale, degree),
        }
    return dict(sorted(made.items(), key=lambda item: item[0].partition(",")[0]))


def files(folder: str) -> Matrices:
    return {x.stem: functools.partial(matrices.stored, str(x)) for x in sorted(pathlib.Path(folder).glob("*.npz"))}


def _in_cupy(x: Any) -> Any:
    import cupy
    import cupyx.scipy.sparse

    arrays = map(cupy.from_dlpack, (x.values(), x.col_indices(), x.crow_indices()))
    matrix = cupyx.scipy.sparse.csr_matrix(tuple(arrays), shape=tuple(x.shape))
    matrix.has_canonical_format = True  # so that the peer need not check
    return matrix


def _against_scipy(a: Any, b: Any) -> Callable[[Any], float]:
    """A sparse result must have just SciPy's pattern. Stripes of rows are checked side by side."""
    import numpy as np

    ends = np.searchsorted(a.indptr, np.linspace(0, a.nnz, 8 * (os.cpu_count() or 1))[:-1])
    stripes = list(itertools.starmap(slice, itertools.pairwise([*ends.tolist(), a.shape[0]])))

    @functools.cache
    def expected(number: int) -> Any:
        product = a[stripes[number]] @ b
        return product if isinstance(product, np.ndarray) else product.sorted_indices()

    def error(result: Any, number: int) -> float:
        mine, theirs = result[stripes[number]], expected(number)
        if not isinstance(theirs, np.ndarray):
            if not (np.array_equal(mine.indptr, theirs.indptr) and np.array_equal(mine.indices, theirs.indices)):
                return np.inf
            mine, theirs = mine.data, theirs.data
        return float(np.max(abs(mine - theirs) / (2**-44 * theirs + 1e-300), initial=0))

    def worst(result: Any) -> float:
        import cupy

        result = result.tocsr().get() if hasattr(result, "tocsr") else cupy.asnumpy(cupy.from_dlpack(result))
        with concurrent.futures.ThreadPoolExecutor() as pool:
            return float(np.max(list(pool.map(functools.partial(error, result), range(len(stripes))))))

    return worst


def _checker(operands: Callable[[], tuple[Any, Any]]) -> Callable[[Any], float]:
    """The operands are brought to the host when they are first needed."""
    made = functools.cache(lambda: _against_scipy(*operands()))
    return lambda result: made()(result)


def _squaring(contenders: Callable[[Any], dict[str, Any]], make: Callable[[], Any]) -> Trial:
    a = _in_cupy(make())
    return Trial(contenders(a), _checker(lambda: (a.get(),) * 2))


def _cusparse(a: Any) -> dict[str, Any]:
    from cupyx import cusparse

    return {"cuSPARSE": lambda: cusparse.spgemm(a, a)}


def _cases(family: str, listed: Matrices, contenders: Callable[[Any], dict[str, Any]]) -> Iterator[Case]:
    for name, make in listed.items():
        yield Case(family, name, "", functools.partial(_squaring, contenders, make), 0, 0, clock="wall")


def spgemm(draw: random.Random | None, listed: Matrices | None = None) -> Iterator[Case]:
    """A @ A, from CSR to CSR."""

    def contenders(a: Any) -> dict[str, Any]:
        import flexgemm as fg

        return {OURS: lambda: fg.spgemm(a, a)} | _cusparse(a)

    return _cases("spgemm", listed or generated(draw), contenders)


def tiled(draw: random.Random | None, listed: Matrices | None = None) -> Iterator[Case]:
    """The finite-element matrices, from tiles to tiles."""

    def contenders(a: Any) -> dict[str, Any]:
        import flexgemm as fg

        tiles = fg.Tiled(a)
        return {OURS: lambda: fg.spgemm(tiles, tiles)} | _cusparse(a)

    kept = {name: x for name, x in (listed or generated(draw)).items() if name.startswith(("FEM", "bcsstk"))}
    return _cases("tiled", kept, contenders)


def reused(draw: random.Random | None, listed: Matrices | None = None) -> Iterator[Case]:
    """A plan on new values. The peer is a call with no plan."""

    def contenders(a: Any) -> dict[str, Any]:
        import flexgemm as fg

        plan = fg.SparsePlan(a, a)
        return {OURS: lambda: plan(a.data, a.data), "no plan": lambda: fg.spgemm(a, a)}

    return _cases("reused", listed or generated(draw), contenders)


def _times_dense(make: Callable[[], Any], width: int, checked: bool) -> Trial:
    import cupy
    import torch
    from cupyx import cusparse

    import flexgemm as fg

    a = make()
    b, same = torch.rand(a.shape[1], width, device="cuda", dtype=torch.float64), _in_cupy(a)
    ours = a if checked else fg.layouts.Compressed(a.crow_indices(), a.col_indices(), a.values(), a.shape[1])
    by_columns = cupy.from_dlpack(b.T.contiguous().T)
    contenders = {
        OURS: lambda: fg.matmul(ours, b),
        "cuSPARSE, by rows": lambda: a @ b,
        "cuSPARSE, by columns": lambda: cusparse.spmm(same, by_columns),
    }
    return Trial(contenders, _checker(lambda: (same.get(), b.cpu().numpy())))


def spmm(draw: random.Random | None, listed: Matrices | None = None) -> Iterator[Case]:
    """Sparse times dense: on a matrix that is checked at each call, and on a `Compressed`, which is not."""
    listed = listed or generated(draw, SIZES[1:2])
    for checked, (name, make), width in itertools.product((True, False), listed.items(), (32, 64, 128, 256)):
        build, kind = functools.partial(_times_dense, make, width, checked), "checked" if checked else "Compressed"
        yield Case("spmm", f"{kind}: {name}", f"{width} columns", build, 0, 0, clock="wall")


FAMILIES = spgemm, tiled, reused, spmm
