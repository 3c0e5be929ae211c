"""Conditioning, roots, marginals and EOF scores, against dense algebra."""

from functools import cache

import dask.array
import numpy as np
import pytest
import reference
import scipy.sparse
import xarray as xr
from examples import (
    DIMS,
    ITERATIVE_CONFIG,
    add_gaps,
    fit_with_config,
    make_canceling_fields,
    make_complex_fields,
    make_data_array,
    make_dataset,
    make_local_fields,
    make_smooth_fields,
)
from numpy.testing import assert_allclose, assert_array_equal
from reference import compute_relative_error
from scipy.sparse.linalg import aslinearoperator

import ttcov_nb as tt
from ttcov_nb.config import Config

SHAPE = (2, 7, 8)
SOLVER_CONFIGS = {
    "dense": Config(),
    "iterative": ITERATIVE_CONFIG,
}


def add_land(X):
    X[:, :, :2, :3] = np.nan
    return X


# For each name: a function that returns the samples, the ranks and the method.
CASES = {
    "default": (lambda: make_canceling_fields(40, SHAPE), "auto", "regularized"),
    "land": (lambda: add_land(make_smooth_fields(40, SHAPE)), "auto", "regularized"),
    "complex": (lambda: add_land(make_complex_fields(40, SHAPE)), "auto", "regularized"),
    "kronecker": (lambda: add_land(make_local_fields(40, SHAPE)), "auto", "kronecker"),
    "hardtth": (lambda: add_land(tt.simulate.kronecker(900, SHAPE, seed=0).samples), (2, 2), "hardtth"),
}


@cache
def fit_case(name, solver_name="dense"):
    make_samples, ranks, method = CASES[name]
    return fit_with_config(make_samples(), SOLVER_CONFIGS[solver_name], ranks, method)


@pytest.fixture
def solver_name():
    """Tests override it with `with_each_solver`."""
    return "dense"


with_each_solver = pytest.mark.parametrize("solver_name", SOLVER_CONFIGS)


@pytest.fixture(params=CASES)
def case(request, solver_name):
    """A model with empty caches; and its dense matrix and mean, which are zero at the cells without data."""
    model = fit_case(request.param, solver_name).isel({})
    return model, np.nan_to_num(model.to_dense()), np.nan_to_num(model.mean.ravel())


def flatten(values):
    return np.nan_to_num(values).reshape(-1, 112)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["grid", "few gaps", "dense", "sparse", "operator"])
@pytest.mark.parametrize("is_noisy", [False, True])
@with_each_solver
def test_the_posterior_equals_dense_algebra(case, kind, is_noisy):
    model, C, mean = case
    random = np.random.default_rng(0)
    H = np.eye(112) if kind in ("grid", "few gaps") else random.normal(size=(9, 112)) * (random.random((9, 112)) < 0.3)
    y = flatten(model.sample(2, seed=1)) @ H.T
    y[random.random(y.shape) < {"grid": 0.8}.get(kind, 0.1)] = np.nan
    noise = random.uniform(0.1, 0.3, y.shape) * is_noisy
    if len(H) == 112:
        posterior = model.condition(y.reshape(2, *SHAPE), noise.reshape(2, *SHAPE))
    else:
        posterior = model.condition(
            y, noise, {"sparse": scipy.sparse.coo_array, "operator": aslinearoperator}.get(kind, np.array)(H)
        )
    actual = flatten(posterior.mean), flatten(posterior.variance()), flatten(posterior.covariance_with((1, 4, 5)))
    for row in range(2):
        observed = ~np.isnan(y[row]) & (H @ C).any(axis=1)
        analysis, errors = reference.condition(C, mean, H[observed], y[row, observed], noise[row, observed])
        for result, expected in zip(actual, (analysis, errors.diagonal(), errors[:, 93])):
            assert_allclose(result[row], expected, atol=1e-7 * np.abs(C).max())
    assert_array_equal(np.isnan(posterior.mean[0]), np.isnan(model.mean))


