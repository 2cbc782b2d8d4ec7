"""`einsum`: any number of operands, contracted two at a time."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from .api import linear_epilogue, matmul
from .component import Array
from .layouts import Layout
from .memo import memoised
from .planning.contraction import Contraction
from .planning.subscripts import Subscripts, parsed

Step = tuple[int, int, Contraction]  # two arrays leave the list, and their product joins its end


@attrs.frozen
class _One(Layout):
    """What a lone operand is multiplied by."""

    like: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    def element(self) -> Any:
        return np.ones((), self.like.dtype)


def einsum(
    subscripts: str, *arrays: Any, alpha: Any = 1, beta: Any = 0, out: Any = None, stream: Any = None, **fields: Any
) -> Any:
    """A sum of products over named axes, with the subscripts of `numpy.einsum` and the fields of `matmul`.

    Arrays beyond the subscripts are the epilogue's operands. The epilogue gets `alpha * sum + beta * out`.
    """
    if not isinstance(subscripts, str):
        raise TypeError(f"subscripts must be a str, such as 'ij,jk->ik', not {subscripts!r:.60}")
    count = len(parsed(subscripts).operands)
    if len(arrays) < count:
        raise ValueError(f"the subscripts {subscripts!r:.80} name {count} operands, but {len(arrays)} were given")
    linear = linear_epilogue(alpha, beta, fields.get("epilogue"))
    if out is None and beta:
        raise ValueError("beta scales what out holds, so it needs an out")
    operands, others = list(arrays[:count]), arrays[count:]
    if count != 2 and (paired := [x for x in ("transform_a", "transform_b") if fields.get(x) is not None]):
        raise ValueError(f"{paired[0]} is for one of two operands, but the subscripts name {count}")
    if count != 2 and fields.get("operator") is not None and not getattr(fields["operator"], "is_product", True):
        raise ValueError(f"{type(fields['operator']).__name__} takes two operands, but the subscripts name {count}")

    *earlier, (i, j, form) = _steps(subscripts, tuple(tuple(np.shape(x)) for x in operands) if count > 2 else ())
    operands += [_One(operands[0])] * (count == 1)
    for first, second, inner in earlier:
        shared = {name: fields[name] for name in ("operator", "precision", "workspace") if name in fields}
        operands.append(matmul(operands[first], operands[second], stream=stream, form=inner, **shared))
        del operands[second], operands[first]
    if alpha != 1 or beta:
        fields["epilogue"], others = linear, (out if beta else 0, *others)
    return matmul(operands[i], operands[j], *others, out=out, stream=stream, form=form, **fields)


@memoised
def _steps(text: str, shapes: Sequence[tuple[int, ...]]) -> list[Step]:
    subscripts = parsed(text)
    if len(subscripts.operands) <= 2:
        return [(0, 1, Contraction(attrs.evolve(subscripts, operands=(*subscripts.operands, "")[:2])))]
    import opt_einsum  # it is slow to import

    (*terms, result), _ = subscripts.resolved(shapes)
    path, _ = opt_einsum.contract_path(f"{','.join(terms)}->{result}", *shapes, shapes=True)
    steps = []
    while len(terms) > 1:  # the path may end by taking all that are left at once
        i, j = sorted(path.pop(0))[:2] if path and len(path[0]) == 2 else (0, 1)
        right, left = terms.pop(j), terms.pop(i)
        kept = "".join(x for x in dict.fromkeys(left + right) if x in "".join([*terms, result])) if terms else result
        steps.append((i, j, Contraction(Subscripts((left, right), kept))))
        terms.append(kept)
    return steps
