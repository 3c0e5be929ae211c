"""The dependence of a record's innovations in time: AR(1), with one coefficient for each octave of the cell order."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from ...kernels.record import factorize_tridiagonal, multiply_tridiagonal, solve_tridiagonal
from ...linalg.elementwise import cast_to_precision, invert_nonzero
from ...runtime import Array

_AUTOCORRELATIONS = np.linspace(-0.5, 0.95, 291)  # the candidates, for a step of 1
_MAX_STEP_CORRELATION = 0.999  # keeps the precision finite where two times nearly coincide
_MEAN_PRIOR_VARIANCE = 1e3  # nearly flat, in units of the innovations' variance


def get_level_edges(cell_count: int) -> Array:
    """The limits of the levels: octaves of the order from coarse to fine."""
    return np.r_[0, 2 ** np.arange(2, (cell_count - 1).bit_length()), cell_count]


def _raise_to_steps(autocorrelations: Array, steps: Array) -> Array:
    """The correlation of each process (rows) across each step (columns)."""
    magnitudes = np.abs(autocorrelations[:, None]) ** steps
    signs = np.where(autocorrelations[:, None] < 0, np.cos(np.pi * steps), 1)
    return signs * magnitudes.clip(max=_MAX_STEP_CORRELATION)


def estimate_autocorrelations(innovations: Array, is_gap: Array, steps: Array, edges: Array) -> Array:
    """Each level's least-squares coefficient, over the consecutive times at which a cell is observed."""
    standardized = innovations * cast_to_precision(innovations, invert_nonzero(innovations.std(axis=0)))
    is_pair = ~(is_gap[1:] | is_gap[:-1])
    earlier = standardized[:-1] * is_pair
    later = standardized[1:] * is_pair
    products = np.add.reduceat(earlier * later, edges[:-1], axis=1)
    squares = np.add.reduceat(earlier**2 + later**2, edges[:-1], axis=1) / 2
    correlations = _raise_to_steps(_AUTOCORRELATIONS, steps)
    losses = correlations**2 @ squares - 2 * correlations @ products + 1e-9 * _AUTOCORRELATIONS[:, None] ** 2
    centering_bias = 1 / len(innovations)
    return np.minimum(_AUTOCORRELATIONS[losses.argmin(axis=0)] + centering_bias, _AUTOCORRELATIONS[-1])


class TimePrecision:
    """For each level, the precision T in time of innovations whose regression on ``regressors`` is unknown.

    An AR(1) series has the precision ``D^T D``, where the bidiagonal D whitens it. Integrating out the coefficients of
    the regressors X gives ``T = D^T (I - H H^T) D``, where H is a nearly orthonormal basis of ``D X``.
    """

    def __init__(self, autocorrelations: Array, edges: Array, steps: Array, regressors: Array, dtype: np.dtype) -> None:
        self._edges = edges
        correlations = np.pad(_raise_to_steps(autocorrelations, steps), ((0, 0), (1, 1)))
        gains = (1 - correlations**2) ** -0.5
        diagonal = gains[:, :-1]  # D[t, t]
        previous = -(gains * correlations)[:, :-1]  # D[t, t - 1]
        subdiagonal = -(gains * correlations)[:, 1:]  # D[t + 1, t]
        self._root_bands = np.stack([0 * diagonal, diagonal, subdiagonal], axis=-1).astype(dtype)
        self._bands = np.stack(
            [diagonal * previous, diagonal**2 + subdiagonal**2, gains[:, 1:] * subdiagonal], axis=-1
        ).astype(dtype)

        whitened = diagonal[:, :, None] * regressors + previous[:, :, None] * np.roll(regressors, 1, axis=0)
        gram = whitened.swapaxes(1, 2) @ whitened + np.eye(regressors.shape[1]) / _MEAN_PRIOR_VARIANCE
        bases = whitened @ np.linalg.inv(np.linalg.cholesky(gram)).swapaxes(1, 2)
        loadings = diagonal[:, :, None] * bases + subdiagonal[:, :, None] * np.roll(bases, -1, axis=1)
        self._bases = bases.astype(dtype)  # H
        self._loadings = loadings.astype(dtype)  # D^T H

    def _multiply(self, bands: Array, projections: Array, x: Array) -> Array:
        product = np.empty_like(x)
        multiply_tridiagonal(bands, self._edges, x, product)
        for (start, stop), loadings, projection in zip(pairwise(self._edges), self._loadings, projections):
            product[:, start:stop] -= np.dot(loadings, projection.T @ x[:, start:stop])
        return product

    def multiply(self, x: Array) -> Array:
        """T times each cell's series, for x (times, cells)."""
        return self._multiply(self._bands, self._loadings, x)

    def multiply_root(self, noise: Array) -> Array:
        """Series with the covariance T, from white ``noise``."""
        return self._multiply(self._root_bands, self._bases, noise)

    def factorize_gaps(self, is_gap: Array) -> Callable[[Array], None]:
        """A function that solves in place with ``D^T D`` at the rows and columns of each cell's gaps."""
        return partial(
            solve_tridiagonal, self._bands, self._edges, factorize_tridiagonal(self._bands, self._edges, is_gap)
        )

    def compute_diagonal(self) -> Array:
        """The diagonal of T, shaped (times, cells)."""
        diagonals = self._bands[:, :, 1] - np.sum(self._loadings**2, axis=2)
        return np.repeat(np.maximum(diagonals, 1 / _MEAN_PRIOR_VARIANCE).T, np.diff(self._edges), axis=1)
