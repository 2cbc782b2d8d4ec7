"""Which way a product goes."""

from ..lang.dtypes import DType, i32
from .by_rows import Analysis, RowProduct
from .by_tiles import Cutting, TileProduct
from .operands import Operand, make_canonical
from .workshop import Workshop

METHODS = "rows", "tiles"
TILED_FROM, KEPT_FROM = 2**27, 2**25  # terms, which repay the conversion; and a plan's share of it
FULL_WORD, FULL_TILE = 5, 32  # entries, on average. Counting the tiles is worth trying only if the words are full


def symbolic(
    work: Workshop, a: Operand, b: Operand, mask: Operand | None, method: str | None, index: DType | None, *,
    deterministic: bool, tensor_cores: bool, is_kept: bool,
) -> RowProduct | TileProduct:  # fmt: skip
    """All that does not depend on the values. With no `index` type, the result is wanted in tiles.

    One that `is_kept` is for a plan, which pays for the conversion's launches and waits only once.
    """
    operands, cuttings = list(dict.fromkeys(x for x in (a, b, mask) if x)), {}
    if method == "tiles":
        make_canonical(work, operands)
    else:
        analysis = _analysed(work, a, b, mask, operands)
        least = KEPT_FROM if is_kept else TILED_FROM
        is_hopeful = method is None and tensor_cores and analysis.terms >= max(least, FULL_WORD * analysis.word_terms)
        cuttings = {x: Cutting(work, x.matrix) for x in dict.fromkeys((a, b)) if is_hopeful}
        if not cuttings or any(x.matrix.entries < FULL_TILE * y.count for x, y in cuttings.items()):
            return RowProduct(work, analysis, i32 if index is None else index, deterministic)
        del analysis
    left, right = (x.cut(work, cuttings.get(x), is_kept=is_kept) for x in (a, b))
    return TileProduct(work, left, right, mask.cut(work) if mask else None, (a.shape[0], b.shape[1]), index)


def _analysed(work: Workshop, a: Operand, b: Operand, mask: Operand | None, operands: list[Operand]) -> Analysis:
    analysis = Analysis(
        work, a.uncut(work), b.uncut(work), mask.uncut(work) if mask else None, (a.name, b.name, "mask")
    )
    if unsorted := [x for x in operands if x.matrix in analysis.unsorted]:
        del analysis
        for x in unsorted:
            x.sort(work)
        return _analysed(work, a, b, mask, operands)
    return analysis
