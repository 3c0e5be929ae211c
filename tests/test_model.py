"""Every operation against dense algebra on ``to_dense()``, with each solver."""

import pickle
import tracemalloc
from functools import cache

import numpy as np
import pytest
import reference
import xarray as xr
from examples import (
    DIMS,
    ITERATIVE_CONFIG,
    add_gaps,
    fit_with_config,
    make_canceling_fields,
    make_complex_fields,
    make_data_array,
    make_smooth_fields,
)
from numpy.testing import assert_allclose, assert_array_equal
from reference import compute_relative_error
from scipy.stats import multivariate_normal

import ttcov_nb as tt
from ttcov_nb.config import Config

SHAPE = (3, 5, 7)
SOLVER_CONFIGS = {
    "dense": Config(),
    "iterative": ITERATIVE_CONFIG,
}


def add_land(X):
    X = X.copy()
    X[:, :, :2, :3] = X[:, :, 4] = np.nan
    return X


def add_scattered_mask(X):
    return np.where(np.random.default_rng(0).random(SHAPE) < 0.15, np.nan, X)


def make_nearly_independent_samples():
    return make_smooth_fields(9, SHAPE, seed=1) + 3 * np.random.default_rng(0).normal(size=(9, *SHAPE))


# For each name: a function that returns the samples, the ranks and the method.
CASES = {
    "default": (lambda: make_smooth_fields(40, SHAPE), "auto", "regularized"),
    "many samples": (lambda: make_smooth_fields(600, SHAPE), "auto", "regularized"),
    "land": (lambda: add_land(make_smooth_fields(40, SHAPE)), "auto", "regularized"),
    "scattered mask": (lambda: add_scattered_mask(make_smooth_fields(40, SHAPE)), "auto", "regularized"),
    "local": (lambda: make_canceling_fields(12, SHAPE), "auto", "regularized"),
    "independent": (make_nearly_independent_samples, "auto", "regularized"),
    "kronecker": (lambda: make_smooth_fields(40, SHAPE), "auto", "kronecker"),
    "hardtth": (lambda: tt.simulate.tensor_train(3000, SHAPE, (3, 3), seed=0).samples, (3, 3), "hardtth"),
    "hardtth, land": (lambda: add_land(tt.simulate.kronecker(900, SHAPE, seed=0).samples), (2, 2), "hardtth"),
}


@cache
def fit_and_pickle(name, solver_name):
    make_samples, ranks, method = CASES[name]
    return pickle.dumps(fit_with_config(make_samples(), SOLVER_CONFIGS[solver_name], ranks, method))


def load_model(name, solver_name="dense"):
    """A model with empty caches."""
    return pickle.loads(fit_and_pickle(name, solver_name))


@pytest.fixture
def solver_name():
    """Tests override it with `with_each_solver`."""
    return "dense"


with_each_solver = pytest.mark.parametrize("solver_name", SOLVER_CONFIGS)


@pytest.fixture(params=CASES)
def case(request, solver_name):
    """A model, its valid cells, its dense matrix and mean on them, and new samples."""
    model = load_model(request.param, solver_name)
    valid = ~np.isnan(model.mean.ravel())
    dense = model.to_dense()[np.ix_(valid, valid)]
    mean = model.mean.ravel()[valid]
    x = np.full((6, valid.size), np.nan)
    x[:, valid] = np.random.default_rng(0).multivariate_normal(mean, dense, 6)
    return model, valid, dense, mean, x.reshape(6, *SHAPE)


def select_valid(valid, values):
    """The valid cells of an output, which must be NaN at the others."""
    flat = values.reshape(-1, valid.size)
    assert np.isnan(flat[:, ~valid]).all()
    return flat[:, valid]


def add_structured_gaps(x):
    x = x.copy()
    x[0, 1], x[1, 0, 2, 3], x[2, 0, 2, 3], x[3, :, 2:], x[4, 2, 3, 4:] = (np.nan,) * 5
    return x


@pytest.mark.slow
def test_operations_without_an_inverse(case):
    model, valid, dense, _, x = case
    assert_allclose(dense, dense.T, atol=1e-12 * dense.max())
    assert_allclose(select_valid(valid, model.variance())[0], dense.diagonal(), rtol=1e-9)
    assert compute_relative_error(select_valid(valid, model.matvec(x)), select_valid(valid, x) @ dense) < 1e-10
    cell = int(valid[: np.ravel_multi_index((1, 3, 4), SHAPE)].sum())
    assert compute_relative_error(select_valid(valid, model.covariance_with((1, 3, 4))), dense[cell]) < 1e-10
    expected = dense[cell] / np.sqrt(dense.diagonal() * dense[cell, cell])
    assert compute_relative_error(select_valid(valid, model.correlation_with((1, -2, 4))), expected) < 1e-9
    columns = np.nan_to_num(x.reshape(6, -1).T)
    assert compute_relative_error((model.as_linear_operator() @ columns)[valid], dense @ columns[valid]) < 1e-10
    assert (
        compute_relative_error((model.as_linear_operator().H @ columns[:, 0])[valid], dense @ columns[valid, 0]) < 1e-10
    )


