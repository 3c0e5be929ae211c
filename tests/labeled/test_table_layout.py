"""Models of DataFrames, against the models of their plain arrays."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from examples import make_smooth_fields
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal, assert_index_equal, assert_series_equal

import ttcov_nb as tt

X = make_smooth_fields(30, (1, 2, 3))[:, 0] * [1, 10, 100]
ROWS = X.reshape(30, 6)
DATES = pd.date_range("2020", periods=30, name="time")
TABLE = pd.DataFrame(ROWS, DATES, list("fbcdea"))
LEVELS = pd.MultiIndex.from_product([["t", "p"], [30, 10, 20]], names=["variable", "station"])
WIDE = pd.DataFrame(ROWS, DATES, LEVELS)
MODEL = tt.fit(TABLE)
ARRAY_MODEL = tt.fit(ROWS)
WIDE_MODEL = tt.fit(WIDE)
GRID_MODEL = tt.fit(X)


def label_cells(values, name=None):
    return pd.Series(np.ravel(values), TABLE.columns, name=name)


def test_cell_outputs_are_labeled_by_column():
    assert_series_equal(MODEL.mean, TABLE.mean())
    assert_series_equal(MODEL.variance(), label_cells(ARRAY_MODEL.variance(), "variance"))
    assert_series_equal(MODEL.correlation_with("c"), label_cells(ARRAY_MODEL.correlation_with(2), "correlation"))
    assert_frame_equal(MODEL.to_dense(), pd.DataFrame(ARRAY_MODEL.to_dense(), TABLE.columns, TABLE.columns))
    assert_array_equal(MODEL.sample(3, seed=0)[list("fbcdea")], ARRAY_MODEL.sample(3, seed=0))
    assert MODEL.variance_of(TABLE.iloc[0, ::-1].to_dict()) == ARRAY_MODEL.variance_of(ROWS[0])
    assert MODEL.sampling_error(TABLE.iloc[:, ::-1], 1) == ARRAY_MODEL.sampling_error(ROWS, 1)


@given(st.permutations(range(6)), st.sampled_from(["matvec", "solve", "whiten", "impute"]))
def test_columns_match_by_name_and_keep_their_order(order, operation):
    table = TABLE.iloc[:4, order]
    expected = pd.DataFrame(getattr(ARRAY_MODEL, operation)(ROWS[:4])[:, order], table.index, table.columns)
    assert_frame_equal(getattr(MODEL, operation)(table), expected)
    assert_series_equal(getattr(MODEL, operation)(table.iloc[1]), expected.iloc[1])
    assert_series_equal(MODEL.mahalanobis(table), pd.Series(ARRAY_MODEL.mahalanobis(ROWS[:4]), table.index))
    assert MODEL.mahalanobis(table.iloc[1]) == pytest.approx(ARRAY_MODEL.mahalanobis(ROWS[1]))


def test_absent_column_is_a_gap():
    partial = TABLE.drop(columns="c").iloc[:, ::-1]
    gappy = TABLE.assign(c=np.nan).to_numpy()
    assert_allclose(MODEL.score_samples(partial), ARRAY_MODEL.score_samples(gappy))
    for actual, expected in zip(MODEL.impute(partial, return_std=True), ARRAY_MODEL.impute(gappy, return_std=True)):
        assert_frame_equal(actual, pd.DataFrame(expected, DATES, TABLE.columns))
    assert_allclose(MODEL.condition(partial, 0.1).mean, ARRAY_MODEL.condition(gappy, 0.1).mean)
    with pytest.raises(ValueError, match="x lacks the label 'c'"):
        MODEL.solve(partial)


def test_posterior_matches_array_model():
    noise = pd.DataFrame(np.arange(1.0, 13).reshape(2, 6), DATES[:2], TABLE.columns)
    observed = TABLE.iloc[:2, [4, 0]]
    gappy = observed.reindex(columns=TABLE.columns).to_numpy()
    posterior = MODEL.condition(observed, noise.iloc[::-1, ::-1])
    expected = ARRAY_MODEL.condition(gappy, noise.to_numpy())
    assert_frame_equal(posterior.variance(), pd.DataFrame(expected.variance(), DATES[:2], TABLE.columns))
    assert_allclose(posterior.covariance_with("b"), expected.covariance_with(1))
    assert_series_equal(posterior.variance_of(1), pd.Series(expected.variance_of(1), DATES[:2]))
    draws = posterior.sample(3, seed=0)
    assert draws.index.names == ["sample", "time"]
    assert_allclose(draws.loc[2], expected.sample(3, seed=0)[2])

    single = MODEL.condition(observed.iloc[0], {"f": 1.0, "e": 5.0})
    assert_series_equal(single.mean, label_cells(expected.mean[0], DATES[0]))
    assert single.sample(3, seed=0).shape == (3, 6)


def test_operator_columns_are_the_fitted_columns():
    order = [3, 0, 5, 1, 2]
    model = tt.fit(WIDE.iloc[:, order], method="kronecker")
    H = np.array([[1.0, 2, 0, 0, 0], [0, 0, 0, 1, 1]])
    analysis = model.condition([3.0, 4.0], 0, H).mean
    assert_allclose(H @ analysis.to_numpy(), [3, 4])
    labeled_H = pd.DataFrame(H, ["sum", "other"], LEVELS[order]).iloc[::-1, [4, 3, 1, 0]]
    assert_series_equal(model.condition(pd.Series({"sum": 3.0, "other": 4.0}), 0, labeled_H).mean, analysis)
    with pytest.raises(ValueError, match="noise is required"):
        model.condition([3.0, 4.0], H=H)


def test_eofs_match_array_model():
    weights = label_cells(np.arange(1.0, 7))
    eofs = MODEL.eofs(2, weights[::-1])
    expected = ARRAY_MODEL.eofs(2, weights.to_numpy())
    modes = pd.RangeIndex(2, name="mode")
    assert_frame_equal(eofs.patterns, pd.DataFrame(expected.patterns, modes, TABLE.columns))
    assert_series_equal(eofs.variances, pd.Series(expected.variances, modes, name="variance"))
    scores = eofs.transform(TABLE)
    assert_frame_equal(scores, pd.DataFrame(expected.transform(ROWS), DATES, modes))
    assert_allclose(eofs.inverse_transform(scores[[1, 0]]), expected.inverse_transform(scores.to_numpy()))
    assert_series_equal(eofs.inverse_transform(eofs.transform(TABLE.iloc[3])), eofs.inverse_transform(scores).iloc[3])


def test_multiindex_levels_are_modes():
    assert "(variable: 2) x (station: 3)" in repr(WIDE_MODEL)
    assert_frame_equal(WIDE_MODEL.to_dense(), pd.DataFrame(GRID_MODEL.to_dense(), LEVELS, LEVELS))
    assert WIDE_MODEL.factors.V.dims == ("k", "station", "station_2")
    assert_array_equal(WIDE_MODEL.covariance_with(("p", 10)), GRID_MODEL.covariance_with((1, 1)).ravel())
    trace = WIDE_MODEL.diagnostics.partial_trace("variable")
    assert_allclose(trace.loc[[30, 10, 20], [30, 10, 20]], GRID_MODEL.diagnostics.partial_trace(0))
    swapped = WIDE.swaplevel(axis=1).sort_index(axis=1)
    for table in (swapped, WIDE.rename_axis(columns=[None, None]).iloc[:, ::-1]):
        assert WIDE_MODEL.score(table) == GRID_MODEL.score(X)
    assert_index_equal(WIDE_MODEL.whiten(swapped).columns, swapped.columns)


def test_incomplete_multiindex_is_padded():
    table = WIDE.iloc[:, [0, 4, 2, 3, 1]]
    padded = X.copy()
    padded[:, 1, 2] = np.nan
    model = tt.fit(table)
    cells = np.ix_([0, 4, 2, 3, 1], [0, 4, 2, 3, 1])
    assert_frame_equal(model.to_dense(), pd.DataFrame(tt.fit(padded).to_dense()[cells], table.columns, table.columns))
    assert model.diagnostics.n_masked == 0
    assert_series_equal(model.sel(variable="p").variance(), model.variance()["p"][[30, 10]])


def test_marginals_select_by_label():
    assert_series_equal(MODEL.sel(column=["a", "c"]).variance(), MODEL.variance()[["a", "c"]])
    marginal = WIDE_MODEL.sel(variable="p")
    assert marginal.score(WIDE["p"]) == marginal.score(WIDE[["p"]]) == pytest.approx(WIDE_MODEL.score(WIDE[["p"]]))
    with pytest.raises(ValueError, match="has the label 't'"):
        marginal.score(WIDE[["t"]])


@pytest.mark.parametrize("dtype", ["Float64", "Int64", "Float32", object])
def test_nullable_dtypes_give_the_float_result(dtype):
    expected = (10 * TABLE).round()
    expected.iloc[3, 2] = np.nan
    table = expected.convert_dtypes().astype(dtype)
    original = table.copy()
    model = tt.fit(table, method="kronecker")
    assert_frame_equal(model.to_dense(), tt.fit(expected, method="kronecker").to_dense())
    assert_series_equal(model.impute(table.iloc[3]), model.impute(expected.iloc[3]))
    assert_frame_equal(table, original)


@pytest.mark.parametrize(
    "columns",
    [
        pd.RangeIndex(6),
        pd.Index([0.1, 0.2, 0.3, np.nan, 0.5, 0.4]),
        pd.CategoricalIndex(list("fbcdea"), name="station"),
        pd.date_range("2020", periods=6, tz="Europe/Paris"),
        pd.Index(["magnitude", 1, 2.5, None, ("a", 1), "coords"]),
        LEVELS.to_flat_index(),
        LEVELS.set_names([1, 0]),
        pd.MultiIndex.from_tuples([("a", 1), ("b", 2), ("a", 2), ("b", 3), ("a", np.nan), ("c", 1)]),
        pd.MultiIndex.from_product([["t", "p"], [3], [1, 2, 3], ["x"]], names=["sample", None, "sample", "mode"]),
    ],
    ids=range(9),
)
def test_any_column_labels_are_preserved(columns):
    table = TABLE.set_axis(columns, axis=1)
    model = pickle.loads(pickle.dumps(tt.fit(table, method="kronecker")))
    assert model.mean.index.equals(columns)
    assert model.mean.index.names == columns.names
    assert_allclose(model.mean, ROWS.mean(axis=0))
    assert model.score(table.iloc[:, ::-1]) == model.score(table)
    assert model.correlation_with(columns[1]).iloc[1] == pytest.approx(1)


def test_covariance_table_keeps_its_labels():
    covariance = WIDE.cov().iloc[[5, 0, 1, 3, 2, 4], [0, 4, 2, 3, 1, 5]]
    model = tt.fit_covariance(covariance, (2, 3), method="kronecker")
    expected = tt.fit_covariance(np.cov(ROWS.T), (2, 3), method="kronecker")
    assert_allclose(model.to_dense().loc[LEVELS, LEVELS], expected.to_dense())
    with pytest.raises(ValueError, match=r"levels of lengths \(6,\), and shape is \(2, 3\)"):
        tt.fit_covariance(TABLE.cov(), (2, 3))


LONG = TABLE.rename_axis(columns="station").stack().rename("value")
NUMBERED_LONG = WIDE["t"].stack().rename("value")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tt.fit(TABLE[[]]), ValueError, "X has no columns"),
        (lambda: tt.fit(LONG), ValueError, "unstack"),
        (lambda: tt.fit(LONG.to_frame()), ValueError, "pivot"),
        (lambda: tt.fit(LONG.reset_index()), TypeError, "column 'time' of X must hold numbers.*pivot"),
        (lambda: tt.fit(LONG.reset_index("station")), TypeError, "column 'station' of X must hold numbers.*pivot"),
        (lambda: tt.fit(NUMBERED_LONG.reset_index("station")), ValueError, "index and column 'station'.*pivot"),
        (lambda: tt.fit(pd.read_csv(io.StringIO(pd.DataFrame(ROWS).to_csv()))), ValueError, "index_col=0"),
        (lambda: tt.fit(TABLE.assign(c=["1.5"] * 29 + ["n.a."])), TypeError, "such as 'n.a.' at .*2020-01-30"),
        (lambda: tt.fit(TABLE.rename(columns={"f": "a"})), ValueError, "'a' more than once"),
        (lambda: tt.fit(TABLE.set_axis(pd.MultiIndex.from_arrays([range(6)] * 3), axis=1)), ValueError, "droplevel"),
        (lambda: MODEL.score(TABLE.rename(columns={"f": "F"})), ValueError, "'F', which is not among"),
        (lambda: MODEL.score(TABLE[["a", "a"]]), ValueError, "'a' more than once"),
        (lambda: MODEL.score(ROWS), TypeError, "x must be a pandas DataFrame or Series"),
        (lambda: MODEL.variance_of(np.ones(6)), TypeError, "weights must be a number, a Series or a dict"),
        (lambda: MODEL.variance_of({"z": 1}), ValueError, "weights has the label 'z'"),
        (lambda: MODEL.condition(TABLE, np.ones(6)), TypeError, "noise must be a number"),
        (lambda: MODEL.condition(TABLE, {"a": 1}), ValueError, "'f', which is not among the labels of noise"),
    ],
)
def test_invalid_table_error_names_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_label_of_a_one_level_multiindex_is_a_point():
    table = pd.DataFrame(
        np.random.default_rng(0).normal(size=(20, 3)), columns=pd.MultiIndex.from_product([list("abc")])
    )
    model = tt.fit(table)
    assert_allclose(model.covariance_with(table.columns[2]), model.to_dense().iloc[2])
