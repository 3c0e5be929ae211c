"""Find single values far outside their cell's distribution, which the default estimator treats as gaps."""

import numpy as np

from ...config import Config
from ...runtime import Array
from ..measurement import MeasuredSamples
from .downweighting import compute_distinct_quantile


def find_continuous_cells(measured: MeasuredSamples) -> Array:
    """The cells that vary, except those that often equal their minimum or maximum, as rain and sea ice do.

    The rare large values of such intermittent cells are data.
    """
    statistics = measured.statistics
    subset = measured.samples.take_subset()
    limits = (statistics.minimum[..., 0], statistics.maximum[..., 0])
    tie_counts = subset.sum_blocks(lambda block: np.array([np.sum(block.real == limit, axis=0) for limit in limits]))
    subset_counts = statistics.count * len(subset) / len(measured.samples)
    return statistics.support & (tie_counts.max(axis=0) <= np.maximum(subset_counts / 4, 2))


def _compute_class_medians(values: Array, classes: Array, class_count: int) -> Array:
    """Each class's median of each column, for real and imaginary parts alike. It is NaN where a class has no value."""
    parts = np.ascontiguousarray(values).view(float)
    medians = np.full((class_count, parts.shape[1]), np.nan)
    for code in np.unique(classes):
        members = parts[classes == code]
        is_observed = ~np.isnan(members).all(axis=0)
        medians[code, is_observed] = np.nanmedian(members[:, is_observed], axis=0)
    return medians.view(values.dtype)


def find_extreme_values(measured: MeasuredSamples, is_continuous: Array, config: Config) -> Array:
    """Values beyond a fence about their class's median, which widens with the size of the rest of their sample.

    Returns one row per value: its sample's index, and its cell's flat index.
    """
    statistics = measured.statistics
    mean_parts = statistics.mean[..., None].view(float)
    max_deviation = np.maximum(statistics.maximum - mean_parts, mean_parts - statistics.minimum).max(axis=-1)
    screening_limit = np.minimum(statistics.count / 4, config.screening_z_score**2) * statistics.variance
    is_examined = (
        is_continuous & (statistics.count >= config.min_outlier_samples) & (max_deviation**2 > screening_limit)
    )
    cells = np.flatnonzero(is_examined)
    if not len(cells):
        return np.zeros((0, 2), int)

    subset = measured.samples.take_subset()
    values = subset.source.reshape(len(subset), -1)[:, cells]
    is_observed = ~np.isnan(values).all(axis=0)
    cells = cells[is_observed]
    values = values[:, is_observed]
    classes = statistics.metadata.classes
    medians = _compute_class_medians(values, classes[subset.sample_indices], len(statistics.means))
    deviations = np.abs(values - medians[classes[subset.sample_indices]])
    spread = np.nanquantile(deviations, config.extreme_value_quantile, axis=0, method="lower")
    fence = np.where(spread > 0, config.extreme_value_fence * spread, np.inf)
    if np.all(max_deviation.ravel()[cells] + np.abs(medians - statistics.mean.ravel()[cells]) <= fence):
        return np.zeros((0, 2), int)

    def compute_mean_magnitudes(block: Array, sample_indices: Array) -> Array:
        support = statistics.support
        centered = block - statistics.means[classes[sample_indices]]
        magnitudes = np.abs(centered[:, support]) / np.sqrt(statistics.variance[support])
        return np.nansum(magnitudes, axis=1) / np.maximum(np.sum(~np.isnan(magnitudes), axis=1), 1)

    subset_magnitudes = compute_mean_magnitudes(subset.source, subset.sample_indices)
    typical_magnitude = compute_distinct_quantile(subset_magnitudes, np.ones(len(subset)))

    def find_in_block(block: Array, sample_indices: Array) -> tuple[Array]:
        sample_scales = np.maximum(compute_mean_magnitudes(block, sample_indices) / typical_magnitude, 1)
        block_deviations = np.abs(block.reshape(len(block), -1)[:, cells] - medians[classes[sample_indices]])
        rows, columns = np.nonzero(block_deviations > sample_scales[:, None] * fence)
        return (np.column_stack([sample_indices[rows], cells[columns]]),)

    return np.concatenate(measured.samples.reduce_blocks(find_in_block))


def mask_block(locations: Array, block: Array, sample_indices: Array) -> Array:
    """A copy of some samples with NaN at ``locations``, as `find_extreme_values` returns them."""
    rows, cells = locations[np.isin(locations[:, 0], sample_indices)].T
    masked = block.copy()
    masked.reshape(len(block), -1)[np.searchsorted(sample_indices, rows), cells] = np.nan
    return masked
