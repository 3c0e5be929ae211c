"""Keep variances near the sample's. Cells are rescaled, so a positive semidefinite matrix stays so."""

import numpy as np

from ...covariance.covariance import DefiniteCovariance
from ...covariance.whitening import Whitening
from ...runtime import Array


def compute_clipping_scales(variance: Array, lower: Array, upper: Array, whitening: Whitening) -> Array:
    """The cell scales that clip ``variance`` to [lower, upper]. Labels in a linear relation share their scale."""
    varies = (variance > 0) & (upper > 0)
    ratios = np.divide(np.clip(variance, lower, upper), variance, out=np.ones(variance.shape), where=varies)
    return np.exp(whitening.average_related_labels(np.log(ratios), varies) / 2)


def clip_variances(covariance: DefiniteCovariance, bounds: Array) -> DefiniteCovariance:
    """Rescale each cell whose variance lies outside its ``bounds``."""
    lower, upper = bounds
    return covariance.rescale(compute_clipping_scales(covariance.diagonal, lower, upper, covariance.whitening))
