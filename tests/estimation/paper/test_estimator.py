"""The selection of ranks and penalties for the paper's estimators."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from reference import compute_relative_error

import ttcov_nb as tt
from ttcov_nb.data.samples import Samples
from ttcov_nb.decomposition.backend import MomentBackend
from ttcov_nb.estimation.options import Options
from ttcov_nb.estimation.paper.estimator import PaperEstimators
from ttcov_nb.estimation.paper.selection import descend_grid


def test_selected_prls_penalties_are_near_optimal():
    X, truth = tt.simulate.tensor_train(600, (5, 5, 5), (3, 3), seed=0)
    expected = truth.to_dense()
    model = tt.fit(X, method="prls")
    first_penalty = model.diagnostics.choices["penalty"][0]
    grid = [(first_penalty * a, first_penalty * b) for a in (0.25, 0.5, 1, 2) for b in (0, 0.1, 0.5)]
    errors = [compute_relative_error(tt.fit(X, method="prls", penalty=pair).to_dense(), expected) for pair in grid]
    assert compute_relative_error(model.to_dense(), expected) < 1.1 * min(errors)


@pytest.mark.parametrize("rule", ["auto", "threshold"])
def test_rank_rules_select_true_ranks(rule):
    X = tt.simulate.tensor_train(30000, (4, 4, 5), (2, 3), seed=0).samples
    assert tt.fit(X, rule, "hardtth").ranks == (2, 3)
    assert tt.fit_covariance(reference.compute_sample_covariance(X), (4, 4, 5), rule, n_samples=len(X)).ranks == (2, 3)


@pytest.mark.parametrize("rule", ["auto", "threshold"])
def test_rank_rules_select_true_ranks_of_complex_samples(rule):
    truth = tt.simulate.tensor_train(0, (4, 3, 5), (2, 3), seed=0, dtype=complex).truth
    assert tt.fit(truth.sample(5000, seed=0), rule, "hardtth").ranks == (2, 3)


def test_noise_level_rule_needs_no_sample_count():
    X, truth = tt.simulate.tensor_train(5000, (5, 6, 5), (3, 4), seed=0)
    assert tt.fit_covariance(reference.compute_sample_covariance(X), (5, 6, 5)).ranks == (3, 4)
    assert tt.fit_covariance(truth.to_dense(), (5, 6, 5)).ranks == (3, 4)


@pytest.mark.parametrize("tolerance", [0.5, 0.2, 0.05, 1e-6])
def test_tolerance_rule_selects_low_sufficient_ranks(tolerance):
    X = tt.simulate.tensor_train(400, (4, 3, 6), (3, 3), seed=0).samples
    S = reference.compute_sample_covariance(X)
    model = tt.fit(X, tolerance, "hardtth")
    assert compute_relative_error(model.to_dense(), S) <= tolerance
    lower_ranks = tuple(rank * 2 // 3 for rank in model.ranks)
    if min(lower_ranks) > 0:
        assert compute_relative_error(tt.fit(X, lower_ranks, "hardtth").to_dense(), S) > tolerance


def test_effective_rank_of_flat_spectrum_is_its_length():
    factors = np.array([np.diag(row) for row in np.eye(4)[:3]])
    S = reference.compute_dense_train(factors, np.eye(3)[:, :, None, None] * np.eye(2), factors)
    assert tt.fit_covariance(S, (4, 2, 4), "effective").ranks == (3, 3)


@pytest.mark.parametrize(("method", "penalty"), [("hardtth", None), ("tucker_hooi", None), ("prls", 50.0)])
def test_given_ranks_or_penalties_select_nothing(method, penalty):
    def fail(*arguments):
        pytest.fail("the fit started a selection")

    X = tt.simulate.tensor_train(100, (3, 4, 5), (2, 2), seed=0).samples
    estimators = PaperEstimators(MomentBackend(Samples.from_array(X)), fail, len(X), fail)
    train, report = estimators.fit(Options.from_arguments(X.shape[1:], method, (2, 3), 10, penalty))
    expected = tt.fit(X, (2, 3), method, center=False, penalty=penalty)
    assert_allclose(train.to_dense(), expected.to_dense(), atol=1e-9)
    assert report.spectra.get().left[0] == pytest.approx(expected.diagnostics.spectra[0].values[0], rel=0.01)


@pytest.mark.parametrize(("start", "step"), [(0, 1), (-1, 4), (5, 8)])
def test_descend_grid_finds_minimum_of_convex_loss(start, step):
    assert descend_grid(range(0, 40, 2), lambda value: abs(value - 26.4), start, step) == 26
