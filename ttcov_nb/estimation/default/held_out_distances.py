"""Mahalanobis distances of samples under default fits that did not see them."""

from dataclasses import replace
from functools import partial

import numpy as np

from ...config import Config
from ...covariance.gaussian import Gaussian
from ...runtime import Array
from ...runtime.blas import limit_blas_threads
from ..estimate import HeldOutDistances
from ..measurement import MeasuredSamples
from ..options import FitRequest
from ..splitting import split_folds
from .estimator import fit_regularized
from .folds import center_test_samples, split_samples, take_selection_samples
from .outliers import screen_samples
from .training import TrainingData


@limit_blas_threads()
def _compute_distances(request: FitRequest, config: Config) -> Array:
    """Refit without each fold in turn. A sample with gaps is scaled to all the cells."""
    samples = request.samples
    screened, _ = screen_samples(MeasuredSamples.from_samples(samples, request.metadata), request.robust, config)
    _, metadata = take_selection_samples(screened)
    cell_count = screened.statistics.support.sum()
    distances = np.full(len(samples), np.nan)
    for is_test in split_folds(samples.sample_indices, metadata, config):
        training_samples, test_samples = split_samples(samples, metadata, screened.regressors, is_test)
        measured = MeasuredSamples.from_samples(training_samples, metadata)
        if not measured.statistics.support.any():
            continue
        estimate, training = fit_regularized(measured, request, config)
        covariance = estimate.covariance
        deviations = center_test_samples(test_samples, training.statistics)
        gaussian = Gaussian(covariance, estimate.mean - training.statistics.mean, config)
        observed_counts = np.sum(covariance.support & ~np.isnan(deviations), axis=(1, 2, 3))
        distances[is_test] = gaussian.mahalanobis(deviations) * cell_count / np.maximum(observed_counts, 1)
    return distances[~np.isnan(distances)]


def defer_held_out_distances(screened: TrainingData, request: FitRequest) -> HeldOutDistances:
    """Keep a copy of the screened samples, so that the distances can be computed if they are requested."""
    source = screened.samples.source
    subset = screened.samples.take_subset()
    if isinstance(source, np.ndarray) and np.may_share_memory(subset.source, source):
        subset = subset.replace_rows(subset.source.copy())
    return HeldOutDistances(compute=partial(_compute_distances, replace(request, samples=subset), screened.config))
