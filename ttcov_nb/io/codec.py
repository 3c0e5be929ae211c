"""JSON encoding of labels, names and attributes, for the values that netCDF has no type for.

Strings, numbers, booleans and None stand for themselves. Any other value is a list that starts with a type tag.
"""

import datetime
import json
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID

import cftime
import numpy as np
import pandas as pd

from ..runtime import Array

_CFTIME_FIELDS = ("year", "month", "day", "hour", "minute", "second", "microsecond")
_CFTIME_TYPES = {
    "360_day": cftime.Datetime360Day,
    "all_leap": cftime.DatetimeAllLeap,
    "julian": cftime.DatetimeJulian,
    "noleap": cftime.DatetimeNoLeap,
    "proleptic_gregorian": cftime.DatetimeProlepticGregorian,
    "standard": cftime.DatetimeGregorian,
    "tai": cftime.DatetimeTAI,
}
_TEXT_TYPES: dict[str, type] = {
    "complex": complex,
    "decimal": Decimal,
    "fraction": Fraction,
    "uuid": UUID,
    "path": PurePath,
}


def _normalize_time_zone(zone: str) -> str:
    """Return pandas' name for the text of any library's time zone, or "UTC" if it has none."""
    name = re.sub(r"tzfile\('(?:.*zoneinfo/)?(.*)'\)", r"\1", zone)
    try:
        pd.Timestamp(0, tz=name)
    except KeyError, ValueError:
        return "UTC"
    return name


def _encode_array(array: Array) -> list[Any]:
    dtype = "T" if array.dtype.kind == "T" else array.dtype.str
    items = array.view(np.int64) if array.dtype.kind in "mM" else array
    return [dtype, array.shape, [_encode(item) for item in items.ravel().tolist()]]


def _encode(value: Any) -> Any:
    if value is pd.NA:
        return ["NA"]
    if value is pd.NaT:
        return ["NaT"]
    for tag, text_type in _TEXT_TYPES.items():
        if isinstance(value, text_type) and not isinstance(value, np.generic):
            return [tag, str(value)]
    match value:
        case np.ndarray():
            return ["array", *_encode_array(value)]
        case np.generic():
            return ["scalar", *_encode_array(np.asarray(value))]
        case str() | int() | float() | None:
            return value
        case list():
            return ["list", *map(_encode, value)]
        case tuple():
            return ["tuple", *map(_encode, value)]
        case set() | frozenset():
            return ["set", *map(_encode, value)]
        case dict():
            return ["dict", *([_encode(key), _encode(item)] for key, item in value.items())]
        case bytes():
            return ["bytes", value.hex()]
        case cftime.datetime():
            return ["cftime", value.calendar, value.has_year_zero, *(getattr(value, name) for name in _CFTIME_FIELDS)]
        case pd.Interval():
            return ["interval", _encode(value.left), _encode(value.right), value.closed]
        case pd.Period():
            return ["period", value.ordinal, value.freqstr]
        case datetime.datetime():
            zone = None if value.tzinfo is None else _normalize_time_zone(str(value.tzinfo))
            return ["timestamp", value.isoformat(), zone]
        case datetime.timedelta():
            return ["timedelta", pd.Timedelta(value).isoformat()]
        case datetime.date():
            return ["date", value.isoformat()]
        case datetime.time():
            return ["time", value.isoformat()]
    raise TypeError(
        f"cannot save the label {value!r} of type {type(value).__name__}. Convert it to text or a number before fitting"
    )


def _decode_array(dtype: str, shape: list[int], items: list[Any]) -> Array:
    item_dtype = np.int64 if np.dtype(dtype).kind in "mM" else object
    return np.fromiter(map(_decode, items), item_dtype, len(items)).astype(dtype).reshape(shape)


def _decode_cftime(calendar: str, has_year_zero: bool, *fields: int) -> Any:
    """Use the calendar's own subclass where it has one, because xarray constructs dates from the type alone."""
    arguments: dict[str, Any] = dict(zip(_CFTIME_FIELDS, fields), has_year_zero=has_year_zero)
    if calendar in _CFTIME_TYPES:
        return _CFTIME_TYPES[calendar](**arguments)
    return cftime.datetime(**arguments, calendar=calendar)


def _decode_timestamp(text: str, zone: str | None) -> pd.Timestamp:
    timestamp = pd.Timestamp(text)
    return timestamp if zone is None else timestamp.tz_convert(_normalize_time_zone(zone))


_DECODERS: dict[str, Callable[..., Any]] = {
    **_TEXT_TYPES,
    "path": Path,
    "NA": lambda: pd.NA,
    "NaT": lambda: pd.NaT,
    "array": _decode_array,
    "scalar": lambda *fields: _decode_array(*fields)[()],
    "list": lambda *items: list(map(_decode, items)),
    "tuple": lambda *items: tuple(map(_decode, items)),
    "set": lambda *items: frozenset(map(_decode, items)),
    "dict": lambda *pairs: {_decode(key): _decode(item) for key, item in pairs},
    "bytes": bytes.fromhex,
    "cftime": _decode_cftime,
    "interval": lambda left, right, closed: pd.Interval(_decode(left), _decode(right), closed),
    "period": lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
    "timestamp": _decode_timestamp,
    "timedelta": pd.Timedelta,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
}


def _decode(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    tag, *fields = value
    return _DECODERS[tag](*fields)


def make_encodable(attrs: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return ``attrs`` with each value of an unsupported type replaced by its text."""
    result = dict(attrs)
    for name, value in attrs.items():
        try:
            _encode(value)
        except TypeError:
            result[name] = str(value)
    return result


def dumps(value: Any) -> str:
    """Encode a value as JSON. Raise a TypeError for one that `loads` could not restore."""
    text = json.dumps(_encode(value))
    try:
        loads(text)
    except ValueError as error:
        raise TypeError(f"cannot save a label ({error}). Convert it to text or a number before fitting") from error
    return text


def loads(text: str) -> Any:
    """Invert `dumps`."""
    return _decode(json.loads(text))
