"""Rules that select the ranks (J, K) without held-out samples, and the search that they share."""

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np

from ..data.samples import Samples
from ..linalg.eigen import compute_top_eigenpairs
from ..linalg.elementwise import square_magnitude
from ..runtime import Array, Ranks, Shape
from .backend import MomentBackend
from .hardtth import Subspaces, run_hardtth
from .noise import Modes, compute_effective_dimensions, compute_noise_levels
from .train import TensorTrain

_UNLIMITED_RANK = 10**9
_RANK_CAPS = (1, 2, 4, 8, 12, 18, 27, 64, 256, 1024, _UNLIMITED_RANK)
_FIRST_PACKED_CAP = 12
_FIRST_IMPLICIT_CAP = 4
_NOISE_RULE_STEP = 2


def clip_ranks(ranks: Ranks, shape: Shape) -> Ranks:
    """Clip ranks to (p*p, r*r), the most that the outer modes allow."""
    return min(ranks[0], shape[0] ** 2), min(ranks[1], shape[2] ** 2)


def find_lowest_ranks(is_sufficient: Array) -> Ranks:
    """Find the ranks with the smallest product among those whose entry [J - 1, K - 1] is true."""
    candidates = np.argwhere(is_sufficient) + 1
    J, K = candidates[np.argmin(candidates.prod(axis=1))]
    return int(J), int(K)


def select_best_truncation(gains: Array) -> Ranks:
    """Select the lowest ranks whose gain over ranks (1, 1) is within 0.1% of the largest."""
    best_gain = gains.max()
    tolerance = 1e-3 * (best_gain - gains[0, 0]) + 1e-13 * abs(gains[0, 0])
    return find_lowest_ranks(gains >= best_gain - tolerance)


def search_with_caps(select_within: Callable[[Ranks], Ranks], backend: MomentBackend, max_rank: int) -> Ranks:
    """Call ``select_within(caps)``, and raise the caps that its result reaches while the cost allows it."""

    def get_caps(left_index: int, right_index: int) -> Ranks:
        caps = (min(_RANK_CAPS[left_index], max_rank), min(_RANK_CAPS[right_index], max_rank))
        return clip_ranks(caps, backend.shape)

    packed_caps = clip_ranks((_FIRST_PACKED_CAP, _FIRST_PACKED_CAP), backend.shape)
    is_packed = backend.uses_packed(packed_caps, backend.config.search_iteration_count)
    index = _RANK_CAPS.index(_FIRST_PACKED_CAP if is_packed else _FIRST_IMPLICIT_CAP)
    while index > 0 and not backend.is_within_flop_limit(get_caps(index, index)):
        index -= 1

    indices = [index, index]
    caps = get_caps(*indices)
    while True:
        ranks = select_within(caps)
        for side in range(2):
            if ranks[side] >= caps[side]:
                indices[side] = min(indices[side] + 1, len(_RANK_CAPS) - 1)
        next_caps = get_caps(*indices)
        if next_caps == caps or not backend.is_within_flop_limit(next_caps):
            return ranks
        caps = next_caps


def _run_short_fit(backend: MomentBackend, ranks: Ranks) -> tuple[Subspaces, TensorTrain]:
    n_iter = backend.config.search_iteration_count
    moments = backend.select_moments(ranks, n_iter)
    subspaces = run_hardtth(moments, ranks, n_iter)
    return subspaces, moments.project(subspaces.left, subspaces.right)


def _count_values_above(spectrum: Array, threshold: float) -> int:
    """Count the singular values above both ``threshold`` and the rounding error; at least 1."""
    return max(1, int(np.count_nonzero(spectrum > max(threshold, 1e-10 * spectrum[0]))))


def select_ranks_by_tolerance(backend: MomentBackend, tolerance: float) -> Ranks:
    """Select the lowest ranks whose relative Frobenius distance from the sample covariance is within ``tolerance``."""
    required_norm = backend.select_moments((1, 1), 0).compute_squared_norm() * (1 - tolerance**2 - 1e-13)
    is_reached = False

    def select_within(caps: Ranks) -> Ranks:
        nonlocal is_reached
        _, train = _run_short_fit(backend, caps)
        squared_norms = square_magnitude(train.W).sum(axis=(2, 3)).cumsum(axis=0).cumsum(axis=1)
        is_reached = squared_norms[-1, -1] >= required_norm
        return find_lowest_ranks(squared_norms >= required_norm) if is_reached else caps

    ranks = search_with_caps(select_within, backend, _UNLIMITED_RANK)
    if not is_reached:
        raise ValueError(
            f"ranks={tolerance} is a relative error that needs ranks above {ranks}, which is too costly at this size. "
            "The error is measured against the sample covariance, noise included: raise the tolerance"
        )
    return ranks


