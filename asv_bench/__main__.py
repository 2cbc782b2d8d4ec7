"""`python -m asv_bench [FAMILY ...]`: a table of flexgemm's speed against the fastest peer's."""

import argparse
import itertools
from statistics import geometric_mean

from tabulate import tabulate

from .benchmarks.case import OURS, Case, fastest_peer
from .benchmarks.cases import FAMILIES, cases
from .benchmarks.measure import has_gpu, measure

Result = tuple[Case, dict[str, float]]


def row(label: str, results: list[Result], *, rates: bool = True) -> list[str]:
    """Geometric means over the results, and their worst ratio."""
    ours = [times[OURS] for _, times in results]
    peers = [fastest_peer(times) for _, times in results]
    ratios = [theirs / mine for mine, theirs in zip(ours, peers, strict=True)]
    case = results[0][0]

    def speed(times: list[float]) -> str:
        seconds = geometric_mean(times)
        return f"{seconds * 1e6:.1f}" + f" ({case.operations / seconds / 1e12:.0f})" * (case.clock == "device")

    speeds = [speed(ours), speed(peers)] if rates else ["", ""]
    return [label, *speeds, f"{geometric_mean(ratios):.2f}", f"{min(ratios):.2f}"]


def table(family: str, results: list[Result], *, every: bool = False) -> str:
    groups = itertools.groupby(results, lambda result: f"{result[0].group} {result[0].variant * every}")
    rows = [*(row(label, list(group)) for label, group in groups), row(f"**all {len(results)}**", results, rates=False)]
    headers = [f"{family}: M x N x K", "flexgemm, us (TFLOP/s)", "peer, us (TFLOP/s)", "ratio", "worst"]
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m asv_bench", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"any of {', '.join(FAMILIES)}; by default all")
    parser.add_argument("--seed", type=int, help="draw fresh shapes")
    parser.add_argument("--every", action="store_true", help="a row for each type and transpose")
    options = parser.parse_args()
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"there is no family {unknown.pop()!r}; choose from {', '.join(FAMILIES)}")
    if not has_gpu():
        parser.exit(1, "the benchmarks need an NVIDIA GPU, and a PyTorch that can use it\n")
    for family in options.families or FAMILIES:
        results = [(case, measure(case)) for case in cases([family], options.seed)]
        print(table(family, results, every=options.every), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
