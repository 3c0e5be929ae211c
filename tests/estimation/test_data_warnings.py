"""Warnings about trends, cycles and noncircular complex samples."""

import re

import numpy as np
import pytest
from examples import make_local_fields

import ttcov_nb as tt

X = make_local_fields(500)[:200]
TIME = np.arange(200)[:, None, None, None]


@pytest.mark.parametrize("period", [7, 12, 24])
def test_dominant_cycle_is_reported_with_its_period(period):
    warnings = tt.fit(X + 4 * np.sin(2 * np.pi * TIME / period)).diagnostics.warnings
    assert re.findall(r"cycle of about (\S+) samples", " ".join(warnings)) == [str(period)]


def test_dominant_trend_is_reported():
    assert any("A trend holds" in warning for warning in tt.fit(X + TIME / 15).diagnostics.warnings)


def test_stationary_samples_have_no_warning():
    assert tt.fit(X).diagnostics.warnings == []


def test_noncircular_samples_are_reported():
    circular = tt.simulate.tensor_train(600, (4, 3, 5), (2, 3), seed=0, dtype=complex).samples
    assert tt.fit(circular).diagnostics.warnings == []
    noncircular = circular.real * np.exp(0.4j) + 0.1 * circular
    assert any("two real variables" in warning for warning in tt.fit(noncircular).diagnostics.warnings)
    with pytest.raises(TypeError, match="fitted to real samples"):
        tt.fit(circular.real).score(circular)
