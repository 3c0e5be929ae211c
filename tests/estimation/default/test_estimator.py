"""The default estimator as a whole: its formula, invariances and accuracy."""

from functools import reduce
from pathlib import Path

import iris_sample_data
import numpy as np
import pytest
import reference_default
import xarray as xr
from examples import (
    add_gaps,
    fit_with_config,
    make_local_fields,
    make_smooth_fields,
    make_traveling_wave,
)
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import compute_relative_error, compute_sample_covariance
from sklearn.covariance import EmpiricalCovariance, LedoitWolf
from threadpoolctl import threadpool_limits

import ttcov_nb as tt
from ttcov_nb.config import Config
from ttcov_nb.data.samples import Samples
from ttcov_nb.data.statistics import SampleMetadata
from ttcov_nb.estimation.default.large_scales import compute_index_weights
from ttcov_nb.estimation.default.regressors import NO_REGRESSORS
from ttcov_nb.estimation.default.training import create_training_data
from ttcov_nb.estimation.measurement import measure_samples
from ttcov_nb.runtime import memory

REFERENCE_SAMPLES = {
    "smooth": make_smooth_fields(200),
    "local": make_local_fields(80),
    "train": tt.simulate.tensor_train(600, (4, 5, 6), (2, 3), seed=0).samples,
}
TERM_NAMES = ["separable", "spectral", "train", "local_narrow", "local_medium", "local_wide", "empirical", "diagonal"]


def compute_correlation(matrix):
    return matrix / np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))


def compute_fit_error(model, truth):
    return compute_relative_error(model.to_dense(), truth.to_dense())


@pytest.mark.slow
@pytest.mark.parametrize("name", REFERENCE_SAMPLES)
def test_estimate_matches_dense_reference(name):
    """The fit stops its iterations, and truncates its tapers, far below the sampling error."""
    X = REFERENCE_SAMPLES[name]
    model = tt.fit(X, robust=False)
    measured = measure_samples(Samples.from_array(X), SampleMetadata.create_uniform(len(X), center=True))
    weights = compute_index_weights(create_training_data(measured, NO_REGRESSORS, False, Config()), 8)
    choices = model.diagnostics.choices
    expected = reference_default.estimate_covariance(X, choices, model.ranks, weights.reshape(len(weights), -1))
    sampling_error = compute_relative_error(compute_sample_covariance(X), expected)
    assert compute_relative_error(model.to_dense(), expected) < 0.1 * sampling_error + 0.01


@pytest.mark.slow
@pytest.mark.parametrize("term_name", TERM_NAMES)
def test_each_term_matches_dense_reference(term_name):
    """Without folds the default weights apply. Random cell scales make the structured terms' variances be clipped."""
    X = REFERENCE_SAMPLES["train"]
    if term_name != "train":
        X = make_local_fields(150, (3, 7, 8)) * np.exp(0.4 * np.random.default_rng(1).normal(size=(3, 7, 8)))
    fit_config = Config(
        min_training_samples=len(X), default_weights=((term_name, 1.0),), variance_tail=1e-15, max_index_count=0
    )
    model = fit_with_config(X, fit_config, (2, 3), robust=False)
    assert list(model.diagnostics.variance_shares) == [term_name]
    expected = reference_default.fit_terms(X, fit_config.cell_power, 0, (2, 3))[term_name]
    assert compute_relative_error(model.to_dense(), expected) < 0.02


@pytest.mark.slow
@given(st.tuples(*[st.integers(1, 6)] * 3), st.integers(2, 12), st.booleans(), st.booleans())
def test_estimate_is_positive_definite_for_any_sample_count(shape, sample_count, center, has_given_ranks):
    X = np.random.default_rng(sample_count).standard_t(3, size=(sample_count, *shape))
    ranks = (min(3, shape[0] ** 2), min(2, shape[2] ** 2)) if has_given_ranks else "auto"
    model = tt.fit(X, ranks, center=center)
    assert np.linalg.eigvalsh(compute_correlation(model.to_dense()))[0] > 1e-8
    assert np.isfinite(model.score(X))
    if has_given_ranks:
        assert model.ranks == ranks


