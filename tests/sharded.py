"""What each process runs under torchrun, for test_dtensor.py. It has gloo on the emulator, and NCCL on GPUs."""

import os
import sys

import numpy as np
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import flexgemm as fg
from flexgemm.epilogues import Gated

from .torch_support import DEVICE, drawn

R, S0, S1, S2 = Replicate(), Shard(0), Shard(1), Shard(2)
PLAIN, BIASED = [(5, 4), (4, 6)], [(5, 4), (4, 6), (6,)]


def having(epilogue=None, **fields):
    return lambda *arrays: fg.matmul(*arrays, epilogue=epilogue, **fields)


def activation(acc, bias):
    return np.tanh(acc + bias)


# The call, its operands' shapes and placements, and the result's placement.
CASES = {
    "rows": (having(activation), BIASED, [S0, R, R], S0),
    "columns": (having(activation), BIASED, [R, S1, R], S1),
    "batch": (having(), [(3, 2, 4), (3, 4, 2)], [S0, S0], S0),
    "K": (having(transform_a=np.sin), PLAIN, [S1, S0], Partial()),
    "K, with a scale": (having(lambda acc, scale: acc * scale / 2), BIASED, [S1, S0, R], Partial()),
    "K, with a bias": (having(np.add), BIASED, [S1, S0, R], R),
    "K, with a rounding": (having(lambda acc: acc.astype(np.float16) * np.float64(2)), PLAIN, [S1, S0], R),
    "K, with an activation": (having(np.tanh), PLAIN, [S1, S0], R),
    "K, with a transform that sums along it": (
        having(transform_a=lambda x: x - x.mean(1)[:, None]),
        PLAIN,
        [S1, S0],
        R,
    ),
    "rows against columns": (having(), PLAIN, [S0, S1], S1),
    "rows that are reduced": (having(lambda acc: acc.max(0)), PLAIN, [S0, R], R),
    "rows, with columns reduced": (having(lambda acc: acc.max(1)), PLAIN, [S0, R], S0),
    "rows that know their place": (having(lambda acc: acc * fg.indices(acc)[0]), PLAIN, [S0, R], R),
    "rows that know their number": (having(lambda acc: acc / acc.shape[0]), PLAIN, [S0, R], R),
    "gated columns": (having(Gated()), PLAIN, [R, S1], R),
    "einsum": (lambda a, b: fg.einsum("abk,kc->cab", a, b), [(2, 5, 4), (4, 3)], [S1, R], S2),
    "grouped": (lambda a, b: fg.grouped_matmul([a, a], [b, b])[1], PLAIN, [S0, R], S0),
    "ragged rows": (lambda x, w: fg.ragged_matmul(x, w, [2, 3]), [(5, 4), (2, 4, 6)], [S0, R], R),
    "ragged columns": (lambda x, w: fg.ragged_matmul(x, w, [2, 3]), [(5, 4), (2, 4, 6)], [R, S2], S1),
}


def check(mesh, function, shapes, placements, expected, wrapped=lambda f: f):
    arrays = drawn(*shapes)
    sharded = [
        distribute_tensor(x.detach(), mesh, [y]).requires_grad_() for x, y in zip(arrays, placements, strict=True)
    ]
    found, whole = wrapped(function)(*sharded), function(*arrays)
    assert isinstance(found, DTensor) and found.placements == (expected,), found.placements
    torch.testing.assert_close(found.full_tensor(), whole)
    gradients = torch.autograd.grad(found.full_tensor().sin().sum(), sharded)
    torch.testing.assert_close([x.full_tensor() for x in gradients], [*torch.autograd.grad(whole.sin().sum(), arrays)])


def main():
    torch.distributed.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    mesh = init_device_mesh(DEVICE, (torch.distributed.get_world_size(),))
    for name, case in CASES.items():
        check(mesh, *case)
        print("passed:", name)
    check(mesh, *CASES["rows"], wrapped=lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"))

    a, b = (x.detach() for x in drawn(*PLAIN))
    operator = fg.operators.MinPlus()
    found = fg.matmul(distribute_tensor(a, mesh, [S1]), distribute_tensor(b, mesh, [S0]), operator=operator)
    torch.testing.assert_close(found.full_tensor(), fg.matmul(a, b, operator=operator))
    try:
        fg.matmul(distribute_tensor(a, mesh, [S0]), b)
    except TypeError as error:
        print("refused:", error)
    torch.distributed.barrier()
    sys.stdout.flush()
    os._exit(0)  # gloo's threads may abort an interpreter that shuts down under them


if __name__ == "__main__":
    main()
