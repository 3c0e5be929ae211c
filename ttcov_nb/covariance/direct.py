"""Dense matrices of observed values, and conditioning through their factorizations or through the precision."""

from collections.abc import Iterator
from functools import cached_property
from itertools import product

import numpy as np
import scipy.linalg
from scipy.sparse import diags_array

from ..linalg.cholesky import Cholesky, PseudoInverse, factorize
from ..linalg.elementwise import conjugate_transpose, invert_nonzero, square_magnitude
from ..runtime import Array, Shape
from ..runtime.blas import allow_blas_threads
from ..runtime.memory import require_memory
from ..runtime.progress import refresh_progress, report_progress
from ..runtime.threads import BATCH_VALUE_COUNT, map_parallel, run_parallel, split_range
from .covariance import Covariance, DefiniteCovariance, WeightedTerm
from .observation import Observation, Stencil
from .preconditioner import SpectralPreconditioner
from .terms import SeparableTerm
from .whitening import Whitening

_BLOCK_VALUE_COUNT = 2**24
_MIN_BLOCK_ROW_COUNT = 512
_BOX_VALUE_COUNT = 2**21
_MIN_BOX_CELL_COUNT = 512
# Exact observations through an operator repeat each other if a Cholesky pivot is below this share of its variance.
_MIN_OPERATOR_PIVOT = 1e-12
_MIN_RELATIVE_NOISE = 1e-10  # More exact observations than cells would contradict each other.


def compute_cross_covariance(covariance: Covariance, rows: Stencil, columns: Stencil) -> Array:
    """``H_rows C H_columns^H``, from the entries of C between the two stencils' cells."""
    block = covariance.compute_entries(rows.cells, columns.cells, rows.weights)
    if columns.weights is not None:
        block = block @ columns.weights.conj().T
    return block


