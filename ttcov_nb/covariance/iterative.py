"""Matrix-free solves, inverse roots and determinants of the covariance of observed values, for any mask."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from ..config import Config
from ..linalg.krylov import apply_inverse_root, estimate_from_ritz_values, solve_conjugate_gradients
from ..linalg.positive import (
    LANCZOS_BATCH_VALUE_COUNT,
    IdentityPlusLowRank,
    LogDeterminant,
    estimate_log_quadratic_forms,
    map_batches,
)
from ..linalg.random import draw_signs
from ..linalg.vecchia import NeighborPattern
from ..runtime import Array
from .covariance import DefiniteCovariance
from .observation import Observation
from .preconditioner import Preconditioner, create_square_preconditioner
from .terms import DiagonalTerm, LowRankTerm

_SPARSE_FACTOR_JITTER = 1e-12


def get_deflation_rows(covariance: DefiniteCovariance, names: Iterable[str], max_rank: int) -> Array:
    """Fields L (k, p, q, r) such that ``L L^H`` is the leading part of the low-rank terms among ``names``."""
    blocks = [np.zeros((0, *covariance.shape))]
    for name in names:
        weight, term = covariance.terms[name]
        if isinstance(term, LowRankTerm) and weight > 0:
            blocks.append(term.rows[:max_rank] * (weight**0.5 * covariance.scales))
    return np.concatenate(blocks)


class IterativeSystem:
    """``K = M (H C H^H + N) M`` on rows (n, values): H is ``full``, M a mask and N the diagonal noise.

    ``masks`` and ``noise`` have one row for the whole batch, or one for each of its rows. With the preconditioner F
    and the deflation rows L, ``T = (I + Z Z^H)**-0.5 F`` for ``Z = F H L`` is an approximate inverse root of K.
    Conjugate gradients use ``T^H T``, and the Lanczos methods work on the whitened matrix ``A = T K T^H``.
    """

    def __init__(
        self,
        covariance: DefiniteCovariance,
        full: Observation,
        masks: Array,
        noise: Array | None,
        preconditioner: Preconditioner,
        deflation_rows: Array,
        config: Config,
    ) -> None:
        self._covariance = covariance
        self._full = full
        self._masks = masks
        self._noise = noise
        self._config = config
        self.preconditioner = preconditioner
        whitened_shape = (len(masks), len(deflation_rows), self.preconditioner.whitened_mask.shape[1])
        self._dtype = (
            covariance.dtype if full.operator is None else np.result_type(covariance.dtype, full.operator.dtype)
        )
        whitened_rows = np.empty(whitened_shape, self._dtype)
        for index, field in enumerate(deflation_rows):
            values = np.tile(full.apply(field[None]), (len(masks), 1))
            whitened_rows[:, index] = self.preconditioner.apply(values)
        self._deflation = IdentityPlusLowRank(whitened_rows)
        self._allows_single_precision = (
            full.operator is None and self._measure_single_precision_error() < config.max_single_precision_error
        )

    def _measure_single_precision_error(self) -> float:
        """The relative rounding error of a product with A, which grows with the condition number of K."""
        probes = self._draw_probes(len(self._masks))
        errors = self._apply_whitened(probes, single_precision=True) - self._apply_whitened(probes)
        return float(np.max(np.linalg.norm(errors, axis=1) / np.linalg.norm(probes, axis=1)))

    def apply(self, y: Array, single_precision: bool = False) -> Array:
        """K times rows that are zero off the mask."""
        product = self._full.apply(self._covariance.matvec(self._full.adjoint(y), single_precision)) * self._masks
        return product if self._noise is None else product + self._noise * y

    def _precondition(self, residual: Array) -> Array:
        whitened = self.preconditioner.apply(residual, self._allows_single_precision)
        return self.preconditioner.apply_adjoint(self._deflation.solve(whitened), self._allows_single_precision)

    def apply_transform(self, y: Array, single_precision: bool = False) -> Array:
        """T times each row."""
        return self._deflation.apply_inverse_root(self.preconditioner.apply(y, single_precision))

    def apply_transform_adjoint(self, z: Array, single_precision: bool = False) -> Array:
        return self.preconditioner.apply_adjoint(self._deflation.apply_inverse_root(z), single_precision)

    def _apply_whitened(self, z: Array, single_precision: bool = False) -> Array:
        weights = self.apply_transform_adjoint(z, single_precision)
        return self.apply_transform(self.apply(weights, single_precision), single_precision)

    def solve(self, y: Array, rtol: Array, max_iterations: int, is_sample: bool = False) -> Array:
        """``K^-1 y`` by conjugate gradients, to a relative residual ``rtol`` (n, 1).

        ``is_sample`` also bounds the RMS of the whitened residual by ``rtol``, so that the error of an outlying sample
        is no larger than that of a typical one.
        """
        max_atol = rtol * np.sqrt(self._masks.sum(axis=1, keepdims=True)) if is_sample else np.inf
        rhs = y.astype(np.result_type(y, self._dtype), copy=False)
        return solve_conjugate_gradients(
            self.apply,
            rhs,
            self._precondition,
            rtol,
            apply_approximately=partial(self.apply, single_precision=True) if self._allows_single_precision else None,
            max_atol=max_atol,
            max_iterations=max_iterations,
        )

    def _draw_probes(self, count: int) -> Array:
        mask = self.preconditioner.whitened_mask
        return (draw_signs(count, mask.shape[1:]) * mask).astype(self._dtype)


class WhitenedSystem(IterativeSystem):
    """A system for one mask of exactly observed cells. Its T is invertible, as roots and determinants need."""

    def __init__(
        self,
        covariance: DefiniteCovariance,
        support: Observation,
        mask: Array,
        deflation_rows: Array,
        config: Config,
    ) -> None:
        self.square_preconditioner = create_square_preconditioner(covariance, support, mask, config)
        super().__init__(covariance, support, mask, None, self.square_preconditioner, deflation_rows, config)

    def apply_whitened_inverse_root(self, z: Array, max_iterations: int) -> Array:
        """``A**-0.5`` times each row."""

        def apply_to_batch(batch: Array) -> Array:
            return apply_inverse_root(self._apply_whitened, batch, self._config.solve_rtol, max_iterations)

        rows = z.astype(np.result_type(z, self._dtype), copy=False)
        return map_batches(apply_to_batch, rows, LANCZOS_BATCH_VALUE_COUNT)

    def transform_matrix(self, matrix: Array) -> Array:
        """A from the dense K."""
        columns = map_batches(self.apply_transform, matrix.T)
        return np.ascontiguousarray(map_batches(self.apply_transform, columns.T.conj()).T)

    def estimate_logdet(self) -> LogDeterminant:
        """``logdet(K) = logdet(A) - logdet(T^H T)``, from seeded probes."""
        config = self._config
        count = config.probe_value_count // self._masks.shape[1]
        probes = self._draw_probes(min(max(count, config.min_probe_count), config.max_probe_count))
        apply_whitened = partial(self._apply_whitened, single_precision=self._allows_single_precision)
        estimates = estimate_log_quadratic_forms(apply_whitened, probes, config)
        estimates += self.square_preconditioner.estimate_logdets(probes, self._allows_single_precision, config)
        estimates += self._deflation.logdets
        return LogDeterminant(float(estimates.mean()), float(estimates.std(ddof=1) / len(estimates) ** 0.5))

    def estimate_smallest_whitened_eigenvalue(self, atol: float) -> float:
        """An upper bound on the smallest eigenvalue of A, which converges to it."""
        mask = self.preconditioner.whitened_mask
        start = (np.random.default_rng(0).normal(size=mask.shape) * mask).astype(self._dtype)
        estimates = estimate_from_ritz_values(
            self._apply_whitened,
            start,
            lambda nodes, _: nodes[0],
            self._config.max_iterations,
            rtol=1e-3,
            atol=atol,
            min_iterations=15,
        )
        return float(estimates[0])


def solve_with_sparse_factor(
    covariance: DefiniteCovariance, observation: Observation, rows: Array, rtol: float, config: Config
) -> Array:
    """``K^-1 y`` for each row, for observed cells, preconditioned by the sparse inverse Cholesky factor of K.

    That factor costs about a hundred products, and suits smooth fields. If a mode lost rank, K gets a nugget.
    """
    mask = observation.adjoint(np.ones((1, len(observation))))[0] > 0
    pattern = NeighborPattern(covariance.mode_correlations, mask, config.record_neighbor_count)
    pairs = pattern.pairs
    noise = config.singular_nugget * covariance.whitening.is_singular * observation.apply(covariance.diagonal[None])
    noise += 0 if observation.noise is None else observation.noise
    entries = covariance.compute_standardized_pairs(pairs) * pairs.take_products(covariance.scales)
    entries += DiagonalTerm(observation.adjoint(noise)[0]).compute_pairs(pairs, covariance.shape)
    ranks = np.argsort(pattern.cells)
    factor = pattern.compute_factor(entries, _SPARSE_FACTOR_JITTER)[:, ranks]
    adjoint = factor.conj().T

    def multiply(y: Array) -> Array:
        return observation.apply(covariance.matvec(observation.adjoint(y))) + noise * y

    def precondition(y: Array) -> Array:
        return np.ascontiguousarray((adjoint @ (factor @ y.T)).T)

    # This factor's norm understates the residual at large scales, by up to ten times.
    rtol = min(rtol, max(rtol / 10, config.solve_rtol))
    solve = partial(
        solve_conjugate_gradients, multiply, precondition=precondition, rtol=rtol, max_iterations=config.max_iterations
    )
    return map_batches(solve, rows)
