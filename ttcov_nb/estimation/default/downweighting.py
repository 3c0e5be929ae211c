"""Complete the samples, and scale down those that would dominate the others."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import gammaincinv

from ...config import Config
from ...covariance.whitening import Whitening
from ...data.samples import Samples
from ...data.statistics import CellStatistics
from ...linalg.dense import compute_gram
from ...linalg.elementwise import invert_nonzero, square_magnitude
from ...runtime import Array
from ..measurement import MeasuredSamples
from ..separable.flip_flop import compute_shrinkage, run_flip_flop
from ..separable.imputation import impute_samples
from ..separable.scaling import standardize_samples, whiten_samples

# The degrees of freedom of the radii are estimated from at most this many samples, and this many values.
_MAX_COMPARED_SAMPLES = 48
_MAX_COMPARED_VALUES = 2**22
_MIN_RELATIVE_RADIUS = 1e-24  # Below this, a squared radius is rounding error.
_MAX_SQUARED_AUTOCORRELATION = 0.9


@dataclass(frozen=True, eq=False)
class DownweightedSamples:
    """Complete samples that the terms can be fitted to."""

    rows: Samples  # centered, weighted and downweighted, in data units
    statistics: CellStatistics  # of the observed values, before downweighting
    variance: Array  # of the rows
    separable: Whitening
    squared_radii: Array  # each sample's squared Mahalanobis distance per cell, under the separable fit
    sample_scales: Array  # what each sample was divided by; at least 1
    variance_correction: float  # what the rows' variance was then multiplied by, to restore the median cell's
    variance_inflation: float  # the variance of a sample variance, over that for independent Gaussian samples


def compute_radius_quantile(squared_radii: Array, weights: Array, quantile: float = 0.5) -> float:
    """A weighted quantile of the distinct radii. Identical samples, such as dry days, count once.

    A sample without deviation, such as the only one of its class, does not count.
    """
    has_deviation = squared_radii >= _MIN_RELATIVE_RADIUS * squared_radii.max()
    log_radii, indices = np.unique(np.log(squared_radii[has_deviation] + 1e-300).round(6), return_index=True)
    distinct_weights = weights[has_deviation][indices]
    # For equal weights these sample_indices are those of np.quantile's linear interpolation.
    sample_indices = np.cumsum(distinct_weights) - distinct_weights / 2
    position = sample_indices[0] + quantile * (sample_indices[-1] - sample_indices[0])
    return float(np.exp(np.interp(position, sample_indices, log_radii)))


def compute_squared_radii(samples: Samples) -> Array:
    """Each sample's mean square, over its observed values."""

    def compute_mean_squares(block: Array) -> Array:
        squares = square_magnitude(block).reshape(len(block), -1)
        sums = squares.sum(axis=1, dtype=float)
        if not np.isnan(sums).any():
            return sums / squares.shape[1]
        return np.nansum(squares, axis=1, dtype=float) / np.maximum(np.sum(~np.isnan(squares), axis=1), 1)

    return samples.measure_rows(compute_mean_squares)


