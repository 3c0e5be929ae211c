"""The weight search, against SciPy's constrained optimizer."""

import numpy as np
import pytest
from examples import add_clouds, add_gaps, make_local_fields
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import LinearConstraint, approx_fprime, minimize

import ttcov_nb as tt
from ttcov_nb.config import Config
from ttcov_nb.estimation.default.likelihood import Box, compute_score, evaluate_objective
from ttcov_nb.estimation.default.weights import Constraints, optimize_weights

LAGS = np.abs(np.subtract.outer(np.arange(12), np.arange(12)))
TERMS = np.array([np.eye(12), np.ones((12, 12)), 0.8**LAGS])  # Each has unit variances.
TRUE_WEIGHTS = np.array([0.3, 0.0, 2.0])
PRECISE_CONFIG = Config(deviance_tolerance=1e-6)


def draw_test_samples(gap_fraction):
    rng = np.random.default_rng(0)
    return add_gaps(rng.multivariate_normal(np.zeros(12), np.tensordot(TRUE_WEIGHTS, TERMS, 1), 300), gap_fraction)


def create_box(terms, test):
    cell_count = test.shape[1]
    return Box(terms, test, np.ones(len(test)), np.array([1e-9, 1e9]), np.zeros(cell_count))


def compute_deviance(weights, test):
    """A gap is replaced by an independent zero of unit variance, which adds nothing to the deviance."""
    is_observed = ~np.isnan(test)
    is_observed_pair = is_observed[:, :, None] & is_observed[:, None, :]
    matrices = np.where(is_observed_pair, np.tensordot(weights, TERMS, 1), np.eye(12))
    columns = np.nan_to_num(test)[:, :, None]
    distance = np.sum(columns * np.linalg.solve(matrices, columns))
    return (np.linalg.slogdet(matrices).logabsdet.sum() + distance) / is_observed.sum()


@pytest.mark.parametrize("gap_fraction", [0, 0.2])
def test_deviance_and_gradient_match_dense_likelihood(gap_fraction):
    test = draw_test_samples(gap_fraction)
    weights = np.array([0.5, 0.2, 1.0])
    objective = evaluate_objective([create_box(TERMS, test)], weights)
    assert objective.deviance == pytest.approx(compute_deviance(weights, test))
    assert objective.gradient == pytest.approx(approx_fprime(weights, compute_deviance, 1e-7, test), abs=1e-5)


@pytest.mark.parametrize("gap_fraction", [0, 0.2])
@pytest.mark.parametrize(("ratio_range", "active_bound"), [((0.1, 9), None), ((0.75, 1.25), 1.25), ((4, 5), 4)])
def test_weights_match_constrained_optimizer(gap_fraction, ratio_range, active_bound):
    test = draw_test_samples(gap_fraction)
    boxes = [create_box(TERMS, test)]
    initial_weights = np.full(3, np.mean(ratio_range) / 3)
    constraints = Constraints(np.ones(3, bool), np.zeros(3), np.ones(3), ratio_range)
    weights = optimize_weights(boxes, initial_weights, constraints, PRECISE_CONFIG)
    expected = minimize(
        compute_deviance,
        initial_weights,
        args=(test,),
        method="SLSQP",
        bounds=[(1e-6, 9)] * 3,
        constraints=LinearConstraint(np.ones(3), *ratio_range),
        tol=1e-9,
    )
    assert expected.success
    deviance = compute_deviance(weights, test)
    assert compute_score(boxes, weights).deviance == pytest.approx(deviance)
    assert deviance == pytest.approx(expected.fun, abs=1e-3)
    if active_bound is None:
        assert weights[1] == 0
    else:
        assert weights.sum() == pytest.approx(active_bound, rel=1e-4)


def test_fixed_weight_and_lower_bound_are_respected():
    boxes = [create_box(TERMS, draw_test_samples(0))]
    constraints = Constraints(np.array([False, True, True]), np.array([0, 0.4, 0]), np.ones(3), (0.1, 9))
    weights = optimize_weights(boxes, np.ones(3), constraints, PRECISE_CONFIG)
    assert weights[:2] == pytest.approx([1, 0.4])


@given(
    term_ranks=st.lists(st.integers(0, 8), min_size=1, max_size=5),
    is_duplicated=st.booleans(),
    test_scale=st.sampled_from([0, 1e-12, 1, 1e12]),
    gap_fraction=st.sampled_from([0, 0.8]),
    seed=st.integers(0, 1000),
)
def test_singular_terms_give_finite_weights(term_ranks, is_duplicated, test_scale, gap_fraction, seed):
    rng = np.random.default_rng(seed)
    roots = [rng.normal(size=(8, rank)) for rank in term_ranks]
    terms = np.array([np.ones((8, 8))] + [root @ root.T for root in roots])
    if is_duplicated:
        terms = np.concatenate([terms, terms])
    test = add_gaps(test_scale * rng.normal(size=(10, 8)), gap_fraction, seed)
    ratios = np.trace(terms, axis1=1, axis2=2) / 8
    constraints = Constraints(np.ones(len(terms), bool), np.zeros(len(terms)), ratios, (0.75, 1.25))
    initial_weights = np.ones(len(terms)) / ratios.sum()
    weights = optimize_weights([create_box(terms, test)], initial_weights, constraints, Config())
    assert np.isfinite(weights).all()
    assert weights.min() >= 0


def make_ill_conditioned_samples(name):
    X = make_local_fields(16, (2, 4, 7), noise=0)
    match name:
        case "mostly missing":
            return add_clouds(X, 0.85)
        case "quantized with gaps":
            return add_clouds(np.maximum(X - 0.5, 0).round(), 0.5)
        case "rank one":
            return X[:, :1, :1, :1] * X[0]
        case "rank two with gaps":
            return add_gaps(np.tensordot(X[:, :, 0, 0], X[:2], 1), 0.3)
        case "constant until last fold":
            X[:13] = X[0]
            return X
        case "exponential growth":
            return X * 10.0 ** np.arange(16)[:, None, None, None]
        case "disjoint observations":
            X[:8, 0] = np.nan
            X[8:, 1] = np.nan
            return X


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "mostly missing",
        "quantized with gaps",
        "rank one",
        "rank two with gaps",
        "constant until last fold",
        "exponential growth",
        "disjoint observations",
    ],
)
def test_ill_conditioned_samples_give_positive_definite_estimate(name):
    X = make_ill_conditioned_samples(name)
    model = tt.fit(X)
    assert np.isfinite(list(model.diagnostics.choices.values())).all()
    assert model.diagnostics.smallest_eigenvalue > 0
    assert np.isfinite(model.score(X))
    assert np.isfinite(model.diagnostics.held_out_distances).all()
