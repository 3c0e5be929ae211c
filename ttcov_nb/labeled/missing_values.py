"""Masking of the missing values that `xarray.decode_cf` leaves: default fill values and values out of range."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import netCDF4
import numpy as np
import xarray as xr
lazy import dask

from ..data.samples import is_dask_array
from ..runtime import Array

RANGE_ATTRIBUTES = ("valid_range", "valid_min", "valid_max")

# Missing-value flags take few distinct values. If both limits are exceeded, the range does not describe the data.
_MAX_OUT_OF_RANGE_FRACTION = 0.05
_MAX_FLAG_COUNT = 20
_MAX_TAIL_STEP = 0.1  # A value is adjacent to the valid ones within this fraction of their range.
_FLOAT32_RTOL = 2e-7  # Attributes and data may differ in precision.


class _Interval(NamedTuple):
    lower: float
    upper: float


_UNBOUNDED = _Interval(-np.inf, np.inf)


class _RangeUnits(Enum):
    """The units of a variable's valid range."""

    DATA = auto()
    PACKED = auto()
    PACKED_WITHOUT_SCALE = auto()  # The encoding that held the scale was dropped.
    UNKNOWN = auto()


def _unpack_value(stored_value: Any, encoding: Mapping[Any, Any]) -> float:
    """Return ``stored_value * scale_factor + add_offset`` (CF section 8.1)."""
    value = np.asarray(stored_value)
    if str(encoding.get("_Unsigned")).lower() == "true" and value.dtype.kind == "i":
        value = value.astype(f"u{np.dtype(encoding['dtype']).itemsize}")
    return float(value) * float(encoding.get("scale_factor", 1)) + float(encoding.get("add_offset", 0))


def _unpack_interval(lower: Any, upper: Any, encoding: Mapping[Any, Any]) -> _Interval:
    """Unpack an interval of stored values, and widen it by the rounding error of decoding."""
    bounds = np.sort([_unpack_value(lower, encoding), _unpack_value(upper, encoding)])
    if np.dtype(encoding.get("dtype", float)).kind in "iu":
        margins = np.full(2, abs(float(encoding.get("scale_factor", 1))) / 2)
    else:
        margins = _FLOAT32_RTOL * (np.abs(bounds) + abs(float(encoding.get("add_offset", 0))))
    return _Interval(bounds[0] - margins[0], bounds[1] + margins[1])


def _get_fill_interval(encoding: Mapping[Any, Any]) -> _Interval:
    """Return the decoded values that stand for netCDF's default fill value, which unwritten entries hold.

    An integer fill value is plausible data, so it applies only to netCDF variables that declare no other, and never
    to bytes. The floating-point one, 9.97e36, is never data.
    """
    stored_dtype = np.dtype(encoding.get("dtype", float))
    is_zarr = "chunks" in encoding  # The netCDF backends use the key "chunksizes".
    if stored_dtype.kind in "iu" and stored_dtype.itemsize > 1 and not is_zarr and encoding.get("_FillValue") is None:
        integer_fill = np.array(netCDF4.default_fillvals[stored_dtype.str[1:]], stored_dtype)
        return _unpack_interval(integer_fill, integer_fill, encoding)
    float_fill = netCDF4.default_fillvals["f8"]
    return _unpack_interval(float_fill, float_fill, encoding if stored_dtype.kind == "f" else {})


def _get_declared_limits(attrs: Mapping[Any, Any]) -> tuple[Any, Any]:
    limits = attrs.get("valid_range", (attrs.get("valid_min", -np.inf), attrs.get("valid_max", np.inf)))
    if np.shape(limits) != (2,) or np.asarray(limits).dtype.kind not in "iuf":
        raise ValueError(f"the data's valid range must be two numbers, got {limits!r}. Fix or delete that attribute")
    return limits[0], limits[1]


def _infer_range_units(variable: xr.Variable, finite_limits: list[Any]) -> _RangeUnits:
    """Infer the units of a valid range from the types of its limits.

    By CF section 8.1, the limits of a packed variable have its stored type and units. Some files give them in the
    unpacked type and units instead. `where`, `astype`, `coarsen` and arithmetic keep the limits and drop the encoding.
    """
    encoding = variable.encoding
    limit_dtype = np.asarray(finite_limits).dtype
    if "dtype" in encoding:
        stored_dtype = np.dtype(encoding["dtype"])
        if limit_dtype.kind in "iu":
            return _RangeUnits.PACKED
        is_stored_type = stored_dtype.kind == "f" and (
            stored_dtype.itemsize == limit_dtype.itemsize or type(finite_limits[0]) is float  # as in zarr's JSON
        )
        return _RangeUnits.PACKED if is_stored_type else _RangeUnits.DATA
    if variable.dtype.kind in "iu" and variable.dtype == limit_dtype:  # The data was never unpacked.
        return _RangeUnits.DATA
    if all(type(limit) is float for limit in finite_limits):  # They were set in code: netCDF gives NumPy types.
        return _RangeUnits.DATA
    if all(isinstance(limit, np.integer) for limit in finite_limits):
        return _RangeUnits.PACKED_WITHOUT_SCALE
    return _RangeUnits.UNKNOWN


class _RangeSummary(NamedTuple):
    outside_count: int
    nearest_values: Array  # the distinct outside values that are nearest to each limit
    nearest_counts: Array
    inside: _Interval  # the extremes of the other values


