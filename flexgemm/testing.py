"""For authors of components: hold one against its reference, on awkward shapes and under several schedules."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .epilogues import Epilogue
from .kernels.schedule import Schedule
from .lang import round_up
from .lang.dtypes import FLOATS, PARTS, finfo
from .operators import Operator
from .reference import leaves
from .spec import Gemm
from .transforms import Transform

SHAPES = ((1, 1, 1), (3, 131, 7), (67, 2, 33), (72, 40, 136), (130, 71, 65))  # M, N, K
SCHEDULES = (Schedule(), Schedule(swap=True, pack=True), Schedule(loop="multistage", pack=False, swap=False))


def check(
    case: Operator | Epilogue | Transform | Callable[..., dict[str, Any]],
    dtype: DTypeLike = np.float32,
    multiple: int = 1,
) -> None:
    """Raise an AssertionError, which names the shape and the schedule, unless the kernels agree with `Gemm.reference`.

    `case` is a component. If it needs arrays of a matching size, it is instead a function `(draw, m, n, k)` that gives
    a dict of any of `a`, `b`, `operands` and the fields of a `Gemm`. `draw(*shape)` makes an array of `dtype`.
    Sizes are rounded up to `multiple`, for components that work on pairs or blocks.
    """
    rng, orders = np.random.default_rng(0), itertools.cycle("CCF")

    def draw(*shape: int) -> np.ndarray:
        """Small integers, signed if the type is: sums of their products are exact, so the bounds can be tight."""
        real, imag = rng.integers(0 if np.dtype(dtype).kind in "ub" else -3, 4, (2, *shape))
        values = np.asarray(real + 1j * imag if np.dtype(dtype) in PARTS else real).astype(dtype)
        return np.asfortranarray(values) if next(orders) == "F" else values

    for sizes, schedule in itertools.product(SHAPES, SCHEDULES):
        m, n, k = (round_up(size, multiple) for size in sizes)
        fields = {"a": draw(m, k), "b": draw(k, n), "operands": (), **_fields(case, draw, m, n, k)}
        arguments = fields.pop("a"), fields.pop("b"), *fields.pop("operands")
        spec = Gemm(schedule=schedule, **fields)
        for result, wanted in zip(_arrays(spec(*arguments)), _arrays(spec.reference(*arguments)), strict=True):
            _compare(result, wanted, f"at M = {m}, N = {n}, K = {k}, with {schedule}")


def _fields(case: Any, *sizes: Any) -> dict[str, Any]:
    if isinstance(case, Transform):
        return {"transform_a": case, "transform_b": case}
    if isinstance(case, Operator | Epilogue):
        return {"operator" if isinstance(case, Operator) else "epilogue": case}
    return dict(case(*sizes))


def _arrays(result: Any) -> list[Any]:
    """The real arrays that make up a call's result."""
    return [x[..., None].view(PARTS[x.dtype]) if x.dtype in PARTS else x for x in leaves(result)]


def _compare(result: np.ndarray, expected: np.ndarray, where: str) -> None:
    """Floats may be off by one unit of their own type, and by 16 units of the arithmetic's at the largest element."""
    if result.dtype not in FLOATS:
        return np.testing.assert_array_equal(result, expected, where, strict=True)
    unit, largest = float(finfo(result.dtype).eps), np.abs(expected[np.isfinite(expected)]).max(initial=0)
    slack = 16 * min(unit, 2**-23) * float(largest)
    np.testing.assert_allclose(result.astype(float), expected.astype(float), unit, slack, err_msg=where, strict=True)
