"""Approximate conditional variances by local kriging, for observations that are too many to factorize."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.spatial.distance import squareform

from ..config import Config
from ..linalg.elementwise import invert_nonzero, square_magnitude
from ..linalg.kronecker import apply_kronecker
from ..runtime import Array
from ..runtime.progress import report_progress
from ..runtime.threads import map_parallel
from .covariance import DefiniteCovariance
from .direct import compute_cross_covariance, factorize_observation
from .entries import CellSet
from .observation import Observation, Stencil

_MAX_EXPLAINED_SHARE = 0.95  # The true share is below 1, and its estimate need not be.
_MIN_KERNEL_SUM = 1e-280  # Its inverse, summed over a tile, does not overflow.
_NEIGHBOR_POWER = 32  # A high power ranks observations by their nearest cell, however few cells are near them.


def _assign_tiles(correlations: list[Array], tile_cell_count: int) -> Array:
    """Each cell's tile: a product of clusters of labels, which need no coordinates and no order.

    The modes' dendrograms are cut at one height, the lowest that gives ``tile_cell_count`` cells a tile on average.
    """
    shape = np.array([len(matrix) for matrix in correlations])
    trees = {
        mode: linkage(squareform(np.sqrt(np.maximum(1 - matrix, 0)), checks=False), "ward")
        for mode, matrix in enumerate(correlations)
        if len(matrix) > 1
    }
    cluster_counts = shape.copy()
    for _, mode in sorted((height, mode) for mode, tree in trees.items() for height in tree[:, 2]):
        if np.prod(shape / cluster_counts) >= tile_cell_count:
            break
        cluster_counts[mode] -= 1
    clusters = [cut_tree(trees[mode], cluster_counts[mode]).ravel() if mode in trees else [0] for mode in range(3)]
    return np.asarray(np.ravel_multi_index(np.ix_(*clusters), cluster_counts))


def _create_neighbor_search(
    correlations: list[Array], observation: Observation, config: Config
) -> Callable[[Array], Array]:
    """A function from some cells to the indices of the observations that have the most weight in interpolating them.

    Each cell's weights are a power of its correlations, and sum to 1. So a cell deep inside a gap selects the
    observations all around that gap, although others are nearer to the rest of its tile.
    """
    shape = observation.shape
    kernels = [matrix**_NEIGHBOR_POWER for matrix in correlations]
    stencil = observation.compute_stencil()
    magnitudes = abs(scipy.sparse.eye_array(len(observation)) if stencil.weights is None else stencil.weights)
    averaging = scipy.sparse.diags_array(invert_nonzero(magnitudes.sum(axis=1))) @ magnitudes
    density = np.bincount(stencil.cells, averaging.sum(axis=0), prod(shape)).reshape(1, *shape)
    normalization = 1 / np.maximum(apply_kronecker(kernels, density).ravel(), _MIN_KERNEL_SUM)
    count = min(config.neighbor_count, len(observation))

    def find_neighbors(cells: Array) -> Array:
        tile = CellSet.from_cells(shape, cells, normalization[cells])
        box = np.zeros((1, *map(len, tile.labels)))
        box[0, *tile.indices.T] = tile.weights
        weights = apply_kronecker([kernel[:, labels] for kernel, labels in zip(kernels, tile.labels)], box)
        scores = averaging @ weights.ravel()[stencil.cells]
        return np.sort(np.argpartition(scores, -count)[-count:])

    return find_neighbors


class _TileEstimate(NamedTuple):
    variances: Array
    explained_share_sum: float  # over the cells and draws


def estimate_local_variances(
    covariance: DefiniteCovariance,
    observation: Observation,
    targets: Array,
    draws: Array,
    draw_means: Array,
    config: Config,
) -> Array:
    """The conditional variances as a field, on the mask ``targets``.

    Each tile of cells is conditioned exactly on the ``config.neighbor_count`` observations that have the largest
    interpolation weights. By the law of total variance, the other observations reduce that local variance by
    ``E|global mean - local mean|**2``. This is estimated as a share of it, for each tile, from ``draws`` of the
    observed values and their conditional means ``draw_means``. Compare Siden, Lindgren, Bolin and Villani (2018).
    """
    correlations = [np.abs(matrix) for matrix in covariance.mode_correlations]
    target_cells = np.flatnonzero(targets)
    target_tiles = _assign_tiles(correlations, config.tile_cell_count).ravel()[target_cells]
    order = np.argsort(target_tiles, kind="stable")
    tiles = np.split(target_cells[order], np.flatnonzero(np.diff(target_tiles[order])) + 1)
    tabulated = covariance.tabulate([len(tiles) * config.neighbor_count**2] * 3)  # an upper bound
    find_neighbors = _create_neighbor_search(correlations, observation, config)
    global_means = draw_means.reshape(len(draws), -1)

    def estimate_tile(cells: Array) -> _TileEstimate:
        indices = find_neighbors(cells)
        neighbors = observation.take(indices)
        factor = factorize_observation(tabulated, neighbors)
        cross = compute_cross_covariance(tabulated, Stencil(cells), neighbors.compute_stencil())
        variances = np.maximum(tabulated.diagonal.ravel()[cells] - factor.compute_distances(cross.conj()), 0)
        differences = global_means[:, cells] - factor.solve(draws[:, indices]) @ cross.T
        return _TileEstimate(variances, float(np.sum(square_magnitude(differences) * invert_nonzero(variances))))

    estimates = []
    for estimate in map_parallel(estimate_tile, tiles):
        estimates.append(estimate)
        report_progress("Conditional variances", len(estimates) / len(tiles))

    # Each tile's share is shrunk toward the mean of all tiles, with the weight of one full tile.
    mean_share = sum(estimate.explained_share_sum for estimate in estimates) / (len(draws) * len(target_cells))
    field = np.zeros(targets.size)
    for cells, (variances, share_sum) in zip(tiles, estimates):
        share = (share_sum + mean_share * config.tile_cell_count) / (len(draws) * len(cells) + config.tile_cell_count)
        field[cells] = variances * (1 - min(share, _MAX_EXPLAINED_SHARE))
    return field.reshape(targets.shape)
