"""Models of DataArrays and Datasets, against the models of their plain arrays."""

from pathlib import Path

import dask.array
import iris_sample_data
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from examples import (
    DIMS,
    add_gaps,
    make_complex_fields,
    make_data_array,
    make_dataset,
    make_smooth_fields,
    make_unusual_labels,
)
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import ttcov_nb as tt
from ttcov_nb.estimation.options import METHODS

X = make_smooth_fields(30, (3, 4, 5))
DA = make_data_array(X)
DS = make_dataset(X)
ARRAY_MODEL = tt.fit(X)
MODEL = DA.ttcov.fit(DIMS)
DS_MODEL = DS.ttcov.fit(DIMS, "time")
POINT = {"variable": "u", "lat": 12.4, "lon": -18.5}
FIELD_OPERATIONS = ["matvec", "solve", "whiten", "impute"]


@given(st.permutations(DA.dims), st.sampled_from(["f4", "f8"]))
def test_fit_is_independent_of_storage_order(order, dtype):
    stored = DA.astype(dtype).transpose(*order).copy(data=np.ascontiguousarray(DA.astype(dtype).transpose(*order)))
    expected = tt.fit(X.astype(dtype), (2, 3), "hardtth").to_dense()
    assert_array_equal(
        stored.ttcov.fit(DIMS, ranks=(2, 3), method="hardtth").to_dense().values.reshape(60, 60), expected
    )


def test_outputs_match_array_model_and_have_labels():
    dense = MODEL.to_dense()
    assert dense.dims == (*DIMS, "variable_2", "lat_2", "lon_2")
    assert_array_equal(dense.values.reshape(60, 60), ARRAY_MODEL.to_dense())
    assert_array_equal(dense.lat_2, DA.lat)
    xr.testing.assert_allclose(MODEL.mean, DA.mean("time"))
    xr.testing.assert_allclose(MODEL.variance(), DA.mean("time").copy(data=ARRAY_MODEL.variance()))
    assert_array_equal(MODEL.covariance_with(POINT), ARRAY_MODEL.covariance_with((1, 1, 2)))
    assert_array_equal(MODEL.correlation_with(tuple(POINT.values())), ARRAY_MODEL.correlation_with((1, 1, 2)))
    assert [factor.dims for factor in MODEL.factors] == [
        ("j", "variable", "variable_2"),
        ("j", "k", "lat", "lat_2"),
        ("k", "lon", "lon_2"),
    ]
    assert MODEL.sample(2, seed=0).dims == ("sample", *DIMS)
    weights = np.cos(np.deg2rad(DA.lat))
    assert_allclose(MODEL.eofs(2, weights[::-1]).patterns, ARRAY_MODEL.eofs(2, weights.values[:, None]).patterns)
    # New models: a factorization that another test has cached changes the rounding.
    assert DA.ttcov.fit(DIMS).score(DA) == DS.ttcov.fit(DIMS, "time").score(DS) == tt.fit(X).score(X)
    assert MODEL.sampling_error(DA) == ARRAY_MODEL.sampling_error(X)
    assert "(variable: 3) x (lat: 4) x (lon: 5)" in repr(MODEL)


def test_dataset_model_returns_datasets_with_units():
    def get_units(ds):
        return [variable.attrs.get("units") for variable in ds.values()]

    assert_array_equal(DS_MODEL.variance().to_dataarray(), ARRAY_MODEL.variance())
    assert get_units(DS_MODEL.variance()) == ["K^2", "(m/s)^2", "Pa^2"]
    assert get_units(DS_MODEL.covariance_with(POINT)) == ["K (m/s)", "(m/s)^2", "Pa (m/s)"]
    assert get_units(DS_MODEL.correlation_with(POINT)) == get_units(DS_MODEL.whiten(DS)) == ["1"] * 3
    assert get_units(DS_MODEL.solve(DS)) == ["K^-1", "(m/s)^-1", "Pa^-1"]
    assert get_units(DS_MODEL.matvec(DS)) == [None] * 3
    for output in (
        DS_MODEL.mean,
        DS_MODEL.sample(1),
        DS_MODEL.matvec(DS_MODEL.solve(DS)),
        *DS_MODEL.impute(DS, return_std=True),
    ):
        assert get_units(output) == ["K", "m/s", "Pa"]
    assert "units" not in DS_MODEL.to_dense().attrs
    assert MODEL.to_dense().units == MODEL.eofs(1).variances.units == "K^2"
    reordered = DS[["v", "t", "u"]].assign(u=DS.u.T)
    xr.testing.assert_identical(DS_MODEL.whiten(reordered).u, DS_MODEL.whiten(DS).u.T)


