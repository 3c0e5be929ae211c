"""The selection of a solver, batches with a pattern for each row, and the approximations for large problems."""

import tracemalloc
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import reference
import scipy.sparse
from examples import ITERATIVE_CONFIG, add_gaps, fit_with_config, make_local_fields, make_smooth_fields
from numpy.testing import assert_allclose
from scipy.ndimage import gaussian_filter
from scipy.stats import multivariate_normal

import ttcov_nb as tt
from ttcov_nb.config import Config
from ttcov_nb.covariance.covariance import Covariance, DefiniteCovariance, WeightedTerm
from ttcov_nb.covariance.direct import compute_explained_variances
from ttcov_nb.covariance.local_variance import _create_neighbor_search
from ttcov_nb.covariance.observation import Observation, ObservationPatterns
from ttcov_nb.covariance.selection import Method, Task, select_solver
from ttcov_nb.covariance.state import SolverState
from ttcov_nb.covariance.terms import DiagonalTerm, ScaledTerm, SeparableTerm, SquaredTrainTerm
from ttcov_nb.covariance.whitening import Whitening
from ttcov_nb.linalg.cholesky import Cholesky

# Treats a grid of 1,440 cells as the default settings treat a much larger one.
SMALL_LIMITS = Config(
    max_dense_size=100, max_exact_variance_size=100, tile_cell_count=100, neighbor_count=250, max_probe_count=16
)


def make_state(shape):
    identities = tuple(np.eye(length) for length in shape)
    ones = tuple(np.ones(length) for length in shape)
    terms = {
        "separable": WeightedTerm(0.5, SeparableTerm(identities)),
        "diagonal": WeightedTerm(0.5, DiagonalTerm(np.ones(shape))),
    }
    return SolverState(DefiniteCovariance(terms, np.ones(shape, bool), Whitening(ones, identities, ones)), Config())


@pytest.mark.parametrize(
    ("shape", "row_count", "gap_fraction", "task", "expected"),
    [
        ((4, 3, 4), 2000, 0.3, Task.SOLVE, Method.PRECISION),
        ((4, 3, 4), 1, 1, Task.SOLVE, Method.PRIOR),
        ((200, 1, 300), 3, 0.3, Task.SOLVE, Method.MATRIX_FREE),
        ((200, 1, 300), 1, 0.995, Task.SOLVE, Method.DENSE),
        ((200, 1, 300), 1, 0.9, Task.VARIANCE, Method.DENSE),
        ((200, 1, 300), 1, 0.0001, Task.VARIANCE, Method.PRECISION),
        ((200, 1, 300), 1, 0.3, Task.VARIANCE, Method.MATRIX_FREE),
        ((80, 1, 100), 1, 0, Task.LOGDET, Method.DENSE),
        ((80, 1, 110), 1, 0, Task.LOGDET, Method.MATRIX_FREE),
    ],
)
def test_select_solver(shape, row_count, gap_fraction, task, expected):
    state = make_state(shape)
    masks = np.random.default_rng(0).random((row_count, len(state.support))) >= gap_fraction
    patterns = ObservationPatterns.from_masks(state.support, masks)
    plan = select_solver(state, patterns, task, np.bincount(patterns.row_patterns))
    assert set(plan.methods) == {expected}


def test_dense_matrix_is_not_formed_for_the_few_patterns_that_would_index_it():
    state = make_state((18, 1, 150))
    gap_fractions = np.array([0.1] * 10 + [0.95])[:, None]
    masks = np.random.default_rng(0).random((11, len(state.support))) >= gap_fractions
    patterns = ObservationPatterns.from_masks(state.support, masks, np.ones((1, 2700)))
    plan = select_solver(state, patterns, Task.SOLVE, np.full(11, 2))
    assert list(plan.methods) == [Method.MATRIX_FREE] * 10 + [Method.DENSE]
    assert not plan.forms_dense_matrix