@pytest.mark.slow
def test_eofs(case):
    model, valid, dense, _, _ = case
    weights = np.linspace(0.5, 1, 5)[:, None]
    scale = np.broadcast_to(weights, SHAPE).ravel()[valid]
    values, vectors = np.linalg.eigh(dense * np.outer(scale, scale))
    patterns, variances, shares = model.eofs(3, weights=weights)
    assert_allclose(variances, values[:-4:-1], rtol=1e-8)
    assert_allclose(shares, values[:-4:-1] / values.sum(), rtol=1e-8)
    for pattern, vector in zip(select_valid(valid, patterns), vectors.T[::-1]):
        assert_allclose(pattern, vector * np.sign(vector[np.abs(vector).argmax()]), atol=1e-7)


@pytest.mark.slow
@with_each_solver
def test_solve_distances_and_likelihood(case, solver_name):
    model, valid, dense, mean, x = case
    rows = select_valid(valid, x)
    assert compute_relative_error(select_valid(valid, model.solve(x)), np.linalg.solve(dense, rows.T).T) < 1e-7
    distances = np.sum((rows - mean) * np.linalg.solve(dense, (rows - mean).T).T, axis=1)
    assert_allclose(model.mahalanobis(x), distances, rtol=1e-7)
    value, error = model.logdet(return_error=True)
    assert error < 0.03 * len(dense) and (error == 0 or solver_name != "dense")
    assert value == pytest.approx(np.linalg.slogdet(dense)[1], rel=1e-9, abs=4 * error)
    expected = multivariate_normal(mean, dense).logpdf(rows).mean()
    assert model.score(x) == pytest.approx(expected, rel=1e-7, abs=2 * error)


@pytest.mark.slow
@with_each_solver
def test_whitening_makes_the_covariance_the_identity(case):
    model, valid, dense, mean, _ = case
    roots = np.zeros((len(dense), valid.size))
    roots[:, valid] = mean + np.linalg.cholesky(dense).T
    whitened = select_valid(valid, model.whiten(roots.reshape(-1, *SHAPE)))
    assert_allclose(whitened.T @ whitened, np.eye(len(dense)), atol=1e-7)


@pytest.mark.parametrize("name", CASES)
def test_whitening_is_independent_of_the_solver(name):
    x = make_smooth_fields(2, SHAPE, seed=3)
    assert_allclose(load_model(name, "iterative").whiten(x), load_model(name).whiten(x), atol=1e-7)


@pytest.mark.slow
def test_whitening_with_gaps_is_exact_on_the_observed_cells(case):
    model, valid, dense, mean, _ = case
    is_observed = np.arange(len(dense)) % 5 > 0
    roots = np.full((is_observed.sum(), valid.size), np.nan)
    roots[:, np.flatnonzero(valid)[is_observed]] = (
        mean[is_observed] + np.linalg.cholesky(dense[np.ix_(is_observed, is_observed)]).T
    )
    whitened = select_valid(valid, model.whiten(roots.reshape(-1, *SHAPE)))
    assert np.isnan(whitened[:, ~is_observed]).all()
    assert_allclose(whitened[:, is_observed].T @ whitened[:, is_observed], np.eye(is_observed.sum()), atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.0, 0.3])
@with_each_solver
def test_impute_is_kriging(case, noise):
    model, valid, dense, mean, x = case
    x = add_structured_gaps(x)
    before = x.copy()
    filled, std = model.impute(x, noise=noise, return_std=True)
    expected = np.array([reference.krige(dense, mean, row, noise) for row in select_valid(valid, x)])
    assert compute_relative_error(select_valid(valid, filled), expected[:, 0]) < 1e-7
    assert compute_relative_error(select_valid(valid, std), expected[:, 1]) < 1e-7
    assert_array_equal(filled[~np.isnan(x)], x[~np.isnan(x)])
    assert_array_equal(x, before)