def test_different_units_raise():
    with pytest.raises(ValueError, match="'v' is in 'hPa', and the model in 'Pa'"):
        DS_MODEL.score(DS.assign(v=(DS.v / 100).assign_attrs(units="hPa")))


@pytest.mark.parametrize("operation", FIELD_OPERATIONS)
def test_input_is_matched_by_label_and_output_keeps_its_order(operation):
    def rearrange(data):
        data = data.isel(lat=slice(None, None, -1), lon=[2, 0, 1, 4, 3], time=slice(3))
        data = data.assign_coords(lat=data.lat.astype("f4"), time=[7, 8, 9])
        return data.expand_dims(member=["a", "b"]).transpose("lon", "member", "variable", "time", "lat")

    x = DA.where(DA.lon != DA.lon[1]) if operation == "impute" else DA
    result = getattr(MODEL, operation)(rearrange(x))
    xr.testing.assert_allclose(result, rearrange(getattr(MODEL, operation)(x)))
    assert result.lat.dtype == np.float32
    distances = MODEL.mahalanobis(rearrange(DA))
    xr.testing.assert_allclose(
        distances, xr.DataArray([ARRAY_MODEL.mahalanobis(X[:3])] * 2, {"member": ["a", "b"], "time": [7, 8, 9]})
    )


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (DA.assign_coords(lat=DA.lat + 0.01), "dim 'lat'.*lacks the label 10.1"),
        (DA.isel(lon=slice(1, None)), "dim 'lon'.*lacks the label -20.7"),
        (DA.reindex(variable=list("tuvw")), "dim 'variable'.*model lacks its label 'w'"),
        (DA.assign_coords(variable=list("ttv")), "dim 'variable' has the label 't' more than once"),
        (DA.drop_vars("lat").isel(lat=slice(2)), "dim 'lat' has length 2"),
        (DA.isel(lat=0), "lacks the model's dims 'lat'"),
    ],
)
def test_different_grid_raises(new, message):
    with pytest.raises(ValueError, match=message):
        MODEL.solve(new)


def test_unlabeled_input_raises():
    with pytest.raises(TypeError, match="must be an xarray DataArray"):
        MODEL.solve(X)
    with pytest.raises(KeyError, match=r"'lat'.*nearest is 12\.[34]"):
        MODEL.covariance_with(POINT | {"lat": 12})


@pytest.mark.slow
@pytest.mark.parametrize("name", make_unusual_labels(X))
def test_unusual_labels_are_preserved(name):
    data = make_unusual_labels(X)[name]
    before = data.copy(deep=True)
    dims = data.dims[1:]
    model = data.ttcov.fit(dims)
    xr.testing.assert_identical(model.variance().coords.to_dataset(), data.isel(time=0, drop=True).coords.to_dataset())
    dense = model.to_dense()
    assert_array_equal(dense.values.reshape(60, 60), ARRAY_MODEL.to_dense())
    assert len(set(dense.dims)) == 6
    assert len(dense.coords) == sum(2 if coord.dims else 1 for coord in model.mean.coords.values())
    point = {dim: data.get_index(dim)[1] for dim in dims}
    assert_array_equal(model.covariance_with(point), ARRAY_MODEL.covariance_with((1, 1, 1)))
    shuffled = data.isel({dim: slice(None, None, -1) for dim in dims if dim in data.xindexes})
    xr.testing.assert_allclose(model.whiten(shuffled).reindex_like(data), data.copy(data=ARRAY_MODEL.whiten(X)))
    assert [factor.shape for factor in model.factors] == [factor.shape for factor in ARRAY_MODEL.factors]
    xr.testing.assert_identical(data, before)


