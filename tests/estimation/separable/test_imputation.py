"""Masks and gaps, as every method fills them."""

import numpy as np
import pytest
import reference
from examples import add_gaps, make_smooth_fields
from numpy.testing import assert_allclose
from reference import compute_relative_error

import ttcov_nb as tt
from ttcov_nb.config import Config
from ttcov_nb.config.fit import ImputationSettings
from ttcov_nb.data.samples import Samples
from ttcov_nb.data.statistics import SampleMetadata
from ttcov_nb.estimation.measurement import measure_samples
from ttcov_nb.estimation.options import METHODS
from ttcov_nb.estimation.separable.estimator import fit_kronecker
from ttcov_nb.estimation.separable.imputation import draw_missing_values


@pytest.mark.slow
@pytest.mark.parametrize(("method", "ranks"), [("regularized", "auto"), ("hardtth", (3, 3)), ("kronecker", "auto")])
def test_5_percent_of_gaps_raise_error_by_under_10_percent(method, ranks):
    complete_errors = []
    gappy_errors = []
    for seed in range(3):
        X, truth = tt.simulate.tensor_train(1000, (6, 6, 6), (3, 3), seed=seed)
        expected = truth.to_dense()
        complete_errors.append(compute_relative_error(tt.fit(X, ranks, method).to_dense(), expected))
        gappy_errors.append(compute_relative_error(tt.fit(add_gaps(X, 0.05), ranks, method).to_dense(), expected))
    assert np.mean(gappy_errors) < 1.1 * np.mean(complete_errors)


@pytest.mark.parametrize("method", METHODS)
def test_gaps_do_not_bias_variances(method):
    X = tt.simulate.kronecker(500, (3, 4, 5), seed=0).samples
    incomplete = add_gaps(X, 0.3)
    incomplete[::3, 1] = np.nan
    model = tt.fit(incomplete, method=method)
    assert model.variance().sum() == pytest.approx(tt.fit(X, method=method).variance().sum(), rel=0.06)
    gap_count = np.isnan(incomplete).sum()
    assert model.diagnostics.n_gaps == gap_count
    assert f"{gap_count:,} values missing" in repr(model)


@pytest.mark.parametrize("method", ["regularized", "kronecker", "hardtth"])
def test_masked_fit_is_more_accurate_than_zero_filled_fit(method):
    A, B, C = (0.9 ** np.abs(np.subtract.outer(np.arange(length), np.arange(length))) for length in (2, 8, 9))
    truth = np.kron(np.kron(A, B), C)
    X = np.random.default_rng(0).multivariate_normal(np.zeros(144), truth, 800).reshape(-1, 2, 8, 9)
    X[:, :, 2:7, 3:8] = np.nan
    is_observed = ~np.isnan(X[0].ravel())
    observed_block = np.ix_(is_observed, is_observed)
    masked = tt.fit(X, (1, 1), method)
    zero_filled = tt.fit_covariance(reference.compute_sample_covariance(np.nan_to_num(X)), (2, 8, 9), (1, 1))
    masked_error = compute_relative_error(masked.to_dense()[observed_block], truth[observed_block])
    assert masked_error < 0.1
    assert masked_error < compute_relative_error(zero_filled.to_dense()[observed_block], truth[observed_block]) / 2


def test_draws_follow_conditional_distribution():
    X = make_smooth_fields(40, (3, 4, 5))
    measured = measure_samples(Samples.from_array(X), SampleMetadata.create_uniform(40, center=True))
    covariance = fit_kronecker(measured, Config()).covariance
    support = np.ones((3, 4, 5), bool)
    support[:, 0, :2] = False
    deviations = X[:3] - X.mean(axis=0)
    deviations[0, 1] = np.nan
    deviations[1, 2, 3, 1:] = np.nan
    draw_count = 3000
    copies = Samples.from_array(np.repeat(deviations, draw_count, axis=0))
    completed = draw_missing_values(copies, covariance.whitening, support, np.ones(len(copies)), ImputationSettings())
    for sample, draws in zip(np.where(support, deviations, np.nan), completed.to_array().reshape(3, draw_count, 60)):
        mean, std = reference.krige(covariance.to_dense(), np.zeros(60), sample.ravel())
        assert np.all(np.abs(draws.mean(axis=0) - mean) <= 4 * std / draw_count**0.5 + 1e-10)
        assert_allclose(draws.std(axis=0), std, rtol=0.08, atol=1e-10)


def test_mostly_missing_samples_are_not_overfitted():
    errors = []
    for seed in range(4):
        X, truth = tt.simulate.kronecker(60, (3, 3, 4), seed=seed)
        model = tt.fit(add_gaps(X, 0.7, seed), method="kronecker")
        errors.append(compute_relative_error(model.to_dense(), truth.to_dense()))
    assert np.mean(errors) < 0.4
