"""`fill` returns the input's type, labels and values, for each way to store a record."""

import dask
import dask.array
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pint
import pytest
import xarray as xr
from examples import (
    DIMS,
    add_gaps,
    add_persistence,
    compute_rms,
    make_complex_fields,
    make_data_array,
    make_dataset,
    make_local_fields,
    make_station_record,
)
from numpy.testing import assert_allclose, assert_array_equal

import ttcov_nb as tt


@pytest.fixture(scope="module")
def record():
    values = add_gaps(add_persistence(make_local_fields(40, (2, 4, 5)), 0.6), 0.2)
    values[:, :, 0, 0] = np.nan
    values[7] = np.nan
    return values


@pytest.fixture(scope="module")
def expected(record):
    return tt.fill(record)


@pytest.fixture(scope="module")
def table():
    values = add_gaps(np.exp(make_station_record(80, 5, 0.7)), 0.2)
    return pd.DataFrame(values, pd.date_range("2021", periods=80, name="date"), list("ecabd"))


def test_observed_values_are_unchanged_and_cells_without_data_stay_nan(record, expected):
    is_observed = ~np.isnan(record)
    has_data = np.broadcast_to(is_observed.any(axis=0), record.shape)

    assert_array_equal(expected.filled[is_observed], record[is_observed])
    assert_array_equal(expected.is_filled, ~is_observed & has_data)
    assert_array_equal(np.isnan(expected.filled), ~has_data)
    assert_array_equal(np.isnan(expected.std), ~has_data)
    assert_array_equal(expected.std > 0, expected.is_filled)


def test_complete_record_is_returned_as_it_is():
    values = make_station_record(30, 4)
    result = tt.fill(values)

    assert_array_equal(result.filled, values)
    assert not result.std.any()
    with pytest.raises(ValueError, match="none of the 0 missing"):
        result.validate()


@pytest.mark.parametrize("shape", [(2, 4), (3, 1), (5, 2, 3), (9, 1, 1)])
def test_tiny_record_is_filled(shape):
    values = np.random.default_rng(0).normal(size=(shape[0] + 1, *shape[1:]))
    values[1].flat[0] = np.nan
    result = tt.fill(values)

    assert np.isfinite(result.filled).all()
    assert result.std[1].flat[0] > 0


def test_constant_cell_is_filled_with_its_value():
    values = make_station_record(40, 4)
    values[:, 2] = 3.0
    values[5, 1:3] = np.nan

    assert tt.fill(values).filled[5, 2] == 3


def test_data_array_in_another_order_gives_the_same_values(record, expected):
    data = make_data_array(record).transpose("lon", "time", "variable", "lat")
    result = data.ttcov.fill(DIMS, "time")

    for output, values in [(result.filled, expected.filled), (result.std, expected.std)]:
        xr.testing.assert_allclose(output, make_data_array(values).transpose(*data.dims))
        assert output.attrs["units"] == "K"
    assert result.is_filled.dtype == bool
    assert result.filled.name == "field"


def test_dataset_keeps_its_units_and_other_variables(record, expected):
    dataset = make_dataset(record).assign(note=("time", ["a"] * 40))
    result = dataset.ttcov.fill(DIMS, "time")

    assert_allclose(result.filled.u, expected.filled[:, 1])
    assert result.std.u.attrs["units"] == "m/s"
    assert result.is_filled.u.dtype == bool
    assert result.model.variance().u.dims == ("lat", "lon")


def test_fill_values_and_masks_count_as_gaps(record, expected):
    flagged = np.nan_to_num(record, nan=-999.0)
    data = make_data_array(flagged).assign_attrs(_FillValue=-999.0)

    assert_allclose(data.ttcov.fill(DIMS, "time").filled, expected.filled)
    assert_allclose(tt.fill(np.ma.masked_equal(flagged, -999.0)).filled, expected.filled)
    assert (flagged == -999).any()


def test_quantities_give_their_units(record, expected):
    quantity = pint.UnitRegistry(force_ndarray_like=True).Quantity(record, "K")
    result = xr.DataArray(quantity, dims=("time", *DIMS)).ttcov.fill(DIMS, "time")

    assert_allclose(result.filled, expected.filled)
    assert result.filled.units == "kelvin"


def test_result_does_not_depend_on_units(record, expected):
    factors = np.array([1e-6, 1e5])[:, None, None]
    result = tt.fill(record * factors)

    assert_allclose(result.filled / factors, expected.filled, atol=1e-5)