@pytest.mark.parametrize("coords", [{"units": ("variable", ["K", "m/s", "Pa"])}, {"variable": "t"}])
def test_coordinates_of_former_variable_dim_are_ignored(coords):
    clean = make_dataset(X)
    ds = clean.assign_coords(coords)
    model, expected = (data.ttcov.fit(DIMS, ranks=2) for data in (ds, clean))
    xr.testing.assert_identical(model.variance(), expected.variance())
    assert_allclose(model.whiten(ds)["u"], expected.whiten(clean)["u"])


def test_different_curvilinear_grid_raises():
    data = make_unusual_labels(X)["curvilinear"]
    with pytest.raises(ValueError, match=r"another grid.*'latitude'"):
        data.ttcov.fit(data.dims[1:]).whiten(data.isel(y=slice(None, None, -1)))


def test_stacked_dims_are_unstacked_in_outputs():
    values = make_smooth_fields(24, (6, 4, 5))
    data = xr.DataArray(values.reshape(8, 3, 2, 3, 4, 5), dims=("time", "member", "field", "level", "y", "x"))
    data = data.assign_coords(level=[850, 500, 200], member=[1, 2, 3]).transpose("x", "level", "member", ...)
    model = data.ttcov.fit((("field", "level"), "y", "x"), ("time", "member"), groups="member")
    array_model = tt.fit(values, groups=np.tile([1, 2, 3], 8))
    assert model.variance().dims == ("field", "level", "y", "x")
    assert_array_equal(model.variance().values.reshape(6, 4, 5), array_model.variance())
    assert model.factors.U.dims == ("j", "field", "level", "field_2", "level_2")
    assert_array_equal(
        model.covariance_with({"field": 1, "level": 500, "y": 0, "x": 2}).values.ravel(),
        array_model.covariance_with((4, 0, 2)).ravel(),
    )
    assert model.whiten(data).dims == data.dims


def test_two_dims_give_a_two_way_model():
    model = DS[["t"]].ttcov.fit(("lon", "lat"), ranks=2, method="hardtth")
    assert_array_equal(model.to_dense().values.reshape(20, 20), tt.fit(X[:, 0].swapaxes(1, 2), 2, "hardtth").to_dense())
    assert model.variance().t.dims == ("lon", "lat")
    assert model.factors.W.shape == (2, 2, 1, 1)


def test_skipped_variables_are_listed_in_summary():
    extra = DS.assign(
        bounds=(("time", "nv"), np.zeros((30, 2))),
        crs=0,
        orography=DS.t.isel(time=0, drop=True),
        flag=DS.t.astype(str),
        zonal=DS.t.mean("lon"),
    )
    for model in (extra.ttcov.fit(DIMS), extra.ttcov.fit(DIMS, "time")):
        xr.testing.assert_identical(model.variance(), DS_MODEL.variance())
        assert all(name in repr(model) for name in ("bounds", "crs", "orography", "flag (is not numeric)", "zonal"))
    assert list(extra.ttcov.fit(DIMS, variables=["v", "t"]).mean) == ["v", "t"]
    xr.testing.assert_identical(DS_MODEL.impute(extra), extra)


