"""Constant cells, and modes whose labels obey an exact linear relation."""

import numpy as np
import pytest
from examples import add_gaps, make_smooth_fields
from numpy.testing import assert_allclose, assert_array_equal
from reference import compute_relative_error
from scipy.ndimage import gaussian_filter

import ttcov_nb as tt
from ttcov_nb.estimation.options import DEFINITE_METHODS, METHODS


def subtract_label_mean(X):
    """The average reference of EEG, along the middle mode."""
    return X - X.mean(axis=2, keepdims=True)


def duplicate_label(X):
    return np.concatenate([X, X[:, :, :1]], axis=2)


@pytest.mark.parametrize("method", METHODS)
def test_constant_cells_have_zero_variance(method):
    X = tt.simulate.kronecker(400, (3, 4, 5), seed=0).samples
    X[:, 0, 1, 2] = 0.1
    X[:, :, :, 4] = 7.0
    model = tt.fit(X, method=method)
    is_constant = np.ptp(X, axis=0) == 0
    assert not model.to_dense()[is_constant.ravel()].any()
    assert (model.variance()[~is_constant] > 0).all()
    assert_array_equal(model.sample(2, seed=0)[:, is_constant], X[:2, is_constant])
    for output in (model.whiten(X + 1), model.solve(X), model.correlation_with((1, 1, 1))[None]):
        assert np.isfinite(output).all()
        assert not output[:, is_constant].any()


@pytest.mark.slow
@pytest.mark.parametrize("add_relation", [subtract_label_mean, duplicate_label])
@pytest.mark.parametrize("method", DEFINITE_METHODS)
@pytest.mark.parametrize("variant", ["complete", "float32", "gaps", "mask"])
def test_rank_deficient_mode_keeps_its_null_space(add_relation, method, variant):
    complete = add_relation(make_smooth_fields(80, (3, 5, 4)))
    X = complete.astype("f4" if variant == "float32" else "f8")
    null_count = 12
    if variant == "gaps":
        X = add_gaps(X, 0.02)
    if variant == "mask":
        X[:, 0, :, 0] = np.nan
        null_count = 11
    model = tt.fit(X, method=method)
    has_data = ~np.isnan(model.mean.ravel())
    dense = model.to_dense()[np.ix_(has_data, has_data)]
    eigenvalues = np.linalg.eigvalsh(dense)
    assert np.abs(eigenvalues[:null_count]).max() < 1e-12 * eigenvalues[-1] < 1e-3 * eigenvalues[null_count]
    assert model.logdet() == pytest.approx(np.log(eigenvalues[null_count:]).sum())

    x = complete[:5] + 0.01 * np.random.default_rng(0).normal(size=complete[:5].shape)
    expected = x.reshape(5, -1)[:, has_data] @ np.linalg.pinv(dense, 1e-11, hermitian=True)
    assert compute_relative_error(model.solve(x).reshape(5, -1)[:, has_data], expected) < 1e-7
    assert_allclose(np.nansum(model.whiten(x) ** 2, axis=(1, 2, 3)), model.mahalanobis(x), rtol=1e-7)
    assert np.nanmax(np.abs(model.whiten(x))) < 6

    incomplete = complete[:5].copy()
    incomplete[:, 1, 0, 2] = np.nan
    assert_allclose(model.impute(incomplete), complete[:5], atol=0.3 if variant == "gaps" else 1e-5)
    assert np.isfinite(model.score(incomplete))


@pytest.mark.parametrize("method", ["regularized", "hardtth"])
def test_small_rank_deficient_grid_with_gaps_keeps_its_variance(method):
    X = subtract_label_mean(np.random.default_rng(0).normal(size=(150, 3, 4, 1)))
    assert tt.fit(add_gaps(X, 0.05), method=method).variance().mean() == pytest.approx(0.75, rel=0.1)


@pytest.mark.parametrize("method", DEFINITE_METHODS)
@pytest.mark.parametrize("variant", ["constant cell", "float32 with an offset"])
def test_null_space_is_detected_despite_perturbation(method, variant):
    X = subtract_label_mean(np.random.default_rng(1).normal(size=(200, 3, 4, 5)))
    if variant == "constant cell":
        X[:, 0, 0, 0] = 0
    else:
        X = (X + 1000).astype("f4")
    model = tt.fit(X[:100], method=method)
    assert model.diagnostics.n_null == (0, 1, 0)
    assert "lost rank" in repr(model)
    assert model.mahalanobis(X[100:].round(3)).mean() == pytest.approx(45, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "width", [1.5, 2.5, pytest.param(4, marks=pytest.mark.xfail(strict=True, reason="coverage is 86%"))]
)
def test_smooth_float32_field_has_no_null_space(width):
    fields = gaussian_filter(np.random.default_rng(0).normal(size=(100, 24, 30)), (0, width, width), truncate=9)
    training, test = np.split((280 + fields / fields.std()).astype("f4"), [80])
    model = tt.fit(training)
    assert model.diagnostics.n_null == (0, 0)
    incomplete = add_gaps(test, 0.05)
    filled, std = model.impute(incomplete, return_std=True)
    is_covered = np.abs(filled - test) < 1.96 * std
    assert is_covered[np.isnan(incomplete)].mean() > 0.9
