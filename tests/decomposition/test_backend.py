"""Implicit moments against packed moments, the choice between them, and the cost limit."""

from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
from examples import fit_with_config, make_traveling_wave
from numpy.testing import assert_allclose
from reference import compute_relative_error

import ttcov_nb as tt
from ttcov_nb.config import Config
from ttcov_nb.data.samples import Samples
from ttcov_nb.decomposition.backend import MomentBackend, check_rank_cost, is_packing_preferred
from ttcov_nb.decomposition.hardtth import run_hardtth
from ttcov_nb.decomposition.pair_initialization import compute_unprojected_vectors
from ttcov_nb.decomposition.unfolding import Unfolding, compute_leading_basis

DEFAULTS = Config()
IMPLICIT = Config(max_packed_values=0)

# Samples, and ranks at which their singular values have a gap.
CASES = {
    "train": (tt.simulate.tensor_train(3000, (5, 4, 6), (2, 3), seed=0).samples, (2, 3)),
    "complex train": (tt.simulate.tensor_train(600, (4, 3, 5), (2, 3), seed=0, dtype=complex).samples, (2, 3)),
    "wave": (make_traveling_wave(300), (2, 2)),
    "middle mode of length 1": (make_traveling_wave(300, (6, 1, 7)), (2, 2)),
    "moving average": (tt.simulate.block_toeplitz(3000, (6, 3, 4), seed=0).samples, (3, 4)),
    "first mode of length 1": (tt.simulate.tensor_train(3000, (1, 4, 6), (1, 2), seed=0).samples, (1, 2)),
    "excess ranks": (np.random.default_rng(0).normal(size=(2, 2, 1, 3)), (4, 9)),
}


def fit_implicitly(X, *arguments, **settings):
    return fit_with_config(X, replace(IMPLICIT, **settings), *arguments)


def fit_pinned(samples, ranks, n_iter, config):
    moments = MomentBackend(samples, is_approximate=True, config=config).select_moments(ranks, n_iter)
    left, right, _ = run_hardtth(moments, ranks, n_iter, pin_identity=True)
    return moments.project(left, right)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("max_pair_values", [2**14, 2**20])
def test_implicit_fit_converges_to_packed_fit(case, max_pair_values):
    X, ranks = CASES[case]
    expected = tt.fit(X, ranks, "hardtth", n_iter=25).to_dense()
    actual = fit_implicitly(X, ranks, "hardtth", 25, max_pair_values=max_pair_values).to_dense()
    assert compute_relative_error(actual, expected) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(("method", "n_iter"), [("hardtth", 0), ("hardtth", 3), ("tt_hosvd", 0), ("regularized", 10)])
def test_implicit_and_packed_fits_are_equally_accurate(method, n_iter):
    X, truth = tt.simulate.tensor_train(300, (8, 7, 9), (3, 3), seed=0)
    packed_error = compute_relative_error(tt.fit(X, (3, 3), method, n_iter).to_dense(), truth.to_dense())
    implicit_error = compute_relative_error(fit_implicitly(X, (3, 3), method, n_iter).to_dense(), truth.to_dense())
    assert implicit_error == pytest.approx(packed_error, rel=0.02)


def test_implicit_default_fit_of_complex_samples_is_close_to_packed_fit():
    X, truth = tt.simulate.tensor_train(600, (4, 3, 5), (2, 3), seed=0, dtype=complex)
    expected = tt.fit(X, (2, 3), n_iter=25).to_dense()
    difference = compute_relative_error(fit_implicitly(X, (2, 3)).to_dense(), expected)
    assert difference < 0.2 * compute_relative_error(expected, truth.to_dense())


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["auto", "threshold", 0.2])
def test_implicit_and_packed_fits_select_same_ranks(rule):
    X, _ = CASES["train"]
    assert fit_implicitly(X, rule, "hardtth", max_pair_values=2**20).ranks == tt.fit(X, rule, "hardtth").ranks


@pytest.mark.parametrize("phase", [0.0, 0.4], ids=["real", "complex"])
def test_pinned_implicit_fit_of_two_modes_matches_packed_fit(phase):
    X = make_traveling_wave(300, (6, 1, 7))
    if phase:
        X = X * np.exp(1j * phase * np.arange(7))
    expected = fit_pinned(Samples.from_array(X), (3, 3), 25, DEFAULTS)
    actual = fit_pinned(Samples.from_array(X), (3, 3), 25, IMPLICIT)
    assert compute_relative_error(actual.to_dense(), expected.to_dense()) < 1e-6
    assert_allclose(np.abs(actual.U[0]), np.eye(6) / 6**0.5, atol=1e-12)


