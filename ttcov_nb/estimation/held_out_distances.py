"""Mahalanobis distances of samples under default fits that did not see them."""

from functools import partial

import numpy as np

from ..config import Config
from ..covariance.gaussian import Gaussian
from ..data.samples import Samples
from ..data.statistics import SampleMetadata
from ..runtime import Array
from ..runtime.blas import limit_blas_threads
from .default.estimator import fit_with_hyperparameters
from .default.folds import center_test_samples, split_samples, take_selection_samples
from .estimate import HeldOutDistances, Hyperparameters
from .measurement import MeasuredSamples
from .preprocessing import PreprocessedSamples, preprocess_samples
from .splitting import split_folds


@limit_blas_threads()
def _compute_distances(
    samples: Samples, metadata: SampleMetadata, hyperparameters: Hyperparameters, robust: bool, config: Config
) -> Array:
    """Refit without each fold in turn. A sample with gaps is scaled to all the cells."""
    data = preprocess_samples(MeasuredSamples.from_samples(samples, metadata), robust, config)
    _, metadata = take_selection_samples(data, config)
    cell_count = data.training.statistics.support.sum()
    distances = np.full(len(samples), np.nan)
    for is_test in split_folds(samples.sample_indices, metadata, config):
        training_samples, test_samples = split_samples(samples, metadata, data.regressors, is_test)
        measured = MeasuredSamples.from_samples(training_samples, metadata)
        if not measured.statistics.support.any():
            continue
        fold_data = preprocess_samples(measured, robust, config)
        covariance = fit_with_hyperparameters(fold_data, hyperparameters, config).covariance
        deviations = center_test_samples(test_samples, fold_data.training.statistics)
        gaussian = Gaussian(covariance, np.zeros(covariance.shape, deviations.dtype), config)
        observed_counts = np.sum(covariance.support & ~np.isnan(deviations), axis=(1, 2, 3))
        distances[is_test] = gaussian.mahalanobis(deviations) * cell_count / np.maximum(observed_counts, 1)
    return distances[~np.isnan(distances)]


def defer_held_out_distances(
    data: PreprocessedSamples, hyperparameters: Hyperparameters, config: Config
) -> HeldOutDistances:
    """Keep a copy of the clean samples, so that the distances can be computed if they are requested."""
    clean = data.screened.clean
    subset = clean.samples.take_subset()
    is_view = isinstance(clean.samples.source, np.ndarray) and np.may_share_memory(subset.source, clean.samples.source)
    samples = subset.replace_rows(subset.source.copy()) if is_view else subset
    compute = partial(_compute_distances, samples, clean.statistics.metadata, hyperparameters, data.robust, config)
    return HeldOutDistances(compute=compute)
