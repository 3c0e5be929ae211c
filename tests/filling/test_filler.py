"""The accuracy and the coverage of `fill`."""

from dataclasses import replace

import dask.array
import numpy as np
import pytest
from examples import add_clouds, add_gaps, add_persistence, compute_rms, make_local_fields, make_station_record
from numpy.testing import assert_allclose
from scipy.ndimage import zoom

import ttcov_nb as tt
from ttcov_nb.config import DEFAULT_CONFIG
from ttcov_nb.filling.validation import interpolate_in_time
from ttcov_nb.labeled.prepare import prepare_array_or_table
from ttcov_nb.labeled.record import Record

pytestmark = pytest.mark.slow


def measure_fill(truth, record):
    """The RMS error and the coverage of 95% intervals."""
    result = tt.fill(record)
    errors = (result.filled - truth)[result.is_filled]
    return compute_rms(errors), np.mean(np.abs(errors) <= 1.96 * result.std[result.is_filled])


@pytest.mark.parametrize("shape", [(1, 18, 20), (2, 10, 12)])
def test_intervals_under_clouds_cover(shape):
    truth = add_persistence(make_local_fields(80, shape), 0.7)
    cloudy = add_clouds(truth, 0.35)
    error, coverage = measure_fill(truth, cloudy)
    independent_model = tt.fit(make_local_fields(80, shape, seed=1))

    assert error < compute_rms((independent_model.impute(cloudy) - truth)[np.isnan(cloudy)])
    assert 0.91 < coverage < 0.99


def test_empty_times_are_filled_as_well_as_by_interpolation():
    truth = make_station_record(200, 12, 0.95)
    record = np.where(np.arange(200)[:, None] % 20 == 10, np.nan, truth)
    interpolation_error = compute_rms((interpolate_in_time(record, np.arange(200)) - truth)[10::20])

    assert measure_fill(truth, record)[0] < 1.05 * interpolation_error


def test_independent_samples_lose_nothing():
    truth = make_station_record(300, 12)
    record = add_gaps(truth, 0.2)
    imputation_error = compute_rms((tt.fit(truth).impute(record) - truth)[np.isnan(record)])

    assert measure_fill(truth, record)[0] < 1.08 * imputation_error


def test_regridded_data_is_filled_far_better_than_by_cell_means():
    truth = zoom(make_local_fields(40, (1, 6, 7)), (1, 1, 2, 2), order=1)

    assert measure_fill(truth, add_clouds(truth, 0.25))[0] < 0.4 * truth.std()


def test_rarely_observed_stations_have_wide_intervals():
    is_gap = (np.arange(200)[:, None] < 196) & (np.arange(16) < 4)
    truths = [make_station_record(200, 16, 0.7, seed) for seed in range(3)]

    assert np.mean([measure_fill(truth, np.where(is_gap, np.nan, truth))[1] for truth in truths]) > 0.85


def test_exact_relation_holds_in_the_fill_and_its_draws():
    truth = make_station_record(120, 8, 0.5)
    truth -= truth.mean(axis=1, keepdims=True)
    result = tt.fill(add_gaps(truth, 0.1))

    assert_allclose(result.filled.sum(axis=1), 0, atol=1e-3)
    assert_allclose(result.sample(2, seed=0).sum(axis=2), 0, atol=1e-3)


def test_draws_give_monthly_and_regional_means_honest_error_bars():
    z_scores = []
    for seed in range(4):
        truth = make_station_record(360, 10, 0.8, seed)
        is_outage = np.random.default_rng(seed).random((36, 10)).repeat(10, axis=0) < 0.3
        result = tt.fill(np.where(is_outage, np.nan, truth))
        errors = (result.filled - truth).reshape(12, 30, 2, 5).mean(axis=(1, 3))
        spreads = result.sample(60, seed=0).reshape(60, 12, 30, 2, 5).mean(axis=(2, 4)).std(axis=0)
        z_scores.extend(errors[spreads > 1e-9] / spreads[spreads > 1e-9])

    assert 0.89 < np.mean(np.abs(z_scores) < 1.96) < 0.99


@pytest.mark.parametrize("convert", [np.asarray, lambda record: dask.array.from_array(record, (50, -1))])
def test_record_above_the_memory_limit_is_filled_in_blocks(convert):
    truth = make_station_record(900, 12, 0.8)
    record = add_gaps(truth, 0.3)
    record[5::10] = np.nan
    config = replace(DEFAULT_CONFIG, max_materialized_values=4800, fill_block_values=1200)
    data = convert(record)
    result = tt.FillResult(Record.from_samples(data, prepare_array_or_table(data, {})), None, 0, False, config)
    errors = np.asarray(result.filled - truth)[np.isnan(record)]

    assert compute_rms(errors) < 1.05 * measure_fill(truth, record)[0]
    assert 0.92 < np.mean(np.abs(errors) < 1.96 * np.asarray(result.std)[np.isnan(record)]) < 0.99
