"""The entries of a tensor train between two sets of cells, from tables of its factors at their labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np

from ..decomposition.train import TensorTrain
from ..kernels.entries import accumulate_train_entries, accumulate_train_pairs
from ..linalg.elementwise import conjugate_transpose
from ..linalg.tt_svd import decompose_tensor
from ..linalg.vecchia import CellPairs
from ..runtime import Array
from ..runtime.memory import fits_in_memory
from ..runtime.threads import map_row_blocks, split_range
from .entries import CellSet

_TASK_VALUE_COUNT = 2**19
_MAX_TABLE_VALUE_COUNT = 2**23
_MAX_PRECOMPUTED_VALUE_COUNT = 2**26
# Bounds the relative error of a separable term's eigenvalues in its entries. Conditioning does not amplify it.
_SPECTRUM_RTOL = 1e-8

# Maps row labels and column labels to a mode's factors there, shaped (rows, columns, left rank, right rank).
type TableFunction = Callable[[Array, Array], Array]


def _get_cores(train: TensorTrain) -> tuple[Array, Array, Array]:
    """A train's factors, each shaped (left rank, right rank, rows, columns)."""
    return train.U[None], train.W, train.V[:, None]


def _take_table_entries(table: Array, row_labels: Array, column_labels: Array) -> Array:
    return table[row_labels[:, None], column_labels]


def _compute_pair_table(factors: Array, row_labels: Array, column_labels: Array) -> Array:
    """``table[a, b, (j, m), (k, n)] = (factors[j, k] @ factors[m, n].H)[a, b]``, for factors (J, K, labels, width)."""
    left_rank, right_rank, _, width = factors.shape
    rows = factors[:, :, row_labels].reshape(-1, width)
    columns = factors[:, :, column_labels].reshape(-1, width)
    products = rows @ conjugate_transpose(columns)
    products = products.reshape(left_rank, right_rank, len(row_labels), left_rank, right_rank, len(column_labels))
    table = products.transpose(2, 5, 0, 3, 1, 4)
    return table.reshape(len(row_labels), len(column_labels), left_rank**2, right_rank**2)


def _compute_spectral_table(root: Array, core: Array, row_labels: Array, column_labels: Array) -> Array:
    """``table[a, b, j, k] = sum_i root[a, i] core[j, k, i] conj(root[b, i])``, at these labels a and b."""
    row_roots = root[row_labels]
    column_roots = root[column_labels].conj()
    ranks = core.shape[:2]
    # Both orders have the same flops; take the one whose intermediate is smaller.
    if len(column_labels) < prod(ranks):
        pairs = (row_roots[:, None] * column_roots).reshape(-1, root.shape[1])
        return (pairs @ core.reshape(prod(ranks), -1).T).reshape(len(row_labels), -1, *ranks)
    table = (row_roots[:, None, None] * core).reshape(-1, root.shape[1]) @ column_roots.T
    return np.moveaxis(table.reshape(len(row_labels), *ranks, -1), 3, 1)


def _precompute_table(compute_table: TableFunction, length: int, factor_count: int) -> TableFunction:
    labels = np.arange(length)
    row_count = _TASK_VALUE_COUNT // (length * factor_count)
    table = map_row_blocks(lambda row_labels: compute_table(row_labels, labels), labels, row_count)
    return partial(_take_table_entries, np.ascontiguousarray(table))


