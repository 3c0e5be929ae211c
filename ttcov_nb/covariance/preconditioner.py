"""Approximate inverse roots F of the covariance K of observed values, so that ``F K F^H`` is near the identity."""

from functools import partial
from math import prod
from typing import Protocol

import numpy as np

from ..config import Config
from ..linalg.elementwise import cast_to_precision, conjugate_transpose, invert_nonzero, square_magnitude
from ..linalg.kronecker import apply_kronecker
from ..linalg.krylov import Operator, apply_in_single_precision
from ..linalg.positive import estimate_log_quadratic_forms
from ..linalg.random import draw_signs
from ..runtime import Array
from .covariance import DefiniteCovariance
from .observation import Observation
from .whitening import Whitening

# The default estimator's diagonal term for the cells that had an extreme value.
EXTREME_VALUE_TERM = "wild_values"
_VARIANCE_PROBE_COUNT = 16
_MIN_KERNEL_ENTRY = 1e-8


def _apply_operator(operator: Operator, x: Array, single_precision: bool) -> Array:
    return apply_in_single_precision(operator, x) if single_precision else operator(x)


class Preconditioner(Protocol):
    """F maps rows (n, values) to whitened rows. It is one matrix, or one for each row of a batch.

    ``single_precision`` allows a product to be computed in single precision.
    """

    whitened_mask: Array  # (1 or n, whitened values): the coordinates in the range of F

    def apply(self, y: Array, single_precision: bool = False) -> Array: ...

    def apply_adjoint(self, z: Array, single_precision: bool = False) -> Array: ...


class SquarePreconditioner(Preconditioner, Protocol):
    """A preconditioner with as many whitened coordinates as K has rank, as roots and determinants need."""

    def rotate_to_values(self, z: Array) -> Array:
        """The isometry that aligns whitened coordinates with the observed values."""

    def estimate_logdets(self, probes: Array, single_precision: bool, config: Config) -> Array:
        """An unbiased estimate of ``-logdet(F^H F)`` from each row of random signs."""


class SpectralPreconditioner:
    """A whitening of the covariance, for exact observations of the whole grid. It spans the range of K."""

    def __init__(self, whitening: Whitening, support: Observation) -> None:
        self._whitening = whitening
        self._support = support
        self.whitened_mask = np.ones((1, prod(self._whitening.shape)), bool)

    def apply(self, y: Array, single_precision: bool = False) -> Array:
        x = self._whitening.project_out_null_space(self._support.adjoint(y))
        return self._whitening.whiten(x).reshape(len(y), -1)

    def apply_adjoint(self, z: Array, single_precision: bool = False) -> Array:
        x = self._whitening.whiten_adjoint(z.reshape(-1, *self._whitening.shape))
        return self._support.apply(self._whitening.project_out_null_space(x))

    def rotate_to_values(self, z: Array) -> Array:
        return self._support.apply(apply_kronecker(self._whitening.eigenvectors, z.reshape(-1, *self._whitening.shape)))

    def estimate_logdets(self, probes: Array, single_precision: bool, config: Config) -> Array:
        return np.full(len(probes), self._whitening.logdet)


class _GapInterpolation:
    """The matrix E that fills the gaps of a batch, where it is zero, by normalized convolution.

    Zeros in the gaps would make a smooth field discontinuous, which gives ``F K F^H`` large eigenvalues. The kernel is
    a power of the separable correlation.
    """

    def __init__(self, covariance: DefiniteCovariance, is_known: Array, config: Config) -> None:
        power = config.interpolation_power
        self._kernels = [matrix * np.abs(matrix) ** (power - 1) for matrix in covariance.mode_correlations]
        for kernel in self._kernels:  # Smaller entries would give subnormal products, which are slow.
            kernel[np.abs(kernel) < _MIN_KERNEL_ENTRY] = 0
        kernel_sums = apply_kronecker([np.abs(kernel) for kernel in self._kernels], is_known * 1.0)
        self._gap_weights = ~is_known / (kernel_sums + config.interpolation_damping)

    def apply(self, x: Array) -> Array:
        filled = apply_kronecker(self._kernels, x)
        filled *= self._gap_weights
        filled += x
        return filled

    def apply_adjoint(self, x: Array) -> Array:
        return x + apply_kronecker(self._kernels, cast_to_precision(x, x * self._gap_weights))


