"""The selection of the default estimator's ranks, and the scores that it records."""

import numpy as np
import pytest
from examples import add_gaps, fit_with_config, make_smooth_fields
from numpy.testing import assert_array_equal
from reference import compute_relative_error

import ttcov_nb as tt
from ttcov_nb.config import Config
from ttcov_nb.data.statistics import SampleMetadata
from ttcov_nb.estimation.splitting import split_folds


def test_selected_ranks_are_as_accurate_as_true_ranks():
    X, truth = tt.simulate.tensor_train(1000, (6, 6, 6), (3, 4), seed=0)
    expected = truth.to_dense()
    selected_error = compute_relative_error(tt.fit(X).to_dense(), expected)
    given_error = compute_relative_error(tt.fit(X, (3, 4)).to_dense(), expected)
    hardtth_error = compute_relative_error(tt.fit(X, (3, 4), "hardtth").to_dense(), expected)
    assert selected_error < 1.05 * given_error < hardtth_error


def test_true_ranks_of_complex_samples_are_selected():
    truth = tt.simulate.tensor_train(600, (4, 3, 5), (2, 3), seed=0, dtype=complex).truth
    assert tt.fit(truth.sample(5000, seed=0)).ranks == (2, 3)


def test_masked_separable_samples_select_ranks_of_one():
    X = np.random.default_rng(0).normal(size=(40, 30, 40)).cumsum(axis=1)
    X[:, 3:6, 4:9] = np.nan
    assert tt.fit(X).ranks == (1, 1)


def test_selection_is_deterministic_and_recorded():
    X = make_smooth_fields(60)
    model = tt.fit(X)
    diagnostics = model.diagnostics
    assert_array_equal(tt.fit(X).to_dense(), model.to_dense())
    assert_array_equal(tt.fit(X, model.ranks).to_dense(), model.to_dense())
    assert diagnostics.scores[model.ranks] == diagnostics.score
    assert diagnostics.score > diagnostics.separable_score
    assert {"train_weight", "separable_weight", "n_leading", "cell_power"} <= set(diagnostics.choices)


@pytest.mark.slow
@pytest.mark.parametrize("given_ranks", [(1, 1), (2, 2), (1, 4)])
def test_selected_ranks_outscore_lower_given_ranks(given_ranks):
    X = tt.simulate.tensor_train(2000, (5, 4, 6), (3, 4), seed=0).samples
    selected = tt.fit(X)
    scores = tt.fit(X, given_ranks).diagnostics.scores
    assert set(scores) == {selected.ranks, given_ranks}
    assert scores[selected.ranks] == selected.diagnostics.score
    assert scores[selected.ranks] > scores[given_ranks]
    gains = selected.diagnostics.screen
    J, K = selected.ranks
    assert gains[J - 1, K - 1] == pytest.approx(gains.max(), rel=0.01)


def test_search_is_limited_by_its_cost():
    X = tt.simulate.tensor_train(300, (5, 4, 6), (3, 4), seed=0).samples
    assert tt.fit(X).diagnostics.screen.shape == (12, 12)
    limited = fit_with_config(X, Config(max_search_flops=0, min_search_rank=2))
    assert limited.diagnostics.screen.shape == (2, 2)
    assert limited.ranks == (2, 2)


@pytest.mark.slow
def test_given_ranks_above_search_limit_are_fitted():
    X, truth = tt.simulate.tensor_train(4000, (6, 3, 6), (15, 16), seed=0)
    model = tt.fit(X, (15, 16))
    assert model.ranks == (15, 16)
    assert np.all(np.linalg.norm(model.factors[1].reshape(15, -1), axis=1) > 0)
    assert np.isfinite(model.diagnostics.scores[15, 16])
    low_rank_error = compute_relative_error(tt.fit(X, (2, 2)).to_dense(), truth.to_dense())
    assert compute_relative_error(model.to_dense(), truth.to_dense()) < low_rank_error


def test_separable_score_matches_kronecker_fits_to_each_fold():
    X = tt.simulate.kronecker(400, (3, 4, 5), seed=0).samples
    # The mean of all 400 samples has less error than that of a fold's 320.
    deviation_scale = ((1 + 1 / 400) / (1 + 1 / 320)) ** 0.5
    scores = []
    for is_test in split_folds(np.arange(400), SampleMetadata.create_uniform(400, True), Config()):
        model = tt.fit(X[~is_test], method="kronecker")
        scores.append(model.score(model.mean + deviation_scale * (X[is_test] - model.mean)) / 60)
    model = fit_with_config(X, Config(max_all_folds_values=X.size + 1))
    assert model.diagnostics.separable_score == pytest.approx(np.mean(scores), abs=1e-3)


@pytest.mark.parametrize(
    ("shape", "dtype", "gap_fraction"),
    [((3, 4, 5), float, 0), ((3, 4, 5), complex, 0), ((3, 4, 5), float, 0.1), ((6, 10, 12), float, 0)],
)
def test_score_matches_separable_score_on_kronecker_samples(shape, dtype, gap_fraction):
    X = add_gaps(tt.simulate.kronecker(300, shape, seed=0, dtype=dtype).samples, gap_fraction)
    diagnostics = tt.fit(1e3 * X).diagnostics
    assert diagnostics.score == pytest.approx(diagnostics.separable_score, abs=0.005)


@pytest.mark.parametrize("second_weight", [0.99, 1.01, 5.0])
def test_two_weighted_groups_are_cross_validated(second_weight):
    groups = np.arange(40) // 20
    samples = np.random.default_rng(0).normal(size=(40, 4, 5))
    model = tt.fit(samples, groups=groups, sample_weight=np.where(groups, second_weight, 1.0))
    assert model.diagnostics.rank_rule == "held-out"


def test_small_classes_do_not_inflate_the_pooled_variance():
    samples = np.random.default_rng(0).normal(size=(200, 6, 7))
    assert tt.fit(samples, classes=np.arange(200) % 40).variance().mean() == pytest.approx(1, abs=0.06)


def test_separable_samples_mostly_get_ranks_of_one():
    ranks = [tt.fit(tt.simulate.kronecker(600, (5, 4, 6), seed=seed).samples).ranks for seed in range(10)]
    assert ranks.count((1, 1)) >= 8


@pytest.mark.slow
@pytest.mark.parametrize("gap_fraction", [0, 0.1])
def test_selection_is_never_far_below_the_separable_fit(gap_fraction, tmp_path):
    """Rescaling single cells ruins the correlations of such smooth and heavy-tailed series."""
    rng = np.random.default_rng(0)
    series = rng.standard_t(2, (40, 12, 1)) + 0.02 * rng.normal(size=(40, 12, 14)).cumsum(axis=2)
    samples = np.where(rng.random(series.shape) < gap_fraction, np.nan, series)
    model = tt.fit(samples)
    model.save(tmp_path / "model.nc")

    assert model.diagnostics.score >= model.diagnostics.separable_score - 0.05
    assert tt.load(tmp_path / "model.nc").refit(samples).diagnostics.choices == model.diagnostics.choices
    assert np.array_equal(tt.fit(samples, model.ranks).to_dense(), model.to_dense())
