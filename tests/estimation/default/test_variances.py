"""The default estimate's variances stay near the sample's."""

import numpy as np
import pytest
from examples import make_local_fields, make_stationary_fields

import ttcov_nb as tt


def make_heteroscedastic_fields(name):
    X = make_local_fields(30)
    match name:
        case "low-variance corner":
            X[:, :, np.add(*np.indices((10, 12))) < 5] *= 1e-3
        case "pole rows":
            X[:, :, [0, -1]] = X[:, :, [0, -1], :1]
        case "sea ice":
            X = np.clip(X + np.linspace(-5, 2, 10)[:, None], 0, 1) ** 4
        case "random scales":
            X *= np.exp(4 * np.random.default_rng(1).normal(size=X.shape[1:]))
    return X


def make_drifting_fields(name, sample_count):
    X = make_stationary_fields(sample_count)
    time = np.linspace(0, 1, sample_count)[:, None, None]
    pattern = make_stationary_fields(1, seed=1)
    match name:
        case "random walk":
            return X.cumsum(axis=0)
        case "increasing variance":
            return X * (1 + 3 * time**4)
        case "late shift":
            return X + 4 * pattern * (time > 0.8)
        case "accelerating trend":
            return 0.3 * X + 5 * pattern * time**3


@pytest.mark.parametrize("name", ["low-variance corner", "pole rows", "sea ice", "random scales"])
def test_each_variance_is_within_factor_of_two_of_sample_variance(name):
    X = make_heteroscedastic_fields(name)
    varies = X.std(axis=0) > 0
    ratios = tt.fit(X).variance()[varies] / X.var(axis=0, ddof=1)[varies]
    assert 0.5 < ratios.min() <= ratios.max() < 2


@pytest.mark.slow
@pytest.mark.parametrize("sample_count", [10, 60])
@pytest.mark.parametrize("name", ["random walk", "increasing variance", "late shift", "accelerating trend"])
def test_drift_does_not_inflate_variances(name, sample_count):
    X = make_drifting_fields(name, sample_count)
    assert 0.75 < np.median(tt.fit(X).variance() / X.var(axis=0, ddof=1)) < 1.3


@pytest.mark.parametrize("sample_count", [4, 6, 12])
def test_short_record_does_not_inflate_variances(sample_count):
    X = make_stationary_fields(sample_count)
    ratio = tt.fit(X).variance().mean() / X.var(axis=0, ddof=1).mean()
    assert 0.75 < ratio < 1.3


@pytest.mark.parametrize("name", ["increasing variance", "late shift"])
def test_drift_is_reported(name):
    model = tt.fit(make_drifting_fields(name, 60))
    assert any("drift" in warning for warning in model.diagnostics.warnings)
    assert "drift" in repr(model)


def test_stationary_record_has_no_drift_warning():
    diagnostics = tt.fit(make_stationary_fields(60)).diagnostics
    assert diagnostics.held_out_mean_distance == pytest.approx(1, abs=0.15)
    assert not any("drift" in warning for warning in diagnostics.warnings)


def test_variance_shift_is_reported_without_downweighting():
    X = make_local_fields(500)[:200]
    X[160:] *= 2.5
    assert any("far worse" in warning for warning in tt.fit(X, robust=False).diagnostics.warnings)


def test_independent_skewed_samples_get_no_drift_warning():
    for seed in range(10):
        rain = np.maximum(make_stationary_fields(60, (5, 6), seed) - 0.5, 0) ** 2
        assert not any("drift" in warning for warning in tt.fit(rain).diagnostics.warnings)


def test_year_on_year_differences_keep_their_variance():
    samples = make_stationary_fields(60)
    differences = samples[12:] - samples[:-12]
    assert tt.fit(differences).variance().mean() == pytest.approx(differences.var(axis=0).mean(), rel=0.1)


def test_cells_that_are_never_observed_together_get_no_climatology_warning():
    samples = 5 + make_stationary_fields(50)
    samples[:25, :6] = np.nan
    samples[25:, 6:] = np.nan
    assert not any("climatology" in warning for warning in tt.fit(samples).diagnostics.warnings)
