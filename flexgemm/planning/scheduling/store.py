"""What calibration and tuning found, in one JSON file for each kind of GPU. docs/schedules.md gives the format."""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from ...backends import Rates, Target
from ...backends.cuda.compiler import cache_folder, private_folder
from ...kernels.schedule import Schedule
from ...lang import Padded, Swizzled
from ..problem import Matrix, Problem

FORMAT = 1
FIELDS = (
    *("loop", "core", "tile", "warps", "stages", "cluster", "pingpong", "band", "zorder", "split", "stream", "swap"),
    *("pack", "inline", "vector", "shared"),
)
MAX_BYTES = 64 * 2**20


@attrs.frozen(eq=False)
class Findings:
    rates: Rates | None = None
    winners: Mapping[str, Schedule] = attrs.Factory(dict)  # by `description`

    def __or__(self, newer: "Findings") -> "Findings":
        return Findings(newer.rates or self.rates, {**self.winners, **newer.winners})

    def calibrated(self, target: Target) -> Target:
        return target if self.rates is None else attrs.evolve(target, rates=self.rates)

    def winner(self, problem: Problem, wanted: Schedule) -> Schedule | None:
        found = self.winners.get(description(problem, wanted)) if self.winners else None
        return found if found and found.has(wanted) else None


NOTHING = Findings()


def description(problem: Problem, wanted: Schedule) -> str:
    """What a schedule's speed depends on. Stored winners are found by it, so a change to it needs a new format."""

    def matrix(x: Matrix, axes: str) -> str:
        kind = f"{x.codes.bits}-bit codes" if x.codes else "computed" if None in x.views else f"aligned {x.alignment}"
        return f"{'+'.join(map(str, x.dtypes))} along {axes[x.inner]}, {kind}{', scaled' * bool(x.coarse)}"

    work = " ".join(sorted(node.op for node in problem.epilogue.nodes if node.args))
    parts = [
        " x ".join(map(str, (*problem.shape, problem.k))),
        f"A {matrix(problem.a, 'MK')}{', skipping' * bool(problem.k_ranges[0])}",
        f"B {matrix(problem.b, 'NK')}{', skipping' * bool(problem.k_ranges[1])}",
        *(f"D {matrix(result, 'MN')}" for result in problem.results),
        *(f"reduced to {' x '.join(map(str, x.shape))}" for x in problem.reductions),
        f"{type(problem.operator).__name__} with {problem.operator.accumulators} x {problem.accumulator}",
        *["ragged"] * bool(problem.groups or problem.slices),
        *[f"epilogue {hashlib.sha256(work.encode()).hexdigest()[:8]}"] * (problem.epilogue.weight > 1),
        *[f"given {json.dumps(_encoded(wanted))}"] * bool(wanted.given),
    ]
    return "; ".join(parts)


def _encoded(schedule: Schedule) -> dict[str, Any]:
    return attrs.asdict(schedule, filter=lambda field, value: value is not None)


def _decoded(fields: dict[str, Any]) -> Schedule:
    shared: Any = (Swizzled if "width" in fields["shared"] else Padded)(**fields["shared"])
    schedule = Schedule(**fields | {"shared": shared})
    if missing := set(FIELDS) - schedule.given.keys():
        raise ValueError(f"a schedule has no {min(missing)}")
    return schedule


def _identity(target: Target) -> dict[str, Any]:
    return {"name": target.name, "arch": target.arch, "sms": target.sms}


def path_for(target: Target) -> Path:
    return _path(cache_folder(), target)


@functools.lru_cache(maxsize=16)
def _path(folder: Path, target: Target) -> Path:
    return folder / "tuning" / (re.sub(r"\W+", "-", f"{target.name} {target.arch} {target.sms}") + ".json")


def read(path: Path, target: Target) -> Findings:
    """Raises a ValueError unless the file is whole, of a known format, and from this kind of GPU."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it has over {MAX_BYTES:,} bytes")
        found = json.loads(path.read_bytes())
        if found["format"] != FORMAT:
            raise ValueError(f"its format is {found['format']!r:.20}, and this release reads {FORMAT}")
        if found["device"] != _identity(target):
            raise ValueError(f"it is for {found['device']!r:.200}, not {_identity(target)}")
        rates = None if found["rates"] is None else Rates(**found["rates"])
        return Findings(rates, {key: _decoded(fields) for key, fields in found["winners"].items()})
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a tuning store for this GPU: {reason}") from None


def write(path: Path, target: Target, findings: Findings) -> None:
    """The file is replaced only once the new one is whole."""
    rates = findings.rates and attrs.asdict(findings.rates)
    winners = {key: _encoded(schedule) for key, schedule in findings.winners.items()}
    text = json.dumps({"format": FORMAT, "device": _identity(target), "rates": rates, "winners": winners})
    if not (path := path.resolve()).parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent}")
    if len(text) >= MAX_BYTES:
        raise ValueError(f"{path} would have over {MAX_BYTES:,} bytes; move it away to store more")
    try:
        with tempfile.TemporaryDirectory(prefix=f"draft-{path.stem}.", dir=path.parent) as folder:
            (draft := Path(folder, path.name)).write_text(text + "\n")
            os.replace(draft, path)
    except OSError as error:  # "No space left on device" must not seem to be about the GPU
        raise OSError(error.errno, error.strerror, str(path)) from None


def export(target: Target, path: Path) -> None:
    """Unless the store is missing or cannot be read, for `path` may hold an earlier export."""
    if not (source := path_for(target)).exists():
        raise ValueError(f"nothing has been stored for {target.name}, so there is nothing to export")
    if path.resolve() == source.resolve():
        raise ValueError(f"{path} is the store itself")
    write(path, target, read(source, target))


def stored(target: Target) -> Findings:
    try:
        status = (path := path_for(target)).stat()
    except OSError:
        return NOTHING
    return _stored(path, target, (status.st_ino, status.st_mtime_ns, status.st_size))


@functools.lru_cache(maxsize=16)
def _stored(path: Path, target: Target, version: object) -> Findings:
    try:
        return read(path, target)
    except (ValueError, OSError) as error:
        warnings.warn(f"{error}. It is ignored", RuntimeWarning, stacklevel=2)
        return NOTHING


@contextlib.contextmanager
def locked(target: Target) -> Iterator[Path]:
    from filelock import FileLock  # it is slow to import

    private_folder("tuning")
    with FileLock((path := path_for(target)).with_suffix(".lock")):
        yield path


def add(target: Target, findings: Findings) -> None:
    """To what other processes have stored. A file that cannot be read is first moved aside."""
    with locked(target) as path:
        for left in path.parent.glob(f"draft-{path.stem}.*"):  # by a process that was killed
            shutil.rmtree(left, ignore_errors=True)
        try:
            findings = read(path, target) | findings
        except FileNotFoundError:
            pass
        except ValueError as error:
            aside = Path(tempfile.mkdtemp(prefix="unread-", dir=path.parent), path.name)
            warnings.warn(f"{error}. It is moved to {aside}", RuntimeWarning, stacklevel=2)
            path.rename(aside)
        write(path, target, findings)
