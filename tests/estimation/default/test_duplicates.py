"""Duplicates, resamples and ensemble members are held out together."""

import numpy as np
import pytest
from examples import add_gaps, make_local_fields, make_stationary_fields
from reference import compute_coverage

import ttcov_nb as tt


def make_ensemble(fields, shared_fraction):
    """(member, time, ...): 6 members at 30 times, which share ``shared_fraction`` of their variance."""
    perturbations = fields[30:210].reshape(6, 30, *fields.shape[1:])
    return shared_fraction**0.5 * fields[:30] + (1 - shared_fraction) ** 0.5 * perturbations


def make_duplicated_samples(name, fields):
    rng = np.random.default_rng(0)
    record = fields[:40]
    match name:
        case "concatenated":
            return np.concatenate([record, record])
        case "overlapping":
            return np.concatenate([record[:30], record[10:]])
        case "mirrored":
            return np.concatenate([record, record[::-1]])
        case "bootstrap":
            return rng.choice(record, 60)
        case "concatenated with gaps":
            return add_gaps(np.concatenate([record, record]), 0.1)
        case "member-major ensemble":
            return np.concatenate(make_ensemble(fields, 0.9))
        case "weakly correlated ensemble":
            return np.concatenate(make_ensemble(fields, 0.5))
        case "time-major ensemble":
            return np.concatenate(make_ensemble(fields, 0.9).swapaxes(0, 1))
        case "shuffled ensemble":
            return rng.permutation(np.concatenate(make_ensemble(fields, 0.9)))


@pytest.mark.slow
@pytest.mark.parametrize("make_fields", [make_stationary_fields, make_local_fields])
@pytest.mark.parametrize(
    "name",
    [
        "concatenated",
        "overlapping",
        "mirrored",
        "bootstrap",
        "concatenated with gaps",
        "member-major ensemble",
        "weakly correlated ensemble",
        "time-major ensemble",
        "shuffled ensemble",
    ],
)
def test_near_duplicates_give_calibrated_intervals(name, make_fields):
    fields, test = np.split(make_fields(330), [210])
    model = tt.fit(make_duplicated_samples(name, fields))
    assert 0.88 < compute_coverage(model.to_dense(), test - model.mean) < 0.98


def test_persistent_series_gives_calibrated_intervals():
    series, test = np.split(make_stationary_fields(320), [200])
    for time in range(1, len(series)):
        series[time] = 0.8 * series[time - 1] + 0.6 * series[time]
    model = tt.fit(series)
    assert 0.88 < compute_coverage(model.to_dense(), test - model.mean) < 0.98
