"""The dims, coordinates and variables of the data that a model was fitted to."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import xarray as xr

from ..runtime import Array
from .array_layout import Layout
from .indexing import compute_mode_indices, resolve_indexers, select_box
from .matching import format_label
from .selection import find_point_indices, find_selected_indices
from .stacking import VARIABLE, Dims, format_names, make_unique_name, to_name_tuple

Labeled = xr.DataArray | xr.Dataset


@dataclass(frozen=True, eq=False)
class Schema(Layout):
    """A layout with labels. It locates and selects cells; `LabeledLayout` adds the conversion of data.

    Attributes
    ----------
    modes
        The dims of each of the three modes.
    grid
        The coordinates along those dims, and the scalar ones.
    variables
        The descriptive attributes of each variable. A DataArray has one entry, under its name.
    is_dataset
        Whether outputs are Datasets.
    is_stacked
        Whether the dim `VARIABLE` runs over ``variables``.
    skipped_variables
        The reason for leaving out each of the Dataset's other variables.
    missing_dims
        For each variable that lacks some dims of its mode, those dims. It is stored at their first labels, and its
        other cells are padding.
    scalar_dims
        The dims that a selection reduced to one label.
    sample_dims
        The dims of the fitted samples, in the order in which they were flattened. Empty if that is unknown.
    """

    modes: tuple[Dims, ...]
    grid: xr.Dataset
    variables: dict[Hashable, dict[str, str]]
    is_dataset: bool = False
    is_stacked: bool = False
    skipped_variables: Mapping[str, str] | None = None
    missing_dims: Mapping[Hashable, Dims] = field(default_factory=dict)
    scalar_dims: Dims = ()
    sample_dims: Dims = ()

    @property
    def dims(self) -> Dims:
        return sum(self.modes, ())

    @property
    def dim_sizes(self) -> dict[Hashable, int]:
        return dict(zip(self.dims, self.feature_shape))

    @property
    def first_variable(self) -> Hashable:
        """The name of the first variable, which is the only one unless ``is_stacked``."""
        return next(iter(self.variables))

    @property
    def common_units(self) -> str | None:
        """The units of all variables, or None if they differ or are unknown."""
        distinct_units = {attrs.get("units") for attrs in self.variables.values()}
        return distinct_units.pop() if len(distinct_units) == 1 else None

    @cached_property
    def column_names(self) -> dict[Hashable, Hashable]:
        """For each dim and each coordinate along one, its name along the columns of a matrix, such as ``lat_2``."""
        row_names = dict.fromkeys([*self.dims, *(name for name, coord in self.grid.coords.items() if coord.dims)])
        existing_names = [*self.dims, *self.grid.coords]
        names: dict[Hashable, Hashable] = {}
        for name in row_names:
            names[name] = make_unique_name(str(name), [*existing_names, str(name), *names.values()])
        return names

    @property
    def padding_mask(self) -> Array:
        """An array (p, q, r) that is True at the cells that belong to no variable."""
        indices = dict(zip(self.dims, np.indices(self.feature_shape, sparse=True)))
        mask = np.zeros(self.feature_shape, bool)
        for variable_index, name in enumerate(self.variables):
            for dim in self.missing_dims.get(name, ()):
                mask |= (indices[VARIABLE] == variable_index) & (indices[dim] > 0)
        return mask.reshape(self.shape)

    @property
    def padding_count(self) -> int:
        return int(self.padding_mask.sum())

    def mask_padding(self, samples: Any) -> Any:
        """Return ``samples`` (n, p, q, r) with NaN at the padding."""
        return np.where(self.padding_mask, np.nan, samples) if self.missing_dims else samples

    def make_dim_name(self, name: str) -> str:
        """Return ``name``, with a suffix if the model already uses it."""
        return make_unique_name(name, [*self.dims, *self.grid.coords, *self.variables, *self.column_names.values()])

    def get_units(self, name: Hashable) -> str | None:
        """Return the units of a variable; None if it has none, or the model has no such variable."""
        return self.variables.get(name, {}).get("units")

    def extract_variable(self, result: xr.Variable, name: Hashable) -> xr.Variable:
        """Return one variable's part of an output that is in the model's label order."""
        if not self.is_stacked:
            return result
        indexers = dict.fromkeys(self.missing_dims.get(name, ()), 0)
        return result.isel({VARIABLE: list(self.variables).index(name), **indexers})

    def format_cell(self, cell: int) -> str:
        parts = []
        for dim, index in zip(self.dims, np.unravel_index(cell, self.feature_shape)):
            label = self.grid.get_index(dim)[index] if dim in self.grid.xindexes else index
            parts.append(f"{dim}={format_label(label)}")
        return ", ".join(parts)

    def describe(self) -> dict[str, str]:
        sizes = self.dim_sizes
        modes = [", ".join(f"{dim}: {sizes[dim]}" for dim in mode) for mode in self.modes if mode]
        lines = {"modes": " x ".join(f"({mode})" for mode in modes)}
        if None not in self.variables:
            lines["variables"] = ", ".join(
                f"{name} [{attrs['units']}]" if "units" in attrs else str(name)
                for name, attrs in self.variables.items()
            )
        if self.skipped_variables:
            lines["not fitted"] = "; ".join(f"{name} ({reason})" for name, reason in self.skipped_variables.items())
        return lines

    def locate_cell(self, point: Any, method: str | None = None) -> int:
        return super().locate_cell(find_point_indices(self.grid, self.dim_sizes, self.missing_dims, point, method))

    def get_mode_indices(self, modes: Any) -> tuple[int, ...]:
        nonempty_modes = [mode for mode in self.modes if mode]
        mode_numbers = {key: number for number, mode in enumerate(nonempty_modes) for key in (*mode, mode)}
        return super().get_mode_indices([mode_numbers.get(mode, mode) for mode in to_name_tuple(modes)])

    def get_indexers(self, indexers: Any, method: str | None) -> Any:
        return find_selected_indices(self.grid, self.dim_sizes, indexers, method)

    def select(self, indexers: Any) -> tuple[Self, list[Array]]:
        if not isinstance(indexers, Mapping):
            raise TypeError(
                f"select by the names of the dims {format_names(self.dims)}, as in isel({self.dims[0]}=[0])"
            )
        dim_indices = resolve_indexers(indexers, self.dim_sizes)
        names = list(self.variables)
        if self.is_stacked:
            names = [names[index] for index in np.ravel(dim_indices[VARIABLE])]
        unused_dims = [dim for dim in self.dims if all(dim in self.missing_dims.get(name, ()) for name in names)]
        dim_indices |= {dim: np.array(0) for dim in unused_dims if dim_indices[dim].ndim}
        remaining_dims = [dim for dim in self.dims if dim_indices[dim].ndim]
        if not remaining_dims:
            raise ValueError("the selection leaves no axis. Keep one, by passing a list")

        sizes, mode_indices = select_box(self.sizes, list(dim_indices.values()))
        if self.missing_dims:
            mode_index = next(index for index, mode in enumerate(self.modes) if VARIABLE in mode)
            mode_indices[mode_index] = self._select_variable_mode(self.modes[mode_index], dim_indices, names)

        grid = self.grid.isel(dim_indices, missing_dims="ignore")
        is_stacked = self.is_stacked and VARIABLE in remaining_dims
        if self.is_stacked and not is_stacked:
            grid = grid.drop_vars(VARIABLE)
        missing_dims = {
            name: tuple(dim for dim in self.missing_dims.get(name, ()) if dim in remaining_dims) for name in names
        }
        scalar_dims = [dim for dim in self.dims if dim in grid.coords and dim not in (*remaining_dims, *unused_dims)]
        layout = replace(
            self,
            sizes=sizes,
            modes=tuple(tuple(dim for dim in mode if dim in remaining_dims) for mode in self.modes),
            grid=grid.drop_vars(unused_dims, errors="ignore"),
            variables={name: self.variables[name] for name in names},
            is_stacked=is_stacked,
            missing_dims={name: dims for name, dims in missing_dims.items() if dims},
            scalar_dims=(*self.scalar_dims, *scalar_dims),
        )
        return layout, [np.ravel(indices) for indices in mode_indices]

    def _select_variable_mode(self, mode: Dims, dim_indices: Mapping[Hashable, Array], names: list[Hashable]) -> Array:
        """Return the selected indices of the mode with `VARIABLE`, keeping each variable at its first labels."""
        sizes = [self.dim_sizes[dim] for dim in mode]
        parts = []
        for name, variable_index in zip(names, np.ravel(dim_indices[VARIABLE])):
            indices = dict(dim_indices) | {VARIABLE: variable_index}
            for dim in self.missing_dims.get(name, ()):
                indices[dim] = np.arange(dim_indices[dim].size)
            parts.append(compute_mode_indices(sizes, [indices[dim] for dim in mode]))
        return np.concatenate(parts, axis=mode.index(VARIABLE))