@pytest.mark.slow
def test_kriging_converges_after_an_outlying_sample():
    X = tt.simulate.tensor_train(60, (8, 14, 14), (3, 3), seed=0).samples
    X[3] *= 100
    model = fit_with_config(X, SOLVER_CONFIGS["iterative"], (2, 2))
    x = np.where(np.random.default_rng(2).random(X.shape[1:]) < 0.1, np.nan, X[0])
    expected = reference.krige(model.to_dense(), model.mean.ravel(), x.ravel(), 0.0)[0]
    assert compute_relative_error(model.impute(x).ravel(), expected) < 1e-7


@pytest.mark.slow
def test_gaps_are_marginalized_out_of_scores(case):
    model, valid, dense, mean, x = case
    x = add_structured_gaps(x)
    densities = []
    distances = []
    for row in select_valid(valid, x):
        is_observed = ~np.isnan(row)
        block = dense[np.ix_(is_observed, is_observed)]
        deviation = (row - mean)[is_observed]
        densities.append(multivariate_normal(cov=block).logpdf(deviation))
        distances.append(deviation @ np.linalg.solve(block, deviation))
    assert_allclose(model.mahalanobis(x), distances, rtol=1e-7)
    assert model.score(np.concatenate([x, np.nan * x[:1]])) == pytest.approx(np.mean(densities), rel=1e-7)
    assert model.score(x[0]) == pytest.approx(densities[0], rel=1e-7)
    assert_allclose(model.impute(np.nan * x[0]), model.mean)


@pytest.mark.slow
@with_each_solver
def test_draws_have_the_model_covariance(case):
    """The dense solver draws from a dense root, and the iterative one from the structured root."""
    model, valid, dense, mean, _ = case
    draws = select_valid(valid, model.sample(3000, seed=1))
    whitened = np.linalg.solve(np.linalg.cholesky(dense), (draws - mean).T)
    eigenvalues = np.linalg.eigvalsh(whitened @ whitened.T / 3000)
    assert eigenvalues[0] > 0.65 and eigenvalues[-1] < 1.45  # The Marchenko-Pastur limits are 0.66 and 1.41.
    assert_array_equal(model.sample(2, seed=5), model.sample(2, seed=5))


def test_batch_axes_are_kept():
    model = load_model("default")
    x = make_smooth_fields(6, SHAPE).reshape(2, 3, *SHAPE)
    assert model.whiten(x).shape == x.shape
    assert model.mahalanobis(x).shape == (2, 3)
    assert model.mahalanobis(x[0, 0]) == pytest.approx(model.mahalanobis(x)[0, 0])
    assert model.solve(x[:0]).shape == (0, 3, *SHAPE)


@pytest.mark.parametrize("operation", ["solve", "score", "mahalanobis", "whiten", "impute", "logdet", "sample"])
@with_each_solver
def test_indefinite_estimate_raises(operation, solver_name):
    X = make_smooth_fields(8, SHAPE)
    model = fit_with_config(X, SOLVER_CONFIGS[solver_name], (4, 4), "hardtth")
    smallest = np.linalg.eigvalsh(model.to_dense())[0]
    assert smallest < 0
    with pytest.raises(tt.NotPositiveDefiniteError, match=rf"{smallest:.4g}.*regularized"):
        getattr(model, operation)(*{"logdet": (), "sample": (2,)}.get(operation, (X,)))


def test_singular_estimate_raises():
    X = make_smooth_fields(8, (2, 3, 2))
    with pytest.raises(tt.NotPositiveDefiniteError):
        tt.fit(X, (4, 4), "hardtth").solve(X)


def test_iteration_limit_raises_convergence_error():
    config = Config(max_dense_size=0, max_iterations=3)
    model = fit_with_config(make_smooth_fields(40, SHAPE), config)
    for operation in (model.solve, model.whiten):
        with pytest.raises(tt.ConvergenceError, match="max_iterations=3"):
            operation(np.ones(SHAPE))


