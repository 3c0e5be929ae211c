"""Validate that a covariance matrix is finite and Hermitian, in one pass over it."""

import numpy as np

from ..runtime import Array
from ..runtime.threads import map_parallel, split_range

_CORRELATION_TOLERANCE = 1e-5  # Above the rounding error of float32 products.
_BLOCK_VALUES = 2**20


def require_hermitian(S: Array) -> None:
    """Raise ValueError unless ``S`` is finite and Hermitian.

    The condition is ``|S_ij - conj(S_ji)| <= tolerance * (sqrt(|S_ii S_jj|) + |S_ij|)``.
    """
    scales = np.sqrt(np.abs(S.diagonal()))
    candidate_rows = _find_asymmetric_rows(S, scales)
    if len(candidate_rows) > 0 and not np.isfinite(S).all():
        raise ValueError("S has NaN or infinite entries. For data with missing values, call fit() on the samples")
    for i in candidate_rows:
        tolerances = _CORRELATION_TOLERANCE * (scales[i] * scales + np.abs(S[i]))
        excess = np.abs(S[i] - S[:, i].conj()) - tolerances
        j = excess.argmax()
        if excess[j] > 0:
            property_name = "Hermitian" if np.iscomplexobj(S) else "symmetric"
            transpose = "S.conj().T" if np.iscomplexobj(S) else "S.T"
            raise ValueError(
                f"S is not {property_name}: S[{i}, {j}] is {S[i, j]:.6g} and S[{j}, {i}] is {S[j, i]:.6g}. "
                f"If the difference is rounding error, pass (S + {transpose}) / 2"
            )


def _find_asymmetric_rows(S: Array, scales: Array) -> Array:
    """Return the indices at which ``S v`` and ``S^H v`` differ or are not finite, for one generic real vector v."""
    size = len(S)
    is_valid_scale = (scales > 0) & np.isfinite(scales)
    probe = (2 + np.sin(np.arange(size) ** 2.0)) / np.where(is_valid_scale, scales, 1.0)

    def multiply_block(rows: slice) -> tuple[Array, Array]:
        with np.errstate(invalid="ignore"):  # The error state is thread-local.
            return S[rows] @ probe, (probe[rows] @ S[rows]).conj()

    product_blocks, adjoint_terms = zip(*map_parallel(multiply_block, split_range(size, _BLOCK_VALUES // size)))
    with np.errstate(invalid="ignore"):
        differences = np.abs(np.concatenate(product_blocks) - sum(adjoint_terms))
    return np.flatnonzero(~(differences <= _CORRELATION_TOLERANCE * scales))
