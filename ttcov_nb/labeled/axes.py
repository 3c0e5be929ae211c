"""Identification of longitudes, latitudes and other spatial coordinates, from CF attributes and names."""

import re
from functools import cache
from typing import Any

import cf_xarray  # noqa: F401 (registers the .cf accessor)
import numpy as np
import xarray as xr

from ..runtime import Array
from .units import are_equivalent

_IDENTIFYING_ATTRIBUTES = ("standard_name", "long_name", "units", "axis", "positive", "_CoordinateAxisType")
_NAMES = {"longitude": ("lon", "long", "longitude"), "latitude": ("lat", "latitude")}
_MAX_DEGREES = {"longitude": 360, "latitude": 90}
# Files spell degrees in more ways than CF and pint accept.
_DEGREES = re.compile(r"deg(?:ree)?s?[ _]?(east|north|west|south|[enws])?", re.IGNORECASE)


@cache
def _identify_roles(name: str, attrs: tuple[tuple[str, str], ...]) -> frozenset[str]:
    accessor = xr.Dataset(coords={name: ((), 0.0, dict(attrs))}).cf
    roles = {*accessor.coordinates, *accessor.axes}
    # cf_xarray's name patterns for the other axes also match names such as "latency" and "id".
    if "Z" in accessor.guess_coord_axis().cf.axes:
        roles.add("Z")
    roles.update(role for role, names in _NAMES.items() if name.lower() in names)
    return frozenset(roles)


def _get_roles(coord: xr.DataArray) -> frozenset[str]:
    """Return the cf_xarray keys that describe a numeric coordinate, such as "longitude" and "X"."""
    if coord.dtype.kind not in "fiu":
        return frozenset()
    attrs = tuple((key, str(coord.attrs[key])) for key in _IDENTIFYING_ATTRIBUTES if key in coord.attrs)
    return _identify_roles(str(coord.name), attrs)


def _get_degree_sign(units: str) -> int:
    """Return -1 for degrees west or south, 1 for any other degrees of arc, and 0 for other units."""
    match = _DEGREES.fullmatch(units)
    if match is None:
        return 0
    direction = (match[1] or "").lower()
    return -1 if direction.startswith(("w", "s")) else 1


def _is_in_degrees(coord: xr.DataArray, role: str, values: Any) -> bool:
    """Return whether ``coord`` has this role and is in degrees. Without units, ``values`` must be in range."""
    roles = _get_roles(coord)
    if role not in roles:
        return False
    if "units" in coord.attrs:
        return _get_degree_sign(str(coord.attrs["units"])) != 0
    is_projected = str(coord.attrs.get("standard_name")).startswith("projection_")
    return not is_projected and not np.any(np.abs(values) > _MAX_DEGREES[role])


def is_longitude(coord: xr.DataArray) -> bool:
    """Return whether a coordinate is a longitude in degrees."""
    return _is_in_degrees(coord, "longitude", coord.values)


def is_latitude(coord: xr.DataArray) -> bool:
    """Return whether a coordinate is a latitude in degrees."""
    return _is_in_degrees(coord, "latitude", coord.values)


def is_periodic(coord: xr.DataArray, labels: Any) -> bool:
    """Return whether ``labels`` are to be compared with ``coord`` modulo 360."""
    values = np.asarray(labels)
    return values.dtype.kind in "fiu" and is_longitude(coord) and _is_in_degrees(coord, "longitude", values)


def is_spatial(coord: xr.DataArray) -> bool:
    """Return whether a coordinate gives a horizontal or vertical position."""
    return not _get_roles(coord).isdisjoint(("longitude", "latitude", "vertical", "X", "Y", "Z"))


def has_same_units(expected: xr.DataArray, actual: xr.DataArray) -> bool:
    """Return whether two coordinates' units agree. Undeclared units agree with any but degrees west or south."""
    if "units" not in actual.attrs:
        return True
    actual_units = str(actual.attrs["units"])
    actual_sign = _get_degree_sign(actual_units)
    if "units" not in expected.attrs:
        return actual_sign >= 0
    expected_units = str(expected.attrs["units"])
    expected_sign = _get_degree_sign(expected_units)
    if expected_sign and actual_sign:
        return expected_sign == actual_sign
    return are_equivalent(expected_units, actual_units)


def wrap_longitudes(longitudes: Any, reference: Any) -> Array:
    """Shift ``longitudes`` by multiples of 360, to within 180 of the midpoint of the ``reference`` longitudes."""
    midpoint = (float(np.nanmin(reference)) + float(np.nanmax(reference))) / 2
    values = np.asarray(longitudes, float)
    return values - 360 * np.round((values - midpoint) / 360)
