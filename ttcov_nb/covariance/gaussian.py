"""The Gaussian distribution that an estimate describes, on batches (n, p, q, r) that may have gaps."""

from typing import Any

import numpy as np

from ..config import DEFAULT_CONFIG, Config
from ..linalg.dense import compute_root_rows
from ..linalg.positive import LogDeterminant
from ..linalg.random import draw_gaussian
from ..runtime import Array
from ..runtime.progress import refresh_progress
from ..runtime.threads import BATCH_VALUE_COUNT, map_row_blocks, split_range
from . import roots
from .conditional_variance import ConditionalDistribution
from .conditioning import compute_logdet, solve_on_support
from .covariance import Covariance
from .definite import create_solver_state
from .observation import ObservationPatterns
from .state import SolverState


class Gaussian:
    """NaN in an input marks a gap. Outputs are NaN at the cells that have no data."""

    def __init__(self, covariance: Covariance, mean: Array, config: Config = DEFAULT_CONFIG) -> None:
        self.covariance = covariance
        self.mean = mean
        self.config = config
        self.support = covariance.support
        self.masked = np.isnan(mean)
        self.dtype = np.result_type(mean, covariance.dtype)
        self._solver_state: SolverState | None = None

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Pickle without the solver's state, so that dask can serialize it."""
        return Gaussian, (self.covariance, self.mean, self.config)

    def get_solver_state(self) -> SolverState:
        """Raises NotPositiveDefiniteError unless the covariance is positive definite."""
        if self._solver_state is None:
            self._solver_state = create_solver_state(self.covariance, self.config)
        return self._solver_state

    def mask_missing(self, values: Array) -> Array:
        return np.where(self.masked, np.nan, values) if self.masked.any() else values

    def restrict_to_support(self, x: Array, operation: str) -> Array:
        """x with zeros off the support. ``operation`` names the caller in the error for a NaN on it."""
        restricted = x if self.support.all() else np.where(self.support, x, 0.0)
        if np.isnan(restricted).any():
            raise ValueError(
                f"{operation} needs a value in every fitted cell, and x has NaN. If x holds weights, make them zero, "
                "as with fillna(0); if it holds samples, fill their gaps with impute"
            )
        return restricted

    def require_matching_type(self, x: Array) -> None:
        if np.iscomplexobj(x) and self.dtype.kind != "c":
            raise TypeError("x is complex, and the model was fitted to real samples. Pass x.real, or fit complex ones")

    # Linear operations

    def create_sum_vectors(self, weights: Array) -> Array:
        """The vectors whose inner products with x are the sums of ``weights[i] * x``. NaN counts as zero."""
        if np.isnan(weights[:, ~self.masked]).all(axis=1).any():
            raise ValueError("weights is NaN or absent at every cell that has data")
        vectors = np.where(self.support & ~np.isnan(weights), weights.conj(), 0.0)
        if np.isinf(vectors).any():
            raise ValueError(f"weights must be finite; {np.isinf(vectors).sum()} of them are infinite")
        return vectors

    def matvec(self, x: Array) -> Array:
        return self.mask_missing(self.covariance.matvec(self.restrict_to_support(x, "matvec")))

    def solve(self, x: Array, rtol: float | None = None) -> Array:
        state = self.get_solver_state()
        values = state.support.apply(self.restrict_to_support(x, "solve"))
        return self.mask_missing(state.support.adjoint(solve_on_support(state, values, rtol)))

    def compute_logdet(self) -> LogDeterminant:
        return compute_logdet(self.get_solver_state())

    # The root: that of the terms if they have one, and otherwise the one that whitening defines

    @property
    def root_width(self) -> int:
        return roots.get_root_width(self.get_solver_state())

    def apply_root(self, z: Array) -> Array:
        return roots.apply_root(self.get_solver_state(), z)

    def apply_root_adjoint(self, x: Array) -> Array:
        return roots.apply_root_adjoint(self.get_solver_state(), x)

    def draw_deviations(self, count: int, random: np.random.Generator) -> Array:
        """``count`` draws with mean zero."""
        width = self.root_width
        dense_root = None
        # A sum of terms has a wide root, and a plain train's root takes iterations.
        is_root_costly = width > self.support.size or not self.covariance.has_root
        if is_root_costly and self.support.size <= min(4 * count, self.config.max_dense_size):
            dense_root = compute_root_rows(self.covariance.to_dense())
            width = len(dense_root)

        def apply_root(z: Array) -> Array:
            if dense_root is None:
                return self.apply_root(z)
            return map_row_blocks(lambda block: block @ dense_root, z, 2**19).reshape(-1, *self.mean.shape)

        draws = np.empty((count, *self.mean.shape), self.dtype)
        for span in split_range(count, BATCH_VALUE_COUNT // max(width, self.support.size)):
            refresh_progress()
            draws[span] = apply_root(draw_gaussian(random, (span.stop - span.start, width), self.dtype))
        return draws

    # Samples with gaps

    def _compute_deviations(self, x: Array) -> Array:
        """The deviations from the mean on the support, as rows."""
        self.require_matching_type(x)
        return self.get_solver_state().support.apply(x - self.mean)

    def _condition_on(self, deviations: Array, noise: Array | None = None) -> ConditionalDistribution:
        state = self.get_solver_state()
        return ConditionalDistribution(
            state, ObservationPatterns.from_masks(state.support, ~np.isnan(deviations), noise)
        )

    def impute(self, x: Array, noise: Array | None = None, rtol: float | None = None) -> Array:
        """x with the conditional mean at its NaNs. ``noise`` is one row of variances over the support."""
        deviations = self._compute_deviations(x)
        has_gaps = np.isnan(deviations).any(axis=1)
        means = np.zeros(x.shape, self.dtype)
        if has_gaps.any():
            deviations = deviations[has_gaps]
            means[has_gaps] = self._condition_on(deviations, noise).compute_means(deviations, rtol)
        return np.where(np.isnan(x), means + self.mean, x)

    def compute_imputation_std(self, x: Array, noise: Array | None) -> Array:
        """The conditional standard deviation of each cell."""
        conditional = self._condition_on(self._compute_deviations(x), noise)
        return self.mask_missing(np.sqrt(conditional.compute_variances())[conditional.patterns.row_patterns])

    def mahalanobis(self, x: Array) -> Array:
        """Squared distances over the observed cells; NaN for a sample that has none."""
        deviations = self._compute_deviations(x)
        distances = self._condition_on(deviations).compute_distances(deviations)
        return np.where(np.isnan(deviations).all(axis=1), np.nan, distances)

    def compute_log_density(self, x: Array) -> Array:
        """``-(distance + logdet + rank log(2 pi)) / 2``, or ``-(distance + logdet + rank log(pi))`` if complex."""
        deviations = self._compute_deviations(x)
        conditional = self._condition_on(deviations)
        logdets, ranks = conditional.compute_logdets()
        divisor = 1 if self.dtype.kind == "c" else 2
        constants = np.where(ranks > 0, logdets + ranks * np.log(divisor * np.pi), np.nan)
        return -(conditional.compute_distances(deviations) + constants[conditional.patterns.row_patterns]) / divisor

    def whiten(self, x: Array) -> Array:
        """Uncorrelated values of unit variance in the observed cells, and NaN in the gaps."""
        state = self.get_solver_state()
        whitened = state.support.adjoint(roots.whiten(state, self._compute_deviations(x)))
        return self.mask_missing(np.where(np.isnan(x), np.nan, whitened))
