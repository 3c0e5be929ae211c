"""Checks of a default fit on the whole grid, by refits that did not see the samples that they are checked on."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import ceil

import numpy as np

from ...config import Config
from ...covariance.gaussian import Gaussian
from ...linalg.elementwise import square_magnitude
from ...linalg.kronecker import form_outer_product
from ...runtime import Array
from ...runtime.blas import limit_blas_threads
from ...runtime.deferred import Deferred
from ..measurement import MeasuredSamples
from ..options import FitRequest
from ..splitting import split_folds
from .estimator import fit_regularized
from .folds import center_test_samples, split_samples, take_selection_samples
from .likelihood import get_squared_limit
from .outliers import screen_samples
from .training import TrainingData


def _iterate_refits(request: FitRequest, config: Config) -> Iterator[tuple[Array, Gaussian, Array]]:
    """For each fold: its mask, the refit to the other folds, and its samples less that fit's class means."""
    samples = request.samples
    screened, _ = screen_samples(MeasuredSamples.from_samples(samples, request.metadata), request.robust, config)
    _, metadata = take_selection_samples(screened)
    for is_test in split_folds(samples.sample_indices, metadata, config):
        training_samples, test_samples = split_samples(samples, metadata, screened.regressors, is_test)
        measured = MeasuredSamples.from_samples(training_samples, metadata)
        if measured.statistics.support.any():
            estimate, training = fit_regularized(measured, request, config)
            gaussian = Gaussian(estimate.covariance, estimate.mean - training.statistics.mean, config)
            yield is_test, gaussian, center_test_samples(test_samples, training.statistics)


@limit_blas_threads()
def _compute_distances(request: FitRequest, cell_count: int, config: Config) -> Array:
    """Squared Mahalanobis distances. That of a sample with gaps is scaled to ``cell_count`` cells."""
    distances = np.full(len(request.samples), np.nan)
    for is_test, gaussian, deviations in _iterate_refits(request, config):
        observed_counts = np.sum(gaussian.support & ~np.isnan(deviations), axis=(1, 2, 3))
        distances[is_test] = gaussian.mahalanobis(deviations) * cell_count / np.maximum(observed_counts, 1)
    return distances[~np.isnan(distances)]


@limit_blas_threads()
def compute_gap_coverage(request: FitRequest, config: Config) -> float:
    """How often a 95% interval holds a held-out value in a large gap: the cells most correlated with a random one."""
    rng = np.random.default_rng(0)
    covered_count = 0
    hidden_count = 0
    for _, gaussian, deviations in _iterate_refits(request, config):
        support = gaussian.support
        center = np.unravel_index(rng.choice(np.flatnonzero(support)), support.shape)
        correlations = gaussian.get_solver_state().covariance.mode_correlations
        proximity = form_outer_product([np.abs(matrix[label]) for matrix, label in zip(correlations, center)])
        is_gap = support & (proximity >= np.quantile(proximity[support], 1 - config.checked_gap_fraction))

        truth = rng.permutation(deviations)[: ceil(config.max_checked_values / support.size)]
        hidden = np.where(is_gap, np.nan, truth)
        squared_errors = square_magnitude(gaussian.impute(hidden) - truth)[:, is_gap]
        variances = gaussian.compute_imputation_std(hidden, None)[:, is_gap] ** 2
        covered_count += int(np.sum(squared_errors <= get_squared_limit(np.iscomplexobj(truth)) * variances))
        hidden_count += int(np.sum(~np.isnan(squared_errors)))
    return covered_count / hidden_count if hidden_count else np.nan


def defer_held_out_distances(screened: TrainingData, request: FitRequest) -> Deferred[Array]:
    """Keep a copy of the screened samples, so that the distances can be computed if they are requested."""
    source = screened.samples.source
    subset = screened.samples.take_subset()
    if isinstance(source, np.ndarray) and np.may_share_memory(subset.source, source):
        subset = subset.replace_rows(subset.source.copy())
    cell_count = int(screened.statistics.support.sum())
    return Deferred(partial(_compute_distances, replace(request, samples=subset), cell_count, screened.config))
