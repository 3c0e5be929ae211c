"""Conditional variances and draws. Both need the covariance's root, which in turn may need solves."""

import numpy as np

from ..linalg.random import draw_gaussian
from ..runtime import Array
from ..runtime.progress import report_progress, show_progress
from .conditioning import Conditional
from .direct import compute_explained_variances
from .local_variance import estimate_local_variances
from .roots import apply_root, get_root_width
from .selection import Method, Task


class ConditionalDistribution(Conditional):
    """A `Conditional` with its variances, and with the observations of prior draws."""

    def compute_variances(self) -> Array:
        """The conditional variances (patterns, p, q, r)."""
        state = self._state
        covariance = state.covariance
        plan = self._plan(Task.VARIANCE)
        variances = np.zeros((len(self.patterns), *covariance.shape))
        variances[plan.methods == Method.PRIOR] = covariance.diagonal
        patterns = np.flatnonzero(plan.methods == Method.PRECISION)
        if len(patterns):
            variances[patterns] = state.support.adjoint(self._create_precision(patterns).compute_variances())
        patterns = np.flatnonzero(np.isin(plan.methods, [Method.DENSE, Method.MATRIX_FREE]) & ~self._is_complete)
        for index, pattern in enumerate(patterns.tolist()):
            observation = self.patterns.get_observation(pattern)
            targets = covariance.support.copy()
            if observation.operator is None:
                targets.flat[observation.entries] = False if observation.noise is None else observation.noise > 0
            with show_progress(True):
                if plan.methods[pattern] == Method.DENSE:
                    factor = self._get_factorization(pattern, plan)
                    explained = compute_explained_variances(
                        covariance, observation, factor, targets, state.dense_matrix
                    )
                    variances[pattern] = np.maximum(covariance.diagonal - explained, 0) * targets
                else:
                    variances[pattern] = self._estimate_variances(pattern, targets)
            report_progress("Conditional variances", (index + 1) / len(patterns))
        return variances

    def _estimate_variances(self, pattern: int, targets: Array) -> Array:
        state = self._state
        config = state.config
        draw_count = min(-(-config.calibration_value_count // targets.size), config.max_probe_count)
        row_patterns = np.full(draw_count, pattern)
        rng = np.random.default_rng(0)
        fields = apply_root(state, draw_gaussian(rng, (draw_count, get_root_width(state)), state.covariance.dtype))
        values = self.observe(fields, row_patterns, rng)
        means = self.compute_means(values, config.calibration_rtol, row_patterns)
        observed = values[:, self.patterns.masks[pattern]]
        observation = self.patterns.get_observation(pattern)
        return estimate_local_variances(state.covariance, observation, targets, observed, means, config)

    def observe(self, fields: Array, row_patterns: Array, rng: np.random.Generator) -> Array:
        """``H x`` for each field x, plus a draw of its pattern's noise."""
        values = self.patterns.full.apply(fields)
        if self.patterns.noise is None:
            return values
        return values + np.sqrt(self.patterns.noise[row_patterns]) * draw_gaussian(rng, values.shape, fields.dtype)
