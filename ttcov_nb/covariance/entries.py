"""Sets of cells, and the entries of a Kronecker product between two such sets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np
import scipy.sparse

from ..kernels.entries import accumulate_kronecker_entries, compute_pair_products
from ..linalg.vecchia import CellPairs
from ..runtime import Array, Shape


@dataclass(frozen=True, eq=False)
class CellSet:
    """The rows or the columns of a submatrix, each with a factor.

    Columns are distinct and increasing, and their factors are real. Several rows may be summed into one output.
    """

    shape: Shape
    cells: Array  # flat indices
    weights: Array
    output_indices: Array  # the row of the result that each is added to
    labels: tuple[Array, ...]  # for each mode, the distinct labels of the cells
    indices: Array  # (cells, 3), into `labels`
    fibers: Array  # (first index, middle index, start, stop) of each range of cells that differ in the last mode only

    @classmethod
    def from_cells(cls, shape: Shape, cells: Array, weights: Array) -> CellSet:
        """Cells that each have an output of their own. As columns, they must be increasing."""
        distinct = [np.unique_inverse(labels) for labels in np.unravel_index(cells, shape)]
        labels = tuple(mode.values for mode in distinct)
        indices = np.column_stack([mode.inverse_indices for mode in distinct])
        starts = np.flatnonzero(np.diff(cells // shape[2], prepend=-1))
        fibers = np.column_stack([indices[starts, :2], starts, np.append(starts[1:], len(cells))])
        return cls(shape, cells, weights, np.arange(len(cells)), labels, indices, fibers)

    def combine_rows(self, matrix: scipy.sparse.csr_array) -> CellSet:
        """Rows whose outputs are ``matrix`` times this set's. Those of one fiber and output are consecutive."""
        nonzero = matrix.tocoo()
        order = np.lexsort((nonzero.row, self.cells[nonzero.col] // self.shape[2]))
        sources = nonzero.col[order]
        combined = CellSet.from_cells(self.shape, self.cells[sources], nonzero.data[order] * self.weights[sources])
        return replace(combined, output_indices=nonzero.row[order].astype(int))

    def __len__(self) -> int:
        return len(self.cells)

    def gather(self, fields: Array) -> Array:
        """The values of fields (..., p, q, r) at the cells, times their weights."""
        flat = fields.reshape(*fields.shape[:-3], prod(self.shape))
        return flat.take(self.cells, axis=-1) * self.weights

    def scale(self, factors: Array | float) -> CellSet:
        """The same cells, with their weights times a number or a field."""
        weights = self.gather(factors) if isinstance(factors, np.ndarray) else factors * self.weights
        return replace(self, weights=weights)


def add_kronecker_entries(matrices: Sequence[Array], rows: CellSet, columns: CellSet, out: Array) -> None:
    """Add the entries of ``kron(*matrices)``, times the weights, to ``out``."""
    dtype = np.result_type(float, *matrices)
    first, middle, last = (
        np.ascontiguousarray(matrix[np.ix_(row_labels, column_labels)], dtype)
        for matrix, row_labels, column_labels in zip(matrices, rows.labels, columns.labels)
    )
    column_labels = np.ascontiguousarray(columns.indices[:, 2])
    accumulate_kronecker_entries(
        first,
        middle,
        last,
        rows.indices,
        rows.weights,
        rows.output_indices,
        columns.fibers,
        column_labels,
        columns.weights,
        out,
    )


def compute_gram_pairs(rows: Array, pairs: CellPairs) -> Array:
    """The entries at ``pairs`` of the sum of the outer products of ``rows`` (k, p, q, r), in double precision."""
    cells = np.arange(len(pairs.starts) - 1)
    columns = np.ascontiguousarray(rows.reshape(len(rows), len(cells)).T)
    entries = np.empty(len(pairs.partners), np.result_type(rows, float))
    pairs.run_by_rows(lambda task_cells: compute_pair_products(columns, task_cells, *pairs, entries), cells)
    return entries
