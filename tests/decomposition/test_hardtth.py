"""Algorithm 1 and TT-HOSVD against dense references and TensorLy."""

import numpy as np
import pytest
import reference
from examples import fit_with_config, make_traveling_wave, shapes_and_ranks
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import compute_relative_error, reconstruct_tensor
from tensorly.decomposition import partial_tucker

import ttcov_nb as tt
from ttcov_nb.config import Config


def compute_reference_estimate(S, shape, ranks, n_iter=10):
    return reference.unrearrange(reference.hardtth(reference.rearrange(S, *shape), ranks, n_iter))


@given(shapes_and_ranks(), st.sampled_from([0, 1, 10]))
def test_tensor_decomposition_matches_reference(case, n_iter):
    shape, ranks = case
    Y = np.random.default_rng(0).normal(size=np.square(shape))
    U, W, V = tt.hardtth(Y, ranks, n_iter)
    assert_allclose(U.T @ U, np.eye(ranks[0]), atol=1e-10)
    assert_allclose(V.T @ V, np.eye(ranks[1]), atol=1e-10)
    assert compute_relative_error(reconstruct_tensor((U, W, V)), reference.hardtth(Y, ranks, n_iter)) < 1e-8


@given(shapes_and_ranks(), st.sampled_from([0, 1, 10]), st.integers(5, 60))
def test_fits_to_samples_and_covariance_match_reference(case, n_iter, sample_count):
    shape, ranks = case
    X = 3 + np.random.default_rng(sample_count).normal(size=(sample_count, *shape))
    S = reference.compute_sample_covariance(X)
    expected = compute_reference_estimate(S, shape, ranks, n_iter)
    for model in (tt.fit(X, ranks, "hardtth", n_iter), tt.fit_covariance(S, shape, ranks, n_iter=n_iter)):
        assert model.ranks == ranks
        assert compute_relative_error(model.to_dense(), expected) < 1e-8
        assert compute_relative_error(reference.compute_dense_train(*model.factors), expected) < 1e-8


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(10, 10, 10), (4, 7, 20), (16, 3, 9)])
def test_larger_fits_match_reference(shape):
    X = tt.simulate.tensor_train(1500, shape, (4, 5), seed=1).samples
    expected = compute_reference_estimate(reference.compute_sample_covariance(X), shape, (7, 9))
    assert compute_relative_error(tt.fit(X, (7, 9), "hardtth").to_dense(), expected) < 1e-8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("X", "ranks"),
    [
        (tt.simulate.tensor_train(200, (30, 1, 29), (3, 3), seed=0).samples, (3, 3)),
        (tt.simulate.tensor_train(200, (30, 1, 29), (2, 2), seed=0).samples, (4, 4)),
        (make_traveling_wave(100, (26, 2, 25)), (2, 2)),
    ],
    ids=["true ranks", "excess ranks", "antisymmetric"],
)
def test_block_lanczos_fit_matches_reference(X, ranks):
    expected = compute_reference_estimate(reference.compute_sample_covariance(X), X.shape[1:], ranks, 1)
    by_lanczos = fit_with_config(X, Config(lanczos_ratio=30), ranks, "hardtth", 1)
    by_gram = fit_with_config(X, Config(lanczos_ratio=10**6), ranks, "hardtth", 1)
    assert compute_relative_error(by_lanczos.to_dense(), expected) < 1e-8
    # Had Lanczos iteration not run or not converged, both fits would have made the same computation.
    assert not np.array_equal(by_lanczos.to_dense(), by_gram.to_dense())


@pytest.mark.parametrize("decay", [0.3, 0.1, 0.03, 0.01])
def test_rapidly_decaying_spectrum_matches_reference(decay):
    shape = (5, 4, 6)
    U, W, V = tt.simulate.tensor_train(0, shape, (9, 9), seed=0).truth.factors
    weights = np.diag(decay ** np.arange(9))[:, :, None, None]
    S = reference.compute_dense_train(U, weights * W / np.abs(W).max(axis=(2, 3), keepdims=True), V)
    Y = reference.rearrange(S, *shape)
    expected = reference.hardtth(Y, (7, 7))
    assert (
        compute_relative_error(tt.fit_covariance(S, shape, (7, 7)).to_dense(), reference.unrearrange(expected)) < 1e-10
    )
    assert compute_relative_error(reconstruct_tensor(tt.hardtth(Y, (7, 7))), expected) < 1e-10


@pytest.mark.parametrize(
    "S", [tt.simulate.cp(0, (4, 3, 5), 2, seed=0).truth.to_dense(), np.eye(60), np.zeros((60, 60))]
)
def test_excess_ranks_reproduce_matrix_with_orthonormal_factors(S):
    model = tt.fit_covariance(S, (4, 3, 5), (16, 20))
    assert_allclose(model.to_dense(), S, atol=1e-12 * S.max())
    U = model.factors.U.reshape(16, -1)
    assert_allclose(U @ U.T, np.eye(16), atol=1e-10)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_extreme_scales_do_not_overflow(scale):
    Y = np.random.default_rng(0).normal(size=(5, 6, 7))
    actual = reconstruct_tensor(tt.hardtth(Y * scale, (2, 3))) / scale
    assert compute_relative_error(actual, reference.hardtth(Y, (2, 3))) < 1e-8


def test_traveling_wave_has_antisymmetric_factors():
    X = make_traveling_wave(300)
    model = tt.fit(X, (3, 3), "hardtth")
    expected = compute_reference_estimate(reference.compute_sample_covariance(X), (6, 3, 7), (3, 3))
    assert compute_relative_error(model.to_dense(), expected) < 1e-8
    assert any(np.allclose(U, -U.T) for U in model.factors.U)


