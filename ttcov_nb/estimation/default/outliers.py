"""Exclude corrupt samples and extreme values. Large samples that correlate like the others are data, and stay."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ...config import Config
from ...runtime import Array
from ...runtime.progress import report_progress
from ..measurement import MeasuredSamples
from ..separable.imputation import draw_missing_values
from ..separable.scaling import standardize_samples, whiten_samples
from .downweighting import compute_distinct_quantile, compute_mean_squares
from .extreme_values import find_continuous_cells, find_extreme_values, mask_block
from .regressors import NO_REGRESSORS, find_regressors
from .training import TrainingData, create_training_data


class Exclusions(NamedTuple):
    """What the default estimator leaves out."""

    outlier_indices: Array
    extreme_values: Array  # as `find_extreme_values` returns them
    extreme_variance: Array  # what the extreme values add to their cells' variances


def _compute_relative_distances(training: TrainingData, config: Config) -> Array:
    """Each sample's squared distance over the median of its class, or of all samples if the class is small."""
    metadata = training.statistics.metadata
    weights = metadata.weights[training.rows.sample_indices]
    classes = metadata.classes[training.rows.sample_indices]
    medians = np.full(len(classes), compute_distinct_quantile(training.squared_distances, weights))
    for code in np.flatnonzero(np.bincount(classes) >= config.min_outlier_samples):
        is_member = classes == code
        medians[is_member] = compute_distinct_quantile(training.squared_distances[is_member], weights[is_member])
    return training.squared_distances / medians


def _is_norm_ratio_in_range(clean: MeasuredSamples, is_candidate: Array, config: Config) -> Array:
    """For each candidate, whether its whitened norm ratio lies in the range of the other samples'.

    That is the whitened over the standardized squared norm, so it depends on a sample's correlations and not on
    its size. The separable fit is to half of the other samples, so that the rest and the candidates are both held out.
    """
    regular_indices = np.flatnonzero(~is_candidate)
    is_training = np.zeros(len(is_candidate), bool)
    is_training[regular_indices[::2]] = True
    half = clean.take(is_training)
    if not half.statistics.support.any():
        return np.zeros(np.count_nonzero(is_candidate), bool)
    fit = create_training_data(half, NO_REGRESSORS, robust=False, config=config)

    held_out = fit.statistics.center_samples(clean.samples.take(~is_training))
    mean_squares = compute_mean_squares(standardize_samples(held_out, fit.separable.inverse_scales, config))
    sample_scales = np.sqrt(mean_squares + 1e-30)
    settings = config.get_default_imputation(clean.samples.source.size)
    complete = draw_missing_values(held_out, fit.separable, fit.statistics.support, sample_scales, settings)
    standardized = standardize_samples(complete.scale_rows(1 / sample_scales), fit.separable.inverse_scales, config)
    norm_ratios = compute_mean_squares(whiten_samples(standardized, fit.separable))

    candidates = norm_ratios[is_candidate[~is_training]]
    regular = norm_ratios[~is_candidate[~is_training]]
    return (candidates > regular.min() / config.norm_ratio_margin) & (
        candidates < regular.max() * config.norm_ratio_margin
    )


def _find_outliers(clean: MeasuredSamples, training: TrainingData, config: Config) -> Array:
    """A sample beyond the fence is an outlier if it is isolated, or if its correlations differ from the others'."""
    weights = training.statistics.metadata.weights[training.rows.sample_indices]
    squared_distances = _compute_relative_distances(training, config)
    quartile_ratio = compute_distinct_quantile(squared_distances, weights, 0.75) / compute_distinct_quantile(
        squared_distances, weights
    )
    log_fence = max(np.log(config.min_outlier_ratio), config.outlier_fence * np.log(quartile_ratio))
    is_candidate = np.log(squared_distances + 1e-300) > log_fence
    if not is_candidate.any() or np.count_nonzero(~is_candidate) < config.min_outlier_samples // 2:
        return np.zeros(len(squared_distances), bool)

    # A regime has several samples, even in a short record.
    regime_fraction = max(config.regime_fraction, 2 / (len(squared_distances) - 1))
    regime_distance = compute_distinct_quantile(squared_distances, weights, 1 - regime_fraction)
    is_outlier = is_candidate & (squared_distances > config.max_regime_ratio * regime_distance)
    if not np.array_equal(is_outlier, is_candidate):
        is_outlier[is_candidate] |= ~_is_norm_ratio_in_range(clean, is_candidate, config)
    return is_outlier


def screen_samples(measured: MeasuredSamples, robust: bool, config: Config) -> tuple[TrainingData, Exclusions]:
    """Remove outliers and mask extreme values until there are no more, and prepare the other values for the fit."""
    report_progress("Preprocessing the samples", 0.05)
    regressors = find_regressors(measured, config)
    metadata = measured.statistics.metadata
    is_continuous = find_continuous_cells(measured) if robust else np.zeros(measured.statistics.shape, bool)
    kept = measured
    while True:
        extreme_values = find_extreme_values(kept, is_continuous, config)
        clean = kept
        if len(extreme_values):
            clean = MeasuredSamples.from_samples(kept.samples.map(partial(mask_block, extreme_values)), metadata)
        training = create_training_data(clean, regressors, robust, config)

        cell_count = kept.statistics.support.sum()
        if len(kept.samples) < config.min_outlier_samples or is_continuous.sum() <= cell_count / 2:
            break
        is_outlier = _find_outliers(clean, training, config)
        if not is_outlier.any():
            break
        remaining = kept.take(~is_outlier)
        if remaining.statistics.divisor <= 0 or remaining.statistics.support.sum() <= cell_count / 2:
            break
        kept = remaining

    has_extreme_value = kept.statistics.count > clean.statistics.count
    extreme_variance = np.maximum(kept.statistics.variance - clean.statistics.variance, 0) * has_extreme_value
    outlier_indices = np.setdiff1d(measured.samples.sample_indices, kept.samples.sample_indices)
    return training, Exclusions(outlier_indices, extreme_values, extreme_variance)
