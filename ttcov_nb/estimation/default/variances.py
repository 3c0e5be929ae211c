"""Keep variances near the sample's. Cells are rescaled, so a positive semidefinite matrix stays so."""

import numpy as np
from scipy.special import gammaincinv

from ...config import Config
from ...covariance.covariance import DefiniteCovariance
from ...covariance.whitening import Whitening
from ...data.statistics import CellStatistics
from ...runtime import Array


def compute_variance_bounds(statistics: CellStatistics, variance_inflation: float, config: Config) -> Array:
    """The lower and upper ends (2, p, q, r) of a chi-squared confidence interval for each cell's variance."""
    effective_dof = statistics.divisor * statistics.count / statistics.n_samples / variance_inflation
    min_dof = np.clip(1.5 * statistics.count - 1, 1, config.min_interval_dof)
    dofs, indices = np.unique(np.maximum(effective_dof, min_dof), return_inverse=True)
    probabilities = [[1 - config.variance_tail], [config.variance_tail]]
    ratios = dofs / 2 / gammaincinv(dofs / 2, probabilities)
    return statistics.variance * ratios[:, indices.reshape(statistics.shape)]


def compute_clipping_scales(variance: Array, lower: Array, upper: Array, whitening: Whitening) -> Array:
    """The cell scales that clip ``variance`` to [lower, upper]. Labels in a linear relation share their scale."""
    varies = (variance > 0) & (upper > 0)
    ratios = np.divide(np.clip(variance, lower, upper), variance, out=np.ones(variance.shape), where=varies)
    return np.exp(whitening.average_related_labels(np.log(ratios), varies) / 2)


def clip_variances(covariance: DefiniteCovariance, bounds: Array) -> DefiniteCovariance:
    """Rescale each cell whose variance lies outside its ``bounds``."""
    lower, upper = bounds
    return covariance.rescale(compute_clipping_scales(covariance.diagonal, lower, upper, covariance.whitening))