def test_preconditioner_is_exact_for_a_scaled_separable_term():
    rng = np.random.default_rng(0)
    shape = (12, 1, 15)
    eigenvectors = tuple(np.linalg.qr(rng.normal(size=(length, length))).Q for length in shape)
    eigenvalues = tuple(np.geomspace(1, 1e-3, length) for length in shape)
    whitening = Whitening(tuple(np.ones(length) for length in shape), eigenvectors, eigenvalues)
    term = ScaledTerm(SeparableTerm(tuple(whitening.roots)), rng.uniform(0.5, 2, shape))
    covariance = DefiniteCovariance({"separable": WeightedTerm(1.0, term)}, np.ones(shape, bool), whitening)
    state = SolverState(covariance, Config(max_single_precision_error=0))
    expected = rng.normal(size=(1, 180))
    actual = state.get_system().solve(expected @ covariance.to_dense(), np.array([[1e-8]]), max_iterations=1)
    assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        Config(),
        ITERATIVE_CONFIG,
    ],
)
@pytest.mark.parametrize("noise", [0.0, 0.2])
def test_record_with_a_pattern_for_each_sample_matches_dense_algebra(config, noise):
    X = make_smooth_fields(100, (2, 3, 4))
    model = fit_with_config(X, config)
    record = add_gaps(X, 0.3)
    record[10:20] = np.where(np.isnan(record[0]), np.nan, X[10:20])
    record[20] = X[20]
    record[21] = np.nan
    dense = model.to_dense()
    expected = np.array([reference.krige(dense, model.mean.ravel(), row.ravel(), noise) for row in record])
    assert_allclose(model.impute(record, noise).reshape(100, -1), expected[:, 0], atol=1e-7)
    assert_allclose(model.impute(record[:25], noise, True)[1].reshape(25, -1), expected[:25, 1], atol=1e-6)


@cache
def make_large_case(is_shuffled):
    """A model with land, its dense matrix on the valid cells, and a sample with 30% cloud."""
    rng = np.random.default_rng(0)
    shape = (1, 36, 40)
    X = make_local_fields(41, shape) + 0.5 * make_smooth_fields(41, shape)
    X[:, :, :8, :10] = np.nan
    density = gaussian_filter(rng.normal(size=shape), (0, 2, 2))
    X[40, density > np.quantile(density, 0.7)] = np.nan
    if is_shuffled:
        X = X[:, :, rng.permutation(36)][..., rng.permutation(40)]
    model = fit_with_config(X[:40], SMALL_LIMITS)
    valid = ~np.isnan(model.mean.ravel())
    return model, valid, model.to_dense()[np.ix_(valid, valid)], X[40]


def assert_std_within_documented_error(actual, expected):
    errors = np.abs(actual / expected - 1)
    assert np.median(errors) < 0.05
    assert 1e-4 < errors.max() < 0.2


@pytest.mark.slow
@pytest.mark.parametrize(("is_shuffled", "noise"), [(False, 0.0), (False, 0.05), (True, 0.0)])
def test_approximate_imputation_std_is_within_the_documented_error(is_shuffled, noise):
    model, valid, dense, x = make_large_case(is_shuffled)
    expected = reference.krige(dense, model.mean.ravel()[valid], x.ravel()[valid], noise)[1]
    actual = model.impute(x, noise, return_std=True)[1].ravel()[valid]
    assert_std_within_documented_error(actual[expected > 0], expected[expected > 0])
    assert not actual[expected == 0].any()


@pytest.mark.slow
def test_approximate_std_deep_inside_a_wide_gap_of_a_smooth_field():
    rng = np.random.default_rng(0)
    X = gaussian_filter(rng.normal(size=(41, 44, 48)), (0, 3, 3), mode="wrap")
    X += 0.01 * X.std() * rng.normal(size=X.shape)
    density = gaussian_filter(rng.normal(size=(44, 48)), 3)
    X[40, density > np.quantile(density, 0.7)] = np.nan
    config = replace(SMALL_LIMITS, tile_cell_count=300, neighbor_count=600, max_probe_count=4)
    model = fit_with_config(X[:40], config)
    expected = reference.krige(model.to_dense(), model.mean.ravel(), X[40].ravel())[1]
    actual = model.impute(X[40], return_std=True)[1].ravel()
    assert_std_within_documented_error(actual[expected > 0], expected[expected > 0])


