"""Truncated SVDs of block-diagonal unfoldings, by a Gram matrix, block Lanczos iteration or a full SVD."""

from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from ..config import Config
from ..kernels.spectral import compute_eigenvectors, compute_largest_eigenvalues
from ..linalg.dense import compute_gram, compute_left_svd, orthonormalize
from ..linalg.eigen import MIN_RESOLVING_STEPS, run_block_lanczos
from ..runtime import Array
from ..runtime.lapack import call_lapack
from ..runtime.threads import map_parallel, split_range
from .basis import Basis

_EIGENVALUE_BATCH = 32  # Eigenvalues are bisected in whole SIMD batches.
_MIN_EXTRA_EIGENVALUES = 8
_OVERSAMPLING = 5  # A Lanczos block has this many more vectors than the rank.
_LANCZOS_RTOL = 1e-11
_TASK_VALUES = 2**19


class _PartialSvd(NamedTuple):
    """Leading singular values, and a function that computes a given number of leading left singular vectors."""

    values: Array
    compute_vectors: Callable[[int], Array]

    @classmethod
    def from_vectors(cls, values: Array, vectors: Array) -> _PartialSvd:
        return cls(values, lambda count: vectors[:, :count])


class _Tridiagonalization(NamedTuple):
    """The output of LAPACK's ``sytrd``."""

    reflectors: Array
    scales: Array
    diagonal: Array
    off_diagonal: Array


