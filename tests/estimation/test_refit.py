"""`Model.refit` fits other samples without selecting hyperparameters."""

import pickle

import dask.array
import numpy as np
import pytest
import xarray as xr
from examples import DIMS, add_gaps, make_complex_fields, make_dataset, make_smooth_fields
from numpy.testing import assert_allclose
from reference import compute_relative_error

import ttcov_nb as tt
from ttcov_nb.estimation.options import METHODS

SHAPE = (3, 4, 7)
X, NEW_SAMPLES = np.split(make_smooth_fields(100, SHAPE), [40])


def assert_same_estimate(actual, expected):
    assert actual.ranks == expected.ranks
    assert actual.diagnostics.method == expected.diagnostics.method
    expected_dense = np.asarray(expected.to_dense())
    assert_allclose(actual.to_dense(), expected_dense, atol=1e-9 * np.nanmax(np.abs(expected_dense)))


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_refit_on_same_array_equals_fit(method, tmp_path):
    model = tt.fit(X, method=method)
    model.save(tmp_path / "model.nc")
    refits = [
        model.refit(X),
        model.refit(dask.array.from_array(X, (7, 2, -1, -1))),
        tt.load(tmp_path / "model.nc").refit(X),
        pickle.loads(pickle.dumps(model)).refit(X),
        model.refit(NEW_SAMPLES).refit(X),
    ]
    for refitted in refits:
        assert_same_estimate(refitted, model)
        assert_allclose(refitted.mean, model.mean)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_refit_on_same_labeled_data_equals_fit(method, tmp_path):
    data = make_dataset(np.where(np.arange(28).reshape(4, 7) % 9 == 0, np.nan, X))
    model = data.ttcov.fit(DIMS, method=method)
    model.save(tmp_path / "model.nc")
    reordered = data[["v", "t", "u"]].isel(lat=[2, 0, 3, 1]).transpose("lon", "time", "lat")
    for refitted in (
        model.refit(reordered),
        model.refit(data.chunk(time=7)),
        tt.load(tmp_path / "model.nc").refit(data),
    ):
        assert_same_estimate(refitted, model)
        xr.testing.assert_allclose(refitted.mean, model.mean)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["regularized", "kronecker", "hardtth"])
@pytest.mark.parametrize("samples", [add_gaps(X, 0.1), make_complex_fields(30, SHAPE)], ids=["gaps", "complex"])
def test_refit_on_same_gappy_or_complex_samples_equals_fit(samples, method):
    model = tt.fit(samples, method=method)
    refitted = model.refit(samples)
    if method == "regularized" and np.isnan(samples).any():
        # A fit selects hyperparameters for each round of draws at the gaps, and a refit draws with the final ones.
        assert compute_relative_error(refitted.to_dense(), model.to_dense()) < 0.25 * model.sampling_error(samples)
    else:
        assert_same_estimate(refitted, model)


@pytest.mark.parametrize(
    "options",
    [
        {"center": False},
        {"robust": False},
        {"ranks": (2, 3), "n_iter": 1},
        {"method": "hardtth", "ranks": (2, 3), "n_iter": 1},
        {"method": "hardtth", "ranks": "threshold"},
    ],
    ids=str,
)
def test_refit_keeps_fit_options(options, tmp_path):
    samples = X.copy()
    samples[5] += 30 * np.random.default_rng(0).normal(size=SHAPE)
    model = tt.fit(samples, **options)
    model.save(tmp_path / "model.nc")
    assert_same_estimate(tt.load(tmp_path / "model.nc").refit(samples), model)


def test_refit_takes_weights_and_classes():
    options = {"sample_weight": np.linspace(1, 3, 40), "classes": np.arange(40) % 2}
    model = tt.fit(X, **options)
    assert_same_estimate(model.refit(X, **options), model)
    assert_allclose(model.refit(NEW_SAMPLES).mean, NEW_SAMPLES.mean(axis=0))


def test_refit_on_new_samples_keeps_hyperparameters_and_original_model():
    model = tt.fit(X)
    original = model.to_dense()
    refitted = model.refit(3 * NEW_SAMPLES)
    assert refitted.ranks == model.ranks
    assert refitted.diagnostics.choices == model.diagnostics.choices
    assert refitted.diagnostics.n_samples == 60
    assert np.isnan(refitted.diagnostics.score)
    assert compute_relative_error(refitted.to_dense(), tt.fit(3 * NEW_SAMPLES).to_dense()) < 0.15
    assert_allclose(model.to_dense(), original)


@pytest.mark.parametrize("method", ["regularized", "hardtth", "tt_hosvd", "tucker", "tucker_hooi"])
def test_refit_keeps_choices_that_a_new_selection_would_change(method):
    model = tt.fit(tt.simulate.tensor_train(3000, SHAPE, (2, 3), seed=0).samples, method=method)
    separable_samples = tt.simulate.kronecker(3000, SHAPE, seed=1).samples
    refitted = model.refit(separable_samples)
    assert tt.fit(separable_samples, method=method).ranks != model.ranks == refitted.ranks
    assert refitted.diagnostics.choices == model.diagnostics.choices
    assert not refitted.diagnostics.scores


@pytest.mark.parametrize(("samples", "message"), [(X[:1], "at least 2 samples"), (X[..., :5], r"shape \(n, 3, 4, 7\)")])
def test_refit_rejects_invalid_samples(samples, message):
    with pytest.raises(ValueError, match=message):
        tt.fit(X, method="kronecker").refit(samples)


def test_refit_of_a_matrix_model_removes_the_mean():
    samples = 10 + np.random.default_rng(0).normal(size=(100, 4, 5))
    model = tt.fit_covariance(np.cov(samples.reshape(100, -1).T), (4, 5), ranks=2)
    refitted = model.refit(samples)
    assert refitted.mean == pytest.approx(samples.mean(axis=0))
    assert refitted.variance() == pytest.approx(model.variance())


def test_refit_warns_of_lost_cells_and_of_far_fewer_samples():
    X = make_smooth_fields(60, (2, 3, 4))
    model = tt.fit(X)
    assert model.refit(X[:40]).diagnostics.warnings == []
    assert "selected for 60 samples, but data has 10" in model.refit(X[:10]).diagnostics.warnings[-1]
    X[:, 0, 1, 2] = np.nan
    assert "no values for cells of the first fit" in model.refit(X).diagnostics.warnings[-1]