def form_observed_covariance(covariance: Covariance, observation: Observation, dense: Array | None = None) -> Array:
    """``K = H C H^H + N``. ``dense`` is C, if it has been formed."""
    count = len(observation)
    operator = observation.operator
    matrix = np.empty((count, count), np.result_type(covariance.dtype, float if operator is None else operator.dtype))

    def fill_from_entries(span: slice) -> None:
        columns = observation.take(slice(span.stop)).compute_stencil()
        block = compute_cross_covariance(covariance, observation.take(span).compute_stencil(), columns)
        matrix[span, : span.stop] = block
        matrix[: span.start, span] = block[:, : span.start].conj().T

    if dense is not None and operator is None:
        dense.take(observation.entries, axis=0).take(observation.entries, axis=1, out=matrix, mode="clip")
    elif dense is not None:
        cross = observation.apply(dense.T.reshape(-1, *covariance.shape))
        matrix[:] = observation.apply(cross.T.conj().reshape(-1, *covariance.shape)).T
    elif observation.has_stencil:
        cell_count = len(observation.compute_stencil().cells)
        max_row_count = _BLOCK_VALUE_COUNT // cell_count
        row_count = max(_MIN_BLOCK_ROW_COUNT, count // 3 + 1)  # Blocks stop at the diagonal, so three save a third.
        run_parallel(fill_from_entries, split_range(count, min(row_count, max_row_count)))
    else:
        for span in split_range(count, BATCH_VALUE_COUNT // covariance.support.size):
            fields = observation.adjoint(np.eye(span.stop - span.start, count, span.start))
            matrix[:, span] = observation.apply(covariance.matvec(fields)).T
    if observation.noise is not None:
        matrix.flat[:: count + 1] += observation.noise
    return matrix


class RangeCholesky:
    """The factorization of a covariance whose modes lost rank, in whitened coordinates, which span its range."""

    def __init__(self, covariance: DefiniteCovariance, support: Observation, matrix: Array) -> None:
        self._transform = SpectralPreconditioner(covariance.whitening, support)
        self._factor = factorize(self._transform.apply(self._transform.apply(matrix.T).T.conj()).T)
        self.rank = self._factor.rank
        self.logdet = self._factor.logdet + covariance.whitening.logdet

    def solve(self, rows: Array) -> Array:
        return self._transform.apply_adjoint(self._factor.solve(self._transform.apply(rows)))

    def whiten(self, rows: Array) -> Array:
        return self._transform.rotate_to_values(self._factor.whiten(self._transform.apply(rows)))

    def compute_distances(self, rows: Array) -> Array:
        return self._factor.compute_distances(self._transform.apply(rows))


class CellSpaceSolver:
    """Conditioning on more noisy observations than they have cells, in the space of those cells.

    With ``G = H^H N^-1 H`` there, ``H^H K^-1 = (I + G C)^-1 H^H N^-1``. The matrices are scaled to unit variances.
    """

    def __init__(self, covariance: Covariance, observation: Observation) -> None:
        cells, weights = observation.compute_stencil()
        assert weights is not None
        require_memory(4 * len(cells) ** 2, f"The covariance of {len(cells):,} observed cells", "Select a region.")
        self.cells = Observation(covariance.shape, cells)
        std = np.sqrt(covariance.diagonal.ravel()[cells])
        self._inverse_std = invert_nonzero(std)
        scaled = weights @ diags_array(std)
        min_noise = _MIN_RELATIVE_NOISE * (abs(scaled) ** 2).sum(axis=1)
        noise = min_noise if observation.noise is None else np.maximum(observation.noise, min_noise)
        self._weighted_adjoint = scaled.conj().T @ diags_array(invert_nonzero(noise))
        self._information = self._weighted_adjoint @ scaled
        correlations = form_observed_covariance(covariance, self.cells) * np.outer(self._inverse_std, self._inverse_std)
        with allow_blas_threads(len(cells) ** 3):
            self._factor = scipy.linalg.lu_factor(np.eye(len(cells)) + self._information @ correlations)

    def _solve(self, columns: Array) -> Array:
        with allow_blas_threads(columns.size * len(columns)):
            return scipy.linalg.lu_solve(self._factor, columns)

    def compute_weight_fields(self, rows: Array) -> Array:
        """``H^H K^-1 y`` for each row y, as fields."""
        return self.cells.adjoint(self._solve(self._weighted_adjoint @ rows.T).T * self._inverse_std)

    @cached_property
    def _precision(self) -> Array:
        return self._solve(self._information.toarray()) * np.outer(self._inverse_std, self._inverse_std)

    def compute_distances(self, rows: Array) -> Array:
        """``x^H H^H K^-1 H x`` for each row x of values at the cells."""
        return np.vecdot(rows, rows @ self._precision.T).real


type Factorization = Cholesky | PseudoInverse | RangeCholesky


def factorize_observation(
    covariance: DefiniteCovariance, observation: Observation, dense: Array | None = None
) -> Factorization:
    """The factorization of K that suits its rank."""
    count = len(observation)
    require_memory(
        3 * count**2, f"The dense covariance of {count:,} observed values", "Select a region with model.sel."
    )
    matrix = form_observed_covariance(covariance, observation, dense)
    if observation.operator is not None:
        return factorize(matrix, _MIN_OPERATOR_PIVOT)
    whitening = covariance.whitening
    if not whitening.is_singular or (observation.noise is not None and observation.noise.all()):
        return factorize(matrix)
    if observation.noise is None and count == np.count_nonzero(whitening.nonzero_variance_mask):
        return RangeCholesky(covariance, observation, matrix)
    return PseudoInverse(matrix)


def compute_separable_logdet(whitening: Whitening, gaps: Array) -> float:
    """``logdet(S_OO) = logdet(S) + logdet((S^-1)_GG)``, for the whitening's Kronecker product S and a mask G."""
    if not gaps.any():
        return whitening.logdet
    term = SeparableTerm(tuple(map(conjugate_transpose, whitening.inverse_roots)))
    precision = Covariance({"separable": WeightedTerm(1.0, term)}, gaps)
    factor = Cholesky(form_observed_covariance(precision, Observation(gaps.shape, np.flatnonzero(gaps))))
    return whitening.logdet + factor.logdet - 2 * float(np.log(whitening.scales[gaps]).sum())


def _split_into_boxes(shape: Shape, cell_count: int) -> list[tuple[slice, ...]]:
    """Near-cubic boxes of about ``cell_count`` cells, which have the fewest labels for their size."""
    spans: list[list[slice]] = [[], [], []]
    remaining = float(max(cell_count, 1))
    for index, mode in enumerate(np.argsort(shape)):
        spans[mode] = split_range(shape[mode], round(remaining ** (1 / (3 - index))))
        remaining /= shape[mode] / len(spans[mode])
    return list(product(*spans))


def _compute_explained_by_box(
    covariance: Covariance, observation: Observation, factor: Factorization | CellSpaceSolver, targets: Array
) -> Array:
    """From the entries of C between the observed cells and each box of cells."""
    stencil = observation.compute_stencil()
    boxes = _split_into_boxes(covariance.shape, max(_MIN_BOX_CELL_COUNT, _BOX_VALUE_COUNT // len(observation)))
    observed_label_counts = [len(np.unique(labels)) for labels in np.unravel_index(stencil.cells, covariance.shape)]
    box_label_counts = np.sum([[span.stop - span.start for span in box] for box in boxes], axis=0)
    tabulated = covariance.tabulate(observed_label_counts * box_label_counts)
    flat_indices = np.arange(targets.size).reshape(targets.shape)
    explained = np.zeros(targets.size)

    def fill_box(box: tuple[slice, ...]) -> None:
        cells = flat_indices[box][targets[box]]
        if len(cells):
            explained[cells] = factor.compute_distances(compute_cross_covariance(tabulated, stencil, Stencil(cells)).T)

    for index, _ in enumerate(map_parallel(fill_box, boxes)):
        report_progress("Conditional variances", (index + 1) / len(boxes))
    return explained


def compute_explained_variances(
    covariance: Covariance,
    observation: Observation,
    factor: Factorization | CellSpaceSolver,
    targets: Array,
    dense: Array | None,
) -> Array:
    """``diag(C H^H K^-1 H C)`` as a field, at least on the mask ``targets``. ``H C`` is formed in blocks."""
    explained = np.zeros(covariance.support.size)
    if dense is not None:
        explained = factor.compute_distances(observation.apply(dense.T.reshape(-1, *covariance.shape)))
    elif observation.has_stencil:
        explained = _compute_explained_by_box(covariance, observation, factor, targets)
    else:
        assert not isinstance(factor, CellSpaceSolver)
        inverse_root = factor.whiten(np.eye(len(observation))).T.conj()
        for span in split_range(len(observation), BATCH_VALUE_COUNT // covariance.support.size):
            fields = covariance.matvec(observation.adjoint(inverse_root[span]))
            explained += square_magnitude(fields).sum(axis=0).ravel()
            report_progress("Conditional variances", span.stop / len(observation))
    return explained.reshape(covariance.shape)


class PrecisionConditional:
    """Conditioning on all cells but the gaps G, through the precision matrix Q: ``x_G = -Q_GG^-1 Q_GO x_O``.

    ``columns`` (values, union) holds Q at the columns ``union``, which include every pattern's gaps. Patterns with
    equally many gaps and rows are factorized as one stack.
    """

    def __init__(self, columns: Array, union: Array, gap_masks: Array) -> None:
        self._columns = columns
        self._union = union
        self._gap_masks = gap_masks[:, union]
        # A unit diagonal makes the pivoting of the LU factorization independent of the cells' units.
        self._scales = columns[union, np.arange(len(union))].real ** -0.5
        self._scaled_precision = columns[union] * self._scales * self._scales[:, None]

    def _iterate_stacks(self, row_counts: Array) -> Iterator[tuple[Array, Array, Array]]:
        """Some patterns, their gaps' indices into the union, and their scaled blocks Q_GG."""
        gap_counts = self._gap_masks.sum(axis=1)
        for gap_count, row_count in sorted(set(zip(gap_counts.tolist(), row_counts.tolist()))):
            group = np.flatnonzero((gap_counts == gap_count) & (row_counts == row_count))
            for span in split_range(len(group), BATCH_VALUE_COUNT // max(1, gap_count**2)):
                refresh_progress()
                patterns = group[span]
                gaps = np.nonzero(self._gap_masks[patterns])[1].reshape(len(patterns), gap_count)
                yield patterns, gaps, self._scaled_precision[gaps[:, :, None], gaps[:, None]]

    def fill_gaps(self, values: Array, row_patterns: Array) -> Array:
        """The rows of ``values``, which are zero at their gaps, with the conditional means there."""
        filled = values.astype(np.result_type(values, self._columns))
        rhs = (filled @ self._columns.conj()) * -self._scales
        row_counts = np.bincount(row_patterns, minlength=len(self._gap_masks))
        sorted_rows = np.argsort(row_patterns, kind="stable")
        starts = np.cumsum(row_counts) - row_counts
        for patterns, gaps, blocks in self._iterate_stacks(row_counts):
            rows = sorted_rows[starts[patterns, None] + np.arange(row_counts[patterns[0]])][:, None]
            gaps = gaps[:, :, None]
            filled[rows, self._union[gaps]] = np.linalg.solve(blocks, rhs[rows, gaps]) * self._scales[gaps]
        return filled

    def compute_variances(self) -> Array:
        """``diag(Q_GG^-1)`` for each pattern, as rows (patterns, values)."""
        variances = np.zeros((len(self._gap_masks), len(self._columns)))
        for patterns, gaps, blocks in self._iterate_stacks(np.ones(len(variances), int)):
            diagonals = np.linalg.inv(blocks).diagonal(axis1=1, axis2=2).real
            variances[patterns[:, None], self._union[gaps]] = diagonals * self._scales[gaps] ** 2
        return variances

    def compute_logdets(self) -> Array:
        """``logdet(Q_GG)`` for each pattern, which is ``logdet(C_OO) - logdet(C)``."""
        logdets = np.zeros(len(self._gap_masks))
        for patterns, gaps, blocks in self._iterate_stacks(np.ones(len(logdets), int)):
            logdets[patterns] = np.linalg.slogdet(blocks).logabsdet - 2 * np.log(self._scales[gaps]).sum(axis=1)
        return logdets
