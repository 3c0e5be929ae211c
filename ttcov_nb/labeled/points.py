"""The linear operator that interpolates a grid to points between its cells."""

from collections.abc import Hashable, Mapping
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array, diags_array

from ..runtime import Array
from .axes import is_latitude, is_periodic
from .matching import compute_label_tolerance, match_labels
from .schema import Schema
from .stacking import VARIABLE, Dims, format_names
from .times import compute_elapsed_seconds, is_time_index

_MIN_TOTAL_WEIGHT = 1e-9  # Smaller interpolation weights are rounding errors.


class _Stencil(NamedTuple):
    """Arrays (neighbors, observations). The weights are NaN for an observation outside the grid."""

    indices: Array
    weights: Array

    @classmethod
    def from_indices(cls, indices: Array) -> _Stencil:
        """One neighbor each; -1 stands for none."""
        return cls(np.maximum(indices, 0)[None], np.where(indices < 0, np.nan, 1.0)[None])


class _Nodes(NamedTuple):
    """The increasing coordinates of the interpolation nodes along a dim, and the grid index of each."""

    values: Array
    indices: Array


def _unwrap_longitudes(nodes: _Nodes) -> _Nodes:
    """Start after the largest step around the circle. If it is like the other steps, repeat the first node."""
    if len(nodes.values) < 2 or np.ptp(nodes.values) >= 360:
        return nodes
    steps = np.diff(nodes.values, append=nodes.values[0] + 360)
    shift = -1 - steps.argmax()
    indices = np.roll(nodes.indices, shift)
    values = np.roll(nodes.values, shift)
    values = values[0] + (values - values[0]) % 360
    if steps.max() < 1.5 * np.sort(steps)[-2]:
        return _Nodes(np.append(values, values[0] + 360), np.append(indices, indices[0]))
    return _Nodes(values, indices)


def _extend_to_poles(nodes: _Nodes, tolerance: float) -> _Nodes:
    """Repeat at a pole any row that is within one step of it."""
    values, indices = nodes
    if len(values) < 2:
        return nodes
    if 2 * values[0] - values[1] <= -90 + tolerance < values[0]:
        values = np.append(-90, values)
        indices = np.append(indices[0], indices)
    if 2 * values[-1] - values[-2] >= 90 - tolerance > values[-1]:
        values = np.append(values, 90)
        indices = np.append(indices, indices[-1])
    return _Nodes(values, indices)


def _compute_linear_stencil(nodes: _Nodes, targets: Array, tolerance: float) -> _Stencil:
    """Return the two neighbors of each target. A target within ``tolerance`` of a node takes that node alone."""
    is_inside = (targets >= nodes.values[0] - tolerance) & (targets <= nodes.values[-1] + tolerance)
    targets = np.where(is_inside, targets, nodes.values[0])
    fractional_indices = np.interp(targets, nodes.values, np.arange(len(nodes.values)))
    nearest = np.rint(fractional_indices).astype(int)
    fractional_indices = np.where(np.abs(nodes.values[nearest] - targets) <= tolerance, nearest, fractional_indices)
    lower = fractional_indices.astype(int)
    upper = np.minimum(lower + 1, len(nodes.values) - 1)
    upper_weights = np.where(is_inside, fractional_indices - lower, np.nan)
    return _Stencil(nodes.indices[[lower, upper]], np.array([1 - upper_weights, upper_weights]))


def _compute_dim_stencil(grid: xr.Dataset, dim: Hashable, targets: Array) -> _Stencil:
    """Interpolate numbers and times linearly. Other labels must match exactly."""
    index = grid.get_index(dim)
    if is_time_index(index):
        values = compute_elapsed_seconds(index, index, dim)
        order = np.argsort(values)
        return _compute_linear_stencil(_Nodes(values[order], order), compute_elapsed_seconds(targets, index, dim), 0.0)
    if index.dtype.kind not in "fiu":
        return _Stencil.from_indices(match_labels(pd.Index(targets, tupleize_cols=False), index))

    targets = targets.astype(float)
    values = index.to_numpy(float)
    order = np.argsort(values)
    nodes = _Nodes(values[order], order)
    tolerance = compute_label_tolerance(values, np.diff(nodes.values).min(initial=np.inf))
    if is_periodic(grid[dim], targets):
        nodes = _unwrap_longitudes(nodes)
        start = nodes.values[0] - tolerance
        targets = start + (targets - start) % 360
    elif is_latitude(grid[dim]):
        nodes = _extend_to_poles(nodes, tolerance)
    return _compute_linear_stencil(nodes, targets, tolerance)


