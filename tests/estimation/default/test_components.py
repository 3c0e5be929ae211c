"""The count of leading components, and the principal rows that replace the samples."""

import numpy as np
import pytest
from examples import make_factor_samples, make_local_fields, make_smooth_fields, make_stationary_fields
from numpy.testing import assert_allclose
from reference import compute_relative_error, compute_sample_covariance

import ttcov_nb as tt
from ttcov_nb.estimation.default.components import compute_principal_rows


@pytest.mark.slow
@pytest.mark.parametrize("factor_count", [1, 3, 8])
def test_every_factor_is_counted(factor_count):
    X, _ = make_factor_samples(600, (3, 8, 10), factor_count, noise_variance=0.5)
    assert tt.fit(X).diagnostics.choices["n_leading"] == factor_count


@pytest.mark.parametrize(
    "factor_count",
    [
        pytest.param(
            1, marks=pytest.mark.xfail(strict=True, reason="downweighting shrinks a lone factor: 0.096 against 0.060")
        ),
        3,
        8,
    ],
)
def test_factor_model_is_more_accurate_than_sample_covariance(factor_count):
    X, truth = make_factor_samples(600, (3, 8, 10), factor_count, noise_variance=0.5)
    model = tt.fit(X)
    assert compute_relative_error(model.to_dense(), truth) < compute_relative_error(compute_sample_covariance(X), truth)


@pytest.mark.parametrize(("sample_count", "shape"), [(40, (4, 8, 9)), (500, (4, 8, 9)), (200, (12, 15))])
def test_kronecker_product_has_no_components(sample_count, shape):
    X = tt.simulate.kronecker(sample_count, shape, seed=0).samples
    assert tt.fit(X).diagnostics.choices["n_leading"] == 0


@pytest.mark.slow
def test_paper_model_has_no_components():
    X = tt.simulate.tensor_train(500, seed=0).samples
    assert tt.fit(X).diagnostics.choices["n_leading"] == 0


def test_leading_eof_variances_match_sample_covariance():
    X = make_smooth_fields(60)
    ratios = tt.fit(X).eofs(3).variances / np.linalg.eigvalsh(compute_sample_covariance(X))[:-4:-1]
    assert 0.5 < ratios.min() <= ratios.max() < 2


@pytest.mark.parametrize("sample_count", [20, 80])
def test_eof_variances_match_their_scores_in_standardized_units(sample_count):
    rng = np.random.default_rng(1)
    patterns = make_stationary_fields(3, (30, 40), seed=1)
    scores = rng.normal(size=(sample_count, 3)) * [1.5, 1.0, 0.7]
    X = make_stationary_fields(sample_count, (30, 40)) + np.tensordot(scores, patterns, 1)
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    eofs = tt.fit(X).eofs(3)
    ratios = eofs.variances / eofs.transform(X).var(axis=0, ddof=1)
    assert 0.5 < ratios.min() <= ratios.max() < 2


def test_strong_patterns_on_large_grid_keep_their_variance():
    patterns = make_stationary_fields(3, (60, 80), seed=1)
    scores = np.random.default_rng(1).normal(size=(40, 3)) * [1.5, 1.0, 0.7]
    signal = np.tensordot(scores - scores.mean(axis=0), patterns, 1)
    model = tt.fit(make_stationary_fields(40, (60, 80)) + signal)
    expected = np.linalg.svdvals(signal.reshape(40, -1))[:3] ** 2 / 39
    assert_allclose(model.eofs(3).variances, expected, rtol=0.25)


def test_principal_rows_are_invariant_to_rotation_of_samples():
    samples = make_local_fields(30)
    samples[17] = samples[5]
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(30, 30)))[0]
    rotated = np.tensordot(rotation, samples, 1)
    assert_allclose(compute_principal_rows(rotated), compute_principal_rows(samples), atol=1e-8)
