"""Statistics of the samples themselves, to compare with a model's."""

from functools import cached_property
from typing import Any

import numpy as np

from ..data.samples import Samples
from ..data.statistics import SampleMetadata
from ..estimation.measurement import measure_samples
from ..linalg.eigen import compute_top_eigenpairs
from ..linalg.elementwise import invert_nonzero, square_magnitude
from ..runtime import Array
from ..runtime.blas import limit_blas_threads
from .grid import CellIndex, Grid

_EOF_COUNT = 3
_GAP_FILLING_ROUNDS = 8
_EOF_TOLERANCE = 1e-4  # below what a plot can show


class SampleStatistics:
    """Variances, correlations and EOFs of the fitted samples, without those that the fit excluded as outliers.

    Parameters
    ----------
    grid : Grid
    values : array of shape (n, p, q, r)
        In the order in which they were fitted, which ``diagnostics.outliers`` indexes.
    metadata : SampleMetadata
        The fit's centering, weights and classes.
    """

    @limit_blas_threads()
    def __init__(self, grid: Grid, values: Any, metadata: SampleMetadata) -> None:
        is_outlier = np.isin(np.arange(len(values)), grid.model.diagnostics.outliers)
        samples = Samples.from_array(values).take(~is_outlier)
        measured = measure_samples(samples, metadata)
        self.samples = samples = measured.samples
        self.metadata = metadata
        self._cells = measured.statistics
        self._deviations = self._cells.weight_samples(self._cells.center_samples(samples))
        self._flat_indices = grid.compute_flat_indices()
        self.variance = self._to_grid(np.where(np.isnan(self._cells.mean), np.nan, self._cells.variance))
        self._inverse_std = invert_nonzero(np.sqrt(self._cells.variance)).ravel()

    def _to_grid(self, values: Array) -> Array:
        return values.ravel()[self._flat_indices]

    @property
    def inverse_std(self) -> Array:
        """The weights that give every cell unit variance; zero for a constant or masked cell."""
        return self._to_grid(self._inverse_std)

    @limit_blas_threads()
    def compute_correlation(self, cell: CellIndex) -> Array:
        """Compute every cell's correlation with ``cell``; NaN where it is undefined.

        For deviations x of a cell and y of ``cell``, it is ``sum(x conj(y)) / sqrt(sum(|x|^2) sum(|y|^2))``, with
        all the sums over the samples in which both are observed.
        """
        flat_index = self._flat_indices[cell]

        def compute_sums(block: Array) -> Array:
            rows = block.reshape(len(block), -1)
            is_observed = ~np.isnan(rows)
            rows = np.where(is_observed, rows, 0.0)
            squares = square_magnitude(rows)
            products = rows[:, flat_index].conj() @ rows
            return np.array([products, is_observed[:, flat_index] @ squares, squares[:, flat_index] @ is_observed])

        products, cell_squares, point_squares = self._deviations.sum_blocks(compute_sums)
        with np.errstate(invalid="ignore", divide="ignore"):
            return self._to_grid(products / np.sqrt(cell_squares.real) / np.sqrt(point_squares.real))

    @cached_property
    @limit_blas_threads()
    def eofs(self) -> tuple[Array, Array]:
        """The leading eigenvalues and flat eigenvectors of the correlation matrix.

        Gaps are filled from the EOFs themselves, by turns (Beckers and Rixen, 2003), so no model is involved.
        """
        subset = self._deviations.take_subset()
        rows = subset.to_array().reshape(len(subset), -1) * (self._inverse_std / np.sqrt(subset.divisor))
        is_gap = np.isnan(rows) & (self._inverse_std > 0)
        rows = np.nan_to_num(rows)
        count = int(min(_EOF_COUNT, len(subset) - 1, self._cells.support.sum()))

        def multiply(vectors: Array) -> Array:
            return (vectors.conj() @ rows.T).conj() @ rows

        # Each EOF joins once the earlier ones have converged. Otherwise it would describe their errors at the gaps.
        ranks = np.arange(1, count + 1).repeat(_GAP_FILLING_ROUNDS).tolist() if is_gap.any() else [count]
        for rank in ranks:
            values, vectors = compute_top_eigenpairs(multiply, rows.shape[1], rank, _EOF_TOLERANCE)
            np.copyto(rows, rows @ vectors.conj().T @ vectors, where=is_gap)
        return values, vectors
