"""A scikit-learn covariance estimator. Requires the ``sklearn`` extra."""

from collections.abc import Sequence
from math import prod
from typing import Any, Self

import numpy as np
import scipy.linalg
from sklearn.base import BaseEstimator
from sklearn.covariance import EmpiricalCovariance
from sklearn.utils.validation import check_is_fitted, validate_data

from .api import fit, fit_covariance
from .estimation.options import RankSpec
from .labeled.array_layout import check_shape
from .linalg.elementwise import invert_nonzero, to_double
from .model import Model
from .runtime import Array
from .runtime.blas import limit_blas_threads

_MAX_NULL_EIGENVALUE = 1e-8  # Of a correlation matrix; above the rounding error of float32 data.


def _center_observed(values: Array, is_observed: Array) -> Array:
    """Subtract each feature's mean over the observed entries, and set the other entries to zero."""
    means = np.sum(values, axis=0, where=is_observed) / np.maximum(is_observed.sum(axis=0), 1)
    return np.where(is_observed, values - means, 0.0)


def _perturb_constant_features(samples: Array, ranges: Array, rng: np.random.Generator) -> Array:
    """Add noise of variance ``median(ranges)^2 / n`` to each feature that has one value in most samples."""
    is_observed = ~np.isnan(samples)
    observed_counts = is_observed.sum(axis=0)
    upper_medians = np.take_along_axis(np.sort(samples, axis=0), observed_counts[None] // 2, axis=0)
    is_mostly_constant = 2 * np.sum(samples == upper_medians, axis=0) > observed_counts
    if not is_mostly_constant.any():
        return samples
    noise = _center_observed(rng.normal(size=samples.shape), is_observed)
    noise_scale = np.median(ranges[ranges > 0]) / np.sqrt(len(samples))
    return samples + noise_scale * is_mostly_constant * noise


def _perturb_null_directions(samples: Array, axis: int, rng: np.random.Generator) -> Array:
    """Add noise along the constant linear combinations over ``axis``, such as the sum of average-referenced channels.

    They are the null vectors of that mode's correlation matrix, estimated from the complete fibers. The noise is a
    permutation of the samples' component along the eigenvector of the smallest nonzero eigenvalue. It thus has that
    variance, and the data's covariance along the other modes.
    """
    fibers = np.moveaxis(samples, axis, -1)
    is_observed = ~np.isnan(fibers)
    labels = np.flatnonzero(is_observed.reshape(-1, fibers.shape[-1]).any(axis=0))
    is_complete = is_observed[..., labels].all(axis=-1, keepdims=True)
    degrees_of_freedom = np.maximum(is_complete.sum(axis=0) - 1, 0).sum()
    if degrees_of_freedom < len(labels):  # The matrix is singular for any data, which the fit's shrinkage handles.
        return samples

    deviations = _center_observed(fibers[..., labels], is_complete)
    scales = np.linalg.norm(deviations.reshape(-1, len(labels)), axis=0)
    standardized = deviations * invert_nonzero(scales)
    rows = standardized.reshape(-1, len(labels))
    eigenvalues, eigenvectors = np.linalg.eigh(rows.T @ rows)
    null_count = np.count_nonzero(eigenvalues < _MAX_NULL_EIGENVALUE)
    if null_count in (0, len(labels)):
        return samples

    component = standardized @ eigenvectors[:, null_count]
    coefficients = np.stack([rng.permutation(component) for _ in range(null_count)], axis=-1)
    noise = np.zeros_like(fibers)
    noise[..., labels] = coefficients @ eigenvectors[:, :null_count].T * scales
    return samples + np.moveaxis(_center_observed(noise, is_observed), -1, axis)


class TensorTrainCovariance(BaseEstimator):
    """`ttcov_nb.fit` as a replacement for scikit-learn's ``LedoitWolf``.

    ``X`` has shape (n, pqr), or keeps its modes, as epochs of shape (n, channel, time) do. It may contain NaN.

    Like ``LedoitWolf``, and unlike `ttcov_nb.fit`, it gives every direction a positive variance, so that the models
    of different classes score the same features. A feature that is constant in most samples gets the variance of one
    deviation in n samples, by the median range of the features. A constant combination of a mode's labels, such as
    the sum of average-referenced channels, gets that mode's smallest nonzero variance.

    Parameters
    ----------
    shape : (p, q, r), (p, r) or (q,), optional
        The modes that each row unravels to, in C order. By default they are ``X.shape[1:]``.
    ranks, method, n_iter, robust
        As in `ttcov_nb.fit`.
    assume_centered : bool
        Do not subtract the mean.

    Attributes
    ----------
    model_ : Model
    location_ : ndarray of shape (pqr,)
    covariance_, precision_ : ndarray of shape (pqr, pqr)
        Computed on each access; `score` and `mahalanobis` do not use them.
    n_features_in_ : int
        The number of cells, pqr.
    """

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        ranks: RankSpec = "auto",
        method: str = "regularized",
        n_iter: int = 10,
        assume_centered: bool = False,
        robust: bool = True,
    ) -> None:
        self.shape = shape
        self.ranks = ranks
        self.method = method
        self.n_iter = n_iter
        self.assume_centered = assume_centered
        self.robust = robust

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.three_d_array = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __dir__(self) -> list[str]:
        """Omit the dense matrices, because scikit-learn's HTML display reads every listed attribute."""
        names = [name for name in object.__dir__(self) if name not in ("covariance_", "precision_")]
        return [name for name in names if hasattr(self, name)]

    def _validate_samples(self, X: Any, shape: Sequence[int] | None, reset: bool) -> Array:
        """Return ``X`` as a float array (n, *shape). If ``shape`` is None, ``X`` keeps its own."""
        if isinstance(X, np.ma.MaskedArray):
            X = to_double(X)
        elif not hasattr(X, "shape"):
            X = np.asarray(X)
        input_shape = tuple(X.shape[1:])
        has_modes = len(input_shape) > 1
        if has_modes:
            X = np.asarray(X).reshape(len(X), prod(input_shape))
        rows = validate_data(self, X, reset=reset, ensure_all_finite="allow-nan", dtype=float)

        sample_shape = check_shape(input_shape if shape is None else shape).feature_shape
        if rows.shape[1] != prod(sample_shape):
            raise ValueError(f"X has {rows.shape[1]} features, and shape={sample_shape} has {prod(sample_shape)} cells")
        if has_modes and input_shape != sample_shape:
            raise ValueError(f"X has samples of shape {input_shape}, and the estimator has shape={sample_shape}")
        return rows.reshape(len(rows), *sample_shape)

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Fit the samples in ``X``. ``y`` is ignored, and ``groups`` is as in `ttcov_nb.fit`."""
        if self.__sklearn_is_fitted__():  # A failed fit must not leave the previous one in place.
            del self.model_, self.location_
        samples = self._validate_samples(X, self.shape, reset=True)
        ranges = np.fmax.reduce(samples) - np.fmin.reduce(samples)
        self._is_degenerate = not (ranges > 0).any()
        if self._is_degenerate:
            self._fit_identical_samples(samples)
        else:
            self._fit_varying_samples(samples, ranges, groups)
        return self

    def _fit_identical_samples(self, samples: Array) -> None:
        """Fit copies of one sample x, such as a class of one: the covariance is 0, or ``x x^T`` without centering."""
        sample = np.fmax.reduce(samples).ravel()
        location = np.zeros_like(sample) if self.assume_centered else sample
        deviation = np.nan_to_num(sample - location)
        self.model_: Model = fit_covariance(np.outer(deviation, deviation), samples.shape[1:], ranks=1e-12)
        self.location_: Array = location

    @limit_blas_threads()
    def _fit_varying_samples(self, samples: Array, ranges: Array, groups: Any) -> None:
        rng = np.random.default_rng(0)
        samples = _perturb_constant_features(samples, ranges, rng)
        for axis in range(1, samples.ndim):
            samples = _perturb_null_directions(samples, axis, rng)
        center = not self.assume_centered
        self.model_ = fit(
            samples, self.ranks, self.method, self.n_iter, center, groups=groups, robust=self.robust, progress=False
        )
        self.location_ = self.model_.mean.ravel()

    @property
    def covariance_(self) -> Array:
        check_is_fitted(self)
        return self.model_.to_dense()

    @property
    def precision_(self) -> Array:
        check_is_fitted(self)
        if self._is_degenerate:
            return scipy.linalg.pinvh(self.covariance_)
        size = self.location_.size
        unit_vectors = np.eye(size).reshape(size, *self.model_.mean.shape)
        precision = self.model_.solve(unit_vectors).reshape(size, size)
        precision[np.isnan(self.location_)] = np.nan
        return precision

    def get_precision(self) -> Array:
        """Return the dense inverse covariance."""
        return self.precision_

    error_norm = EmpiricalCovariance.error_norm

    def score_samples(self, X: Any) -> Array:
        """Return the Gaussian log-likelihood of each sample in ``X``."""
        check_is_fitted(self)
        samples = self._validate_samples(X, self.model_.mean.shape, reset=False)
        return np.full(len(samples), -np.inf) if self._is_degenerate else self.model_.score_samples(samples)

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean of `score_samples` over the samples that have an observed value."""
        return float(np.nanmean(self.score_samples(X)))

    def mahalanobis(self, X: Any) -> Array:
        """Return the squared Mahalanobis distance of each sample in ``X``."""
        check_is_fitted(self)
        samples = self._validate_samples(X, self.model_.mean.shape, reset=False)
        if self._is_degenerate:
            deviations = np.nan_to_num(samples.reshape(len(samples), -1) - self.location_)
            return np.vecdot(deviations @ self.precision_, deviations)
        return self.model_.mahalanobis(samples)
