"""k-means on handwritten digits. Each point's nearest centre is one product, and the distances are never stored.

The digits are scikit-learn's copy of E. Alpaydin and C. Kaynak's, from the UCI Machine Learning Repository.
"""

import numpy as np
import torch
import typer
from harness import DEVICE, GPU, OURS, timed
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits

import flexgemm as fg


def closest(acc, norms):
    """|x - c|^2 is |x|^2 - 2 x.c + |c|^2, and the first term is the same for every centre."""
    return (norms - 2 * acc).argmin(axis=1)


def nearest(points, centres):
    return fg.matmul(points, centres.T, centres.square().sum(1), epilogue=closest)


def nearest_in_pytorch(points, centres):
    return torch.addmm(centres.square().sum(1), points, centres.T, alpha=-2).argmin(1)


def lloyd(points, centres, steps, nearest=nearest):
    for _ in range(steps):
        labels = nearest(points, centres)
        totals = torch.zeros_like(centres).index_add_(0, labels, points)
        centres = totals / labels.bincount(minlength=len(centres))[:, None]
    return centres, nearest(points, centres)


def problem(full):
    """The points and the first centres. The full size is 100 noisy copies of each digit."""
    rng, digits = np.random.default_rng(0), load_digits().data
    points = rng.normal(digits.repeat(100, axis=0)) if full else digits
    start = rng.choice(points, 256 if full else 10, replace=False)
    return points, rng.normal(start, 0.01)  # off the integers, where distances would tie


def main(full: bool = GPU):
    (points, start), steps = problem(full), 10 if full else 3
    x, first = (torch.from_numpy(array).to(DEVICE) for array in (points, start))
    peer = KMeans(len(start), init=start, n_init=1, max_iter=steps, tol=0, algorithm="lloyd")

    print(f"{steps} steps of k-means on {len(points):,} digits with {len(start)} centres, in float64")
    centres, labels = timed(OURS, lambda: lloyd(x, first, steps))
    timed(f"PyTorch ({DEVICE})", lambda: lloyd(x, first, steps, nearest_in_pytorch))
    timed("scikit-learn (CPU only)", lambda: peer.fit(points))

    np.testing.assert_array_equal(labels.cpu().numpy(), peer.labels_)
    np.testing.assert_allclose(centres.cpu().numpy(), peer.cluster_centers_, atol=1e-9)
    print("The labels and the centres match scikit-learn's.")


if __name__ == "__main__":
    typer.run(main)
