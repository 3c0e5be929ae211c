"""Conditional draws of missing values under a separable Gaussian, in standardized units.

Given the other cells, the missing cells m have the precision ``P[m, m]``, where P is the Kronecker product of the
modes' precisions. Adding ``solve(P[m, m], (sqrt(P) @ noise - P @ x)[m])`` to any ``x[m]`` gives an exact draw.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from ...config.fit import ImputationSettings
from ...covariance.whitening import Whitening
from ...linalg.cholesky import Cholesky
from ...linalg.elementwise import cast_to_precision, invert_nonzero, to_single
from ...linalg.kronecker import apply_kronecker
from ...linalg.krylov import solve_conjugate_gradients
from ...runtime import Array


class MissingValueSampler:
    """Draws the cells of a ``mask`` that all samples share, and each sample's own gaps.

    A small mask is factorized, without the modes that it repeats along. All else is drawn by conjugate gradients.
    """

    def __init__(self, whitening: Whitening, mask: Array, settings: ImputationSettings) -> None:
        varies = whitening.nonzero_variance_mask
        self._whitening = whitening
        self._uses_single_precision = settings.uses_single_precision
        self._mask = mask & varies
        self._repeated_modes = tuple(
            mode for mode in range(3) if np.array_equal(self._mask, self._mask.any(mode, keepdims=True) & varies)
        )
        self._indices = np.nonzero(self._mask.any(self._repeated_modes, keepdims=True))
        self._is_factorized = 0 < len(self._indices[0]) <= settings.max_factorized_cells

    @cached_property
    def _solve_rows(self) -> Callable[[Array], Array]:
        """For a few rows at a time, a product with the inverse is several times faster than substitution."""
        precisions = self._whitening.get_mode_powers(-1)
        size = len(self._indices[0])
        matrix = np.ones((size, size), np.result_type(*precisions))
        for mode, labels in enumerate(self._indices):
            if mode not in self._repeated_modes:
                matrix *= precisions[mode][labels].take(labels, axis=1)
        factor = Cholesky(matrix)
        if not self._uses_single_precision:
            return factor.solve
        transposed_inverse = to_single(factor.inverse.T.copy())
        return lambda rows: rows @ transposed_inverse

    def _solve_on_mask(self, x: Array) -> Array:
        """``solve(P[mask, mask], x[mask])``, with zeros outside the mask."""
        batch_axes = (0, *(mode + 1 for mode in self._repeated_modes))
        leading_axes = tuple(range(len(batch_axes)))
        cells: Any = (..., *(labels for mode, labels in enumerate(self._indices) if mode not in self._repeated_modes))
        rows = np.moveaxis(x, batch_axes, leading_axes)[cells]
        solved = self._solve_rows(rows.reshape(-1, len(self._indices[0])))
        solution = np.zeros_like(x)
        np.moveaxis(solution, batch_axes, leading_axes)[cells] = solved.reshape(rows.shape)
        covariances = [
            self._whitening.get_mode_powers(1)[mode] if mode in self._repeated_modes else None for mode in range(3)
        ]
        return apply_kronecker(covariances, solution)

    def _draw_mask(self, x: Array, noise: Array) -> Array:
        """The exact update of samples that have no gaps of their own. It ignores the spectral scales."""
        separable = self._whitening.get_mode_powers
        return self._solve_on_mask(apply_kronecker(separable(-0.5), noise) - apply_kronecker(separable(-1), x))

    def _draw_iteratively(self, x: Array, gaps: Array, noise: Array, solver: tuple[int, float]) -> Array:
        whitening = self._whitening
        is_unknown = gaps if self._is_factorized else gaps | self._mask
        jacobi = cast_to_precision(x, invert_nonzero(whitening.precision_diagonal)) * is_unknown

        def precondition(residual: Array) -> Array:
            """It is zero at the observed cells, which confines the iteration to the others."""
            return jacobi * residual + self._solve_on_mask(residual) if self._is_factorized else jacobi * residual

        step_limit, rtol = solver
        rhs = whitening.apply_power(noise, -0.5) - whitening.apply_power(x, -1)
        apply_precision = partial(whitening.apply_power, power=-1)
        return solve_conjugate_gradients(apply_precision, rhs, precondition, rtol, stop_after=step_limit)

    def redraw(self, x: Array, missing: Array, noise: Array, solver: tuple[int, float]) -> Array:
        """A copy of the batch x with new draws in the mask and where ``missing``, from white ``noise``.

        ``solver`` is a step limit and a tolerance. The iteration starts from the values of x, so a chain of short
        iterations converges too.
        """
        gaps = missing & self._whitening.nonzero_variance_mask & ~self._mask
        is_iterative = gaps.any(axis=(1, 2, 3)) | (self._mask.any() and not self._is_factorized)
        result = x.copy()
        if self._is_factorized and not is_iterative.all():
            result[~is_iterative] += self._draw_mask(x[~is_iterative], noise[~is_iterative])
        if is_iterative.any():
            result[is_iterative] += self._draw_iteratively(
                x[is_iterative], gaps[is_iterative], noise[is_iterative], solver
            )
        return result
