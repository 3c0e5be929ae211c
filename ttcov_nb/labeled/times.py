"""Dates and durations as numbers, for finding nearest labels and interpolating."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..runtime import Array


def is_time_index(index: pd.Index) -> bool:
    """Return whether an index holds dates, in any calendar, or durations."""
    return isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex | xr.CFTimeIndex)


def _subtract_cftime(label: Any, origin: Any) -> float:
    if isinstance(label, str):
        label = xr.date_range(str(label), periods=1, calendar=origin.calendar, use_cftime=True)[0]
    return np.nan if pd.isna(label) else (label - origin).total_seconds()


def _subtract_pandas_times(times: pd.Index, origin: Any) -> Array:
    """Subtract whole seconds and their fractions separately, because nanoseconds overflow after 292 years."""
    time_values = times.to_numpy(times.dtype.base)  # in UTC, if they have a time zone
    origin_value = origin.to_numpy()
    seconds_dtype = f"{time_values.dtype.kind}8[s]"
    whole_times = time_values.astype(seconds_dtype)
    whole_origin = origin_value.astype(seconds_dtype)
    fractions = (time_values - whole_times) - (origin_value - whole_origin)
    second = np.timedelta64(1, "s")
    return (whole_times - whole_origin) / second + fractions / second


def compute_elapsed_seconds(labels: Any, index: pd.Index, dim: Hashable) -> Array:
    """Return the seconds from the first entry of a time ``index`` to each label, which may be ISO 8601 text."""
    try:
        if isinstance(index, xr.CFTimeIndex):
            return np.array([_subtract_cftime(label, index[0]) for label in labels], float)
        if pd.Index(labels).dtype.kind in "biuf":
            raise TypeError("numbers have no time unit")
        times = type(index)(labels)
        if isinstance(index, pd.DatetimeIndex) and index.tz is not None and times.tz is None:
            is_utc = np.asarray(labels).dtype.kind == "M"  # xarray gives zoned dates as datetime64 in UTC.
            times = times.tz_localize("UTC" if is_utc else index.tz)
        return _subtract_pandas_times(times, index.dropna()[0])
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"labels along {dim!r} must be comparable with the model's, such as {index[0]!r}; got {labels[0]!r}"
        ) from error
