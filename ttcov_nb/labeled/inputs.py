"""Matching of a fitted model's xarray inputs with its variables, units and labels."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..runtime import Array
from . import units
from .align import find_label_order, match_coordinate_labels
from .array_layout import Batch
from .arrays import broadcast_values
from .axes import is_spatial
from .decoding import decode_variable, decode_weights, normalize_coords
from .grid_checks import require_same_auxiliary_coords, require_same_grid_units, require_same_scalar
from .matching import format_label, match_level_order, require_unique
from .schema import Schema
from .stacking import VARIABLE, Dims, format_names, stack_variables

type LabelOrders = dict[Hashable, Array]  # for each reordered dim, the input's indices of the model's labels


def _decode_in_units(variable: xr.Variable, expected_attrs: Mapping[str, str], name: Hashable) -> xr.Variable:
    expected_units = expected_attrs.get("units")
    is_difference = units.is_temperature_difference(expected_attrs, variable.attrs)
    variable = decode_variable(variable, expected_units, is_difference)
    if expected_units is None:
        return variable
    actual_units = str(variable.attrs.get("units", expected_units))
    if not units.are_equivalent(actual_units, expected_units, is_difference):
        raise ValueError(
            f"{'the data' if name is None else repr(name)} is in {actual_units!r}, and the model in "
            f"{expected_units!r}. Convert it or, if they are the same units, change the attribute"
        )
    return variable


def decode_input(schema: Schema, x: Any, parameter: str, check_units: bool) -> xr.DataArray:
    """Return the argument ``x`` decoded, with a Dataset's variables stacked as the model's were.

    With ``check_units``, each variable must be in the units that were fitted.
    """
    if isinstance(x, xr.Dataset) and schema.is_dataset:
        absent_names = [name for name in schema.variables if name not in x.data_vars]
        if absent_names:
            raise ValueError(
                f"{parameter} lacks the model's variables {format_names(absent_names)}. Add them: NaN, or 0 as weights"
            )
        variables = {
            name: _decode_in_units(x.variables[name], schema.variables[name] if check_units else {}, name)
            for name in schema.variables
        }
        return stack_variables(normalize_coords(x), variables, schema.is_stacked, schema.missing_dims)
    if not isinstance(x, xr.DataArray):
        expected_type = "Dataset" if schema.is_dataset else "DataArray"
        message = (
            f"this model matches cells by label, so {parameter} must be an xarray {expected_type}, as the fitted data "
            f"was, with {format_names(schema.dims)} as dims or coordinates; got {type(x).__name__}"
        )
        if hasattr(x, "to_xarray"):
            message += ". Convert a table of stations with table.to_xarray().set_coords([LAT, LON])[VALUE]"
        raise TypeError(message)
    name = schema.first_variable
    expected_attrs = schema.variables[name] if check_units and not schema.is_stacked else {}
    return xr.DataArray(_decode_in_units(x.variable, expected_attrs, name), normalize_coords(x).coords, name=x.name)


def label_series(series: pd.Series, data: xr.DataArray | xr.Dataset, dims: Dims) -> Any:
    """Return a Series as a DataArray if its index names ``dims``, or holds the labels of ``data`` along the only one.

    Any other Series is returned as it is, to be matched by order.
    """
    if series.index.nlevels > 1 and set(series.index.names) <= set(dims):
        return xr.DataArray.from_series(series)
    for dim in dims:
        if dim in data.xindexes:
            series = series.set_axis(match_level_order(series.index, data.get_index(dim)))
        has_labels = len(dims) == 1 and dim in data.xindexes and data.get_index(dim).isin(series.index).all()
        if series.index.name == dim or has_labels:
            return xr.DataArray(series.to_numpy(), {dim: series.index.to_flat_index().rename(dim)}, (dim,))
    return series


def find_variable_indices(schema: Schema, x: xr.DataArray | xr.Dataset) -> list[int]:
    """Return the indices of the model's variables that ``x`` holds by name."""
    if isinstance(x, xr.Dataset):
        names = list(x.data_vars)
    elif VARIABLE in x.coords or VARIABLE in x.dims:
        names = []
    else:
        names = [x.name]
    return [index for index, name in enumerate(schema.variables) if name in names]


def _align_with_grid(
    grid: xr.Dataset, sizes: Mapping[Hashable, int], array: xr.DataArray
) -> tuple[xr.DataArray, LabelOrders]:
    require_same_grid_units(grid, array)
    orders = {}
    for dim, size in sizes.items():
        order = find_label_order(grid, array, dim, size) if dim in array.dims else None
        if order is not None:
            orders[dim] = order
    array = array.isel(orders)
    require_same_auxiliary_coords(grid, array)
    return array, orders


