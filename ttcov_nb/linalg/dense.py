"""Gram matrices, QR, SVD and roots of dense matrices."""

import numpy as np
from scipy.linalg import get_lapack_funcs

from ..kernels.spectral import compute_short_gram
from ..runtime import Array
from ..runtime.blas import allow_blas_threads
from ..runtime.lapack import call_lapack, check_lapack_status, get_integer_type
from ..runtime.threads import map_parallel, split_range

_FLOPS_PER_TASK = 6e7
_MAX_SHORT_GRAM_ROWS = 96


def compute_root_rows(matrix: Array) -> Array:
    """Compute R with ``R.T @ R.conj() == matrix`` and as many rows as its rank, by pivoted Cholesky factorization."""
    scales = np.sqrt(np.abs(matrix.diagonal()))
    scales[scales == 0] = 1.0
    scales *= np.linspace(1, 1 + 1e-6, len(scales))  # Without this, rounding would choose among equal pivots.
    factorize = get_lapack_funcs("pstrf", [matrix])
    upper, pivots, rank, info = factorize(matrix / scales / scales[:, None])
    check_lapack_status("pstrf", min(info, 0))  # info=1 reports rank deficiency, which is not an error here.
    return np.triu(upper[:rank]).conj()[:, np.argsort(pivots)] * scales


def orthonormalize(columns: Array) -> Array:
    """Orthonormalize columns in order. Dependent columns become arbitrary unit vectors."""
    return np.linalg.qr(columns)[0]


def complete_basis(columns: Array) -> Array:
    """Extend k orthonormal columns of length m to a unitary matrix, in O(m^2 k) flops.

    Rotate them to ``[P; B]`` with P Hermitian and nonnegative. Their complement is ``[-B^H; I - B (I + P)^-1 B^H]``.
    """
    length, count = columns.shape
    left, cosines, right = np.linalg.svd(columns[:count])
    lower = columns[count:] @ right.conj().T
    basis = np.empty((length, length), columns.dtype)
    basis[:, :count] = columns
    basis[:, count:] = np.vstack([-left, lower / -(1 + cosines)]) @ lower.conj().T
    basis[range(count, length), range(count, length)] += 1
    return basis


def decompose_symmetric(matrix: Array) -> tuple[Array, Array]:
    """``eigh`` of a real matrix in its own precision, unlike NumPy's, and without the GIL, unlike SciPy's."""
    order = len(matrix)
    vectors = matrix.copy()
    values = np.empty(order, matrix.dtype)
    workspace = np.empty(2 * order**2 + 70 * order + 1, matrix.dtype)
    integer_workspace = np.empty(5 * order + 3, get_integer_type())
    workspaces = (workspace, len(workspace), integer_workspace, len(integer_workspace))
    with allow_blas_threads(order**3):
        call_lapack("syevd", b"V", b"L", order, vectors, order, values, *workspaces)
    return values, vectors.T


def compute_left_svd(matrix: Array) -> tuple[Array, Array]:
    """Compute the left singular vectors and the singular values, without the cost of long right singular vectors."""
    if matrix.shape[1] > matrix.shape[0]:
        matrix = np.transpose(np.linalg.qr(matrix.T, mode="r"))
    vectors, values, _ = np.linalg.svd(matrix, full_matrices=False)
    return vectors, values


def compute_gram(rows: Array) -> Array:
    """Compute ``rows @ rows.conj().T``. A large product is split by columns across threads."""
    row_count, column_count = rows.shape
    if row_count * rows.size < _FLOPS_PER_TASK:
        if row_count <= _MAX_SHORT_GRAM_ROWS and rows.dtype == np.float64:
            return compute_short_gram(np.ascontiguousarray(rows))
        return rows @ rows.conj().T
    columns_per_task = max(int(_FLOPS_PER_TASK / row_count**2), row_count)
    blocks = (rows[:, columns] for columns in split_range(column_count, columns_per_task))
    grams = map_parallel(lambda block: block @ block.conj().T, blocks)
    total = next(grams)
    for gram in grams:
        total += gram
    return total
