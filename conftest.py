"""The same tests run on the GPU where there is one, and on the emulator where there is not."""

import os
import tempfile
import zlib

import numpy as np
import pytest

from flexgemm.backends import device_for_host_arrays
from flexgemm.backends.cuda import driver

os.environ.setdefault("FLEXGEMM_DEVICE", "cuda" if driver.installed() else "emulator")
if "FLEXGEMM_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="flexgemm-tests-")
    os.environ["FLEXGEMM_CACHE_DIR"] = _cache.name


def pytest_addoption(parser):
    parser.addoption("--whole-matrix", action="store_true", help="run every case of the tests that are sampled")
    parser.addoption("--drawn-cases", type=int, default=90, help="how many calls tests/test_drawn.py draws")
    parser.addoption("--drawn-seed", type=int, default=0, help="the seed that it draws them with")


def pytest_collection_modifyitems(config, items):
    """On the emulator, a `sampled` test runs a third of its cases. They are picked by their names."""
    if device_for_host_arrays().in_host_memory and not config.getoption("--whole-matrix"):
        left_out = {x for x in items if x.get_closest_marker("sampled") and zlib.crc32(x.name.encode()) % 3}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [x for x in items if x not in left_out]


def pytest_runtest_setup(item):
    device = device_for_host_arrays()
    if item.get_closest_marker("gpu") and device.in_host_memory:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("hopper") and not device.target.has_wgmma:
        pytest.skip("needs sm_90a")


def pytest_terminal_summary(terminalreporter, config):
    """Drawn tests leave their counts in their reports, which is how those of xdist's workers get here."""
    reports = [x for outcome in ("passed", "failed") for x in terminalreporter.getreports(outcome)]
    if counts := [value for x in reports for name, value in x.user_properties if name == "drawn"]:
        cases, refused = (sum(x[name] for x in counts) for name in ("cases", "refused"))
        kernels = set().union(*(x["kernels"] for x in counts))
        terminalreporter.write_line(
            f"drawn with seed {config.getoption('--drawn-seed')}: {cases:,} distinct cases of {len(counts):,} specs "
            f"passed, over {len(kernels):,} distinct kernels; in {refused:,}, the schedule or the workspace was "
            "refused and dropped"
        )


@pytest.fixture
def rng():
    return np.random.default_rng(0)
