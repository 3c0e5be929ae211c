"""Files of formats 1 to 3, each with the dense covariance that its release computed.

Release 0.2.0 wrote model_v2.nc from `make_format_2_samples`, with FORMAT_2_OPTIONS. Release 0.3.1 wrote model_v3.nc
from the same samples with one extreme value, at ranks (2, 2).
"""

import pickle
from pathlib import Path

import numpy as np
import pytest
import reference
import xarray as xr
from examples import make_canceling_fields
from numpy.testing import assert_allclose

import ttcov_nb as tt

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
FORMAT_2_OPTIONS = {"sample_weight": np.linspace(1, 2, 24), "groups": np.arange(24) // 2}


def make_format_2_samples():
    samples = make_canceling_fields(24, (2, 4, 7))
    samples[:, :, 0, 0] = np.nan
    return samples


def load_model(version):
    return tt.load(DATA_DIRECTORY / f"model_v{version}.nc")


def to_rows(data, cell_count):
    """An array or a Dataset of samples, as (samples, cells)."""
    if isinstance(data, xr.Dataset):
        data = data.to_dataarray().transpose(..., "variable", "lat", "lon")
    return np.asarray(data).reshape(-1, cell_count)


@pytest.fixture(params=[1, 2, 3], ids=["format 1", "format 2", "format 3"])
def version(request):
    return request.param


@pytest.fixture(params=["loaded", "saved again", "pickled"])
def model(request, version, tmp_path):
    loaded = load_model(version)
    if request.param == "saved again":
        loaded.save(tmp_path / "model.nc")
        return tt.load(tmp_path / "model.nc")
    return pickle.loads(pickle.dumps(loaded)) if request.param == "pickled" else loaded


@pytest.fixture
def expected(version):
    return np.load(DATA_DIRECTORY / f"model_v{version}_dense.npy")


def test_files_have_their_stated_formats(version):
    attrs = xr.load_dataset(DATA_DIRECTORY / f"model_v{version}.nc").attrs
    assert attrs["ttcov_format_version"] == version
    assert ('"Stretched"' in attrs.get("terms", "")) == (version == 2)


def test_covariance_is_unchanged(model, expected):
    assert_allclose(np.asarray(model.to_dense()).reshape(expected.shape), expected, rtol=1e-10, atol=1e-12)
    assert_allclose(to_rows(model.variance(), len(expected))[0], expected.diagonal())


def test_operators_match_dense_covariance(model, expected):
    has_data = ~np.isnan(expected.diagonal())
    C = expected[np.ix_(has_data, has_data)]
    identity = np.eye(len(expected))
    assert model.logdet() == pytest.approx(np.linalg.slogdet(C).logabsdet)
    assert_allclose(model.as_linear_operator() @ identity, np.nan_to_num(expected), atol=1e-9)
    assert_allclose(model.sqrt() @ (model.sqrt().H @ identity), np.nan_to_num(expected), atol=1e-9)
    assert_allclose(model.eofs(3).variances, np.linalg.eigvalsh(C)[:-4:-1])
    assert model.variance_of(1.0) == pytest.approx(C.sum())
    assert model.diagnostics.smallest_eigenvalue == pytest.approx(np.linalg.eigvalsh(C)[0], rel=0.01)
    assert sum(model.diagnostics.variance_shares.values()) == pytest.approx(1)
    assert "regularized" in repr(model)
    assert "regularized" in repr(model.diagnostics)


def test_sample_operations_match_dense_covariance(model, expected):
    has_data = ~np.isnan(expected.diagonal())
    C = expected[np.ix_(has_data, has_data)]

    def select_cells(data):
        return to_rows(data, len(expected))[:, has_data]

    samples = model.sample(4, seed=0)
    mean = select_cells(model.mean)[0]
    deviations = select_cells(samples) - mean
    distances = np.vecdot(deviations, np.linalg.solve(C, deviations.T).T)
    assert_allclose(select_cells(model.solve(samples)) @ C, select_cells(samples), atol=1e-7)
    assert_allclose(model.mahalanobis(samples), distances)
    assert_allclose(np.sum(select_cells(model.whiten(samples)) ** 2, axis=1), distances)
    assert model.score(samples) == pytest.approx(-(distances.mean() + np.linalg.slogdet(2 * np.pi * C).logabsdet) / 2)

    if isinstance(samples, xr.Dataset):
        gappy = samples.where(samples.lat != samples.lat[2])
    else:
        gappy = np.where(np.arange(4)[:, None] == 2, np.nan, samples)
    expected_filled, expected_std = reference.krige(C, mean, select_cells(gappy)[0])
    filled, std = model.impute(gappy, return_std=True)
    assert_allclose(select_cells(filled)[0], expected_filled, atol=1e-7)
    assert_allclose(select_cells(std)[0], expected_std, atol=1e-7)
    _, posterior_std = reference.krige(C, mean, select_cells(gappy)[0], noise=0.1)
    assert_allclose(select_cells(model.condition(gappy, noise=0.1).variance())[0], posterior_std**2, atol=1e-7)


def test_marginal_matches_dense_submatrix(model, expected, version):
    marginal = model.sel(variable="t") if version == 1 else model.isel(np.s_[:1])
    size = 20 if version == 1 else 28
    assert_allclose(np.asarray(marginal.to_dense()).reshape(size, size), expected[:size, :size], atol=1e-12)


def test_refit_gives_positive_definite_model(model, version):
    samples = model.sample(40, seed=0)
    refitted = model.refit(samples)
    assert refitted.diagnostics.n_samples == 40
    assert refitted.diagnostics.smallest_eigenvalue > 0
    if version == 2:
        assert refitted.diagnostics.choices == model.diagnostics.choices


def test_format_1_keeps_labels_and_choices(tmp_path):
    load_model(1).save(tmp_path / "model.nc")
    for model in (load_model(1), tt.load(tmp_path / "model.nc")):
        assert model.variance().u.units == "(m/s)^2"
        assert_allclose(model.mean.lat, [10.1, 12.4, 14.7, 17.0])
        assert model.diagnostics.choices["sample_share"] > 0


def test_format_2_keeps_held_out_distances_and_sample_options(tmp_path):
    model = load_model(2)
    samples = make_format_2_samples()
    assert_allclose(model.mean, np.average(samples, axis=0, weights=FORMAT_2_OPTIONS["sample_weight"]))
    assert model.diagnostics.held_out_distances.shape == (24,)
    model.save(tmp_path / "model.nc")
    saved_again = tt.load(tmp_path / "model.nc")
    assert_allclose(saved_again.diagnostics.held_out_distances, model.diagnostics.held_out_distances)
    assert saved_again.sampling_error(samples, **FORMAT_2_OPTIONS) == pytest.approx(model.sampling_error(samples))