def test_a_model_is_immutable():
    model = load_model("hardtth")
    before = model.to_dense(), model.variance(), model.mean
    for output in (*model.factors, model.mean, model.variance(), model.to_dense()):
        output[...] = 0
    with pytest.raises(AttributeError):
        model.ranks = (1, 1)
    for actual, expected in zip((model.to_dense(), model.variance(), model.mean), before):
        assert actual.any()
        assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, x: model.solve(x[..., :5]), "must end in"),
        (lambda model, x: model.matvec(add_structured_gaps(x)), "impute"),
        (lambda model, x: model.score(np.inf * x), "infinite"),
        (lambda model, x: model.score(np.nan * x), "nothing to score"),
        (lambda model, x: model.covariance_with((0, 0, 0)), "no data"),
        (lambda model, x: model.covariance_with((0, 9, 0)), "within the shape"),
        (lambda model, x: model.impute(x, noise=-1), "not negative"),
        (lambda model, x: model.eofs(1000), "66"),
        (lambda model, x: model.eofs(2, weights=np.ones(8)), "broadcast"),
        (lambda model, x: model.sample(0), "at least 1"),
        (lambda model, x: model.solve(x, rtol=0), "rtol must be .* got 0"),
        (lambda model, x: model.impute(x, rtol=np.nan), "rtol must be .* got nan"),
        (lambda model, x: model.condition(x, rtol="1e-3"), "rtol must be .* got '1e-3'"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(load_model("land"), make_smooth_fields(6, SHAPE))


@pytest.mark.slow
@with_each_solver
@pytest.mark.parametrize("defect", ["none", "land", "lost rank"])
def test_complex_operations_match_dense_algebra(defect, solver_name):
    samples = make_complex_fields(40)
    if defect == "land":
        samples[:, :, :2, :3] = np.nan
    if defect == "lost rank":
        samples[..., 0] = 1j * samples[..., 1] - samples[..., 2]
    model = fit_with_config(samples[:35], SOLVER_CONFIGS[solver_name])
    x = samples[35:]
    valid = ~np.isnan(model.mean.ravel())
    C = model.to_dense()[np.ix_(valid, valid)]
    rows = select_valid(valid, x - model.mean)
    null_count = 14 if defect == "lost rank" else 0
    values = np.linalg.eigvalsh(C)[null_count:]
    inverse = np.linalg.pinv(C, 1e-11, hermitian=True)
    assert_allclose(C, C.conj().T, atol=1e-12)
    assert_allclose(model.variance().ravel()[valid], C.diagonal().real)
    assert compute_relative_error(select_valid(valid, model.matvec(x - model.mean)), rows @ C.T) < 1e-10
    assert compute_relative_error(select_valid(valid, model.solve(x - model.mean)), rows @ inverse.T) < 1e-7
    distances = np.sum(rows.conj() * (rows @ inverse.T), axis=1).real
    logdet, error = model.logdet(return_error=True)
    assert logdet == pytest.approx(np.log(values).sum(), rel=1e-8, abs=4 * error)
    assert_allclose(model.score_samples(x), -distances - logdet - len(values) * np.log(np.pi), rtol=1e-7)
    assert_allclose(np.nansum(np.abs(model.whiten(x)) ** 2, axis=(1, 2, 3)), distances, rtol=1e-7)
    assert_allclose(model.eofs(3).variances, values[:-4:-1])
    gappy = add_gaps(x, 0.05)
    assert_allclose(np.nansum(np.abs(model.whiten(gappy)) ** 2, axis=(1, 2, 3)), model.mahalanobis(gappy), rtol=1e-6)
    if defect != "lost rank":
        expected_results = reference.krige(C, model.mean.ravel()[valid], gappy[0].ravel()[valid])
        for actual, expected in zip(model.impute(gappy, return_std=True), expected_results):
            assert compute_relative_error(actual[0].ravel()[valid], expected) < 1e-7


@pytest.mark.parametrize("seed", range(12))
def test_singular_paper_estimate_raises(seed):
    X = np.random.default_rng(seed).normal(size=(150, 3, 3, 4)).cumsum(1).cumsum(3)
    X -= X.mean(axis=2, keepdims=True)
    with pytest.raises(tt.NotPositiveDefiniteError):
        tt.fit(X, 1, "hardtth").solve(X[0])


@pytest.mark.slow
@with_each_solver
@pytest.mark.parametrize("method", ["regularized", "kronecker"])
@pytest.mark.parametrize("is_masked", [False, True])
def test_rank_deficient_mode_gives_the_pseudo_inverse(method, is_masked, solver_name):
    complete = make_smooth_fields(80, (3, 5, 4))
    complete -= complete.mean(axis=2, keepdims=True)
    X = complete.copy()
    if is_masked:
        X[:, 0, :, 0] = np.nan
    model = fit_with_config(X, SOLVER_CONFIGS[solver_name], method=method)
    valid = ~np.isnan(model.mean.ravel())
    dense = model.to_dense()[np.ix_(valid, valid)]
    null_count = 11 if is_masked else 12
    logdet, error = model.logdet(return_error=True)
    assert logdet == pytest.approx(np.log(np.linalg.eigvalsh(dense)[null_count:]).sum(), abs=4 * error + 1e-6)

    x = complete[:5] + 0.01 * np.random.default_rng(0).normal(size=complete[:5].shape)
    expected = x.reshape(5, -1)[:, valid] @ np.linalg.pinv(dense, 1e-11, hermitian=True)
    assert compute_relative_error(select_valid(valid, model.solve(x)), expected) < 1e-7
    assert_allclose(np.nansum(model.whiten(x) ** 2, axis=(1, 2, 3)), model.mahalanobis(x), rtol=1e-7)
    gappy = complete[:5].copy()
    gappy[:, 1, 0, 2] = np.nan
    assert_allclose(model.impute(gappy), complete[:5], atol=1e-5)
    assert np.isfinite(model.score(gappy))
    noisy_expected = reference.krige(dense, model.mean.ravel()[valid], gappy[0].ravel()[valid], 0.1)[0]
    assert compute_relative_error(model.impute(gappy[0], noise=0.1).ravel()[valid], noisy_expected) < 1e-7


@pytest.mark.slow
@with_each_solver
@pytest.mark.parametrize("extreme_value", [1e4, 1e9, 1e30])
def test_extreme_value_leaves_operations_exact(extreme_value, solver_name):
    X = make_smooth_fields(100, SHAPE)
    X[3, 1, 2, 3] = extreme_value
    model = fit_with_config(X, SOLVER_CONFIGS[solver_name])
    dense = model.to_dense()
    assert dense.max() > extreme_value**2 / 200
    std = np.sqrt(dense.diagonal())
    correlation_root = np.linalg.cholesky(dense / std / std[:, None])
    root = std[:, None] * correlation_root

    whitened = model.whiten(model.mean + root.T.reshape(-1, *SHAPE)).reshape(len(root), -1)
    assert_allclose(whitened.T @ whitened, np.eye(len(root)), atol=1e-6)
    logdet, error = model.logdet(return_error=True)
    assert logdet == pytest.approx(2 * np.log(root.diagonal()).sum(), abs=4 * error + 1e-7)
    assert error < 2
    standardized = (X[:5] - model.mean).reshape(5, -1) / std
    expected = np.linalg.solve(correlation_root, standardized.T)
    assert_allclose(model.mahalanobis(X[:5]), np.sum(expected**2, axis=0), rtol=1e-7)
    solution = model.solve(X[:5] - model.mean).reshape(5, -1) * std
    assert compute_relative_error(solution, np.linalg.solve(correlation_root.T, expected).T) < 1e-7


@pytest.mark.slow
def test_large_model_needs_no_dense_matrix(request):
    X, truth = tt.simulate.tensor_train(20, (30, 30, 40), (2, 2), seed=0)
    X[:, :, :3, :4] = np.nan
    tracemalloc.start()
    model = tt.fit(X, (2, 2), progress=False)
    fit_peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.reset_peak()
    x = model.sample(1, seed=0)
    valid = ~np.isnan(x)
    assert compute_relative_error(model.matvec(model.solve(x))[valid], x[valid]) < 1e-8
    assert np.nansum(model.whiten(x) ** 2) == pytest.approx(model.mahalanobis(x)[0], rel=1e-7)
    assert model.mahalanobis(x)[0] == pytest.approx(valid.sum(), rel=0.04)
    assert 0 < model.logdet(return_error=True).standard_error < 1e-3 * valid.sum()
    gappy = np.where(np.arange(30)[:, None, None] == 3, np.nan, x)
    gradient = model.solve(model.impute(gappy, rtol=1e-10) - model.mean)
    assert np.nanmax(np.abs(gradient[:, 3])) < 1e-6 * np.nanmax(model.solve(x))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 * X.nbytes  # The dense matrix would be 1,800 times the data.
    assert fit_peak < 32 * X.nbytes
    request.applymarker(pytest.mark.xfail(strict=True, reason="the variances have a relative error of 0.15"))
    assert compute_relative_error(model.variance()[valid[0]], truth.variance()[valid[0]]) < 0.1


def test_indices_take_the_weights_of_their_regions_alone():
    data = make_data_array(make_smooth_fields(30, (2, 4, 5)))
    model = data.ttcov.fit(DIMS, method="kronecker")
    weights = xr.DataArray(np.random.default_rng(0).random((3, 2, 4, 5)), data[:3].coords).rename(time="index")
    region = weights.where(weights > 0.2).isel(lat=[2, 0])
    vectors = region.reindex_like(weights).fillna(0).values.reshape(3, -1)
    dense = model.to_dense().values.reshape(40, 40)
    variances = np.vecdot(vectors, vectors @ dense)

    assert_allclose(model.variance_of(region), variances)
    assert_allclose(model.covariance_with(region).values.reshape(3, -1), vectors @ dense)
    expected = dense @ vectors[0] / np.sqrt(dense.diagonal() * variances[0])
    assert_allclose(model.correlation_with(region[0]).values.ravel(), expected)
