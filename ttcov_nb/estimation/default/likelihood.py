"""The Gaussian likelihood of held-out samples on a box of cells, as a function of the terms' weights."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ...kernels.gaps import marginalize_gaps
from ...linalg.cholesky import Cholesky
from ...linalg.elementwise import square_magnitude
from ...runtime import Array
from ...runtime.threads import map_parallel

_CURVATURE_VALUES = 4096  # The curvature is averaged over about this many held-out values.


class Box(NamedTuple):
    """One fold's terms on some cells, and its held-out samples there, all in standardized units."""

    terms: Array  # (terms, cells, cells)
    test: Array  # (samples, cells), with NaN at gaps
    sample_scales: Array  # what downweighting divided each held-out sample by
    variance_bounds: Array  # (2, cells)
    log_scales: Array  # of the cells


class Objective(NamedTuple):
    """The deviance per value, which is twice the negative log-likelihood less its constant, and its derivatives."""

    deviance: float
    gradient: Array
    curvature: Array  # the average information (Gilmour, Thompson and Cullis, 1995)


class Score(NamedTuple):
    """Means over the held-out values. The distance and the coverage are those before downweighting."""

    value_count: int
    deviance: float
    distance: float  # the squared Mahalanobis distance
    coverage: float  # of each value's 95% interval, given the other values of its sample in the box


class _Solution(NamedTuple):
    logdet: float  # summed over the samples, each on its observed cells
    rows: Array  # the samples, with conditional means at their gaps
    solved: Array  # the precision times each row
    precision: Array
    summed_precision: Array  # of each sample's observed cells, padded with zeros


def get_squared_limit(is_complex: bool) -> float:
    """The 95% quantile of the squared magnitude of a standard Gaussian value."""
    return float(-np.log(0.05) if is_complex else ndtri(0.975) ** 2)


def _solve_box(matrix: Array, test: Array) -> _Solution:
    missing = np.isnan(test)
    rows = np.where(missing, 0.0, test).astype(matrix.dtype)
    factor = Cholesky(matrix)
    precision = factor.inverse
    logdet = len(rows) * factor.logdet
    summed_precision = len(rows) * precision
    if missing.any():
        gap_covariances = np.zeros_like(precision)
        logdet += marginalize_gaps(precision, missing, rows @ precision.T, rows, gap_covariances)
        summed_precision -= precision @ gap_covariances @ precision
    if not np.isfinite(logdet):
        raise np.linalg.LinAlgError("the precision of the gaps is not positive definite to working precision")
    return _Solution(logdet, rows, rows @ precision.T, precision, summed_precision)


def _evaluate_box(box: Box, weights: Array) -> Objective:
    """Sums over one box. For the precision P, a sample y and a term T, the gradient is ``tr(P T) - y.H P T P y``."""
    term_count, cell_count, _ = box.terms.shape
    solution = _solve_box(np.tensordot(weights, box.terms, 1), box.test)
    solved = solution.solved
    scale_logdet = 2 * np.sum(~np.isnan(box.test), axis=0) @ box.log_scales
    deviance = solution.logdet + scale_logdet + np.vdot(solved, solution.rows).real
    matrix_gradient = solution.summed_precision - solved.T @ solved.conj()
    gradient = (box.terms.reshape(term_count, -1) @ matrix_gradient.conj().ravel()).real

    subset = solved[:: ceil(solved.size / _CURVATURE_VALUES)]
    term_products = (subset.conj() @ box.terms).reshape(term_count, -1)
    solved_products = (term_products.reshape(-1, cell_count) @ solution.precision).reshape(term_count, -1)
    curvature = (solved_products @ term_products.conj().T).real * len(solved) / len(subset)
    return Objective(deviance, gradient, curvature)


def _score_box(box: Box, weights: Array) -> Score:
    """Sums over one box, after clipping the variances as the final estimate does."""
    matrix = np.tensordot(weights, box.terms, 1)
    variances = matrix.diagonal().real
    # Rescaling the matrix's cells is equivalent to rescaling the samples'.
    clipping_scales = np.sqrt(np.clip(variances, *box.variance_bounds) / variances)
    solution = _solve_box(matrix, box.test / clipping_scales)
    is_observed = ~np.isnan(box.test)
    observed_counts = is_observed.sum(axis=0)
    distances = np.vecdot(solution.solved, solution.rows).real
    deviance = solution.logdet + 2 * observed_counts @ (box.log_scales + np.log(clipping_scales)) + distances.sum()

    # A value's leave-one-out z-score is (P y)_i / sqrt(P_ii).
    mean_precisions = solution.summed_precision.diagonal().real / np.maximum(observed_counts, 1)
    squared_limit = get_squared_limit(np.iscomplexobj(matrix))
    is_covered = square_magnitude(solution.solved * box.sample_scales[:, None]) < squared_limit * mean_precisions
    return Score(
        int(observed_counts.sum()),
        deviance,
        distances @ box.sample_scales**2,
        int(np.count_nonzero(is_covered & is_observed)),
    )


def _count_values(boxes: Sequence[Box]) -> int:
    return sum(int(np.count_nonzero(~np.isnan(box.test))) for box in boxes)


def evaluate_objective(boxes: Sequence[Box], weights: Array) -> Objective:
    """The deviance is infinite where the weighted sum is singular to working precision."""
    try:
        parts = list(map_parallel(lambda box: _evaluate_box(box, weights), boxes))
    except np.linalg.LinAlgError:
        return Objective(np.inf, np.zeros(len(weights)), np.eye(len(weights)))
    deviance, gradient, curvature = (np.sum(values, axis=0) / _count_values(boxes) for values in zip(*parts))
    return Objective(float(deviance), gradient, curvature)


def compute_score(boxes: Sequence[Box], weights: Array) -> Score:
    """The score is NaN where the weighted sum is singular to working precision."""
    try:
        parts = list(map_parallel(lambda box: _score_box(box, weights), boxes))
    except np.linalg.LinAlgError:
        return Score(_count_values(boxes), np.nan, np.nan, np.nan)
    value_count, *sums = np.sum(parts, axis=0).tolist()
    return Score(int(value_count), *(total / value_count for total in sums))


def pool_scores(scores: Sequence[Score]) -> Score:
    """The score of all their values together."""
    value_counts = [score.value_count for score in scores]
    return Score(sum(value_counts), *np.average(scores, axis=0, weights=value_counts)[1:].tolist())
