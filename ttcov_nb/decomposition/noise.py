"""The singular values that sampling noise produces, and the paper's effective dimensions."""

from collections.abc import Callable

import numpy as np
from scipy.special import expit

from ..linalg.kronecker import get_other_axes
from ..runtime import Array
from .train import TensorTrain

type Modes = tuple[int, ...]


def compute_effective_dimensions(compute_norm: Callable[[Modes], float]) -> tuple[float, float, float]:
    """Compute the paper's r_1, r_2 and r_3. ``compute_norm(modes)`` is the spectral norm of a partial trace."""
    subsets: tuple[Modes, ...] = ((), (0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2))
    norms = {modes: compute_norm(modes) for modes in subsets}

    def divide_norms(numerator: Modes, denominator: Modes) -> float:
        return norms[numerator] / norms[denominator] if norms[denominator] else 0.0

    return (
        max(divide_norms((0,), ()), divide_norms((0, 1), (1,))),
        max(divide_norms((1,), ()), divide_norms((1, 2), (2,))),
        max(divide_norms((2,), ()), divide_norms((0, 2), (0,)), divide_norms((0, 1, 2), (0, 1))),
    )


def _compute_log_transform(variances: Array, grid: Array) -> Array:
    """Compute ``log(sum(u v / (1 - u v)))`` at each u of ``grid``, with v the variances over their maximum."""
    log_ratios = np.log(variances[variances > 0] / variances.max())
    levels, counts = np.unique(np.round(log_ratios, 2), return_counts=True)
    products = np.outer(grid, np.exp(levels))
    return np.log(products / (1 - products) @ counts)


def compute_spectral_edge(rows: Array, columns: Array) -> float:
    """Compute the spectral norm of a large random matrix whose entry (i, j) has variance ``rows[i] * columns[j]``.

    Its square is the minimum of ``t / (u v)`` subject to
    ``t = sum(u rows / (1 - u rows)) = sum(v columns / (1 - v columns))``.
    """
    if not (rows.max(initial=0.0) > 0 and columns.max(initial=0.0) > 0):
        return 0.0
    grid = expit(np.linspace(-12, 9, 200))
    row_curve = _compute_log_transform(rows, grid)
    column_curve = _compute_log_transform(columns, grid)
    log_t = np.linspace(max(row_curve[0], column_curve[0]), min(row_curve[-1], column_curve[-1]), 400)
    log_u = np.interp(log_t, row_curve, np.log(grid))
    log_v = np.interp(log_t, column_curve, np.log(grid))
    return float(np.sqrt(np.exp(np.min(log_t - log_u - log_v)) * rows.max() * columns.max()))


def _compute_pair_eigenvalues(matrix: Array, is_complex: bool) -> Array:
    """Compute the eigenvalues of ``kron(matrix, matrix)`` on symmetric or Hermitian matrices, descending."""
    eigenvalues = np.maximum(np.linalg.eigvalsh(matrix), 0)
    products = np.outer(eigenvalues, eigenvalues)
    if not is_complex:
        products = products[np.triu_indices(len(eigenvalues))]
    return np.sort(products, axis=None)[::-1]


def compute_noise_levels(train: TensorTrain, covariance: TensorTrain, variance: float) -> tuple[float, float]:
    """Compute the largest singular value of pure noise in each outer unfolding, projected on the factors of ``train``.

    The samples are assumed Gaussian, with the separable part of ``covariance``; ``variance`` is 1 / n.
    Each mode's leading direction is excluded, because the leading component absorbs its noise.
    """
    marginals = [covariance.trace_modes(get_other_axes(mode)).to_dense() for mode in range(3)]
    trace = np.trace(marginals[0]).real
    if not trace > 0:
        return 0.0, 0.0
    first, middle, last = (marginal / trace for marginal in marginals)
    is_complex = np.iscomplexobj(train.W)
    entry_variance = variance if is_complex else 2 * variance

    def compute_level(marginal: Array, other_marginal: Array, other_factors: Array) -> float:
        row_variances = _compute_pair_eigenvalues(marginal, is_complex)
        if len(middle) == 1:  # The other mode's factors adapt to the noise, so projecting on them removes none.
            column_variances = _compute_pair_eigenvalues(other_marginal, is_complex)
        else:
            weighted_factors = other_marginal @ other_factors @ other_marginal
            factor_covariance = np.tensordot(weighted_factors, other_factors.conj(), ((1, 2), (1, 2)))
            factor_variances = np.maximum(np.linalg.eigvalsh(factor_covariance), 0)
            column_variances = np.outer(_compute_pair_eigenvalues(middle, is_complex), factor_variances).ravel()
        edge = compute_spectral_edge(row_variances[1:], np.sort(column_variances)[:-1])
        return float(entry_variance**0.5 * trace * edge)

    return compute_level(first, last, train.V), compute_level(last, first, train.U)