def test_undecoded_fill_values_and_packing_are_decoded():
    gappy = DS.where(DS.lat != DS.lat[1])
    packed = (2 * gappy).fillna(-9999)
    for name in packed:
        packed[name].attrs = DS[name].attrs | {"_FillValue": -9999.0, "scale_factor": 0.5}
    xr.testing.assert_identical(packed.ttcov.fit(DIMS).variance(), gappy.ttcov.fit(DIMS).variance())
    assert packed.t.ttcov.fit(DIMS[1:]).score(packed.t) == gappy.t.ttcov.fit(DIMS[1:]).score(gappy.t)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: DA.ttcov.fit(("variable", "lat", "x")), ValueError, "'x', which the data lacks. Its dims are 'time'"),
        (lambda: DA.ttcov.fit("lat"), ValueError, "one to three modes"),
        (lambda: DA.ttcov.fit(DA.dims), ValueError, "stack some"),
        (lambda: DA.ttcov.fit(("lat", "lat", "lon")), ValueError, "more than once"),
        (lambda: DA.ttcov.fit(DIMS[1:]), ValueError, "'time', 'variable' are all left over"),
        (lambda: DA.ttcov.fit(DIMS[1:], "time"), ValueError, "also has 'variable'"),
        (lambda: DA.ttcov.fit(DIMS, "lat"), ValueError, "not in dims"),
        (lambda: DA.isel(time=0).ttcov.fit(DIMS), ValueError, "none for the samples"),
        (lambda: DA.isel(time=[0]).ttcov.fit(DIMS), ValueError, "at least 2 samples"),
        (lambda: DA.ttcov.fit(DIMS, groups="subject"), ValueError, "not among"),
        (lambda: DA.ttcov.fit(DIMS, groups="lat"), ValueError, "along the sample dims"),
        (lambda: DA.assign_coords(lat=[1, 2, 2, 3]).ttcov.fit(DIMS), ValueError, "'lat' has the label 2 more"),
        (lambda: DS.ttcov.fit(DIMS[1:]), ValueError, "'t', 'u', 'v' could each be fitted"),
        (lambda: DS.assign(w=DS.t.expand_dims(level=2)).ttcov.fit(DIMS, "time"), ValueError, "'w' has.*variables="),
        (lambda: DS.assign(z=DS.t[0]).ttcov.fit(DIMS, "time", variables=["t", "z"]), ValueError, "'z' lacks 'time'"),
        (lambda: DS.ttcov.fit(DIMS, variables="x"), ValueError, "among 't', 'u', 'v'"),
        (lambda: DS_MODEL.solve(DS[["t", "u"]]), ValueError, "lacks the model's variables 'v'"),
        (lambda: DS_MODEL.solve(DS.assign(v=DS.v[0].drop_vars("time"))), ValueError, "do not share their dims"),
    ],
)
def test_invalid_input_error_names_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
@pytest.mark.parametrize("file", ["A1B_north_america.nc", "ostia_monthly.nc"])
def test_met_office_files_fit_without_preprocessing(file):
    with xr.open_dataset(Path(iris_sample_data.path, file)) as ds:
        model = ds.ttcov.fit(("latitude", "longitude"), "time", progress=False)
        ((name, variance),) = model.variance().items()
        sample = ds[name].astype(float).var("time", ddof=1)
    assert_array_equal(variance.isnull(), sample.isnull())
    assert 0.5 < (variance / sample).min() <= (variance / sample).max() < 2
    assert float(variance.sum()) == pytest.approx(float(sample.sum()), rel=0.1)
    assert "time_bnds" in repr(model)


def test_labels_are_escaped_in_html():
    html = DS.rename(lat="<b>", t="<script>").ttcov.fit(("variable", "<b>", "lon"))._repr_html_()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
    assert html.count("<b>") == 1


def test_weights_and_noise_accept_one_scalar_per_variable():
    numbers = xr.Dataset({"t": 1.0, "u": 2.0, "v": 0.5})
    column = np.array([1.0, 2.0, 0.5])[:, None, None]
    assert_allclose(DS_MODEL.eofs(2, numbers).variances, ARRAY_MODEL.eofs(2, column).variances)
    filled = DS_MODEL.impute(DS.where(DS.lat > 11), noise=numbers).to_dataarray().transpose(*DA.dims)
    assert_allclose(filled, ARRAY_MODEL.impute(DA.where(DA.lat > 11).values, noise=column))


