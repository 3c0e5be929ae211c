"""The first step of Algorithm 1 on implicit moments, from products of pairs of samples.

With X_i a sample unfolded along the mode and C_il = X_i X_l^H, the Gram matrix of the unprojected unfolding
maps a matrix u to ``sum_il C_il u C_il^H``. All pairs are used where that is affordable. Otherwise the pairs
within a few groups of samples are used, weighted to estimate the same sum.
"""

from collections.abc import Iterator
from functools import reduce
from math import ceil

import numpy as np

from ..config import Config
from ..data.samples import Samples, is_dask_array
from ..linalg.dense import compute_gram
from ..linalg.eigen import compute_top_eigenpairs
from ..linalg.elementwise import cast_to_precision, conjugate_transpose
from ..runtime import Array
from ..runtime.threads import map_parallel, split_range
from .parity import PARITIES, SYMMETRIC, MatrixSpace

_EXPECTED_LANCZOS_STEPS = 50
_MIN_GROUP_SIZE = 8  # If the budget allows one group of this size.
_MAX_RUN_COUNT = 8
_TASK_VALUES = 2**18


def _select_groups(samples: Samples, length: int, rank: int, min_flops: float, max_values: int) -> list[slice]:
    """Select groups of consecutive samples whose pairs cost ``min_flops``, or about one pass if that is more."""
    sample_count = len(samples)
    cell_count = samples.cell_count
    flop_budget = max(min_flops, 2.0 * sample_count * cell_count * rank * (rank + 2) * length)
    flops_per_pair = length * cell_count + _EXPECTED_LANCZOS_STEPS * 4 * length**3
    pair_count = min(flop_budget / flops_per_pair, max_values / length**2)

    preferred_size = max(pair_count / sample_count, min(pair_count**0.5, _MIN_GROUP_SIZE))
    max_size = min(sample_count, max_values // cell_count)
    group_size = int(max(2, min(preferred_size, max_size)))
    groups = split_range(sample_count, group_size)
    group_count = int(np.clip(pair_count // group_size**2, 1, len(groups)))
    if group_count == len(groups):
        return groups

    # Stored samples are slow to read one group at a time, so the groups form a few evenly spaced runs.
    runs = split_range(group_count, ceil(group_count / _MAX_RUN_COUNT))
    selected = []
    for index, run in enumerate(runs):
        start = index * len(groups) // len(runs)
        selected += groups[start : start + run.stop - run.start]
    return selected


def _read_groups(samples: Samples, groups: list[slice]) -> Iterator[Samples]:
    """Yield the samples of each group. Those of a dask array are loaded many groups at a time."""
    if not is_dask_array(samples.source):
        yield from map(samples.take, groups)
        return
    values_per_group = (groups[0].stop - groups[0].start) * samples.cell_count
    for batch in split_range(len(groups), samples.config.max_materialized_values // values_per_group):
        loaded = samples.take(np.r_[tuple(groups[batch])]).load()
        start = 0
        for group in groups[batch]:
            stop = start + group.stop - group.start
            yield loaded.take(slice(start, stop))
            start = stop


def _compute_pair_products(group: Samples, mode: int, sample_count: int) -> Array:
    """Compute C_il for one group, with axes (i, row, l, column). C_ii is scaled to its weight among all pairs."""
    unfoldings = np.moveaxis(group.to_array(), mode + 1, 1)
    size, length = unfoldings.shape[:2]
    products = compute_gram(unfoldings.reshape(size * length, -1)).reshape(size, length, size, length)
    if size > 1:
        products[np.arange(size), :, np.arange(size)] *= ((size - 1) / (sample_count - 1)) ** 0.5
    return products


def _sum_congruences(products: Array, matrices: Array) -> Array:
    """Compute ``sum_il C_il u C_il^H`` for each u of ``matrices``."""
    length = products.shape[1]
    block_rows = products.reshape(len(products), length, -1)
    adjoints = conjugate_transpose(block_rows)
    images = []
    for matrix in matrices:
        left_products = (products.reshape(-1, length) @ matrix).reshape(block_rows.shape)
        images.append((left_products @ adjoints).sum(axis=0))
    return np.stack(images)


def compute_unprojected_vectors(
    samples: Samples, mode: int, rank: int, is_approximate: bool, config: Config
) -> list[Array]:
    """Compute ``rank + 1`` leading left singular vectors of an unfolding, each times its singular value.

    Returns their coordinates of each parity, as columns.
    """
    length = samples.shape[mode]
    sample_count = len(samples)
    space = MatrixSpace(length, samples.is_complex)
    min_flops = config.approximate_pair_flops if is_approximate else config.pair_flops
    rtol = config.approximate_pair_rtol if is_approximate else config.pair_rtol

    groups = _select_groups(samples, length, rank, min_flops, config.max_pair_values)
    group_products = [_compute_pair_products(group, mode, sample_count) for group in _read_groups(samples, groups)]
    used_pair_count = sum(max(len(products) * (len(products) - 1), 1) for products in group_products)
    weight = max(sample_count * (sample_count - 1), 1) / used_pair_count / samples.divisor**2
    tasks = [
        products[rows]
        for products in group_products
        for rows in split_range(len(products), _TASK_VALUES // products[0].size)
    ]

    def to_matrices(vectors: Array) -> Array:
        """A real vector of length ``length**2`` represents any real matrix, or a Hermitian one."""
        if space.is_complex:
            return space.to_matrices(vectors, SYMMETRIC)
        return vectors.reshape(-1, length, length)

    def apply_gram(vectors: Array) -> Array:
        matrices = cast_to_precision(tasks[0], to_matrices(vectors))
        images = reduce(np.add, map_parallel(lambda products: _sum_congruences(products, matrices), tasks))
        return weight * (images.real + images.imag).reshape(vectors.shape).astype(float)

    eigenvalues, eigenvectors = compute_top_eigenpairs(apply_gram, length**2, min(rank + 1, length**2), rtol)
    singular_values = np.sqrt(np.maximum(eigenvalues, 0))
    scaled_matrices = to_matrices(eigenvectors * singular_values[:, None])
    return [space.to_coordinates(scaled_matrices, parity).T for parity in PARITIES]
