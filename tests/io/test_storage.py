"""Saving and pickling: what a model keeps, and what it must not reveal or compute."""

import pickle

import numpy as np
import pytest
import xarray as xr
from examples import DIMS, add_gaps, make_dataset, make_local_fields, make_smooth_fields, record_calls
from numpy.testing import assert_allclose, assert_array_equal

import ttcov_nb as tt
from ttcov_nb.estimation.options import METHODS

X = make_smooth_fields(30, (3, 4, 5))
MASKED = np.where(np.arange(20).reshape(4, 5) % 7 == 0, np.nan, X)


def get_outputs(model):
    return model.to_dense(), model.mean, model.variance(), *model.factors


def get_coordinate_dtypes(data):
    return {name: coordinate.dtype for name, coordinate in data.coords.items()}


def assert_same_model(actual, expected):
    assert repr(actual) == repr(expected)
    assert repr(actual.diagnostics) == repr(expected.diagnostics)
    assert actual.diagnostics.scores == expected.diagnostics.scores
    assert_array_equal(actual.diagnostics.changes, expected.diagnostics.changes)
    for actual_output, expected_output in zip(get_outputs(actual), get_outputs(expected)):
        if isinstance(expected_output, np.ndarray):
            assert_array_equal(actual_output, expected_output, strict=True)
        else:
            xr.testing.assert_identical(actual_output, expected_output)
            assert get_coordinate_dtypes(actual_output) == get_coordinate_dtypes(expected_output)


def create_copies(model, path):
    """The model after saving and loading, and after pickling."""
    model.save(path)
    return tt.load(path), pickle.loads(pickle.dumps(model))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.nc"


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["array", "two-way", "dataset"])
def test_every_method_round_trips(method, kind, path):
    if kind == "dataset":
        model = make_dataset(MASKED).assign(crs=0).ttcov.fit(DIMS, method=method)
    else:
        model = tt.fit(X if kind == "array" else X[:, 0], method=method)
    for copy in create_copies(model, path):
        assert_same_model(copy, model)
    stored = xr.load_dataset(path)
    assert stored.attrs["ttcov_format_version"] == 4
    assert stored.train_W.shape[:2] == model.ranks


def test_saving_and_pickling_fit_nothing(path):
    fitting_functions = {"screen_samples", "fit_terms", "run_flip_flop", "run_hardtth"}
    with record_calls() as fit_calls:
        model = tt.fit(add_gaps(make_local_fields(30), 0.02), (2, 2))
    with record_calls() as save_calls:
        create_copies(model, path)
    assert fitting_functions <= fit_calls
    assert save_calls.isdisjoint(fitting_functions)


def test_held_out_distances_are_stored_only_if_computed(path):
    model = tt.fit(X)
    for copy in create_copies(model, path):
        with pytest.raises(ValueError, match=r"held_out_distances before saving.*refit"):
            _ = copy.diagnostics.held_out_distances
    assert "held_out_distances" not in xr.load_dataset(path)
    from_refit = tt.load(path).refit(X).diagnostics.held_out_distances

    expected = model.diagnostics.held_out_distances
    assert expected.shape == (30,)
    assert_allclose(from_refit, expected)
    for copy in create_copies(model, path):
        assert_array_equal(copy.diagnostics.held_out_distances, expected)


@pytest.mark.parametrize("method", ["regularized", "kronecker", "hardtth"])
def test_file_has_no_sample_weights_classes_or_groups(method, path):
    """No other dimension of the model is as long as the 211 samples."""
    indices = np.arange(211)
    samples = make_smooth_fields(211, (3, 4, 5))
    tt.fit(samples, method=method, sample_weight=1 + indices / 211, classes=indices % 2, groups=indices // 10).save(
        path
    )
    stored = xr.load_dataset(path)
    assert max(stored.sizes.values()) < 211
    assert max(str(value).count(",") for value in stored.attrs.values()) < 210


def test_file_and_pickle_reveal_only_second_moments(path):
    """The stored rows are orthogonal, whereas a repeated sample would give two equal rows."""
    samples = make_local_fields(30)
    samples[17] = samples[5]
    model = tt.fit(samples, robust=False)
    model.save(path)
    arrays = [variable.values for variable in xr.load_dataset(path).values()]
    (rows,) = [array.reshape(len(array), -1) for array in arrays if array.shape[1:] == (2, 10, 12) and len(array) > 20]
    assert_allclose(np.triu(rows @ rows.T, 1), 0, atol=1e-9)
    content = pickle.dumps(model)
    assert not any(sample.tobytes()[:64] in content for sample in samples)
