"""Observations of a field: some of its cells, or linear functions of them, with independent noise."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator

from ..runtime import Array, Shape
from ..runtime.progress import refresh_progress
from ..runtime.threads import BATCH_VALUE_COUNT, split_range


class SparseOperator(LinearOperator):
    """An operator whose sparse matrix is known, so that it need not be extracted from products."""

    def __init__(self, matrix: Any) -> None:
        self.matrix = scipy.sparse.csr_array(matrix)
        self._adjoint_matrix = self.matrix.conj().T
        super().__init__(self.matrix.dtype, self.matrix.shape)

    def _matmat(self, x: Array) -> Array:
        return self.matrix @ x

    def _rmatmat(self, y: Array) -> Array:
        return self._adjoint_matrix @ y


class Stencil(NamedTuple):
    """Observations as ``weights @ x[cells]``; ``weights`` is None for the identity."""

    cells: Array
    weights: scipy.sparse.csr_array | None = None


@dataclass(frozen=True, eq=False)
class Observation:
    """The increasing ``entries`` of ``operator @ x``, or without an operator of the flat cells themselves."""

    shape: Shape
    entries: Array
    operator: LinearOperator | None = None
    noise: Array | None = None  # a variance for each entry; None if all are zero
    sparse_matrix: scipy.sparse.csr_array | None = None  # that of the operator, if it is sparse

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def has_stencil(self) -> bool:
        return self.operator is None or self.sparse_matrix is not None

    def compute_stencil(self) -> Stencil:
        if self.sparse_matrix is None:
            return Stencil(self.entries)
        rows = self.sparse_matrix[self.entries]
        cells = np.union1d(rows.indices, [0])  # Cell 0 keeps the set non-empty when all rows are zero.
        return Stencil(cells, rows[:, cells])

    def take(self, indices: Array | slice) -> Observation:
        noise = None if self.noise is None else self.noise[indices]
        return replace(self, entries=self.entries[indices], noise=noise)

    def apply(self, x: Array) -> Array:
        """Rows (n, entries) from a batch (n, p, q, r)."""
        flat = x.reshape(len(x), prod(self.shape))
        values = flat if self.operator is None else self.operator.matmat(flat.T).T
        return values if len(self) == values.shape[1] else values[:, self.entries]

    def adjoint(self, y: Array) -> Array:
        """A batch (n, p, q, r) from rows (n, entries)."""
        width = prod(self.shape) if self.operator is None else self.operator.shape[0]
        padded = y
        if len(self) < width:
            padded = np.zeros((len(y), width), y.dtype)
            padded[:, self.entries] = y
        flat = padded if self.operator is None else self.operator.rmatmat(padded.T).T
        return flat.reshape(len(y), *self.shape)


def extract_sparse_matrix(operator: LinearOperator, max_stencil_size: int) -> scipy.sparse.csr_array | None:
    """The operator's matrix, or None if its rows have more than ``max_stencil_size`` nonzero entries on average."""
    row_count, cell_count = operator.shape
    if isinstance(operator, SparseOperator):
        matrix = operator.matrix.astype(np.result_type(operator.dtype, float))
        matrix.eliminate_zeros()
        return matrix if matrix.nnz <= max_stencil_size * row_count else None
    blocks = [scipy.sparse.csr_array((0, cell_count))]
    for span in split_range(row_count, BATCH_VALUE_COUNT // cell_count):
        refresh_progress()
        block_size = span.stop - span.start
        columns = np.ravel(operator.rmatmat(np.eye(row_count, block_size, -span.start)))
        nonzero = np.flatnonzero(columns != 0)
        if len(nonzero) > max_stencil_size * block_size:
            return None
        cells, rows = np.divmod(nonzero, block_size)
        blocks.append(scipy.sparse.csr_array((columns[nonzero].conj(), (rows, cells)), (block_size, cell_count)))
    return scipy.sparse.vstack(blocks, format="csr")


@dataclass(frozen=True, eq=False)
class ObservationPatterns:
    """The distinct patterns of observed values and noise among the rows of a batch."""

    full: Observation  # of every value that a row could have
    masks: Array  # (patterns, values): True where observed
    noise: Array | None  # (patterns, values): zero where not observed; None if all are zero
    row_patterns: Array  # (rows,): each row's index into the patterns

    @classmethod
    def from_masks(cls, full: Observation, row_masks: Array, noise: Array | None = None) -> ObservationPatterns:
        """``noise`` has one row of variances for all rows of ``row_masks``, or one for each."""
        keys = np.packbits(row_masks, axis=1)
        if noise is not None:
            noise = np.ascontiguousarray(np.where(row_masks, noise, 0.0)) if noise.any() else None
        if noise is not None:
            keys = np.hstack([keys, noise.view(np.uint8)])
        pattern_by_key: dict[bytes, int] = {}
        row_patterns = np.array([pattern_by_key.setdefault(key.tobytes(), len(pattern_by_key)) for key in keys], int)
        first_rows = np.unique(row_patterns, return_index=True)[1]
        return cls(full, row_masks[first_rows], None if noise is None else noise[first_rows], row_patterns)

    def __len__(self) -> int:
        return len(self.masks)

    @property
    def is_exact(self) -> Array:
        """For each pattern, whether it observes cells directly and without noise."""
        is_direct = np.full(len(self), self.full.operator is None)
        return is_direct if self.noise is None else is_direct & ~self.noise.any(axis=1)

    @property
    def has_exact_cell(self) -> Array:
        """For each pattern, whether it observes any cell directly and without noise."""
        is_noiseless = self.masks if self.noise is None else self.masks & (self.noise == 0)
        return is_noiseless.any(axis=1) & (self.full.operator is None)

    def get_observation(self, pattern: int) -> Observation:
        mask = self.masks[pattern]
        noise = self.noise[pattern, mask] if self.noise is not None and self.noise[pattern].any() else None
        return replace(self.full, entries=self.full.entries[mask], noise=noise)


def group_rows(row_patterns: Array, is_selected: Array) -> Iterator[tuple[int, Array]]:
    """Each pattern of the rows in the mask ``is_selected``, with the indices of its rows."""
    rows = np.flatnonzero(is_selected)
    rows = rows[np.argsort(row_patterns[rows], kind="stable")]
    patterns, starts = np.unique(row_patterns[rows], return_index=True)
    return zip(patterns, np.split(rows, starts[1:]))
