"""Serialization of a model's layout, as a JSON-encodable description and arrays."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..labeled.array_layout import Layout
from ..labeled.layout import LabeledLayout
from ..labeled.table_layout import TableLayout
from ..runtime import Array
from .codec import make_encodable
from .netcdf import Contents

# The field of LabeledLayout for each stored name. Stored names are part of the file format, and never change. Files
# of older formats lack some of them, and those fields take their defaults.
_FIELDS_BY_STORED_NAME = {
    "sizes": "sizes",
    "modes": "modes",
    "variables": "variables",
    "is_dataset": "is_dataset",
    "stacks": "is_stacked",
    "skipped": "skipped_variables",
    "lacking": "missing_dims",
    "fixed": "scalar_dims",
    "sample_dims": "sample_dims",
}


def _is_netcdf_numeric(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "fiu" and dtype != np.float16


def _describe_labeled_layout(layout: LabeledLayout) -> tuple[dict[str, Any], Contents]:
    """Numeric coordinates become arrays. Other labels go into the description."""
    grid = layout.grid
    stored_dims = {dim: f"axis_{axis}" for axis, dim in enumerate(layout.dims)}
    multiindex_levels = {
        dim: list(index.names) for dim, index in grid.indexes.items() if dim in stored_dims and index.nlevels > 1
    }
    coords: dict[Any, dict[str, Any]] = {}
    arrays: Contents = {}
    for name, coord in grid.coords.items():
        entry = {"dims": coord.dims, "attrs": make_encodable(coord.attrs)}
        coords[name] = entry
        if name in multiindex_levels:
            continue
        if coord.dims and _is_netcdf_numeric(coord.dtype):
            array_name = f"label_{len(arrays)}"
            entry["variable"] = array_name
            arrays[array_name] = tuple(stored_dims[dim] for dim in coord.dims), coord.values
        else:
            is_extension_array = bool(coord.dims) and not isinstance(coord.dtype, np.dtype)
            entry["values"] = np.asarray(coord.to_index() if is_extension_array else coord.values)
            entry["pandas"] = is_extension_array
    description = {stored_name: getattr(layout, field) for stored_name, field in _FIELDS_BY_STORED_NAME.items()}
    return description | {"coords": coords, "stacked": multiindex_levels}, arrays


def describe_labels(layout: Layout) -> tuple[dict[str, Any], Contents]:
    """Return the description and the arrays from which `read_layout` restores any layout."""
    if isinstance(layout, TableLayout):
        description, arrays = _describe_labeled_layout(layout.grid_layout)
        description["level_names"] = dict(layout.level_names)
        arrays["column_cells"] = ("column",), layout.column_cells
        return description, arrays
    if isinstance(layout, LabeledLayout):
        return _describe_labeled_layout(layout)
    return {"sizes": layout.sizes}, {}


def _read_grid(description: dict[str, Any], arrays: dict[str, Array]) -> xr.Dataset:
    multiindex_levels = description["stacked"]
    coords = {}
    for name, entry in description["coords"].items():
        if name in multiindex_levels:
            continue
        values = arrays[entry["variable"]] if "variable" in entry else entry["values"]
        coords[name] = entry["dims"], pd.Index(list(values), tupleize_cols=False) if entry.get("pandas") else values
    grid = xr.Dataset(coords=coords)
    if multiindex_levels:
        grid = grid.set_index(multiindex_levels)
    for name, entry in description["coords"].items():
        grid.variables[name].attrs = entry["attrs"]
    return grid


def read_layout(description: dict[str, Any], arrays: dict[str, Array]) -> Layout:
    """Invert `describe_labels`, for a file of any format."""
    if "coords" not in description:
        return Layout(description["sizes"])
    fields = {field: description[name] for name, field in _FIELDS_BY_STORED_NAME.items() if name in description}
    layout = LabeledLayout(grid=_read_grid(description, arrays), **fields)
    if "level_names" not in description:
        return layout
    return TableLayout(layout.sizes, layout, arrays["column_cells"], description["level_names"])
