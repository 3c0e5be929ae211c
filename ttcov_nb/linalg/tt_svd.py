"""The tensor-train SVD of a real (p, q, r) array (Oseledets, 2011)."""

import numpy as np

from ..runtime import Array
from .dense import compute_left_svd

type Cores = tuple[Array, Array, Array]  # each shaped (left rank, right rank, length)


def decompose_tensor(tensor: Array, atol: float) -> Cores:
    """Compute cores that drop the singular values below ``atol``, which changes no entry by more than twice that."""
    p, _, r = tensor.shape
    bases = []
    for unfolding in (tensor.reshape(p, -1), tensor.reshape(-1, r).T):
        vectors, values = compute_left_svd(unfolding)
        bases.append(vectors[:, values > max(atol, 10 * np.finfo(float).eps * values[0])])
    first, last = bases
    middle = np.tensordot(first.T, tensor @ last, 1).swapaxes(1, 2)
    return first.T[None], middle, last.T[:, None]


def contract_cores(cores: Cores) -> Array:
    """Form the array that ``cores`` represent."""
    first, middle, last = cores
    return np.tensordot(first[0].T, middle.swapaxes(1, 2), 1) @ last[:, 0]
