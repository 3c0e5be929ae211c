"""Resolution of ``groups``, ``sample_weight`` and ``classes`` to one value per sample."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from .inputs import label_series
from .matching import match_level_order
from .schema import Labeled
from .stacking import Dims, format_names


def read_labeled_option(data: Labeled, name: str, values: Any, sample_dims: Dims) -> Any:
    """Resolve a coordinate's name, a DataArray or a Series by label, flattened over ``sample_dims``.

    Other values are returned as they are.
    """
    if isinstance(values, str):
        try:
            values = data[values]
        except KeyError, AttributeError:
            raise ValueError(
                f"{name}={values!r} is not among the data's coordinates {format_names(data.coords)}"
            ) from None
    if isinstance(values, pd.Series):
        values = label_series(values, data, sample_dims)
    if not isinstance(values, xr.DataArray):
        return values
    if not set(values.dims) <= set(sample_dims):
        raise ValueError(
            f"{name} must run along the sample dims {format_names(sample_dims)}; it has {format_names(values.dims)}"
        )
    for dim in values.dims:
        if dim in values.xindexes and dim in data.xindexes:
            values = values.isel({dim: _find_sample_indices(values.get_index(dim), data.get_index(dim), name)})
        elif values.sizes[dim] != data.sizes[dim]:
            raise ValueError(f"{name} has length {values.sizes[dim]} along {dim!r}, and the data {data.sizes[dim]}")
    variable = xr.Variable(values.dims, np.asarray(values.values))
    return np.ravel(variable.set_dims({dim: data.sizes[dim] for dim in sample_dims}).values)


def read_table_option(table: pd.DataFrame, name: str, values: Any) -> Any:
    """Resolve the name of an index level, or a Series by label. Other values are returned as they are."""
    if isinstance(values, str):
        if values not in table.index.names:
            raise ValueError(
                f"{name}={values!r} is not among the levels of the table's index, {format_names(table.index.names)}. "
                f"Move a column there with set_index({values!r}, append=True)"
            )
        return table.index.get_level_values(values).to_numpy()
    if isinstance(values, xr.DataArray):
        values = values.to_series() if values.xindexes else values.values
    if isinstance(values, pd.Series):
        return values.to_numpy()[_find_sample_indices(values.index, table.index, name)]
    return values


def _find_sample_indices(option_labels: pd.Index, sample_labels: pd.Index, name: str) -> Any:
    """Return the index in ``option_labels`` of each sample's label."""
    option_labels = match_level_order(option_labels, sample_labels)
    if option_labels.equals(sample_labels):
        return slice(None)
    if not option_labels.is_unique:
        raise ValueError(f"{name} has duplicate labels, in another order than the samples. Pass a plain array")
    indices = option_labels.to_flat_index().get_indexer(sample_labels.to_flat_index())
    if (indices < 0).any():
        raise ValueError(
            f"{name} lacks some of the samples' labels, such as {sample_labels[np.argmax(indices < 0)]!r}. To match "
            "by order, pass a plain array"
        )
    return indices
