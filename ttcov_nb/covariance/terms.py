"""The kinds of matrix that a covariance is a weighted sum of. All act on batches (n, p, q, r)."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial, reduce
from math import prod
from typing import Any, Self

import numpy as np

from ..decomposition.train import TensorTrain
from ..linalg.dense import compute_gram
from ..linalg.elementwise import cast_to_precision, conjugate_transpose, square_magnitude
from ..linalg.kronecker import apply_kronecker, compute_inner_products, form_kronecker
from ..linalg.vecchia import CellPairs
from ..runtime import Array, Shape
from ..runtime.threads import BATCH_VALUE_COUNT, map_parallel, map_row_blocks, split_range
from .entries import CellSet, add_kronecker_entries, compute_gram_pairs
from .factor_tables import FactorTables
from .tapered import TaperedSum

_CACHE_VALUE_COUNT = 2**17
_PAIR_BLOCK_CELLS = 256

type BoxIndices = Sequence[Array]  # for each mode, the indices of some of its labels
type Matrices = tuple[Array, ...]  # one for each mode


def create_unit_vectors(cells: Array, shape: tuple[int, ...]) -> Array:
    """A batch with a single 1 in each row, at these flat indices."""
    rows = np.zeros((len(cells), prod(shape)))
    rows[np.arange(len(cells)), cells] = 1.0
    return rows.reshape(len(cells), *shape)


@dataclass(frozen=True, eq=False)
class Term(ABC):
    """A Hermitian matrix over the cells. Subclasses are dataclasses of arrays, which is how they are saved."""

    def __post_init__(self) -> None:
        """Store arrays in C order, so that a loaded term gives bitwise the same results."""
        for name, value in self.get_fields().items():
            if isinstance(value, tuple):
                object.__setattr__(self, name, tuple(map(np.ascontiguousarray, value)))
            elif isinstance(value, np.ndarray):
                object.__setattr__(self, name, np.ascontiguousarray(value))

    def get_fields(self) -> dict[str, Array | Matrices | Term | None]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def get_arrays(self) -> list[Array]:
        arrays: list[Array] = []
        for value in self.get_fields().values():
            if isinstance(value, Term):
                arrays += value.get_arrays()
            elif isinstance(value, tuple):
                arrays += value
            elif value is not None:
                arrays.append(value)
        return arrays

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Pickle without the caches."""
        return type(self), tuple(self.get_fields().values())

    @abstractmethod
    def matvec(self, x: Array) -> Array:
        """Products with a batch. If x has single precision, they may be computed in it."""

    @abstractmethod
    def diagonal(self) -> Array:
        """Shaped (p, q, r)."""

    @abstractmethod
    def to_dense(self) -> Array:
        """A new (pqr, pqr) array."""

    @abstractmethod
    def take(self, labels: BoxIndices) -> Self:
        """The term on the box of cells that these labels span."""

    def tabulate(self, pair_counts: Sequence[float]) -> Self:
        """The same term, with any tables that reading each mode's ``pair_counts`` pairs of labels amortizes."""
        return self

    def add_entries(self, rows: CellSet, columns: CellSet, out: Array) -> None:
        """Add the submatrix of these rows and columns, times their weights, to ``out``.

        This default works on the box that encloses both sets. Subclasses override it with a closed form.
        """
        labels = [np.union1d(*pair) for pair in zip(rows.labels, columns.labels)]
        box_shape = tuple(map(len, labels))
        box_term = self.take(labels)

        def find_box_indices(cell_set: CellSet) -> Array:
            indices = map(np.searchsorted, labels, np.unravel_index(cell_set.cells, cell_set.shape), strict=True)
            return np.ravel_multi_index(tuple(indices), box_shape)

        row_indices = find_box_indices(rows)
        column_indices = find_box_indices(columns)
        if prod(box_shape) <= 4 * len(rows):
            entries = box_term.to_dense()[np.ix_(row_indices, column_indices)]
            np.add.at(out, rows.output_indices, entries * np.outer(rows.weights, columns.weights))
            return
        for span in split_range(len(rows), BATCH_VALUE_COUNT // prod(rows.shape)):
            products = self.matvec(create_unit_vectors(rows.cells[span], rows.shape))
            np.add.at(out, rows.output_indices[span], rows.weights[span, None] * columns.gather(products).conj())

    def compute_pairs(self, pairs: CellPairs, shape: Shape) -> Array:
        """The entries at ``pairs`` of cells of this ``shape``. This default reads them from blocks of the matrix."""
        cells = np.flatnonzero(np.diff(pairs.starts))
        parts = []
        for span in split_range(len(cells), _PAIR_BLOCK_CELLS):
            row_cells = cells[span]
            partners = np.unique_inverse(pairs.partners[pairs.starts[row_cells[0]] : pairs.starts[row_cells[-1] + 1]])
            rows, columns = (CellSet.from_cells(shape, x, np.ones(len(x))) for x in (row_cells, partners.values))
            block = np.zeros((len(rows), len(columns)), np.result_type(float, *self.get_arrays()))
            self.add_entries(rows, columns, block)
            row_indices = np.repeat(np.arange(len(rows)), np.diff(pairs.starts)[row_cells])
            parts.append(block[row_indices, partners.inverse_indices])
        return np.concatenate(parts)


class PositiveTerm(Term):
    """A term ``R @ R.H``, which is positive semidefinite by its form."""

    @property
    @abstractmethod
    def latent_shape(self) -> tuple[int, ...]:
        """The shape of the tensors that R multiplies."""

    @abstractmethod
    def apply_root(self, z: Array) -> Array:
        """R times each of a batch."""

    @abstractmethod
    def apply_root_adjoint(self, x: Array) -> Array: ...

    def matvec(self, x: Array) -> Array:
        return self.apply_root(self.apply_root_adjoint(x))


class TrainEntriesTerm(Term):
    """A term whose entries are those of a tensor train."""

    @abstractmethod
    def _create_tables(self) -> FactorTables: ...

    @cached_property
    def _tables(self) -> FactorTables:
        return self._create_tables()

    def tabulate(self, pair_counts: Sequence[float]) -> Self:
        tabulated = replace(self)  # The tables are large, so only this copy holds them.
        object.__setattr__(tabulated, "_tables", self._tables.precompute(pair_counts))
        return tabulated

    def add_entries(self, rows: CellSet, columns: CellSet, out: Array) -> None:
        self._tables.add_entries(rows, columns, out)

    def compute_pairs(self, pairs: CellPairs, shape: Shape) -> Array:
        return self._tables.compute_pairs(pairs)


def take_rows(matrices: Sequence[Array], labels: BoxIndices) -> Matrices:
    return tuple(matrix[..., indices, :] for matrix, indices in zip(matrices, labels))


def take_cells(fields: Array, labels: BoxIndices) -> Array:
    cells = np.ravel_multi_index(np.ix_(*labels), fields.shape[-3:])
    return fields.reshape(*fields.shape[:-3], prod(fields.shape[-3:])).take(cells, axis=-1)


def _sum_outer_products(rows: Array) -> Array:
    return compute_gram(rows.reshape(len(rows), prod(rows.shape[1:])).T)


def _add_product_entries(row_values: Array, column_values: Array, rows: CellSet, out: Array) -> None:
    """Add the rows of ``row_values.T @ column_values.conj()`` to their outputs."""
    left = np.zeros((len(out), len(row_values)), out.dtype)
    np.add.at(left, rows.output_indices, row_values.T)
    right = column_values.conj()
    for span in split_range(len(out), max(64, _CACHE_VALUE_COUNT // out.shape[1])):
        out[span] += left[span] @ right


@dataclass(frozen=True, eq=False)
class DiagonalTerm(PositiveTerm):
    """Independent cells."""

    variances: Array

    @property
    def latent_shape(self) -> tuple[int, ...]:
        return self.variances.shape

    def apply_root(self, z: Array) -> Array:
        return np.sqrt(self.variances) * z

    def apply_root_adjoint(self, x: Array) -> Array:
        return self.apply_root(x)

    def matvec(self, x: Array) -> Array:
        return self.variances * x

    def add_entries(self, rows: CellSet, columns: CellSet, out: Array) -> None:
        is_shared = np.isin(rows.cells, columns.cells)
        column_indices = np.searchsorted(columns.cells, rows.cells[is_shared])
        entries = rows.gather(self.variances)[is_shared] * columns.weights[column_indices]
        np.add.at(out, (rows.output_indices[is_shared], column_indices), entries)

    def compute_pairs(self, pairs: CellPairs, shape: Shape) -> Array:
        return pairs.take_rows(self.variances) * (pairs.take_rows(np.arange(prod(shape))) == pairs.partners)

    def diagonal(self) -> Array:
        return self.variances

    def to_dense(self) -> Array:
        return np.diag(self.variances.ravel())

    def take(self, labels: BoxIndices) -> DiagonalTerm:
        return DiagonalTerm(take_cells(self.variances, labels))


@dataclass(frozen=True, eq=False)
class LowRankTerm(PositiveTerm):
    """The sum of each row's outer product with its conjugate."""

    rows: Array  # (k, p, q, r)

    @property
    def latent_shape(self) -> tuple[int, ...]:
        return (len(self.rows),)

    def apply_root(self, z: Array) -> Array:
        return map_row_blocks(lambda block: np.tensordot(block, self.rows, 1), z, 64 * z.shape[1])

    def apply_root_adjoint(self, x: Array) -> Array:
        return map_row_blocks(lambda block: compute_inner_products(block, self.rows), x, 64 * x[0].size)

    def add_entries(self, rows: CellSet, columns: CellSet, out: Array) -> None:
        _add_product_entries(rows.gather(self.rows), columns.gather(self.rows), rows, out)

    def compute_pairs(self, pairs: CellPairs, shape: Shape) -> Array:
        return compute_gram_pairs(self.rows, pairs)

    def diagonal(self) -> Array:
        return np.einsum("kabc,kabc->abc", self.rows.conj(), self.rows, dtype=np.result_type(self.rows, float)).real

    def to_dense(self) -> Array:
        return _sum_outer_products(self.rows)

    def take(self, labels: BoxIndices) -> LowRankTerm:
        return LowRankTerm(take_cells(self.rows, labels))


@dataclass(frozen=True, eq=False)
class LowRankUpdate(Term):
    """``V diag(gains) V^H`` with the ``rows`` as V, for gains of either sign. It may only be added to a larger sum.

    A root of the total needs the ``duals``: the inverse of the other terms' sum times V. A marginal's are unknown.
    """

    rows: Array  # (k, p, q, r)
    gains: Array  # (k,)
    duals: Array | None = None

    def matvec(self, x: Array) -> Array:
        outer = LowRankTerm(self.rows)
        return outer.apply_root(outer.apply_root_adjoint(x) * self.gains)

    def add_entries(self, rows: CellSet, columns: CellSet, out: Array) -> None:
        _add_product_entries(rows.gather(self.rows), self.gains[:, None] * columns.gather(self.rows), rows, out)

    def diagonal(self) -> Array:
        return np.tensordot(self.gains, square_magnitude(self.rows), 1)

    def to_dense(self) -> Array:
        flat = self.rows.reshape(len(self.rows), -1)
        return flat.T * self.gains @ flat.conj()

    def take(self, labels: BoxIndices) -> LowRankUpdate:
        return LowRankUpdate(take_cells(self.rows, labels), self.gains)


@dataclass(frozen=True, eq=False)
class TaperedTerm(PositiveTerm):
    """A `LowRankTerm` times, entry by entry, a Kronecker product of tapers."""

    rows: Array  # (k, p, q, r)
    taper_roots: Matrices  # real, with rows of unit length

    @property
    def latent_shape(self) -> tuple[int, ...]:
        return len(self.rows), *(root.shape[1] for root in self.taper_roots)

    def _split_rows(self, vector_count: int) -> list[slice]:
        """Ranges of rows whose products with ``vector_count`` vectors fit in the cache."""
        return split_range(len(self.rows), _CACHE_VALUE_COUNT // (vector_count * self.rows[0].size))

    def apply_root(self, z: Array) -> Array:
        def expand_rows(batch: Array, span: slice) -> Array:
            fields = apply_kronecker(self.taper_roots, batch[:, span].reshape(-1, *z.shape[2:]))
            return np.einsum("nkabc,kabc->nabc", fields.reshape(len(batch), -1, *fields.shape[1:]), self.rows[span])

        def multiply(batch: Array) -> Array:
            return reduce(np.add, map_parallel(partial(expand_rows, batch), self._split_rows(len(batch))))

        return map_row_blocks(multiply, z, _CACHE_VALUE_COUNT * z[0].size // self.rows.size)

    def apply_root_adjoint(self, x: Array) -> Array:
        def contract_rows(batch: Array, span: slice) -> Array:
            products = (batch[:, None] * self.rows[span].conj()).reshape(-1, *x.shape[1:])
            sums = apply_kronecker([root.T for root in self.taper_roots], products)
            return sums.reshape(len(batch), -1, *sums.shape[1:])

        def multiply(batch: Array) -> Array:
            return np.concatenate(
                list(map_parallel(partial(contract_rows, batch), self._split_rows(len(batch)))), axis=1
            )

        return map_row_blocks(multiply, x, _CACHE_VALUE_COUNT // len(self.rows))

    def matvec(self, x: Array) -> Array:
        return TaperedSum(self.rows, [1.0], [self.taper_roots]).matvec(x)

    def add_entries(self, rows: CellSet, columns: CellSet, out: Array) -> None:
        TaperedSum(self.rows, [1.0], [self.taper_roots]).add_entries(rows, columns, out)

    def diagonal(self) -> Array:
        return LowRankTerm(self.rows).diagonal()

    def to_dense(self) -> Array:
        first, middle, last = (root @ root.T for root in self.taper_roots)
        matrix = _sum_outer_products(self.rows)
        inner = form_kronecker([np.eye(1), middle, last])
        for panel, weights in zip(matrix.reshape(len(first), len(inner), len(first), -1), first):
            panel *= inner[:, None]
            panel *= weights[:, None]
        return matrix

    def take(self, labels: BoxIndices) -> TaperedTerm:
        return TaperedTerm(take_cells(self.rows, labels), take_rows(self.taper_roots, labels))


@dataclass(frozen=True, eq=False)
class SeparableTerm(TrainEntriesTerm, PositiveTerm):
    """A Kronecker product with these roots. ``spectral_scales``, if given, multiply its root's columns."""

    roots: Matrices
    spectral_scales: Array | None = None

    @property
    def latent_shape(self) -> tuple[int, ...]:
        return tuple(root.shape[1] for root in self.roots)

    def apply_root(self, z: Array) -> Array:
        return apply_kronecker(self.roots, z if self.spectral_scales is None else z * self.spectral_scales)

    def apply_root_adjoint(self, x: Array) -> Array:
        z = apply_kronecker(self._root_adjoints, x)
        return z if self.spectral_scales is None else z * self.spectral_scales

    @cached_property
    def _root_adjoints(self) -> list[Array]:
        return [np.ascontiguousarray(conjugate_transpose(root)) for root in self.roots]

    @cached_property
    def _mode_covariances(self) -> list[Array]:
        return [root @ conjugate_transpose(root) for root in self.roots]

    def matvec(self, x: Array) -> Array:
        if self.spectral_scales is None:
            return apply_kronecker(self._mode_covariances, x)
        z = apply_kronecker(self._root_adjoints, x)
        z *= cast_to_precision(z, self.spectral_scales) ** 2
        return apply_kronecker(self.roots, z)

    @property
    def spectrum(self) -> Array:
        """The variance along each column of the Kronecker product of the roots."""
        return np.ones(self.latent_shape) if self.spectral_scales is None else self.spectral_scales.astype(float) ** 2

    def _create_tables(self) -> FactorTables:
        return FactorTables.from_spectrum(self.roots, self.spectrum)

    def tabulate(self, pair_counts: Sequence[float]) -> Self:
        return self if self.spectral_scales is None else super().tabulate(pair_counts)

    def add_entries(self, rows: CellSet, columns: CellSet, out: Array) -> None:
        if self.spectral_scales is None:
            add_kronecker_entries(self._mode_covariances, rows, columns, out)
        else:
            super().add_entries(rows, columns, out)

    def diagonal(self) -> Array:
        return apply_kronecker([square_magnitude(root) for root in self.roots], self.spectrum[None])[0]

    def to_dense(self) -> Array:
        if self.spectral_scales is None:
            return form_kronecker([root @ conjugate_transpose(root) for root in self.roots])
        # A train with one outer factor for each column of the outer roots.
        A, B, C = self.roots
        U, V = (root.T[:, :, None] * root.T.conj()[:, None] for root in (A, C))
        W = (B * self.spectral_scales.swapaxes(1, 2)[:, :, None] ** 2) @ conjugate_transpose(B)
        return TensorTrain(U, W, V).to_dense()

    def take(self, labels: BoxIndices) -> SeparableTerm:
        return SeparableTerm(take_rows(self.roots, labels), self.spectral_scales)

    def premultiply(self, matrices: Sequence[Array]) -> SeparableTerm:
        """The term whose root is ``kron(*matrices)`` times this one's."""
        return SeparableTerm(tuple(A @ root for A, root in zip(matrices, self.roots)), self.spectral_scales)


@dataclass(frozen=True, eq=False)
class SquaredTrainTerm(TrainEntriesTerm, PositiveTerm):
    """A tensor train times its own adjoint."""

    factors: Matrices

    @cached_property
    def _train(self) -> TensorTrain:
        return TensorTrain(*self.factors)

    @property
    def latent_shape(self) -> tuple[int, ...]:
        return self._train.shape

    def apply_root(self, z: Array) -> Array:
        return self._train.matvec(z)

    def apply_root_adjoint(self, x: Array) -> Array:
        return self._train.adjoint.matvec(x)

    def _create_tables(self) -> FactorTables:
        return FactorTables.from_train_root(self._train)

    def diagonal(self) -> Array:
        U, W, V = self.factors
        J, K = self._train.ranks
        first, last = (
            (rows @ conjugate_transpose(rows)).reshape(len(rows), -1) for rows in (U.swapaxes(0, 1), V.swapaxes(0, 1))
        )

        def compute_slices(labels: slice) -> Array:
            rows = np.moveaxis(W[:, :, labels], 2, 0).reshape(-1, J * K, W.shape[3])
            pairs = (rows @ conjugate_transpose(rows)).reshape(-1, J, K, J, K)
            return (first @ pairs.swapaxes(2, 3).reshape(-1, J * J, K * K) @ last.T).real

        spans = split_range(W.shape[2], 2 * _CACHE_VALUE_COUNT // (J * K) ** 2)
        return np.concatenate(list(map_parallel(compute_slices, spans))).swapaxes(0, 1)

    def to_dense(self) -> Array:
        """By the smaller of two intermediates: the dense root, or the square as a train."""
        U, W, V = self.factors
        if prod(W.shape[:3]) ** 2 < U[0].size * W[0, 0].size * V[0].size:
            return self._train.multiply_by_adjoint().to_dense()
        return compute_gram(self._train.to_dense())

    def take(self, labels: BoxIndices) -> SquaredTrainTerm:
        return SquaredTrainTerm(take_rows(self.factors, labels))

    def premultiply(self, matrices: Sequence[Array]) -> SquaredTrainTerm:
        """The term whose root is ``kron(*matrices)`` times this one's."""
        return SquaredTrainTerm(self._train.premultiply(matrices).factors)


@dataclass(frozen=True, eq=False)
class ScaledTerm(PositiveTerm):
    """``diag(scales) @ term @ diag(scales)``."""

    term: PositiveTerm
    scales: Array  # (p, q, r), positive

    @property
    def latent_shape(self) -> tuple[int, ...]:
        return self.term.latent_shape

    def apply_root(self, z: Array) -> Array:
        return self.term.apply_root(z) * self.scales

    def apply_root_adjoint(self, x: Array) -> Array:
        return self.term.apply_root_adjoint(x * self.scales)

    def matvec(self, x: Array) -> Array:
        return self.term.matvec(cast_to_precision(x, x * self.scales)) * self.scales

    def tabulate(self, pair_counts: Sequence[float]) -> ScaledTerm:
        return ScaledTerm(self.term.tabulate(pair_counts), self.scales)

    def add_entries(self, rows: CellSet, columns: CellSet, out: Array) -> None:
        self.term.add_entries(rows.scale(self.scales), columns.scale(self.scales), out)

    def compute_pairs(self, pairs: CellPairs, shape: Shape) -> Array:
        return self.term.compute_pairs(pairs, shape) * pairs.take_products(self.scales)

    def diagonal(self) -> Array:
        return self.term.diagonal() * self.scales**2

    def to_dense(self) -> Array:
        matrix = self.term.to_dense()
        matrix *= self.scales.reshape(-1, 1)
        matrix *= self.scales.reshape(1, -1)
        return matrix

    def take(self, labels: BoxIndices) -> ScaledTerm:
        return ScaledTerm(self.term.take(labels), take_cells(self.scales, labels))


@dataclass(frozen=True, eq=False)
class TrainTerm(TrainEntriesTerm):
    """A tensor train, which may be indefinite."""

    factors: Matrices

    def matvec(self, x: Array) -> Array:
        return TensorTrain(*self.factors).matvec(x)

    def _create_tables(self) -> FactorTables:
        return FactorTables.from_train(TensorTrain(*self.factors))

    def diagonal(self) -> Array:
        return TensorTrain(*self.factors).diagonal()

    def to_dense(self) -> Array:
        return TensorTrain(*self.factors).to_dense()

    def take(self, labels: BoxIndices) -> TrainTerm:
        rows = take_rows(self.factors, labels)
        return TrainTerm(tuple(factor[..., indices] for factor, indices in zip(rows, labels)))
