"""The sizes of samples, and the factors that scale down those that would dominate the others."""

import numpy as np
from scipy.special import gammaincinv

from ...config import Config
from ...data.samples import Samples
from ...data.statistics import CellStatistics
from ...linalg.dense import compute_gram
from ...linalg.elementwise import invert_nonzero, square_magnitude
from ...runtime import Array

_MIN_RELATIVE_SIZE = 1e-24  # Below this, a mean square is rounding error.
_MAX_SQUARED_AUTOCORRELATION = 0.9


def compute_distinct_quantile(sizes: Array, weights: Array, quantile: float = 0.5) -> float:
    """A weighted quantile of a size of each sample. Identical samples, such as dry days, count once.

    A sample without deviation, such as the only one of its class, does not count.
    """
    has_deviation = sizes >= _MIN_RELATIVE_SIZE * sizes.max()
    log_sizes, indices = np.unique(np.log(sizes[has_deviation] + 1e-300).round(6), return_index=True)
    distinct_weights = weights[has_deviation][indices]
    # For equal weights these nodes are those of np.quantile's linear interpolation.
    nodes = np.cumsum(distinct_weights) - distinct_weights / 2
    return float(np.exp(np.interp(nodes[0] + quantile * (nodes[-1] - nodes[0]), nodes, log_sizes)))


def compute_mean_squares(samples: Samples) -> Array:
    """Each sample's mean square, over its observed values."""

    def measure_block(block: Array) -> Array:
        squares = square_magnitude(block).reshape(len(block), -1)
        sums = squares.sum(axis=1, dtype=float)
        if not np.isnan(sums).any():
            return sums / squares.shape[1]
        return np.nansum(squares, axis=1, dtype=float) / np.maximum(np.sum(~np.isnan(squares), axis=1), 1)

    return samples.measure_rows(measure_block)


def compute_sample_scales(samples: Samples, mean_squares: Array, weights: Array, config: Config) -> Array:
    """Divisors that limit the ``mean_squares`` to the `downweighting_quantile` of Gaussian ones with their median.

    Those are about chi-squared. Their degrees of freedom are the inverse of the mean squared cosine between samples.
    """
    count = min(len(samples), config.max_compared_samples, max(4, config.max_compared_values // samples.cell_count))
    compared = samples.take(np.linspace(0, len(samples) - 1, count).astype(int))
    gram = compute_gram(np.nan_to_num(compared.to_array().reshape(count, -1)))
    inverse_norms = invert_nonzero(gram.diagonal().real)
    squared_cosines = (square_magnitude(gram) * inverse_norms * inverse_norms[:, None])[np.triu_indices(count, 1)]
    dof = 1 / max(np.mean(squared_cosines), 1 / samples.cell_count)
    gamma_shape = dof if samples.is_complex else dof / 2
    quantile_ratio = gammaincinv(gamma_shape, config.downweighting_quantile) / gammaincinv(gamma_shape, 0.5)
    limit = compute_distinct_quantile(mean_squares, weights) * quantile_ratio
    return np.sqrt(np.maximum(1, mean_squares / limit))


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
