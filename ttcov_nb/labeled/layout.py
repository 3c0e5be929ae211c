"""The layout of a model fitted to a DataArray or Dataset."""

from collections.abc import Hashable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import eye_array
from scipy.sparse.linalg import aslinearoperator

from ..covariance.observation import SparseOperator
from ..decomposition.train import TensorTrain
from ..runtime import Array
from . import units
from .array_layout import Batch, ObservedData, Quantity
from .arrays import broadcast_values, check_finite_or_nan, resolve_noise, to_numeric_array
from .blockwise import BatchFunction
from .decoding import decode_variable, normalize_coords
from .inputs import (
    LabelOrders,
    align_fields,
    align_input,
    broadcast_by_label,
    decode_input,
    extend_to_grid,
    find_variable_indices,
    get_batch,
    label_series,
)
from .outputs import get_output_attrs, wrap_like_input, wrap_matrices
from .points import build_interpolation_operator, read_points
from .sample_options import read_labeled_option
from .schema import Labeled, Schema
from .stacking import VARIABLE, Dims, format_names, make_unique_name


class LabeledLayout(Schema):
    """Converts the xarray inputs and outputs of each operation, by label."""

    def map_samples(
        self, function: BatchFunction, x: Any, quantity: Quantity, dtype: Any = float, score_count: int = 0
    ) -> Labeled:
        array = decode_input(self, x, "x", check_units=not quantity.is_linear_map)
        fields, orders = align_fields(self, array)
        values = super().map_samples(function, fields.data, quantity, dtype, score_count)
        if quantity is Quantity.PER_SAMPLE:
            batch = get_batch(self, array, self.dims)
            dims = (*batch.dims, self.make_dim_name("mode")) if score_count else batch.dims
            return xr.DataArray(values, batch.coords, dims)

        return self._wrap_result(x, xr.Variable(fields.dims, values), quantity, orders)

    def wrap_like(self, data: Any, values: Any, quantity: Quantity) -> Labeled:
        result = xr.Variable((*self.sample_dims, *self.dims), super().wrap_like(data, values, quantity))
        return self._wrap_result(data, result, quantity, {})

    def _wrap_result(self, x: Labeled, result: xr.Variable, quantity: Quantity, orders: LabelOrders) -> Labeled:
        """Give a ``result`` in the model's label order the type, dims and labels of the input ``x``."""
        inverse_orders = {dim: np.argsort(order) for dim, order in orders.items()}
        if isinstance(x, xr.DataArray):
            name = None if self.is_stacked else self.first_variable
            return wrap_like_input(self, x, result.isel(inverse_orders), quantity, name)
        outputs = {}
        for name in self.variables:
            part = self.extract_variable(result, name).isel(inverse_orders, missing_dims="ignore")
            outputs[name] = wrap_like_input(self, x[name], part, quantity, name)
        if quantity is Quantity.DATA:
            return x.assign({name: output.variable for name, output in outputs.items()})
        return xr.Dataset({name: outputs[name] for name in x if name in outputs})

    def broadcast_to_cells(self, values: Any, name: str) -> Array:
        if np.isscalar(values) or (isinstance(values, np.ndarray) and not values.ndim):
            return super().broadcast_to_cells(values, name)
        return broadcast_by_label(self, values, self.grid, self.dim_sizes, name).reshape(self.shape)

    def is_index_weights(self, point: Any) -> bool:
        """A point may be a Dataset too, of one scalar label for each dim."""
        return isinstance(point, xr.DataArray) or (
            isinstance(point, xr.Dataset) and not set(point.data_vars) <= set(self.dims)
        )

    def read_index_weights(self, weights: Any) -> tuple[Array, Batch]:
        if isinstance(weights, Mapping) and self.is_dataset:
            weights = xr.Dataset(weights)
            if not set(weights.data_vars) & set(self.variables):
                raise ValueError(f"weights has none of the model's variables {format_names(self.variables)}")
            absent = {name: 0.0 for name in self.variables if name not in weights.data_vars}
            weights = weights[[name for name in self.variables if name not in absent]].assign(absent)
        if not isinstance(weights, Labeled):
            return self.broadcast_to_cells(weights, "weights")[None], Batch(())
        weights = extend_to_grid(self, normalize_coords(weights))
        batch_sizes = {dim: size for dim, size in weights.sizes.items() if dim not in self.dims}
        coords = {
            name: coord.variable
            for name, coord in weights.coords.items()
            if coord.dims and set(coord.dims) <= set(batch_sizes)
        }
        values = broadcast_by_label(self, weights, self.grid, batch_sizes | self.dim_sizes, "weights")
        return values.reshape(-1, *self.shape), Batch(tuple(batch_sizes.values()), tuple(batch_sizes), coords)

    def read_samples(self, data: Any) -> Any:
        fields, _ = align_fields(self, decode_input(self, data, "data", check_units=True))
        sample_dims = self._find_sample_dims(data)
        values = to_numeric_array(fields.transpose(*sample_dims, *self.dims).data, "data")
        return self.mask_padding(values.reshape(prod(values.shape[: len(sample_dims)]), *self.shape))

    def read_sample_options(self, data: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        sample_dims = self._find_sample_dims(data)
        data = normalize_coords(data)
        return {name: read_labeled_option(data, name, values, sample_dims) for name, values in options.items()}

    def _find_sample_dims(self, data: Labeled) -> Dims:
        """Return the dims of ``data`` that are not the model's. Those of the fit come first, in the fit's order."""
        data_dims = data.variables[self.first_variable].dims if isinstance(data, xr.Dataset) else data.dims
        fitted_dims = [dim for dim in self.sample_dims if dim in data_dims]
        return (*fitted_dims, *(dim for dim in data_dims if dim not in (*self.dims, *fitted_dims)))

    def read_observations(
        self, x: Any, noise: Any, H: Any, masked: Array, constant_mask: Array | None = None
    ) -> ObservedData:
        if H is not None:
            return self._read_operator_observations(x, resolve_noise(noise, is_on_grid=False), H, masked)
        if self.is_stacked and isinstance(x, Labeled):
            variable_indices = find_variable_indices(self, x)
            if 0 < len(variable_indices) < len(self.variables):
                return self._read_variable_subset(variable_indices, x, noise, masked, constant_mask)

        array, _ = align_input(self, decode_input(self, x, "x", check_units=True))
        if set(self.dims) <= set(array.dims):
            return self._flatten_observations(array, self.dims, resolve_noise(noise, is_on_grid=True), max_noise_ndim=0)

        point_dims, points = read_points(self, array)
        core_dims = (*(dim for dim in self.dims if dim in array.dims), *point_dims)
        observed = self._flatten_observations(
            array, core_dims, resolve_noise(noise, is_on_grid=False), max_noise_ndim=1
        )
        is_observed = ~np.isnan(observed.values).all(axis=0)
        matrix, is_used = build_interpolation_operator(self, points, is_observed, masked, constant_mask)
        return observed._replace(values=np.where(is_used, observed.values, np.nan), operator=SparseOperator(matrix))

    def _flatten_observations(
        self, array: xr.DataArray, core_dims: Dims, noise: Any, max_noise_ndim: int
    ) -> ObservedData:
        """Flatten the values and ``noise`` to (batch, core). Unlabeled noise may have ``max_noise_ndim`` axes."""
        batch = get_batch(self, array, core_dims)
        array = array.transpose(..., *core_dims)
        if isinstance(noise, pd.Series):
            noise = label_series(noise, array, core_dims[-1:])
        if isinstance(noise, xr.DataArray | Mapping):
            noise = broadcast_by_label(self, noise, array.coords.to_dataset(), array.sizes, "noise")
        elif np.ndim(noise) > max_noise_ndim:
            raise TypeError(
                "this model matches cells by label, so noise must be a number, a DataArray or a Dataset; for points, "
                f"also a vector. It has shape {np.shape(noise)}. Errors are independent, so it is never a matrix"
            )
        flat_shape = prod(batch.shape), prod(array.sizes[dim] for dim in core_dims)
        values = check_finite_or_nan(to_numeric_array(array.data, "x"), "x")
        variances = broadcast_values(noise, array.shape, "noise")
        return ObservedData(values.reshape(flat_shape), None, variances.reshape(flat_shape), batch)

    def _read_operator_observations(self, x: Any, noise: Any, H: Any, masked: Array) -> ObservedData:
        """Read observations of ``H @ field``, which run along the last axis of ``x``."""
        if not isinstance(x, xr.DataArray):
            observed = super().read_observations(x, noise, H, masked)
            dims = tuple(f"dim_{axis}" for axis in range(len(observed.batch.shape)))
            return observed._replace(batch=Batch(observed.batch.shape, dims))
        array = xr.DataArray(decode_variable(x.variable), x.coords)
        flat = self._flatten_observations(array, array.dims[-1:], noise, max_noise_ndim=array.ndim)
        return super().read_observations(flat.values, flat.noise, H, masked)._replace(batch=flat.batch)

    def _read_variable_subset(
        self, variable_indices: list[int], x: Labeled, noise: Any, masked: Array, constant_mask: Array | None
    ) -> ObservedData:
        """Read observations of some variables with their marginal layout, and embed them among all the cells."""
        indexer = variable_indices if len(variable_indices) > 1 else variable_indices[0]
        marginal, mode_indices = self.select({VARIABLE: indexer})
        box = np.ix_(*mode_indices)
        cells = np.arange(masked.size).reshape(masked.shape)[box].ravel()
        marginal_constant_mask = None if constant_mask is None else constant_mask[box]
        observed = marginal.read_observations(x, noise, None, masked[box], marginal_constant_mask)
        if observed.operator is not None:
            restriction = aslinearoperator(eye_array(masked.size, format="csr")[cells])
            return observed._replace(operator=observed.operator @ restriction)
        values = np.full((len(observed.values), masked.size), np.nan, observed.values.dtype)
        variances = np.full(values.shape, np.nan, observed.noise.dtype)
        values[:, cells] = observed.values
        variances[:, cells] = observed.noise
        return observed._replace(values=values, noise=variances)

    def read_scores(self, scores: Any, score_count: int) -> tuple[Array, Batch]:
        mode_dim = self.make_dim_name("mode")
        if not isinstance(scores, xr.DataArray) or mode_dim not in scores.dims:
            raise TypeError(f"scores must be a DataArray with the dim {mode_dim!r}, as transform returns")
        values, _ = super().read_scores(scores.transpose(..., mode_dim).data, score_count)
        return values, get_batch(self, scores, (mode_dim,))

    def wrap_field(
        self,
        values: Array,
        quantity: Quantity,
        name: str = "",
        new_dim: str = "",
        point: Any = None,
        batch: Batch | None = None,
    ) -> Labeled:
        batch_dims = batch.dims if batch else ()
        new_dims = (make_unique_name(self.make_dim_name(new_dim), batch_dims),) if new_dim else ()
        values = super().wrap_field(values, quantity, new_dim=new_dim, batch=batch)
        result = xr.Variable((*new_dims, *batch_dims, *self.dims), values)
        grid = self.grid.copy(deep=True)
        if batch and batch.coords:
            grid = grid.assign_coords(batch.coords)
        if not self.is_dataset:
            attrs = get_output_attrs(self, self.first_variable, quantity)
            return xr.DataArray(result, grid.coords, name=name or self.first_variable, attrs=attrs)

        point_variable: Hashable = None
        if self.is_stacked:
            grid = grid.drop_vars(VARIABLE)
            if point is not None:
                point_indices = dict(zip(self.dims, np.unravel_index(point, self.feature_shape)))
                point_variable = list(self.variables)[point_indices[VARIABLE]]
        outputs = {}
        for key in self.variables:
            part = self.extract_variable(result, key)
            outputs[key] = part.dims, part.data, get_output_attrs(self, key, quantity, point_variable)
        return grid.assign(outputs)

    def wrap_per_sample(self, values: Array, batch: Batch) -> xr.DataArray:
        return xr.DataArray(super().wrap_per_sample(values, batch), batch.coords, batch.dims)

    def wrap_matrix(self, values: Array, modes: Sequence[int]) -> xr.DataArray:
        matrix = wrap_matrices(self, values, modes, (), "covariance")
        return matrix.assign_attrs(units.to_attrs(units.raise_to_power(self.common_units, 2)))

    def wrap_series(self, values: Array, quantity: Quantity, name: str, dim: str) -> xr.DataArray:
        series_units = units.raise_to_power(self.common_units, 2) if quantity is Quantity.VARIANCE else None
        return xr.DataArray(values, dims=self.make_dim_name(dim), name=name, attrs=units.to_attrs(series_units))

    def wrap_factors(self, train: TensorTrain) -> tuple[xr.DataArray, xr.DataArray, xr.DataArray]:
        U, W, V = super().wrap_factors(train)
        j = self.make_dim_name("j")
        k = self.make_dim_name("k")
        return (
            self._wrap_factor(U, 0, (j,), "U"),
            self._wrap_factor(W, 1, (j, k), "W"),
            self._wrap_factor(V, 2, (k,), "V"),
        )

    def _wrap_factor(self, values: Array, mode: int, rank_dims: Dims, name: str) -> xr.DataArray:
        factor = wrap_matrices(self, values, [mode], rank_dims, name)
        if self.modes[mode]:
            return factor
        mode_name = ("first", "middle", "last")[mode]  # A mode without dims gets two of length 1.
        dims = [self.make_dim_name(mode_name), self.make_dim_name(f"{mode_name}_2")]
        return factor.expand_dims(dims, (len(rank_dims), len(rank_dims) + 1))
