"""A model's cells as an array with named, labeled axes, for labeled and plain models alike."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from ..data.statistics import SampleMetadata
from ..labeled.align import find_label_index
from ..labeled.array_layout import Quantity, expand_to_three_modes
from ..labeled.axes import is_latitude, is_longitude
from ..labeled.stacking import VARIABLE, Dims, format_names
from ..model import Model
from ..runtime import Array
from .axes import format_distinct_labels, unwrap_longitudes

type CellIndex = tuple[int, ...]


class Grid:
    """Converts a model's outputs to arrays with one axis for each of ``dims``, and cell indices to its points.

    Attributes
    ----------
    model : Model
        The given model or, if that was fitted to a DataFrame, its equivalent on DataArrays.
    modes : tuple
        The dims of each of the three modes. A plain array's dims are named ``"axis 0"``, ``"axis 1"`` and so on.
    dims, shape : tuple
        The dims of all the modes in order, and their lengths.
    variance : ndarray
        The model's variance of each cell; NaN for a masked cell.
    support : ndarray of bool
        The cells that have data and vary.
    """

    def __init__(self, model: Model) -> None:
        self._input_layout = model._layout
        self._layout = model._layout.to_grid_layout()
        if self._layout is not model._layout:
            model = Model(model._estimate, self._layout, model._config)
        self.model = model
        self._label_texts: dict[Hashable, list[str]] = {}
        self._mean = model.mean
        self.is_labeled = not isinstance(self._mean, np.ndarray)
        if self.is_labeled:
            cell_dims = {*self._mean.dims, VARIABLE}
            self.modes = tuple(tuple(dim for dim in factor.dims if dim in cell_dims) for factor in model.factors)
        else:
            self.modes = expand_to_three_modes([(f"axis {axis}",) for axis in range(self._mean.ndim)])
        self.dims: Dims = sum(self.modes, ())
        self._template = self._to_data_array(self._mean)
        self.shape = self._template.shape
        self.coords = self._template.coords.to_dataset()
        self.is_complex = np.iscomplexobj(self._template)
        self.variance = self.to_array(model.variance())
        self.support = np.abs(self.variance) > 0

    def _to_data_array(self, output: Any) -> xr.DataArray:
        if not self.is_labeled:
            batch_dims = [f"batch {axis}" for axis in range(output.ndim - len(self.dims))]
            return xr.DataArray(output, dims=(*batch_dims, *self.dims))
        if isinstance(output, xr.Dataset):
            stacks_variables = VARIABLE in self.dims and VARIABLE not in output.dims
            output = output.to_dataarray(VARIABLE) if stacks_variables else next(iter(output.values()))
        return output.transpose(..., *self.dims)

    def to_array(self, output: Any) -> Array:
        """Convert an output of the model to an array whose last axes are ``dims``."""
        return self._to_data_array(output).values

    def to_model_input(self, values: Array) -> Any:
        """Convert an array of one value per cell to the type that the model's methods take."""
        return self._template.copy(data=values).drop_attrs(deep=False) if self.is_labeled else values

    def read_samples(self, data: Any) -> Any:
        """Decode and align ``data`` as the model does, and return an array (n, p, q, r)."""
        return self._input_layout.read_samples(data)

    def convert_weights(self, weights: Any) -> Any:
        """Convert a ``weights`` argument of the given model to one of `model`."""
        return self._input_layout.to_grid_data(weights)

    def get_sample_metadata(self, sample_count: int) -> SampleMetadata:
        """Get the fit's weights and classes if the model has them for ``sample_count`` samples, else uniform ones."""
        metadata = self.model._estimate.report.metadata
        if metadata is not None and len(metadata.weights) == sample_count:
            return metadata
        return SampleMetadata.create_uniform(sample_count, center=True)

    def compute_flat_indices(self) -> Array:
        """Compute each cell's flat index in a sample from `read_samples`.

        A Dataset variable that lacks a dim is stored once and broadcast along it, so its indices repeat.
        """
        indices = np.arange(self.variance.size, dtype=float).reshape(self._layout.shape)
        return self.to_array(self._layout.wrap_field(indices, Quantity.RATIO)).astype(int)

    def get_labels(self, dim: Hashable) -> pd.Index:
        return self._template.get_index(dim)

    def get_point(self, cell: CellIndex) -> Any:
        """Get the ``point`` argument that selects ``cell`` in the model's methods."""
        if not self.is_labeled:
            return cell
        return {dim: self.get_labels(dim)[index] for dim, index in zip(self.dims, cell)}

    def get_units(self, cell: CellIndex) -> str | None:
        if not self.is_labeled:
            return None
        mean = self._mean
        if isinstance(mean, xr.Dataset):
            variable_index = cell[self.dims.index(VARIABLE)] if len(mean) > 1 else 0
            mean = list(mean.values())[variable_index]
        return mean.attrs.get("units")

    def get_label_texts(self, dim: Hashable) -> list[str]:
        if dim not in self._label_texts:
            self._label_texts[dim] = format_distinct_labels(self.get_labels(dim))
        return self._label_texts[dim]

    def has_longitudes(self, name: Hashable) -> bool:
        return name in self.coords and is_longitude(self.coords[name])

    def has_numeric_axis(self, dim: Hashable) -> bool:
        """Whether the labels of ``dim`` are longitudes or monotonic numbers, which can serve as axis coordinates."""
        labels = self.get_labels(dim)
        is_monotonic = labels.is_monotonic_increasing or labels.is_monotonic_decreasing
        return labels.dtype.kind in "fiu" and (is_monotonic or self.has_longitudes(dim))

    def get_axis_coordinates(self, name: Hashable) -> Array:
        """Get each cell's value of a numeric dim or coordinate, and otherwise its index."""
        if name in self.dims and not self.has_numeric_axis(name):
            return np.arange(len(self.get_labels(name)), dtype=float)
        values = np.asarray(self._template[name], float)
        return unwrap_longitudes(values) if self.has_longitudes(name) else values

    def format_axis_label(self, name: Hashable) -> str:
        unit = self.coords[name].attrs.get("units") if name in self.coords else None
        return f"{name} [{unit}]" if unit else str(name)

    def format_mode(self, mode: int) -> str:
        return " x ".join(map(str, self.modes[mode]))

    def find_geographic_coords(self, dim: Hashable) -> Dims:
        """Find the names of the latitude and longitude coordinates along ``dim``; empty unless it has both."""
        coords = [coord for coord in self.coords.coords.values() if coord.dims == (dim,) and coord.dtype.kind in "fiu"]
        latitudes = [coord.name for coord in coords if is_latitude(coord)]
        longitudes = [coord.name for coord in coords if is_longitude(coord)]
        return (latitudes[0], longitudes[0]) if latitudes and longitudes else ()

    def select_map_dims(self) -> Dims:
        """Select the default dims of a map: one that has geographic coordinates, or else the two longest."""
        for dim in self.dims:
            if self.find_geographic_coords(dim):
                return (dim,)
        longest_axes = np.argsort(self.shape, kind="stable")[-2:]
        return tuple(self.dims[axis] for axis in sorted(longest_axes))

    def select_default_cell(self) -> CellIndex:
        """Select the cell of the support nearest the center of the default map, at the start of the other dims."""
        candidates = np.argwhere(self.support)
        if not len(candidates):
            return (0,) * len(self.dims)
        map_dims = self.select_map_dims()
        target = [(size - 1) / 2 if dim in map_dims else 0 for dim, size in zip(self.dims, self.shape)]
        distances = np.abs(candidates - target).sum(axis=1)
        return tuple(candidates[distances.argmin()].tolist())

    def _parse_point(self, point: Any) -> Mapping[Hashable, Any]:
        """Convert a ``point`` argument to labels by dim."""
        if point is None:
            return {}
        if isinstance(point, Mapping):
            unknown_dims = set(point) - set(self.dims)
            if unknown_dims:
                raise ValueError(
                    f"point names {format_names(unknown_dims)}; the model's dims are {format_names(self.dims)}"
                )
            return point
        labels = np.array(point, object, ndmin=1)
        if labels.shape != (len(self.dims),):
            raise ValueError(f"point must give a label for each of {format_names(self.dims)}, got {point!r}")
        if self.is_labeled:
            return dict(zip(self.dims, labels))
        return {dim: range(size)[index] for dim, size, index in zip(self.dims, self.shape, labels)}

    def create_view(self, point: Any, dims: Any) -> MapView:
        """Create the view for the arguments of a plot. Dims that ``point`` omits take the default cell's indices."""
        if dims is None:
            dims = self.select_map_dims()
        map_dims = (dims,) if isinstance(dims, str) else tuple(dims)
        if len(map_dims) not in (1, 2) or len(set(map_dims) & set(self.dims)) != len(map_dims):
            raise ValueError(f"dims must be one or two of {self.dims}, got {dims!r}")
        labels = self._parse_point(point)
        cell = tuple(
            find_label_index(labels[dim], self.coords, dim, size) if dim in labels else default_index
            for dim, size, default_index in zip(self.dims, self.shape, self.select_default_cell())
        )
        return MapView(self, cell, map_dims)


