"""Kronecker products applied to batches of (p, q, r) tensors."""

from collections.abc import Sequence
from math import prod

import numpy as np

from ..kernels import kron_matvec, mode_product
from ..runtime import Array
from ..runtime.threads import map_row_blocks, run_parallel, split_range
from .elementwise import cast_to_precision

# A larger tensor is split across threads by rows of the first matrix. Fewer rows per task make BLAS inefficient.
_TASK_VALUES = 2**16
_TASK_ROWS = 64


def apply_along_mode(matrix: Array, x: Array, mode: int) -> Array:
    """Multiply one mode of each tensor of a batch (n, p, q, r) by ``matrix``."""
    if matrix.shape == (1, 1) and x.shape[mode + 1] == 1:
        return x * cast_to_precision(x, matrix)
    leading_shape = x.shape[: mode + 1]
    trailing_shape = x.shape[mode + 2 :]
    slices = x.reshape(prod(leading_shape), x.shape[mode + 1], prod(trailing_shape))
    product = mode_product(slices, cast_to_precision(x, matrix), 1)
    return product.reshape(*leading_shape, len(matrix), *trailing_shape)


def _apply_by_mode(matrices: Sequence[Array | None], x: Array) -> Array:
    for mode, matrix in enumerate(matrices):
        if matrix is not None:
            x = apply_along_mode(matrix, x, mode)
    return x


def _apply_three_matrices(A: Array, B: Array, C: Array, x: Array) -> Array:
    rows_per_task = max(_TASK_ROWS, _TASK_VALUES // (max(B.shape) * max(C.shape)))
    row_blocks = split_range(len(A), rows_per_task)
    if len(row_blocks) == 1:
        return kron_matvec(A, B, C, x)
    product = np.empty((len(x), len(A), len(B), len(C)), np.result_type(A, B, C, x))

    def multiply_rows(rows: slice) -> None:
        product[:, rows] = _apply_by_mode((A[rows], B, C), x)

    run_parallel(multiply_rows, row_blocks)
    return product


def apply_kronecker(matrices: Sequence[Array | None], x: Array) -> Array:
    """Compute ``kron(*matrices) @ x`` for a batch (n, p, q, r), in its precision. None is an identity."""
    A, B, C = (None if matrix is None else cast_to_precision(x, matrix) for matrix in matrices)
    has_one_mode = x.shape[1:].count(1) >= 2
    if A is None or B is None or C is None or has_one_mode:
        return map_row_blocks(lambda block: _apply_by_mode((A, B, C), block), x)
    return map_row_blocks(lambda block: _apply_three_matrices(A, B, C, block), x)


def unfold_batch(x: Array, mode: int) -> Array:
    """Arrange the fibers of a batch along one mode as the columns of a matrix."""
    return np.moveaxis(x, mode + 1, 0).reshape(x.shape[mode + 1], -1)


def form_outer_product(vectors: Sequence[Array]) -> Array:
    """Form the (p, q, r) outer product of three vectors."""
    return vectors[0][:, None, None] * vectors[1][:, None] * vectors[2]


def form_kronecker(matrices: Sequence[Array]) -> Array:
    """Form the Kronecker product of three matrices."""
    A, B, C = matrices
    return np.kron(A, np.kron(B, C))


def get_other_axes(mode: int) -> tuple[int, ...]:
    """Get the two modes other than ``mode``."""
    return tuple(axis for axis in range(3) if axis != mode)


def compute_inner_products(x: Array, fields: Array) -> Array:
    """Compute the (n, k) matrix ``sum(x[i] * fields[j].conj())`` for a batch of n tensors and k fields."""
    size = prod(x.shape[1:])
    return (x.reshape(len(x), size).conj() @ fields.reshape(len(fields), size).T).conj()
