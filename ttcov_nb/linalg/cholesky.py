"""Factorizations of a dense Hermitian matrix K. They act on rows (n, order)."""

from contextlib import suppress
from functools import cached_property

import numpy as np

from ..runtime import Array
from ..runtime.blas import allow_blas_threads
from ..runtime.lapack import call_blas, call_lapack
from ..runtime.threads import map_row_blocks
from .elementwise import conjugate_transpose, square_magnitude

# An eigenvalue of a correlation matrix is zero to rounding below this fraction of the largest.
_RANK_RTOL = 1e-13


class Cholesky:
    """``K = L @ L.H`` for a positive definite matrix, which it may overwrite.

    ``smallest_pivot`` is the minimum of ``L[i, i]**2 / K[i, i]``.
    """

    def __init__(self, matrix: Array) -> None:
        self.rank = len(matrix)
        diagonal = matrix.diagonal().real.copy()
        self._upper = np.ascontiguousarray(matrix)
        if np.iscomplexobj(matrix):  # LAPACK reads the transpose.
            np.conjugate(self._upper, out=self._upper)
        with allow_blas_threads(self.rank**3 / 3):
            call_lapack("potrf", b"L", self.rank, self._upper, self.rank)
        pivots = self._upper.diagonal().real ** 2
        self.logdet = float(np.log(pivots, dtype=float).sum())
        self.smallest_pivot = float((pivots / diagonal).min())

    def _substitute(self, rows: Array, is_transposed: bool) -> Array:
        """The inverse of L, or of its transpose, times each row. The result has the memory order of ``rows``."""
        if np.iscomplexobj(rows) and not np.iscomplexobj(self._upper):
            return self._substitute(rows.real, is_transposed) + 1j * self._substitute(rows.imag, is_transposed)
        result = np.array(rows, self._upper.dtype)
        is_row_major = result.flags.c_contiguous
        operand = result if is_row_major else result.T
        flags = (b"L" if is_row_major else b"R", b"L", b"T" if is_transposed == is_row_major else b"N", b"N")
        width, height = operand.shape
        one = np.ones(1, result.dtype)
        with allow_blas_threads(rows.size * self.rank):
            call_blas("trsm", *flags, height, width, one, self._upper, self.rank, operand, height)
        return result

    def solve(self, rows: Array) -> Array:
        """The inverse of K times each row."""
        if len(rows) > 2 * self.rank:
            inverse = self.inverse.T
            return map_row_blocks(lambda block: block @ inverse, rows, max(2**17, 64 * self.rank))
        return self._substitute(self.whiten(rows).conj(), is_transposed=True).conj()

    def whiten(self, rows: Array) -> Array:
        """The inverse of L times each row."""
        return self._substitute(rows, is_transposed=False)

    def compute_distances(self, rows: Array) -> Array:
        """``y^H K^-1 y`` for each row y."""
        whitened = self.whiten(rows)
        return np.einsum("ij,ij->i", whitened.conj(), whitened).real

    @cached_property
    def inverse(self) -> Array:
        triangle = self._upper.copy()
        with allow_blas_threads(self.rank**3):
            call_lapack("potri", b"L", self.rank, triangle, self.rank)
        return np.where(np.tri(self.rank, dtype=bool), triangle.T, triangle.conj())


class PseudoInverse:
    """The interface of `Cholesky` for a positive semidefinite matrix. ``logdet`` sums over its nonzero eigenvalues."""

    def __init__(self, matrix: Array) -> None:
        variances = matrix.diagonal().real
        scales = np.sqrt(np.where(variances > 0, variances, 1.0))[:, None]
        with allow_blas_threads(len(matrix) ** 3):
            values, vectors = np.linalg.eigh(matrix / scales / scales.T)
        is_nonzero = values > _RANK_RTOL * values[-1]
        null_basis, triangle = np.linalg.qr(vectors[:, ~is_nonzero] / scales)
        self.rank = int(is_nonzero.sum())
        self._rotation = vectors[:, is_nonzero]
        self._root = self._rotation / np.sqrt(values[is_nonzero]) / scales
        self._root -= null_basis @ (conjugate_transpose(null_basis) @ self._root)
        log_scales = np.log(scales).sum() + np.log(np.abs(triangle.diagonal())).sum()
        self.logdet = float(np.log(values[is_nonzero]).sum() + 2 * log_scales)

    def solve(self, rows: Array) -> Array:
        return rows @ self._root.conj() @ self._root.T

    def whiten(self, rows: Array) -> Array:
        return rows @ self._root.conj() @ self._rotation.T

    def compute_distances(self, rows: Array) -> Array:
        return square_magnitude(rows @ self._root.conj()).sum(axis=1)


def factorize(matrix: Array, min_pivot: float = 0.0) -> Cholesky | PseudoInverse:
    """The Cholesky factorization if it exists and its relative pivots exceed ``min_pivot``, else the pseudo-inverse."""
    with suppress(np.linalg.LinAlgError):
        factor = Cholesky(matrix.copy())
        if factor.smallest_pivot > min_pivot:
            return factor
    return PseudoInverse(matrix)
