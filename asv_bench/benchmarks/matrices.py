"""Sparse matrices to square. They are made with PyTorch, on the GPU, and their values are random."""

import itertools
from typing import Any


def _csr(rows: Any, columns: Any, n: int) -> Any:
    """From entries that are in order."""
    import torch

    pointers = torch.searchsorted(rows, torch.arange(n + 1, device=rows.device), out_int32=True)
    values = torch.rand(len(columns), device=rows.device, dtype=torch.float64) + 0.5  # so that no sum cancels
    return torch.sparse_csr_tensor(pointers, columns.int(), values, (n, n), check_invariants=False)


def mesh(side: int, axes: int, *, corners: bool, unknowns: int = 1, device: str = "cuda") -> Any:
    """Each node of a square or a cube is tied to those beside it and, with `corners`, to its diagonal neighbours."""
    import torch

    steps = [x for x in itertools.product((-1, 0, 1), repeat=axes) if corners or sum(map(abs, x)) <= 1]
    nodes, steps = torch.arange(side**axes, device=device), torch.tensor(steps, device=device)
    neighbours, inside = 0, True
    for axis in range(axes):
        place = nodes[:, None] // side ** (axes - 1 - axis) % side + steps[:, axis]
        neighbours, inside = neighbours * side + place, inside & (place >= 0) & (place < side)
    shape, own = (len(nodes), unknowns, len(steps), unknowns), torch.arange(unknowns, device=device)
    rows, columns = (nodes[:, None] * unknowns + own)[..., None, None], neighbours[:, None, :, None] * unknowns + own
    inside = inside[:, None, :, None].expand(shape)
    return _csr(rows.expand(shape)[inside], columns.expand(shape)[inside], len(nodes) * unknowns)


def rmat(scale: int, degree: int, device: str = "cuda") -> Any:
    """With the Graph 500's probabilities. Repeated edges count once."""
    import torch

    rows = columns = 0
    for _ in range(scale):
        draw = torch.rand(degree << scale, device=device)
        rows, columns = 2 * rows + (draw > 0.76), 2 * columns + ((draw > 0.57) & (draw <= 0.76) | (draw > 0.95))
    edges = torch.unique(rows << scale | columns)
    return _csr(edges >> scale, edges & (1 << scale) - 1, 1 << scale)


def stored(path: str, device: str = "cuda") -> Any:
    """The pattern in a file of SciPy's."""
    import scipy.sparse
    import torch

    x = scipy.sparse.load_npz(path).tocsr()
    x.sum_duplicates()
    return _csr(*(torch.from_numpy(index).long().to(device) for index in x.tocoo().coords), x.shape[0])
