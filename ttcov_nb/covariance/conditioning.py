"""Condition a zero-mean Gaussian on a batch of observations. Solving, scoring, kriging and analysis all use this."""

from dataclasses import replace
from functools import lru_cache
from math import prod

import numpy as np

from ..linalg.cholesky import Cholesky
from ..linalg.krylov import ConvergenceError, compute_row_dots
from ..linalg.positive import LogDeterminant
from ..runtime import Array
from ..runtime.progress import refresh_progress, report_progress, show_progress
from ..runtime.threads import map_row_blocks, split_range
from .direct import (
    CellSpaceSolver,
    Factorization,
    PrecisionConditional,
    compute_separable_logdet,
    factorize_observation,
)
from .iterative import IterativeSystem, solve_with_sparse_factor
from .observation import ObservationPatterns, group_rows
from .selection import Method, Plan, Task, can_factorize, select_solver
from .state import SolverState
from .terms import create_unit_vectors

_ITERATION_BATCH_VALUE_COUNT = 2**18


class Conditional:
    """The distribution of a field given ``y = H x + noise``, for each row's pattern of observed values.

    With K the covariance of a row's observed values, its mean is ``C H^H K^-1 y`` and its covariance is
    ``C - C H^H K^-1 H C``. Methods take ``values`` (rows, values) with anything at the unobserved ones.
    """

    def __init__(self, state: SolverState, patterns: ObservationPatterns) -> None:
        self._state = state
        self.patterns = patterns
        self._observed_counts = patterns.masks.sum(axis=1)
        self._is_complete = patterns.is_exact & (self._observed_counts == len(state.support))
        # Only a single pattern keeps its factorization, as those of many would not fit in memory.
        self._factorization: Factorization | None = None
        self._get_cell_solver = lru_cache(1)(
            lambda index: CellSpaceSolver(state.covariance, patterns.get_observation(index))
        )

    def compute_means(self, values: Array, rtol: float | None = None, row_patterns: Array | None = None) -> Array:
        """The conditional means (rows, p, q, r). ``row_patterns`` is given for other rows than the batch's own."""
        config = self._state.config
        default_rtols = np.where(
            self._observed_counts <= config.max_dense_size, config.solve_rtol, config.conditioning_rtol
        )
        rtols = default_rtols if rtol is None else np.full(len(self.patterns), rtol)
        row_patterns = self.patterns.row_patterns if row_patterns is None else row_patterns
        observed = self._zero_unobserved(values, row_patterns)
        plan = self._create_plan(Task.MEAN, row_patterns)
        means = np.zeros((len(values), *self._state.covariance.shape), observed.dtype)
        is_filled = plan.methods[row_patterns] == Method.PRECISION
        if is_filled.any():
            means[is_filled] = self.patterns.full.adjoint(self._fill_gaps(observed[is_filled], row_patterns[is_filled]))
        for pattern, rows in group_rows(row_patterns, plan.methods[row_patterns] == Method.CELL_SPACE):
            fields = self._get_cell_solver(pattern).compute_weight_fields(
                observed[rows][:, self.patterns.masks[pattern]]
            )
            means[rows] = self._multiply_covariance(fields)
        rows = np.flatnonzero(np.isin(plan.methods[row_patterns], [Method.DENSE, Method.MATRIX_FREE]))
        if len(rows):
            weights = self._solve_rows(observed[rows], row_patterns[rows], plan, rtols, is_sample=True)
            means[rows] = self._multiply_covariance(self.patterns.full.adjoint(weights))
        return means

    def solve(self, values: Array, rtol: float | None = None) -> Array:
        """``K^-1 y`` for each row, where every pattern observes the whole support."""
        rtols = np.full(len(self.patterns), self._state.config.solve_rtol if rtol is None else rtol)
        row_patterns = self.patterns.row_patterns
        observed = self._zero_unobserved(values, row_patterns)
        return self._solve_rows(observed, row_patterns, self._create_plan(Task.SOLVE, row_patterns), rtols)

    def compute_distances(self, values: Array) -> Array:
        """``y^H K^-1 y`` for each row, where no pattern has noise."""
        rtols = np.full(len(self.patterns), self._state.config.distance_rtol)
        row_patterns = self.patterns.row_patterns
        observed = self._zero_unobserved(values, row_patterns)
        plan = self._create_plan(Task.SOLVE, row_patterns)
        distances = np.zeros(len(values))
        row_methods = plan.methods[row_patterns]
        for pattern, rows in group_rows(row_patterns, row_methods == Method.DENSE):
            pattern_values = observed[rows][:, self.patterns.masks[pattern]]
            distances[rows] = self._get_factorization(pattern, plan).compute_distances(pattern_values)
        rows = np.flatnonzero(row_methods == Method.MATRIX_FREE)
        if len(rows):
            weights = self._solve_rows(observed[rows], row_patterns[rows], plan, rtols)
            products = self.patterns.full.apply(self._multiply_covariance(self.patterns.full.adjoint(weights)))
            # The error of 2 y^H w - w^H K w is quadratic in that of w.
            distances[rows] = compute_row_dots(weights, 2 * observed[rows] - products).ravel()
        rows = np.flatnonzero(row_methods == Method.PRECISION)
        if len(rows):  # Filling the gaps with their conditional means preserves the distance.
            filled = self._fill_gaps(observed[rows], row_patterns[rows])
            distances[rows] = condition_on_support(self._state, len(rows)).compute_distances(filled)
        return distances

    def compute_logdets(self) -> tuple[Array, Array]:
        """For each pattern, the log-determinant of K over its nonzero eigenvalues, and their number."""
        plan = self._create_plan(Task.LOGDET)
        logdets = np.zeros(len(self.patterns))
        ranks = self._observed_counts.copy()
        patterns = np.flatnonzero(plan.methods == Method.PRECISION)
        if len(patterns):
            logdets[patterns] = compute_logdet(self._state).value + self._create_precision(patterns).compute_logdets()
        for pattern in np.flatnonzero(plan.methods == Method.DENSE).tolist():
            factor = self._get_factorization(pattern, plan)
            logdets[pattern] = factor.logdet
            ranks[pattern] = factor.rank
        for pattern in np.flatnonzero(plan.methods == Method.MATRIX_FREE).tolist():
            if self._is_complete[pattern]:
                logdets[pattern] = compute_logdet(self._state).value
                ranks[pattern] = min(ranks[pattern], prod(self._state.covariance.whitening.shape))
            else:
                logdets[pattern] = _estimate_logdet(self._state, self.patterns.masks[[pattern]]).value
        return logdets, ranks

    def _zero_unobserved(self, values: Array, row_patterns: Array) -> Array:
        observed = np.where(self.patterns.masks[row_patterns], values, 0.0)
        return observed.astype(np.result_type(observed, self._state.covariance.dtype), copy=False)

    def _create_plan(self, task: Task, row_patterns: Array | None = None) -> Plan:
        """The methods for these rows, or for one row of each pattern."""
        if self._factorization is not None:
            return Plan(np.array([Method.DENSE]), False)
        row_counts = np.ones(len(self.patterns), int)
        if row_patterns is not None:
            row_counts = np.bincount(row_patterns, minlength=len(self.patterns))
        return select_solver(self._state, self.patterns, task, row_counts)

    def _get_factorization(self, pattern: int, plan: Plan) -> Factorization:
        refresh_progress()
        if self._is_complete[pattern]:
            return self._state.get_factorization()
        if self._factorization is not None:
            return self._factorization
        dense = self._state.get_dense_matrix() if plan.forms_dense_matrix else None
        factor = factorize_observation(self._state.covariance, self.patterns.get_observation(pattern), dense)
        if len(self.patterns) == 1:
            self._factorization = factor
        return factor

    def _multiply_covariance(self, x: Array) -> Array:
        dense = self._state.dense_matrix
        if dense is None:
            return self._state.covariance.matvec(x)
        return map_row_blocks(lambda rows: rows @ dense.T, x.reshape(len(x), -1), 256 * len(dense)).reshape(x.shape)

    def _solve_rows(
        self, observed: Array, row_patterns: Array, plan: Plan, rtols: Array, is_sample: bool = False
    ) -> Array:
        """``K^-1 y`` for rows of the DENSE and MATRIX_FREE methods.

        Where the first preconditioner is slow to converge, a factorization replaces it or, if K is too large for that,
        a sparse factor. That is used from the start where K may be singular, or many rows share its cost.
        """
        config = self._state.config
        weights = np.zeros_like(observed)
        row_methods = plan.methods[row_patterns]
        is_pending = row_methods == Method.MATRIX_FREE
        has_many_rows = np.bincount(row_patterns, minlength=len(self.patterns)) >= config.sparse_factor_row_count
        starts_sparse = self.patterns.has_exact_cell & ~self._is_complete
        starts_sparse &= has_many_rows | self._state.covariance.whitening.is_singular
        rows = np.flatnonzero(is_pending & ~starts_sparse[row_patterns])
        if len(rows):
            is_factorizable = can_factorize(self._observed_counts[row_patterns[rows]], config).all()
            has_sparse_factor = not is_factorizable and self.patterns.full.operator is None
            max_iterations = config.max_iterations
            if is_factorizable or has_sparse_factor:
                max_iterations = min(max_iterations, config.fallback_iterations)
            is_pending[rows] = False
            try:
                weights[rows] = self._iterate(observed[rows], row_patterns[rows], rtols, max_iterations, is_sample)
            except ConvergenceError:
                if not is_factorizable and not has_sparse_factor:
                    raise
                row_methods[rows] = Method.DENSE if is_factorizable else Method.MATRIX_FREE
                is_pending[rows] = has_sparse_factor
        for pattern, rows in group_rows(row_patterns, is_pending):
            block = np.ix_(rows, self.patterns.masks[pattern])
            observation = self.patterns.get_observation(pattern)
            weights[block] = solve_with_sparse_factor(
                self._state.covariance, observation, observed[block], rtols[pattern], config
            )
        for pattern, rows in group_rows(row_patterns, row_methods == Method.DENSE):
            block = np.ix_(rows, self.patterns.masks[pattern])
            weights[block] = self._get_factorization(pattern, plan).solve(observed[block])
        return weights

    def _iterate(
        self, observed: Array, row_patterns: Array, rtols: Array, max_iterations: int, is_sample: bool
    ) -> Array:
        """Conjugate gradients on batches of rows, with a mask for each row unless all share one."""
        is_shared = (row_patterns == row_patterns[0]).all()
        system = self._create_system(row_patterns[:1]) if is_shared else None
        weights = np.empty_like(observed)
        with show_progress(True):
            for span in split_range(len(observed), _ITERATION_BATCH_VALUE_COUNT // self._state.covariance.support.size):
                batch_system = system or self._create_system(row_patterns[span])
                row_rtols = rtols[row_patterns[span], None]
                weights[span] = batch_system.solve(observed[span], row_rtols, max_iterations, is_sample)
                report_progress("Solving", span.stop / len(observed))
        return weights

    def _create_system(self, patterns: Array) -> IterativeSystem:
        if self._is_complete[patterns].all():
            return self._state.get_system()
        noise = None if self.patterns.noise is None else self.patterns.noise[patterns]
        return self._state.create_system(self.patterns.full, self.patterns.masks[patterns], noise)

    def _create_precision(self, patterns: Array) -> PrecisionConditional:
        gap_masks = ~self.patterns.masks[patterns]
        union = np.flatnonzero(gap_masks.any(axis=0))
        return PrecisionConditional(_compute_precision_columns(self._state, union), union, gap_masks)

    def _fill_gaps(self, observed: Array, row_patterns: Array) -> Array:
        patterns, indices = np.unique(row_patterns, return_inverse=True)
        return self._create_precision(patterns).fill_gaps(observed, indices)


def condition_on_support(state: SolverState, row_count: int) -> Conditional:
    """The conditional on exact observations of the whole support, which solves with the covariance itself."""
    return Conditional(state, replace(state.support_patterns, row_patterns=np.zeros(row_count, int)))


def solve_on_support(state: SolverState, values: Array, rtol: float | None = None) -> Array:
    """The inverse of the covariance times rows (n, cells of the support)."""
    return condition_on_support(state, len(values)).solve(values, rtol)


def _compute_precision_columns(state: SolverState, columns: Array) -> Array:
    """``C^-1[:, columns]`` on the support. For many columns, the whole inverse is cheaper than their solves."""
    count = len(state.support)
    if 3 * len(columns) > count and can_factorize(count, state.config):
        factor = state.get_factorization()
        if isinstance(factor, Cholesky):
            return factor.inverse[:, columns]
    return solve_on_support(state, create_unit_vectors(columns, (count,))).T


def _estimate_logdet(state: SolverState, mask: Array) -> LogDeterminant:
    """That of the covariance of the support's cells in ``mask`` (1, cells), without its dense matrix."""
    covariance = state.covariance
    gaps = covariance.whitening.nonzero_variance_mask & ~state.support.adjoint(mask)[0]
    if covariance.is_separable and can_factorize(int(gaps.sum()), state.config):
        return LogDeterminant(compute_separable_logdet(covariance.whitening, gaps))
    return state.create_whitened_system(mask).estimate_logdet()


def compute_logdet(state: SolverState) -> LogDeterminant:
    """The log-determinant of the covariance on its support: exact where it can be factorized, else an estimate."""
    if state.logdet is None:
        patterns = state.support_patterns
        plan = select_solver(state, patterns, Task.LOGDET, np.ones(1, int))
        if plan.methods[0] == Method.DENSE:
            state.logdet = LogDeterminant(state.get_factorization().logdet)
        else:
            state.logdet = _estimate_logdet(state, patterns.masks)
    return state.logdet
