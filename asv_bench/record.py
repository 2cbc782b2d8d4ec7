"""Measured times, as a CSV file with a row for each case, and as a plot for each family."""

import csv
import math
import os
import re
import tempfile
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from .benchmarks.case import OURS, Case

MAX_LABELS = 32


class Row(NamedTuple):
    group: str
    variant: str
    gpu: str
    flexgemm_us: float
    peer: str  # the fastest
    peer_us: float

    @property
    def ratio(self) -> float:
        return self.peer_us / self.flexgemm_us


Record = dict[str, list[Row]]  # by family
COLUMNS = ["family", *Row._fields]


def rows(results: list[tuple[Case, dict[str, float]]], gpu: str) -> list[Row]:
    def row(case: Case, times: dict[str, float]) -> Row:
        peer = min(times.keys() - {OURS}, key=times.__getitem__)
        return Row(case.group, case.variant, gpu, round(times[OURS] * 1e6, 3), peer, round(times[peer] * 1e6, 3))

    return [row(*result) for result in results]


def read(path: Path) -> Record:
    record: Record = {}
    with open(path, newline="", encoding="utf-8-sig") as file:
        lines = csv.reader(file)
        try:
            if next(lines, COLUMNS) != COLUMNS:
                raise ValueError(f"the columns must be {','.join(COLUMNS)}")
            for family, group, variant, gpu, ours, peer, theirs in filter(None, lines):
                if not (0 < float(ours) < math.inf and 0 < float(theirs) < math.inf):
                    raise ValueError("times must be positive and finite")
                record.setdefault(family, []).append(Row(group, variant, gpu, float(ours), peer, float(theirs)))
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path} is not a file of saved times: line {lines.line_num}: {error}") from None
    return record


def save(record: Record, path: Path) -> None:
    """The file keeps its other families, and is replaced only once the new one is whole."""
    record = (read(path) if path.exists() else {}) | record
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with open(draft := Path(folder, path.name), "w", newline="", encoding="utf-8") as file:
            lines = ([family, *row] for family, listed in record.items() for row in listed)
            csv.writer(file, lineterminator="\n").writerows([COLUMNS, *lines])
        os.replace(draft, path)


def draw(family: str, listed: list[Row], path: Path) -> None:
    """A dot for each case, on a line for its group. If there are too many groups to name, the cases go by rank."""
    from matplotlib import rc_context, ticker
    from matplotlib.figure import Figure

    groups, ratios = list(dict.fromkeys(row.group for row in listed)), [row.ratio for row in listed]
    is_named = len(groups) <= MAX_LABELS
    figure = Figure(figsize=(7.5, 1.1 + 0.2 * len(groups) if is_named else 3), layout="constrained")
    axes = figure.subplots()
    if is_named:
        axes.plot(ratios, [groups.index(row.group) for row in listed], "o", markersize=4.5, alpha=0.7)
        axes.set(yticks=range(len(groups)), yticklabels=groups, ylim=(len(groups) - 0.5, -0.5))
    else:
        axes.plot(sorted(ratios), range(1, len(ratios) + 1), "o", markersize=2.5)
        axes.set_ylabel("cases, from the slowest", fontsize=9)
    axes.axvline(1, color="black", linewidth=1)
    low, high = min(*ratios, 0.95), max(*ratios, 1.05)
    margin = (high / low) ** 0.05
    axes.set(xscale="log" if high > 4 * low else "linear", xlim=(low / margin, high * margin))
    if axes.get_xscale() == "log":
        axes.xaxis.set(major_locator=ticker.LogLocator(subs=(1, 2, 5)), minor_locator=ticker.NullLocator())
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(color="0.92")
    axes.tick_params(labelsize=8, length=0)
    peers, gpus = ({getattr(row, field) for row in listed} for field in ("peer", "gpu"))
    axes.set_xlabel(f"speed, as a multiple of that of {min(peers) if len(peers) == 1 else 'the fastest peer'}", size=9)
    summary = f"geometric mean {geometric_mean(ratios):.2f}, worst {min(ratios):.2f}"
    figure.suptitle(f"{family}: {summary} ({', '.join(sorted(gpus))})", fontsize=9)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):  # small, and the same bytes for the same times
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def keep(record: Record, file: Path | None, plots: Path | None) -> None:
    if file:
        save(record, file)
    if plots:
        plots.mkdir(parents=True, exist_ok=True)
        for family, listed in record.items():
            draw(family, listed, plots / (re.sub(r"\W+", "-", family) + ".svg"))
