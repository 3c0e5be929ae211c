"""Observations between cells, against SciPy's interpolation, and the default of ``noise``."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from examples import make_smooth_fields
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.interpolate import interpn

import ttcov_nb as tt
from ttcov_nb.labeled.prepare import prepare_samples

X = make_smooth_fields(30, (2, 4, 5))
COORDS = {"lat": [40.1, 30.1, 25.1, 10.1], "lon": np.arange(5.0)}
FIELD = xr.DataArray(X[:, 0], COORDS, ("time", "lat", "lon"), name="t")
DATASET = xr.Dataset({"t": FIELD, "u": FIELD.copy(data=X[:, 1])})
LAYOUT = prepare_samples(FIELD, ("lat", "lon"), None, None, {}).layout
NO_CELLS = np.zeros(LAYOUT.shape, bool)


def make_station(lat, lon, value=7.0):
    return xr.DataArray([value], {"lat": ("station", [lat]), "lon": ("station", [lon])}, "station", name="t")


@given(st.floats(10.1, 40.1), st.floats(0, 4))
def test_operator_matches_scipy_interpolation(lat, lon):
    operator = LAYOUT.read_observations(make_station(lat, lon), 0.1, None, NO_CELLS).operator
    expected = interpn(tuple(COORDS.values()), X[0, 0], [lat, lon])
    assert_allclose(operator @ X[0, 0].ravel(), expected, atol=1e-3)  # Labels have a tolerance of 1e-4 steps.


def test_station_beside_constant_cell_raises():
    constant_mask = NO_CELLS.copy()
    constant_mask[:2, :, :2] = True

    def read(station):
        return LAYOUT.read_observations(station, 0.1, None, NO_CELLS, constant_mask)

    with pytest.raises(ValueError, match=r"lat=27.0, lon=1.0 .* constant cell at lat=30.1, lon=1.0"):
        read(make_station(27.0, 1.0))
    assert np.isnan(read(make_station(27.0, 1.0, value=np.nan)).values).all()
    for lat, lon in ((35.0, 0.5), (20.0, 1.0), (np.float32(25.1), 1.0), (35.0, 2.0)):
        assert not np.isnan(read(make_station(lat, lon)).values).any()


def test_constant_cells_are_checked_for_one_variable_of_a_dataset():
    layout = prepare_samples(DATASET, ("variable", "lat", "lon"), None, None, {}).layout
    masked = np.zeros(layout.shape, bool)
    constant_mask = masked.copy()
    constant_mask[1, 0, 0] = True
    layout.read_observations(make_station(35.0, 0.5), 0.1, None, masked, constant_mask)
    with pytest.raises(ValueError, match="constant cell"):
        layout.read_observations(make_station(35.0, 0.5).rename("u"), 0.1, None, masked, constant_mask)


def test_station_height_is_not_compared_with_scalar_height():
    model = FIELD.assign_coords(height=2.0).ttcov.fit(("lat", "lon"), method="kronecker")
    station = make_station(20.0, 1.5)
    with_height = station.assign_coords(height=("station", [350.0]))
    assert_allclose(model.condition(with_height, 0.1).mean, model.condition(station, 0.1).mean)


def test_noise_series_is_matched_by_station():
    table = pd.DataFrame({"lat": [20.0, 30.0], "lon": [1.5, 2.5], "t": [7.0, 8.0]}, ["a", "b"])
    stations = table.to_xarray().set_coords(["lat", "lon"])["t"]
    observed = LAYOUT.read_observations(stations, pd.Series({"b": 0.2, "a": 0.1}), None, NO_CELLS)
    assert_allclose(observed.noise, [[0.1, 0.2]])


def test_noise_is_required_for_points_and_operators():
    array_model = tt.fit(X[:, 0], method="kronecker")
    field_model = FIELD.ttcov.fit(("lat", "lon"), method="kronecker")
    dataset_model = DATASET.ttcov.fit(("variable", "lat", "lon"), method="kronecker")
    H = np.full((1, 20), 0.05)
    for model, x, operator in (
        (field_model, make_station(20.0, 1.5), None),
        (dataset_model, make_station(20.0, 1.5), None),
        (field_model, xr.DataArray([7.0], dims="observation"), H),
        (field_model, [7.0], H),
        (array_model, [7.0], H),
    ):
        with pytest.raises(ValueError, match="noise is required"):
            model.condition(x, H=operator)
    assert array_model.condition([7.0], noise=0, H=H).mean.mean() == pytest.approx(7)
    assert field_model.condition(make_station(20.0, 1.5), 0).mean.interp(lat=20, lon=1.5) == pytest.approx(7)


def test_noise_defaults_to_zero_on_the_grid():
    model = DATASET.ttcov.fit(("variable", "lat", "lon"), method="kronecker")
    assert_allclose(model.condition(FIELD[0]).mean.t, FIELD[0])
