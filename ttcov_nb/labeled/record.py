"""A record to fill: its values in the order of time, its bounds, and the conversion of results to its own type."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..data.samples import is_dask_array
from ..linalg.elementwise import to_double
from ..runtime import Array
from . import units
from .array_layout import Batch, Layout, Quantity
from .decoding import normalize_coords, read_valid_range
from .prepare import PreparedSamples
from .schema import Schema
from .stacking import VARIABLE, format_names, make_unique_name
from .times import compute_record_times, to_storable_times

_FLAG_ATTRS = {"standard_name": "status_flag", "flag_meanings": "observed filled no_data"}


@dataclass(frozen=True, eq=False)
class Record:
    """Samples with their times.

    Attributes
    ----------
    data : array, DataArray, Dataset or DataFrame
        The input.
    values : NumPy or dask array (n, p, q, r)
        Decoded, in double precision, and in the order of time.
    order : ndarray
        The input's index of each of those samples.
    labels : Index
        The input's times, in its own order.
    times : ndarray
        The increasing times, in units of their median step.
    """

    data: Any
    layout: Layout
    values: Any
    order: Array
    labels: pd.Index
    times: Array

    @classmethod
    def from_samples(cls, data: Any, prepared: PreparedSamples) -> Record:
        layout = prepared.layout
        if len(prepared.samples) < 2 or 0 in layout.shape:
            raise ValueError(
                f"fill needs at least 2 times and a cell; got {len(prepared.samples)} of shape {layout.feature_shape}"
            )
        labels = pd.RangeIndex(len(prepared.samples))
        if isinstance(data, pd.DataFrame):
            labels = data.index
        elif isinstance(layout, Schema):
            if len(layout.sample_dims) > 1:
                raise ValueError(
                    f"fill needs one dim of time, and sample_dim has {format_names(layout.sample_dims)}. Add the "
                    "others to dims, or fill each of their labels"
                )
            labels = normalize_coords(data).get_index(layout.sample_dims[0])
        times = compute_record_times(labels)
        order = np.argsort(times)
        values = prepared.samples if (np.diff(order) == 1).all() else prepared.samples[order]
        if is_dask_array(values):
            values = values.map_blocks(to_double, meta=to_double(np.empty((0,) * 4, values.dtype)))
        else:
            values = np.array(to_double(values))  # Results are computed later, when the input may have changed.
        if isinstance(data, pd.DataFrame | xr.DataArray | xr.Dataset):
            data = data.copy(deep=False)  # The same holds for its labels.
        steps = np.diff(times[order])
        return cls(
            data, layout, values, order, labels, np.cumulative_sum(steps / np.median(steps), include_initial=True)
        )

    @cached_property
    def variable_masks(self) -> dict[Hashable, Array]:
        """The cells (p, q, r) of each label of the dim "variable", or of the only variable."""
        layout = self.layout
        if not isinstance(layout, Schema) or VARIABLE not in layout.dims:
            return {None: np.ones(layout.shape, bool)}
        indices = np.indices(layout.feature_shape)[layout.dims.index(VARIABLE)].reshape(layout.shape)
        names = layout.grid.get_index(VARIABLE) if VARIABLE in layout.grid.xindexes else np.unique(indices)
        return {name: indices == index for index, name in enumerate(names)}

    def compute_bounds(self, minimum: Array) -> tuple[Array, Array]:
        """Each cell's declared valid range, with a lower bound of 0 if its variable's ``minimum`` is not negative.

        A table's column counts as a variable too, if it is observed at half the times or more.
        """
        lower = np.full(minimum.shape, -np.inf)
        upper = np.full(minimum.shape, np.inf)
        for name, mask in self.variable_masks.items():
            if isinstance(self.data, xr.Dataset) and isinstance(self.layout, Schema):
                name = name if self.layout.is_stacked else self.layout.first_variable
                lower[mask], upper[mask] = read_valid_range(self.data.variables[name])
            elif isinstance(self.data, xr.DataArray):
                lower[mask], upper[mask] = read_valid_range(self.data.variable)
            if minimum[mask].min() >= 0:
                lower[mask] = np.maximum(lower[mask], 0)
        if isinstance(self.data, pd.DataFrame):
            lower[(minimum >= 0) & (np.isnan(self.values).mean(axis=0) <= 0.5)] = 0
        return lower, upper

    def format_time(self, index: int) -> str:
        """An index among the input's times, with its label if it has one."""
        return str(index) if isinstance(self.labels, pd.RangeIndex) else f"{index} ({self.labels[index]})"

    def _restore_order(self, values: Any, axis: int = 0) -> Any:
        return values if (np.diff(self.order) == 1).all() else np.take(values, np.argsort(self.order), axis)

    def wrap(self, values: Any, quantity: Quantity) -> Any:
        """Convert fields in the order of time to the input's type, labels and order."""
        return self.layout.wrap_like(self.data, self._restore_order(values), quantity)

    def wrap_draws(self, draws: Any) -> Any:
        """Convert an array (draws, n, p, q, r), whose first axis becomes "sample"."""
        batch = Batch((len(self.labels),), coords=self.labels)
        if isinstance(self.layout, Schema):
            (dim,) = self.layout.sample_dims
            coords = self.data.coords
            batch = Batch(
                batch.shape, (dim,), {name: coords[name].variable for name in coords if coords[name].dims == (dim,)}
            )
        return self.layout.wrap_field(self._restore_order(draws, 1), Quantity.DATA, new_dim="sample", batch=batch)

    def _to_labeled(self, output: Any) -> xr.Dataset:
        if isinstance(output, xr.Dataset):
            return output
        if isinstance(output, pd.DataFrame):
            grid = self.layout.to_grid_data(output)
            time_dim = make_unique_name(str(self.labels.name or "time"), grid.dims[1:])
            output = grid.rename({grid.dims[0]: time_dim}).assign_coords(
                {time_dim: to_storable_times(self.labels).rename(time_dim)}
            )
        elif not isinstance(output, xr.DataArray):
            output = xr.DataArray(output, dims=("time", *(f"dim_{axis}" for axis in range(1, output.ndim))))
        return output.to_dataset(name=make_unique_name("filled", output.coords) if output.name is None else output.name)

    def create_dataset(self, filled: Any, std: Any, is_filled: Any) -> xr.Dataset:
        """The Dataset of `FillResult.to_dataset`. Existing ancillary variables stay listed."""
        dataset, std, is_filled = map(self._to_labeled, (filled, std, is_filled))
        for name in std.data_vars:
            variable = dataset[name]
            attrs = variable.attrs
            description = attrs.get("long_name", name)
            error_attrs = units.get_difference_attrs(attrs.get("units")) | units.to_attrs(attrs.get("units"))
            error_attrs["long_name"] = f"standard error of the filled {description}"
            if "standard_name" in attrs:
                error_attrs["standard_name"] = f"{attrs['standard_name']} standard_error"
            flag = xr.where(variable.isnull(), 2, is_filled[name].fillna(0), keep_attrs=False).astype("i1")
            flag_attrs = {
                "long_name": f"source of {description}",
                "flag_values": np.arange(3, dtype="i1"),
                **_FLAG_ATTRS,
            }
            ancillaries = {
                make_unique_name(f"{name}_standard_error", dataset.variables): (
                    variable.dims,
                    std[name].data,
                    error_attrs,
                ),
                make_unique_name(f"{name}_flag", dataset.variables): (variable.dims, flag.data, flag_attrs),
            }
            existing = [key for key in str(attrs.get("ancillary_variables", "")).split() if key in dataset.variables]
            listed = variable.assign_attrs(ancillary_variables=" ".join([*existing, *ancillaries]))
            dataset = dataset.assign({name: listed.variable, **ancillaries})
        return dataset
