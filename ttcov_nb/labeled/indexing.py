"""Selection of a box of cells by integer index."""

from collections.abc import Hashable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from ..runtime import Array

type ModeSizes = tuple[tuple[int, ...], ...]  # for each of the three modes, the lengths of its axes


def _resolve_indexer(indexer: Any, size: int, axis: Hashable) -> Array:
    """Return the indices that ``indexer`` selects along one axis; zero-dimensional for a single integer."""
    key = indexer if isinstance(indexer, slice) else np.asarray(indexer)
    try:
        indices = np.asarray(np.arange(size)[key])
    except IndexError as error:
        raise IndexError(f"cannot select along {axis!r}: {error}") from None
    if indices.ndim > 1 or indices.size == 0 or len(np.unique(indices)) < indices.size:
        raise ValueError(f"the selection along {axis!r} must be one-dimensional, not empty, and without repeats")
    return indices


def resolve_indexers(indexers: Any, axis_sizes: Mapping[Hashable, int]) -> dict[Hashable, Array]:
    """Return the selected indices along every axis, from a mapping by axis or a tuple of indexers."""
    if not isinstance(indexers, Mapping):
        indexers = dict(enumerate(np.index_exp[indexers]))
    for axis in indexers:
        if axis not in axis_sizes:
            raise ValueError(f"cannot select along {axis!r}: the model's axes are {tuple(axis_sizes)}")
    axis_indices = {
        axis: _resolve_indexer(indexers.get(axis, slice(None)), size, axis) for axis, size in axis_sizes.items()
    }
    if all(indices.ndim == 0 for indices in axis_indices.values()):
        raise ValueError("the selection leaves no axis. Keep one, by passing a list")
    return axis_indices


def compute_mode_indices(axis_sizes: Sequence[int], axis_indices: Sequence[Array]) -> Array:
    """Return the flat indices of the selected entries of one mode, with an axis for each axis of that mode."""
    flat_indices = np.arange(prod(axis_sizes)).reshape(axis_sizes)
    return flat_indices[np.ix_(*map(np.atleast_1d, axis_indices))]


def select_box(sizes: ModeSizes, axis_indices: Sequence[Array]) -> tuple[ModeSizes, list[Array]]:
    """Return the sizes that remain, and the result of `compute_mode_indices` for each mode."""
    remaining_sizes = []
    mode_indices = []
    start = 0
    for mode_sizes in sizes:
        selected = axis_indices[start : start + len(mode_sizes)]
        remaining_sizes.append(tuple(len(indices) for indices in selected if indices.ndim))
        mode_indices.append(compute_mode_indices(mode_sizes, selected))
        start += len(mode_sizes)
    return tuple(remaining_sizes), mode_indices