@pytest.mark.slow
@given(
    st.tuples(*[st.integers(1, 5)] * 3),
    st.integers(3, 25),
    st.sampled_from([0, 0.1, 0.4]),
    st.sampled_from([0, 0.05, 0.3]),
    st.sampled_from([0, 0.2]),
    st.sampled_from(["f4", "f8"]),
    st.integers(0, 10**6),
)
@example((2, 2, 4), 7, 0.1, 0, 0.2, "f4", 851969)
@example((1, 2, 3), 10, 0.1, 0, 0.2, "f4", 167)
def test_estimate_is_positive_definite_with_masks_gaps_and_constant_cells(
    shape, sample_count, masked_fraction, gap_fraction, constant_fraction, dtype, seed
):
    rng = np.random.default_rng(seed)
    complete = rng.normal(size=(sample_count, *shape)) + rng.normal(size=(sample_count, 1, 1, shape[2]))
    X = add_gaps(np.where(rng.random(shape) < constant_fraction, 2.0, complete), gap_fraction, seed)
    X = np.where(rng.random(shape) < masked_fraction, np.nan, X).astype(dtype)
    X[:, 0, 0, 0] = complete[:, 0, 0, 0]
    original = X.copy()
    model = tt.fit(X)
    assert_array_equal(X, original)
    assert_array_equal(np.isnan(model.variance()), np.sum(~np.isnan(X), axis=0) < 2)
    varies = (model.variance() > 0).ravel()
    assert np.linalg.eigvalsh(model.to_dense()[np.ix_(varies, varies)])[0] > 0
    assert np.isfinite(model.score(X))
    assert np.isfinite(model.impute(X)[:, ~np.isnan(model.mean)]).all()


@pytest.mark.slow
@given(st.sampled_from([2, 3, 10, 60]), st.integers(-14, 14), st.integers(0, 3), st.booleans())
def test_estimate_is_equivariant_to_label_units(sample_count, exponent, mode, has_missing_values):
    """``mode`` 3 rescales every cell, and the others rescale one label."""
    X = make_smooth_fields(60, (3, 5, 6))[:sample_count]
    if has_missing_values and sample_count > 3:
        X[:, :, :2, 0] = np.nan
        X[1, 0, 3, 3] = np.nan
    factors = np.ones((3, 5, 6))
    rescaled_cells = np.moveaxis(factors, mode, 0)[1] if mode < 3 else factors
    rescaled_cells *= 1.7 * 10.0**exponent
    expected = tt.fit(X)
    actual = tt.fit(X * factors)
    assert actual.ranks == expected.ranks
    std_products = np.sqrt(np.outer(expected.variance(), expected.variance()))
    unscaled = actual.to_dense() / np.outer(factors, factors)
    assert_allclose(unscaled / std_products, expected.to_dense() / std_products, atol=1e-7)
    assert_allclose(actual.mahalanobis(X * factors), expected.mahalanobis(X), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("gap_fraction", [0, 0.01])
def test_estimate_is_independent_of_threads_and_available_memory(gap_fraction, monkeypatch):
    X = add_gaps(make_smooth_fields(60, (6, 20, 20)), gap_fraction)
    with threadpool_limits(2):
        expected = tt.fit(X).to_dense()
    with threadpool_limits(1), monkeypatch.context() as patch:
        patch.setattr(memory, "get_available_memory", lambda: 2**27)
        model = tt.fit(X)
    assert_array_equal(model.to_dense(), expected)


@pytest.mark.slow
def test_single_precision_fit_matches_double_precision():
    X = make_smooth_fields(100, (4, 19, 20))
    single = fit_with_config(X, Config(min_single_precision_values=0), (3, 4))
    double = fit_with_config(X, Config(min_single_precision_values=2**62), (3, 4))
    assert 0 < abs(single.diagnostics.score - double.diagnostics.score) < 1e-3
    assert compute_relative_error(single.to_dense(), double.to_dense()) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sample_count", "shape", "growing_axis"),
    [
        (30, (4, 10, 10), "cells"),
        (30, (2, 16, 128), "cells"),
        (68, (2, 10, 12), "samples"),
        (546, (2, 10, 12), "samples"),
    ],
)
def test_score_is_continuous_at_size_thresholds(sample_count, shape, growing_axis):
    """Each case is at a size where the boxes, the solver, the fold count or the precision change."""
    X = make_local_fields(sample_count + 100, (*shape[:2], shape[2] + 1))
    if growing_axis == "cells":
        X = add_gaps(X, 0.1)
        larger = X[:sample_count]
    else:
        larger = X[: sample_count + 1, ..., :-1]
    smaller = X[:sample_count, ..., :-1]
    common_cells = np.s_[:, :, : min(shape[2], 12)]
    test = X[-99:][..., *common_cells]
    smaller_score = tt.fit(smaller).isel(common_cells).score(test)
    larger_score = tt.fit(larger).isel(common_cells).score(test)
    assert abs(smaller_score - larger_score) < 0.03 * test[0].size


def test_held_out_likelihood_exceeds_ledoit_wolf_and_kronecker():
    training, test = np.split(make_smooth_fields(460), [60])
    model = tt.fit(training)
    ledoit_wolf_score = LedoitWolf().fit(training.reshape(60, -1)).score(test.reshape(400, -1))
    kronecker_score = tt.fit(training, method="kronecker").score(test)
    assert model.score(test) > max(ledoit_wolf_score, kronecker_score) + 0.05 * test[0].size
    assert model.variance().sum() == pytest.approx(training.var(axis=0, ddof=1).sum(), rel=0.1)