def align_input(schema: Schema, array: xr.DataArray) -> tuple[xr.DataArray, LabelOrders]:
    """Return ``array`` in the model's label order, along those of the model's dims that it has.

    Of the model's scalar coordinates, those that locate it must agree. Others, such as a member or a reference time,
    describe the fitted samples. Points may have their own values, such as a station's height.
    """
    is_on_grid = set(schema.dims) <= set(array.dims)
    for name, coord in schema.grid.coords.items():
        if coord.dims or name not in array.coords:
            continue
        if name in schema.scalar_dims or (is_spatial(coord) and (is_on_grid or not array[name].dims)):
            require_same_scalar(coord, array)
    return _align_with_grid(schema.grid, schema.dim_sizes, array)


def align_fields(schema: Schema, array: xr.DataArray) -> tuple[xr.Variable, LabelOrders]:
    """Like `align_input`, for an array that must have all the model's dims. They become its last dims."""
    absent_dims = [dim for dim in schema.dims if dim not in array.dims]
    if absent_dims:
        raise ValueError(
            f"the data lacks the model's dims {format_names(absent_dims)}; it has {format_names(array.dims)}"
        )
    array, orders = align_input(schema, array)
    return array.variable.transpose(..., *schema.dims), orders


def get_batch(schema: Schema, array: xr.DataArray, core_dims: Dims) -> Batch:
    """Return the dims of ``array`` other than ``core_dims``, with their coordinates."""
    dims = tuple(dim for dim in array.dims if dim not in core_dims)
    core_coords = [
        name for name, coord in array.coords.items() if name in schema.dims or not set(coord.dims).isdisjoint(core_dims)
    ]
    return Batch(tuple(array.sizes[dim] for dim in dims), dims, array.drop_vars(core_coords).coords)


def broadcast_by_label(
    schema: Schema, values: Any, grid: xr.Dataset, sizes: Mapping[Hashable, int], parameter: str
) -> Array:
    """Broadcast weights or noise to ``sizes``, matched with the labels of ``grid``. Variables may differ in dims."""

    def decode(array: xr.DataArray, data_units: str | None) -> xr.DataArray:
        return decode_weights(array, units.raise_to_power(data_units, 2) if parameter == "noise" else None, parameter)

    if isinstance(values, Mapping) and schema.is_dataset:
        dataset = normalize_coords(values if isinstance(values, xr.Dataset) else xr.Dataset(values))
        names = [name for name in schema.variables if name in dataset.data_vars]
        values = dataset.assign(
            {name: decode(dataset[name], schema.get_units(name)).broadcast_like(dataset) for name in names}
        )
    elif isinstance(values, xr.DataArray):
        values = decode(values, schema.common_units)
    array = decode_input(schema, values, parameter, check_units=False)
    extra_dims = [dim for dim in array.dims if dim not in sizes]
    if extra_dims:
        raise ValueError(
            f"{parameter} has the dims {format_names(extra_dims)}, which are not among {format_names(sizes)}"
        )
    array, _ = _align_with_grid(grid, sizes, array)
    return broadcast_values(array.variable.set_dims(dict(sizes)).values, tuple(sizes.values()), parameter)


def extend_to_grid(schema: Schema, weights: Any) -> Any:
    """Return the weights of a region with NaN at the model's other labels. A scalar coordinate selects its label."""
    weights = weights.expand_dims([dim for dim in schema.dims if dim in weights.coords and not weights[dim].dims])
    for dim, size in schema.dim_sizes.items():
        if dim not in weights.xindexes or dim not in schema.grid.xindexes or weights.sizes[dim] >= size:
            continue
        require_same_grid_units(schema.grid, weights)
        labels = weights.get_index(dim)
        require_unique(labels, f"dim {dim!r} of weights")
        indices = match_coordinate_labels(labels, schema.grid.get_index(dim), schema.grid[dim])
        if (indices < 0).any():
            raise ValueError(
                f"weights has the label {format_label(labels[indices.argmin()])} along {dim!r}, which the model lacks"
            )
        coords = [name for name, coord in weights.coords.items() if dim in coord.dims]
        weights = weights.drop_vars(coords).assign_coords({dim: indices}).reindex({dim: np.arange(size)}).drop_vars(dim)
    return weights
