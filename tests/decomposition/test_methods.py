"""The paper's baselines, complex data, and a small version of the paper's Table 3."""

import numpy as np
import pytest
import reference
import tensorly
from examples import shapes_and_ranks
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import compute_relative_error, reconstruct_tensor
from tensorly.decomposition import tucker

import ttcov_nb as tt

BASELINES = {
    "tt_hosvd": reference.tt_hosvd,
    "tucker": lambda Y, ranks: reference.tucker(Y, ranks, 0),
    "tucker_hooi": lambda Y, ranks: reference.tucker(Y, ranks, 10),
}
PENALTIES = (300, 200)
REFERENCES = BASELINES | {"hardtth": reference.hardtth, "prls": lambda Y, ranks: reference.prls(Y, PENALTIES)}


@given(shapes_and_ranks(), st.sampled_from(list(BASELINES)))
def test_baselines_match_reference(case, method):
    shape, (J, K) = case
    ranks = (min(J, K * shape[1] ** 2), min(K, J * shape[1] ** 2))
    X = np.random.default_rng(0).normal(size=(30, *shape))
    Y = reference.rearrange(reference.compute_sample_covariance(X), *shape)
    expected = BASELINES[method](Y, ranks)
    assert compute_relative_error(reconstruct_tensor(tt.decompose(Y, ranks, method)), expected) < 1e-8
    assert compute_relative_error(tt.fit(X, ranks, method).to_dense(), reference.unrearrange(expected)) < 1e-8


@pytest.mark.parametrize("penalties", [(0.0, 0.0), (1.0, 2.0), (4.0, 0.5), (1e3, 0.0)])
def test_prls_matches_reference(penalties):
    X = np.random.default_rng(0).normal(size=(30, 6, 3, 7))
    Y = reference.rearrange(reference.compute_sample_covariance(X), 6, 3, 7)
    expected = reference.prls(Y, penalties)
    assert_allclose(reconstruct_tensor(tt.decompose(Y, method="prls", penalty=penalties)), expected, atol=1e-10)
    if expected.any():
        model = tt.fit(X, method="prls", penalty=penalties)
        assert_allclose(model.to_dense(), reference.unrearrange(expected), atol=1e-10)
    else:
        with pytest.raises(ValueError, match="shrinks the estimate to zero"):
            tt.fit(X, method="prls", penalty=penalties)


@pytest.mark.parametrize("method", REFERENCES)
def test_complex_estimates_match_reference(method):
    shape = (4, 3, 5)
    ranks = (2, 3)
    options = {"penalty": PENALTIES} if method == "prls" else {}
    X = tt.simulate.tensor_train(600, shape, ranks, seed=0, dtype=complex).samples
    S = reference.compute_sample_covariance(X)
    expected = reference.unrearrange(REFERENCES[method](reference.rearrange(S, *shape), ranks))
    for model in (
        tt.fit(X, ranks, method, **options),
        tt.fit_covariance(np.asfortranarray(S), shape, ranks, method, **options),
    ):
        assert compute_relative_error(model.to_dense(), expected) < 1e-8
        assert compute_relative_error(reference.compute_dense_train(*model.factors), expected) < 1e-8

    Y = 100 * tt.simulate.noisy_tensor(shape, ranks, seed=0, dtype=complex)[0]
    actual = reconstruct_tensor(tt.decompose(Y, ranks, method, **options))
    assert compute_relative_error(actual, REFERENCES[method](Y, ranks)) < 1e-8


def test_hooi_matches_tensorly():
    Y, _ = tt.simulate.noisy_tensor((4, 4, 4), (2, 3), seed=0)
    expected = tensorly.tucker_to_tensor(tucker(Y, (2, 6, 3), n_iter_max=10, tol=0))
    assert compute_relative_error(reconstruct_tensor(tt.decompose(Y, (2, 3), "tucker_hooi")), expected) < 1e-8


def test_two_modes_match_thresholded_svd():
    X = tt.simulate.cp(60, (4, 5), 3, seed=0).samples
    Y = reference.rearrange(reference.compute_sample_covariance(X), 4, 1, 5)
    U, values, Vt = np.linalg.svd(Y[:, 0], full_matrices=False)

    def assert_singular_values(model, expected_values):
        expected = reference.unrearrange(((U * expected_values) @ Vt)[:, None])
        assert compute_relative_error(model.to_dense(), expected) < 1e-8

    threshold = (values[2] + values[3]) / 2
    for method in ("hardtth", *BASELINES):
        assert_singular_values(tt.fit(X, 1, method), values * (values == values[0]))
        assert_singular_values(tt.fit(X, method=method, penalty=threshold**2), values * (values > threshold))
    assert_singular_values(tt.fit(X, method="prls", penalty=2 * threshold), np.maximum(values - threshold, 0))


@pytest.mark.parametrize("method", ["hardtth", *BASELINES])
def test_cp_covariance_is_recovered(method):
    S = tt.simulate.cp(0, (4, 5, 6), 3, seed=0).truth.to_dense()
    assert compute_relative_error(tt.fit_covariance(S, (4, 5, 6), (3, 3), method).to_dense(), S) < 1e-12


@pytest.mark.slow
def test_errors_match_table_3_within_two_standard_deviations():
    published = {
        "tt_hosvd": (0.154, 0.006),
        "hardtth": (0.082, 0.005),
        "tucker": (0.150, 0.005),
        "tucker_hooi": (0.082, 0.005),
    }
    errors = {method: [] for method in (*published, "regularized")}
    for seed in range(4):
        truth = tt.simulate.tensor_train(0, seed=seed).truth
        X = truth.sample(2000, seed=100 + seed)
        for method, values in errors.items():
            values.append(compute_relative_error(tt.fit(X, (7, 9), method, center=False).to_dense(), truth.to_dense()))
    for method, (mean, deviation) in published.items():
        assert np.mean(errors[method]) == pytest.approx(mean, abs=2 * deviation)
    assert np.mean(errors["regularized"]) < 0.056 * 1.05  # The default estimator's design value, within 5%.