@pytest.mark.slow
def test_approximate_variance_between_cells_is_within_the_documented_error():
    model, valid, dense, _ = make_large_case(False)
    cells = np.random.default_rng(0).choice(np.arange(1440).reshape(36, 40)[:-1, :-1].ravel(), 600, replace=False)
    H = sum(scipy.sparse.eye_array(1440, format="csr")[cells + offset] for offset in (0, 1, 40, 41)) / 4
    values = np.ones(600)
    covariance = reference.condition(dense, np.zeros(len(dense)), H.toarray()[:, valid], values, 0.05)[1]
    actual = model.condition(values, 0.05, H).variance().ravel()[valid]
    assert_std_within_documented_error(np.sqrt(actual), np.sqrt(covariance.diagonal()))


@pytest.mark.slow
@pytest.mark.parametrize("amplitude", [1, 1000])
def test_default_rtol_keeps_the_error_under_one_percent_of_the_std(amplitude):
    model, valid, dense, x = make_large_case(False)
    x = model.mean + amplitude * (x - model.mean)
    expected, std = reference.krige(dense, model.mean.ravel()[valid], x.ravel()[valid])

    def compute_error(rtol):
        return np.max(np.abs(model.impute(x, rtol=rtol).ravel()[valid] - expected)[std > 0] / std[std > 0])

    assert compute_error(1e-10) < 1e-5 < compute_error(None) < 0.01 < compute_error(0.1)


def test_estimated_score_with_gaps_matches_the_exact_one():
    model, valid, dense, x = make_large_case(False)
    deviations = (x - model.mean).ravel()[valid]
    is_observed = ~np.isnan(deviations)
    expected = multivariate_normal(cov=dense[np.ix_(is_observed, is_observed)]).logpdf(deviations[is_observed])
    assert model.score(x) == pytest.approx(expected, abs=0.01 * is_observed.sum())


def test_masked_separable_fit_has_an_exact_logdet_above_the_dense_limit():
    X = make_smooth_fields(40, (3, 8, 9))
    X[:, :, :3, :3] = np.nan
    model = fit_with_config(X, SMALL_LIMITS, method="kronecker")
    valid = ~np.isnan(model.mean.ravel())
    expected = np.linalg.slogdet(model.to_dense()[np.ix_(valid, valid)]).logabsdet
    assert model.logdet(return_error=True) == pytest.approx((expected, 0))


def test_failed_iteration_is_replaced_by_a_factorization():
    X = make_smooth_fields(30, (2, 15, 20))
    config = Config(max_entries_per_value=1, fallback_iterations=2, max_iterations=2)
    model = fit_with_config(X, config, (1, 1))
    deviations = (X[0] - model.mean).ravel()
    expected = deviations @ np.linalg.solve(model.to_dense(), deviations)
    assert np.sum(model.whiten(X[0]) ** 2) == pytest.approx(expected, rel=1e-7)
    assert model.mahalanobis(X[0]) == pytest.approx(expected, rel=1e-7)
    with pytest.raises(tt.ConvergenceError):
        fit_with_config(X, replace(config, max_dense_size=0), (1, 1)).mahalanobis(X[0])


def test_neighbors_are_the_nearest_where_correlations_underflow():
    correlations = np.exp(-((np.subtract.outer(np.arange(400), np.arange(400)) / 10) ** 2) / 2)
    observation = Observation((1, 400, 1), np.r_[:100, 300:400])
    modes = [np.ones((1, 1)), correlations, np.ones((1, 1))]
    find_neighbors = _create_neighbor_search(modes, observation, Config(neighbor_count=20))
    assert_allclose(find_neighbors(np.arange(100, 200)), np.arange(80, 100))