@pytest.mark.slow
def test_posterior_draws_have_its_mean_and_covariance(case):
    model, C, mean = case
    H = np.random.default_rng(0).normal(size=(30, 112))
    analysis, errors = reference.condition(C, mean, H, H @ mean + 1, 20.0)
    draws = flatten(model.condition(H @ mean + 1, 20.0, H).sample(4000, seed=0))
    valid = C.diagonal() != 0
    whitened = np.linalg.solve(np.linalg.cholesky(errors[np.ix_(valid, valid)]), (draws - analysis)[:, valid].T)
    eigenvalues = np.linalg.eigvalsh(whitened @ whitened.conj().T / 4000)
    assert eigenvalues[0] > 0.65 and eigenvalues[-1] < 1.42  # Marchenko and Pastur's limits are 0.69 and 1.36.


def test_repeated_exact_observations_are_averaged():
    H = np.eye(112)[[50, 50, 70]]
    assert_allclose(fit_case("default").condition([1.0, 3.0, 5.0], noise=0, H=H).mean.ravel()[[50, 70]], [2, 5])


@with_each_solver
def test_the_root_squares_to_the_covariance(case):
    model, C, _ = case
    root = model.sqrt()
    assert root.shape[0] == 112
    assert compute_relative_error(root @ (root.H @ np.eye(112)), C) < 1e-8
    z = np.random.default_rng(0).normal(size=root.shape[1])
    assert np.vdot(np.ones(112), root @ z) == pytest.approx(np.vdot(root.H @ np.ones(112), z))


@with_each_solver
def test_marginal_matches_dense_submatrix(case, tmp_path):
    model, C, _ = case
    model.isel(np.s_[1, [6, 0, 3], 1:]).save(tmp_path / "marginal.nc")
    marginal = tt.load(tmp_path / "marginal.nc")
    cells = np.arange(112).reshape(SHAPE)[1, [6, 0, 3], 1:].ravel()
    expected = C[np.ix_(cells, cells)]
    valid = C.diagonal()[cells] != 0
    assert marginal.mean.shape == (3, 7)
    assert compute_relative_error(np.nan_to_num(marginal.to_dense()), expected) < 1e-10
    assert compute_relative_error(marginal.sqrt() @ (marginal.sqrt().H @ np.eye(21)), expected) < 1e-8
    x = marginal.sample(2, seed=0)
    solved = np.linalg.solve(expected[np.ix_(valid, valid)], x.reshape(2, -1)[:, valid].T).T
    assert compute_relative_error(marginal.solve(x).reshape(2, -1)[:, valid], solved) < 1e-7
    assert "3 x 7" in repr(marginal)


def test_variances_of_sums_and_partial_traces(case):
    model, C, _ = case
    weights = np.random.default_rng(0).normal(size=(7, 8))
    assert model.variance_of(weights) == pytest.approx(
        np.tile(weights.ravel(), 2) @ C.real @ np.tile(weights.ravel(), 2)
    )
    for modes in [(0,), (1, 2), (0, 2), (0, 1, 2), ()]:
        assert_allclose(
            model.diagnostics.partial_trace(modes), reference.compute_partial_trace(C, *SHAPE, modes), atol=1e-10
        )


def test_eofs_project_and_reconstruct(case):
    model, _, mean = case
    weights = np.linspace(0.5, 1, 7)[:, None] * np.ones(SHAPE)
    eofs = model.eofs(4, weights)
    x = model.sample(6, seed=0).reshape(2, 3, *SHAPE)
    scores = (flatten(x) - mean) * weights.ravel() @ flatten(eofs.patterns).conj().T
    assert_allclose(eofs.transform(x), scores.reshape(2, 3, 4), atol=1e-10)
    assert_allclose(eofs.transform(dask.array.from_array(x, 2)).compute(), eofs.transform(x))
    reconstructed = eofs.inverse_transform(eofs.transform(x))
    assert_allclose(flatten(reconstructed), mean + scores @ flatten(eofs.patterns) / weights.ravel(), atol=1e-10)
    degrees_of_freedom = (model.diagnostics.n_samples - 1) * (2 if np.iscomplexobj(x) else 1)
    assert_allclose(eofs.errors, eofs.variances * (2 / degrees_of_freedom) ** 0.5)


