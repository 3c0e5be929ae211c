"""The scikit-learn estimator, against scikit-learn's own estimators and checks."""

from functools import partial

import numpy as np
import pytest
import sklearn
import xarray as xr
from examples import add_gaps
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from sklearn.base import clone
from sklearn.covariance import EmpiricalCovariance, LedoitWolf
from sklearn.datasets import load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from sklearn.utils.validation import check_is_fitted

import ttcov_nb as tt
from ttcov_nb.sklearn import TensorTrainCovariance

SHAPE = (3, 4, 5)
X = tt.simulate.tensor_train(1200, SHAPE, (2, 2), seed=0).samples.reshape(1200, -1)
EPOCH_SHAPE = (6, 8)
LDA_LSQR = partial(LinearDiscriminantAnalysis, "lsqr")
LDA_EIGEN = partial(LinearDiscriminantAnalysis, "eigen")
QDA_EIGEN = partial(QuadraticDiscriminantAnalysis, solver="eigen")


def make_epochs(n):
    """Return average-referenced epochs (n, channel, time) of two classes, and their labels."""
    rng = np.random.default_rng(0)
    labels = np.arange(n) % 2
    mixing = np.eye(EPOCH_SHAPE[0]) + 0.3 * rng.normal(size=EPOCH_SHAPE[:1] * 2)
    epochs = mixing @ lfilter([1], [1, -0.7], rng.normal(size=(n, *EPOCH_SHAPE)))
    epochs += 0.25 * labels[:, None, None] * rng.normal(size=EPOCH_SHAPE)
    return epochs - epochs.mean(axis=1, keepdims=True), labels


@pytest.mark.slow
@parametrize_with_checks([TensorTrainCovariance()])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("defect", ["none", "constant feature", "average reference"])
def test_methods_match_empirical_covariance_with_same_matrix(defect):
    rows = X[:100].copy()
    if defect == "constant feature":
        rows[:, 7] = 3.0
    if defect == "average reference":
        rows -= np.tile(rows.reshape(100, 3, -1).mean(axis=1), 3)
    actual = clone(TensorTrainCovariance(SHAPE)).fit(rows)
    expected = EmpiricalCovariance().fit(rows)
    expected.covariance_ = actual.covariance_
    expected.precision_ = np.linalg.inv(actual.covariance_)
    assert_allclose(actual.location_, expected.location_)
    assert_allclose(actual.precision_, expected.precision_, atol=1e-10)
    assert_array_equal(actual.get_precision(), actual.precision_)
    assert_allclose(actual.mahalanobis(X), expected.mahalanobis(X))
    assert actual.score(X) == pytest.approx(expected.score(X))


def test_error_norm_matches_matrix_norms():
    estimator = TensorTrainCovariance(SHAPE).fit(X[:50])
    difference = estimator.covariance_ - np.eye(60)
    assert estimator.error_norm(np.eye(60)) == pytest.approx(np.sum(difference**2) / 60)
    spectral_norm = estimator.error_norm(np.eye(60), "spectral", scaling=False, squared=False)
    assert spectral_norm == pytest.approx(np.linalg.norm(difference, 2))


def test_full_rank_samples_are_fitted_unchanged():
    expected = tt.fit(X[:100].reshape(100, *SHAPE)).to_dense()
    assert_array_equal(TensorTrainCovariance(SHAPE).fit(X[:100]).covariance_, expected)


def test_grid_search_selects_true_ranks():
    search = GridSearchCV(TensorTrainCovariance(SHAPE), {"ranks": [(1, 1), (2, 2)]}, cv=2).fit(X)
    assert search.best_params_ == {"ranks": (2, 2)}


def test_discriminant_analysis_is_more_accurate_than_with_empirical_covariance():
    y = np.arange(1200) % 2
    rows = X + 0.3 * X.std() * y[:, None] * np.sin(np.arange(60))
    accuracy, baseline_accuracy = (
        LDA_LSQR(covariance_estimator=estimator).fit(rows[:80], y[:80]).score(rows[80:], y[80:])
        for estimator in (TensorTrainCovariance(SHAPE), EmpiricalCovariance())
    )
    assert accuracy > baseline_accuracy + 0.1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Only one sample")
@pytest.mark.parametrize(
    "create_classifier",
    [
        LDA_LSQR,
        LDA_EIGEN,
        pytest.param(
            QDA_EIGEN, marks=pytest.mark.xfail(strict=True, reason="0.977 against 0.988: a blank pixel has no scale")
        ),
    ],
)
def test_discriminant_analysis_matches_ledoit_wolf_on_digits(create_classifier):
    """Each class has its own constant pixels. The linear analyses also get a class of one sample."""
    rows, y = load_digits(return_X_y=True)
    if create_classifier is not QDA_EIGEN:
        y[0] = 10
    folds = KFold(3, shuffle=True, random_state=0)
    accuracy, baseline_accuracy = (
        cross_val_score(create_classifier(covariance_estimator=estimator), rows, y, cv=folds).mean()
        for estimator in (TensorTrainCovariance((8, 8)), LedoitWolf())
    )
    assert accuracy > baseline_accuracy - 0.01


