"""A scikit-learn covariance estimator. Requires the ``sklearn`` extra."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any, Self

import numpy as np
import scipy.linalg
import xarray as xr
from sklearn.base import BaseEstimator
from sklearn.covariance import EmpiricalCovariance
from sklearn.utils.validation import check_is_fitted, validate_data

from .api import fit, fit_covariance
from .covariance.covariance import DefiniteCovariance
from .covariance.separable_fit import replace_eigenpairs
from .covariance.terms import DiagonalTerm, SeparableTerm
from .estimation.options import RankSpec
from .labeled.array_layout import check_shape
from .labeled.decoding import decode_array
from .linalg.elementwise import invert_nonzero, to_double
from .model import Model
from .runtime import Array

_UNSEEN_DEVIATION_COUNT = 3  # The rule of three: a rate of up to 3 / n can go unseen in n samples, at 95% confidence.


def _add_null_variances(covariance: DefiniteCovariance) -> DefiniteCovariance:
    """Give each constant combination of a mode's labels that mode's smallest nonzero variance."""
    for mode, null_vectors in enumerate(covariance.whitening.null_vectors):
        if not null_vectors.size:
            continue
        whitening = covariance.whitening.separable
        eigenvalues = np.pad(whitening.eigenvalues[mode], (0, null_vectors.shape[1]), "edge")
        roots = list(whitening.roots)
        roots[mode] = null_vectors * eigenvalues[-1] ** 0.5
        eigenvectors = np.hstack([whitening.eigenvectors[mode], null_vectors])
        covariance = covariance.add_term(f"null_space_{mode}", SeparableTerm(tuple(roots)))
        covariance = replace(covariance, whitening=replace_eigenpairs(whitening, {mode: (eigenvalues, eigenvectors)}))
    return covariance


def _add_rare_variances(covariance: DefiniteCovariance, samples: Array) -> DefiniteCovariance:
    """Give each feature that has one value in most samples the variance of a few more deviations by its range."""
    observed_counts = np.sum(~np.isnan(samples), axis=0)
    upper_medians = np.take_along_axis(np.sort(samples, axis=0), observed_counts[None] // 2, axis=0)
    is_mostly_constant = 2 * np.sum(samples == upper_medians, axis=0) > observed_counts
    ranges = np.where(is_mostly_constant, np.fmax.reduce(samples) - np.fmin.reduce(samples), 0).reshape(
        covariance.shape
    )
    variances = (ranges * covariance.whitening.inverse_scales) ** 2 * _UNSEEN_DEVIATION_COUNT / len(samples)
    return covariance.add_term("rare_values", DiagonalTerm(variances)) if variances.any() else covariance


class TensorTrainCovariance(BaseEstimator):
    """`ttcov_nb.fit` as a replacement for scikit-learn's ``LedoitWolf``.

    ``X`` has shape (n, pqr), or keeps its modes, as epochs of shape (n, channel, time) do. It may contain NaN.

    Like ``LedoitWolf``, and unlike `ttcov_nb.fit`, it gives every direction a positive variance, so that the models
    of different classes score the same features. Each floor is in its own units. A feature that is constant in most
    samples gains the variance of three deviations in n samples, by its range or, if it never varies, by its value. One
    that is always zero has no scale, and gets 1. A constant combination of a mode's labels, such as the sum of
    average-referenced channels, gets that mode's smallest nonzero variance.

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
        Without the variances of constant features.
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
        if isinstance(X, xr.DataArray):
            X = decode_array(X, "X")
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
            self._fit_varying_samples(samples, groups)
        return self

    def _fit_identical_samples(self, samples: Array) -> None:
        """Fit copies of one sample x, such as a class of one: the covariance is 0, or ``x x^T`` without centering."""
        sample = np.fmax.reduce(samples).ravel()
        location = np.zeros_like(sample) if self.assume_centered else sample
        deviation = np.nan_to_num(sample - location)
        self.model_: Model = fit_covariance(np.outer(deviation, deviation), samples.shape[1:], ranks=1e-12)
        self.location_: Array = location
        self._floors: Array = np.zeros(len(location))

    def _fit_varying_samples(self, samples: Array, groups: Any) -> None:
        center = not self.assume_centered
        model = fit(
            samples, self.ranks, self.method, self.n_iter, center, groups=groups, robust=self.robust, progress=False
        )
        estimate = model._estimate
        if isinstance(estimate.covariance, DefiniteCovariance):
            covariance = _add_rare_variances(_add_null_variances(estimate.covariance), samples)
            model = Model(estimate._replace(covariance=covariance), model._layout)
        self.model_ = model
        self.location_ = model.mean.ravel()
        is_constant = ~estimate.covariance.support.ravel() & ~np.isnan(self.location_)
        floors = np.where(self.location_ == 0, 1, self.location_**2 * _UNSEEN_DEVIATION_COUNT / len(samples))
        self._floors = np.where(is_constant, floors, 0)

    def _compute_floor_terms(self, samples: Array) -> tuple[Array, Array]:
        """Each sample's squared distance over the constant features, and the log-normalizer of their density."""
        is_constant = self._floors > 0
        floors = self._floors[is_constant]
        deviations = samples.reshape(len(samples), -1)[:, is_constant] - self.location_[is_constant]
        return np.nansum(deviations**2 / floors, axis=1), ~np.isnan(deviations) @ np.log(2 * np.pi * floors)

    @property
    def covariance_(self) -> Array:
        check_is_fitted(self)
        covariance = self.model_.to_dense()
        covariance.flat[:: len(covariance) + 1] += self._floors
        return covariance

    @property
    def precision_(self) -> Array:
        check_is_fitted(self)
        if self._is_degenerate:
            return scipy.linalg.pinvh(self.covariance_)
        size = self.location_.size
        unit_vectors = np.eye(size).reshape(size, *self.model_.mean.shape)
        precision = self.model_.solve(unit_vectors).reshape(size, size)
        precision.flat[:: size + 1] += invert_nonzero(self._floors)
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
        if self._is_degenerate:
            return np.full(len(samples), -np.inf)
        return self.model_.score_samples(samples) - np.add(*self._compute_floor_terms(samples)) / 2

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
        return self.model_.mahalanobis(samples) + self._compute_floor_terms(samples)[0]
