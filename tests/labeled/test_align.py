"""Matching of labels, and the checks that data is on the model's grid."""

import cftime
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from examples import DIMS, make_data_array, make_smooth_fields
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import ttcov_nb  # noqa: F401
from ttcov_nb.labeled.align import find_label_index

DA = make_data_array(make_smooth_fields(30, (3, 4, 5)))
FIELD = DA.isel(variable=0, drop=True)
WRF_DIMS = ("Time", "south_north", "west_east")


def fit_field(data):
    return data.ttcov.fit(data.dims[-2:], method="kronecker")


def make_wrf_field():
    latitude = np.add.outer(np.linspace(30, 35, 4), 0.1 * np.arange(5)).astype("f4")
    return xr.DataArray(FIELD.values, {"XLAT": (WRF_DIMS, np.broadcast_to(latitude, FIELD.shape))}, WRF_DIMS)


def test_longitudes_match_across_conventions():
    eastward = DA.assign_coords(lon=[0.0, 72, 144, 216, 288])
    centered = eastward.assign_coords(lon=(eastward.lon + 180) % 360 - 180).sortby("lon")
    model = eastward.ttcov.fit(DIMS)
    assert model.score(centered) == model.score(eastward)
    assert_array_equal(model.whiten(centered).lon, centered.lon)
    xr.testing.assert_equal(model.covariance_with(("t", 10.1, -72)), model.covariance_with(("t", 10.1, 288)))


@given(st.lists(st.integers(0, 359), min_size=1, max_size=8, unique=True), st.integers(-1000, 1000))
def test_nearest_longitude_minimizes_circular_distance(longitudes, target):
    grid = xr.Dataset(coords={"x": ("x", np.array(longitudes, float), {"units": "degrees_east"})})
    distances = np.abs((np.array(longitudes) - target + 180) % 360 - 180)
    assert distances[find_label_index(target, grid, "x", len(longitudes), "nearest")] == distances.min()


@pytest.mark.parametrize(
    ("start", "step", "attrs"),
    [
        (5e5, 1e3, {}),
        (0, 50, {"units": "m"}),
        (0, 50, {"standard_name": "projection_x_coordinate"}),
        (0, 50, {"standard_name": "longitude", "units": "km"}),
        (0, 50, {}),
    ],
)
def test_projected_lon_does_not_wrap(start, step, attrs):
    data = FIELD.assign_coords(lon=("lon", start + step * np.arange(5.0), attrs))
    model = fit_field(data)
    assert model.sel(lon=start + 4 * step + 170, method="nearest").mean.lon == start + 4 * step
    with pytest.raises(ValueError, match="another grid"):
        model.score(data.assign_coords(lon=data.lon + 360))


@pytest.mark.parametrize("model_attrs", [{"units": "degrees_east"}, {"units": "degrees"}, {}])
def test_degrees_west_are_not_degrees_east(model_attrs):
    def assign_lon_attrs(attrs):
        return FIELD.assign_coords(lon=FIELD.lon.assign_attrs(attrs))

    model = fit_field(assign_lon_attrs(model_attrs))
    for units in ("degree_E", "degrees", "Degrees East"):
        assert model.score(assign_lon_attrs({"units": units})) == model.score(FIELD)
    with pytest.raises(ValueError, match="'lon' is in 'degrees_west'"):
        model.score(assign_lon_attrs({"units": "degrees_west"}))


@pytest.mark.parametrize("chunks", [None, {"Time": 7}])
def test_grid_coordinate_with_sample_dim_is_checked(chunks):
    data = make_wrf_field() if chunks is None else make_wrf_field().chunk(chunks)
    model = fit_field(data)
    assert_array_equal(model.mean.XLAT, data.XLAT[0])
    assert model.whiten(data).XLAT.dims == WRF_DIMS
    assert model.condition(data[:2], 0.1).mean.XLAT.dims == WRF_DIMS[1:]
    shifted_last = data.assign_coords(XLAT=data.XLAT + (data.Time == 29))
    for other in (shifted_last, shifted_last[-1]):
        with pytest.raises(ValueError, match=r"'XLAT' is 31\.0 where the model's is 30\.0"):
            model.score(other)
    with pytest.raises(ValueError, match="XLAT"):
        fit_field(data.assign_coords(XLAT=data.XLAT[0])).score(shifted_last)


def test_curvilinear_coordinate_is_checked_beside_index_labels():
    data = make_wrf_field().assign_coords(south_north=np.arange(4), west_east=np.arange(5))
    model = fit_field(data)
    assert model.score(data[:, ::-1]) == model.score(data)
    with pytest.raises(ValueError, match="XLAT"):
        model.score(data.assign_coords(XLAT=data.XLAT + 20))