def read_points(schema: Schema, array: xr.DataArray) -> tuple[Dims, dict[Hashable, Array]]:
    """Return the dims that the points run along, and their flat labels along each model dim that ``array`` lacks."""
    interpolated_dims = [dim for dim in schema.dims if dim not in array.dims]
    unlocated_dims = [dim for dim in interpolated_dims if dim not in array.coords or dim not in schema.grid.coords]
    if unlocated_dims:
        raise ValueError(
            f"x has neither the dims {format_names(unlocated_dims)} nor coordinates that locate its points along "
            "them. Put it on the grid with NaN where nothing was observed, give it such coordinates, or pass H="
        )
    coords = xr.broadcast(*(xr.DataArray(array[dim].variable) for dim in interpolated_dims))
    point_dims = coords[0].dims
    return point_dims, {
        dim: coord.transpose(*point_dims).values.ravel() for dim, coord in zip(interpolated_dims, coords)
    }


def _combine_stencils(stencils: Mapping[Hashable, _Stencil], shape: tuple[int, ...]) -> _Stencil:
    """Return the tensor product of one stencil per dim, with flat cell indices."""
    corner_indices = product(*(stencil.indices for stencil in stencils.values()))
    corner_weights = product(*(stencil.weights for stencil in stencils.values()))
    return _Stencil(
        np.array([np.ravel_multi_index(indices, shape) for indices in corner_indices]),
        np.array([np.prod(weights, axis=0) for weights in corner_weights]),
    )


def _format_point(points: Mapping[Hashable, Array], index: int) -> str:
    return ", ".join(f"{dim}={labels[index]}" for dim, labels in points.items())


def build_interpolation_operator(
    schema: Schema, points: Mapping[Hashable, Array], is_observed: Array, masked: Array, constant_mask: Array | None
) -> tuple[csr_array, Array]:
    """Return the multilinear weights (observations, cells), and a mask of the observations to use.

    Observations run over the model's dims that are not in ``points``, and then over the points. One is used if it
    ``is_observed``, and is not a copy along a dim that its variable lacks. Weights are renormalized over the
    neighbors that are not ``masked``.

    Raises
    ------
    ValueError
        If a used observation is outside the grid, has no neighbor with data, or lies between a varying cell and one
        in ``constant_mask``. The constant may be a true value (no ice) or a placeholder (land stored as 0).
    """
    sizes = schema.dim_sizes
    gridded_dims = [dim for dim in sizes if dim not in points]
    point_count = len(next(iter(points.values())))
    observation_shape = (*(sizes[dim] for dim in gridded_dims), point_count)
    *gridded_indices, point_indices = np.indices(observation_shape).reshape(len(observation_shape), -1)

    stencils = {}
    for dim in sizes:
        if dim in points:
            indices, weights = _compute_dim_stencil(schema.grid, dim, points[dim])
            stencils[dim] = _Stencil(indices[:, point_indices], weights[:, point_indices])
        else:
            stencils[dim] = _Stencil.from_indices(gridded_indices[gridded_dims.index(dim)])

    is_used = is_observed.copy()
    for name, dims in schema.missing_dims.items():  # Such a variable is stored at the first label of each dim.
        is_variable = stencils[VARIABLE].indices[0] == list(schema.variables).index(name)
        for dim in dims:
            indices, weights = stencils[dim]
            if dim in gridded_dims:
                is_used &= ~is_variable | (indices[0] == 0)
            stencils[dim] = _Stencil(np.where(is_variable, 0, indices), np.where(is_variable, 1.0, weights))

    cells, weights = _combine_stencils(stencils, schema.feature_shape)
    weights = weights * ~masked.ravel()[cells]
    total_weights = weights.sum(axis=0)
    is_invalid = is_used & ~(total_weights > _MIN_TOTAL_WEIGHT)
    if is_invalid.any():
        row = is_invalid.argmax()
        problem = (
            "lies outside the model's grid" if np.isnan(total_weights[row]) else "has no neighboring cell with data"
        )
        raise ValueError(
            f"the point at {_format_point(points, point_indices[row])} {problem}. Drop it, or make its value NaN"
        )

    if constant_mask is not None:
        is_neighbor = weights > _MIN_TOTAL_WEIGHT
        is_constant = is_neighbor & constant_mask.ravel()[cells]
        is_ambiguous = is_used & is_constant.any(axis=0) & (is_neighbor & ~is_constant).any(axis=0)
        if is_ambiguous.any():
            row = is_ambiguous.argmax()
            cell = cells[is_constant[:, row].argmax(), row]
            raise ValueError(
                f"the point at {_format_point(points, point_indices[row])} would be interpolated from the constant "
                f"cell at {schema.format_cell(cell)}. If such cells are placeholders, as land stored as 0 is, make "
                "them NaN and fit again. If they are true values, move the point to a cell or pass H="
            )

    rows = np.broadcast_to(np.arange(len(point_indices)), cells.shape)
    entries = np.nan_to_num(weights).ravel()
    matrix = csr_array((entries, (rows.ravel(), cells.ravel())), (len(point_indices), masked.size))
    return diags_array(1 / np.where(total_weights > 0, total_weights, 1)) @ matrix, is_used
