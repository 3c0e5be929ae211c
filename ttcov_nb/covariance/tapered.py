"""Products and entries of several tapered copies of one low-rank matrix, in one pass over its rows."""

from collections.abc import Sequence
from functools import cached_property, partial, reduce
from itertools import pairwise

import numpy as np

from ..decomposition.train import TensorTrain
from ..kernels.products import transpose_matrix
from ..kernels.tapered import accumulate_row_products, accumulate_tapered_entries, form_row_products
from ..linalg.elementwise import to_single
from ..linalg.panels import PanelMatrix
from ..linalg.vecchia import CellPairs
from ..runtime import Array, Shape
from ..runtime.threads import map_parallel, map_row_blocks, split_range
from .entries import CellSet, compute_gram_pairs
from .factor_tables import FactorTables

_CACHE_VALUE_COUNT = 2**18
_GRAM_VALUE_COUNT = 2**16
_TASK_VALUE_COUNT = 2**20
_MIN_TASK_ROW_COUNT = 10


def _taper_rows(roots: Sequence[PanelMatrix], matrix: Array) -> None:
    """Multiply each row of ``matrix``, in place, by the Kronecker product of the roots' tapers and an identity."""
    if not roots:
        return
    root, *other_roots = roots
    transposed = np.empty(matrix.shape[::-1], matrix.dtype)
    transpose_matrix(matrix, transposed)
    latent = root.multiply_transposed(transposed)
    _taper_rows(other_roots, latent)
    root.multiply(latent, out=transposed)
    transpose_matrix(transposed, matrix)


class _TaperOperator:
    """The weighted sum T of Kronecker products of tapers, in one precision."""

    def __init__(self, weights: Array, roots: Sequence[Sequence[Array]], dtype: np.dtype) -> None:
        modes = [mode for mode in range(3) if len(roots[0][mode]) > 1] or [0]
        # A mode of length 1 has no product; its root's squared norm joins the weight.
        for mode in {0, 1, 2} - set(modes):
            weights = weights * [np.sum(taper[mode] ** 2) for taper in roots]
        self._weights = weights.astype(dtype)
        # Only the first mode's products act on full-size arrays, so all tapers share them.
        first_mode, *other_modes = modes
        self.label_count = len(roots[0][first_mode])
        self._first_root = PanelMatrix(np.hstack([taper[first_mode] for taper in roots], dtype=dtype))
        ends = np.cumsum([taper[first_mode].shape[1] for taper in roots])
        self._spans = [slice(start, stop) for start, stop in pairwise([0, *ends])]
        self._other_roots = [[PanelMatrix(taper[mode].astype(dtype)) for mode in other_modes] for taper in roots]

    def apply_in_place(self, fields: Array) -> None:
        """Overwrite C-contiguous ``fields`` (labels of the first mode, ..., other modes' cells) with T times them."""
        latent = self._first_root.multiply_transposed(fields)
        for span, weight, roots in zip(self._spans, self._weights, self._other_roots):
            latent[span] *= weight
            _taper_rows(roots, latent[span].reshape(-1, fields.shape[-1]))
        self._first_root.multiply(latent, out=fields)


class TaperedSum:
    """``(sum_k rows[k] rows[k]^H) * sum_t weights[t] kron(R_t0 R_t0^T, R_t1 R_t1^T, R_t2 R_t2^T)``, entrywise.

    ``roots[t][mode]`` is the real matrix R_t,mode. With T the sum of the tapers, the product with x is
    ``sum_k rows[k] * (T @ (conj(rows[k]) * x))``.
    """

    def __init__(self, rows: Array, weights: Sequence[float], roots: Sequence[Sequence[Array]]) -> None:
        self._rows = rows
        self._weights = np.array(weights)
        self._roots = roots
        self._operators: dict[np.dtype, _TaperOperator] = {}

    @cached_property
    def _single_precision_rows(self) -> Array:
        return to_single(self._rows)

    def _multiply_rows(self, x: Array, span: slice) -> Array:
        """The part of the product that ``rows[span]`` contribute, in the precision of x."""
        precision = x.real.dtype
        if precision not in self._operators:
            self._operators[precision] = _TaperOperator(self._weights, self._roots, precision)
        operator = self._operators[precision]
        rows = (self._single_precision_rows if precision == np.float32 else self._rows)[span]
        rows = rows.reshape(len(rows), operator.label_count, -1)
        vectors = np.ascontiguousarray(x, np.result_type(x, rows)).reshape(len(x), *rows.shape[1:])
        total = np.zeros_like(vectors)
        blocks = split_range(len(rows), _CACHE_VALUE_COUNT // x.size)
        # One buffer serves all blocks, as the page faults of a new array cost as much as its products.
        buffer = np.empty(max(block.stop - block.start for block in blocks) * x.size, total.dtype)
        for block in blocks:
            row_count = block.stop - block.start
            fields = buffer[: row_count * x.size].reshape(operator.label_count, len(x), row_count, -1)
            form_row_products(rows[block], vectors, fields)
            operator.apply_in_place(fields)
            accumulate_row_products(rows[block], fields, total)
        return total.reshape(x.shape)

    def matvec(self, x: Array) -> Array:
        def multiply(batch: Array) -> Array:
            spans = split_range(len(self._rows), max(_MIN_TASK_ROW_COUNT, _TASK_VALUE_COUNT // batch.size))
            return reduce(np.add, map_parallel(partial(self._multiply_rows, batch), spans))

        return map_row_blocks(multiply, x, _CACHE_VALUE_COUNT // len(self._rows))

    def add_entries(self, rows: CellSet, columns: CellSet, out: Array) -> None:
        first, middle, last = (
            np.array([taper[mode][rows.labels[mode]] @ taper[mode][columns.labels[mode]].T for taper in self._roots])
            for mode in range(3)
        )
        tables = (first.transpose(1, 2, 0) * self._weights, middle.transpose(1, 2, 0), last.swapaxes(0, 1))
        first, middle, last = (np.ascontiguousarray(table, float) for table in tables)
        # A sparse taper is zero between most rows and a compact set of columns.
        a, b, c = rows.indices.T
        is_nonzero = (first.any(axis=1)[a] & middle.any(axis=1)[b] & last.any(axis=2)[c]).any(axis=1)
        indices = rows.indices[is_nonzero]
        outputs = rows.output_indices[is_nonzero]
        left = rows.gather(self._rows).T[is_nonzero]
        right = columns.gather(self._rows).conj()
        column_labels = np.ascontiguousarray(columns.indices[:, 2])
        for span in split_range(len(left), max(64, _GRAM_VALUE_COUNT // len(columns))):
            gram = left[span] @ right
            accumulate_tapered_entries(
                gram, first, middle, last, indices[span], outputs[span], columns.fibers, column_labels, out
            )

    def compute_pairs(self, pairs: CellPairs, shape: Shape) -> Array:
        """The sum of the tapers is a train with a diagonal core."""
        first, middle, last = (np.array([taper[mode] @ taper[mode].T for taper in self._roots]) for mode in range(3))
        core = np.diag(self._weights)[:, :, None, None] * middle
        entries = compute_gram_pairs(self._rows, pairs)
        entries *= FactorTables.from_train(TensorTrain(first, core, last)).compute_pairs(pairs)
        return entries
