"""From measured samples to what the default estimator's terms are fitted to."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy.special import gammaincinv

from ...config import Config
from ...covariance.whitening import Whitening
from ...data.samples import Samples
from ...data.statistics import CellStatistics
from ...kernels.products import mode_gram
from ...linalg.elementwise import invert_nonzero, square_magnitude
from ...runtime import Array
from ..measurement import MeasuredSamples
from ..separable.flip_flop import compute_shrinkage, rescale_to_trace, run_flip_flop
from ..separable.imputation import impute_samples
from ..separable.scaling import standardize_samples, whiten_samples
from .downweighting import compute_ar1_inflation, compute_mean_squares, compute_sample_scales, divide_by_std
from .regressors import compute_dof_ratio
from .tapers import LabelGraph, fit_label_graphs, fit_tapers


@dataclass(frozen=True, eq=False)
class TrainingData:
    """Complete rows, and what is estimated from them before any hyperparameter is known."""

    samples: Samples  # in data units, with NaN at missing values
    statistics: CellStatistics  # of their observed values, at the degrees of freedom that the regressors leave
    regressors: Array  # as `find_regressors` returns them
    robust: bool
    rows: Samples  # centered, completed, weighted and downweighted
    row_variance: Array
    sample_scales: Array  # what downweighting divided each sample by; at least 1
    variance_correction: float  # what the rows' variance was then multiplied by, to restore the median cell's
    variance_bounds: Array
    separable: Whitening
    squared_distances: Array  # each sample's squared Mahalanobis distance per cell, under the separable fit
    config: Config
    is_drawn: Array | None = None  # which values of the samples are draws at gaps

    @cached_property
    def label_correlations(self) -> list[Array]:
        """For each mode, the magnitudes of its labels' correlations. A label without variance has a zero row."""
        inverse_std = invert_nonzero(np.sqrt(self.row_variance)) * self.statistics.support
        normalized = standardize_samples(self.rows.take_subset(), inverse_std, self.config)
        correlations = []
        for mode in range(3):
            gram = np.abs(normalized.sum_blocks(partial(mode_gram, mode=mode))).astype(float)
            inverse_norms = invert_nonzero(np.sqrt(gram.diagonal()))
            correlations.append(gram * np.outer(inverse_norms, inverse_norms))
        return correlations

    @cached_property
    def label_graphs(self) -> list[LabelGraph | None]:
        return fit_label_graphs(self.label_correlations, self.separable, self.config)

    @cached_property
    def tapers(self) -> dict[str, tuple[Array, ...]]:
        return fit_tapers(self.label_graphs, self.statistics.shape, self.config)


def _compute_variance_inflation(standardized: Array) -> float:
    """How much heavy tails and persistence raise the variance of a sample variance."""
    squares = square_magnitude(standardized)
    kurtosis = np.vdot(squares, squares) * squares.size / squares.sum(dtype=float) ** 2
    return float(max(1.0, (kurtosis - 1) / 2)) * compute_ar1_inflation(standardized)


def _compute_variance_bounds(statistics: CellStatistics, variance_inflation: float, config: Config) -> Array:
    """The lower and upper ends (2, p, q, r) of a chi-squared confidence interval for each cell's variance."""
    effective_dof = statistics.divisor * statistics.count / statistics.n_samples / variance_inflation
    min_dof = np.clip(1.5 * statistics.count - 1, 1, config.min_interval_dof)
    dofs, indices = np.unique(np.maximum(effective_dof, min_dof), return_inverse=True)
    probabilities = [[1 - config.variance_tail], [config.variance_tail]]
    ratios = dofs / 2 / gammaincinv(dofs / 2, probabilities)
    return statistics.variance * ratios[:, indices.reshape(statistics.shape)]


def create_training_data(measured: MeasuredSamples, regressors: Array, robust: bool, config: Config) -> TrainingData:
    """Center and complete the samples, and fit a Kronecker product. If ``robust``, scale down the large ones."""
    samples = measured.samples
    weights = measured.statistics.metadata.get_weights(samples)
    squared_distances = np.ones(len(samples))
    sample_scales = np.ones(len(samples))
    if robust:  # There is no separable fit yet, so the first scales ignore correlations.
        normalized = divide_by_std(measured.statistics.center_samples(samples), measured.statistics)
        sample_scales = compute_sample_scales(normalized, compute_mean_squares(normalized), weights, config)

    settings = config.get_default_imputation(samples.source.size)
    deviations, statistics, separable = impute_samples(measured, sample_scales, settings, config)
    standardized = standardize_samples(deviations, separable.inverse_scales, config)
    shrinkage = compute_shrinkage(separable, statistics, config)
    subset = statistics.weight_samples(standardized.scale_rows(1 / sample_scales)).take_subset()
    separable = run_flip_flop(
        subset, separable, shrinkage, config.mode_neighbor_count, config.preprocessing_rtol, config
    )
    if robust:
        whitened = whiten_samples(standardized, separable)
        squared_distances = compute_mean_squares(whitened)
        sample_scales = compute_sample_scales(whitened, squared_distances, weights, config)

    # Downweighting lowers the variances, so a common factor restores that of the median cell.
    weight_table = samples.scatter_by_sample(np.column_stack([weights, weights / sample_scales**2]))
    original_sums, downweighted_sums = deviations.reduce_blocks(
        lambda block, sample_indices: np.tensordot(weight_table[sample_indices].T, square_magnitude(block), 1)
    )
    varies = statistics.support & (downweighted_sums > 0)
    correction = float(np.median(original_sums[varies] / downweighted_sums[varies]))

    dof_ratio = compute_dof_ratio(regressors, samples.sample_indices, statistics.metadata)
    statistics = replace(statistics, variance=statistics.variance / dof_ratio, divisor=statistics.divisor * dof_ratio)
    variance_inflation = _compute_variance_inflation(standardized.take_subset().source)
    return TrainingData(
        samples=samples,
        statistics=statistics,
        regressors=regressors,
        robust=robust,
        rows=statistics.weight_samples(deviations.scale_rows(correction**0.5 / sample_scales)),
        row_variance=correction * downweighted_sums / statistics.divisor,
        sample_scales=sample_scales,
        variance_correction=correction,
        variance_bounds=_compute_variance_bounds(statistics, variance_inflation, config),
        separable=rescale_to_trace(separable, separable.spectrum.sum() * correction / dof_ratio),
        squared_distances=squared_distances,
        config=config,
    )
