"""Fill values, packing and valid ranges, against the data that was stored."""

import netCDF4
import numpy as np
import pytest
import xarray as xr
from examples import DIMS, make_data_array, make_smooth_fields
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import ttcov_nb as tt
from ttcov_nb.labeled.decoding import decode_variable

X = make_smooth_fields(30, (3, 4, 5))
DA = make_data_array(X)
FIELD = (np.round(20 * X[:, 0]) / 20).clip(0, 12)
FIELD_DIMS = ("time", "lat", "lon")
PACKED = {"scale_factor": 0.05, "add_offset": 1.0}
SCALED_FLOAT = {"scale_factor": np.float32(0.5), "add_offset": np.float32(6), "valid_range": np.array([-12, 12], "f4")}


def write_field(path, dtype, attrs, flag=None):
    """Write FIELD, with two entries that hold ``flag`` or, by default, netCDF's default fill value."""
    values = (FIELD - attrs.get("add_offset", 0)) / attrs.get("scale_factor", 1)
    if np.dtype(dtype).kind != "f":
        values = values.round().astype(int).astype(dtype)
    values[3, 1, :2] = netCDF4.default_fillvals[dtype] if flag is None else flag
    with netCDF4.Dataset(path, "w") as file:
        for dim, size in zip(FIELD_DIMS, FIELD.shape):
            file.createDimension(dim, size)
        variable = file.createVariable("t", dtype, FIELD_DIMS)
        variable.setncatts(attrs)
        variable.set_auto_maskandscale(False)
        variable[:] = values
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "flag", "attrs"),
    [
        ("f4", None, {}),
        ("f8", None, {}),
        ("i2", None, PACKED),
        ("f4", None, PACKED),
        ("f8", -5, {"valid_min": 0.0}),
        ("f4", 99, {"valid_max": np.float32(12)}),
        ("f4", 99, {"valid_range": np.array([0, 12], "i4")}),
        ("i2", 500, PACKED | {"valid_range": np.array([-20, 220], "i2")}),
        ("i2", 500, PACKED | {"valid_range": np.array([0, 12], "f4")}),
        ("i2", 500, {"scale_factor": -0.05, "valid_range": np.array([-240, 0], "i2")}),
        ("f4", -13, SCALED_FLOAT),
        ("i1", -1, {"scale_factor": 0.05, "_Unsigned": "true", "valid_range": np.array([0, -6], "i1")}),
    ],
)
def test_cf_missing_values_become_gaps(dtype, flag, attrs, tmp_path):
    path = write_field(tmp_path / "data.nc", dtype, attrs, flag)
    clean = FIELD.copy()
    clean[3, 1, :2] = np.nan
    expected = tt.fit(clean, method="kronecker")
    for options in ({}, {"decode_cf": False}, {"chunks": {"time": 7}}):
        with xr.open_dataset(path, **options) as dataset:
            model = dataset.ttcov.fit(("lat", "lon"), method="kronecker")
            assert model.diagnostics.n_gaps == 2
            assert_allclose(model.variance().t, expected.variance(), rtol=1e-4)
            assert model.score(dataset) == pytest.approx(expected.score(clean), rel=1e-4)
            assert expected.score(dataset.t) == pytest.approx(expected.score(clean), rel=1e-4)
            assert tt.fit(dataset.t, method="kronecker").diagnostics.n_gaps == 2


def test_netcdf4_variable_keeps_its_mask(tmp_path):
    with netCDF4.Dataset(write_field(tmp_path / "data.nc", "f4", {})) as file:
        model = tt.fit(file["t"])
        assert model.diagnostics.n_gaps == 2
        assert model.score(file["t"]) == model.score(file["t"][:])


@pytest.mark.parametrize(
    "transform",
    [
        lambda data: data.where(data.notnull()),
        lambda data: data.astype("f4"),
        lambda data: data.astype(int),
        lambda data: data.coarsen(time=2).mean(),
        lambda data: data - data.mean("time"),
    ],
    ids=["where", "astype float", "astype int", "coarsen", "anomaly"],
)
def test_packed_range_is_not_applied_without_its_scale(transform, tmp_path):
    attrs = {"scale_factor": 0.05, "add_offset": -3.0, "valid_range": np.array([4, 400], "i2")}
    data = transform(xr.load_dataarray(write_field(tmp_path / "data.nc", "i2", attrs, flag=100)))
    assert "valid_range" in data.attrs
    assert (data < 4).any()
    model = data.ttcov.fit(("lat", "lon"), method="kronecker")
    assert model.diagnostics.n_gaps == 0
    assert_array_equal(model.impute(data), data)


def test_float_range_without_encoding_raises_only_if_it_would_mask(tmp_path):
    data = xr.load_dataarray(write_field(tmp_path / "data.nc", "f4", SCALED_FLOAT, flag=0)).astype(float)
    assert_array_equal(decode_variable(data.variable), data)
    data[0, 0, 0] = 12.5
    with pytest.raises(ValueError, match=r"1 of 600 values lie outside.*packed units"):
        decode_variable(data.variable)


@pytest.mark.slow
@given(st.integers(1, 30), st.integers(1, 5), st.sampled_from([1, 25, 100]))
def test_range_check_is_independent_of_chunks(time_chunk, lon_chunk, outside_count):
    values = FIELD.copy()
    values.flat[:outside_count] = -1.0 - np.arange(outside_count)
    variable = xr.Variable(FIELD_DIMS, values, {"valid_min": 0.0})
    for data in (variable, variable.chunk({"time": time_chunk, "lon": lon_chunk})):
        if outside_count == 100:
            with pytest.raises(ValueError, match="100 of 600 values lie outside"):
                decode_variable(data)
        else:
            assert_array_equal(decode_variable(data), np.where(values < 0, np.nan, values))


def test_default_integer_fill_value_applies_to_netcdf_and_not_zarr():
    values = np.array([1, 65535], "u2")
    netcdf_variable = xr.Variable("x", values, encoding={"dtype": values.dtype, "chunksizes": (2,)})
    zarr_variable = xr.Variable("x", values, encoding={"dtype": values.dtype, "chunks": (2,), "compressors": ()})
    assert_array_equal(decode_variable(netcdf_variable), [1, np.nan])
    assert_array_equal(decode_variable(zarr_variable), values)


def test_stale_range_and_undeclared_fill_value_raise():
    with pytest.raises(ValueError, match="outside the data's valid range"):
        (DA - DA.mean("time")).assign_attrs(valid_min=0).ttcov.fit(DIMS)
    flagged = DA.where(DA.time != DA.time[3], np.float32(1e20))
    with pytest.raises(ValueError, match="likely a fill value"):
        flagged.ttcov.fit(DIMS)
    with pytest.raises(ValueError, match="likely a fill value"):
        DA.ttcov.fit(DIMS, method="kronecker").score(flagged)


def test_valid_range_of_the_first_file_does_not_mask_the_others(tmp_path):
    values = np.random.default_rng(0).normal(size=(6, 10, 5))
    for index, part in enumerate(values):
        attrs = {"valid_min": part.min(), "valid_max": part.max()}
        times = {"time": 10 * index + np.arange(10)}
        xr.Dataset({"t": (("time", "x"), part, attrs)}, times).to_netcdf(tmp_path / f"{index}.nc")
    with xr.open_mfdataset(sorted(tmp_path.glob("*.nc"))) as dataset, pytest.raises(ValueError, match="valid_m"):
        dataset.t.load().ttcov.fit(("x",), "time")
