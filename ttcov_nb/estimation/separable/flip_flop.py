"""The maximum-likelihood Kronecker product, by the flip-flop algorithm (Dutilleul, 1999), with shrinkage."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from ...config import Config
from ...covariance.separable_fit import compute_mean_eigenvalue, replace_eigenpairs, replace_modes
from ...covariance.whitening import Whitening
from ...data.samples import Samples
from ...data.statistics import CellStatistics
from ...kernels.products import mode_gram
from ...linalg.dense import complete_basis, compute_left_svd
from ...linalg.elementwise import conjugate_transpose, to_double
from ...linalg.kronecker import apply_kronecker
from ...linalg.vecchia import sparsify_precision
from ...runtime import Array

_BLOCK_VALUES = 2**17
_JITTER = 1e-12  # keeps the regressions of a singular mode finite


def compute_aspect_ratios(whitening: Whitening, statistics: CellStatistics) -> list[float]:
    """For each mode, its length over the number of fibers observed along it."""
    observed_fraction = statistics.observed_fraction * statistics.support.sum() / whitening.nonzero_variance_mask.sum()
    value_count = observed_fraction * statistics.divisor * prod(whitening.shape)
    return [length * length / value_count for length in whitening.shape]


def compute_shrinkage(whitening: Whitening, statistics: CellStatistics, config: Config) -> tuple[float, ...]:
    """A small shrinkage for every mode, which vanishes as its fibers grow in number."""
    ratios = [config.mode_shrinkage * ratio for ratio in compute_aspect_ratios(whitening, statistics)]
    return tuple(ratio / (1 + ratio) for ratio in ratios)


def shrink_to_diagonal(covariance: Array, shrinkage: float) -> Array:
    return (1 - shrinkage) * covariance + shrinkage * np.diag(covariance.diagonal())


def rescale_to_trace(whitening: Whitening, trace: float) -> Whitening:
    """Give the modes one common mean eigenvalue, at which their Kronecker product has this ``trace``."""
    mean = (trace / prod(whitening.shape)) ** (1 / 3)
    eigenvalues = tuple(values * (mean / compute_mean_eigenvalue(values)) for values in whitening.eigenvalues)
    return replace(whitening, eigenvalues=eigenvalues)


def _update_mode(
    standardized: Samples, whitening: Whitening, mode: int, shrinkage: float, neighbor_count: int | None
) -> Whitening:
    """Set one mode's covariance to the mean outer product of its fibers, after whitening the other modes."""
    other_inverse_roots = [None if index == mode else root for index, root in enumerate(whitening.inverse_roots)]

    def compute_block_gram(block: Array) -> Array:
        return to_double(mode_gram(apply_kronecker(other_inverse_roots, block), mode))

    # A block must have enough samples that its products cost more than adding up its result.
    gram = standardized.sum_blocks(compute_block_gram, max(_BLOCK_VALUES, 3 * max(standardized.shape) ** 2))
    fiber_count = standardized.divisor * prod(whitening.shape) / whitening.shape[mode]
    covariance = shrink_to_diagonal(
        gram * whitening.shape[mode] / (standardized.divisor * prod(whitening.shape)), shrinkage
    )
    has_few_fibers = fiber_count < standardized.config.min_dense_fibers_per_label * whitening.shape[mode]
    if neighbor_count is not None and has_few_fibers and has_several_modes(whitening):
        covariance = sparsify_precision(covariance, neighbor_count, _JITTER)
    return replace_modes(whitening, {mode: covariance})


def _fit_long_mode(standardized: Samples, whitening: Whitening, shrinkage: float) -> Whitening:
    """Fit the only mode, of m labels, to n < m samples in O(m^2 n) flops, by shrinking to a multiple of the identity.

    Standardized labels have about equal variances, so that is close to the diagonal. The eigenvectors are then the
    samples' singular vectors, and any basis of their complement.
    """
    varies = whitening.label_scales[1] > 0
    rows = to_double(standardized.to_array()[:, 0, varies, 0])
    vectors, singular_values = compute_left_svd(rows.T)
    eigenvectors = np.zeros((len(varies), len(vectors)), vectors.dtype)
    eigenvectors[varies] = complete_basis(vectors)

    outer_variance = whitening.eigenvalues[0][0] * whitening.eigenvalues[2][0]
    sample_eigenvalues = np.zeros(len(vectors))
    sample_eigenvalues[: len(rows)] = singular_values**2 / (standardized.divisor * outer_variance)
    eigenvalues = (1 - shrinkage) * sample_eigenvalues + shrinkage * sample_eigenvalues.mean()
    return replace_eigenpairs(whitening, {1: (eigenvalues, eigenvectors)})


def _compute_change(old: Whitening, new: Whitening) -> float:
    """The largest root-mean-square change of a mode's covariance, up to scale, where the new one is the identity."""
    changes = []
    for old_root, new_inverse_root in zip(old.roots, new.inverse_roots):
        relative_root = new_inverse_root @ old_root
        ratio = relative_root @ conjugate_transpose(relative_root)
        difference = ratio / compute_mean_eigenvalue(ratio.diagonal().real) - np.eye(len(ratio))
        changes.append(np.linalg.norm(difference) / len(ratio) ** 0.5)
    return float(max(changes))


def run_flip_flop_sweep(
    standardized: Samples, whitening: Whitening, shrinkage: Sequence[float], neighbor_count: int | None
) -> Whitening:
    """Refit each mode once, the shortest first.

    With ``neighbor_count`` and several modes, each label of a mode with few fibers depends directly on at most that
    many others. Its dense covariance would have more parameters than those fibers determine.
    """
    p, _, r = standardized.shape
    if p == r == 1 and len(standardized) < whitening.shape[1] and not whitening.is_singular:
        whitening = _fit_long_mode(standardized, whitening, shrinkage[1])
    else:
        modes = [mode for mode in range(3) if whitening.shape[mode] > 1] or [0]
        for mode in sorted(modes, key=whitening.shape.__getitem__):
            whitening = _update_mode(standardized, whitening, mode, shrinkage[mode], neighbor_count)
    return rescale_to_trace(whitening, prod(values.sum() for values in whitening.eigenvalues))


def run_flip_flop(
    standardized: Samples,
    start: Whitening,
    shrinkage: Sequence[float],
    neighbor_count: int | None,
    rtol: float,
    config: Config,
) -> Whitening:
    """Sweep until no mode changes by more than ``rtol``, or until the sweeps only exchange the labels' neighbors."""
    whitening = start
    previous_change = np.inf
    for _ in range(config.max_flip_flop_sweeps):
        previous = whitening
        whitening = run_flip_flop_sweep(standardized, previous, shrinkage, neighbor_count)
        change = _compute_change(previous, whitening) if has_several_modes(start) else 0.0
        if change < rtol or (neighbor_count is not None and change > previous_change - rtol / 10):
            break
        previous_change = change
    return whitening


def has_several_modes(whitening: Whitening) -> bool:
    """Whether at least two modes have a rank above 1. Otherwise there is no train, and nothing to alternate."""
    return sum(length > 1 for length in whitening.shape) > 1
