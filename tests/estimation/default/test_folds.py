"""Folds fit their training samples alone."""

import numpy as np
import pytest
from examples import make_smooth_fields
from numpy.testing import assert_allclose, assert_array_equal

import ttcov_nb as tt
from ttcov_nb.config import DEFAULT_CONFIG
from ttcov_nb.data.samples import Samples
from ttcov_nb.data.statistics import SampleMetadata
from ttcov_nb.estimation.default.cross_validation import cross_validate
from ttcov_nb.estimation.default.outliers import screen_samples
from ttcov_nb.estimation.measurement import measure_samples


def fit_last_fold(X):
    measured = measure_samples(Samples.from_array(X), SampleMetadata.create_uniform(len(X), center=True))
    screened, _ = screen_samples(measured, True, DEFAULT_CONFIG)
    return cross_validate(screened).folds[0]


@pytest.mark.slow
@pytest.mark.parametrize("missing_values", ["none", "gaps", "mask"])
def test_fold_fit_is_independent_of_its_held_out_samples(missing_values):
    X = make_smooth_fields(50)
    if missing_values == "gaps":
        X[::7, 0, 2, 3] = np.nan
    if missing_values == "mask":
        X[:, :, :2, :3] = np.nan
    changed = X.copy()
    changed[40:] = np.linspace(1.2, 1.8, 9) * changed[40:] - 2
    expected = fit_last_fold(X)
    actual = fit_last_fold(changed)

    assert not np.allclose(actual.test, expected.test, equal_nan=True)
    assert_array_equal(actual.training.rows.sample_indices, np.arange(40))
    assert_array_equal(actual.training.rows.to_array(), expected.training.rows.to_array())
    assert_array_equal(actual.training.variance_bounds, expected.training.variance_bounds)
    assert_array_equal(actual.fitted.whitening.scales, expected.fitted.whitening.scales)
    assert_array_equal(actual.residual.train.W, expected.residual.train.W)
    assert list(actual.fitted.terms) == list(expected.fitted.terms)
    for name, term in expected.fitted.terms.items():
        assert_array_equal(actual.fitted.terms[name].to_dense(), term.to_dense())


def test_fold_statistics_are_those_of_its_training_samples():
    X = make_smooth_fields(50)
    statistics = fit_last_fold(X).training.statistics
    assert_allclose(statistics.mean, X[:40].mean(axis=0))
    assert_allclose(statistics.variance, X[:40].var(axis=0, ddof=1))


def test_groups_determine_held_out_samples():
    """Groups that separate the copies of a sample override the detection of duplicates."""
    noise = 0.01 * np.random.default_rng(0).normal(size=(80, 3, 8, 9))
    repeated = np.tile(make_smooth_fields(20), (4, 1, 1, 1)) + noise
    by_sample = tt.fit(repeated, groups=np.arange(80) % 20)
    by_copy = tt.fit(repeated, groups=np.arange(80) // 20)
    test = make_smooth_fields(220)[20:]
    assert by_copy.diagnostics.score > by_sample.diagnostics.score + 1
    assert by_sample.mahalanobis(test).mean() < 0.01 * by_copy.mahalanobis(test).mean()