def test_table_keeps_its_index_and_columns(table):
    result = tt.fill(table)

    for output in (result.filled, result.std, result.is_filled, *result.interval()):
        pd.testing.assert_index_equal(output.index, table.index)
        pd.testing.assert_index_equal(output.columns, table.columns)
    pd.testing.assert_frame_equal(result.is_filled, table.isna())
    draws = result.sample(3, seed=0)
    assert draws.index.names == ["sample", "date"]
    pd.testing.assert_frame_equal(draws.loc[2].where(table.notna()), table, check_freq=False)


def test_unsorted_times_give_the_sorted_result(table):
    shuffled = table.sample(frac=1, random_state=0)
    result = tt.fill(shuffled)

    pd.testing.assert_frame_equal(result.filled, tt.fill(table).filled.loc[shuffled.index])


@pytest.mark.slow
@pytest.mark.parametrize(
    "convert",
    [
        lambda index: index.to_period("D"),
        lambda index: index.strftime("%Y-%m-%d"),
        lambda index: index.strftime("%Y%m%d").astype(int),
        lambda index: index.tz_localize("UTC"),
        lambda index: pd.Index(index.date),
        lambda index: index - index[0],
    ],
)
def test_spellings_of_dates_give_the_same_steps(table, convert):
    uneven = table.drop(table.index[40:52])

    assert_allclose(tt.fill(uneven.set_axis(convert(uneven.index))).filled, tt.fill(uneven).filled)


def test_duplicate_time_is_named(table):
    with pytest.raises(ValueError, match="2021-01-04"):
        tt.fill(pd.concat([table, table.iloc[[3]]]))


def test_absent_dates_count_for_their_length():
    values = make_station_record(300, 6, 0.9)
    values[[100, 200]] = np.nan
    is_absent = np.isin(np.arange(300), np.r_[190:200, 201:211])
    std = tt.fill(pd.DataFrame(values)[~is_absent]).std

    assert (std.loc[200] > 1.7 * std.loc[100]).all()


def test_outlier_is_returned_unchanged_and_affects_no_gap(record, expected):
    dirty = record.copy()
    time, *cell = np.argwhere(~np.isnan(record))[100]
    dirty[time, *cell] = 1e4
    with pytest.warns(tt.FitWarning, match="extreme value"):
        result = tt.fill(dirty)

    assert result.filled[time, *cell] == 1e4
    assert compute_rms((result.filled - expected.filled)[expected.is_filled]) < 0.2


def test_complex_record_is_filled():
    truth = add_persistence(make_complex_fields(60, (2, 4, 5)), 0.6)
    result = tt.fill(add_gaps(truth, 0.2))
    errors = (result.filled - truth)[result.is_filled]

    assert compute_rms(errors) < 0.4 * truth.std()
    assert 0.9 < np.mean(np.abs(errors) ** 2 < -np.log(0.05) * result.std[result.is_filled] ** 2) < 0.999


def test_fills_and_intervals_stay_inside_the_valid_range():
    values = add_gaps(np.clip(50 + 60 * make_station_record(100, 6, 0.8), 0, 100), 0.3)
    result = xr.DataArray(values, dims=("time", "station"), attrs={"valid_range": [0.0, 100.0]}).ttcov.fill(
        ("station",), "time"
    )

    for output in (result.filled, *result.interval(0.99), result.sample(2, seed=0)):
        assert (output.min(), output.max()) == (0, 100)


@pytest.mark.slow
@pytest.mark.parametrize("transform", ["log", "sqrt"])
def test_transform_gives_the_moments_and_quantiles_of_its_draws(table, transform):
    result = tt.fill(table.to_numpy(), transform=transform)
    is_filled = result.is_filled
    draws = result.sample(400, seed=0)[:, is_filled]
    lower, upper = (end[is_filled] for end in result.interval(0.9))
    filled = result.filled[is_filled]

    assert np.mean(draws.mean(axis=0) / filled) == pytest.approx(1, abs=0.02)
    assert np.mean(draws.std(axis=0) / result.std[is_filled]) == pytest.approx(1, abs=0.06)
    assert np.mean((lower <= draws) & (draws <= upper)) == pytest.approx(0.9, abs=0.025)
    assert np.median((upper - filled) / (filled - lower)) > 1.1