def test_score_samples_has_sample_coordinates():
    scores = MODEL.score_samples(DA)
    assert_array_equal(scores.time, DA.time)
    assert_allclose(scores[:3], [ARRAY_MODEL.score(x) for x in X[:3]])


def test_labels_with_large_offset_are_distinguished():
    days = 2459000.5 + np.arange(5) / 4
    by_position = DA.drop_vars("lon").assign_coords(day=("lon", days))
    with pytest.raises(ValueError, match="another grid"):
        by_position.ttcov.fit(DIMS).score(by_position[..., ::-1])
    single = DA[..., :1].assign_coords(lon=days[:1])
    with pytest.raises(ValueError, match="another grid"):
        single.ttcov.fit(DIMS).score(single.assign_coords(lon=days[4:]))


def test_big_endian_and_time_zone_labels_match():
    data = DA.assign_coords(lat=DA.lat.values.astype(">f8"), lon=pd.date_range("2020", periods=5, tz="Asia/Tokyo"))
    model = data.ttcov.fit(DIMS)
    assert model.score(data[:, :, ::-1]) == pytest.approx(ARRAY_MODEL.score(X))
    assert_array_equal(model.covariance_with(POINT | {"lon": data.lon[2]}), ARRAY_MODEL.covariance_with((1, 1, 2)))


@pytest.mark.filterwarnings("error::FutureWarning")
def test_impute_keeps_dataset_multiindex():
    ds = DS.stack(cell=("lat", "lon"))
    xr.testing.assert_identical(ds.ttcov.fit(("variable", "cell")).impute(ds), ds)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_complex64_works_with_labels_dask_and_files(method, tmp_path):
    data = make_data_array(add_gaps(make_complex_fields(30, (2, 4, 5)), 0.02).astype("c8"))
    model = data.chunk(time=7).ttcov.fit(DIMS, method=method)
    model.save(tmp_path / "model.nc")
    assert_array_equal(tt.load(tmp_path / "model.nc").to_dense(), model.to_dense())
    expected = tt.fit(data.values.astype(complex), method=method).to_dense()
    assert_array_equal(model.to_dense().values.reshape(40, 40), expected)
    product = model.matvec(data.fillna(0).chunk(time=7))
    assert isinstance(product.data, dask.array.Array)
    assert product.dtype == product.compute().dtype == complex


@pytest.mark.parametrize(
    ("call", "expected", "unexpected"),
    [
        (lambda: tt.fit_covariance(np.eye(4), (2, 2), method="x"), "'kronecker'", "regularized"),
        (lambda: MODEL.matvec(DA[0].where(DA.lat > 11)), "weights.* zero", "nothing"),
        (lambda: MODEL.covariance_with(POINT | {"lat": DA.lat}), "one label along 'lat'", "array("),
        (lambda: DS.assign(z=DA.lat).ttcov.fit(DIMS, variables=["t", "z"]), "variable 'z' lacks", "nothing to fit"),
    ],
)
def test_error_message_names_parameter(call, expected, unexpected):
    with pytest.raises(ValueError, match=expected) as caught:
        call()
    assert unexpected not in str(caught.value)


def test_marginals_of_surface_and_level_variables_match_full_model():
    data = DA.rename(variable="level").assign_coords(level=[850, 500, 200]).to_dataset(name="t")
    data["ps"] = make_data_array(make_smooth_fields(30, (1, 4, 5), seed=1)).squeeze("variable", drop=True)
    model = data.ttcov.fit((("level", "variable"), "lat", "lon"), method="kronecker")
    variance = model.variance()
    marginal = model.sel(level=[200, 500], variable=["ps", "t"])
    xr.testing.assert_allclose(marginal.variance(), variance.sel(level=[200, 500]))
    xr.testing.assert_allclose(model.sel(level=200).variance(), variance.sel(level=200))
    xr.testing.assert_allclose(model.sel(variable="ps").variance(), variance[["ps"]])
    assert marginal.diagnostics.n_masked == 0