class _MaskedSpectrum:
    """The factors of ``(S + s I)**-0.5`` in standardized units, and the cells that it is applied to.

    S is the covariance of the whitening, and s the median noise variance. An observed cell whose variance is dominated
    by an extreme value or by its noise is nearly independent of the others: it is isolated, that is, only scaled.
    """

    def __init__(
        self,
        covariance: DefiniteCovariance,
        support: Observation,
        masks: Array,
        noise: Array | None,
        config: Config,
    ) -> None:
        whitening = covariance.preconditioning_whitening
        self._support = support
        self._eigenvectors = whitening.eigenvectors
        self._eigenvector_adjoints = [np.ascontiguousarray(conjugate_transpose(Q)) for Q in whitening.eigenvectors]
        self.whitened_mask = masks

        inverse_scales = support.apply(whitening.inverse_scales[None])
        variances = support.apply(covariance.diagonal[None])
        is_isolated = find_extreme_cells(covariance, support) & masks
        noise_levels: Array = np.zeros((1, 1))
        if noise is not None:
            standardized_noise = noise * inverse_scales**2
            noise_levels = np.array([[np.median(row[mask])] for row, mask in zip(standardized_noise, masks)])
            is_isolated = is_isolated | (standardized_noise > 10 * (noise_levels + variances * inverse_scales**2))
            variances = variances + noise
        self._is_isolated = is_isolated
        self._is_coupled = masks & ~is_isolated
        self._scales = np.where(is_isolated, variances**-0.5, inverse_scales) * masks
        self._interpolation = _GapInterpolation(covariance, support.adjoint(self._is_coupled), config)

        noise_levels = noise_levels.reshape(-1, 1, 1, 1)
        self._spectrum = (whitening.spectrum + noise_levels) ** -0.5
        # The eigenvalue on the null space of S, where the noise is the only variance.
        self._null_eigenvalues = invert_nonzero(np.sqrt(noise_levels)) if whitening.is_singular else None


class MaskedPreconditioner(_MaskedSpectrum):
    """``E^H (S + s I)**-0.5 E`` for any mask of cells. E interpolates the gaps, or zeroes them if S is singular."""

    def _apply_spectrum(self, x: Array) -> Array:
        if self._null_eigenvalues is None:
            z = apply_kronecker(self._eigenvector_adjoints, self._interpolation.apply(x))
            z *= self._spectrum
            return self._interpolation.apply_adjoint(apply_kronecker(self._eigenvectors, z))
        z = apply_kronecker(self._eigenvector_adjoints, x)
        z *= self._spectrum - self._null_eigenvalues
        return apply_kronecker(self._eigenvectors, z) + self._null_eigenvalues * x

    def _apply_inverse_root(self, y: Array, single_precision: bool = False) -> Array:
        x = self._support.adjoint(y * self._is_coupled)
        product = _apply_operator(self._apply_spectrum, x, single_precision)
        return np.where(self._is_coupled, self._support.apply(product), y * self._is_isolated)

    def apply(self, y: Array, single_precision: bool = False) -> Array:
        return self._apply_inverse_root(y * self._scales, single_precision)

    def apply_adjoint(self, z: Array, single_precision: bool = False) -> Array:
        return self._apply_inverse_root(z, single_precision) * self._scales

    def rotate_to_values(self, z: Array) -> Array:
        return z

    def estimate_logdets(self, probes: Array, single_precision: bool, config: Config) -> Array:
        """The unmasked matrix, whose determinant is known, is a control variate: only masked cells add variance."""
        apply = partial(self._apply_inverse_root, single_precision=single_precision)
        masked_forms = estimate_log_quadratic_forms(apply, probes, config)
        is_masked = self._support.adjoint(self._is_coupled) == 0
        signs = draw_signs(len(probes), self._support.shape, seed=1)
        full_probes = np.where(is_masked, signs, self._support.adjoint(probes))
        squared_loadings = square_magnitude(apply_kronecker(self._eigenvector_adjoints, full_probes))
        log_spectrum = np.log(self._spectrum)
        if self._null_eigenvalues is not None:
            log_spectrum -= np.log(self._null_eigenvalues)
        sampling_errors = np.sum((squared_loadings - 1) * log_spectrum, axis=(1, 2, 3))
        return -2 * (masked_forms - sampling_errors + np.log(self._scales[self.whitened_mask]).sum())


