"""Training and held-out samples. Every mean, scale and term of a fold comes from its training samples alone.

Only which samples are outliers, and how the samples depend on each other, is decided before the split.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...config import Config
from ...covariance.terms import BoxIndices, Term
from ...covariance.whitening import Whitening
from ...data.samples import Samples
from ...data.statistics import CellStatistics, SampleMetadata
from ...linalg.elementwise import square_magnitude
from ...runtime import Array
from ..measurement import MeasuredSamples, take_covering_subset
from ..preprocessing import PreprocessedSamples, TrainingData, create_training_data
from .boxes import select_boxes
from .downweighting import (
    DownweightedSamples,
    compute_radius_limit,
    compute_sample_scales,
    compute_squared_radii,
    divide_by_std,
    downweight_samples,
)
from .duplicates import find_duplicate_groups
from .likelihood import Box
from .regressors import repeat_regression


@dataclass(frozen=True, eq=False)
class Fold:
    measured: MeasuredSamples  # the training samples
    training: TrainingData
    test: Array  # centered, weighted and downweighted, with NaN at gaps
    test_scales: Array  # what downweighting divided each held-out sample by
    is_scored: Array  # (p, q, r)
    boxes: list[tuple[Array, ...]]


def _extend_groups(groups: Array, sample_indices: Array, sample_count: int) -> Array:
    """A group code for every sample. Those outside ``sample_indices`` have one each."""
    codes = len(groups) + np.arange(sample_count)
    codes[sample_indices] = groups
    return codes


def take_selection_samples(data: PreprocessedSamples, config: Config) -> tuple[Samples, SampleMetadata]:
    """The clean samples that folds are made of, in memory, and their metadata with near-duplicates as groups."""
    clean = data.screened.clean
    subset = take_covering_subset(clean.samples, clean.statistics)
    metadata = clean.statistics.metadata
    if metadata.groups is None:
        groups = find_duplicate_groups(data.screened.downweighted, subset.sample_indices, config)
        metadata = metadata._replace(
            groups=None if groups is None else _extend_groups(groups, subset.sample_indices, len(metadata.weights))
        )
    return subset, metadata


def split_samples(
    samples: Samples, metadata: SampleMetadata, regressors: Array, is_test: Array
) -> tuple[Samples, Samples]:
    """Training and held-out samples. Any regression that made them anomalies is repeated on the training ones."""
    if regressors.size:
        training_statistics = CellStatistics.from_samples(samples.take(~is_test), metadata)
        deviations = training_statistics.center_samples(samples).to_array()
        samples = samples.replace_rows(repeat_regression(deviations, regressors[samples.sample_indices], is_test))
    return samples.take(~is_test), samples.take(is_test)


def center_test_samples(test: Samples, training_statistics: CellStatistics) -> Array:
    """Subtract the training means. A class that has none is centered on its own, and rescaled to full variance."""
    deviations = training_statistics.center_samples(test).to_array()
    classes = training_statistics.metadata.classes[test.sample_indices]
    for code in np.unique(classes[training_statistics.class_fractions[classes] == 0]):
        members = deviations[classes == code]
        counts = np.sum(~np.isnan(members), axis=0)
        counts = np.where(counts > 1, counts, np.nan)
        class_mean = np.nansum(members, axis=0) * (1 / counts)
        deviations[classes == code] = (members - class_mean) * np.sqrt(counts / (counts - 1))
    return deviations


def _compute_test_scales(test: Samples, training_statistics: CellStatistics, config: Config) -> Array:
    """Downweighting factors for centered held-out samples, so that none dominates the score.

    They are compared with each other, since their distances under any fit exceed those of its training samples.
    """
    if len(test) < config.min_training_samples:
        return np.ones(len(test))
    normalized = divide_by_std(test, training_statistics)
    squared_radii = compute_squared_radii(normalized)
    weights = training_statistics.metadata.get_weights(test)
    return compute_sample_scales(squared_radii, compute_radius_limit(normalized, squared_radii, weights, config))


def _select_scored_cells(test: Array, data: DownweightedSamples, config: Config) -> Array:
    """A cell that hardly varies in the training samples alone would outweigh all the others, so it is not scored."""
    counts = np.sum(~np.isnan(test), axis=0)
    test_variance = np.nansum(square_magnitude(test), axis=0) / np.maximum(counts, 1)
    is_comparable = (counts > 0) & (test_variance < config.max_test_variance_ratio * data.statistics.variance)
    return is_comparable & data.separable.independent_mask


def create_fold(
    samples: Samples, metadata: SampleMetadata, is_test: Array, data: PreprocessedSamples, config: Config
) -> Fold | None:
    """Preprocess the training samples, and prepare the others for scoring. Returns None if nothing can be scored."""
    training_samples, test_samples = split_samples(samples, metadata, data.regressors, is_test)
    measured = MeasuredSamples.from_samples(training_samples, metadata)
    if not measured.statistics.support.any():
        return None
    downweighted = downweight_samples(measured, data.robust, config)
    training = create_training_data(downweighted, data.regressors, config)

    test = center_test_samples(test_samples, downweighted.statistics)
    test_scales = np.ones(len(test))
    if data.robust:
        test_scales = _compute_test_scales(test_samples.replace_rows(test), measured.statistics, config)
    weights = metadata.weights[test_samples.sample_indices]
    test *= (np.sqrt(weights / weights.mean() * downweighted.variance_correction) / test_scales)[:, None, None, None]
    # Replace the error of the training class means, which is in these deviations, by that of the final fit's one mean.
    mean_error = metadata.center / np.maximum(measured.statistics.count, 1)
    class_count = np.count_nonzero(measured.statistics.class_fractions)
    test *= np.sqrt((1 + mean_error * len(training_samples) / len(samples)) / (1 + mean_error * class_count))

    is_scored = _select_scored_cells(test, downweighted, config)
    boxes = select_boxes(training.label_correlations, is_scored, config)
    return Fold(measured, training, test, test_scales, is_scored, boxes) if boxes else None


def _form_box_matrix(fold: Fold, indices: BoxIndices, term: Term) -> Array:
    """A term on the scored cells of a box."""
    matrix = term.take(indices).to_dense()
    cells = np.flatnonzero(fold.is_scored[np.ix_(*indices)])
    return matrix if len(cells) == len(matrix) else matrix[np.ix_(cells, cells)]


def create_box(fold: Fold, indices: BoxIndices, terms: Sequence[Term], whitening: Whitening, config: Config) -> Box:
    """The ``terms`` on a box, with as many of its held-out samples as the cost of their gaps allows."""
    mesh = np.ix_(*indices)
    cells = np.ravel_multi_index(mesh, fold.is_scored.shape)[fold.is_scored[mesh]]
    test = fold.test.reshape(len(fold.test), -1)[:, cells]
    gap_counts = np.sum(np.isnan(test), axis=1)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(gap_counts < len(cells)))
    max_row_count = np.searchsorted(np.cumsum((gap_counts[rows] / config.box_cells) ** 3), config.max_box_gap_cost)
    rows = rows[: np.clip(max_row_count, config.min_box_samples, config.max_box_values // len(cells))]

    scales = whitening.scales.ravel()[cells]
    variance_bounds = fold.training.variance_bounds.reshape(2, -1)[:, cells] / scales**2
    matrices = np.empty((len(terms), len(cells), len(cells)), test.dtype)
    for matrix, term in zip(matrices, terms):
        matrix[:] = _form_box_matrix(fold, indices, term)
    return Box(matrices, test[rows] / scales, fold.test_scales[rows], variance_bounds, np.log(scales))