@dataclass(frozen=True, eq=False)
class FactorTables:
    """The matrix ``sum_jk U_j[a, a'] W_jk[b, b'] V_k[c, c']``, given by a `TableFunction` for each mode."""

    functions: Sequence[TableFunction]
    shape: Sequence[int]
    ranks: Sequence[int]

    @classmethod
    def from_train(cls, train: TensorTrain) -> FactorTables:
        functions = [partial(_take_table_entries, core.transpose(2, 3, 0, 1)) for core in _get_cores(train)]
        return cls(functions, train.shape, train.ranks)

    @classmethod
    def from_train_root(cls, root: TensorTrain) -> FactorTables:
        """``root @ root.H``, whose ranks are the squares of the root's."""
        functions = [partial(_compute_pair_table, core) for core in _get_cores(root)]
        return cls(functions, [factor.shape[-2] for factor in root.factors], [rank**2 for rank in root.ranks])

    @classmethod
    def from_spectrum(cls, roots: Sequence[Array], spectrum: Array) -> FactorTables:
        """``R diag(spectrum) R^H`` for ``R = kron(*roots)``, whose ranks are those of the spectrum."""
        cores = decompose_tensor(spectrum, _SPECTRUM_RTOL * spectrum.min())
        functions = [partial(_compute_spectral_table, root, core) for root, core in zip(roots, cores)]
        return cls(functions, [len(root) for root in roots], cores[1].shape[:2])

    @property
    def _factor_counts(self) -> Array:
        left_rank, right_rank = self.ranks
        return np.array([left_rank, left_rank * right_rank, right_rank])

    def precompute(self, pair_counts: Sequence[float]) -> FactorTables:
        """The same matrix, with a mode's whole table stored if it is smaller than the ``pair_counts`` to be read."""
        functions = list(self.functions)
        for mode, (length, factor_count) in enumerate(zip(self.shape, self._factor_counts)):
            value_count = length**2 * factor_count
            is_reused = pair_counts[mode] > length**2
            if is_reused and value_count <= _MAX_PRECOMPUTED_VALUE_COUNT and fits_in_memory(2 * value_count):
                functions[mode] = _precompute_table(functions[mode], length, factor_count)
        return replace(self, functions=functions)

    def add_entries(self, rows: CellSet, columns: CellSet, out: Array) -> None:
        """Add the entries, times the weights, to ``out``. The rows are bisected until their tables are small enough."""
        values_per_label = self._factor_counts * list(map(len, columns.labels))
        column_labels = np.ascontiguousarray(columns.indices[:, 2])
        pending = [np.arange(len(rows))]
        while pending:
            order = pending.pop()
            distinct = [np.unique_inverse(indices) for indices in rows.indices[order].T]
            label_counts = np.array([len(mode.values) for mode in distinct])
            table_sizes = values_per_label * label_counts * (label_counts > 1)
            largest = table_sizes.argmax()
            if table_sizes[largest] > _MAX_TABLE_VALUE_COUNT:
                is_lower = distinct[largest].inverse_indices < label_counts[largest] // 2
                pending += [order[is_lower], order[~is_lower]]
                continue
            first, middle, last = (
                compute_table(rows.labels[mode][distinct[mode].values], columns.labels[mode])
                for mode, compute_table in enumerate(self.functions)
            )
            dtype = np.result_type(float, first, middle, last, rows.weights)
            accumulate_train_entries(
                np.ascontiguousarray(first[:, :, 0], dtype),
                np.ascontiguousarray(middle.swapaxes(1, 2), dtype),
                np.ascontiguousarray(last[..., 0], dtype),
                np.column_stack([mode.inverse_indices for mode in distinct]),
                rows.weights[order],
                rows.output_indices[order],
                columns.fibers,
                column_labels,
                columns.weights,
                out,
            )

    def compute_pairs(self, pairs: CellPairs) -> Array:
        """The entries at ``pairs``. The middle mode's table is computed for a range of its labels at a time."""
        p, q, r = self.shape
        first = self.functions[0](np.arange(p), np.arange(p))[:, :, 0]
        last = self.functions[2](np.arange(r), np.arange(r))[..., 0]
        cells = np.arange(p * q * r).reshape(p, q, r)
        entries = np.zeros(len(pairs.partners))
        for span in split_range(q, _MAX_TABLE_VALUE_COUNT // (q * self._factor_counts[1])):
            middle = self.functions[1](np.arange(q)[span], np.arange(q))
            entries = entries.astype(np.result_type(entries, first, middle, last), copy=False)
            first, middle, last = (np.ascontiguousarray(table, entries.dtype) for table in (first, middle, last))
            kernel = partial(
                accumulate_train_pairs, first, middle, last, span.start, starts=pairs.starts, partners=pairs.partners
            )
            pairs.run_by_rows(partial(kernel, out=entries), cells[:, span].ravel())
        return entries
