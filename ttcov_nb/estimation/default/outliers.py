"""Set corrupt samples and extreme values aside. Large samples with the usual correlations are data, and stay."""

from typing import NamedTuple

import numpy as np

from ...config import Config
from ...runtime import Array
from ..measurement import MeasuredSamples
from ..separable.imputation import draw_missing_values
from ..separable.scaling import standardize_samples, whiten_samples
from .downweighting import (
    DownweightedSamples,
    compute_radius_quantile,
    compute_squared_radii,
    downweight_samples,
)
from .extreme_values import find_continuous_cells, find_extreme_values, mask_values


class ScreenedSamples(NamedTuple):
    clean: MeasuredSamples  # without the outliers, and with NaN for the extreme values
    downweighted: DownweightedSamples  # of those
    outlier_indices: Array
    extreme_values: Array  # as `find_extreme_values` returns them
    extreme_variance: Array  # what the extreme values add to their cells' variances


def _compute_relative_radii(data: DownweightedSamples, config: Config) -> Array:
    """Each sample's squared radius over the median of its class, or of all samples if the class is small."""
    metadata = data.statistics.metadata
    weights = metadata.weights[data.rows.sample_indices]
    classes = metadata.classes[data.rows.sample_indices]
    medians = np.full(len(classes), compute_radius_quantile(data.squared_radii, weights))
    for code in np.flatnonzero(np.bincount(classes) >= config.min_outlier_samples):
        is_member = classes == code
        medians[is_member] = compute_radius_quantile(data.squared_radii[is_member], weights[is_member])
    return data.squared_radii / medians


def _is_norm_ratio_in_range(clean: MeasuredSamples, is_candidate: Array, config: Config) -> Array:
    """For each candidate, whether its whitened norm ratio lies in the range of the other samples'.

    That is the whitened over the standardized squared norm, so it depends on a sample's correlations and not on
    its size. The separable fit is to half of the other samples, so that the rest and the candidates are both held out.
    """
    regular_indices = np.flatnonzero(~is_candidate)
    is_training = np.zeros(len(is_candidate), bool)
    is_training[regular_indices[::2]] = True
    training = clean.take(is_training)
    if not training.statistics.support.any():
        return np.zeros(np.count_nonzero(is_candidate), bool)
    fit = downweight_samples(training, robust=False, config=config)

    held_out = fit.statistics.center_samples(clean.samples.take(~is_training))
    standardized_squared_radii = compute_squared_radii(
        standardize_samples(held_out, fit.separable.inverse_scales, config)
    )
    sample_scales = np.sqrt(standardized_squared_radii + 1e-30)
    settings = config.get_default_imputation(clean.samples.source.size)
    complete = draw_missing_values(held_out, fit.separable, fit.statistics.support, sample_scales, settings)
    standardized = standardize_samples(complete.scale_rows(1 / sample_scales), fit.separable.inverse_scales, config)
    norm_ratios = compute_squared_radii(whiten_samples(standardized, fit.separable))

    candidates = norm_ratios[is_candidate[~is_training]]
    regular = norm_ratios[~is_candidate[~is_training]]
    return (candidates > regular.min() / config.norm_ratio_margin) & (
        candidates < regular.max() * config.norm_ratio_margin
    )


def _find_outliers(clean: MeasuredSamples, data: DownweightedSamples, config: Config) -> Array:
    """A sample beyond the fence is an outlier if it is isolated, or if its correlations differ from the others'."""
    weights = data.statistics.metadata.weights[data.rows.sample_indices]
    squared_radii = _compute_relative_radii(data, config)
    quartile_ratio = compute_radius_quantile(squared_radii, weights, 0.75) / compute_radius_quantile(
        squared_radii, weights
    )
    log_fence = max(np.log(config.min_outlier_ratio), config.outlier_fence * np.log(quartile_ratio))
    is_candidate = np.log(squared_radii + 1e-300) > log_fence
    if not is_candidate.any() or np.count_nonzero(~is_candidate) < config.min_outlier_samples // 2:
        return np.zeros(len(squared_radii), bool)

    # A regime has several samples, even in a short record.
    regime_fraction = max(config.regime_fraction, 2 / (len(squared_radii) - 1))
    regime_radius = compute_radius_quantile(squared_radii, weights, 1 - regime_fraction)
    is_outlier = is_candidate & (squared_radii > config.max_regime_ratio * regime_radius)
    if not np.array_equal(is_outlier, is_candidate):
        is_outlier[is_candidate] |= ~_is_norm_ratio_in_range(clean, is_candidate, config)
    return is_outlier


def screen_samples(measured: MeasuredSamples, robust: bool, config: Config) -> ScreenedSamples:
    """Remove outliers and mask extreme values, until there are no more."""
    metadata = measured.statistics.metadata
    is_continuous = find_continuous_cells(measured) if robust else np.zeros(measured.statistics.shape, bool)
    kept = measured
    while True:
        extreme_values = find_extreme_values(kept, is_continuous, config)
        clean = kept
        if len(extreme_values):
            clean = MeasuredSamples.from_samples(mask_values(kept.samples, extreme_values), metadata)
        data = downweight_samples(clean, robust, config)

        cell_count = kept.statistics.support.sum()
        if len(kept.samples) < config.min_outlier_samples or is_continuous.sum() <= cell_count / 2:
            break
        is_outlier = _find_outliers(clean, data, config)
        if not is_outlier.any():
            break
        remaining = kept.take(~is_outlier)
        if remaining.statistics.divisor <= 0 or remaining.statistics.support.sum() <= cell_count / 2:
            break
        kept = remaining

    has_extreme_value = kept.statistics.count > clean.statistics.count
    extreme_variance = np.maximum(kept.statistics.variance - clean.statistics.variance, 0) * has_extreme_value
    outlier_indices = np.setdiff1d(measured.samples.sample_indices, kept.samples.sample_indices)
    return ScreenedSamples(clean, data, outlier_indices, extreme_values, extreme_variance)
