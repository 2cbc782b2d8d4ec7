"""Drawn calls against NumPy, with guard bytes round every buffer.

    pytest tests/test_drawn.py -n auto --drawn-cases 5000 --drawn-seed 1

Each test draws one spec, and then several sets of arrays for it. A failure prints a call of `check` that repeats it.
"""

import hashlib

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, assume, given, note, seed, settings

from flexgemm.backends import device_for_host_arrays
from flexgemm.backends.cuda import printer

from .drawn_calls import check
from .guards import Arena, Storage, guarded
from .strategies import fillings, recipes, size_choices

# Shrinking is left out: each step may compile kernels.
DRAWING = settings(database=None, deadline=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck))


def cases_for_each_spec():
    """A GPU's time goes to compiling, and the emulator's to running."""
    return 3 if device_for_host_arrays().in_host_memory else 32


def pytest_generate_tests(metafunc):
    if "number" in metafunc.fixturenames:
        metafunc.parametrize("number", range(-(-metafunc.config.getoption("--drawn-cases") // cases_for_each_spec())))


def drawn(strategy, key):
    """Hypothesis's second example, for its first is always the simplest."""
    examples = []

    @seed(key)
    @settings(DRAWING, max_examples=2)
    @given(strategy)
    def collect(example):
        examples.append(example)

    collect()
    return examples[-1]


@pytest.fixture
def counts(monkeypatch, record_property):
    """What the run's last line adds up. Kernels are told apart by their source."""
    device, counts = device_for_host_arrays(), {"cases": 0, "refused": 0, "kernels": []}
    load = device.load

    def counting(launches):
        counts["kernels"] += [hashlib.sha256(printer.source(x.kernel).encode()).hexdigest()[:16] for x in launches]
        return load(launches)

    monkeypatch.setattr(device, "load", counting)
    record_property("drawn", counts)
    return counts


def test_a_drawn_call_gives_numpys_result(number, counts, pytestconfig):
    key, done = f"{pytestconfig.getoption('--drawn-seed')}/{number}", set()
    recipe, sizes = drawn(recipes(), f"{key}/spec"), drawn(size_choices(), f"{key}/sizes")

    @seed(key)
    @settings(DRAWING, max_examples=cases_for_each_spec())
    @given(fillings(sizes))
    def run(filling):
        assume(filling not in done)
        note(f"check({recipe}, {filling})")
        counts["refused"] += check(recipe, filling)
        counts["cases"] += 1
        done.add(filling)

    run()


@pytest.mark.parametrize("offset", [-1, 100])
def test_a_write_beside_a_device_buffer_is_noticed(offset):
    device = device_for_host_arrays()
    with pytest.raises(AssertionError, match="a guard of a device buffer of 100 bytes"), guarded(device):
        device.clear(device.allocate(100, 0).pointer + offset, 1, 0)


def test_a_write_between_a_results_elements_is_noticed():
    arena = Arena(device := device_for_host_arrays())
    out = arena.place((3, 5), np.dtype("f4"), Storage(step=2), writable=True)
    with arena.watched([out]):
        device.clear(out.array.pointer, 4, 0)
    assert out.view[0, 0] == 0
    with pytest.raises(AssertionError, match="outside the results"), arena.watched([out]):
        device.clear(out.array.pointer, 5, 0)