@pytest.mark.parametrize(("transform", "message"), [("log", "sqrt.* allows zeros"), ("cube", "transform must be")])
def test_invalid_transform_is_refused(table, transform, message):
    with pytest.raises(ValueError, match=message):
        tt.fill(table.clip(0.5) - 0.5, transform=transform)


def test_dataset_output_has_cf_ancillary_variables(record, tmp_path):
    data = make_data_array(record).assign_attrs(standard_name="air_temperature")
    data.ttcov.fill(DIMS, "time").to_dataset().to_netcdf(tmp_path / "filled.nc")
    dataset = xr.load_dataset(tmp_path / "filled.nc")

    assert dataset.field.ancillary_variables == "field_standard_error field_flag"
    assert dataset.field_standard_error.standard_name == "air_temperature standard_error"
    assert dataset.field_flag.flag_meanings == "observed filled no_data"
    assert_array_equal(dataset.field_flag, np.isnan(record) * 1 + np.isnan(dataset.field))


def test_arrays_and_tables_convert_to_datasets(table, expected):
    assert_array_equal(expected.to_dataset().filled, expected.filled)
    assert_array_equal(tt.fill(table).to_dataset().filled, tt.fill(table).filled)


def test_dask_input_gives_a_lazy_result(record, expected):
    result = make_data_array(record).chunk(time=7).ttcov.fill(DIMS, "time")

    for output in (result.filled, result.std, result.is_filled, result.sample(1, seed=0)):
        assert dask.is_dask_collection(output)
    assert_allclose(result.filled, expected.filled)
    assert_allclose(tt.fill(dask.array.from_array(record)).std, expected.std)


def test_validate_compares_with_the_baselines(table):
    report = tt.fill(table, transform="log").validate()

    assert list(report.index) == ["fill", "cell mean", "interpolation in time"]
    assert report.rms_error.idxmin() == "fill"
    assert report.coverage["fill"] > 0.85


def test_validate_reports_each_variable(record):
    report = make_dataset(record).ttcov.fill(DIMS, "time").validate()

    assert list(report.index.unique("variable")) == ["t", "u"]


def test_plot_draws_maps_or_a_series(record, table, expected):
    axes = make_data_array(record).ttcov.fill(DIMS, "time").plot("2020-01-05")
    (series,) = tt.fill(table).plot(point="a")

    assert_allclose(axes[1].collections[0].get_array().filled(np.nan), expected.filled[4, 0])
    assert_allclose(series.lines[0].get_ydata(), tt.fill(table).filled["a"])
    assert len(expected.plot(3)) == 3
    plt.close("all")


def test_later_changes_to_the_input_do_not_reach_the_result(table):
    changed = table.copy()
    result = tt.fill(changed)
    changed.sort_index(ascending=False, inplace=True)
    changed["total"] = 0.0

    pd.testing.assert_frame_equal(result.filled, tt.fill(table).filled)


def test_gap_of_an_outlying_sample_has_a_wide_interval():
    truth = make_station_record(100, 8)
    truth[10] *= 40
    values = truth.copy()
    values[10, :2] = np.nan
    with pytest.warns(tt.FitWarning, match="by index: 10. Their values are returned"):
        result = tt.fill(values)

    assert_allclose(result.std[10, :2], compute_rms(truth[10, 2:]), rtol=0.3)


def test_few_equal_values_do_not_make_a_cell_constant():
    values = make_station_record(60, 4)
    values[:, 0] = np.nan
    values[[3, 40], 0] = 0

    assert_array_equal(tt.fill(values).filled, values)


def test_model_is_the_default_fit(table):
    pd.testing.assert_frame_equal(tt.fill(table).model.to_dense(), tt.fit(table).to_dense())


@pytest.mark.parametrize("convert", [pd.DataFrame.to_period, lambda table: table.tz_localize("UTC").tz_convert("CET")])
def test_table_with_periods_or_a_time_zone_is_written_to_netcdf(table, convert, tmp_path):
    tt.fill(convert(table)).to_dataset().to_netcdf(tmp_path / "filled.nc")

    assert_array_equal(xr.load_dataset(tmp_path / "filled.nc").date, table.index)


@pytest.mark.slow
def test_lazy_result_is_computed_in_worker_processes(record, expected):
    result = tt.fill(dask.array.from_array(record))
    with dask.config.set(scheduler="processes", num_workers=1):
        filled, std = dask.compute(result.filled, result.std)

    assert_allclose(filled, expected.filled)
    assert_allclose(std, expected.std)
