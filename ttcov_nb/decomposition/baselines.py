"""The paper's baselines: Tucker decompositions, and soft thresholding (PRLS, Algorithm 2)."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ..kernels import mode_product
from ..runtime import Array, Ranks
from .basis import Basis, compute_subspace_change
from .block_tensor import BlockTensor
from .hardtth import Subspaces, run_tt_hosvd

_INITIAL_THRESHOLDING_RANK = 23  # The highest rank that needs only one batch of eigenvalues.


class Decomposition(NamedTuple):
    """The outer bases of an estimate, and its core."""

    subspaces: Subspaces
    compute_core_block: Callable[[int, int], Array] | None = None
    """Computes a block of the core from its outer parities. None if the core is the tensor's projection."""


def run_tucker(tensor: BlockTensor, ranks: Ranks, n_iter: int) -> Decomposition:
    """Run HOSVD at Tucker ranks (J, JK, K), and then ``n_iter`` iterations of HOOI (Zhang and Xia, 2018)."""
    J, K = ranks
    left, right, _ = run_tt_hosvd(tensor, ranks)
    middle = tensor.compute_middle_svd(J * K)
    changes = []
    for _ in range(n_iter):
        previous_bases = (left, right)
        left = tensor.compute_tucker_svd(0, J, right, middle)
        middle = tensor.compute_middle_svd(J * K, (left, right))
        right = tensor.compute_tucker_svd(2, K, left, middle)
        changes.append(compute_subspace_change((left, right), previous_bases))

    def compute_core_block(first_parity: int, last_parity: int) -> Array:
        vectors = middle.vectors[first_parity ^ last_parity]
        block = tensor.compute_core_block(left, right, first_parity, last_parity)
        tucker_core = mode_product(block, vectors.conj().T, 1)
        return mode_product(tucker_core, vectors, 1)

    return Decomposition(Subspaces(left, right, np.array(changes)), compute_core_block)


def _compute_basis_above(tensor: BlockTensor, mode: int, threshold: float, other: Basis | None) -> Basis:
    """Compute the singular vectors of an unfolding whose values exceed ``threshold``, or one if none does."""
    max_rank = tensor.get_max_rank(mode)
    rank = min(_INITIAL_THRESHOLDING_RANK, max_rank)
    basis = tensor.compute_truncated_svd(mode, rank, other)
    while rank < max_rank and basis.get_kept_values().min() > threshold:
        rank = min(4 * rank, max_rank)
        basis = tensor.compute_truncated_svd(mode, rank, other)

    counts = [
        int(np.sum(values[: vectors.shape[1]] > threshold)) for values, vectors in zip(basis.values, basis.vectors)
    ]
    if not any(counts):
        nonempty_parity = 0 if basis.vectors[0].size > 0 else 1
        counts[nonempty_parity] = 1
    return Basis(tuple(vectors[:, :count] for vectors, count in zip(basis.vectors, counts)), basis.values)


def _shrink_basis(basis: Basis, threshold: float) -> Basis:
    """Multiply each vector, of singular value s, by ``max(s - threshold, 0) / s``."""
    shrunk_vectors = []
    for vectors, values in zip(basis.vectors, basis.values):
        kept_values = values[: vectors.shape[1]]
        scales = np.maximum(kept_values - threshold, 0) / np.where(kept_values > 0, kept_values, 1)
        shrunk_vectors.append(vectors * scales)
    return Basis(tuple(shrunk_vectors), basis.values)


def run_prls(tensor: BlockTensor, penalties: tuple[float, float]) -> Decomposition:
    """Run Algorithm 2. Soft thresholding of an unfolding is a projection on its shrunk singular vectors."""
    # Step 1: S' = max(S - lambda_1 / 2, 0) for the first unfolding.
    left = _compute_basis_above(tensor, 0, penalties[0] / 2, None)
    shrunk_left = _shrink_basis(left, penalties[0] / 2)
    # Step 2: S' = max(S - lambda_2 / 2, 0) for the third unfolding of the result.
    right = _compute_basis_above(tensor, 2, penalties[1] / 2, shrunk_left)
    shrunk_right = _shrink_basis(right, penalties[1] / 2)
    compute_core_block = partial(tensor.compute_core_block, shrunk_left, shrunk_right)
    return Decomposition(Subspaces(left, right, np.zeros(0)), compute_core_block)
