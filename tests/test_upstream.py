"""The guards round cases from other packages."""

import types

import numpy as np
import pytest

import flexgemm as fg

from .upstream import adopted, through


def cases(function, **options):
    module = types.ModuleType("suite")
    module.test_case = function
    return adopted(module, None, "case gone", **options)


def test_a_case_that_never_calls_flexgemm_fails():
    with pytest.raises(AssertionError, match="never called"):
        cases(lambda: np.eye(2) @ np.eye(2)).test_case()


def test_a_known_difference_does_not_hide_another_error():
    differing = {"case": ("Views", AssertionError)}
    with pytest.raises(ValueError, match="inner sizes"):
        cases(lambda: through(fg.matmul, np.eye(2), np.eye(3)), differing=differing).test_case()


def test_a_missing_case_is_skipped():
    with pytest.raises(pytest.skip.Exception, match=r"no suite\.test_gone"):
        cases(lambda: None)().test_gone()
