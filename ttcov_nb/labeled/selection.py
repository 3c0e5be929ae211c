"""Conversion of a user's labels to indices, in a grid whose dims have given sizes."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from ..runtime import Array
from .align import find_label_index
from .arrays import format_argument
from .stacking import VARIABLE, Dims, format_names, make_unique_name
from .times import is_time_index


def _needs_label_search(grid: xr.Dataset, dim: Hashable, labels: Any, method: str | None) -> bool:
    """Return whether to use `find_label_index`, which allows for rounding, longitudes and unsorted labels."""
    if dim not in grid.dims or isinstance(labels, slice) or method not in (None, "nearest"):
        return False
    index = grid.get_index(dim)
    label_kind = np.asarray(labels).dtype.kind
    if is_time_index(index):
        return method == "nearest" and label_kind != "b"
    return index.dtype.kind in "fiu" and label_kind in "fiu"


def find_selected_indices(
    grid: xr.Dataset, sizes: Mapping[Hashable, int], indexers: Mapping[Hashable, Any], method: str | None
) -> dict[Hashable, Array]:
    """Return the indices along each dim that the ``indexers`` of `Model.sel` select."""
    index_names = {dim: make_unique_name(f"index_{axis}", [*sizes, *grid.coords]) for axis, dim in enumerate(sizes)}
    selection = grid.assign({index_names[dim]: (dim, np.arange(size)) for dim, size in sizes.items()})
    for dim, labels in indexers.items():
        if _needs_label_search(selection, dim, labels, method):
            indices = [find_label_index(label, grid, dim, sizes[dim], method) for label in np.ravel(labels)]
            selection = selection.isel({dim: indices if np.ndim(labels) else indices[0]})
        else:
            is_exact = isinstance(labels, slice) or np.asarray(labels).dtype.kind in "bU"
            selection = selection.sel({dim: labels}, method=None if is_exact else method)
    return {dim: selection[name].values for dim, name in index_names.items()}


def find_point_indices(
    grid: xr.Dataset,
    sizes: Mapping[Hashable, int],
    missing_dims: Mapping[Hashable, Dims],
    point: Any,
    method: str | None,
) -> list[int]:
    """Return one cell's index along each dim. ``point`` maps dims or MultiIndex levels to labels, or is a tuple."""
    requirement = f"point must give a label for each of {format_names(sizes)}"
    if isinstance(point, Mapping):
        labels = dict(point)
    elif isinstance(point, tuple | list) and len(point) == len(sizes):
        labels = dict(zip(sizes, point))
    else:
        raise ValueError(f"{requirement}; got {format_argument(point)}")
    variable_name = labels.get(VARIABLE)
    ignored_dims = missing_dims.get(variable_name, ()) if isinstance(variable_name, str) else ()

    indices = []
    for dim, size in sizes.items():
        if dim in grid.xindexes and dim not in labels:
            levels = grid.get_index(dim).names
            if all(level in labels for level in levels):
                labels[dim] = tuple(labels.pop(level) for level in levels)
        if dim in labels and dim not in ignored_dims:
            indices.append(find_label_index(labels.pop(dim), grid, dim, size, method))
        elif size == 1 or dim in ignored_dims:
            labels.pop(dim, None)
            indices.append(0)
        else:
            raise ValueError(f"{requirement}, and lacks {dim!r}")
    if labels:
        raise ValueError(f"point names {format_names(labels)}; the model's dims are {format_names(sizes)}")
    return indices