def test_initialization_from_subset_preserves_accuracy():
    X, truth = tt.simulate.tensor_train(300, (8, 7, 9), (3, 3), seed=0)
    config = replace(IMPLICIT, max_pair_values=2**17)
    subset_samples = Samples.from_array(X, config=Config(max_materialized_values=X.size // 5))
    from_all = fit_pinned(Samples.from_array(X), (3, 3), 10, config).to_dense()
    from_subset = fit_pinned(subset_samples, (3, 3), 10, config).to_dense()
    assert 0 < compute_relative_error(from_subset, from_all) < 0.1 * compute_relative_error(from_all, truth.to_dense())


def test_dask_pair_initialization_matches_in_memory():
    X = CASES["train"][0][:90]
    execution = Config(max_materialized_values=20 * X[0].size)
    config = Config(max_pair_values=2**13)
    expected, actual = (
        compute_unprojected_vectors(Samples.from_array(source, config=execution), 0, 2, False, config)
        for source in (X, da.from_array(X, (7, -1, -1, -1)))
    )
    assert_allclose(np.vstack(actual), np.vstack(expected), atol=1e-10 * np.abs(expected[0]).max())


@pytest.mark.parametrize("lanczos_ratio", [10, 70], ids=["Lanczos on the pieces", "Lanczos on the Gram matrix"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_rough_basis_resolves_well_separated_vectors(dtype, lanczos_ratio):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(300, 500)) + rng.normal(size=(300, 2)) @ rng.normal(size=(2, 500)) / 4
    vectors, values, _ = np.linalg.svd(matrix)
    unfolding = Unfolding(np.hsplit(matrix.astype(dtype), 2), 300, is_approximate=True)
    basis = compute_leading_basis([unfolding], 4, Config(lanczos_ratio=lanczos_ratio))
    assert_allclose(np.abs(basis.vectors[0][:, :2].T @ vectors[:, :2]), np.eye(2), atol=1e-5)
    assert_allclose(basis.get_kept_values(), values[:4], rtol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-40, 1e40])
def test_single_precision_steps_are_scale_invariant(scale):
    X = tt.simulate.tensor_train(600, (5, 6, 7), (2, 2), seed=0).samples * scale
    config = replace(IMPLICIT, max_materialized_values=X.size // 4)
    expected = tt.fit(X, (2, 2), "hardtth", 30).to_dense() / scale**2
    actual = fit_with_config(X, config, (2, 2), "hardtth", 30).to_dense() / scale**2
    assert 1e-12 < compute_relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize(
    ("sample_count", "length", "ranks", "expected"),
    [(2000, 10, (7, 9), True), (500, 20, (7, 9), True), (30, 25, (2, 2), False), (200, 40, (7, 9), False)],
)
def test_packing_is_preferred_where_it_is_cheap(sample_count, length, ranks, expected):
    assert is_packing_preferred(sample_count, (length,) * 3, ranks, 10, False, DEFAULTS) == expected


@pytest.mark.parametrize(
    ("sample_count", "shape", "ranks"),
    [
        (2000, (10, 10, 10), (100, 100)),
        (0, (10, 10, 10), (100, 100)),
        (40, (250, 1, 400), (30, 30)),
        (200, (100, 100, 100), (7, 9)),
        (10**7, (100, 100, 100), (1, 1)),
    ],
)
def test_rank_cost_accepts_feasible_ranks(sample_count, shape, ranks):
    check_rank_cost(sample_count, shape, ranks, 10, DEFAULTS)


def test_rank_cost_rejects_infeasible_ranks():
    with pytest.raises(ValueError, match=r"ranks=\(30, 30\) with n_iter=10.*hours.*2.0e\+14"):
        check_rank_cost(40, (100, 100, 100), (30, 30), 10, DEFAULTS)
    with pytest.raises(ValueError, match="n_iter=10000"):
        check_rank_cost(0, (30, 10, 30), (200, 200), 10_000, DEFAULTS)
    with pytest.raises(MemoryError, match="lower the ranks"):
        check_rank_cost(40, (100, 100, 100), (10_000, 10_000), 10, DEFAULTS)
