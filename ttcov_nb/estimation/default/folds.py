"""Training and held-out samples. Every mean, scale and term of a fold comes from its training samples alone.

Only which samples are outliers, and how the samples depend on each other, is decided before the split.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...config import Config
from ...covariance.terms import BoxIndices, Term, take_cells
from ...covariance.whitening import Whitening
from ...data.samples import Samples
from ...data.statistics import CellStatistics, SampleMetadata
from ...decomposition.implicit import estimate_pass_flops
from ...decomposition.rank_rules import clip_ranks
from ...linalg.elementwise import square_magnitude
from ...runtime import Array, Ranks
from ..measurement import MeasuredSamples, take_covering_subset
from ..separable.flip_flop import has_several_modes
from .boxes import select_boxes
from .components import count_leading_components
from .downweighting import compute_mean_squares, compute_sample_scales, divide_by_std
from .duplicates import find_duplicate_groups
from .likelihood import Box
from .regressors import repeat_regression
from .residual_train import ResidualTrain, fit_residual_train
from .terms import FittedTerms, fit_terms
from .train_root import estimate_root_flops
from .training import TrainingData, create_training_data


@dataclass(frozen=True, eq=False)
class Fold:
    """The terms of some training samples, and the held-out samples that score them."""

    training: TrainingData
    fitted: FittedTerms
    residual: ResidualTrain | None  # at the searched ranks; None if there is only one mode
    is_test: Array  # among the selection's samples
    test: Array  # centered, weighted and downweighted
    test_scales: Array  # what downweighting divided each held-out sample by
    is_scored: Array  # like ``test``: False at gaps, and at the cells that cannot be compared
    boxes: list[tuple[Array, ...]]


def _extend_groups(groups: Array, sample_indices: Array, sample_count: int) -> Array:
    """A group code for every sample. Those outside ``sample_indices`` have one each."""
    codes = len(groups) + np.arange(sample_count)
    codes[sample_indices] = groups
    return codes


def take_selection_samples(training: TrainingData) -> tuple[Samples, SampleMetadata]:
    """The samples that folds are made of, in memory, and their metadata with near-duplicates as groups."""
    subset = take_covering_subset(training.samples, training.statistics)
    metadata = training.statistics.metadata
    if metadata.groups is None:
        groups = find_duplicate_groups(training, subset.sample_indices, training.config)
        if groups is not None:
            metadata = metadata._replace(groups=_extend_groups(groups, subset.sample_indices, len(metadata.weights)))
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
    weights = training_statistics.metadata.get_weights(test)
    return compute_sample_scales(normalized, compute_mean_squares(normalized), weights, config)


def _select_scored_cells(test: Array, training: TrainingData) -> Array:
    """A cell that hardly varies in the training samples alone would outweigh all the others, so it is not scored."""
    counts = np.sum(~np.isnan(test), axis=0)
    test_variance = np.nansum(square_magnitude(test), axis=0) / np.maximum(counts, 1)
    max_variance = training.config.max_test_variance_ratio * training.statistics.variance
    return (counts > 0) & (test_variance < max_variance) & training.separable.independent_mask


def _select_search_ranks(samples: Samples, config: Config) -> Ranks:
    """The highest ranks that the cost limit allows."""
    for rank in range(config.max_search_rank, config.min_search_rank - 1, -1):
        ranks = clip_ranks((rank, rank), samples.shape)
        flops = estimate_pass_flops(len(samples), samples.shape, ranks) + estimate_root_flops(samples.shape, ranks)
        if flops <= config.max_search_flops:
            break
    return ranks


def fit_fold_train(fitted: FittedTerms, ranks: Ranks, config: Config) -> ResidualTrain:
    return fit_residual_train(fitted.whitened, ranks, config.search_iterations, config.search_tolerance, config)


def fit_fold(full_training: TrainingData, samples: Samples, metadata: SampleMetadata, is_test: Array) -> Fold | None:
    """Fit the training part of ``samples``, and prepare the rest for scoring. Returns None if nothing can be scored."""
    config = full_training.config
    training_samples, test_samples = split_samples(samples, metadata, full_training.regressors, is_test)
    measured = MeasuredSamples.from_samples(training_samples, metadata)
    if not measured.statistics.support.any():
        return None
    training = create_training_data(measured, full_training.regressors, full_training.robust, config)

    test = center_test_samples(test_samples, training.statistics)
    test_scales = np.ones(len(test))
    if full_training.robust:
        test_scales = _compute_test_scales(test_samples.replace_rows(test), measured.statistics, config)
    weights = metadata.weights[test_samples.sample_indices]
    test *= (np.sqrt(weights / weights.mean() * training.variance_correction) / test_scales)[:, None, None, None]
    # Replace the error of the training class means, which is in these deviations, by that of the final fit's one mean.
    mean_error = metadata.center / np.maximum(measured.statistics.count, 1)
    class_count = np.count_nonzero(measured.statistics.class_fractions)
    test *= np.sqrt((1 + mean_error * len(training_samples) / len(samples)) / (1 + mean_error * class_count))

    is_scored_cell = _select_scored_cells(test, training)
    is_scored = is_scored_cell & ~np.isnan(test)
    if full_training.is_drawn is not None:
        is_scored &= ~full_training.is_drawn[np.isin(full_training.samples.sample_indices, test_samples.sample_indices)]
    boxes = select_boxes(training.label_correlations, is_scored.any(axis=0), config)
    if not boxes:
        return None

    n_leading = count_leading_components(training, metadata.groups, config)
    fitted = fit_terms(training, training.rows, config.cell_power, n_leading)
    residual = None
    if has_several_modes(fitted.whitening):
        residual = fit_fold_train(fitted, _select_search_ranks(fitted.whitened.samples, config), config)
    return Fold(training, fitted, residual, is_test, test, test_scales, is_scored, boxes)


def create_box(fold: Fold, indices: BoxIndices, terms: Sequence[Term], whitening: Whitening, config: Config) -> Box:
    """The ``terms`` on a box, with as many of its held-out samples as the cost of their gaps allows."""
    is_scored = take_cells(fold.is_scored, indices).reshape(len(fold.test), -1)
    box_cells = np.flatnonzero(is_scored.any(axis=0))
    cells = np.ravel_multi_index(np.ix_(*indices), fold.test.shape[1:]).ravel()[box_cells]
    test = np.where(is_scored[:, box_cells], fold.test.reshape(len(fold.test), -1)[:, cells], np.nan)
    gap_counts = np.sum(np.isnan(test), axis=1)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(gap_counts < len(cells)))
    max_row_count = np.searchsorted(np.cumsum((gap_counts[rows] / config.box_cells) ** 3), config.max_box_gap_cost)
    rows = rows[: np.clip(max_row_count, config.min_box_samples, config.max_box_values // len(cells))]

    scales = whitening.scales.ravel()[cells]
    variance_bounds = fold.training.variance_bounds.reshape(2, -1)[:, cells] / scales**2
    matrices = np.empty((len(terms), len(cells), len(cells)), test.dtype)
    for matrix, term in zip(matrices, terms):
        box_matrix = term.take(indices).to_dense()
        matrix[:] = box_matrix if len(box_matrix) == len(cells) else box_matrix[np.ix_(box_cells, box_cells)]
    return Box(matrices, test[rows] / scales, fold.test_scales[rows], variance_bounds, np.log(scales))
