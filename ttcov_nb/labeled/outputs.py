"""The dims, coordinates and units of a model's results."""

from collections.abc import Hashable, Sequence
from typing import Any

import xarray as xr

from ..runtime import Array
from . import units
from .array_layout import Quantity
from .decoding import decode_attrs
from .schema import Schema
from .stacking import Dims


def get_output_attrs(schema: Schema, name: Hashable, quantity: Quantity, other_name: Hashable = None) -> dict[str, str]:
    """Return the attributes of one variable's output. For a covariance, ``other_name`` is the second variable."""
    data_units = schema.get_units(name)
    if quantity is Quantity.DATA:
        return dict(schema.variables.get(name, {}))
    if quantity is Quantity.SPREAD:
        return units.get_difference_attrs(data_units)
    if quantity is Quantity.VARIANCE:
        other_units = data_units if other_name is None else schema.get_units(other_name)
        return units.to_attrs(units.multiply_units(data_units, other_units))
    return units.to_attrs("1")


def _get_mapped_attrs(schema: Schema, x: xr.DataArray, quantity: Quantity, name: Hashable) -> dict[Any, Any]:
    data_units = schema.get_units(name)
    if quantity is Quantity.DATA:
        return decode_attrs(x.variable, data_units)
    if not quantity.is_linear_map:
        return get_output_attrs(schema, name, quantity)

    # A sum over all cells has units only if every term has the same: if the variables' units cancel, or are common.
    input_units = decode_attrs(x.variable).get("units")
    inverse_units = units.raise_to_power(data_units, -1)
    is_product = quantity is Quantity.PRODUCT
    canceling_units = inverse_units if is_product else data_units
    if (
        input_units is not None
        and canceling_units is not None
        and units.are_equivalent(str(input_units), canceling_units)
    ):
        return units.get_difference_attrs(data_units) if is_product else units.to_attrs(inverse_units)
    operator_units = units.raise_to_power(schema.common_units, 2 if is_product else -2)
    return units.to_attrs(units.multiply_units(operator_units, None if input_units is None else str(input_units)))


def wrap_like_input(
    schema: Schema, x: xr.DataArray, result: xr.Variable, quantity: Quantity, name: Hashable
) -> xr.DataArray:
    """Give the result for the variable ``name`` the labels of the input ``x``, and the units of its quantity."""
    attrs = _get_mapped_attrs(schema, x, quantity, name)
    return xr.DataArray(result.transpose(*x.dims).data, x.coords, x.dims, x.name, attrs)


def wrap_matrices(schema: Schema, values: Array, modes: Sequence[int], lead_dims: Dims, name: str) -> xr.DataArray:
    """Label square matrices over some modes, after ``lead_dims``. Each dim appears for the rows and the columns."""
    row_dims = [dim for mode in modes for dim in schema.modes[mode]]
    column_names = schema.column_names
    row_grid = schema.grid.drop_dims([dim for dim in schema.grid.dims if dim not in row_dims]).copy(deep=True)
    column_grid = row_grid.drop_vars([key for key in row_grid.coords if key not in column_names])
    column_grid = column_grid.rename({key: column_names[key] for key in {*column_grid.dims, *column_grid.coords}})
    shape = values.shape[: len(lead_dims)] + 2 * tuple(schema.dim_sizes[dim] for dim in row_dims)
    dims = (*lead_dims, *row_dims, *(column_names[dim] for dim in row_dims))
    return xr.DataArray(values.reshape(shape), row_grid.coords, dims, name).assign_coords(column_grid.coords)
