"""All-pairs shortest paths. With min for + and + for *, squaring the distances doubles the edges a path may have."""

import numpy as np
import scipy.sparse as sp
import torch
import typer
from harness import DEVICE, GPU, OURS, timed
from scipy.sparse import csgraph

import flexgemm as fg

min_plus = fg.Gemm(operator=fg.operators.MinPlus())


def shortest_paths(distances):
    """`distances` has each edge's length, infinity where there is no edge, and zeros on its diagonal."""
    for _ in range(len(distances).bit_length()):
        previous, distances = distances, min_plus(distances, distances)
        if torch.equal(distances, previous):
            break
    return distances


def random_graph(nodes, degree):
    """Directed. Its lengths are whole numbers, so float32 adds them exactly."""
    rng = np.random.default_rng(0)
    graph = sp.random_array((nodes, nodes), density=degree / nodes, format="csr", rng=rng)
    graph.data = np.floor(1 + 100 * graph.data)
    return graph


def main(full: bool = GPU):
    graph = random_graph(2048, 8) if full else random_graph(64, 3)
    edges = torch.from_numpy(csgraph.csgraph_to_dense(graph, null_value=np.inf)).to(DEVICE, torch.float32)
    edges.fill_diagonal_(0)

    print(f"Shortest paths between all of {len(edges):,} nodes, over {graph.nnz:,} edges")
    distances = timed(OURS, lambda: shortest_paths(edges))
    expected = timed("SciPy's Dijkstra (CPU only, one core)", lambda: csgraph.dijkstra(graph), warm=False)

    np.testing.assert_array_equal(distances.cpu().numpy(), expected)
    print(f"The distances match SciPy's exactly; {np.isinf(expected).sum():,} pairs have no path.")


if __name__ == "__main__":
    typer.run(main)
