"""Condition many samples, each with its own gaps, under one small Gaussian. Shapes are not checked."""

import numpy as np
from numba import uint64

from ..runtime import Array
from .compilation import compile_kernel


@compile_kernel
def marginalize_gaps(precision: Array, missing: Array, gradient: Array, rows: Array, covariances: Array) -> float:
    """Write conditional means into the gaps of ``rows``, and add the gaps' conditional covariances to ``covariances``.

    With P the precision and g a row's gaps, that covariance is ``inv(P[g, g])``, and the mean is minus it times
    ``gradient[g]``, where ``gradient`` is P times the zero-filled row. Returns the sum of ``logdet(P[g, g])``, which is
    NaN if one of those is not positive definite to working precision.
    """
    logdet = 0.0
    for row_index in range(len(rows)):
        gaps = np.flatnonzero(missing[row_index])
        gap_count = len(gaps)
        if not gap_count:
            continue
        # The Cholesky factor of P[g, g] and its inverse, one row at a time.
        factor = np.zeros((gap_count, gap_count), precision.dtype)
        inverse = np.zeros((gap_count, gap_count), precision.dtype)
        for i in range(gap_count):
            factor_row = factor[i]
            for j in range(i + 1):
                previous_row = factor[j]
                entry = precision[gaps[i], gaps[j]]
                for k in range(uint64(j)):
                    entry -= factor_row[k] * np.conj(previous_row[k])
                factor_row[j] = entry / previous_row[j].real if j < i else np.sqrt(entry.real)
            pivot = factor_row[i].real
            inverse_row = inverse[i]
            inverse_row[i] = 1 / pivot
            for j in range(i):
                previous_row = inverse[j]
                multiplier = factor_row[j] / pivot
                for k in range(uint64(j + 1)):
                    inverse_row[k] -= multiplier * previous_row[k]
            logdet += 2 * np.log(pivot)
        covariance = np.conj(inverse).T @ inverse
        for i in range(gap_count):
            for j in range(gap_count):
                rows[row_index, gaps[i]] -= covariance[i, j] * gradient[row_index, gaps[j]]
                covariances[gaps[i], gaps[j]] += covariance[i, j]
    return logdet
