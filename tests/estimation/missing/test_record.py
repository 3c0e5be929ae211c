"""The record engine, against dense conditioning of the whole record."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag
from scipy.sparse import csr_array

from ttcov_nb.config import DEFAULT_CONFIG
from ttcov_nb.estimation.missing.record import RecordConditional, RecordModel, SparseFactor, Timeline

CELL_COUNT = 7
TIMES = np.array([0, 1, 2, 2.5, 6, 7, 8, 9, 11])
FOLDS = np.repeat([0, 1], [4, 5])
AUTOCORRELATIONS = np.array([0.9, 0.4])  # of the first four cells, and of the others
CONFIG = replace(DEFAULT_CONFIG, record_draw_tolerance=1e-10, variance_draw_count=1500)


@pytest.fixture(scope="module", params=[0, 1], ids=["known mean", "unknown mean"])
def problem(request):
    """The engine's conditional distribution, and the dense covariance of the flat record."""
    rng = np.random.default_rng(0)
    roots = np.tril(rng.normal(scale=0.4, size=(2, CELL_COUNT, CELL_COUNT)), -1) + np.eye(CELL_COUNT)
    regressors = np.ones((len(TIMES), request.param))
    lags = np.abs(TIMES[:, None] - TIMES)
    innovation_covariance = sum(
        np.kron(autocorrelation**lags + 1e3 * regressors @ regressors.T, np.diag(unit_vector))
        for autocorrelation, unit_vector in zip(AUTOCORRELATIONS.repeat([4, 3]), np.eye(CELL_COUNT))
    )
    root = block_diag(*roots[FOLDS])

    factors = [SparseFactor.from_matrix(csr_array(np.tril(np.linalg.inv(x))), np.dtype(float)) for x in roots]
    cells = np.arange(CELL_COUNT)
    model = RecordModel(cells, np.zeros((1, 1, CELL_COUNT, 1)), np.ones(CELL_COUNT), factors, AUTOCORRELATIONS)
    is_gap = rng.random((len(TIMES), CELL_COUNT)) < 0.4
    is_gap[5] = True
    conditional = RecordConditional(model, Timeline(TIMES, FOLDS, 0 * FOLDS, regressors), is_gap, CONFIG)
    return conditional, root @ innovation_covariance @ root.T


def condition_densely(covariance, is_gap):
    """The regression of the gaps on the observed values, and their conditional covariance."""
    gaps, observed = np.flatnonzero(is_gap), np.flatnonzero(~is_gap)
    cross = covariance[np.ix_(observed, gaps)]
    regression = np.linalg.solve(covariance[np.ix_(observed, observed)], cross).T
    return regression, covariance[np.ix_(gaps, gaps)] - regression @ cross


def test_mean_matches_dense_conditioning(problem):
    conditional, covariance = problem
    is_gap = conditional.is_gap
    record = np.random.default_rng(1).normal(size=is_gap.shape)
    regression, _ = condition_densely(covariance, is_gap)

    assert_allclose(conditional.compute_mean(record, 1e-10)[is_gap], regression @ record[~is_gap], atol=1e-7)


def test_draws_have_the_conditional_covariance(problem):
    conditional, covariance = problem
    is_gap = conditional.is_gap
    root = np.array([conditional.draw_error(noise.reshape(is_gap.shape))[is_gap] for noise in np.eye(is_gap.size)])

    assert_allclose(root.T @ root, condition_densely(covariance, is_gap)[1], atol=0.01)


@pytest.mark.slow
def test_variances_converge_to_the_conditional_ones(problem):
    conditional, covariance = problem
    is_gap = conditional.is_gap
    variances = conditional.estimate_variances(lambda seed: np.random.default_rng(seed).normal(size=is_gap.shape))

    assert_allclose(variances[is_gap], condition_densely(covariance, is_gap)[1].diagonal(), rtol=0.1)
