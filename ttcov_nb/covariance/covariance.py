"""An estimated covariance, and the operations that need no inverse."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, reduce
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from ..decomposition.train import TensorTrain
from ..linalg.elementwise import conjugate_transpose, invert_nonzero
from ..linalg.krylov import apply_in_single_precision
from ..linalg.vecchia import CellPairs
from ..runtime import Array, Shape
from ..runtime.memory import require_memory
from ..runtime.progress import refresh_progress
from ..runtime.threads import map_row_blocks, run_parallel, split_range
from .entries import CellSet
from .tapered import TaperedSum
from .terms import (
    BoxIndices,
    LowRankTerm,
    LowRankUpdate,
    PositiveTerm,
    ScaledTerm,
    SeparableTerm,
    TaperedTerm,
    Term,
    TrainTerm,
)
from .whitening import Whitening

_CACHE_VALUE_COUNT = 2**17
LARGE_SCALE_TERM = "large_scales"  # the name of a covariance's only `LowRankUpdate`


class WeightedTerm(NamedTuple):
    weight: float
    term: Term


class _RootBlock(NamedTuple):
    """A term's part of the root of a sum of positive terms."""

    scale: float
    term: PositiveTerm
    columns: slice


@dataclass(frozen=True, eq=False)
class Covariance:
    """The weighted sum of the terms, with rows and columns times the cells' scales; zero off the support.

    A `DefiniteCovariance` is positive definite by construction, and a `TrainCovariance` may be indefinite.
    """

    terms: Mapping[str, WeightedTerm]
    support: Array

    def as_train(self) -> TensorTrain | None:
        """The tensor train that is the whole covariance, if there is one."""
        return None

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Pickle without the caches."""
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @property
    def shape(self) -> Shape:
        return self.support.shape

    @cached_property
    def scales(self) -> Array:
        return self.support * 1.0

    @cached_property
    def _fused_terms(self) -> list[tuple[float, Term | TaperedSum]]:
        """The weighted terms, with those that have the first tapered term's rows merged into one."""
        tapered = [term for _, term in self.terms.values() if isinstance(term, TaperedTerm)]
        if not tapered:
            return list(self.terms.values())
        rows = tapered[0].rows
        constant_taper = tuple(np.ones((length, 1)) for length in self.shape)
        fused: list[tuple[float, Term | TaperedSum]] = []
        weights = []
        roots = []
        for weight, term in self.terms.values():
            if isinstance(term, TaperedTerm | LowRankTerm) and (term.rows is rows or np.array_equal(term.rows, rows)):
                weights.append(weight)
                roots.append(term.taper_roots if isinstance(term, TaperedTerm) else constant_taper)
            else:
                fused.append((weight, term))
        return [*fused, (1.0, TaperedSum(rows, weights, roots))]

    def matvec(self, x: Array, single_precision: bool = False) -> Array:
        """Products with a batch (n, p, q, r) of finite values. ``single_precision`` about halves their time."""

        def multiply_terms(standardized: Array) -> Array:
            total = np.zeros(standardized.shape, np.result_type(standardized, self.dtype))
            for weight, term in self._fused_terms:
                total += weight * term.matvec(standardized)
            return total

        def multiply(batch: Array) -> Array:
            scaled = batch * self.scales
            total = apply_in_single_precision(multiply_terms, scaled) if single_precision else multiply_terms(scaled)
            total *= self.scales
            return total

        return map_row_blocks(multiply, x, _CACHE_VALUE_COUNT)

    def compute_term_variances(self) -> dict[str, Array]:
        return {name: weight * term.diagonal() * self.scales**2 for name, (weight, term) in self.terms.items()}

    @cached_property
    def diagonal(self) -> Array:
        """The variances, shaped (p, q, r)."""
        return reduce(np.add, self.compute_term_variances().values())

    @cached_property
    def dtype(self) -> np.dtype:
        return np.result_type(float, *(array for _, term in self.terms.values() for array in term.get_arrays()))

    def to_dense(self, scales: Array | None = None) -> Array:
        """The (pqr, pqr) matrix, with ``scales`` instead of the cells' own if given."""
        require_memory(
            min(2, len(self.terms)) * self.support.size**2 * self.dtype.itemsize / 8,
            f"The dense covariance of {self.support.size:,} variables",
            "Use variance(), covariance_with(), matvec() or as_linear_operator(), which never form it.",
        )
        return _sum_dense_terms(self.terms.values(), self.scales if scales is None else scales)

    def compute_box_matrix(self, labels: BoxIndices) -> Array:
        """The dense matrix among the cells that these labels span."""
        terms = (WeightedTerm(weight, term.take(labels)) for weight, term in self.terms.values())
        return _sum_dense_terms(terms, self.scales[np.ix_(*labels)])

    def compute_entries(self, row_cells: Array, column_cells: Array, row_weights: csr_array | None = None) -> Array:
        """The submatrix at two non-empty sets of increasing flat indices, from each term's closed form.

        With ``row_weights``, the result is that matrix times the submatrix, which is never formed.
        """
        rows = CellSet.from_cells(self.shape, row_cells, self.scales.ravel()[row_cells])
        columns = CellSet.from_cells(self.shape, column_cells, self.scales.ravel()[column_cells])
        if row_weights is None:
            entries = np.zeros((len(rows), len(columns)), self.dtype)
        else:
            entries = np.zeros((row_weights.shape[0], len(columns)), np.result_type(self.dtype, row_weights.dtype))
            if not row_weights.nnz:
                return entries
            rows = rows.combine_rows(row_weights)
        for weight, term in self._fused_terms:
            refresh_progress()
            term.add_entries(rows.scale(weight), columns, entries)
        return entries

    def compute_standardized_pairs(self, pairs: CellPairs) -> Array:
        """The weighted sum of the terms at ``pairs`` of cells, without the cells' scales."""
        entries = np.zeros(len(pairs.partners), self.dtype)
        for weight, term in self._fused_terms:
            refresh_progress()
            entries += weight * term.compute_pairs(pairs, self.shape)
        return entries

    def take(self, labels: BoxIndices) -> Self:
        """The marginal on the box of cells that these labels span."""
        terms = {name: WeightedTerm(weight, term.take(labels)) for name, (weight, term) in self.terms.items()}
        return replace(self, terms=terms, support=self.support[np.ix_(*labels)])

    def add_term(self, name: str, term: Term) -> Self:
        """The sum with one more term, of weight 1. That outdates the duals of a low-rank update."""
        terms = {
            key: WeightedTerm(weight, replace(old, duals=None) if isinstance(old, LowRankUpdate) else old)
            for key, (weight, old) in self.terms.items()
        }
        return replace(self, terms={**terms, name: WeightedTerm(1.0, term)})

    def tabulate(self, pair_counts: Sequence[float]) -> Self:
        """The same covariance, prepared for calls of `compute_entries` that read ``pair_counts`` pairs of labels."""
        terms = {name: WeightedTerm(weight, term.tabulate(pair_counts)) for name, (weight, term) in self.terms.items()}
        return replace(self, terms=terms)

    @cached_property
    def _summed_terms(self) -> list[WeightedTerm]:
        """The terms other than the low-rank update."""
        return [weighted for name, weighted in self.terms.items() if name != LARGE_SCALE_TERM]

    @property
    def has_root(self) -> bool:
        return all(weight > 0 and isinstance(term, PositiveTerm) for weight, term in self._summed_terms)

    @cached_property
    def _root_blocks(self) -> list[_RootBlock]:
        blocks = []
        start = 0
        for weight, term in self._summed_terms:
            assert isinstance(term, PositiveTerm)
            stop = start + prod(term.latent_shape)
            blocks.append(_RootBlock(weight**0.5, term, slice(start, stop)))
            start = stop
        return blocks

    @property
    def root_width(self) -> int:
        return self._root_blocks[-1].columns.stop

    def apply_root(self, z: Array) -> Array:
        """The roots of all terms but the update, concatenated horizontally, times rows (n, root_width)."""
        parts = (
            scale * term.apply_root(z[:, columns].reshape(len(z), *term.latent_shape))
            for scale, term, columns in self._root_blocks
        )
        return reduce(np.add, parts) * self.scales

    def apply_root_adjoint(self, x: Array) -> Array:
        scaled = x * self.scales
        parts = [scale * term.apply_root_adjoint(scaled).reshape(len(x), -1) for scale, term, _ in self._root_blocks]
        return np.hstack(parts)


