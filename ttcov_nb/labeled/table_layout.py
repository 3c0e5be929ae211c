"""The layout of a model fitted to a pandas DataFrame, whose rows are samples and whose columns are cells."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import eye_array
from scipy.sparse.linalg import aslinearoperator

from ..decomposition.train import TensorTrain
from ..linalg.elementwise import to_double
from ..runtime import Array
from .array_layout import Batch, Layout, ObservedData, Quantity, expand_to_three_modes
from .arrays import broadcast_values, check_finite_or_nan, check_operator, resolve_noise, to_numeric_array
from .blockwise import BatchFunction
from .layout import LabeledLayout
from .matching import format_label, get_levels, require_unique
from .sample_options import read_table_option
from .stacking import make_unique_name
from .tables import convert_table_to_array, match_table_labels, reindex_values

type Table = pd.DataFrame | pd.Series

_MAX_CELLS_PER_COLUMN = 10  # The grid of a MultiIndex is the product of its levels, however few columns there are.


def _get_cell_labels(table: Table) -> pd.Index:
    """Return the labels along the last axis. A Series is one sample."""
    return table.index if isinstance(table, pd.Series) else table.columns


def _get_batch(table: Any) -> Batch:
    if isinstance(table, pd.DataFrame):
        return Batch((len(table),), coords=table.index)
    return Batch((), coords=table.name)


def _wrap_rows(values: Array, batch: Batch, columns: pd.Index) -> Table:
    """Return a DataFrame, or a Series for a batch without axes."""
    if batch.shape:
        return pd.DataFrame(values.reshape(*batch.shape, len(columns)), batch.coords, columns)
    return pd.Series(values.ravel(), columns, name=batch.coords)


def _check_table(table: Any, name: str) -> Table:
    if not isinstance(table, pd.DataFrame | pd.Series):
        raise TypeError(
            f"this model matches cells by column name, so {name} must be a pandas DataFrame or Series; got "
            f"{type(table).__name__}. Label it with the model's columns, which are model.mean.index"
        )
    return table


def _reindex_complete(table: Table, labels: pd.Index, name: str, description: str) -> Array:
    """Return the values of ``table`` with their last axis in the order of ``labels``, which must all be present."""
    indices = match_table_labels(_get_cell_labels(table), labels, name, description)
    if len(indices) < len(labels):
        absent_label = labels[np.setdiff1d(np.arange(len(labels)), indices)[0]]
        raise ValueError(f"{name} lacks the label {format_label(absent_label)}, which is among {description}")
    return reindex_values(convert_table_to_array(table, name), indices, len(labels))


@dataclass(frozen=True, eq=False)
class TableLayout(Layout):
    """Converts the pandas inputs and outputs of each operation, by column name.

    Attributes
    ----------
    grid_layout
        The layout of the same cells as a DataArray, with one dim for each level of the columns.
    column_cells
        The flat cell index of each column, in the order of the fitted table. The other cells are padding.
    level_names
        The name of the level that each dim stands for. Levels may be unnamed, and dims may not.
    """

    grid_layout: LabeledLayout
    column_cells: Array
    level_names: Mapping[Hashable, Hashable]

    @classmethod
    def from_columns(cls, columns: pd.Index) -> TableLayout:
        """Make each level a mode. With more than three levels, the leading ones are stacked into the first mode."""
        require_unique(columns, "the table's column index")
        level_names: dict[Hashable, Hashable] = {}
        coords = {}
        level_codes = []
        for level, (name, values) in enumerate(zip(columns.names, get_levels(columns))):
            default_name = "column" if columns.nlevels == 1 else f"level_{level}"
            dim = make_unique_name(default_name if name is None else str(name), level_names)
            codes, labels = values.factorize(use_na_sentinel=False)
            level_names[dim] = name
            coords[dim] = labels.rename(dim)
            level_codes.append(codes)

        shape = tuple(len(labels) for labels in coords.values())
        if prod(shape) > _MAX_CELLS_PER_COLUMN * len(columns):
            raise ValueError(
                f"the {len(columns):,} columns fill too little of the grid {shape} that their levels span. Drop the "
                "levels that only describe another, with droplevel, or use one mode: "
                "table.columns = table.columns.to_flat_index()"
            )
        dims = tuple(coords)
        mode_dims = [dims[:-2], dims[-2:-1], dims[-1:]]
        modes = expand_to_three_modes([mode for mode in mode_dims if mode])
        sizes = tuple(tuple(len(coords[dim]) for dim in mode) for mode in modes)
        grid_layout = LabeledLayout(sizes, modes, xr.Dataset(coords=coords), {None: {}})
        return cls(sizes, grid_layout, np.ravel_multi_index(level_codes, shape), level_names)

    @cached_property
    def _columns(self) -> pd.Index:
        dims = self.grid_layout.dims
        level_indices = np.unravel_index(self.column_cells, self.feature_shape)
        return self._build_index(dims, level_indices)

    def _build_index(self, dims: Sequence[Hashable], level_indices: Sequence[Array]) -> pd.Index:
        grid = self.grid_layout.grid
        levels = [grid.get_index(dim).infer_objects()[indices] for dim, indices in zip(dims, level_indices)]
        names = [self.level_names[dim] for dim in dims]
        return levels[0].rename(names[0]) if len(levels) == 1 else pd.MultiIndex.from_arrays(levels, names=names)

    @property
    def columns(self) -> pd.Index:
        """The fitted table's columns."""
        return self._columns.copy()

    @property
    def padding_count(self) -> int:
        return prod(self.shape) - len(self.column_cells)

    def format_cell(self, cell: int) -> str:
        return self.grid_layout.format_cell(cell)

    def describe(self) -> dict[str, str]:
        return self.grid_layout.describe()

    def to_grid_layout(self) -> LabeledLayout:
        return self.grid_layout

    def to_grid_data(self, data: Any) -> Any:
        if not isinstance(data, pd.DataFrame | pd.Series):
            return data
        fields, _ = self._read_fields(data, "data")
        batch_dims = (self.grid_layout.make_dim_name("sample"),) if isinstance(data, pd.DataFrame) else ()
        return xr.DataArray(fields, self.grid_layout.grid.coords, (*batch_dims, *self.grid_layout.dims))

    def _drop_scalar_levels(self, table: Table, name: str) -> Table:
        """Drop the levels that a selection reduced to one label, after checking that they have that label."""
        for dim in self.grid_layout.scalar_dims:
            labels = _get_cell_labels(table)
            level_name = self.level_names[dim]
            if level_name is None or level_name not in labels.names or labels.nlevels == 1:
                continue
            expected = pd.Index(self.grid_layout.grid[dim].values.ravel())
            match_table_labels(labels.unique(level_name), expected, name, f"the model's labels of {level_name!r}")
            table = table.droplevel(level_name, axis=table.ndim - 1)
        return table

    def _to_fields(self, values: Array, cells: Array) -> Array:
        """Put the last axis of ``values`` at these flat ``cells``, with NaN at the others."""
        return reindex_values(values, cells, prod(self.shape)).reshape(values.shape[:-1] + self.feature_shape)

    def _read_fields(self, table: Any, name: str) -> tuple[Array, Array]:
        """Return the values on the grid, with NaN for absent columns, and the cell of each of the table's columns."""
        table = self._drop_scalar_levels(_check_table(table, name), name)
        values = convert_table_to_array(table, name)
        indices = match_table_labels(_get_cell_labels(table), self._columns, name, "the model's columns")
        cells = self.column_cells[indices]
        return self._to_fields(values, cells), cells

    def _read_complete_fields(self, table: Any, name: str) -> Array:
        table = self._drop_scalar_levels(_check_table(table, name), name)
        values = _reindex_complete(table, self._columns, name, "the model's columns")
        return self._to_fields(values, self.column_cells)

    def map_samples(
        self, function: BatchFunction, x: Any, quantity: Quantity, dtype: Any = float, score_count: int = 0
    ) -> Any:
        """Outputs have the columns of ``x`` or, if it lacks some, the model's."""
        fields, cells = self._read_fields(x, "x")
        is_complete = len(cells) == len(self.column_cells)
        if quantity.is_linear_map and not is_complete:
            fields = self._read_complete_fields(x, "x")
        values = super().map_samples(function, fields, quantity, dtype, score_count)
        batch = _get_batch(x)
        if quantity is Quantity.PER_SAMPLE:
            if score_count:
                return _wrap_rows(values, batch, pd.RangeIndex(score_count, name="mode"))
            return self.wrap_per_sample(np.asarray(values), batch)
        rows = values.reshape(-1, prod(self.shape))
        if is_complete:
            return _wrap_rows(rows[:, cells], batch, _get_cell_labels(x).copy())
        return _wrap_rows(rows[:, self.column_cells], batch, self.columns)

    def broadcast_to_cells(self, values: Any, name: str) -> Array:
        if isinstance(values, Mapping):
            values = pd.Series(values)
        if np.ndim(values) == 0:
            return super().broadcast_to_cells(values, name)
        if not isinstance(values, pd.Series):
            raise TypeError(
                f"this model matches cells by column name, so {name} must be a number, a Series or a dict; got "
                f"{type(values).__name__}. Label it with the model's columns, which are model.mean.index"
            )
        return super().broadcast_to_cells(self._read_complete_fields(values, name), name)

    def is_index_weights(self, point: Any) -> bool:
        return isinstance(point, pd.DataFrame | pd.Series)

    def read_index_weights(self, weights: Any) -> tuple[Array, Batch]:
        """A DataFrame has one index in each row."""
        if isinstance(weights, Mapping):
            weights = pd.Series(weights)
        if not isinstance(weights, pd.DataFrame | pd.Series):
            return self.broadcast_to_cells(weights, "weights")[None], Batch(())
        fields, _ = self._read_fields(weights, "weights")
        return to_double(fields).reshape(-1, *self.shape), _get_batch(weights)

    def read_samples(self, data: Any) -> Any:
        fields, _ = self._read_fields(data, "data")
        return fields.reshape(-1, *self.shape)

    def read_sample_options(self, data: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        return {name: read_table_option(data, name, values) for name, values in options.items()}

    def read_observations(
        self, x: Any, noise: Any, H: Any, masked: Array, constant_mask: Array | None = None
    ) -> ObservedData:
        """The columns of ``H`` are the model's. If it is a DataFrame, its index labels the observations."""
        noise = resolve_noise(noise, is_on_grid=H is None)
        if H is not None and not isinstance(x, pd.DataFrame | pd.Series):
            values = to_numeric_array(x, "x")
            labels = H.index if isinstance(H, pd.DataFrame) and values.shape[-1:] == (len(H),) else None
            x = pd.Series(values, labels) if values.ndim < 2 else pd.DataFrame(values, columns=labels)
        x = _check_table(x, "x")
        variances = self._align_noise(noise, x, allow_arrays=H is not None)
        if H is None:
            fields, cells = self._read_fields(x, "x")
            observed = super().read_observations(fields, self._to_fields(variances, cells), None, masked)
            return observed._replace(batch=_get_batch(x))

        if isinstance(H, pd.DataFrame):
            H = self._drop_scalar_levels(H, "H")
            indices = match_table_labels(H.columns, self._columns, "H", "the model's columns")
            entries = _reindex_complete(H.T, _get_cell_labels(x), "H", "the labels of x").T
            H = reindex_values(entries, indices, len(self.column_cells), fill_value=0)
        restriction = aslinearoperator(eye_array(masked.size, format="csr")[self.column_cells])
        operator = check_operator(H, len(self.column_cells)) @ restriction
        observed = super().read_observations(convert_table_to_array(x, "x"), variances, operator, masked)
        return observed._replace(batch=_get_batch(x))

    def _align_noise(self, noise: Any, x: Table, allow_arrays: bool) -> Array:
        """Return the variances in the shape and order of ``x``. Labels that ``x`` lacks are ignored."""
        if isinstance(noise, Mapping):
            noise = pd.Series(noise)
        if not isinstance(noise, pd.DataFrame | pd.Series):
            if np.ndim(noise) and not allow_arrays:
                raise TypeError(
                    "this model matches cells by column name, so noise must be a number, a Series, a dict or a "
                    f"DataFrame like x; got {type(noise).__name__}"
                )
            return broadcast_values(noise, x.shape, "noise")
        indices = match_table_labels(_get_cell_labels(x), _get_cell_labels(noise), "x", "the labels of noise")
        variances = convert_table_to_array(noise, "noise")[..., indices]
        if noise.ndim == x.ndim == 2:
            variances = variances[match_table_labels(x.index, noise.index, "x", "the row labels of noise")]
        return broadcast_values(variances, x.shape, "noise")

    def read_scores(self, scores: Any, score_count: int) -> tuple[Array, Batch]:
        if not isinstance(scores, pd.DataFrame | pd.Series):
            raise TypeError(f"scores must be a DataFrame or Series, as transform returns; got {type(scores).__name__}")
        values = _reindex_complete(scores, pd.RangeIndex(score_count), "scores", "the EOF numbers")
        return check_finite_or_nan(values, "scores").reshape(-1, score_count), _get_batch(scores)

    def wrap_field(
        self,
        values: Array,
        quantity: Quantity,
        name: str = "",
        new_dim: str = "",
        point: Any = None,
        batch: Batch | None = None,
    ) -> Table:
        rows = values.reshape(-1, prod(self.shape))[:, self.column_cells]
        if batch is None:
            batch = Batch((), coords=name or None)
        if not new_dim:
            return _wrap_rows(rows, batch, self.columns)
        if not batch.shape:
            return pd.DataFrame(rows, pd.RangeIndex(len(rows), name=new_dim), self.columns)
        tables = [_wrap_rows(part, batch, self.columns) for part in np.split(rows, len(values))]
        return pd.concat(tables, keys=range(len(tables)), names=[make_unique_name(new_dim, batch.coords.names)])

    def wrap_like(self, data: Any, values: Any, quantity: Quantity) -> pd.DataFrame:
        return pd.DataFrame(values.reshape(len(values), -1)[:, self.column_cells], data.index, data.columns)

    def wrap_per_sample(self, values: Array, batch: Batch) -> Any:
        return pd.Series(values, batch.coords) if batch.shape else values.reshape(())[()]

    def wrap_matrix(self, values: Array, modes: Sequence[int]) -> Any:
        dims = [dim for mode in modes for dim in self.grid_layout.modes[mode]]
        if not dims:
            return values.reshape(())[()]
        if len(dims) == len(self.grid_layout.dims):
            return pd.DataFrame(values[np.ix_(self.column_cells, self.column_cells)], self.columns, self.columns)
        shape = [self.grid_layout.dim_sizes[dim] for dim in dims]
        labels = self._build_index(dims, np.unravel_index(np.arange(prod(shape)), shape))
        return pd.DataFrame(values, labels, labels.copy())

    def wrap_series(self, values: Array, quantity: Quantity, name: str, dim: str) -> pd.Series:
        return pd.Series(values, pd.RangeIndex(len(values), name=dim), name=name)

    def wrap_factors(self, train: TensorTrain) -> tuple[Any, Any, Any]:
        """The factors have three and four axes, so they are DataArrays."""
        return self.grid_layout.wrap_factors(train)

    def locate_cell(self, point: Any, method: str | None = None) -> int:
        """``point`` is a column label, or a mapping by level."""
        if len(self.grid_layout.dims) == 1 and not isinstance(point, Mapping):
            is_wrapped = isinstance(point, tuple) and len(point) == 1 and point not in self._columns
            point = point[0] if is_wrapped else point  # A MultiIndex of one level has such labels.
            point = {self.grid_layout.dims[0]: point}
        return self.grid_layout.locate_cell(point, method)

    def get_mode_indices(self, modes: Any) -> tuple[int, ...]:
        return self.grid_layout.get_mode_indices(modes)

    def get_indexers(self, indexers: Any, method: str | None) -> Any:
        return self.grid_layout.get_indexers(indexers, method)

    def select(self, indexers: Any) -> tuple[TableLayout, list[Array]]:
        grid_layout, mode_indices = self.grid_layout.select(indexers)
        is_column = np.zeros(self.shape, bool)
        is_column.flat[self.column_cells] = True
        column_cells = np.flatnonzero(is_column[np.ix_(*mode_indices)])
        if not len(column_cells):
            raise ValueError("the selection holds none of the model's columns")
        return TableLayout(grid_layout.sizes, grid_layout, column_cells, self.level_names), mode_indices
