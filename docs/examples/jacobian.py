"""A Jacobian-vector product: how a network's output moves as its weights and biases move along a direction.

The network is written once, with no derivative in it. Given dual numbers, its kernels carry the tangents too.
"""

import numpy as np
import torch
import typer
from harness import DEVICE, GPU, OURS, relative_error, timed

import flexgemm as fg
from flexgemm.layouts import Dual


def network(x, w1, b1, w2, b2):
    hidden = fg.matmul(x, w1, b1, epilogue=lambda acc, bias: np.tanh(acc + bias))
    return fg.matmul(hidden, w2, b2, epilogue=np.add)


def jvp(x, parameters, direction):
    result = network(x, *map(Dual, parameters, direction))
    return result.value, result.tangent


def jvp_in_pytorch(x, parameters, direction):
    def network(w1, b1, w2, b2):
        return torch.addmm(b2, torch.addmm(b1, x, w1).tanh(), w2)

    return torch.func.jvp(network, tuple(parameters), tuple(direction))


def drawn(width, hidden):
    """The network's parameters, at random."""
    shapes = (width, hidden), (hidden,), (hidden, width), (width,)
    return [(torch.randn(shape, device=DEVICE) / shape[0] ** 0.5).half() for shape in shapes]


def main(full: bool = GPU):
    rows, width, hidden = (8192, 1024, 4096) if full else (64, 32, 128)
    torch.manual_seed(0)
    x = torch.randn(rows, width, device=DEVICE).half()
    parameters, direction = drawn(width, hidden), drawn(width, hidden)

    print(f"A {width}-{hidden}-{width} network and its derivative on {rows:,} inputs, in float16")
    results = timed(OURS, lambda: jvp(x, parameters, direction))
    timed(f"torch.func.jvp ({DEVICE})", lambda: jvp_in_pytorch(x, parameters, direction))

    expected = jvp_in_pytorch(x.float(), map(torch.Tensor.float, parameters), map(torch.Tensor.float, direction))
    value, tangent = map(relative_error, results, expected)
    np.testing.assert_array_less([value, tangent], 1e-3)
    print(f"The value and the tangent match PyTorch's in float32, with errors of {value:.2%} and {tangent:.2%}.")


if __name__ == "__main__":
    typer.run(main)