class MapView(NamedTuple):
    """The slice of a grid over one or two ``dims`` (vertical, then horizontal) that contains ``cell``."""

    grid: Grid
    cell: CellIndex
    dims: Dims

    @property
    def geographic_coords(self) -> Dims:
        """The names of the latitude and longitude coordinates; empty unless the view is drawn as points."""
        return self.grid.find_geographic_coords(self.dims[0]) if len(self.dims) == 1 else ()

    def get_index(self, dim: Hashable) -> int:
        return self.cell[self.grid.dims.index(dim)]

    def take_slice(self, field: Array) -> Array:
        """Take the view's values from an array of the grid's shape, with axes in the order of ``dims``."""
        indexer = tuple(slice(None) if dim in self.dims else index for dim, index in zip(self.grid.dims, self.cell))
        is_transposed = self.grid.dims.index(self.dims[0]) > self.grid.dims.index(self.dims[-1])
        return field[indexer].T if is_transposed else field[indexer]

    def format_labels(self, dims: Iterable[Hashable], with_names: bool = True) -> str:
        """Format the labels of ``cell`` along ``dims``."""
        labels = {dim: self.grid.get_label_texts(dim)[self.get_index(dim)] for dim in dims}
        return ", ".join(f"{dim} = {label}" if with_names else label for dim, label in labels.items())

    def compute_centers(self) -> tuple[Array, Array]:
        """Compute the x and y coordinates of the cells' centers, shaped like a slice. On a line plot, y is zero."""
        if self.geographic_coords:
            latitude, longitude = self.geographic_coords
            return self.grid.get_axis_coordinates(longitude), self.grid.get_axis_coordinates(latitude)
        x = self.grid.get_axis_coordinates(self.dims[-1])
        if len(self.dims) == 1:
            return x, np.zeros_like(x)
        x, y = np.meshgrid(x, self.grid.get_axis_coordinates(self.dims[0]))
        return x, y