def test_converged_fit_matches_tensorly():
    S = reference.compute_sample_covariance(tt.simulate.tensor_train(3000, (4, 5, 6), (2, 3), seed=0).samples)
    (core, (U, V)), _ = partial_tucker(reference.rearrange(S, 4, 5, 6), (2, 3), modes=[0, 2], n_iter_max=200, tol=0)
    expected = reference.unrearrange(reconstruct_tensor((U, core, V)))
    assert compute_relative_error(tt.fit_covariance(S, (4, 5, 6), (2, 3), n_iter=200).to_dense(), expected) < 1e-8


def test_two_modes_give_sum_of_kronecker_products():
    X = np.random.default_rng(0).normal(size=(40, 4, 6))
    U, values, Vt = np.linalg.svd(reference.rearrange(reference.compute_sample_covariance(X), 4, 1, 6)[:, 0])
    expected = sum(values[k] * np.kron(U[:, k].reshape(4, 4), Vt[k].reshape(6, 6)) for k in range(3))
    model = tt.fit(X, 3, "hardtth")
    assert compute_relative_error(model.to_dense(), expected) < 1e-8
    assert model.variance().shape == (4, 6)


def test_uncentered_fit_divides_by_sample_count():
    X = 2 + np.random.default_rng(0).normal(size=(9, 2, 2, 2))
    model = tt.fit(X, (4, 4), "hardtth", center=False)
    assert_allclose(model.to_dense(), X.reshape(9, -1).T @ X.reshape(9, -1) / 9)
    assert not model.mean.any()


@pytest.mark.parametrize("ranks", [(3, 3), (2, 4)])
def test_tt_hosvd_of_two_modes_is_truncated_svd(ranks):
    X = make_traveling_wave(60, (6, 1, 7))
    left, values, right = np.linalg.svd(reference.rearrange(reference.compute_sample_covariance(X), 6, 1, 7)[:, 0])
    rank = ranks[0]
    expected = reference.unrearrange(((left[:, :rank] * values[:rank]) @ right[:rank])[:, None])
    model = tt.fit(X[:, :, 0], ranks, "tt_hosvd")
    assert compute_relative_error(model.to_dense(), expected) < 1e-10
    for spectrum in model.diagnostics.spectra:
        assert_allclose(spectrum.values[:8], values[:8], rtol=1e-8)


SAMPLES = np.random.default_rng(0).normal(size=(10, 2, 3, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tt.fit(SAMPLES[:1]), ValueError, "at least 2 samples"),
        (lambda: tt.fit(SAMPLES * np.nan), ValueError, "at least 2 samples"),
        (lambda: tt.fit(SAMPLES.ravel()), ValueError, r"\(n, p, q, r\)"),
        (lambda: tt.fit(SAMPLES, (5, 2)), ValueError, r"at most \(4, 16\)"),
        (lambda: tt.fit(SAMPLES, (0, 2)), ValueError, "positive integers"),
        (lambda: tt.fit(SAMPLES, (1.5, 2)), ValueError, "positive integers"),
        (lambda: tt.fit(SAMPLES, "best"), ValueError, "auto"),
        (lambda: tt.fit(SAMPLES, 0.3), ValueError, "paper's estimators"),
        (lambda: tt.fit(SAMPLES, method="svd"), ValueError, "hardtth"),
        (lambda: tt.fit(SAMPLES, n_iter=-1), ValueError, "n_iter"),
        (lambda: tt.fit(SAMPLES, groups=np.zeros(10)), ValueError, "only one label"),
        (lambda: tt.fit(SAMPLES, groups=np.arange(9)), ValueError, "each of the 10"),
        (lambda: tt.fit(np.where(SAMPLES > 2, np.inf, SAMPLES)), ValueError, "infinite.*NaN"),
        (lambda: tt.fit(SAMPLES * 1e100), ValueError, "Rescale"),
        (lambda: tt.fit(SAMPLES * 1e-170), ValueError, "Rescale"),
        (lambda: tt.fit(SAMPLES, n_iter=10**9), ValueError, "at most 10,000"),
        (lambda: tt.fit(SAMPLES.astype(str)), TypeError, "must hold numbers"),
        (lambda: tt.fit(np.ones_like(SAMPLES)), ValueError, "no cell varies"),
        (lambda: tt.fit_covariance(np.triu(np.ones((24, 24))), (2, 3, 4)), ValueError, r"not symmetric.*S \+ S.T"),
        (lambda: tt.fit_covariance(np.eye(24) * np.nan, (2, 3, 4)), ValueError, "NaN"),
        (lambda: tt.fit_covariance(np.diag([np.inf] + 23 * [1]), (2, 3, 4)), ValueError, "infinite"),
        (lambda: tt.fit_covariance(np.eye(25), (2, 3, 4)), ValueError, r"\(24, 24\)"),
        (lambda: tt.fit_covariance(np.eye(24), (2, 3, 4), method="regularized"), ValueError, "samples"),
        (lambda: tt.fit_covariance(np.eye(24), (2, 3, 4), method="prls"), ValueError, "penalty="),
        (lambda: tt.hardtth(SAMPLES, (1, 1)), ValueError, "three-way"),
        (lambda: tt.hardtth(SAMPLES[0], (3, 1)), ValueError, "impossible"),
        (lambda: tt.hardtth(SAMPLES[0] * np.nan, (1, 1)), ValueError, "NaN"),
    ],
)
def test_error_message_names_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("S", [np.zeros((6, 6)), np.diag([1.0, 1, 1, 1, 1, -1])])
def test_kronecker_fit_rejects_zero_or_indefinite_matrix(S):
    with pytest.raises(ValueError, match="positive semidefinite and not zero"):
        tt.fit_covariance(S, (2, 3), method="kronecker")