class InterpolatingPreconditioner(_MaskedSpectrum):
    """``(S + s I)**-0.5 E`` in eigenvector coordinates, where E interpolates the gaps. S must be nonsingular."""

    def __init__(
        self,
        covariance: DefiniteCovariance,
        support: Observation,
        masks: Array,
        noise: Array | None,
        config: Config,
    ) -> None:
        super().__init__(covariance, support, masks, noise, config)
        self._isolated_indices = np.flatnonzero(self._is_isolated.any(axis=0))
        self._spectrum_shape = covariance.whitening.shape
        self.whitened_mask = np.ones((1, prod(self._spectrum_shape) + len(self._isolated_indices)), bool)

    def _interpolate_and_whiten(self, x: Array) -> Array:
        return apply_kronecker(self._eigenvector_adjoints, self._interpolation.apply(x)) * self._spectrum

    def _interpolate_and_whiten_adjoint(self, z: Array) -> Array:
        filled = apply_kronecker(self._eigenvectors, cast_to_precision(z, z * self._spectrum))
        return self._interpolation.apply_adjoint(filled)

    def apply(self, y: Array, single_precision: bool = False) -> Array:
        scaled = y * self._scales
        x = self._support.adjoint(scaled * self._is_coupled)
        z = _apply_operator(self._interpolate_and_whiten, x, single_precision)
        isolated = scaled[:, self._isolated_indices] * self._is_isolated[:, self._isolated_indices]
        return np.hstack([z.reshape(len(y), -1), isolated])

    def apply_adjoint(self, z: Array, single_precision: bool = False) -> Array:
        coupled, isolated = np.split(z, [prod(self._spectrum_shape)], axis=1)
        x = _apply_operator(
            self._interpolate_and_whiten_adjoint, coupled.reshape(-1, *self._spectrum_shape), single_precision
        )
        y = self._support.apply(x) * self._is_coupled
        y[:, self._isolated_indices] += isolated * self._is_isolated[:, self._isolated_indices]
        return y * self._scales


class DiagonalPreconditioner:
    """Jacobi scaling for observations through an operator, with variances estimated for independent cells."""

    def __init__(self, covariance: DefiniteCovariance, full: Observation, masks: Array, noise: Array | None) -> None:
        fields = draw_signs(_VARIANCE_PROBE_COUNT, covariance.shape) * np.sqrt(covariance.diagonal)
        variances = square_magnitude(full.apply(fields)).mean(axis=0) + (0.0 if noise is None else noise)
        self._scales = invert_nonzero(np.sqrt(variances)) * masks
        self.whitened_mask = self._scales > 0

    def apply(self, y: Array, single_precision: bool = False) -> Array:
        return y * self._scales

    def apply_adjoint(self, z: Array, single_precision: bool = False) -> Array:
        return z * self._scales


def find_extreme_cells(covariance: DefiniteCovariance, support: Observation) -> Array:
    """A mask (1, cells of the support) of those whose variance includes an extreme value."""
    if EXTREME_VALUE_TERM not in covariance.terms:
        return np.zeros((1, len(support)), bool)
    return support.apply(covariance.terms[EXTREME_VALUE_TERM].term.diagonal()[None]) > 0


def create_square_preconditioner(
    covariance: DefiniteCovariance, support: Observation, masks: Array, config: Config
) -> SquarePreconditioner:
    """For exact observations of cells."""
    whitening = covariance.preconditioning_whitening
    is_whole_grid = masks.all() and len(support) == np.count_nonzero(whitening.nonzero_variance_mask)
    if is_whole_grid and not find_extreme_cells(covariance, support).any():
        return SpectralPreconditioner(whitening, support)
    return MaskedPreconditioner(covariance, support, masks, None, config)


def create_preconditioner(
    covariance: DefiniteCovariance, full: Observation, masks: Array, noise: Array | None, config: Config
) -> Preconditioner:
    """For conjugate gradients."""
    if full.operator is not None:
        return DiagonalPreconditioner(covariance, full, masks, noise)
    whitening = covariance.preconditioning_whitening
    is_whole_grid = masks.all() and len(full) == np.count_nonzero(whitening.nonzero_variance_mask)
    if is_whole_grid and noise is None:
        return create_square_preconditioner(covariance, full, masks, config)
    if whitening.is_singular:
        return MaskedPreconditioner(covariance, full, masks, noise, config)
    return InterpolatingPreconditioner(covariance, full, masks, noise, config)
