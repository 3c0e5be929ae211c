"""``sample_weight`` and ``classes``, for every method."""

import dask.array
import numpy as np
import pytest
from examples import make_smooth_fields
from numpy.testing import assert_allclose
from reference import compute_relative_error

import ttcov_nb as tt
from ttcov_nb.estimation.options import METHODS


def compute_pooled_covariance(X, weights, classes):
    covariances = []
    dofs = []
    for label in np.unique(classes):
        class_weights = weights[classes == label]
        rows = X[classes == label].reshape(len(class_weights), -1)
        covariances.append(np.cov(rows.T, aweights=class_weights))
        dofs.append(class_weights.sum() - class_weights @ class_weights / class_weights.sum())
    return np.average(covariances, axis=0, weights=dofs)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("uses_dask", [False, True])
def test_weights_and_classes_give_weighted_pooled_covariance(method, uses_dask):
    rng = np.random.default_rng(0)
    X = make_smooth_fields(90, (2, 3, 2))
    weights = rng.uniform(0.2, 3, 90)
    classes = np.repeat(["a", "b", "c"], 30)
    shifted = X + np.repeat(50 * rng.normal(size=(3, 2, 3, 2)), 30, axis=0)
    samples = dask.array.from_array(shifted, (7, -1, -1, -1)) if uses_dask else shifted
    model = tt.fit(samples, method=method, sample_weight=weights, classes=classes)
    unshifted = tt.fit(X, method=method, sample_weight=1e9 * weights, classes=classes)
    assert compute_relative_error(model.to_dense(), unshifted.to_dense()) < 1e-6
    assert_allclose(model.mean, np.average(shifted, axis=0, weights=weights))

    pooled = compute_pooled_covariance(X, weights, classes)
    if method == "regularized":
        assert compute_relative_error(model.to_dense(), pooled) < 0.15
    else:
        penalty = 0.0 if method == "prls" else None
        expected = tt.fit_covariance(pooled, (2, 3, 2), (4, 4), method, penalty=penalty)
        actual = tt.fit(shifted, (4, 4), method, sample_weight=weights, classes=classes, penalty=penalty)
        assert compute_relative_error(actual.to_dense(), expected.to_dense()) < 1e-7


@pytest.mark.parametrize("method", ["regularized", "kronecker", "hardtth"])
def test_zero_weight_samples_are_ignored(method):
    X = make_smooth_fields(40)
    padded = np.concatenate([1e6 * X[:5], X])
    model = tt.fit(padded, method=method, sample_weight=np.arange(45) >= 5)
    assert compute_relative_error(model.to_dense(), tt.fit(X, method=method).to_dense()) < 1e-9


@pytest.mark.parametrize("weights", [[1, -1, 1, 1], [1, np.nan, 1, 1], [0, 0, 0, 0], [1, 1, 1], [1, np.inf, 1, 1]])
def test_invalid_weights_raise(weights):
    with pytest.raises(ValueError, match="sample_weight must"):
        tt.fit(make_smooth_fields(4), sample_weight=weights)
