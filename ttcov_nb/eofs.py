"""Empirical orthogonal functions: the leading eigenvectors of an estimate."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .config import Config
from .covariance.covariance import Covariance
from .covariance.gaussian import Gaussian
from .labeled.array_layout import Layout, Quantity
from .linalg.eigen import compute_block_eigenpairs
from .linalg.elementwise import compute_dominant_signs, invert_nonzero
from .runtime import Array
from .runtime.memory import require_memory

_SINGLE_PRECISION_ERROR = 1e-6  # Of a product, relative to the norm of the covariance.


def compute_weighted_eigenpairs(covariance: Covariance, count: int, weights: Array, rtol: float) -> tuple[Array, Array]:
    """Return the ``count`` leading eigenvalues and eigenvectors (count, p, q, r) of the covariance of ``weights * x``.

    The eigenvectors are zero off the support, and the largest entry of each is positive.
    """
    support = covariance.support
    support_size = int(support.sum())
    if count > support_size:
        raise ValueError(f"k={count} is too large: there are only {support_size} EOFs, one for each cell that varies")
    require_memory(min(4 * support_size, 8 * count + 40) * weights.size, f"{count:,} EOFs", "Use a smaller k.")
    cells = slice(None) if support.all() else np.flatnonzero(support)  # A slice is faster than indices.

    def scatter_rows(rows: Array) -> Array:
        fields = np.zeros((len(rows), support.size), rows.dtype)
        fields[:, cells] = rows
        return fields.reshape(len(rows), *support.shape)

    def multiply(rows: Array, single_precision: bool) -> Array:
        products = covariance.matvec(scatter_rows(rows) * weights, single_precision) * weights
        return products.reshape(len(rows), -1)[:, cells]

    def compute_eigenpairs(single_precision: bool) -> tuple[Array, Array]:
        return compute_block_eigenpairs(partial(multiply, single_precision=single_precision), support_size, count, rtol)

    # Rounding errors are relative to the first eigenvalue, and must be within the tolerance of the last.
    single_precision = bool(rtol > _SINGLE_PRECISION_ERROR)
    values, vectors = compute_eigenpairs(single_precision)
    if single_precision and rtol * values[-1] < _SINGLE_PRECISION_ERROR * values[0]:
        values, vectors = compute_eigenpairs(single_precision=False)
    return values, scatter_rows(vectors * compute_dominant_signs(vectors).conj()[:, None])


def _compute_scores(gaussian: Gaussian, filters: Array, x: Array) -> Array:
    deviations = gaussian.restrict_to_support(x - gaussian.mean, "transform")
    return np.tensordot(deviations, filters, axes=((1, 2, 3), (1, 2, 3)))


class _EOFTuple(NamedTuple):
    patterns: Any
    variances: Any
    shares: Any


class EOFs(_EOFTuple):
    """The result of `Model.eofs`. It unpacks as ``patterns, variances, shares``.

    Attributes
    ----------
    patterns
        Orthonormal eigenvectors of the covariance of the weighted data, along a new first axis (the dim ``"mode"``).
        The largest entry of each is positive.
    variances, shares
        Their eigenvalues, and those divided by the total variance.
    errors
        The standard errors of the variances for n independent samples, ``variances * sqrt(2 / n)`` (North et al.,
        1982), or ``variances / sqrt(n)`` for complex data. Patterns whose variances differ by less than this are not
        separately identifiable. NaN if n is unknown.

    Notes
    -----
    Above 16,384 cells, and if n is known, the iteration stops when each residual ``norm(C v - variance * v)`` is
    below 1% of that variance's standard error. Otherwise the relative residual is below 1e-10.
    """

    errors: Any
    _gaussian: Gaussian
    _layout: Layout
    _vectors: Array
    _weights: Array

    def transform(self, x: Any) -> Any:
        """Project ``weights * (x - mean)`` onto the patterns.

        Parameters
        ----------
        x : array, DataArray or Dataset
            Samples without missing values.

        Returns
        -------
        scores
            Along a new last axis (the dim ``"mode"``).
        """
        project = partial(_compute_scores, self._gaussian, self._vectors.conj() * self._weights)
        return self._layout.map_samples(
            project, x, Quantity.PER_SAMPLE, self._gaussian.dtype, score_count=len(self._vectors)
        )

    def inverse_transform(self, scores: Any) -> Any:
        """Reconstruct samples as ``mean + scores @ patterns / weights``. A cell of zero weight gets the mean.

        Parameters
        ----------
        scores : array or DataArray
            As `transform` returns them.
        """
        rows, batch = self._layout.read_scores(scores, len(self._vectors))
        fields = self._gaussian.mean + np.tensordot(rows, self._vectors * invert_nonzero(self._weights), 1)
        return self._layout.wrap_field(fields, Quantity.DATA, batch=batch)


def compute_eofs(
    gaussian: Gaussian,
    layout: Layout,
    count: int,
    weights: Array,
    degrees_of_freedom: float,
    config: Config,
) -> EOFs:
    """Compute ``count`` EOFs of ``weights * x``. ``degrees_of_freedom`` is 0 if it is unknown."""
    covariance = gaussian.covariance
    relative_error = np.nan
    rtol = config.exact_eof_rtol
    if degrees_of_freedom > 0:
        relative_error = np.sqrt((1 if gaussian.dtype.kind == "c" else 2) / degrees_of_freedom)
        if covariance.support.sum() > config.max_exact_eof_cells:
            rtol = config.eof_error_fraction * relative_error
    values, vectors = compute_weighted_eigenpairs(covariance, count, weights, rtol)
    total_variance = np.sum(covariance.diagonal * weights**2)

    is_unweighted = (weights[gaussian.support] == 1).all()
    quantity = Quantity.VARIANCE if is_unweighted else Quantity.RATIO
    eofs = EOFs(
        patterns=layout.wrap_field(gaussian.mask_missing(vectors.copy()), Quantity.RATIO, "eof", new_dim="mode"),
        variances=layout.wrap_series(values, quantity, "variance", "mode"),
        shares=layout.wrap_series(values / total_variance, Quantity.RATIO, "share", "mode"),
    )
    eofs.errors = layout.wrap_series(np.abs(values) * relative_error, quantity, "error", "mode")
    eofs._gaussian = gaussian
    eofs._layout = layout
    eofs._vectors = vectors
    eofs._weights = weights
    return eofs