DS = make_dataset(add_land(make_smooth_fields(40, SHAPE))).assign_coords(lon=45.0 * np.arange(8))
MODEL = DS.ttcov.fit(DIMS)
PLAIN = fit_case("land")


def make_stations(lats, lons):
    return {"lat": xr.DataArray(lats, dims="station"), "lon": xr.DataArray(lons, dims="station")}


def test_points_between_cells_are_interpolated_as_by_interp():
    points = make_stations([15.0, 20.3, 23.9, 16.1], [10.0, 200.0, 315.0, 77.7])
    observed = DS.isel(time=[3, 4]).interp(**points)
    units = xr.DataArray(np.eye(112).reshape(-1, *SHAPE), dims=("cell", *DIMS))
    H = units.assign_coords(lat=DS.lat, lon=DS.lon).interp(**points).values.reshape(112, 8).T
    noise = xr.Dataset({"t": 0.1, "u": ("station", [0.1, 0.2, 0.3, 0.4])})
    posterior = MODEL.condition(observed, noise)
    rows = observed.to_dataarray().transpose("time", ...).values.reshape(2, 8)
    expected = PLAIN.condition(rows, [0.1] * 5 + [0.2, 0.3, 0.4], H)
    assert_allclose(posterior.mean.u, expected.mean[:, 1])
    assert_allclose(posterior.variance().t, expected.variance()[:, 0])
    assert_array_equal(posterior.mean.time, DS.time[3:5])
    assert (posterior.mean.u.units, posterior.variance().t.units) == ("m/s", "K^2")
    assert posterior.sample(3, seed=0).t.dims == ("sample", "time", "lat", "lon")


def test_points_wrap_in_longitude_and_omit_masked_neighbors():
    model = DS.t.ttcov.fit(("lat", "lon"))

    def compute_analysis(lat, lon):
        return model.condition(xr.DataArray([7.0], make_stations([lat], [lon]), "station"), noise=0).mean

    for lon in (337.5, -22.5):
        assert compute_analysis(17.0, lon).isel(lat=3, lon=[0, -1]).mean() == pytest.approx(7)
    assert compute_analysis(14.0, 45.0).isel(lat=2, lon=1) == pytest.approx(7)
    for point, message in (((50.0, 0.0), "lat=50.0, lon=0.0 lies outside"), ((11.0, 20.0), "no neighbo")):
        with pytest.raises(ValueError, match=message):
            compute_analysis(*point)
    with pytest.raises(ValueError, match="lies outside"):
        model.sel(lon=slice(0, 200)).condition(xr.DataArray([7.0], make_stations([17.0], [300.0]), "station"), 0)


def test_labeled_observations_on_the_grid_are_matched_by_label():
    gappy = make_dataset(add_gaps(add_land(make_smooth_fields(2, SHAPE, seed=1)), 0.7)).assign_coords(lon=DS.lon)
    noise = xr.DataArray([0.1, 0.5], {"time": gappy.time})
    posterior = MODEL.condition(gappy.isel(lat=slice(None, None, -1)).transpose(), noise[::-1])
    expected = PLAIN.condition(gappy.to_dataarray().transpose("time", ...).values, noise.values[:, None, None, None])
    assert_allclose(posterior.mean.t, expected.mean[:, 0])
    point = {"variable": "u", "lat": 17.2, "lon": 91}
    assert_allclose(posterior.covariance_with(point, "nearest").t, expected.covariance_with((1, 3, 2))[:, 0])


@pytest.mark.parametrize(
    "selection", [{"lon": slice(40, 200)}, {"lat": [17.0, 12.4], "variable": ["u"]}, {"lat": 19.3}, {"variable": "u"}]
)
def test_sel_gives_the_marginal_by_label(selection, tmp_path):
    MODEL.sel(selection).save(tmp_path / "marginal.nc")
    marginal = tt.load(tmp_path / "marginal.nc")
    names = np.ravel(selection.get("variable", ["t", "u"]))
    on_grid = {dim: labels for dim, labels in selection.items() if dim != "variable"}
    method = {} if "lon" in selection else {"method": "nearest"}
    xr.testing.assert_allclose(marginal.variance(), MODEL.variance()[names].sel(on_grid, **method))
    data = DS[names].sel(on_grid, **method)
    gappy = DS * np.nan
    for name in names:
        gappy[name].loc[{dim: data[dim] for dim in on_grid}] = data[name]
    assert marginal.score(data) == pytest.approx(MODEL.score(gappy))


