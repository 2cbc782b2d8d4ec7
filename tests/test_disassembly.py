"""The order of the instructions in the main loops whose speed depends on it, as the assembler left them."""

import itertools
import re
import subprocess

import numpy as np
import pytest
from cuda.pathfinder import find_nvidia_binary_utility

import flexgemm as fg
from flexgemm.backends.cuda import compiler


def main_loop(plan, product, folder):
    """The innermost loop that has the product in it, as each instruction's name and registers."""
    (path := folder / "kernel.cubin").write_bytes(compiler.cubin(plan.source, plan.target.arch).cubin)
    text = subprocess.check_output([find_nvidia_binary_utility("nvdisasm"), "-c", path], text=True)
    loops = re.findall(r"(?ms)^(\.L_x_\d+):(?=(.*?)BRA `\(\1\))", text)
    body = min((body for _, body in loops if product in body), key=len)
    lines = re.findall(r"\*/\s+(?:@!?\w+ )?([A-Z][\w.]*)(.*);", body)
    return [(name, [int(x) for x in re.findall(r"\bR(\d+)", operands)]) for name, operands in lines]


@pytest.mark.parametrize("orders", ["CC", "CF", "FC"])
def test_float64_loads_run_ahead_of_their_products(orders, tmp_path):
    plan = fg.Gemm().plan(*(np.empty((4096, 4096), "f8", order) for order in orders), arch="H100")
    loop = main_loop(plan, "DMMA", tmp_path)
    products = [registers for name, registers in loop if name.startswith("DMMA.16x8x8")]
    assert len(products) * 16 * 8 * 8 * plan.schedule.team_warps == np.prod(plan.schedule.tile)
    assert not {name.split(".")[0] for name, _ in loop} & {"LDG", "LDL", "STL", "BAR"}
    assert all(x[0] != y[0] for x, y in itertools.pairwise(products)), "a product waits for the one before"

    issued, loaded, leads = 0, {}, []  # how many products come between each load and its first use
    for name, registers in loop:
        if name.startswith("LDS"):
            loaded[registers[0]] = issued
        elif name.startswith("DMMA"):
            _, a, b, _ = registers
            used = loaded.keys() & {*range(a, a + 8), *range(b, b + 4)}
            leads += [issued - at for at in map(loaded.pop, used) if at]
            issued += 1
    assert len(leads) > len(products) / 2, "the loads are not among the products"
    assert np.median(leads) >= 2


@pytest.mark.parametrize("orders", ["CC", "CF"])
def test_the_multistage_loop_copies_whole_vectors_with_little_else(orders, tmp_path):
    plan = fg.Gemm().plan(*(np.empty((4096, 4096), "f2", order) for order in orders), arch="A100")
    names = [name for name, _ in main_loop(plan, "HMMA", tmp_path)]
    assert all(".128" in name for name in names if name.startswith("LDGSTS"))
    assert 3 * sum(name.startswith("HMMA") for name in names) > len(names)
