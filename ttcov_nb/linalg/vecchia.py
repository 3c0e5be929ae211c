"""Sparse inverse Cholesky factors (Vecchia, 1988; Schäfer, Katzfuss and Owhadi, 2021).

Cells are ordered from coarse to fine, and each is regressed on its most correlated predecessors. Row i of the lower
triangular U turns the cells into the i-th regression's standardized residual, so ``U^H U`` approximates the precision.
It needs only the covariances among each cell's neighbors, and is exact if they are all its predecessors.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ..kernels.neighbors import (
    ModeTables,
    find_nearest_predecessors,
    index_pairs,
    order_by_maximin,
    regress_on_neighbors,
)
from ..runtime import Array
from ..runtime.lapack import call_lapack
from ..runtime.threads import run_parallel, split_range
from .cholesky import Cholesky
from .elementwise import conjugate_transpose, invert_nonzero, to_double, to_single
from .kronecker import form_outer_product

_MIN_CORRELATION = 1e-12
_TASK_CELLS = 4096


class CellPairs(NamedTuple):
    """Pairs of flat cell indices: ``partners[starts[i] : starts[i + 1]]`` are the columns of row i."""

    starts: Array
    partners: Array

    def take_rows(self, field: Array) -> Array:
        """The value of a field (p, q, r) at each pair's row."""
        return np.repeat(field.ravel(), np.diff(self.starts))

    def run_by_rows(self, task: Callable[[Array], None], cells: Array) -> None:
        """Run ``task`` on consecutive parts of ``cells``, in parallel."""
        run_parallel(task, [cells[span] for span in split_range(len(cells), _TASK_CELLS)])

    def take_products(self, field: Array) -> Array:
        """The product of a field's values at each pair's row and column."""
        return self.take_rows(field) * field.ravel()[self.partners]


def _round_for_ties(values: Array) -> Array:
    """Round to single precision, so that sums are exact and ties do not depend on the rounding errors of units."""
    return to_double(to_single(values))


def _sort_labels(correlations: Sequence[Array]) -> tuple[ModeTables, ModeTables]:
    """For each mode and label: all labels by increasing distance ``-log |correlation|``, and those distances."""
    labels: Any = []
    distances: Any = []
    for matrix in correlations:
        magnitudes = np.abs(matrix + conjugate_transpose(matrix)) / 2
        np.fill_diagonal(magnitudes, 1)
        mode_distances = _round_for_ties(-np.log(magnitudes.clip(_MIN_CORRELATION, 1)))
        labels.append(np.argsort(mode_distances))
        distances.append(np.take_along_axis(mode_distances, labels[-1], axis=1))
    return tuple(labels), tuple(distances)


class NeighborPattern:
    """An order of the cells of a mask (p, q, r), and up to ``neighbor_count`` predecessors of each.

    Two cells correlate as the product of their labels' ``correlations``, so neither needs coordinates.

    Attributes
    ----------
    cells : ndarray
        The flat indices of the cells, in the order of the factor's rows and columns.
    pairs : CellPairs
        The entries of a covariance that its factor needs.
    """

    def __init__(self, correlations: Sequence[Array], mask: Array, neighbor_count: int) -> None:
        labels, distances = _sort_labels(correlations)
        centralities = form_outer_product([_round_for_ties(np.abs(matrix).sum(axis=1)) for matrix in correlations])
        self.cells = order_by_maximin(labels, distances, mask, int(np.argmax(centralities * mask)))
        self._ranks = np.full(mask.size, mask.size)
        self._ranks[self.cells] = np.arange(len(self.cells))
        self._is_exact = neighbor_count >= len(self.cells) - 1
        if self._is_exact:
            is_pair = (self._ranks <= self._ranks[:, None]) & mask.reshape(-1, 1)
            pattern = csr_array(is_pair)
            self.pairs = CellPairs(pattern.indptr.astype(int), pattern.indices)
        else:
            self._find_sets(labels, distances, neighbor_count)

    def _find_sets(self, labels: ModeTables, distances: ModeTables, neighbor_count: int) -> None:
        """Each cell's set holds the ranks of its neighbors, increasing, and then its own."""
        count = len(self.cells)
        neighbors = np.full((count, neighbor_count), -1, np.int32)
        run_parallel(
            lambda span: find_nearest_predecessors(labels, distances, self._ranks, self.cells[span], neighbors[span]),
            split_range(count, _TASK_CELLS),
        )
        sets = np.column_stack([np.sort(neighbors), np.arange(count, dtype=np.int32)])
        sizes = np.count_nonzero(sets >= 0, axis=1)
        self._set_members = sets[sets >= 0]
        self._set_starts = np.cumulative_sum(sizes, include_initial=True)
        self._entry_starts = np.cumulative_sum(sizes * (sizes + 1) // 2, include_initial=True)

        member_cells = self.cells[self._set_members]
        incidence = csr_array(
            (np.ones(len(member_cells), bool), member_cells, self._set_starts), (count, len(self._ranks))
        )
        memberships = incidence.tocsc()
        starts, partners, self._pair_indices = index_pairs(
            self._set_starts, member_cells, memberships.indptr, memberships.indices, self._entry_starts
        )
        self.pairs = CellPairs(starts, partners)

    def compute_factor(self, entries: Array, jitter: float) -> csr_array:
        """U from a covariance's ``entries`` at `pairs`. Variances are raised by the fraction ``jitter``."""
        count = len(self.cells)
        if self._is_exact:
            matrix = np.zeros((count, count), entries.dtype)
            matrix[self.pairs.take_rows(self._ranks), self._ranks[self.pairs.partners]] = entries
            matrix += conjugate_transpose(np.tril(matrix, -1))
            matrix.flat[:: count + 1] *= 1 + jitter
            return csr_array(Cholesky(matrix).whiten(np.eye(count)).T)

        values = np.empty(len(self._set_members), entries.dtype)

        def regress_cells(span: slice) -> None:
            edges = slice(span.start, span.stop + 1)
            starts = (self._set_starts[edges], self._entry_starts[edges])
            regress_on_neighbors(entries, self._pair_indices, *starts, jitter, values)

        run_parallel(regress_cells, split_range(count, _TASK_CELLS))
        return csr_array((values, self._set_members, self._set_starts.astype(np.int32)), (count, count))


def sparsify_precision(covariance: Array, neighbor_count: int, jitter: float) -> Array:
    """The covariance in which each variable, given ``neighbor_count`` predecessors, is independent of the others."""
    variances = covariance.diagonal().real
    if np.count_nonzero(variances) <= neighbor_count + 1:
        return covariance
    inverse_std = invert_nonzero(np.sqrt(variances))
    correlations = [np.eye(1), np.eye(1), covariance * inverse_std * inverse_std[:, None]]
    pattern = NeighborPattern(correlations, variances[None, None] > 0, neighbor_count)
    entries = covariance[pattern.pairs.take_rows(np.arange(len(covariance))), pattern.pairs.partners]
    ordered_root = pattern.compute_factor(entries, jitter).toarray()
    call_lapack("trtri", b"U", b"N", len(ordered_root), ordered_root, len(ordered_root))
    root = np.zeros((len(covariance), len(ordered_root)), covariance.dtype)
    root[pattern.cells] = ordered_root
    return root @ conjugate_transpose(root)
