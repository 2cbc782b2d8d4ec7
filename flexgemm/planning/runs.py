"""Operands and results whose axes are made of several modes, or are gathered: what is still regular about them."""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from ..lang import Tensor
from ..lang.dtypes import i64
from ..lang.formula import Formula, Node, needed


def run_bytes(formula: Formula, shape: Sequence[int], axis: int) -> int:
    """If the formula is a read, the size of the aligned vectors that it is made of along this axis; otherwise 0."""
    read = formula.nodes[formula.outputs[0]]
    if read.op != "read" or 0 in shape:
        return 0
    tensor = formula.arguments[read.detail]
    for at, index in enumerate(read.args):
        along, step, count = formula.mode(index) or (formula.nodes[index].is_coordinate(axis) and axis, 1, shape[axis])
        if (along, step, tensor.strides[at]) != (axis, 1, 1):
            continue
        others = formula.giving(*read.args[:at], *read.args[at + 1 :])
        pitches = (s for other, s in enumerate(tensor.strides) if other != at and tensor.shape[other] > 1)
        length = math.gcd(count, tensor.shape[at], others.block(axis, digits=True), *pitches)
        return math.gcd(16, tensor.pointer.residue, length * tensor.dtype.itemsize)
    return 0


def lowest_mode(formula: Formula, axis: int) -> int:
    """The extent of the digit of that coordinate which changes fastest; 1 if it has none."""
    modes = filter(None, map(formula.mode, needed(formula.nodes, formula.outputs)))
    return next((count for along, step, count in modes if (along, step) == (axis, 1)), 1)


def zero_keeping_source(formula: Formula, shape: Sequence[int]) -> Tensor | None:
    """The strided array that the outputs are functions of, and of nothing else, if they are zero wherever it is."""
    if len(reads := formula.free_reads) != 1:
        return None
    rest, dtype = formula.given(reads, 0), formula.nodes[reads[0]].dtype
    if any(rest.nodes[number].op in ("coordinate", "argument") for number in needed(rest.nodes, rest.outputs)):
        return None
    with np.errstate(all="ignore"):
        zeros = rest.on_host((), [np.zeros((), dtype)])
    return None if zeros is None or any(zeros) else formula.giving(*reads).view(shape)


def by_modes(formula: Formula, shape: Sequence[int], planes: Sequence[Tensor]) -> tuple[Formula, list[Tensor]]:
    """A formula and the matrices that it fills, with an axis for each mode of those that it only takes apart.

    The matrices' rows may be padded past its `shape`.
    """
    nodes, live, first = list(formula.nodes), needed(formula.nodes, formula.outputs), planes[0]
    axes: list[tuple[list[int], int, int, int]] = []  # the nodes that stand for it, its old axis, step and extent
    for axis in range(-first.ndim, 0):
        own = [number for number in live if nodes[number].is_coordinate(axis)]
        modes = {number: formula.mode(number) for number in live if set(own) & set(nodes[number].args)}
        chain = sorted({mode for mode in modes.values() if mode}, reverse=True)
        steps = [math.prod(count for *_, count in chain[at + 1 :]) for at in range(len(chain))]
        is_whole = chain and steps[0] * chain[0][2] == shape[axis]
        if (
            is_whole
            and all(modes.values())
            and steps == [step for _, step, _ in chain]
            and not {*own} & {*formula.outputs}
        ):
            axes += [([number for number, x in modes.items() if x == mode], *mode) for mode in chain]
        else:
            axes.append((own, axis, 1, first.shape[axis]))
    for new, (numbers, *_) in enumerate(axes, -len(axes)):
        for number in numbers:
            nodes[number] = Node("coordinate", i64, (), new)
    shape = [extent for *_, extent in axes]
    planes = [
        Tensor.of(x.pointer, x.dtype, shape, [x.strides[axis] * step for _, axis, step, _ in axes]) for x in planes
    ]
    return attrs.evolve(formula, nodes=tuple(nodes)), planes
