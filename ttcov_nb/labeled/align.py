"""Matching of labels between a model and new data. No label is joined or dropped silently."""

from collections.abc import Hashable
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..runtime import Array
from .axes import is_latitude, is_longitude, is_periodic, wrap_longitudes
from .matching import format_label, match_labels, require_unique
from .times import compute_elapsed_seconds, is_time_index

__all__ = ["find_label_index", "find_label_order", "is_latitude", "is_longitude", "match_coordinate_labels"]


def match_coordinate_labels(labels: pd.Index, index: pd.Index, coord: xr.DataArray) -> Array:
    """Like `match_labels`, and modulo 360 if the model's ``coord``, which one of the two holds, is a longitude."""
    indices = match_labels(labels, index)
    if (indices >= 0).all() or index.empty or not (is_periodic(coord, labels) and is_periodic(coord, index)):
        return indices
    wrapped_indices = match_labels(pd.Index(wrap_longitudes(labels, index)), index)
    return np.where(indices < 0, wrapped_indices, indices)


def _find_nearest_index(label: Any, index: pd.Index, coord: xr.DataArray) -> int | None:
    """Return the index of the nearest number or time; None if there is no distance to ``label``."""
    if is_time_index(index):
        values = compute_elapsed_seconds(index, index, coord.name)
        target = compute_elapsed_seconds([label], index, coord.name)[0]
    elif index.dtype.kind in "fiu" and isinstance(label, Real):
        values = index.to_numpy(float)
        target = wrap_longitudes(label, values) if is_periodic(coord, label) else float(label)
    else:
        return None
    if not np.isfinite(target):
        return None
    indices_by_value = pd.Series(np.arange(len(values)), values)[~np.isnan(values)].sort_index()
    return int(indices_by_value.iloc[indices_by_value.index.get_indexer([float(target)], method="nearest")[0]])


def _find_exact_indices(label: Any, index: pd.Index, coord: xr.DataArray) -> Array:
    """Return the indices that equal ``label``. There may be several for a partial date such as "2020-01"."""
    if isinstance(index, pd.MultiIndex):
        if not isinstance(label, tuple) or len(label) != index.nlevels:
            return np.array([], int)
        indices = match_labels(pd.MultiIndex.from_tuples([label], names=index.names), index)
    elif isinstance(label, str) and is_time_index(index):
        try:
            indices = np.atleast_1d(np.arange(len(index))[index.get_loc(label)])
        except KeyError, ValueError:
            return np.array([], int)
    else:
        indices = match_coordinate_labels(pd.Index([label], tupleize_cols=False), index, coord)
    return indices[indices >= 0]


def _to_scalar_label(label: Any, index: pd.Index, dim: Hashable) -> Any:
    if not isinstance(label, xr.DataArray | np.ndarray | list | slice):
        return label
    if isinstance(label, slice) or np.size(label) != 1:
        raise ValueError(f"a point has one label along {dim!r}, not several")
    scalar = np.asarray(label).reshape(())[()]
    if isinstance(scalar, np.datetime64) and isinstance(index.dtype, pd.DatetimeTZDtype):
        return pd.Timestamp(scalar, tz="UTC")
    return scalar


def find_label_index(label: Any, grid: xr.Dataset, dim: Hashable, size: int, method: str | None = None) -> int:
    """Return the index of one label along a dim of this ``size``. A dim without labels takes integers.

    With ``method="nearest"``, numbers and times need not match exactly.
    """
    has_labels = dim in grid.xindexes
    index = grid.get_index(dim) if has_labels else pd.RangeIndex(size)
    coord = grid[dim] if has_labels else xr.DataArray(index)
    label = _to_scalar_label(label, index, dim)
    if method is not None:
        nearest_index = _find_nearest_index(label, index, coord)
        if nearest_index is not None:
            return nearest_index
    indices = _find_exact_indices(label, index, coord)
    if len(indices) == 1:
        return int(indices[0])
    nearest_index = None if is_time_index(index) else _find_nearest_index(label, index, coord)
    if nearest_index is None:
        hint = f"its labels start with {format_label(index[0])}"
    else:
        hint = f"the nearest is {format_label(index[nearest_index])}, which method='nearest' would take"
    raise KeyError(f"dim {dim!r} has {'more than one' if len(indices) else 'no'} label {format_label(label)}; {hint}")


def find_label_order(grid: xr.Dataset, data: xr.DataArray, dim: Hashable, size: int) -> Array | None:
    """Return the indices in ``data`` of the grid's labels along ``dim``, or None if they are already in order."""
    if dim not in grid.xindexes or dim not in data.xindexes:
        if data.sizes[dim] != size:
            raise ValueError(f"dim {dim!r} has length {data.sizes[dim]}, and the model's has {size}")
        return None
    expected = grid.get_index(dim)
    actual = data.get_index(dim)
    if expected.equals(actual) and expected.names == actual.names:
        return None
    require_unique(actual, f"dim {dim!r}")
    order = match_coordinate_labels(expected, actual, grid[dim])
    extra_indices = np.setdiff1d(np.arange(len(actual)), order)
    if (order < 0).any():
        problem = f"it lacks the label {format_label(expected[np.argmax(order < 0)])}"
    elif len(extra_indices):
        problem = f"the model lacks its label {format_label(actual[extra_indices[0]])}"
    else:
        return None if np.array_equal(order, np.arange(size)) else order
    raise ValueError(
        f"the data is on another grid along dim {dim!r}: {problem}. Select, reindex or interpolate it onto the "
        "model's labels, which model.mean carries"
    )