class Unfolding:
    """The horizontal concatenation of ``pieces``, minus its component along the unit vector ``pinned``.

    With ``is_approximate``, a large SVD resolves only well-separated singular vectors. That suffices for the default
    estimator, which shrinks the others to zero. The Gram matrix is reused between SVDs at different ranks.
    """

    def __init__(
        self, pieces: Sequence[Array], height: int, pinned: Array | None = None, is_approximate: bool = False
    ) -> None:
        self.pieces = pieces
        self.height = height
        self.pinned = pinned
        self.width = sum(piece.shape[1] for piece in pieces)
        self.free_height = height if pinned is None else height - 1
        self.max_rank = min(self.free_height, self.width)
        self._is_approximate = is_approximate

    def compute_full_svd(self) -> _PartialSvd:
        """Compute every singular value to full precision."""
        if self.max_rank == 0:
            return _PartialSvd.from_vectors(np.zeros(0), np.zeros((self.height, 0)))
        vectors, values = compute_left_svd(self._form_matrix())
        return _PartialSvd.from_vectors(values[: self.max_rank], vectors)

    def compute_partial_svd(self, rank: int, min_value: float, config: Config) -> _PartialSvd:
        """Compute at least ``rank`` singular values. Only the vectors of those above ``min_value`` need be accurate."""
        if self.max_rank <= 1 or self.pieces[0].dtype.kind == "c":
            return self.compute_full_svd()
        block_size = rank + _OVERSAMPLING
        block_count = self.max_rank // block_size
        if block_count >= config.lanczos_ratio:
            apply_gram = self._apply_gram
        elif block_count >= config.gram_lanczos_ratio and self._is_approximate and self.width >= self.height:
            apply_gram = self._apply_stored_gram
        else:
            return self._compute_gram_svd(rank)

        # An exact iteration stops at about the cost of the Gram matrix's decomposition.
        max_steps = MIN_RESOLVING_STEPS if self._is_approximate else max(block_count // 8, 24)
        eigenvalues, eigenvectors, is_converged = run_block_lanczos(
            apply_gram, self.height, rank, block_size, _LANCZOS_RTOL, max_steps, min_value**2
        )
        if not is_converged and not self._is_approximate:
            return self._compute_gram_svd(rank)
        return _PartialSvd.from_vectors(np.sqrt(eigenvalues.clip(0)), eigenvectors.T)

    def compute_pinned_value(self) -> float:
        """Compute the norm of the component along ``pinned``."""
        assert self.pinned is not None
        components = (self.pinned.astype(piece.dtype) @ piece for piece in self.pieces)
        return float(np.sqrt(sum(np.square(component).sum(dtype=float) for component in components)))

    def _compute_gram_svd(self, rank: int) -> _PartialSvd:
        """Compute the SVD from the leading eigenpairs of the Gram matrix."""
        scale, tridiagonalization = self._tridiagonalization
        value_count = _EIGENVALUE_BATCH * (1 + (rank + _MIN_EXTRA_EIGENVALUES) // _EIGENVALUE_BATCH)
        # A zero pivot makes the next one infinite, which is intended. NumPy reports that if the JIT is disabled.
        with np.errstate(divide="ignore", over="ignore"):
            eigenvalues = compute_largest_eigenvalues(
                tridiagonalization.diagonal, tridiagonalization.off_diagonal, value_count
            )

        def compute_vectors(count: int) -> Array:
            vectors = compute_eigenvectors(*tridiagonalization, eigenvalues[:count]).T
            if vectors.size == 0:  # The eigenvalues are clustered.
                vectors = np.linalg.eigh(self._gram)[1][:, ::-1][:, :count]
            if self.width < self.height:  # These are right singular vectors.
                return orthonormalize(self._form_matrix() @ vectors)
            return vectors

        return _PartialSvd(np.sqrt(eigenvalues[: self.max_rank] * scale), compute_vectors)

    def _form_matrix(self) -> Array:
        matrix = self.pieces[0] if len(self.pieces) == 1 else np.hstack(self.pieces)
        matrix = matrix.astype(np.result_type(matrix, float), copy=False)
        if self.pinned is None:
            return matrix
        return matrix - np.outer(self.pinned, self.pinned @ matrix)

    def _deflate_rows(self, rows: Array) -> Array:
        """Subtract each row's component along ``pinned``."""
        if self.pinned is None:
            return rows
        return rows - np.outer(rows @ self.pinned, self.pinned)

    def _apply_stored_gram(self, rows: Array) -> Array:
        return rows @ self._gram

    def _apply_gram(self, rows: Array) -> Array:
        """Compute ``rows @ M @ M.T`` for this matrix M, without forming its Gram matrix."""
        rows = self._deflate_rows(rows).astype(self.pieces[0].dtype, copy=False)
        blocks = (
            piece[:, columns]
            for piece in self.pieces
            for columns in split_range(piece.shape[1], _TASK_VALUES // self.height)
        )
        total = reduce(np.add, map_parallel(lambda block: rows @ block @ block.T, blocks))
        return self._deflate_rows(total.astype(float, copy=False))

    @cached_property
    def _gram(self) -> Array:
        """The Gram matrix of the shorter side."""
        if self.width < self.height:
            return compute_gram(self._form_matrix().T)
        gram = compute_gram(self.pieces[0]).astype(float, copy=False)
        for piece in self.pieces[1:]:
            gram += compute_gram(piece)
        if self.pinned is not None:
            gram -= np.outer(self.pinned, self.pinned @ gram)
            gram -= np.outer(gram @ self.pinned, self.pinned)
        return gram

    @cached_property
    def _tridiagonalization(self) -> tuple[float, _Tridiagonalization]:
        """A scale that prevents overflow and underflow, and the tridiagonal form of the Gram matrix divided by it."""
        gram = self._gram
        size = len(gram)
        scale = float(gram.diagonal().max()) or 1.0
        reflectors = gram / scale
        scales, diagonal, off_diagonal = np.empty((3, size))
        workspace = np.empty(16 * size)
        call_lapack("sytrd", b"L", size, reflectors, size, diagonal, off_diagonal, scales, workspace, len(workspace))
        return scale, _Tridiagonalization(reflectors, scales, diagonal, off_diagonal)


def _count_leading_values(svds: Sequence[_PartialSvd], count: int) -> tuple[list[int], float]:
    """Count each block's share of the ``count`` largest singular values, and divide the smallest by the largest."""
    candidates = [(value, index) for index, svd in enumerate(svds) for value in svd.values[:count].tolist()]
    leading = sorted(candidates, key=itemgetter(0), reverse=True)[:count]
    counts = [0] * len(svds)
    for _, index in leading:
        counts[index] += 1
    if not leading:
        return counts, 1.0
    return counts, leading[-1][0] / (leading[0][0] or 1.0)


def compute_leading_basis(blocks: Sequence[Unfolding], rank: int, config: Config) -> Basis:
    """Compute the ``rank`` leading left singular vectors of a block-diagonal matrix with one or two blocks.

    If the first block has a pinned vector, that is the first of them. Beyond the rank of the matrix, the basis is
    padded with arbitrary orthonormal vectors.
    """
    pinned = blocks[0].pinned
    free_rank = rank if pinned is None else rank - 1

    svds = []
    min_value = 0.0
    for block in blocks:
        svd = block.compute_partial_svd(rank, min_value, config)
        svds.append(svd)
        if 0 < free_rank <= len(svd.values):
            min_value = svd.values[free_rank - 1]
    counts, smallest_ratio = _count_leading_values(svds, free_rank)
    if smallest_ratio <= config.min_gram_singular_value:
        svds = [block.compute_full_svd() for block in blocks]
        counts, _ = _count_leading_values(svds, free_rank)

    vectors_by_block = []
    values_by_block = []
    missing_count = free_rank - sum(counts)
    for block, svd, count in zip(blocks, svds, counts):
        vectors = svd.compute_vectors(count) if count > 0 else np.zeros((block.height, 0))
        values = svd.values
        padding_count = min(missing_count, block.free_height - count)
        missing_count -= padding_count
        if padding_count > 0:
            vectors = np.column_stack([vectors, np.zeros((block.height, padding_count))])
            values = np.concatenate([values, np.zeros(padding_count)])
        if block.pinned is not None:
            vectors = np.column_stack([block.pinned, vectors])
            # At least the largest free value, so that sorting keeps the pinned vector first.
            pinned_value = max(block.compute_pinned_value(), *(each.values.max(initial=0.0) for each in svds))
            values = np.concatenate([[pinned_value], values])
        if padding_count > 0 or block.pinned is not None:
            vectors = orthonormalize(vectors)
        vectors_by_block.append(vectors)
        values_by_block.append(values)
    return Basis(tuple(vectors_by_block), tuple(values_by_block))
