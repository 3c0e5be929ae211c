"""Test a fill on observed values that are hidden under the record's own gap patterns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ..data.samples import Samples
from ..data.statistics import CellStatistics, SampleMetadata
from ..linalg.elementwise import invert_nonzero
from ..runtime import Array
from ..runtime.threads import split_range

_HIDDEN_FRACTION = 0.1
_SEGMENT_COUNT = 20
_MIN_REMAINING_COUNT = 3  # observations of a cell


def select_hidden_values(is_observed: Array, rng: np.random.Generator) -> Array:
    """Copy the gaps of random ranges of times onto other ranges, until a tenth of the observed values is hidden.

    Whole ranges are copied, so that outages keep their length.
    """
    time_count = len(is_observed)
    segments = split_range(time_count, time_count // _SEGMENT_COUNT)
    is_hidden = np.zeros_like(is_observed)
    for index in np.resize(rng.permutation(len(segments)), 5 * len(segments)):
        targets = np.arange(time_count)[segments[index]]
        sources = (targets + rng.integers(len(targets), time_count - len(targets) + 1)) % time_count
        is_hidden[targets] |= is_observed[targets] & ~is_observed[sources]
        if is_hidden.sum() >= _HIDDEN_FRACTION * is_observed.sum():
            break
    is_hidden &= np.sum(is_observed & ~is_hidden, axis=0) >= _MIN_REMAINING_COUNT
    if not is_hidden.any():
        raise ValueError(
            "validate hides observed values under the gaps of other times, and none of the "
            f"{np.sum(~is_observed):,} missing values lies in a cell that is observed often enough"
        )
    return is_hidden


def interpolate_in_time(record: Array, times: Array) -> Array:
    """Linear interpolation of each cell's series, which is constant beyond its first and last observation."""
    interpolated = record.reshape(len(record), -1).copy()
    for series in interpolated.T:
        is_observed = ~np.isnan(series)
        if is_observed.any():
            series[:] = np.interp(times, times[is_observed], series[is_observed])
    return interpolated.reshape(record.shape)


def compare_with_baselines(
    truth: Array, is_hidden: Array, times: Array, fill: tuple[Array, Array], variable_masks: Mapping[Any, Array]
) -> pd.DataFrame:
    """The table of `FillResult.validate`. ``fill`` holds the filled record, and where its intervals cover the truth."""
    record = np.where(is_hidden, np.nan, truth)
    statistics = CellStatistics.from_samples(
        Samples.from_array(record), SampleMetadata.create_uniform(len(record), True)
    )
    std = np.sqrt(statistics.variance)
    predictions = {
        "fill": fill,
        "cell mean": (statistics.mean, np.abs(truth - statistics.mean) <= ndtri(0.975) * std),
        "interpolation in time": (interpolate_in_time(record, times), np.full(truth.shape, np.nan)),
    }
    rows = {}
    for variable, mask in variable_masks.items():
        is_scored = is_hidden & mask & statistics.support
        for method, (predicted, is_covered) in predictions.items() if is_scored.any() else ():
            errors = np.abs(predicted - truth)
            rows[variable, method] = {
                "rms_error": np.sqrt(np.mean(errors[is_scored] ** 2)),
                "relative_error": np.sqrt(np.mean((errors * invert_nonzero(std))[is_scored] ** 2)),
                "coverage": is_covered[is_scored].mean(),
                "n_hidden": is_scored.sum(),
            }
    table = pd.DataFrame(list(rows.values()), pd.MultiIndex.from_tuples(rows, names=["variable", "method"]))
    return table if len(variable_masks) > 1 else table.droplevel("variable")