def test_variances_from_one_observation_store_no_whole_table():
    rng = np.random.default_rng(0)
    shape = (4, 1, 600)
    term = SquaredTrainTerm((rng.normal(size=(8, 4, 4)), rng.normal(size=(8, 8, 1, 1)), rng.normal(size=(8, 600, 9))))
    covariance = Covariance({"train": WeightedTerm(1.0, term)}, np.ones(shape, bool))
    arguments = (covariance, Observation(shape, np.array([5])), Cholesky(np.eye(1)), covariance.support, None)
    compute_explained_variances(*arguments)  # Compiles the kernels.
    tracemalloc.start()
    compute_explained_variances(*arguments)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 8 * 64 * 600**2 / 10


def make_observations(name, sample, rng):
    """A sample (2, 22, 24) with more observed values than ``max_dense_size=600``."""
    density = {
        "scattered": rng.random(sample.shape),
        "clouds": gaussian_filter(rng.normal(size=sample.shape), (0, 3, 3)),
        "one half": np.indices(sample.shape)[2] + rng.random(sample.shape),
        "mostly one variable": np.indices(sample.shape)[0] + rng.random(sample.shape),
    }[name]
    return np.where(density <= np.sort(density, axis=None)[600], sample, np.nan)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "seed"), [("scattered", 0), ("clouds", 1), ("one half", 2), ("mostly one variable", 1), ("clouds", 2)]
)
def test_approximate_std_just_above_the_threshold_is_within_the_documented_error(pattern, seed):
    rng = np.random.default_rng(seed)
    shape = (2, 22, 24)
    units = np.array([1, 1e4])[:, None, None]
    smooth = 10 * gaussian_filter(rng.normal(size=(41, *shape)), (0, 0.6, 2, 2)) + 0.01 * rng.normal(size=(41, *shape))
    X = [smooth, make_local_fields(41, shape, seed), make_smooth_fields(41, shape, seed)][seed] * units
    config = Config(max_dense_size=600, max_exact_variance_size=600, tile_cell_count=100, neighbor_count=200)
    model = fit_with_config(X[:40], config)
    x = make_observations(pattern, X[40], rng)
    is_gap = np.isnan(x).ravel()
    correlations = model.to_dense() / np.outer(*[np.broadcast_to(units, shape)] * 2)
    expected = reference.krige(correlations, (model.mean / units).ravel(), (x / units).ravel())[1]
    actual = (model.impute(x, return_std=True)[1] / units).ravel()
    assert_std_within_documented_error(actual[is_gap], expected[is_gap])


def test_more_observations_than_cells_are_conditioned_on_exactly():
    rng = np.random.default_rng(0)
    model = fit_with_config(make_local_fields(40, (1, 7, 8)), SMALL_LIMITS)
    H = scipy.sparse.random_array((500, 56), density=0.05, rng=rng, format="csr")
    values = rng.normal(size=500)
    posterior = model.condition(values, 0.1, H)
    mean, covariance = reference.condition(model.to_dense(), model.mean.ravel(), H.toarray(), values, 0.1)
    assert_allclose(posterior.mean.ravel(), mean, atol=1e-8)
    assert_allclose(posterior.variance().ravel(), covariance.diagonal(), rtol=1e-6)


@pytest.mark.parametrize("options", [{"fallback_iterations": 3}, {"sparse_factor_row_count": 1}], ids=str)
def test_slow_solve_uses_the_sparse_factor(options):
    rng = np.random.default_rng(0)
    X = 10 * gaussian_filter(rng.normal(size=(31, 24, 26)), (0, 3, 3)) + 1e-3 * rng.normal(size=(31, 24, 26))
    model = fit_with_config(X[:30], Config(max_dense_size=100, max_iterations=200, **options))
    x = np.where(gaussian_filter(rng.normal(size=(24, 26)), 2) > 0.1, np.nan, X[30])
    expected, std = reference.krige(model.to_dense(), model.mean.ravel(), x.ravel())
    assert np.all(np.abs(model.impute(x).ravel() - expected) <= 0.01 * std + 1e-9)
