"""Fit a record, and compute the conditional means, variances and draws of its gaps, on arrays (n, p, q, r)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, log
from typing import Any
from uuid import uuid4

import numpy as np
from scipy.special import ndtri, stdtrit
lazy import dask.array

from ..config import Config
from ..covariance.whitening import Whitening
from ..data.samples import Samples, is_dask_array
from ..data.statistics import SampleMetadata
from ..estimation.default.completion import RecordFit, form_mean_regressors
from ..estimation.default.extreme_values import mask_block
from ..estimation.default.outliers import Exclusions, screen_samples
from ..estimation.default.training import TrainingData
from ..estimation.measurement import measure_samples, take_covering_subset
from ..estimation.missing.record import RecordConditional, RecordModel, Timeline
from ..estimation.missing.relations import impose_relations
from ..estimation.separable.flip_flop import has_several_modes
from ..linalg.elementwise import square_magnitude, to_double
from ..linalg.random import draw_gaussian
from ..runtime import Array
from ..runtime.blas import limit_blas_threads
from ..runtime.progress import report_progress
from ..runtime.threads import disable_thread_pool, split_range

_NOISE_CHUNK_VALUES = 2**16

type BlockFunction = Callable[[Array, slice], Array]  # (the values at some times, those times) -> fields like them


def _count_effective_observations(is_observed: Array, times: Array, autocorrelation: float) -> Array:
    """For each cell, the number of independent values that would determine the mean of an AR(1) series as well."""
    observed_times = np.where(is_observed, times[:, None, None, None], np.nan)
    steps = observed_times[1:] - np.fmax.accumulate(observed_times)[:-1]
    correlations = max(autocorrelation, 0) ** steps
    return 1 + np.nansum((1 - correlations) / (1 + correlations), axis=0)


@dataclass(frozen=True, eq=False)
class RecordFiller:
    """The distribution of the gaps of a record, whose times increase.

    Attributes
    ----------
    values : NumPy or dask array (n, p, q, r)
    model, timeline
        The timeline has every time, the empty ones included.
    exclusions : Exclusions
        These values count as gaps in the conditioning.
    whitening : Whitening
        The separable fit, for its relations among labels.
    offset_weights, offset_variances : ndarray (p, q, r)
        A cell's error is a mixture: this weight goes to a constant offset of this variance.
    """

    values: Any
    model: RecordModel
    timeline: Timeline
    exclusions: Exclusions
    whitening: Whitening
    offset_weights: Array
    offset_variances: Array
    config: Config

    def _map_blocks(self, function: BlockFunction, dtype: Any) -> Any:
        """Apply ``function`` to the whole record or, if that is too large, to overlapping blocks. dask stays lazy."""
        time_count = len(self.values)
        spans = [slice(0, time_count)]
        overlap = 0
        if self.values.size > self.config.max_materialized_values:
            autocorrelation = max(np.abs(self.model.autocorrelations).max(), self.config.block_edge_correlation)
            overlap = ceil(log(self.config.block_edge_correlation) / log(autocorrelation))
            spans = split_range(time_count, max(self.config.fill_block_values // self.model.means.size, 2 * overlap))

        is_lazy = is_dask_array(self.values)
        # As a task of its own, the function and its model are sent to each worker once.
        shared_function = dask.delayed(function, f"ttcov-fill-{uuid4().hex}", traverse=False) if is_lazy else None
        blocks = []
        for span in spans:
            extended = slice(max(span.start - overlap, 0), min(span.stop + overlap, time_count))
            if is_lazy:
                task = dask.delayed(_apply_in_task)(shared_function, extended, span, self.values[extended])
                blocks.append(dask.array.from_delayed(task, self.values[span].shape, dtype))
            else:
                blocks.append(_apply_to_block(function, extended, span, self.values[extended]))
                report_progress("Filling", span.stop / time_count)
        return np.concatenate(blocks)

    def _create_conditional(self, values: Array, times: slice) -> tuple[RecordConditional, Array]:
        """The distribution of the gaps at these times, and the standardized values, with zeros at those gaps."""
        sample_indices = np.arange(times.start, times.stop)
        values = mask_block(self.exclusions.extreme_values, values, sample_indices)
        values[np.isin(sample_indices, self.exclusions.outlier_indices)] = np.nan
        timeline = self.timeline.take(times)
        if len(values) < len(self.timeline.times):  # The means of a long record count as exact.
            timeline = timeline._replace(regressors=timeline.regressors[:, :0])
        standardized = self.model.standardize(values, timeline.classes)
        return RecordConditional(self.model, timeline, np.isnan(standardized), self.config), np.nan_to_num(standardized)

    def _compute_outlier_scales(self, values: Array, times: slice) -> Array:
        """A factor for each time's errors. An excluded sample may be real, and its gaps as large as its values."""
        is_outlier = np.isin(np.arange(times.start, times.stop), self.exclusions.outlier_indices)
        standardized = self.model.standardize(values[is_outlier], self.timeline.classes[times][is_outlier])
        scales = np.ones((len(values), 1, 1, 1))
        scales[is_outlier, 0, 0, 0] = np.sqrt(np.nanmean(standardized.astype(float) ** 2, axis=1)).clip(1)
        return scales

    def _draw_noise(self, seed: Sequence[int], times: slice, width: int) -> Array:
        """White noise that depends on the times alone, so that overlapping blocks agree."""
        length = max(1, _NOISE_CHUNK_VALUES // width)
        chunks = range(times.start // length, ceil(times.stop / length))
        rngs = (np.random.default_rng((*seed, chunk)) for chunk in chunks)
        noise = np.concatenate([rng.standard_normal((length, width), self.model.dtype) for rng in rngs])
        return noise[times.start % length :][: times.stop - times.start]

    def _compute_block_means(self, values: Array, times: slice) -> Array:
        conditional, standardized = self._create_conditional(values, times)
        deviations = self.model.to_fields(conditional.compute_mean(standardized, self.config.record_mean_tolerance))
        is_gap = self.model.to_fields(conditional.is_gap) != 0
        deviations[:, np.isnan(self.model.means[0])] = np.nan
        return self.model.means + impose_relations(deviations, is_gap, self.whitening)

    def _compute_block_variances(self, seed: int, values: Array, times: slice) -> Array:
        conditional, _ = self._create_conditional(values, times)
        width = conditional.is_gap.shape[1]
        variances = conditional.estimate_variances(lambda index: self._draw_noise((seed, 0, index), times, width))
        fields = square_magnitude(self.model.to_fields(np.sqrt(variances)))
        fields = (1 - self.offset_weights) * fields + self.offset_weights * self.offset_variances
        return fields * self._compute_outlier_scales(values, times) ** 2

    def _draw_block_errors(self, seed: int, values: Array, times: slice) -> Array:
        conditional, _ = self._create_conditional(values, times)
        noise = self._draw_noise((seed, 1), times, conditional.is_gap.shape[1])
        errors = self.model.to_fields(conditional.draw_error(noise))
        is_gap = errors != 0
        offsets = draw_gaussian(np.random.default_rng(seed), self.offset_weights.shape, errors.dtype)
        errors = (
            np.sqrt(1 - self.offset_weights) * errors + np.sqrt(self.offset_weights * self.offset_variances) * offsets
        )
        return impose_relations(errors * is_gap, is_gap, self.whitening) * self._compute_outlier_scales(values, times)

    def _copy_without_values(self) -> RecordFiller:
        """A copy without the record, which dask can send to its workers."""
        return replace(self, values=None)

    def compute_means(self) -> Any:
        """The conditional means. Like the other results, they are meaningful only at the gaps."""
        return self._map_blocks(self._copy_without_values()._compute_block_means, self.model.means.dtype)

    def compute_variances(self, seed: int) -> Any:
        return self._map_blocks(partial(self._copy_without_values()._compute_block_variances, seed), float)

    def draw_errors(self, seed: int) -> Any:
        """One draw of the record less its conditional means."""
        return self._map_blocks(partial(self._copy_without_values()._draw_block_errors, seed), self.model.means.dtype)


def _apply_to_block(function: BlockFunction, extended: slice, span: slice, values: Array) -> Array:
    with limit_blas_threads():
        return function(to_double(values), extended)[span.start - extended.start : span.stop - extended.start]


def _apply_in_task(function: BlockFunction, extended: slice, span: slice, values: Array) -> Array:
    with disable_thread_pool():
        return _apply_to_block(function, extended, span, values)


def _compute_offset_mixture(screened: TrainingData, times: Array, autocorrelation: float) -> tuple[Array, Array]:
    """The weights and variances that widen the errors of rarely observed cells.

    In a fit of one mode, a cell's variance and regression rest on its own k observations alone. The weight
    ``3 / (k + 2)``, less that of the median cell, goes to Student's prediction interval from those observations.
    """
    statistics = screened.statistics
    if has_several_modes(screened.separable):
        return np.zeros(statistics.shape), np.zeros(statistics.shape)
    subset = take_covering_subset(screened.samples, statistics)
    counts = _count_effective_observations(~np.isnan(subset.source), times[subset.sample_indices], autocorrelation)
    weights = 3 / (counts + 2)
    quantile_ratios = stdtrit(np.maximum(counts - 1, 2), 0.975) / ndtri(0.975)
    mean_squares = statistics.variance * (1 - 1 / np.maximum(statistics.count, 1))
    variances = mean_squares * (counts + 1) / np.maximum(counts - 1, 0.5) * quantile_ratios**2
    return np.maximum(weights - np.median(weights[statistics.support]), 0), variances


def fit_record(values: Any, times: Array, seed: int, config: Config) -> RecordFiller:
    """Fit a record at increasing ``times``, in units of their typical step."""
    samples = Samples.from_array(values, config=config)
    metadata = SampleMetadata.create_uniform(len(samples), center=True)
    screened, exclusions = screen_samples(measure_samples(samples, metadata), True, config)
    record_fit = RecordFit(screened, times)
    completion = record_fit.run_rounds(config.fill_rounds, None, np.random.default_rng(seed))

    # A few equal values, such as two dry days, do not show that a cell is constant.
    statistics = screened.statistics
    is_undetermined = ~statistics.support & (statistics.count < min(config.min_constant_count, len(times) / 2))
    model = replace(record_fit.model, means=np.where(is_undetermined, np.nan, record_fit.model.means))

    # A time that was not fitted takes the factor of the next one that was.
    fitted = record_fit.timeline
    folds = fitted.folds[np.searchsorted(fitted.times, times).clip(max=len(fitted.times) - 1)]
    timeline = Timeline(times, folds, metadata.classes, form_mean_regressors(screened, np.arange(len(times))))
    offset_mixture = _compute_offset_mixture(screened, times, model.autocorrelations[0])
    return RecordFiller(values, model, timeline, exclusions, completion.training.separable, *offset_mixture, config)