def test_flags_and_masks_do_not_identify_the_grid():
    def assign_flags(value):
        flags = (FIELD.dims, np.full(FIELD.shape, float(value)))
        return FIELD.assign_coords(flag=flags, region=FIELD[0].variable > value)

    model = fit_field(assign_flags(0))
    assert model.score(assign_flags(100)) == model.score(FIELD)


def test_moving_grid_has_no_fixed_coordinate():
    data = make_wrf_field()
    data = data.assign_coords(XLAT=data.XLAT + data.Time)
    assert "XLAT" not in fit_field(data).mean.coords


@pytest.mark.parametrize(
    ("name", "attrs"), [("height", {}), ("level", {}), ("plev", {"axis": "Z"}), ("h", {"positive": "up"})]
)
def test_different_scalar_height_raises(name, attrs):
    model = fit_field(FIELD.assign_coords({name: ((), 2.0, attrs)}))
    assert model.score(FIELD.assign_coords({name: np.float32(2)})) == model.score(FIELD)
    for other in (10.0, ("time", np.full(30, 10.0))):
        with pytest.raises(ValueError, match=rf"at {name}=2\.0, and the data has {name}=10\.0"):
            model.score(FIELD.assign_coords({name: other}))


def test_scalar_coordinates_that_describe_samples_may_differ():
    model = fit_field(FIELD.assign_coords(member=1, id=4, reference_time=np.datetime64("2020")))
    other = FIELD.assign_coords(member=2, id=5, reference_time=np.datetime64("2021"))
    assert model.score(other) == model.score(FIELD)


def test_float32_poles_and_missing_group_labels():
    polar = DA.assign_coords(lat=np.array([7.6e-6, 30, 60, 90], "f4"))
    model = polar.ttcov.fit(DIMS, groups=pd.array([1, 2, pd.NA] * 10, "Int64"))
    with np.errstate(invalid="ignore"):
        weights = np.sqrt(np.cos(np.deg2rad(polar.lat)))
    assert_allclose(model.eofs(2, weights).variances, model.eofs(2, weights.fillna(0)).variances)
    exact = model.covariance_with({"variable": "u", "lat": 0, "lon": -19.6})
    xr.testing.assert_equal(model.covariance_with({"variable": "u", "lat": 11, "lon": -19.5}, method="nearest"), exact)


def test_sel_passes_other_methods_to_xarray():
    assert fit_field(FIELD).sel(lat=12.3, method="pad").mean.lat == 10.1


CFTIME_LABELS = xr.date_range("2001-02-26", periods=5, freq="2D", calendar="360_day", use_cftime=True)


@pytest.mark.parametrize(
    ("labels", "target"),
    [
        (CFTIME_LABELS, cftime.Datetime360Day(2001, 2, 29, 12)),
        (CFTIME_LABELS, "2001-02-29T12"),
        (pd.date_range("2300", periods=5, freq="2D", unit="s"), np.datetime64("2300-01-04T12")),
        (pd.date_range("2020", periods=5, freq="2D", tz="Asia/Tokyo"), pd.Timestamp("2020-01-04T03", tz="UTC")),
        (pd.to_timedelta([0, 2, 4, 6, 200000], "D"), np.timedelta64(84, "h")),
    ],
    ids=["cftime", "cftime text", "after 2262", "time zone", "duration"],
)
def test_times_have_nearest_labels_and_interpolate(labels, target):
    """The target lies three quarters of the way from the second label to the third."""
    data = FIELD.assign_coords(lon=labels).rename(lon="lead").isel(lead=[4, 1, 2, 0, 3])
    model = fit_field(data)
    assert_allclose(model.sel(lead=target, method="nearest").variance(), model.variance()[:, 2])
    assert model.correlation_with({"lat": 10.1, "lead": target}, "nearest")[0, 2] == pytest.approx(1)
    point = xr.DataArray([7.0], {"lat": ("point", [10.1]), "lead": ("point", [target])}, "point")
    analysis = model.condition(point, noise=0).mean.values
    assert 0.25 * analysis[0, 1] + 0.75 * analysis[0, 2] == pytest.approx(7)


def test_date_in_another_calendar_raises():
    model = fit_field(FIELD.assign_coords(lon=CFTIME_LABELS))
    with pytest.raises(ValueError, match="along 'lon' must be comparable"):
        model.sel(lon=cftime.DatetimeNoLeap(2001, 2, 27), method="nearest")
