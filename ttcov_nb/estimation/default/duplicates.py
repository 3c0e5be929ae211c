"""Group near-duplicate samples, such as resamples or the members of an ensemble, so that they are held out together."""

from dataclasses import replace
from math import ceil

import numpy as np
import pandas as pd
lazy from scipy.cluster.hierarchy import DisjointSet

from ...config import Config
from ...linalg.elementwise import invert_nonzero, to_single
from ...runtime import Array
from ...runtime.threads import map_parallel, split_range
from ..separable.flip_flop import compute_aspect_ratios
from ..separable.scaling import standardize_samples, whiten_samples
from .training import TrainingData

_BLOCK_VALUES = 2**22
_MAD_TO_STD = 1.4826


def _compute_features(training: TrainingData, sample_indices: Array, config: Config) -> Array:
    """Real rows of unit norm, whose inner products are the correlations of the whitened samples at ``sample_indices``.

    A mode with few fibers gets a ridge, since whitening it in full would decorrelate the duplicates too.
    """
    ratios = compute_aspect_ratios(training.separable, training.statistics)
    eigenvalues = tuple(values + ratio * values.mean() for values, ratio in zip(training.separable.eigenvalues, ratios))
    whitening = replace(training.separable, eigenvalues=eigenvalues)
    samples = training.rows.take(np.isin(training.rows.sample_indices, sample_indices))
    standardized = standardize_samples(samples, whitening.inverse_scales * training.statistics.support, config)
    whitened = whiten_samples(standardized, whitening).to_array().reshape(len(samples), -1)
    stride = ceil(whitened.shape[1] / config.max_duplicate_features)
    features = np.ascontiguousarray(to_single(whitened[:, ::stride]))
    features = features.view(np.float32)  # A complex column becomes two.
    return features * to_single(invert_nonzero(np.linalg.norm(features, axis=1, keepdims=True)))


def _find_neighbors(features: Array, config: Config) -> tuple[Array, Array]:
    """The indices of the samples that each one correlates with most, itself included, and those correlations."""
    count = min(config.max_duplicate_links + 1, len(features))

    def search_block(rows: slice) -> tuple[Array, Array]:
        correlations = features[rows] @ features.T
        indices = np.argpartition(correlations, -count)[:, -count:]
        return indices.copy(), np.take_along_axis(correlations, indices, axis=1)

    indices, correlations = zip(*map_parallel(search_block, split_range(len(features), _BLOCK_VALUES // len(features))))
    return np.concatenate(indices), np.concatenate(correlations)


def _merge_neighbors(neighbors: Array, correlations: Array, threshold: float, max_size: float) -> Array:
    """Single-linkage clusters, from the strongest link down to ``threshold``. No merge may exceed ``max_size``."""
    rows, columns = np.nonzero(correlations > threshold)
    order = np.argsort(-correlations[rows, columns], kind="stable")
    clusters = DisjointSet(range(len(neighbors)))
    for first, second in zip(rows[order].tolist(), neighbors[rows, columns][order].tolist()):
        if clusters.subset_size(first) + clusters.subset_size(second) <= max_size:
            clusters.merge(first, second)
    return np.array([clusters[index] for index in range(len(neighbors))])


def find_duplicate_groups(training: TrainingData, sample_indices: Array, config: Config) -> Array | None:
    """A group code for each of the ``sample_indices``, such that significantly correlated samples share a group.

    Returns None where contiguous folds already separate those, as in a persistent time series.
    """
    features = _compute_features(training, sample_indices, config)
    sample_count = len(features)
    probes = np.unique(np.linspace(0, sample_count - 1, config.duplicate_probe_count).astype(int))
    lags = np.abs(probes[:, None] - np.arange(sample_count))
    distant_correlations = (features[probes] @ features.T)[lags > sample_count / (2 * config.fold_count)]
    standard_error = _MAD_TO_STD * np.median(np.abs(distant_correlations - np.median(distant_correlations)))
    threshold = np.clip(
        config.duplicate_z_score * standard_error, config.min_duplicate_correlation, config.max_duplicate_threshold
    )
    if np.count_nonzero(distant_correlations > threshold) < len(probes) / 10:
        return None

    clusters = _merge_neighbors(*_find_neighbors(features, config), threshold, config.max_group_fraction * sample_count)
    # The clusters differ in size, so consecutive ones are joined into groups of about equal size.
    codes, _ = pd.factorize(clusters)
    sizes = np.bincount(codes)
    midpoints = np.cumsum(sizes) - sizes / 2
    return (midpoints * config.fold_count // sample_count).astype(int)[codes]
