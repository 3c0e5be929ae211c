"""Dates and durations as numbers, for finding nearest labels and interpolating."""

from collections.abc import Hashable
from contextlib import suppress
from functools import partial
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


def _parse_time_labels(labels: pd.Index) -> pd.Index:
    """Convert periods, date objects, ISO 8601 text and YYYYMMDD integers to dates, and numeric text to numbers."""
    if isinstance(labels, pd.PeriodIndex):
        return labels.to_timestamp()
    is_compact_date = labels.dtype.kind in "iu" and labels.min() >= 10**7 and labels.max() < 10**8
    if is_time_index(labels) or (labels.dtype.kind in "iuf" and not is_compact_date):
        return labels
    text = labels.astype(str)
    for parse in (partial(pd.to_datetime, format="ISO8601", utc=True), pd.to_numeric):
        with suppress(ValueError):
            return parse(text)
    if (
        not text.str.contains(r"\d[-/. :]|[-/. ]\d").all()
        or pd.to_datetime(text, format="mixed", errors="coerce", utc=True).hasnans
    ):
        return pd.Index(pd.factorize(labels)[0])  # Labels that are not times count as equal steps.
    raise ValueError(
        f"the times are text such as {text[0]!r}, whose order of day and month is ambiguous. Convert them with "
        "pandas.to_datetime(times, format=...)"
    )


def to_storable_times(labels: pd.Index) -> pd.Index:
    """Convert periods to their starts and zoned dates to UTC, since xarray writes neither to netCDF."""
    if isinstance(labels, pd.PeriodIndex):
        return labels.to_timestamp()
    return labels.tz_convert(None) if isinstance(labels, pd.DatetimeIndex) and labels.tz else labels


def compute_record_times(labels: pd.Index) -> Array:
    """Return a distinct number for each of a record's time ``labels``, proportional to the time elapsed."""
    if labels.nlevels > 1:
        raise ValueError(
            f"fill needs one time for each sample; the index has the levels {list(labels.names)}. Unstack them"
        )
    parsed = _parse_time_labels(labels)
    times = compute_elapsed_seconds(parsed, parsed, "time") if is_time_index(parsed) else parsed.to_numpy(float)
    if labels.hasnans or not np.isfinite(times).all():
        raise ValueError(
            f"the time of sample {np.argmax(labels.isna() | ~np.isfinite(times))} is missing. Drop that sample"
        )
    is_duplicate = pd.Index(times).duplicated()
    if is_duplicate.any():
        raise ValueError(f"the time {labels[is_duplicate][0]} occurs more than once. Average or drop its duplicates")
    return times