def select_effective_ranks(backend: MomentBackend) -> Ranks:
    """Select the rounded exponential of the entropy of each unfolding's leading singular values."""
    max_rank = backend.config.max_auto_rank
    caps = clip_ranks((max_rank, max_rank), backend.shape)
    moments = backend.select_moments(caps, 0)

    def compute_effective_rank(mode: int, cap: int) -> int:
        values = np.sort(moments.compute_truncated_svd(mode, cap).get_kept_values())
        if not values.any():
            return 1
        fractions = values[values > 0] / values.sum()
        return round(float(np.exp(-fractions @ np.log(fractions))))

    return compute_effective_rank(0, caps[0]), compute_effective_rank(2, caps[1])


def select_ranks_above(
    backend: MomentBackend, left_threshold: float, compute_right_threshold: Callable[[int], float]
) -> Ranks:
    """Count the singular values above a threshold in the first two steps of Algorithm 1. The second depends on J."""

    def select_within(caps: Ranks) -> Ranks:
        moments = backend.select_moments(caps, 0)
        left = moments.compute_truncated_svd(0, caps[0])
        if not backend.uses_packed(caps, 0):  # A subset of the pairs inflates small values; one iteration corrects it.
            right = moments.compute_truncated_svd(2, caps[1], other=left)
            left = moments.compute_truncated_svd(0, caps[0], other=right, previous=left)
        J = min(caps[0], _count_values_above(left.get_spectrum(), left_threshold))
        right = moments.compute_truncated_svd(2, caps[1], other=moments.compute_truncated_svd(0, J))
        K = min(caps[1], _count_values_above(right.get_spectrum(), compute_right_threshold(J)))
        return J, K

    return search_with_caps(select_within, backend, _UNLIMITED_RANK)


def select_ranks_by_threshold(backend: MomentBackend, compute_norm: Callable[[Modes], float], n: float) -> Ranks:
    """Apply the paper's rule (13), with the third unfolding projected on the first J factors as in Algorithm 1."""
    delta = backend.config.threshold_delta
    r1_squared, r2_squared, r3_squared = np.square(compute_effective_dimensions(compute_norm))
    scale = backend.config.threshold_constant * compute_norm(()) / n**0.5
    return select_ranks_above(
        backend,
        scale * np.sqrt(r1_squared + r2_squared * r3_squared + np.log(6 / delta)),
        lambda J: scale * np.sqrt(J * r1_squared + J * r2_squared + r3_squared + np.log(48 / delta)),
    )


def select_ranks_by_noise_level(backend: MomentBackend, n: float) -> Ranks:
    """Raise the ranks while the next singular values exceed the noise level. With ``n=0``, estimate that level."""
    config = backend.config
    squared_norm = backend.select_moments((1, 1), 0).compute_squared_norm()
    caps = clip_ranks((config.max_auto_rank, config.max_auto_rank), backend.shape)
    ranks = (1, 1)
    while True:
        _, train = _run_short_fit(backend, ranks)
        if n:
            variance = 1 / n
        else:  # For Gaussian samples, E |S - Sigma|^2 = (tr(Sigma)^2 + |Sigma|^2) / n.
            residual = max(squared_norm - float(square_magnitude(train.W).sum()), 0.0)
            variance = residual / (float(train.diagonal().sum()) ** 2 + squared_norm + 1e-300)

        trial_ranks = clip_ranks((ranks[0] + _NOISE_RULE_STEP, ranks[1] + _NOISE_RULE_STEP), backend.shape)
        subspaces, trial_train = _run_short_fit(backend, trial_ranks)
        noise_levels = compute_noise_levels(trial_train, train, variance)
        next_ranks = []
        for basis, noise_level, rank, cap in zip((subspaces.left, subspaces.right), noise_levels, ranks, caps):
            count = _count_values_above(basis.get_spectrum(), config.noise_margin * noise_level)
            next_ranks.append(min(max(count, rank), rank + _NOISE_RULE_STEP, cap))
        if tuple(next_ranks) == ranks:
            return ranks
        ranks = (next_ranks[0], next_ranks[1])


def _apply_partial_trace(modes: Modes, vectors: Array, block: Array) -> Array:
    """Multiply ``vectors`` by the partial trace of a block's sum of outer products."""
    traced_first = np.moveaxis(block, [mode + 1 for mode in modes], range(1, len(modes) + 1))
    rows = traced_first.reshape(-1, vectors.shape[1])
    return vectors @ rows.conj().T @ rows


def compute_traced_norm(samples: Samples, modes: Modes) -> float:
    """Compute the spectral norm of the partial trace of the sample covariance over ``modes``."""
    size = prod(length for mode, length in enumerate(samples.shape) if mode not in modes)

    def apply(vectors: Array) -> Array:
        return samples.sum_blocks(partial(_apply_partial_trace, modes, vectors))

    eigenvalues, _ = compute_top_eigenpairs(apply, size, 1, 1e-4)
    return float(eigenvalues[0] / samples.divisor)
