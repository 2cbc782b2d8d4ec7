"""`python -m asv_bench [FAMILY ...]`: a table of flexgemm's speed against the fastest peer's."""

import argparse
import itertools
import time
from pathlib import Path
from statistics import geometric_mean, median

from tabulate import tabulate

from . import record
from .benchmarks import sparse
from .benchmarks.case import OURS, Case, fastest_peer
from .benchmarks.cases import FAMILIES, cases
from .benchmarks.contractions import tccg
from .benchmarks.measure import empty_store, has_gpu, measure

Result = tuple[Case, dict[str, float]]


def row(label: str, results: list[Result], *, rates: bool = True) -> list[str]:
    """Geometric means over the results, and their worst ratio."""
    ours = [times[OURS] for _, times in results]
    peers = [fastest_peer(times) for _, times in results]
    ratios = [theirs / mine for mine, theirs in zip(ours, peers, strict=True)]
    case, operations = results[0][0], [case.operations for case, _ in results]

    def speed(times: list[float]) -> str:
        seconds = geometric_mean(times)
        rate = f" ({geometric_mean(operations) / seconds / 1e12:.0f})" if case.clock == "device" else ""
        return f"{seconds * 1e6:.1f}{rate}"

    speeds = [speed(ours), speed(peers)] if rates else ["", ""]
    return [label, *speeds, f"{geometric_mean(ratios):.2f}", f"{min(ratios):.2f}"]


def table(family: str, results: list[Result], *, every: bool = False) -> str:
    groups = itertools.groupby(results, lambda result: f"{result[0].group} {result[0].variant * every}")
    rows = [*(row(label, list(group)) for label, group in groups), row(f"**all {len(results)}**", results, rates=False)]
    headers = [f"{family}: M x N x K", "flexgemm, us (TFLOP/s)", "peer, us (TFLOP/s)", "ratio", "worst"]
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True)


def plot(results: list[Result], path: str) -> None:
    """A bar for each case, and a line for the peer."""
    from matplotlib import pyplot, rcParams

    rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(8, 1 + 0.3 * len(results)), layout="constrained")
    rates = [case.operations / times[OURS] / 1e12 for case, times in results]
    bars = axes.barh(range(len(rates)), rates, tick_label=[case.group.partition(":")[0] for case, _ in results])
    axes.bar_label(bars, fmt="%.3g", padding=3)
    peer = median(case.operations / fastest_peer(times) / 1e12 for case, times in results[-3:])
    axes.axvline(peer, color="black", linestyle=":", label=f"peer, {peer:.0f}")
    axes.set(xlabel="TFLOP/s", xlim=(0, 1.15 * max(*rates, peer)))
    axes.invert_yaxis()
    axes.legend(loc="upper center")
    figure.savefig(path, metadata={"Date": None})


def tuned(case: Case, seconds: list[float]) -> Result:
    """The time that tuning took joins `seconds`."""
    tune, start = case.build().tune, time.perf_counter()
    if tune is None:
        raise SystemExit(f"--tuned is for the families of plain products, not {case.family}")
    tune()
    seconds.append(time.perf_counter() - start)
    return case, measure(case)


def gpu_name() -> str:
    import torch

    return torch.cuda.get_device_name()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m asv_bench", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"any of {', '.join(FAMILIES)}; by default all")
    parser.add_argument("--seed", type=int, help="draw fresh shapes")
    parser.add_argument("--every", action="store_true", help="a row for each type and transpose")
    parser.add_argument("--tuned", action="store_true", help="then tune each case, and time it again")
    parser.add_argument("--plot", metavar="FILE", help="draw the last family's rates")
    parser.add_argument("--plots", metavar="FOLDER", type=Path, help="draw each family's ratios, as FAMILY.svg")
    parser.add_argument("--save", metavar="FILE", type=Path, help="keep the times in a CSV file; other families stay")
    parser.add_argument(
        "--load", metavar="FILE", type=Path, action="append", help="take saved times, and measure nothing"
    )
    parser.add_argument(
        "--tccg", metavar="FILE", help="time the TCCG contractions in this JSON file, instead of all families"
    )
    parser.add_argument("--matrices", metavar="FOLDER", help="add its .npz files to the sparse families")
    options = parser.parse_args()
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"there is no family {unknown.pop()!r}; choose from {', '.join(FAMILIES)}")
    if options.load and not (options.plots or options.save):
        parser.error("--load needs --plots or --save")
    if options.load and any((options.families, options.seed, options.tuned, options.plot, options.tccg)):
        parser.error("--load measures nothing, so it goes only with --plots and --save")
    try:
        loaded = {family: rows for path in options.load or () for family, rows in record.read(path).items()}
        record.keep(loaded, options.save, options.plots)  # if there is nothing yet, it tries the paths
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    if options.load:
        return
    if not has_gpu():
        parser.exit(1, "the benchmarks need an NVIDIA GPU, and a PyTorch that can use it\n")
    families = {x: cases([x], options.seed) for x in options.families or ([] if options.tccg else FAMILIES)}
    families |= {f"tccg, {x}": tccg(options.tccg, x) for x in ("f16", "f64") if options.tccg}
    for family in sparse.FAMILIES if options.matrices else ():
        families.get(family.__name__, []).extend(family(None, sparse.files(options.matrices)))
    for family, listed in families.items():
        name = family if options.seed is None or family not in FAMILIES else f"{family}, seed {options.seed}"
        with empty_store():
            results = [(case, measure(case)) for case in listed]
            print(table(family, results, every=options.every), end="\n\n", flush=True)
            record.keep({name: record.rows(results, gpu_name())}, options.save, options.plots)
            if options.tuned:
                seconds: list[float] = []
                results = [tuned(case, seconds) for case, _ in results]
                print(table(f"{family}, tuned", results, every=options.every))
                print(
                    f"Tuning a case took {median(seconds):.1f} s, and at most {max(seconds):.1f}.",
                    end="\n\n",
                    flush=True,
                )
                record.keep({f"{name}, tuned": record.rows(results, gpu_name())}, options.save, options.plots)
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
