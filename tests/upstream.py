"""Runs cases from the test suite of an installed package, with flexgemm in place of its products.

Cases are adopted by name. So one that a release adds is not run, and one that it drops is skipped.
"""

import functools
import importlib
import re
from unittest import mock

import pytest

# By the headings of docs/differences.md. These are known by flexgemm's refusal, in whichever case they come up.
REFUSALS = {
    "Element types": r"has type (object|float128|complex256); the supported types",
    "Keywords": r"unknown keyword '(axes|casting|order)'",
    "Sparse batches": r"not a sparse array of shape \(\d+, \d+, \d|takes a matrix or a vector, but not a batch",
}
_reached = []

slow = pytest.mark.skipif("not config.getoption('--whole-matrix')", reason="it runs with --whole-matrix")


class Overlay:
    """A module, but for some of its names."""

    def __init__(self, module, **names):
        vars(self).update(names, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


class _Marks:
    """A package's own marks, such as `slow`, are not registered here, and so become one that does nothing."""

    own = pytest.mark

    def __getattr__(self, name):
        is_own = name in ("filterwarnings", "parametrize", "skip", "skipif", "usefixtures", "xfail")
        return getattr(self.own, name if is_own else "upstream")


def imported(name):
    """Some distributions ship a package without its tests."""
    with mock.patch.object(pytest, "mark", _Marks()):
        try:
            return importlib.import_module(name)
        except ImportError as error:
            pytest.skip(f"{name} cannot be imported: {error}", allow_module_level=True)


def through(entry, *args, **options):
    """How an adapter calls flexgemm."""
    _reached.append(entry)
    return entry(*args, **options)


def adopted(module, owner, names, differing=(), marks=(), **attributes):
    """A test class with these cases of the class called `owner`, or of the module itself.

    `differing` has more of them, each with its heading in docs/differences.md and the error that it ends in.
    `marks` has a mark for any of them.
    """
    source, differing = getattr(module, owner, None) if owner else module, dict(differing)
    bases = (source,) if isinstance(source, type) else ()
    body = dict.fromkeys(name for base in bases for name in dir(base) if name.startswith("test"))
    for name in {*names.split(), *differing}:
        if (function := getattr(source, f"test_{name}", None)) is None:
            case = _missing(f"{owner or module.__name__}.test_{name}")
        else:
            case = _case(function, module, *differing.get(name, (None, ())))
            case = marks[name](case) if name in marks else case
        body[f"test_{name}"] = staticmethod(case) if function and not bases else case
    return type(owner or "Functions", bases, dict(sorted(body.items())) | attributes)


def _missing(name):
    def case(self):
        pytest.skip(f"this release has no {name}")

    return case


def _case(function, module, heading, expected):
    @functools.wraps(function)  # which keeps its parameters and fixtures
    def case(*args, **options):
        _reached.clear()
        try:
            with mock.patch.multiple(module, create=True, **_ANY_MESSAGE):
                function(*args, **options)
        except (Exception, pytest.fail.Exception) as error:
            refusals = (name for name, pattern in REFUSALS.items() if re.search(pattern, str(error)))
            if _reached and (reason := heading if isinstance(error, expected) else next(refusals, None)):
                pytest.xfail(f"{reason} (docs/differences.md)")
            raise
        assert _reached, "the case never called flexgemm"

    return case


def _raises(error, *args, match=None, **options):
    """Errors must be of the package's classes, but their words are flexgemm's."""
    return pytest.raises(error, *args, **options)


_ANY_MESSAGE = {
    "pytest": Overlay(pytest, raises=_raises),
    "assert_raises": _raises,
    "assert_raises_regex": lambda error, pattern, *args, **options: _raises(error, *args, **options),
}
