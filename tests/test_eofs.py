"""EOFs, against dense eigendecompositions."""

from functools import cache

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from examples import (
    DIMS,
    make_canceling_fields,
    make_complex_fields,
    make_dataset,
    make_local_fields,
    make_smooth_fields,
)
from numpy.testing import assert_allclose
from scipy.linalg import circulant
from scipy.sparse.linalg import eigsh

import ttcov_nb as tt

SHAPE = (2, 7, 9)  # Large enough to be solved iteratively.


def mask_corner(X):
    X[:, :, :2, :3] = np.nan
    return X


def mask_random_cells(X):
    X[:, np.random.default_rng(0).random(SHAPE) < 0.1] = np.nan
    return X


FITS = {
    "default": lambda: tt.fit(make_canceling_fields(40, SHAPE)),
    "many samples": lambda: tt.fit(make_smooth_fields(600, SHAPE)),
    "masked corner": lambda: tt.fit(mask_corner(make_smooth_fields(40, SHAPE))),
    "masked cells": lambda: tt.fit(mask_random_cells(make_smooth_fields(40, SHAPE))),
    "small": lambda: tt.fit(make_smooth_fields(12, (2, 7, 3))),
    "complex": lambda: tt.fit(mask_corner(make_complex_fields(40, SHAPE))),
    "kronecker": lambda: tt.fit(mask_corner(make_local_fields(40, SHAPE)), method="kronecker"),
    "hardtth": lambda: tt.fit(mask_corner(tt.simulate.kronecker(900, SHAPE, seed=0).samples), (2, 2), "hardtth"),
}


@cache
def fit_model(name):
    return FITS[name]()


@pytest.fixture(params=FITS)
def model(request):
    return fit_model(request.param)


def make_weights(model):
    return np.broadcast_to(np.linspace(0.5, 1, 7)[:, None], model.mean.shape)


def flatten(fields):
    """Return the fields as rows, with zeros at masked cells."""
    return np.nan_to_num(fields).reshape(-1, np.prod(fields.shape[-3:]))


@pytest.mark.slow
def test_eofs_match_dense_eigendecomposition(model):
    weights = make_weights(model)
    values, vectors = np.linalg.eigh(np.nan_to_num(model.to_dense()) * np.outer(weights, weights))
    patterns, variances, shares = model.eofs(3, weights=weights)
    assert_allclose(variances, values[:-4:-1], rtol=1e-8)
    assert_allclose(shares, values[:-4:-1] / values.sum(), rtol=1e-8)
    assert (np.isnan(patterns) == np.isnan(model.mean)).all()
    for pattern, vector in zip(flatten(patterns), vectors.T[::-1]):
        assert_allclose(pattern, vector / np.sign(vector[np.abs(vector).argmax()]), atol=1e-7)


def test_transform_and_inverse_transform_match_dense_projection(model):
    weights = make_weights(model)
    mean = flatten(model.mean)
    eofs = model.eofs(4, weights)
    x = model.sample(6, seed=0).reshape(2, 3, *model.mean.shape)
    scores = (flatten(x) - mean) * weights.ravel() @ flatten(eofs.patterns).conj().T
    assert_allclose(eofs.transform(x), scores.reshape(2, 3, 4), atol=1e-10)
    assert_allclose(eofs.transform(da.from_array(x, 2)).compute(), eofs.transform(x))
    reconstruction = eofs.inverse_transform(eofs.transform(x))
    assert_allclose(flatten(reconstruction), mean + scores @ flatten(eofs.patterns) / weights.ravel(), atol=1e-10)


def test_errors_follow_north_rule(model):
    eofs = model.eofs(2)
    part_count = 2 if np.iscomplexobj(model.mean) else 1
    degrees_of_freedom = part_count * (model.diagnostics.n_samples - 1)
    assert_allclose(eofs.errors, eofs.variances * np.sqrt(2 / degrees_of_freedom))


@pytest.mark.slow
@pytest.mark.parametrize("phase_step", [0, 0.4j])
@pytest.mark.parametrize("k", [5, 10, 21])
def test_periodic_grid_has_repeated_eigenvalues_and_orthonormal_patterns(k, phase_step):
    size = 16
    distances = np.minimum(np.arange(size), size - np.arange(size))
    phases = np.exp(phase_step * np.arange(size))
    factor = circulant(np.exp(-distances / 2)) * np.outer(phases, phases.conj())
    S = np.kron(factor, factor)
    patterns, variances, _ = tt.fit_covariance(S, (size, size), ranks=1).eofs(k)
    rows = patterns.reshape(k, -1)
    assert_allclose(variances, np.linalg.eigvalsh(S)[::-1][:k], rtol=1e-9)
    assert_allclose(rows @ rows.conj().T, np.eye(k), atol=1e-12)
    assert_allclose(rows @ S.T, variances[:, None] * rows, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("pattern_amplitude", [0, 3000], ids=["single precision", "too graded for single precision"])
def test_residuals_on_large_grid_are_below_one_percent_of_sampling_error(pattern_amplitude):
    X = make_smooth_fields(20, (26, 26, 26))
    X += pattern_amplitude * np.random.default_rng(0).normal(size=(20, 1, 1, 1))
    model = tt.fit(X, (2, 2), "hardtth", n_iter=1)
    eofs = model.eofs(6)
    expected = eigsh(model.as_linear_operator(), 6, which="LA", return_eigenvectors=False, rng=0)
    residuals = flatten(model.matvec(eofs.patterns)) - eofs.variances[:, None] * flatten(eofs.patterns)
    assert np.all(np.linalg.norm(residuals, axis=1) <= 0.01 * eofs.errors)
    assert_allclose(eofs.variances, np.sort(expected)[::-1], rtol=1e-3)


def test_labeled_transform_matches_array_transform():
    X = make_smooth_fields(30, (3, 4, 5))
    dataset = make_dataset(X)
    eofs = dataset.ttcov.fit(DIMS).eofs(3)
    scores = eofs.transform(dataset.chunk(time=9))
    assert scores.dims == ("time", "mode")
    assert_allclose(scores, tt.fit(X).eofs(3).transform(X), atol=1e-7)
    xr.testing.assert_allclose(eofs.transform(eofs.inverse_transform(scores.compute())), scores)


def test_k_above_support_size_is_rejected():
    with pytest.raises(ValueError, match=r"k=1000 .* only 114"):
        fit_model("masked corner").eofs(1000)