def test_a_marginal_at_one_label_refuses_data_from_another(tmp_path):
    MODEL.sel(lon=225, lat=[17.0, 12.4]).save(tmp_path / "marginal.nc")
    marginal = tt.load(tmp_path / "marginal.nc").sel(variable="t")
    data = DS.t.sel(lat=[17.0, 12.4], method="nearest")
    matching = data.sel(lon=225)
    score = marginal.score(matching)
    assert marginal.score(matching.assign_coords(lon=-135)) == marginal.score(matching.drop_vars("lon")) == score
    for mismatched in (data.sel(lon=0), data):
        for operation in (marginal.score, marginal.impute, marginal.condition):
            with pytest.raises(ValueError, match=r"at lon=225\.0, and the data has lon=0\.0"):
                operation(mismatched)


def test_labeled_eofs_transform():
    eofs = MODEL.eofs(3)
    scores = eofs.transform(DS.chunk(time=9))
    assert scores.dims == ("time", "mode")
    assert_allclose(scores, PLAIN.eofs(3).transform(DS.to_dataarray().transpose("time", ...).values), atol=1e-7)
    xr.testing.assert_allclose(eofs.transform(eofs.inverse_transform(scores.compute())), scores)


def test_surface_and_level_variables_fit_together(tmp_path):
    X = make_smooth_fields(40, (4, 5, 6))
    ds = make_data_array(X[:, :3]).rename(variable="level").assign_coords(level=[850, 500, 200]).to_dataset(name="t")
    ds["ps"] = make_data_array(X).isel(variable=3, drop=True)
    ds.ttcov.fit((("variable", "level"), "lat", "lon")).save(tmp_path / "model.nc")
    model = tt.load(tmp_path / "model.nc")
    plain = tt.fit(X)
    assert model.variance().ps.dims == ("lat", "lon")
    assert_allclose(model.variance().ps, plain.variance()[3])
    assert model.score(ds.isel(level=[2, 0, 1])) == pytest.approx(plain.score(X))
    assert model.diagnostics.n_masked == 0
    assert_allclose(
        model.covariance_with({"variable": "ps", "lat": 10.1, "lon": -20.7}).t, plain.covariance_with((3, 0, 0))[:3]
    )
    gappy = X.copy()
    gappy[:, 3] = np.nan
    assert_allclose(model.impute(ds.assign(ps=ds.ps * np.nan).isel(level=[2, 0, 1])).ps, plain.impute(gappy)[:, 3])
    assert_allclose(model.sel(level=[200, 500]).variance().ps, plain.variance()[3])
    assert_allclose(model.sel(variable="ps").variance().ps, plain.variance()[3])
    points = make_stations([12.0], [-19.0])
    analysis = model.condition(ds.isel(time=0).interp(**points), noise=0).mean
    xr.testing.assert_allclose(analysis.interp(**points), ds.isel(time=0).interp(**points))


@cache
def fit_surface_and_levels():
    X = make_smooth_fields(40, (4, 5, 6))
    ds = make_data_array(X[:, :3]).rename(variable="level").assign_coords(level=[850, 500, 200]).to_dataset(name="t")
    ds["ps"] = make_data_array(X).isel(variable=3, drop=True)
    return ds.isel(time=0), ds.ttcov.fit((("variable", "level"), "lat", "lon"))


@pytest.mark.parametrize("points", [{}, make_stations([12.0, 15.0], [-19.0, -18.0])])
@pytest.mark.parametrize(("name", "other"), [("ps", "t"), ("t", "ps")])
def test_variables_that_are_left_out_are_not_observed(points, name, other):
    sample, model = fit_surface_and_levels()
    observed = sample.interp(points) if points else sample
    expected = model.condition(observed.assign({other: observed[other] * np.nan}), {name: 0.1, other: 9.0})
    for x in (observed[[name]], observed[name]):
        xr.testing.assert_allclose(model.condition(x, 0.1).mean, expected.mean)
        xr.testing.assert_allclose(model.condition(x, {name: 0.1}).variance(), expected.variance())


