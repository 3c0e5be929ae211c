"""Spectral scales: the standard deviations along a separable fit's eigenvectors, over those that it predicts.

On smooth fields they span orders of magnitude, more than a short sum of Kronecker products can follow.
"""

from dataclasses import replace

import numpy as np

from ...covariance.whitening import Whitening
from ...data.samples import Samples
from ...linalg.dense import compute_left_svd
from ...linalg.elementwise import square_magnitude
from ...linalg.kronecker import apply_kronecker, form_outer_product, get_other_axes, unfold_batch
from ...linalg.tt_svd import contract_cores, decompose_tensor
from ...runtime import Array

# Truncating the variances to low ranks makes the term's entries cheap. It changes each by less than twice this
# fraction of the smallest, which keeps them positive, and typically by under 1% of itself.
_TRUNCATION_RTOL = 0.2
_NUGGET_SWEEPS = 6
_MIN_EIGENVALUE_RATIO = 1e-3  # A nugget fit leaves each mode at least this fraction of its eigenvalues.


def _find_signal_basis(tensor: Array, mode: int, noise_variance: float) -> Array:
    """The left singular vectors of an unfolding that lie above the Marchenko-Pastur edge."""
    matrix = unfold_batch(tensor[None], mode)
    vectors, singular_values = compute_left_svd(matrix)
    edge = noise_variance**0.5 * np.sqrt(matrix.shape).sum()
    return vectors[:, singular_values > edge]


def fit_spectral_scales(whitened: Samples, entry_variance: float) -> Array:
    """The root mean squares of whitened samples, with their logarithms smoothed by a truncated HOSVD.

    ``entry_variance`` is the sampling variance of an off-diagonal entry of their covariance.
    """
    sums_of_squares = whitened.sum_blocks(lambda block: square_magnitude(block).sum(axis=0, dtype=float))
    variances = (sums_of_squares + 1) / (whitened.divisor + 1)  # One pseudo-sample keeps the logarithms finite.
    log_variances = np.log(variances)
    log_variances -= log_variances.mean()
    bases = [_find_signal_basis(log_variances, mode, 2 * entry_variance) for mode in range(3)]
    smoothed = np.exp(apply_kronecker([basis @ basis.T for basis in bases], log_variances[None])[0])
    for mode in range(3):
        smoothed *= (variances / smoothed).mean(get_other_axes(mode), keepdims=True)
    return np.sqrt(contract_cores(decompose_tensor(smoothed, _TRUNCATION_RTOL * smoothed.min())))


def fit_nugget(whitening: Whitening, variances: Array, nugget: float) -> tuple[Whitening, float]:
    """Spectral scales that turn a separable fit into "separable plus white noise", and that noise's variance.

    ``variances`` are those along the fit's eigenvectors, and ``nugget`` is a first guess. Each update multiplies a
    parameter by the ratio of the two terms of the likelihood's gradient.
    """
    eigenvalues = [values.copy() for values in whitening.eigenvalues]
    for _ in range(_NUGGET_SWEEPS):
        for mode in range(3):
            signal = form_outer_product(eigenvalues)
            precision = 1 / (signal + nugget)
            data_term = variances * precision**2
            axes = get_other_axes(mode)
            eigenvalues[mode] *= np.sum(data_term * signal, axes) / np.sum(precision * signal, axes)
            eigenvalues[mode] = np.maximum(eigenvalues[mode], _MIN_EIGENVALUE_RATIO * whitening.eigenvalues[mode])
            nugget *= (data_term.sum() / precision.sum()) ** 0.5
    ratios = (form_outer_product(eigenvalues) + nugget) / form_outer_product(whitening.eigenvalues)
    return replace(whitening, spectral_scales=np.sqrt(ratios)), nugget
