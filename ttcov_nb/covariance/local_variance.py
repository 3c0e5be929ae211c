"""Approximate conditional variances by local kriging, for observations that are too many to factorize."""

from collections.abc import Callable
from functools import partial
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
from ..runtime.memory import require_memory
from ..runtime.progress import report_progress
from ..runtime.threads import map_parallel
from .covariance import DefiniteCovariance
from .direct import compute_cross_covariance, factorize_observation
from .entries import CellSet
from .observation import Observation, Stencil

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


class Draws(NamedTuple):
    """Prior draws as flat rows, the values observed of them, and their conditional means given those."""

    fields: Array
    observed: Array
    means: Array


def estimate_local_variances(
    covariance: DefiniteCovariance,
    observation: Observation,
    targets: Array,
    draw: Callable[[int, float], Draws],
    solve_variances: Callable[[Array], Array],
    compute_exactly: Callable[[], Array] | None,
    config: Config,
) -> Array:
    """The conditional variances as a field, on the mask ``targets``. ``draw`` takes a count and a solver tolerance.

    Each tile of cells is conditioned exactly on the ``config.neighbor_count`` observations that have the largest
    interpolation weights. The other observations explain a share s of that local variance, which draws estimate: the
    local error is the true one plus the uncorrelated difference of the two means. A few draws give one s for each
    tile. The cells where they show the largest s are checked against ``solve_variances``, which is exact.

    If that check fails, the result is ``compute_exactly()`` where that is affordable. Otherwise many draws give each
    cell two estimates, the local variance less the explained one and the mean squared error, which are weighted by
    their precisions.
    """
    correlations = [np.abs(matrix) for matrix in covariance.mode_correlations]
    cell_tiles = _assign_tiles(correlations, config.tile_cell_count)
    target_cells = np.flatnonzero(targets)[np.argsort(cell_tiles[targets], kind="stable")]
    target_tiles = cell_tiles.ravel()[target_cells]
    tiles = np.split(target_cells, np.flatnonzero(np.diff(target_tiles)) + 1)
    tabulated = covariance.tabulate([len(tiles) * config.neighbor_count**2] * 3)  # an upper bound
    find_neighbors = _create_neighbor_search(correlations, observation, config)

    def krige_tile(draws: Draws, cells: Array) -> Array:
        """Each cell's local variance, and the draws' mean squares of its true error and of the means' difference."""
        indices = find_neighbors(cells)
        neighbors = observation.take(indices)
        factor = factorize_observation(tabulated, neighbors)
        cross = compute_cross_covariance(tabulated, Stencil(cells), neighbors.compute_stencil())
        variances = np.maximum(tabulated.diagonal.ravel()[cells] - factor.compute_distances(cross.conj()), 0)
        local_means = factor.solve(draws.observed[:, indices]) @ cross.T
        deviations = np.array([draws.fields[:, cells], local_means]) - draws.means[:, cells]
        return np.vstack([variances, square_magnitude(deviations).mean(axis=1)])

    def krige_tiles(draws: Draws) -> Array:
        results = []
        for result in map_parallel(partial(krige_tile, draws), tiles):
            results.append(result)
            report_progress("Conditional variances", len(results) / len(tiles))
        return np.hstack(results)

    probe_count = int(np.clip(config.calibration_value_count // targets.size, *config.calibration_probe_range))
    variances, _, differences = krige_tiles(draw(probe_count, config.calibration_rtol))
    shares = differences * invert_nonzero(variances)
    # Each tile's share is shrunk toward the mean of all tiles, with the weight of one full tile.
    share_sums = np.bincount(target_tiles, shares) + shares.mean() * config.tile_cell_count
    pooled_shares = share_sums / (np.bincount(target_tiles) + config.tile_cell_count)
    estimates = variances * np.maximum(1 - pooled_shares[target_tiles], 0)

    checked = np.argsort(shares)[-probe_count:]
    exact_stds = np.sqrt(solve_variances(target_cells[checked]))
    if not np.allclose(np.sqrt(estimates[checked]), exact_stds, rtol=config.checked_std_rtol, atol=0):
        if compute_exactly is not None:
            return compute_exactly()
        count = config.calibration_draws
        require_memory(4 * count * targets.size, "Conditional variances from so many observations", "Select a region.")
        variances, errors, differences = krige_tiles(draw(count, config.conditioning_rtol))
        direct_weights = differences**2 * invert_nonzero(errors**2 + differences**2)
        estimates = np.maximum(direct_weights * errors + (1 - direct_weights) * (variances - differences), 0)
    field = np.zeros(targets.size)
    field[target_cells] = estimates
    return field.reshape(targets.shape)
