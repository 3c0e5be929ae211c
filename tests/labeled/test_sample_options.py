"""The samples and per-sample options that `Model.refit` reads."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from examples import make_smooth_fields
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import ttcov_nb as tt
from ttcov_nb.labeled.array_layout import Layout
from ttcov_nb.labeled.prepare import prepare_array_or_table, prepare_samples

X = make_smooth_fields(12, (1, 4, 5))[:, 0]
COORDS = {"time": pd.date_range("2020", periods=4), "member": ["b", "c", "a"]}
ENSEMBLE = xr.DataArray(X.reshape(4, 3, 4, 5), COORDS, ("time", "member", "y", "x"), name="t")
WEIGHTS = xr.DataArray(np.arange(12.0).reshape(4, 3), COORDS)


@given(st.permutations(ENSEMBLE.dims), st.booleans())
def test_samples_and_options_are_flattened_in_fit_order(order, is_dataset):
    data = ENSEMBLE.to_dataset() if is_dataset else ENSEMBLE
    layout = prepare_samples(data, ("y", "x"), ("time", "member"), None, {}).layout
    data = data.transpose(*order)
    options = {
        "groups": "member",
        "sample_weight": WEIGHTS.T[::-1],
        "classes": WEIGHTS.to_series()[::-1],
        "other": None,
    }
    actual = layout.read_sample_options(data, options)
    assert_array_equal(layout.read_samples(data), X[:, :, None])
    assert_array_equal(actual["groups"], ["b", "c", "a"] * 4)
    assert_array_equal(actual["sample_weight"], np.arange(12))
    assert_array_equal(actual["classes"], np.arange(12))
    assert actual["other"] is None


def test_new_sample_dims_keep_samples_and_options_in_the_same_order():
    layout = prepare_samples(ENSEMBLE.isel(member=0), ("y", "x"), None, None, {}).layout
    data = ENSEMBLE.transpose("member", "x", "time", "y")
    first_cells = layout.read_sample_options(data, {"classes": data.isel(x=0, y=0)})["classes"]
    assert_array_equal(layout.read_samples(data)[:, 0, 0, 0], first_cells)


def test_series_is_matched_by_label_if_it_has_the_sample_labels():
    data = ENSEMBLE.isel(member=0)
    weights = pd.Series([1.0, 2, 3, 4], COORDS["time"])

    def read(values):
        return prepare_samples(data, ("y", "x"), None, None, {"sample_weight": values}).sample_options["sample_weight"]

    assert_array_equal(read(weights[::-1]), [1, 2, 3, 4])
    assert_array_equal(read(weights.reset_index(drop=True)[::-1]), [4, 3, 2, 1])
    with pytest.raises(ValueError, match="sample_weight lacks some of the samples' labels"):
        read(weights.rename_axis("time")[1:])


def test_table_options_are_index_levels_or_series():
    weights = WEIGHTS.to_series()
    table = pd.DataFrame(X[:, 0], weights.index)
    options = {"groups": "member", "sample_weight": weights.swaplevel()[::-1]}
    actual = prepare_array_or_table(table, options).sample_options
    assert_array_equal(actual["groups"], ["b", "c", "a"] * 4)
    assert_array_equal(actual["sample_weight"], np.arange(12))
    with pytest.raises(ValueError, match="groups='subject' is not among the levels"):
        prepare_array_or_table(table, {"groups": "subject"})
    with pytest.raises(ValueError, match="classes lacks some of the samples' labels"):
        prepare_array_or_table(table, {"classes": weights[1:]})


def test_array_layout_decodes_samples_as_fit_does():
    packed = xr.DataArray([[2, -1], [4, 6]], attrs={"scale_factor": 0.5, "_FillValue": -1})
    nullable = pd.DataFrame([[1, None], [2, 3]], dtype="Int64")
    for data in (packed, nullable):
        assert_array_equal(Layout.from_shape((2,)).read_samples(data)[:, 0, :, 0], [[1, np.nan], [2, 3]])


@pytest.mark.parametrize("option", ["sample_weight", "classes"])
def test_levels_of_a_multiindex_are_matched_by_name(option):
    index = pd.MultiIndex.from_product([range(5), range(5)], names=["subject", "trial"])
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(25, 3)), index)
    values = pd.Series(1 + index.get_level_values("subject"), index)
    expected = tt.fit(table, method="kronecker", **{option: values.to_numpy()})
    actual = tt.fit(table, method="kronecker", **{option: values.swaplevel().sort_index()})
    assert_allclose(actual.to_dense(), expected.to_dense())