@pytest.mark.slow
@pytest.mark.parametrize("create_classifier", [LDA_EIGEN, QDA_EIGEN])
@pytest.mark.parametrize("preprocessing", ["average reference", "baseline correction", "float32"])
def test_discriminant_analysis_matches_ledoit_wolf_on_singular_epochs(create_classifier, preprocessing):
    epochs, y = make_epochs(2000)
    if preprocessing == "baseline correction":
        epochs -= epochs[..., :2].mean(axis=2, keepdims=True)
    rows = epochs.reshape(len(y), -1).astype("f4" if preprocessing == "float32" else "f8")
    accuracy, baseline_accuracy = (
        create_classifier(covariance_estimator=estimator).fit(rows[:160], y[:160]).score(rows[160:], y[160:])
        for estimator in (TensorTrainCovariance(EPOCH_SHAPE), LedoitWolf())
    )
    assert accuracy > baseline_accuracy - 0.01


@pytest.mark.parametrize("layout", ["epochs", "one mode", "missing values", "missing channel"])
def test_average_reference_gives_positive_definite_covariance(layout):
    epochs, _ = make_epochs(200)
    if layout == "one mode":
        epochs = epochs.reshape(200, -1)
    if layout == "missing values":
        epochs = add_gaps(epochs, 0.01)
    if layout == "missing channel":
        epochs = np.pad(epochs, ((0, 0), (0, 1), (0, 0)), constant_values=np.nan)
    covariance = TensorTrainCovariance().fit(epochs).covariance_[:48, :48]
    assert np.linalg.eigvalsh(covariance)[0] > 1e-2


def test_epochs_match_flat_rows():
    epochs, _ = make_epochs(60)
    rows = epochs.reshape(60, -1)
    expected = TensorTrainCovariance(EPOCH_SHAPE).fit(rows)
    for estimator in (TensorTrainCovariance(), TensorTrainCovariance(EPOCH_SHAPE)):
        estimator.fit(epochs)
        assert estimator.n_features_in_ == 48
        assert_array_equal(estimator.covariance_, expected.covariance_)
        assert_array_equal(estimator.mahalanobis(epochs), expected.mahalanobis(rows))
        assert estimator.score(rows) == expected.score(epochs.tolist())
        with pytest.raises(ValueError, match=r"shape \(8, 6\).*shape=\(6, 8\)"):
            estimator.score(epochs.swapaxes(1, 2))


@pytest.mark.filterwarnings("ignore:Only one sample")
@pytest.mark.parametrize("assume_centered", [True, False])
@pytest.mark.parametrize("shape", [None, SHAPE])
@pytest.mark.parametrize("n", [1, 4])
def test_identical_samples_match_empirical_covariance(n, shape, assume_centered):
    rows = np.tile(X[0], (n, 1))
    actual = TensorTrainCovariance(shape, assume_centered=assume_centered).fit(rows)
    expected = EmpiricalCovariance(assume_centered=assume_centered).fit(rows)
    assert_allclose(actual.location_, expected.location_)
    assert_allclose(actual.covariance_, expected.covariance_, atol=1e-8)
    assert_allclose(actual.mahalanobis(X[:3]), expected.mahalanobis(X[:3]))
    assert actual.score(X[:3]) == -np.inf


def test_groups_are_routed_through_pipeline():
    groups = np.arange(60) % 5
    expected = TensorTrainCovariance(SHAPE).fit(X[:60], groups=groups).covariance_
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(TensorTrainCovariance(SHAPE).set_fit_request(groups=True)).fit(X[:60], groups=groups)
    assert_array_equal(pipeline[-1].covariance_, expected)
    assert not np.array_equal(TensorTrainCovariance(SHAPE).fit(X[:60]).covariance_, expected)


@pytest.mark.parametrize("was_fitted", [False, True])
def test_failed_fit_leaves_estimator_unfitted(was_fitted):
    estimator = TensorTrainCovariance((2, 3, 4))
    if was_fitted:
        estimator.fit(X[:30, :24])
    with pytest.raises(ValueError, match=r"60 features.*24 cells"):
        estimator.fit(X)
    with pytest.raises(NotFittedError):
        check_is_fitted(estimator)
    with pytest.raises(NotFittedError):
        estimator.score(X)


def test_html_display_computes_no_dense_matrix(monkeypatch):
    estimator = TensorTrainCovariance(SHAPE).fit(X[:50])
    monkeypatch.setattr(tt.Model, "to_dense", pytest.fail)
    monkeypatch.setattr(tt.Model, "solve", pytest.fail)
    assert "TensorTrainCovariance" in estimator._repr_html_()
    assert "model_" in dir(estimator)


def test_indicator_keeps_its_variance_beside_large_features():
    samples = 1e4 * np.random.default_rng(1).normal(size=(300, 5))
    samples[:, 2] = samples[:, 0] > 4000
    assert TensorTrainCovariance().fit(samples).covariance_[2, 2] == pytest.approx(samples[:, 2].var(), rel=0.15)


def test_declared_fill_value_is_a_gap():
    values = np.random.default_rng(0).normal(size=(40, 3, 4))
    values[5, 1, 1] = np.nan
    data = xr.DataArray(np.nan_to_num(values, nan=-999), attrs={"_FillValue": -999.0})
    assert_allclose(TensorTrainCovariance().fit(data).covariance_, TensorTrainCovariance().fit(values).covariance_)
