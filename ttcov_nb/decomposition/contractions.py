"""Contractions of the rearranged second moments Y of a block of samples with factors, without forming Y.

Each takes a block (n, p, q, r), works in its precision, and returns its term of a sum over blocks. U is (J, p, p),
V is (K, r, r), and a core is laid out as a matrix (J*q, K*q) or (K*q, J*q).
"""

import numpy as np

from ..linalg.elementwise import cast_to_precision
from ..runtime import Array

_MIN_SLICE_ROWS = 32  # Slices with fewer rows are multiplied as one matrix.


def _interleave_samples(block: Array) -> Array:
    """Reorder (n, p, q, r) to (q, p, n, r), in which every contraction is a plain matrix product."""
    return np.ascontiguousarray(block.transpose(2, 1, 0, 3))


def _copy_transposed(matrices: Array) -> Array:
    """Transpose each matrix into a copy, because BLAS multiplies small matrices fastest if neither is transposed."""
    return np.ascontiguousarray(matrices.swapaxes(-1, -2))


def _multiply_first_mode(x: Array, U: Array) -> Array:
    """Multiply the first mode of interleaved samples by each ``U[j].H``. The result is (J*q, p*n*r)."""
    q, p = x.shape[:2]
    adjoints = _copy_transposed(cast_to_precision(x, U).conj())
    return (adjoints[:, None] @ x.reshape(q, p, -1)).reshape(len(U) * q, -1)


def _multiply_last_mode(x: Array, V: Array) -> Array:
    """Multiply the last mode of interleaved samples by each ``V[k]``. The result is (K*q, p*n*r)."""
    q, p, n, r = x.shape
    slices = x.reshape(q, p * n, r) if p * n >= _MIN_SLICE_ROWS else x.reshape(1, -1, r)
    transposes = _copy_transposed(cast_to_precision(x, V))
    return (slices @ transposes[:, None]).reshape(len(V) * q, -1)


def _sum_products(left: Array, right: Array) -> Array:
    """Compute ``sum_b left[b] @ right[b]``."""
    _, row_count, inner_length = left.shape
    if 2 * inner_length >= row_count:
        return (left @ right).sum(axis=0)
    return np.tensordot(left, right, ((0, 2), (0, 1)))


def contract_outer_modes(U: Array, V: Array, block: Array) -> Array:
    """Contract Y with U and V, which gives a core (J*q, K*q)."""
    x = _interleave_samples(block)
    return _multiply_first_mode(x, U) @ _multiply_last_mode(x, V).conj().T


def contract_to_first_mode(core: Array, V: Array, block: Array) -> Array:
    """Contract Y with a core (J*q, K*q) and V, which gives J matrices (p, p)."""
    x = _interleave_samples(block)
    slices = x.reshape(*x.shape[:2], -1)
    products = cast_to_precision(x, core) @ _multiply_last_mode(x, V)
    transposes = _copy_transposed(slices)
    return np.stack([_sum_products(product, transposes).T for product in products.conj().reshape(-1, *slices.shape)])


def contract_to_last_mode(core: Array, U: Array, block: Array) -> Array:
    """Contract Y with a core (K*q, J*q) and U, which gives K matrices (r, r)."""
    x = _interleave_samples(block)
    slices = x.reshape(len(x), -1, x.shape[3])
    products = cast_to_precision(x, core).conj() @ _multiply_first_mode(x, U)
    adjoints = _copy_transposed(slices.conj())
    return np.stack([_sum_products(adjoints, product).T for product in products.reshape(-1, *slices.shape)])
