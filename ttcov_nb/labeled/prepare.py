"""Validation and decoding of the data to fit, which gives samples (n, p, q, r) and their layout."""

from collections.abc import Hashable, Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from ..runtime import Array
from .array_layout import Layout, check_shape
from .arrays import to_numeric_array
from .axes import is_spatial
from .decoding import decode_array, decode_variable, normalize_coords
from .layout import LabeledLayout
from .matching import require_unique
from .sample_options import read_labeled_option
from .schema import Labeled
from .stacking import (
    VARIABLE,
    Dims,
    check_modes,
    check_sample_dims,
    has_variable_dim,
    require_dims,
    select_variables,
    stack_variables,
)
from .table_layout import TableLayout
from .tables import convert_table_to_array, match_table_labels, require_wide_table

_DESCRIPTIVE_ATTRIBUTES = ("units", "units_metadata", "long_name", "standard_name")


class PreparedSamples(NamedTuple):
    samples: Any  # a NumPy, masked or dask array (n, p, q, r)
    layout: Layout
    sample_options: dict[str, Any]  # groups, sample_weight and classes, each None or one value per sample


def _get_descriptive_attrs(variable: xr.Variable) -> dict[str, str]:
    return {key: str(variable.attrs[key]) for key in _DESCRIPTIVE_ATTRIBUTES if variable.attrs.get(key) is not None}


def _find_missing_dims(variables: Mapping[Hashable, xr.Variable], feature_dims: Dims) -> dict[Hashable, Dims]:
    missing_dims = {
        name: tuple(dim for dim in feature_dims if dim not in (*variable.dims, VARIABLE))
        for name, variable in variables.items()
    }
    return {name: dims for name, dims in missing_dims.items() if dims}


def _extract_grid(array: xr.DataArray, sample_dims: Dims) -> xr.Dataset:
    """Return a copy of the coordinates that describe the cells.

    They include any that repeat the same locations for every sample, as WRF's ``XLAT`` does.
    """
    coords = array.coords.to_dataset()
    grid = coords.drop_dims([dim for dim in sample_dims if dim in coords.dims])
    for name, coord in array.coords.items():
        if name in grid.coords or name in array.xindexes or not coord.size:
            continue
        first = coord.variable.isel({dim: 0 for dim in sample_dims if dim in coord.dims})
        distinguishes_cells = pd.Index(first.values.ravel()).nunique() > 1  # Not so for a flag that was never set.
        if (distinguishes_cells or is_spatial(coord)) and coord.variable.broadcast_equals(first):
            grid = grid.assign_coords({name: first})
    return grid.compute().copy(deep=True)


def prepare_samples(
    data: Labeled, dims: Any, sample_dim: Any, variables: Any, sample_options: Mapping[str, Any]
) -> PreparedSamples:
    """Prepare a DataArray or Dataset. The arguments are those of the accessor's ``fit``."""
    data = normalize_coords(data)
    modes = check_modes(dims)
    feature_dims = sum(modes, ())
    if isinstance(data, xr.Dataset):
        names, skipped_variables = select_variables(data, modes, sample_dim, variables)
        decoded_variables = {name: decode_variable(data.variables[name]) for name in names}
        is_stacked = has_variable_dim(data, feature_dims)
        missing_dims = _find_missing_dims(decoded_variables, feature_dims)
        array = stack_variables(data, decoded_variables, is_stacked, missing_dims)
    else:
        if variables is not None:
            raise ValueError(f"variables={variables!r} applies to a Dataset, and this is a DataArray. Use .sel()")
        require_dims(feature_dims, data.dims, "dims")
        skipped_variables = {}
        decoded_variables = {data.name: decode_variable(data.variable)}
        is_stacked = False
        missing_dims = {}
        array = xr.DataArray(decoded_variables[data.name], data.coords)

    sample_dims = check_sample_dims(sample_dim, array.dims, feature_dims)
    for dim in feature_dims:
        if dim in array.xindexes:
            require_unique(array.get_index(dim), f"dim {dim!r}")
    layout = LabeledLayout(
        sizes=tuple(tuple(array.sizes[dim] for dim in mode) for mode in modes),
        modes=modes,
        grid=_extract_grid(array, sample_dims),
        variables={name: _get_descriptive_attrs(variable) for name, variable in decoded_variables.items()},
        is_dataset=isinstance(data, xr.Dataset),
        is_stacked=is_stacked,
        skipped_variables=skipped_variables,
        missing_dims=missing_dims,
        sample_dims=sample_dims,
    )
    values = to_numeric_array(array.variable.transpose(*sample_dims, *feature_dims).data, "the data")
    samples = values.reshape(prod(values.shape[: len(sample_dims)]), *layout.shape)
    options = {name: read_labeled_option(data, name, value, sample_dims) for name, value in sample_options.items()}
    return PreparedSamples(layout.mask_padding(samples), layout, options)


def prepare_array_or_table(X: Any, sample_options: Mapping[str, Any]) -> PreparedSamples:
    """Prepare the argument ``X`` of `ttcov_nb.fit`. A DataFrame keeps its labels."""
    layout: Layout
    if isinstance(X, pd.DataFrame | pd.Series):
        require_wide_table(X, "X")
        X = pd.DataFrame(convert_table_to_array(X, "X"), X.index, X.columns, copy=False)
        layout = TableLayout.from_columns(X.columns)
    elif isinstance(X, xr.Dataset):
        raise TypeError("X is a Dataset. Name its modes, as in X.ttcov.fit(('variable', 'lat', 'lon'), 'time')")
    else:
        X = decode_array(X, "X")
        if X.ndim not in (2, 3, 4):
            raise ValueError(
                f"X must have shape (n, p, q, r), (n, p, r) or (n, q), got {X.shape}. Reshape each sample to its modes"
            )
        layout = Layout.from_shape(X.shape[1:])
    return PreparedSamples(layout.read_samples(X), layout, layout.read_sample_options(X, sample_options))


def prepare_covariance(S: Any, shape: Any) -> tuple[Array, Layout]:
    """Prepare the arguments of `ttcov_nb.fit_covariance`. A DataFrame keeps its labels."""
    layout = check_shape(shape)
    expected_shape = (prod(layout.shape),) * 2
    matrix = convert_table_to_array(S, "S") if isinstance(S, pd.DataFrame) else to_numeric_array(S, "S")
    if matrix.shape != expected_shape:
        raise ValueError(f"S must have shape {expected_shape} for modes {tuple(shape)}, got {matrix.shape}")
    if not isinstance(S, pd.DataFrame):
        return matrix, layout

    table_layout = TableLayout.from_columns(S.columns)
    if table_layout.shape != layout.shape:
        raise ValueError(
            f"the columns of S have levels of lengths {table_layout.feature_shape}, and shape is {tuple(shape)}. Give "
            "S a MultiIndex with one level per mode, or pass S.to_numpy()"
        )
    row_cells = table_layout.column_cells[match_table_labels(S.index, S.columns, "the index of S", "its columns")]
    return matrix[np.ix_(np.argsort(row_cells), np.argsort(table_layout.column_cells))], table_layout
