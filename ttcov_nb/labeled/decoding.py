"""Decoding of stored data to plain numbers, with NaN wherever the netCDF and CF conventions say it is missing."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from .arrays import to_numeric_array
from .missing_values import RANGE_ATTRIBUTES, get_valid_range, mask_missing_values
from .tables import convert_table_to_array
from .units import convert_quantity

_ENCODING_ATTRIBUTES = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")


def _drop_keys(attrs: Mapping[Any, Any], keys: tuple[str, ...]) -> dict[Any, Any]:
    return {key: value for key, value in attrs.items() if key not in keys}


def _dequantify(variable: xr.Variable, units: str | None, name: str, is_difference: bool = False) -> xr.Variable:
    """Replace a pint quantity by its magnitude in ``units``, or in its own, and record them as an attribute."""
    quantity = variable.data
    if not hasattr(quantity, "magnitude"):
        return variable
    converted = quantity if units is None else convert_quantity(quantity, units, name, is_difference)
    attrs = variable.attrs | {"units": f"{quantity.units:D}" if units is None else units}
    if converted.units != quantity.units:
        return xr.Variable(variable.dims, converted.magnitude, _drop_keys(attrs, RANGE_ATTRIBUTES))
    return xr.Variable(variable.dims, converted.magnitude, attrs, variable.encoding)


def _unpack(variable: xr.Variable) -> xr.Variable:
    if not any(key in variable.attrs for key in _ENCODING_ATTRIBUTES):
        return variable
    return xr.decode_cf(xr.Dataset({"data": variable}), decode_times=False, decode_timedelta=False).variables["data"]


def read_valid_range(variable: xr.Variable) -> tuple[float, float]:
    """Return the variable's declared limits, in the units that `decode_variable` gives."""
    return get_valid_range(_unpack(variable), is_widened=False)[0]


def decode_variable(variable: xr.Variable, units: str | None = None, is_difference: bool = False) -> xr.Variable:
    """Return the variable unpacked, with NaN at its missing values. A pint quantity is converted to ``units``."""
    variable = _unpack(_dequantify(variable, units, "the data", is_difference))
    if variable.dtype.kind not in "iuf":
        return variable
    return xr.Variable(variable.dims, mask_missing_values(variable), _drop_keys(variable.attrs, RANGE_ATTRIBUTES))


def decode_attrs(variable: xr.Variable, units: str | None = None) -> dict[Any, Any]:
    """Return the attributes of ``decode_variable(variable, units)``, without reading the data."""
    empty = variable[(slice(0),) * variable.ndim]
    attrs = _dequantify(empty, units, "the data", is_difference=True).attrs  # Any two scales' differences convert.
    return _drop_keys(attrs, RANGE_ATTRIBUTES + _ENCODING_ATTRIBUTES)


def decode_weights(array: xr.DataArray, units: str | None, name: str) -> xr.DataArray:
    """Return weights or noise without a valid range inherited from the data. A quantity is converted to ``units``."""
    variable = _dequantify(array.variable, units, name)
    return xr.DataArray(
        variable.data, array.coords, array.dims, array.name, _drop_keys(variable.attrs, RANGE_ATTRIBUTES)
    )


def decode_array(values: Any, name: str) -> Any:
    """Return any array-like as a numeric NumPy, masked or dask array. Labels are ignored."""
    if isinstance(values, xr.DataArray):
        values = decode_variable(values.variable).data
    elif isinstance(values, pd.DataFrame | pd.Series):
        values = convert_table_to_array(values, name)
    return to_numeric_array(values, name)


def normalize_coords(data: Any) -> Any:
    """Return ``data`` with coordinates that pandas can index: in native byte order, without pint or custom indexes."""
    replacements = {}
    for name, coord in data.coords.variables.items():
        if name in data.xindexes:
            is_supported = isinstance(data.xindexes[name], xr.indexes.PandasIndex)
        else:
            is_supported = not hasattr(coord.data, "magnitude")
        is_byte_swapped = isinstance(coord.dtype, np.dtype) and not coord.dtype.isnative
        if is_supported and not is_byte_swapped:
            continue
        plain = _dequantify(coord.to_base_variable(), None, f"the coordinate {name!r}")
        replacements[name] = plain.dims, plain.values.astype(plain.dtype.newbyteorder("=")), plain.attrs
    if not replacements:
        return data
    return data.drop_vars(list(replacements)).assign_coords(replacements)