def compute_radius_limit(samples: Samples, squared_radii: Array, weights: Array, config: Config) -> float:
    """The `radius_quantile` of the squared radii of Gaussian samples with the median of ``squared_radii``.

    Those are about chi-squared. Their degrees of freedom are the inverse of the mean squared cosine between samples.
    """
    count = min(len(samples), _MAX_COMPARED_SAMPLES, max(4, _MAX_COMPARED_VALUES // samples.cell_count))
    compared = samples.take(np.linspace(0, len(samples) - 1, count).astype(int))
    gram = compute_gram(np.nan_to_num(compared.to_array().reshape(count, -1)))
    inverse_norms = invert_nonzero(gram.diagonal().real)
    squared_cosines = (square_magnitude(gram) * inverse_norms * inverse_norms[:, None])[np.triu_indices(count, 1)]
    dof = 1 / max(np.mean(squared_cosines), 1 / samples.cell_count)
    gamma_shape = dof if samples.is_complex else dof / 2
    quantile_ratio = gammaincinv(gamma_shape, config.radius_quantile) / gammaincinv(gamma_shape, 0.5)
    return compute_radius_quantile(squared_radii, weights) * quantile_ratio


def compute_sample_scales(squared_radii: Array, limit: float) -> Array:
    """The factors that samples must be divided by, for their ``squared_radii`` not to exceed ``limit``."""
    return np.sqrt(np.maximum(1, squared_radii / limit))


def divide_by_std(deviations: Samples, statistics: CellStatistics) -> Samples:
    """Centered samples over each cell's standard deviation, with NaN outside the support."""
    inverse_std = np.where(statistics.support, invert_nonzero(np.sqrt(statistics.variance)), np.nan)
    return deviations.map(lambda block, _: block * inverse_std)


def compute_ar1_inflation(rows: Array) -> float:
    """``(1 + a^2) / (1 - a^2)`` for the lag-1 autocorrelation a: how it raises the variance of a sample covariance."""
    squared_autocorrelation = min(
        abs(np.vdot(rows[1:], rows[:-1]) / np.vdot(rows, rows)) ** 2, _MAX_SQUARED_AUTOCORRELATION
    )
    return float((1 + squared_autocorrelation) / (1 - squared_autocorrelation))


def _compute_variance_inflation(standardized: Array) -> float:
    """How much heavy tails and persistence raise the variance of a sample variance."""
    squares = square_magnitude(standardized)
    kurtosis = np.vdot(squares, squares) * squares.size / squares.sum(dtype=float) ** 2
    return float(max(1.0, (kurtosis - 1) / 2)) * compute_ar1_inflation(standardized)


def downweight_samples(measured: MeasuredSamples, robust: bool, config: Config) -> DownweightedSamples:
    """Impute the samples. If ``robust``, scale each down to the radius limit, and restore the overall variance."""
    samples = measured.samples
    weights = measured.statistics.metadata.get_weights(samples)
    squared_radii = np.ones(len(samples))
    sample_scales = np.ones(len(samples))
    if robust:  # There is no separable fit yet, so the first radii ignore correlations.
        normalized = divide_by_std(measured.statistics.center_samples(samples), measured.statistics)
        squared_radii = compute_squared_radii(normalized)
        sample_scales = compute_sample_scales(
            squared_radii, compute_radius_limit(normalized, squared_radii, weights, config)
        )

    settings = config.get_default_imputation(samples.source.size)
    deviations, statistics, separable = impute_samples(measured, sample_scales, settings, config)
    standardized = standardize_samples(deviations, separable.inverse_scales, config)
    shrinkage = compute_shrinkage(separable, statistics, config)
    for _ in range(config.max_downweighting_rounds):
        subset = statistics.weight_samples(standardized.scale_rows(1 / sample_scales)).take_subset()
        separable = run_flip_flop(subset, separable, shrinkage, config.preprocessing_rtol, config)
        if not robust:
            break
        whitened = whiten_samples(standardized, separable)
        squared_radii = compute_squared_radii(whitened)
        previous_scales = sample_scales
        sample_scales = compute_sample_scales(
            squared_radii, compute_radius_limit(whitened, squared_radii, weights, config)
        )
        if np.max(sample_scales / previous_scales) < config.refit_scale_ratio:
            break

    weight_table = samples.scatter_by_sample(np.column_stack([weights, weights / sample_scales**2]))
    original_sums, downweighted_sums = deviations.reduce_blocks(
        lambda block, sample_indices: np.tensordot(weight_table[sample_indices].T, square_magnitude(block), 1)
    )
    varies = statistics.support & (downweighted_sums > 0)
    correction = float(np.median(original_sums[varies] / downweighted_sums[varies]))
    eigenvalues = tuple(values * correction ** (1 / 3) for values in separable.eigenvalues)
    return DownweightedSamples(
        rows=statistics.weight_samples(deviations.scale_rows(correction**0.5 / sample_scales)),
        statistics=statistics,
        variance=correction * downweighted_sums / statistics.divisor,
        separable=replace(separable, eigenvalues=eigenvalues),
        squared_radii=squared_radii,
        sample_scales=sample_scales,
        variance_correction=correction,
        variance_inflation=_compute_variance_inflation(standardized.take_subset().source),
    )