def test_a_surface_variable_is_observed_beside_points_between_levels():
    sample, model = fit_surface_and_levels()
    points = make_stations([12.0, 15.0], [-19.0, -18.0]) | {"level": xr.DataArray([300.0, 600.0], dims="station")}
    xr.testing.assert_allclose(model.condition(sample.interp(points), 0).mean.interp(points), sample.interp(points))


def test_surface_and_level_variables_take_one_weight_each():
    _, model = fit_surface_and_levels()
    assert model.variance_of({"t": 0, "ps": 2}) == pytest.approx(4 * model.sel(variable="ps").variance_of(1))


def test_no_observations_leave_the_prior():
    model = DS.t.ttcov.fit(("lat", "lon"))
    posterior = model.condition(DS.t[0].interp(make_stations([17.0], [10.0]))[:0], 0.1)
    assert_allclose(posterior.mean, model.mean)
    assert_allclose(posterior.variance(), model.variance())


def test_weights_ignore_the_valid_range_of_the_data():
    weights = xr.ones_like(DS.lat).assign_attrs(valid_range=[200, 350])
    assert MODEL.variance_of(weights) == MODEL.variance_of(np.array(1.0)) == MODEL.variance_of(1)


def test_noise_is_converted_to_the_units_of_the_variance():
    pytest.importorskip("pint_xarray")
    model = DS.t.ttcov.fit(("lat", "lon"))
    noise = xr.DataArray(1e5).pint.quantify("mK^2")
    assert_allclose(model.condition(DS.t[0], noise).mean, model.condition(DS.t[0], 0.1).mean)


def test_sel_takes_the_tuples_of_a_multiindex():
    model = DS.t.stack(cell=("lat", "lon")).ttcov.fit(("cell",))
    cells = list(model.mean.get_index("cell")[[30, 20]])
    assert_allclose(model.sel(cell=cells).variance(), model.variance()[[30, 20]])


def test_a_marginal_of_surface_variables_has_no_levels():
    sample, model = fit_surface_and_levels()
    assert model.sel(variable=["ps"]).score(sample[["ps"]]) == pytest.approx(model.sel(variable="ps").score(sample.ps))


@pytest.mark.parametrize("fields", [make_local_fields, make_complex_fields])
def test_a_weighted_sums_error_variance_matches_dense_algebra(fields):
    X = fields(43, SHAPE)
    weights = fields(1, SHAPE, seed=1)[0]
    model = make_data_array(X[:40]).ttcov.fit(DIMS)
    observed = make_data_array(add_gaps(X[40:], 0.7))
    actual = model.condition(observed, noise=0.1).variance_of(observed[0].drop_vars("time").copy(data=weights))
    assert_array_equal(actual.time, observed.time)
    C = model.to_dense().values.reshape(112, 112)
    w = weights.ravel()
    for variance, mask in zip(actual.values, observed.notnull().values.reshape(3, -1)):
        errors = C - C[:, mask] @ np.linalg.solve(C[np.ix_(mask, mask)] + 0.1 * np.eye(mask.sum()), C[mask])
        assert variance == pytest.approx((w @ errors @ w.conj()).real)


def test_a_station_in_the_polar_cap_takes_the_last_latitude():
    coords = {"lat": np.arange(80.0, -20, -20), "lon": np.arange(0.0, 360, 60)}
    model = xr.DataArray(make_smooth_fields(30, (1, 5, 6))[:, 0], coords, ("time", *coords)).ttcov.fit(("lat", "lon"))

    def compute_analysis(lat):
        return model.condition(xr.DataArray([1.0], {"lat": ("s", [lat]), "lon": ("s", [75.0])}, "s"), noise=0.1).mean

    assert_allclose(compute_analysis(88.0), compute_analysis(80.0))
    for lat in (91.0, -5.0):
        with pytest.raises(ValueError, match="outside the model's grid"):
            compute_analysis(lat)