@dataclass(frozen=True, eq=False)
class TrainCovariance(Covariance):
    """A plain tensor train, as the paper's estimators return it. It may be indefinite."""

    @classmethod
    def from_train(cls, train: TensorTrain, support: Array) -> TrainCovariance:
        return cls({"train": WeightedTerm(1.0, TrainTerm(train.factors))}, support)

    def as_train(self) -> TensorTrain | None:
        term = self.terms["train"].term
        return TensorTrain(*term.factors) if isinstance(term, TrainTerm) and self.support.all() else None


@dataclass(frozen=True, eq=False)
class DefiniteCovariance(Covariance):
    """A positive definite covariance. ``whitening`` holds the cells' scales and a separable approximation."""

    whitening: Whitening

    @classmethod
    def from_whitening(cls, whitening: Whitening, support: Array, name: str = "separable") -> DefiniteCovariance:
        """The Kronecker product of a ``whitening``, as one term of this ``name``."""
        return cls({name: WeightedTerm(1.0, SeparableTerm(tuple(whitening.roots)))}, support, whitening)

    @cached_property
    def scales(self) -> Array:
        return self.support * self.whitening.scales

    @cached_property
    def mode_correlations(self) -> list[Array]:
        """The correlations among each mode's labels in the separable approximation."""
        roots = [root * invert_nonzero(np.linalg.norm(root, axis=1, keepdims=True)) for root in self.whitening.roots]
        return [root @ conjugate_transpose(root) for root in roots]

    @cached_property
    def preconditioning_whitening(self) -> Whitening:
        """`whitening` with the weighted mean of the scaled terms' own cell scales.

        Those scales vary from cell to cell, so a smooth field times them is far from white under `whitening`.
        """
        scaled = [(weight, term) for weight, term in self.terms.values() if isinstance(term, ScaledTerm) and weight > 0]
        if not scaled:
            return self.whitening
        weights = [weight for weight, _ in scaled]
        return self.rescale(np.average([term.scales for _, term in scaled], axis=0, weights=weights)).whitening

    @property
    def is_separable(self) -> bool:
        """Whether it is the Kronecker product of its whitening, as the separable fit is."""
        (weight, term), *others = self.terms.values()
        is_kronecker = isinstance(term, SeparableTerm) and term.spectral_scales is None
        return is_kronecker and weight == 1 and not others and self.whitening.spectral_scales is None

    def take(self, labels: BoxIndices) -> Self:
        return replace(super().take(labels), whitening=self.whitening.take(labels))

    def rescale(self, factors: Array) -> DefiniteCovariance:
        """The covariance of the cells times ``factors``."""
        whitening = self.whitening
        cell_scales = factors if whitening.cell_scales is None else factors * whitening.cell_scales
        return replace(self, whitening=replace(whitening, cell_scales=cell_scales))


def _scale_and_add(matrix: Array, weight: float, scales: Array, total: Array | None) -> Array:
    """``total + weight * diag(scales) @ matrix @ diag(scales)``, which may overwrite ``matrix``."""
    if total is not None and np.iscomplexobj(total):
        matrix = matrix.astype(complex, copy=False)

    def update_rows(rows: slice) -> None:
        matrix[rows] *= scales * (weight * scales[rows, None])
        if total is not None:
            matrix[rows] += total[rows]

    if total is not None or weight != 1 or (scales != 1).any():
        run_parallel(update_rows, split_range(len(matrix), _CACHE_VALUE_COUNT // len(matrix)))
    return matrix


def _sum_dense_terms(terms: Iterable[WeightedTerm], scales: Array) -> Array:
    """The dense sum of the terms, with rows and columns scaled. At most two matrices are held at a time."""
    first, *others = terms
    total = _scale_and_add(first.term.to_dense(), first.weight, scales.ravel(), None)
    for weight, term in others:
        total = _scale_and_add(term.to_dense(), weight, scales.ravel(), total)
    return total
