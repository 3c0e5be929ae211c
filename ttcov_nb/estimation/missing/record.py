"""The Gaussian distribution of a record (times, cells), and its conditional distribution at the gaps.

At each time, a sparse inverse Cholesky factor U turns the cells into uncorrelated innovations, which are AR(1) in
time with the precision T. So the record has the precision ``Q = U^T T U``. Given the observed values x_o, the gaps g
have the precision ``Q_gg`` and the mean ``-Q_gg^-1 Q_go x_o``. Complex cells count as two real ones.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, kron, tril

from ...config import Config
from ...kernels.record import LANE_COUNT, SparseRows, multiply_sparse, solve_on_gaps
from ...linalg.krylov import solve_conjugate_gradients
from ...runtime import Array
from ...runtime.progress import report_progress
from ...runtime.threads import disable_thread_pool, map_parallel, run_parallel
from .persistence import TimePrecision, get_level_edges

_TASK_ENTRIES = 2**19  # A task multiplies about this many nonzero entries by a full set of lanes.


class SparseFactor(NamedTuple):
    """A real lower triangular matrix, and its transpose."""

    lower: SparseRows
    upper: SparseRows

    @classmethod
    def from_matrix(cls, matrix: csr_array, dtype: np.dtype) -> SparseFactor:
        """A complex entry becomes a 2 x 2 block. Each part of a complex innovation has the variance 1/2."""
        if np.iscomplexobj(matrix):
            blocks = kron(matrix.real, np.eye(2), "csr") + kron(matrix.imag, np.array([[0, -1], [1, 0]]), "csr")
            matrix = csr_array(tril(blocks * 2**0.5)).sorted_indices()
        lower = matrix.astype(dtype)
        return cls(*((x.indptr.astype(int), x.indices.astype(np.int32), x.data) for x in (lower, lower.T.tocsr())))


@dataclass(frozen=True, eq=False)
class RecordModel:
    """The parameters of a record's distribution.

    Attributes
    ----------
    cells : ndarray
        The flat indices of the cells that vary, from coarse to fine.
    means : ndarray of shape (classes, p, q, r)
    scales : ndarray
        Of the ``cells``. The factors act on deviations from the means, over these.
    factors : list of SparseFactor
        One for each fold, fitted to the other folds. A term that is made of the samples would otherwise reproduce the
        values that were last drawn at the gaps.
    autocorrelations : ndarray
        Of each level's innovations, across a step of 1.
    """

    cells: Array
    means: Array
    scales: Array
    factors: list[SparseFactor]
    autocorrelations: Array

    @property
    def dtype(self) -> np.dtype:
        return self.factors[0].lower[2].dtype

    @property
    def level_edges(self) -> Array:
        return get_level_edges(len(self.cells)) * (2 if np.iscomplexobj(self.means) else 1)

    def standardize(self, record: Array, classes: Array) -> Array:
        """Real standardized deviations (times, cells), from a record (times, p, q, r). Gaps stay NaN."""
        deviations = record.reshape(len(record), self.means[0].size).take(self.cells, axis=1)
        deviations -= self.means.reshape(len(self.means), -1).take(self.cells, axis=1)[classes]
        deviations /= self.scales
        return deviations.view(float).astype(self.dtype)

    def to_fields(self, standardized: Array) -> Array:
        """The inverse of `standardize` without the means. The cells that do not vary are zero."""
        fields = np.zeros((len(standardized), self.means[0].size), self.means.dtype)
        fields[:, self.cells] = standardized.astype(float).view(self.means.dtype) * self.scales
        return fields.reshape(-1, *self.means.shape[1:])


class Timeline(NamedTuple):
    """For each sample of a record, in the order of the autoregression."""

    times: Array  # in units of the typical step
    folds: Array  # the index of its factor; equal ones are consecutive
    classes: Array
    regressors: Array  # (times, k): columns of about unit magnitude, whose coefficients are unknown

    @property
    def steps(self) -> Array:
        return np.abs(np.diff(self.times))

    def take(self, rows: Array | slice) -> Timeline:
        return Timeline(*(values[rows] for values in self))


class RecordConditional:
    """The distribution of a standardized record (times, cells) at ``is_gap``, given its other values."""

    def __init__(self, model: RecordModel, timeline: Timeline, is_gap: Array, config: Config) -> None:
        self.is_gap = is_gap
        self._config = config
        self._time_precision = TimePrecision(
            model.autocorrelations, model.level_edges, timeline.steps, timeline.regressors, model.dtype
        )
        self._solve_in_time = self._time_precision.factorize_gaps(is_gap)

        run_edges = np.flatnonzero(np.diff(timeline.folds, prepend=-1, append=-1))
        task_rows = LANE_COUNT * ceil(_TASK_ENTRIES / len(model.factors[0].lower[2]))
        self._is_serial = len(is_gap) <= task_rows
        self._tasks = [
            (model.factors[timeline.folds[start]], slice(first, min(first + task_rows, stop)))
            for start, stop in pairwise(run_edges)
            for first in range(start, stop, task_rows)
        ]

    def _map_times(self, kernel: Callable[[SparseFactor, slice, Array], None], like: Array) -> Array:
        """The array that ``kernel(factor, times, out)`` writes, for each range of times that shares a factor."""
        result = np.empty_like(like)
        with disable_thread_pool() if self._is_serial else nullcontext():
            run_parallel(lambda task: kernel(*task, result[task[1]]), self._tasks)
        return result

    def compute_innovations(self, x: Array) -> Array:
        """U times each time's cells."""
        return self._map_times(lambda factor, times, out: multiply_sparse(factor.lower, x[times], out), x)

    def _multiply_transposed(self, x: Array) -> Array:
        """``U^T`` times each time's cells, at the gaps."""
        product = self._map_times(lambda factor, times, out: multiply_sparse(factor.upper, x[times], out), x)
        product *= self.is_gap
        return product

    def _multiply_precision(self, x: Array) -> Array:
        """``Q x``, at the gaps."""
        return self._multiply_transposed(self._time_precision.multiply(self.compute_innovations(x)))

    def _precondition(self, x: Array) -> Array:
        """The inverse of ``U_gg^T T_gg U_gg`` times x. That omits from ``Q_gg`` the innovations of observed values."""
        is_gap = self.is_gap
        y = self._map_times(lambda factor, t, out: solve_on_gaps(factor.upper, False, is_gap[t], x[t], out), x)
        self._solve_in_time(y)
        return self._map_times(lambda factor, t, out: solve_on_gaps(factor.lower, True, is_gap[t], y[t], out), x)

    def _solve(self, rhs: Array, tolerance: float) -> Array:
        """``Q_gg^-1 rhs``, to about ``tolerance`` times the conditional standard deviations."""
        return solve_conjugate_gradients(
            lambda batch: self._multiply_precision(batch[0])[None],
            rhs[None],
            lambda batch: self._precondition(batch[0])[None],
            rtol=tolerance,
            max_atol=tolerance * np.count_nonzero(self.is_gap) ** 0.5,
            max_iterations=self._config.max_iterations,
        )[0]

    def compute_mean(self, start: Array, tolerance: float) -> Array:
        """The record ``start``, with the conditional mean in place of its guesses at the gaps."""
        return start - self._solve(self._multiply_precision(start), tolerance)

    def draw_error(self, noise: Array) -> Array:
        """A draw of the record less its conditional mean, from white ``noise``.

        ``U^T T^(1/2) noise`` has the covariance Q, so its solution at the gaps has the covariance ``Q_gg^-1``.
        """
        rhs = self._multiply_transposed(self._time_precision.multiply_root(noise))
        return self._solve(rhs, self._config.record_draw_tolerance)

    def estimate_variances(self, draw_noise: Callable[[int], Array]) -> Array:
        """The conditional variances, from the errors for ``draw_noise(0)``, ``draw_noise(1)`` and so on.

        Given all other values, a gap has the variance ``1 / Q_ii``. So draws need estimate only the variance of its
        mean given those, which is ``e_i - (Q e)_i / Q_ii`` for an error e (Sidén, Lindgren, Bolin and Villani, 2018).
        """
        time_diagonal = self._time_precision.compute_diagonal()

        def sum_squared_entries(factor: SparseFactor, times: slice, out: Array) -> None:
            indptr, indices, data = factor.upper
            multiply_sparse((indptr, indices, data**2), time_diagonal[times], out)

        local_variances = self.is_gap / self._map_times(sum_squared_entries, time_diagonal)

        def draw_squared_means(index: int) -> Array:
            error = self.draw_error(draw_noise(index))
            return (error - self._multiply_precision(error) * local_variances) ** 2

        draw_count = self._config.variance_draw_count
        variances = local_variances.copy()
        for index, squares in enumerate(map_parallel(draw_squared_means, range(draw_count)), 1):
            variances += squares / draw_count
            report_progress("Standard deviations", index / draw_count)
        return variances
