"""Every way to ask for a product of two matrices, behind one signature, so that a test can try them all."""

import sys

import numpy as np
import scipy.sparse

import flexgemm as fg
from flexgemm.calling.borrowing import shape_of
from flexgemm.interop.base import ArrayInfo
from flexgemm.interop.mirror import Mirror

from .support import Placed


def lifted(x):
    """As a batch of one."""
    if not isinstance(x, Mirror):
        return None if x is None else x[None]
    dtype, shape, strides = x.info
    return Mirror(x.device, ArrayInfo(dtype, (1, *shape), (0, *strides)), x.buffer, x.offset)


def full(like, shape, value, dtype=None):
    """An array on the same device. For PyTorch and CuPy nothing is copied, so that no stream is waited for."""
    if isinstance(like, Mirror):
        return Mirror.of(np.full(shape, value, dtype), like.device)
    library = sys.modules[type(like).__module__.partition(".")[0]]
    where = {"device": like.device} if library.__name__ == "torch" else {}
    return library.full(shape, value, dtype=getattr(library, dtype) if dtype else like.dtype, **where)


def gemm(a, b, *operands, out=None, **options):
    c = full(b, (len(a), b.shape[1]), np.nan) if out is None else out
    return fg.gemm(a, b, c, *operands, **options)


def spec(a, b, *operands, out=None, stream=None, **fields):
    return fg.Gemm(**fields)(a, b, *operands, out=out, stream=stream)


def plan(a, b, *operands, out=None, stream=None, **fields):
    return fg.Gemm(**fields).plan(a, b, *operands, out=out)(a, b, *operands, out=out, stream=stream)


def einsum(a, b, *operands, **options):
    return fg.einsum("...ik,...kj->...ij", a, b, *operands, **options)


def grouped(a, b, *operands, out=None, **options):
    return fg.grouped_matmul([a], [b], *operands, out=None if out is None else [out], **options)[0]


def group_plan(a, b, *operands, out=None, stream=None, **fields):
    return fg.Gemm(**fields).plan([a], [b], *operands, out=None if out is None else [out])(stream=stream)[0]


def ragged(a, b, *operands, sizes=None, **options):
    sizes = full(b, (1,), shape_of(a)[0], "int64") if sizes is None else sizes
    return fg.ragged_matmul(a, lifted(b), sizes, *operands, **options)


def ragged_along_k(a, b, *operands, sizes=None, out=None, **options):
    sizes = full(b, (1,), shape_of(b)[0], "int64") if sizes is None else sizes
    result = fg.ragged_matmul(a, b, sizes, *operands, out=lifted(out), **options)
    return result[0] if out is None else out


def spgemm_by_rows(a, b, **options):
    return fg.spgemm(a, b, method="rows", **options)


def spgemm_by_tiles(a, b, **options):
    return fg.spgemm(a, b, method="tiles", **options)


def sparse_plan(a, b, **options):
    return fg.SparsePlan(a, b, **options)(a, b, stream=options.get("stream"))


def sparse_times_dense(a, b, *operands, **options):
    return fg.matmul(a, b, *operands, **options)


BATCHED = [fg.matmul, gemm, spec, plan, einsum, grouped, group_plan]
DENSE = [*BATCHED, ragged, ragged_along_k]
SPARSE = [spgemm_by_rows, spgemm_by_tiles, sparse_plan]
EVERY = [*DENSE, *SPARSE, sparse_times_dense]


def stored_whole(x):
    """CSR with an entry for every element."""
    return scipy.sparse.coo_array((x.ravel(), np.indices(x.shape, "i4").reshape(2, -1)), x.shape).tocsr()


def poisoned(shape, dtype):
    return np.full(shape, 77 if np.dtype(dtype).kind in "iu" else np.nan).astype(dtype)


def product(entry, a, b, *operands, dtype=None, **fields):
    """Of NumPy arrays, in the form that the entry point takes. A dense result starts as NaNs, between guards."""
    if entry in SPARSE:
        return entry(stored_whole(a), stored_whole(b), **fields).toarray()
    out = poisoned((*a.shape[:-1], b.shape[-1]), dtype or a.dtype)
    if entry is sparse_times_dense:
        return entry(stored_whole(a), b, *operands, out=out, **fields)
    out = Placed(out)
    entry(*(Placed(x).array for x in (a, b, *operands)), out=out.array, **fields)
    return out.values()
