"""Fill masks and gaps with conditional draws from a separable fit, so that later steps see complete samples."""

from dataclasses import replace
from math import ceil, log
from typing import NamedTuple

import numpy as np

from ...config import Config
from ...config.fit import ImputationSettings
from ...covariance.whitening import Whitening
from ...data.samples import Samples, is_dask_array
from ...data.statistics import CellStatistics
from ...linalg.elementwise import square_magnitude, to_single
from ...linalg.random import draw_gaussian
from ...runtime import Array
from ..measurement import MeasuredSamples, take_covering_subset
from .flip_flop import compute_shrinkage, run_flip_flop_sweep
from .initialization import initialize_whitening
from .sampler import MissingValueSampler
from .scaling import fit_cell_scales, whiten_samples
from .spectral import fit_nugget


class ImputedSamples(NamedTuple):
    deviations: Samples  # centered and unweighted, in data units, without NaN
    statistics: CellStatistics  # with the EM estimate of the means
    whitening: Whitening  # the separable fit that filled them; only a start for one, if nothing was missing


def draw_missing_values(
    deviations: Samples, whitening: Whitening, support: Array, sample_scales: Array, settings: ImputationSettings
) -> Samples:
    """Centered samples with seeded draws at their gaps and outside the ``support``, scaled by ``sample_scales``."""
    sampler = MissingValueSampler(whitening, ~support, settings)
    all_indices = deviations.sample_indices

    def fill_block(block: Array, sample_indices: Array) -> Array:
        row_indices = np.searchsorted(all_indices, sample_indices)
        scales = sample_scales[row_indices, None, None, None]
        missing = np.isnan(block) | ~support
        known = np.where(missing, 0.0, block) * whitening.inverse_scales / scales
        if settings.uses_single_precision:
            known = to_single(known)
        # One seed per sample makes its draw independent of the blocking.
        noise = np.array([draw_gaussian(np.random.default_rng(row), support.shape, known.dtype) for row in row_indices])
        drawn = sampler.redraw(known, missing, noise, settings.cold_start_solver)
        return np.where(missing, drawn * scales * whitening.scales, block)

    return deviations.map(fill_block)


def _redraw_rows(
    standardized: Samples,
    missing: Array,
    sampler: MissingValueSampler,
    seed: int,
    solver: tuple[int, float],
    settings: ImputationSettings,
) -> Array:
    def redraw_block(block: Array, sample_indices: Array) -> Array:
        row_indices = np.searchsorted(standardized.sample_indices, sample_indices)
        noise = draw_gaussian(np.random.default_rng((seed, row_indices[0])), block.shape, block.dtype)
        return sampler.redraw(block, missing[row_indices], noise, solver)

    config = replace(standardized.config, block_values=standardized.config.block_values * settings.block_ratio)
    return replace(standardized, config=config).map(redraw_block).to_array()


