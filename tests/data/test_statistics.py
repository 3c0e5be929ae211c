"""Cell statistics, against NumPy's weighted mean and covariance."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from ttcov_nb.config import Config
from ttcov_nb.data.samples import Samples
from ttcov_nb.data.statistics import CellStatistics, SampleMetadata

SHAPE = (2, 1, 3)
SMALL_BLOCKS = Config(block_values=1)


def compute_statistics(X, metadata=None):
    metadata = metadata or SampleMetadata.create_uniform(len(X), center=True)
    return CellStatistics.from_samples(Samples.from_array(X, config=SMALL_BLOCKS), metadata)


@given(st.integers(0, 1000), st.booleans(), st.booleans(), st.sampled_from([0.0, 0.02, 0.3]))
def test_weighted_statistics_match_numpy(seed, center, is_complex, missing_fraction):
    rng = np.random.default_rng(seed)
    X = 1e6 + rng.normal(size=(70, *SHAPE))
    if is_complex:
        X = X + 1j * rng.normal(size=X.shape)
    X[rng.random(X.shape) < missing_fraction] = np.nan
    weights = rng.uniform(0.1, 2, 70)
    statistics = compute_statistics(X, SampleMetadata(center, weights, np.zeros(70, int)))

    assert statistics.n_gaps == np.isnan(X).sum()
    assert_array_equal(statistics.minimum[..., 0], np.nanmin(X.real, axis=0))
    assert_array_equal(statistics.maximum[..., 0], np.nanmax(X.real, axis=0))
    for cell in np.ndindex(SHAPE):
        is_observed = ~np.isnan(X[:, *cell])
        values = X[is_observed, *cell]
        cell_weights = weights[is_observed]
        mean = np.average(values, weights=cell_weights) if center else 0.0
        variance = np.cov(values, aweights=cell_weights) if center else np.average(abs(values) ** 2, 0, cell_weights)
        assert_allclose(statistics.mean[cell], mean, rtol=1e-13)
        assert_allclose(statistics.variance[cell], variance, rtol=1e-8)


def test_classes_give_pooled_variance():
    classes = np.arange(60) // 7 % 3
    X = np.random.default_rng(0).normal(size=(60, *SHAPE)) + 10 * classes[:, None, None, None]
    statistics = compute_statistics(X, SampleMetadata(True, np.ones(60), classes))
    class_means = np.array([X[classes == label].mean(axis=0) for label in range(3)])
    assert statistics.divisor == pytest.approx(57)
    assert_allclose(statistics.means, class_means)
    assert_allclose(statistics.mean, X.mean(axis=0))
    assert_allclose(statistics.variance, np.sum((X - class_means[classes]) ** 2, axis=0) / 57)


def test_constant_and_rarely_observed_cells_are_outside_support():
    X = np.random.default_rng(0).normal(size=(50, 1, 1, 4))
    X[..., 0] = 0.1
    X[..., 1] = np.nan
    X[1:, ..., 2] = np.nan
    statistics = compute_statistics(X)
    assert statistics.support.ravel().tolist() == [False, False, False, True]
    assert_array_equal(statistics.mean.ravel()[:3], [0.1, np.nan, np.nan])
    assert statistics.observed_counts.tolist() == [3] + [2] * 49


@pytest.mark.parametrize(
    ("value", "message"), [(-np.inf, "infinite values in 1 cells"), (1e20, "fill value"), (1e100, r"1e\+100.*Rescale")]
)
def test_value_out_of_range_is_rejected(value, message):
    X = np.ones((40, *SHAPE))
    X[3, 0, 0, 0] = value
    with pytest.raises(ValueError, match=message):
        compute_statistics(X)