def test_unstructured_covariance_is_as_accurate_as_sample_covariance():
    rng = np.random.default_rng(0)
    root = rng.normal(size=(24, 24))
    truth = root.T @ root
    X = (rng.normal(size=(20000, 24)) @ root).reshape(-1, 2, 3, 4)
    sample_error = compute_relative_error(compute_sample_covariance(X), truth)
    assert compute_relative_error(tt.fit(X).to_dense(), truth) < 1.1 * sample_error


def test_lead_lag_covariance_is_more_accurate_than_kronecker():
    truth = compute_sample_covariance(make_traveling_wave(20000))
    X = make_traveling_wave(100, seed=1)
    kronecker_error = compute_relative_error(tt.fit(X, method="kronecker").to_dense(), truth)
    assert compute_relative_error(tt.fit(X).to_dense(), truth) < 0.3 * kronecker_error


@pytest.mark.parametrize("gap_fraction", [0, 0.1])
def test_complex_estimate_is_more_accurate_than_hardtth_and_stacked_parts(gap_fraction):
    X, truth = tt.simulate.tensor_train(600, (4, 3, 5), (2, 3), seed=0, dtype=complex)
    samples = add_gaps(X[:150], gap_fraction)
    stacked = tt.fit(np.concatenate([samples.real, samples.imag], axis=1)).to_dense()
    from_stacked = stacked[:60, :60] + stacked[60:, 60:] + 1j * (stacked[60:, :60] - stacked[:60, 60:])
    error = compute_fit_error(tt.fit(samples), truth)
    assert error < compute_relative_error(from_stacked, truth.to_dense())
    assert error < compute_fit_error(tt.fit(samples, (2, 3), "hardtth"), truth)


@pytest.mark.slow
def test_score_of_low_rank_signal_increases_with_sample_count():
    rng = np.random.default_rng(0)
    root = np.hstack([reduce(np.kron, [rng.normal(size=(length, 2)) for length in (4, 5, 6)]) for _ in range(2)])
    root *= (1000 / np.mean(np.sum(root**2, axis=1))) ** 0.5
    rows = rng.normal(size=(4000, 16)) @ root.T + rng.normal(size=(4000, 120))
    X = rows.reshape(-1, 4, 5, 6)
    scores = {count: tt.fit(X[:count]).score(X[3000:]) for count in (50, 200, 800, 3000)}
    assert np.all(np.diff(list(scores.values())) > 0)
    for count in (200, 800, 3000):
        assert scores[count] > EmpiricalCovariance().fit(rows[:count]).score(rows[3000:])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_error_decreases_at_large_sample_counts(seed):
    truth = tt.simulate.tensor_train(0, (5, 6, 7), (2, 3), seed=0).truth
    X = truth.sample(30_000, seed=seed)
    assert compute_fit_error(tt.fit(X), truth) < 0.6 * compute_fit_error(tt.fit(X[:3000]), truth)


@pytest.mark.parametrize("sample_count", [500, 3000])
def test_tensor_train_estimate_is_far_more_accurate_than_sample_covariance(sample_count):
    X, truth = tt.simulate.tensor_train(sample_count, (5, 6, 7), (2, 3), seed=0)
    sample_error = compute_relative_error(compute_sample_covariance(X), truth.to_dense())
    assert compute_fit_error(tt.fit(X), truth) < 0.5 * sample_error


def test_selection_on_subset_raises_error_by_under_5_percent():
    X, truth = tt.simulate.tensor_train(2000, (6, 6, 6), (3, 3), seed=0)
    subset_model = fit_with_config(X, Config(max_materialized_values=X.size // 3))
    assert compute_fit_error(subset_model, truth) < 1.05 * compute_fit_error(tt.fit(X), truth)


@pytest.mark.slow
def test_distances_are_calibrated_on_long_mode_with_few_samples():
    sst = xr.load_dataset(Path(iris_sample_data.path, "ostia_monthly.nc")).surface_temperature
    model = sst[:42].ttcov.fit(("latitude", "longitude"), "time", progress=False)
    assert 0.75 < float(model.mahalanobis(sst[42:]).mean() / model.variance().count()) < 1.5


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_train_keeps_its_weight_on_grid_much_larger_than_box(seed):
    X, truth = tt.simulate.tensor_train(50, (32, 32, 32), (3, 3), seed=seed)
    model = tt.fit(X, progress=False)
    kronecker = tt.fit(X, method="kronecker", progress=False)
    # The norm of a product with random signs estimates the Frobenius norm.
    probes = np.random.default_rng(0).choice([-1.0, 1.0], (32, *X.shape[1:]))
    expected = truth.matvec(probes)
    assert model.diagnostics.variance_shares["train"] > 0.8
    kronecker_error = compute_relative_error(kronecker.matvec(probes), expected)
    assert compute_relative_error(model.matvec(probes), expected) < 0.4 * kronecker_error
