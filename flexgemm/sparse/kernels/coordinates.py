"""Putting a list of entries in another order: by rows, as a matrix in any other form than CSR needs."""

from ... import lang
from ...lang import Pointer, Value, arange, when
from ...lang.dtypes import i32
from .matrices import Csr
from .survey import ROUNDS, STRAY, is_outside, report
from .team import BLOCK, item


def count_up(numbers: Pointer, count: Value) -> None:
    at = item()
    numbers.put(at, at, at < count)


def expand(x: Csr, rows: Pointer) -> None:
    """Each entry's row."""
    with when((entry := item()) < x.entries):
        rows[entry] = x.pointers.search(0, x.rows + 1, entry + 1) - 1


def count_entries(rows: Pointer, entries: Value, height: Value, counts: Pointer, findings: Pointer) -> None:
    """`counts` must start at zero."""
    with when((entry := item()) < entries):
        report(findings, STRAY, entry, outside := is_outside(row := rows[entry], height))
        with when(~outside):
            counts.atomic("add", row, 1)


def deal_entries(rows: Pointer, counts: Pointer, x: Csr) -> None:
    """Each row of `x` gets the numbers of its entries, in no order. It uses the `counts` up."""
    with when((entry := item()) < x.entries):
        row = rows[entry].astype(i32)
        x.columns[x.pointers[row] + counts.atomic("add", row, -1) - 1] = entry


def take(values: Pointer, order: Pointer, count: Value, taken: Pointer) -> None:
    lang.configure(threads=BLOCK)
    at = lang.block_index() * (ROUNDS * BLOCK) + lang.thread_index() + arange(0, ROUNDS * BLOCK, BLOCK)
    taken.put(at, values.get(order.get(at, at < count), at < count), at < count)