def _summarize_out_of_range(values: Array, valid_range: _Interval) -> _RangeSummary:
    is_outside = (values < valid_range.lower) | (values > valid_range.upper)
    distinct, counts = np.unique(np.asarray(values[is_outside]), return_counts=True)
    first_above = np.searchsorted(distinct, valid_range.upper)
    nearest = slice(max(first_above - _MAX_FLAG_COUNT - 1, 0), first_above + _MAX_FLAG_COUNT + 1)
    minimum = np.fmin.reduce(values, None, float, initial=np.inf, where=~is_outside)
    maximum = np.fmax.reduce(values, None, float, initial=-np.inf, where=~is_outside)
    return _RangeSummary(int(counts.sum()), distinct[nearest], counts[nearest], _Interval(minimum, maximum))


def _continues_data(summaries: Sequence[_RangeSummary]) -> bool:
    """Return whether the outside values continue the tails of the others. Flags are few, and repeat or lie far away."""
    minimum = min(summary.inside.lower for summary in summaries)
    maximum = max(summary.inside.upper for summary in summaries)
    margin = _MAX_TAIL_STEP * (maximum - minimum)
    values = np.concatenate([summary.nearest_values for summary in summaries])
    counts = np.concatenate([summary.nearest_counts for summary in summaries])
    is_adjacent = (values > minimum - margin) & (values < maximum + margin)
    return len(np.unique(values[is_adjacent])) > min(counts[is_adjacent].sum() / 2, _MAX_FLAG_COUNT)


def _check_range(variable: xr.Variable, valid_range: _Interval, range_units: _RangeUnits) -> None:
    """Raise a ValueError unless the values outside the range can be masked. The result is independent of chunks."""
    data = variable.data
    if is_dask_array(data):
        summarize = dask.delayed(_summarize_out_of_range)
        summaries = dask.compute(*(summarize(chunk, valid_range) for chunk in data.to_delayed().flat))
    else:
        summaries = [_summarize_out_of_range(data, valid_range)]
    outside_count = sum(summary.outside_count for summary in summaries)
    distinct_count = len(np.unique(np.concatenate([summary.nearest_values for summary in summaries])))
    problem = (
        f"{outside_count:,} of {data.size:,} values lie outside the data's valid range, "
        f"{valid_range.lower:.6g} to {valid_range.upper:.6g}"
    )
    remedy = (
        "If they are valid, as anomalies or converted values are, delete the valid_range, valid_min and valid_max "
        "attributes. If they are missing, make them NaN"
    )
    if range_units is _RangeUnits.UNKNOWN and outside_count:
        raise ValueError(f"{problem}, which may be in packed units: the data has no encoding to tell. {remedy}")
    if outside_count > _MAX_OUT_OF_RANGE_FRACTION * data.size and distinct_count > _MAX_FLAG_COUNT:
        raise ValueError(f"{problem}. {remedy}")
    is_one_file = variable.encoding.get("original_shape") == variable.shape
    if not is_one_file and _continues_data(summaries):
        raise ValueError(f"{problem}, and look like data. Combined files keep the first one's range. {remedy}")


def get_valid_range(variable: xr.Variable, is_widened: bool) -> tuple[_Interval, _RangeUnits]:
    """Return the declared range in the data's units, and the declared units. It is unbounded if it cannot be applied.

    With ``is_widened``, it includes the rounding error of decoding.
    """
    lower, upper = _get_declared_limits(variable.attrs)
    finite_limits = [limit for limit in (lower, upper) if np.isfinite(limit)]
    range_units = _infer_range_units(variable, finite_limits) if finite_limits else _RangeUnits.DATA
    if not finite_limits or range_units is _RangeUnits.PACKED_WITHOUT_SCALE:
        return _UNBOUNDED, range_units
    encoding = variable.encoding if range_units is _RangeUnits.PACKED else {}
    if is_widened:
        return _unpack_interval(lower, upper, encoding), range_units
    return _Interval(*sorted(_unpack_value(limit, encoding) for limit in (lower, upper))), range_units


def _mask_array(values: Array, valid_range: _Interval, fill_interval: _Interval) -> Array:
    """Return ``values`` with NaN at the missing ones; the same array if there are none."""
    minimum = np.fmin.reduce(values, None, float, initial=np.inf)
    maximum = np.fmax.reduce(values, None, float, initial=-np.inf)
    is_within_range = valid_range.lower <= minimum and maximum <= valid_range.upper
    may_have_fill = minimum <= fill_interval.upper and fill_interval.lower <= maximum
    if is_within_range and not may_have_fill:
        return values
    is_outside = (values < valid_range.lower) | (values > valid_range.upper)
    is_fill = (values >= fill_interval.lower) & (values <= fill_interval.upper)
    return np.where(is_outside | is_fill, np.nan, values)


def mask_missing_values(variable: xr.Variable) -> Any:
    """Return the data of a real, unpacked variable, with NaN at default fill values and outside its valid range.

    A dask array stays lazy, but is read once here if it has a valid range.
    """
    data = variable.data
    valid_range, range_units = get_valid_range(variable, is_widened=True)
    if valid_range != _UNBOUNDED:
        _check_range(variable, valid_range, range_units)
    fill_interval = _get_fill_interval(variable.encoding)
    if not is_dask_array(data):
        return _mask_array(data, valid_range, fill_interval)
    dtype = np.result_type(data.dtype, np.float32)

    def mask_chunk(chunk: Array) -> Array:
        return _mask_array(chunk, valid_range, fill_interval).astype(dtype, copy=False)

    return data.map_blocks(mask_chunk, dtype=dtype)
