"""Exact partial traces of an estimate, which never form the whole matrix."""

from itertools import product
from math import prod

import numpy as np

from ..config import DEFAULT_CONFIG, Config
from ..decomposition.noise import Modes
from ..kernels import partial_trace
from ..linalg.eigen import compute_spectral_norm, compute_top_eigenpairs
from ..runtime import Array
from ..runtime.memory import require_memory
from ..runtime.threads import map_parallel, split_range
from .covariance import Covariance


def _get_remaining_shape(covariance: Covariance, modes: Modes) -> list[int]:
    return [1 if mode in modes else length for mode, length in enumerate(covariance.shape)]


def _split_traced_modes(covariance: Covariance, modes: Modes, cell_count: int) -> list[tuple[Array, ...]]:
    """Boxes that span the remaining modes, with about ``cell_count`` cells or one label of each traced mode."""
    max_label_count = cell_count // prod(_get_remaining_shape(covariance, modes))
    label_ranges = []
    for mode, length in enumerate(covariance.shape):
        labels = np.arange(length)
        if mode in modes:
            label_ranges.append([labels[span] for span in split_range(length, max_label_count)])
            max_label_count //= len(label_ranges[-1][-1])
        else:
            label_ranges.append([labels])
    return list(product(*label_ranges))


def compute_partial_trace(covariance: Covariance, modes: Modes, config: Config = DEFAULT_CONFIG) -> Array:
    """The matrix over the other modes."""
    size = prod(_get_remaining_shape(covariance, modes))
    require_memory(6 * size**2, f"The partial trace over modes={modes}", "Trace out more modes.")
    train = covariance.as_train()
    if train is not None:
        return train.trace_modes(modes).to_dense()
    if len(modes) == 3:
        return covariance.diagonal.sum().reshape(1, 1)

    def trace_box(labels: tuple[Array, ...]) -> Array:
        p, q, r = map(len, labels)
        return partial_trace(covariance.compute_box_matrix(labels), p, q, r, modes)

    boxes = _split_traced_modes(covariance, modes, config.trace_box_cell_count)
    return sum(map_parallel(trace_box, boxes), np.zeros((size, size)))


def compute_traced_norm(covariance: Covariance, modes: Modes, config: Config = DEFAULT_CONFIG) -> float:
    """The spectral norm of a partial trace."""
    shape = _get_remaining_shape(covariance, modes)
    train = covariance.as_train()
    if train is not None:
        summands = [train.trace_modes(modes).matvec]
    elif modes and prod(shape) <= config.max_dense_norm_size:
        return compute_spectral_norm(compute_partial_trace(covariance, modes, config))
    else:
        summands = [covariance.take(labels).matvec for labels in _split_traced_modes(covariance, modes, 1)]

    def multiply(rows: Array) -> Array:
        return np.reshape(sum(matvec(rows.reshape(-1, *shape)) for matvec in summands), rows.shape)

    values, _ = compute_top_eigenpairs(multiply, prod(shape), 1, tolerance=1e-6)
    return float(values[0])
