"""Conditional variances and draws. Both need the covariance's root, which in turn may need solves."""

from functools import partial

import numpy as np

from ..linalg.random import draw_gaussian
from ..runtime import Array
from ..runtime.memory import fits_in_memory
from ..runtime.progress import report_progress, show_progress
from ..runtime.threads import BATCH_VALUE_COUNT, split_range
from .conditioning import Conditional
from .direct import CellSpaceSolver, Factorization, compute_explained_variances
from .local_variance import Draws, estimate_local_variances
from .roots import apply_root, get_root_width
from .selection import Method, Plan, Task
from .terms import create_unit_vectors


class ConditionalDistribution(Conditional):
    """A `Conditional` with its variances, and with the observations of prior draws."""

    def compute_variances(self) -> Array:
        """The conditional variances (patterns, p, q, r)."""
        state = self._state
        covariance = state.covariance
        plan = self._create_plan(Task.VARIANCE)
        variances = np.zeros((len(self.patterns), *covariance.shape))
        variances[plan.methods == Method.PRIOR] = covariance.diagonal
        patterns = np.flatnonzero(plan.methods == Method.PRECISION)
        if len(patterns):
            variances[patterns] = state.support.adjoint(self._create_precision(patterns).compute_variances())
        patterns = np.flatnonzero(
            np.isin(plan.methods, [Method.DENSE, Method.CELL_SPACE, Method.MATRIX_FREE]) & ~self._is_complete
        )
        for index, pattern in enumerate(patterns.tolist()):
            observation = self.patterns.get_observation(pattern)
            targets = covariance.support.copy()
            if observation.operator is None:
                targets.flat[observation.entries] = False if observation.noise is None else observation.noise > 0
            with show_progress(True):
                compute_exactly = partial(self._compute_exact_variances, pattern, plan, targets)
                if plan.methods[pattern] != Method.MATRIX_FREE:
                    variances[pattern] = compute_exactly()
                else:
                    count = len(observation)
                    is_affordable = count <= state.config.max_exact_variance_size and fits_in_memory(3 * count**2)
                    draw = partial(self._draw_with_means, pattern)
                    solve_variances = partial(self._solve_variances, pattern)
                    fallback = compute_exactly if is_affordable else None
                    variances[pattern] = estimate_local_variances(
                        covariance, observation, targets, draw, solve_variances, fallback, state.config
                    )
            report_progress("Conditional variances", (index + 1) / len(patterns))
        return variances

    def _compute_exact_variances(self, pattern: int, plan: Plan, targets: Array) -> Array:
        covariance = self._state.covariance
        factor: Factorization | CellSpaceSolver
        if plan.methods[pattern] == Method.CELL_SPACE:
            factor = self._get_cell_solver(pattern)
            observation = factor.cells
        else:
            factor = self._get_factorization(pattern, plan)
            observation = self.patterns.get_observation(pattern)
        explained = compute_explained_variances(covariance, observation, factor, targets, self._state.dense_matrix)
        return np.maximum(covariance.diagonal - explained, 0) * targets

    def _solve_variances(self, pattern: int, cells: Array) -> Array:
        """``c_ii - k^H K^-1 k`` for a few cells i. The second term is the mean at i given column i of C."""
        state = self._state
        covariance = state.covariance
        columns = covariance.matvec(create_unit_vectors(cells, covariance.shape))
        values = self.patterns.full.apply(columns)
        means = self.compute_means(values, state.config.conditioning_rtol, np.full(len(cells), pattern))
        explained = means.reshape(len(cells), -1)[np.arange(len(cells)), cells].real
        return np.maximum(covariance.diagonal.ravel()[cells] - explained, 0)

    def _draw_with_means(self, pattern: int, count: int, rtol: float) -> Draws:
        """Seeded prior draws, with their observed values under one pattern and their conditional means."""
        state = self._state
        rng = np.random.default_rng(0)
        width = get_root_width(state)
        spans = split_range(count, BATCH_VALUE_COUNT // width)
        noises = (draw_gaussian(rng, (span.stop - span.start, width), state.covariance.dtype) for span in spans)
        fields = np.concatenate([apply_root(state, noise) for noise in noises])
        row_patterns = np.full(count, pattern)
        values = self.observe(fields, row_patterns, rng)
        means = self.compute_means(values, rtol, row_patterns)
        return Draws(fields.reshape(count, -1), values[:, self.patterns.masks[pattern]], means.reshape(count, -1))

    def observe(self, fields: Array, row_patterns: Array, rng: np.random.Generator) -> Array:
        """``H x`` for each field x, plus a draw of its pattern's noise."""
        values = self.patterns.full.apply(fields)
        if self.patterns.noise is None:
            return values
        return values + np.sqrt(self.patterns.noise[row_patterns]) * draw_gaussian(rng, values.shape, fields.dtype)
