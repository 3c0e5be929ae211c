"""The default estimator redraws gaps from its whole estimate."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from examples import add_clouds, add_gaps, fit_with_config, make_factor_samples, make_local_fields, make_smooth_fields
from numpy.testing import assert_allclose
from reference import compute_relative_error

import ttcov_nb as tt
from ttcov_nb.config import Config

X = make_local_fields(500)
TRAINING = X[:80]
TEST = X[200:]

with_each_gap_pattern = pytest.mark.parametrize("add_missing_values", [add_gaps, add_clouds])
with_each_gap_fraction = pytest.mark.parametrize("gap_fraction", [0.3, 0.6])


@cache
def fit_gappy_samples(add_missing_values, gap_fraction, method="regularized"):
    return tt.fit(add_missing_values(TRAINING, gap_fraction), method=method)


def compute_imputation_error(model):
    is_hidden = np.random.default_rng(0).random(X.shape[1:]) < 0.5
    return np.std(model.impute(np.where(is_hidden, np.nan, TEST)) - TEST)


@pytest.mark.slow
@with_each_gap_pattern
@with_each_gap_fraction
def test_default_is_more_accurate_than_kronecker_with_many_gaps(add_missing_values, gap_fraction):
    model = fit_gappy_samples(add_missing_values, gap_fraction)
    kronecker = fit_gappy_samples(add_missing_values, gap_fraction, "kronecker")
    assert model.score(TEST) > kronecker.score(TEST)
    assert compute_imputation_error(model) < compute_imputation_error(kronecker)


@with_each_gap_pattern
@with_each_gap_fraction
def test_many_gaps_give_calibrated_distances(add_missing_values, gap_fraction):
    assert 0.8 < fit_gappy_samples(add_missing_values, gap_fraction).mahalanobis(TEST).mean() / 240 < 1.25


@with_each_gap_pattern
@with_each_gap_fraction
def test_many_gaps_give_calibrated_intervals(add_missing_values, gap_fraction):
    incomplete = add_missing_values(TEST[:100], 0.2)
    filled, std = fit_gappy_samples(add_missing_values, gap_fraction).impute(incomplete, return_std=True)
    is_covered = np.abs(filled - TEST[:100]) < 1.96 * std
    assert 0.92 < is_covered[np.isnan(incomplete)].mean() < 0.97


@pytest.mark.slow
@pytest.mark.parametrize("gap_fraction", [0.15, 0.4])
def test_error_decreases_with_sample_count_like_pairwise_covariance(gap_fraction):
    samples, truth = make_factor_samples(8000, (5, 6), 4, noise_variance=0.2)
    incomplete = add_gaps(samples, gap_fraction, seed=1)
    errors = []
    for sample_count in (500, 8000):
        pairwise = pd.DataFrame(incomplete[:sample_count].reshape(sample_count, -1)).cov()
        errors.append(compute_relative_error(tt.fit(incomplete[:sample_count]).to_dense(), truth))
        assert errors[-1] < 1.25 * compute_relative_error(pairwise, truth)
    assert errors[1] < errors[0] / 2


@pytest.mark.slow
def test_imputing_fitted_record_is_as_accurate_as_imputing_held_out_samples():
    record = make_smooth_fields(60, (2, 10, 12))
    cloudy = add_clouds(record, 0.3)
    is_gap = np.isnan(cloudy)
    held_out = np.empty_like(record)
    for fold in range(3):
        is_test = np.arange(60) % 3 == fold
        held_out[is_test] = tt.fit(cloudy[~is_test]).impute(cloudy[is_test])
    result = tt.fill(cloudy)
    errors = (result.filled - record)[is_gap]
    max_error = 1.1 * np.linalg.norm((held_out - record)[is_gap])
    assert np.linalg.norm((tt.fit(cloudy).impute(cloudy) - record)[is_gap]) < max_error
    assert np.linalg.norm(errors) < max_error
    assert 0.9 < np.mean(np.abs(errors) < 1.96 * result.std[is_gap]) < 0.99


def test_cell_observed_only_outside_subset_keeps_its_correlation():
    samples = np.random.default_rng(0).normal(size=(5000, 6, 8))
    samples[:, 0] = 0.9 * samples[:, 1] + 0.19**0.5 * samples[:, 0]
    samples[:500, 0] = np.nan
    samples[900:, 0] = np.nan
    config = Config(max_materialized_values=samples.size // 5)
    assert fit_with_config(samples, config).correlation_with((0, 5))[1, 5] > 0.8


def test_redrawing_stops_at_convergence_and_skips_fixed_mask():
    assert 1 <= fit_gappy_samples(add_gaps, 0.3).diagnostics.redraw_rounds < Config().max_redraw_rounds
    masked = TRAINING.copy()
    masked[:, :, :3, :4] = np.nan
    assert tt.fit(masked).diagnostics.redraw_rounds == 0


def test_linear_relation_holds_in_the_mean_of_a_gappy_fit():
    samples = 3 + TRAINING[:, 0, 0]
    samples[:, -1] = samples[:, :-1].sum(axis=1)
    mean = tt.fit(add_gaps(samples, 0.05)).mean
    assert mean[-1] == pytest.approx(mean[:-1].sum(), abs=1e-6)


@pytest.mark.slow
def test_gappy_fit_does_not_depend_on_units():
    samples = add_gaps(TRAINING[:40], 0.2)
    factors = np.array([1e-5, 3e4])[:, None, None]
    assert_allclose(tt.fit(samples * factors).variance() / factors**2, tt.fit(samples).variance(), rtol=1e-6)
