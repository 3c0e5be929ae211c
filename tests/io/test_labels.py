"""Labels survive saving, loading and pickling."""

import datetime
import pickle
from decimal import Decimal

import cftime
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dateutil import tz
from examples import DIMS, make_data_array, make_dataset, make_smooth_fields, make_unusual_labels
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import ttcov_nb as tt
from ttcov_nb.io import codec
from ttcov_nb.io.labels import describe_labels, read_layout
from ttcov_nb.labeled.prepare import prepare_array_or_table, prepare_samples

X = make_smooth_fields(30, (3, 4, 5))
DA = make_data_array(X)
EXPECTED_SCORE = DA.ttcov.fit(DIMS, method="kronecker").score(DA)


def save_and_load(model, directory):
    model.save(directory / "model.nc")
    return tt.load(directory / "model.nc")


def get_outputs(model):
    return model.to_dense(), model.mean, model.variance(), *model.factors


def get_coord_dtypes(array):
    return {name: coord.dtype for name, coord in array.coords.items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", make_unusual_labels(X))
def test_unusual_labels_round_trip(name, tmp_path):
    data = make_unusual_labels(X)[name]
    model = data.ttcov.fit(data.dims[1:])
    score = model.score(data)
    for copy in (save_and_load(model, tmp_path), pickle.loads(pickle.dumps(model))):
        assert repr(copy) == repr(model)
        assert repr(copy.diagnostics) == repr(model.diagnostics)
        assert copy.score(data) == pytest.approx(score, rel=1e-12)
        for actual, expected in zip(get_outputs(copy), get_outputs(model)):
            xr.testing.assert_identical(actual, expected)
            assert get_coord_dtypes(actual) == get_coord_dtypes(expected)


@pytest.mark.parametrize(
    "labels",
    [
        pd.date_range("2020-03-27", periods=5, tz=tz.gettz("Europe/Paris")),
        pd.date_range("2020-03-27", periods=5, tz=tz.tzoffset(None, 3600)),
        pd.date_range("2300", periods=5, unit="s"),
        pd.array(["a", "b", pd.NA, "d", "e"], "string"),
        pd.array([1, 2, pd.NA, 4, 5], "Int64"),
        pd.Categorical(list("abcde")),
        [Decimal(index) / 4 for index in range(5)],
        [cftime.datetime(2000, 1, day + 1, calendar="tai") for day in range(5)],
    ],
    ids=lambda labels: type(labels).__name__,
)
def test_loaded_model_matches_labels(labels, tmp_path):
    data = DA.assign_coords(lon=labels, auxiliary=("lon", labels))
    model = save_and_load(data.ttcov.fit(DIMS, method="kronecker"), tmp_path)
    assert model.score(data.isel(lat=[3, 2, 1, 0], lon=[1, 0, 4, 3, 2])) == pytest.approx(EXPECTED_SCORE)


def test_custom_index_and_unsupported_attribute_are_saved(tmp_path):
    coords = {"x": ("lon", np.arange(5.0)), "y": ("lon", np.arange(5.0) ** 2, {"source": object})}
    data = DA.drop_vars("lon").assign_coords(coords).set_xindex(("x", "y"), xr.indexes.NDPointIndex)
    model = save_and_load(data.ttcov.fit(DIMS, method="kronecker"), tmp_path)
    assert model.score(data.isel(lat=[3, 2, 1, 0])) == pytest.approx(EXPECTED_SCORE)


def test_stored_names_are_fixed():
    layout = prepare_samples(make_dataset(X), DIMS, "time", None, {}).layout
    format_2_names = {"sizes", "modes", "variables", "is_dataset", "stacks", "skipped", "lacking", "fixed"}
    description, arrays = describe_labels(layout)
    assert set(description) == format_2_names | {"coords", "stacked", "sample_dims"}
    values = {name: array for name, (_, array) in arrays.items()}
    assert read_layout(description, values).sample_dims == ("time",)
    del description["sample_dims"]
    assert read_layout(description, values).is_stacked


def test_table_layout_round_trips():
    columns = pd.MultiIndex.from_tuples([("b", 2.5), ("a", 1.0), ("b", 1.0)], names=["variable", None])
    table = pd.DataFrame(X[:, 0, 0, :3], columns=columns)
    layout = prepare_array_or_table(table, {}).layout
    description, arrays = describe_labels(layout)
    copy = read_layout(codec.loads(codec.dumps(description)), {name: array for name, (_, array) in arrays.items()})
    pd.testing.assert_index_equal(copy.columns, columns)
    assert_array_equal(copy.read_samples(table.iloc[:, ::-1]), layout.read_samples(table))


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(),
    st.binary(),
    st.dates(),
    st.datetimes(),
    st.times(),
    st.timedeltas(datetime.timedelta(-10000), datetime.timedelta(10000)),
    st.fractions(),
    st.uuids(),
)


@given(st.lists(st.tuples(SCALARS, st.dictionaries(st.text(), SCALARS))))
def test_codec_round_trips(value):
    assert codec.loads(codec.dumps(value)) == value


@pytest.mark.parametrize("value", [object(), datetime.timedelta(400000)])
def test_unrestorable_label_raises_when_saving(value):
    with pytest.raises(TypeError, match="cannot save"):
        codec.dumps(value)