def _run_stochastic_em(
    subset: Samples,
    statistics: CellStatistics,
    whitening: Whitening,
    scales: Array,
    round_count: int,
    settings: ImputationSettings,
    config: Config,
) -> tuple[Array, Array, Whitening]:
    """Alternate between drawing the missing values, and refitting the means and the separable model.

    Returns the completed rows over their ``scales``, each class mean's change, both standardized, and the fit.
    """
    metadata = statistics.metadata
    missing = np.isnan(subset.source) | ~statistics.support
    rows = np.where(missing, 0.0, subset.source) * whitening.inverse_scales / scales
    if settings.uses_single_precision:
        rows = to_single(rows)
    weights = metadata.get_weights(subset)
    classes = metadata.classes[subset.sample_indices]
    class_weights = (classes == np.arange(len(statistics.means))[:, None]) * weights
    class_averaging = class_weights / np.maximum(class_weights.sum(axis=1, keepdims=True), 1e-300)
    divisor = statistics.divisor * len(subset) / statistics.n_samples
    mean_changes = np.zeros_like(statistics.means)

    # Gaps hide the finest scales, where a separable fit alone would extrapolate far too little variance.
    nugget = config.initial_nugget if statistics.n_gaps and not whitening.is_singular else 0.0
    if nugget:
        whitening = replace(whitening, spectral_scales=np.sqrt(1 + nugget / whitening.spectrum))

    for round_number in range(1, round_count + 1):
        sampler = MissingValueSampler(whitening, ~statistics.support, settings)
        solver = settings.solver if round_number < round_count else settings.final_solver
        rows = _redraw_rows(subset.replace_rows(rows), missing, sampler, round_number, solver, settings)
        if metadata.center:
            class_means = np.tensordot(class_averaging * scales.ravel(), rows, 1)
            rows -= (class_means if len(class_means) == 1 else class_means[classes]) / scales
            mean_changes += class_means
        weighted = replace(subset.replace_rows(rows).scale_rows(np.sqrt(weights)), divisor=divisor)
        shrinkage = compute_shrinkage(whitening, statistics, config)
        whitening = run_flip_flop_sweep(weighted, whitening.separable, shrinkage, settings.neighbor_count)
        if nugget:
            whitened = whiten_samples(weighted, whitening)
            sums_of_squares = whitened.sum_blocks(lambda block: square_magnitude(block).sum(axis=0))
            whitening, nugget = fit_nugget(whitening, sums_of_squares * whitening.spectrum / divisor, nugget)
    return rows, mean_changes, whitening


def impute_samples(
    measured: MeasuredSamples, sample_scales: Array, settings: ImputationSettings, config: Config
) -> ImputedSamples:
    """Center the samples, and complete them by stochastic EM (Celeux and Diebolt, 1985).

    ``sample_scales`` is each sample's standard deviation over the typical one.
    """
    samples = measured.samples
    statistics = measured.statistics
    if not statistics.support.any():
        raise ValueError("no cell varies from sample to sample, so there is no covariance to estimate")
    deviations = statistics.center_samples(samples)
    subset = take_covering_subset(deviations, statistics)
    subset_fraction = len(subset) / len(samples)
    whitening = initialize_whitening(subset, statistics, config)
    whitening = fit_cell_scales(whitening, statistics.variance, statistics.count, power=0.0)

    varies = whitening.nonzero_variance_mask
    missing_fraction = 1 - statistics.observed_fraction * statistics.support.sum() / varies.sum()
    if not missing_fraction:
        complete = subset if subset_fraction == 1 else deviations
        if not varies.all():
            complete = complete.map(lambda block, _: np.where(varies, block, 0))
        return ImputedSamples(complete, statistics, whitening)

    round_count = int(np.clip(ceil(log(settings.error_reduction) / log(missing_fraction)), *settings.round_range))
    scales = samples.scatter_by_sample(sample_scales)[subset.sample_indices, None, None, None]
    rows, mean_changes, whitening = _run_stochastic_em(
        subset, statistics, whitening, scales, round_count, settings, config
    )
    if subset_fraction < 1:
        # Subtract the subset's observed means, so that only the imputation's correction remains.
        observed_means = CellStatistics.from_samples(subset, statistics.metadata).means
        mean_changes -= np.nan_to_num(observed_means) * whitening.inverse_scales
    has_gaps = statistics.count < len(samples)
    statistics = statistics.shift_means(mean_changes * whitening.scales * has_gaps * subset_fraction)

    if subset_fraction == 1:
        return ImputedSamples(subset.replace_rows(rows * (scales * whitening.scales)), statistics, whitening.separable)
    deviations = statistics.center_samples(samples)
    complete = draw_missing_values(deviations, whitening, statistics.support, sample_scales, settings)
    if not is_dask_array(samples.source):
        complete = samples.replace_rows(complete.to_array())
    return ImputedSamples(complete, statistics, whitening.separable)
