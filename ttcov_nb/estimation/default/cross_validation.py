"""Select the default estimator's ranks and weights on held-out samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ...config import Config
from ...covariance.terms import BoxIndices, SeparableTerm
from ...data.samples import Samples
from ...data.statistics import SampleMetadata
from ...decomposition.rank_rules import clip_ranks, find_lowest_ranks, select_best_truncation
from ...runtime import Array, Ranks
from ...runtime.threads import map_parallel
from ..estimate import Hyperparameters
from ..separable.imputation import draw_missing_values
from ..separable.scaling import standardize_samples, whiten_samples
from ..splitting import count_folds, split_folds
from .components import count_leading_components, remove_components
from .downweighting import compute_mean_squares, divide_by_std
from .folds import Fold, create_box, fit_fold, fit_fold_train, take_selection_samples
from .likelihood import Box, Score, compute_score, pool_scores
from .residual_train import compute_held_out_products
from .terms import KRONECKER_TERM, create_train_term
from .training import TrainingData
from .weights import Constraints, optimize_weights

# Where Newton's method starts, up to a common factor. Every other term starts at 1.
_RELATIVE_INITIAL_WEIGHTS = {"spectral": 2.0, "train": 3.0, "diagonal": 0.01}
_MIN_INITIAL_RATIO = 0.05  # of the sample's variance, for the terms other than the leading components


class Candidate(NamedTuple):
    """The best weights at some ranks."""

    ranks: Ranks
    weights: dict[str, float]
    fold_scores: list[Score]

    @property
    def score(self) -> Score:
        return pool_scores(self.fold_scores)


@dataclass(frozen=True, eq=False)
class CrossValidation:
    folds: list[Fold]
    n_leading: int  # by the test on all the samples
    best: Candidate
    rank_gains: Array  # entry [J - 1, K - 1] estimates the log-likelihood per cell gained over ranks (1, 1)
    separable_score: Score
    mean_squares: Array  # of each standardized sample that the folds were made of


def _fit_folds(training: TrainingData, samples: Samples, metadata: SampleMetadata) -> list[Fold]:
    config = training.config
    # A long mode's dense factors cost as much as that many samples.
    fold_count = count_folds(max(len(samples), *samples.shape) * samples.cell_count, config)
    masks = split_folds(samples.sample_indices, metadata, config)[:fold_count]
    folds = [fold for fold in map_parallel(partial(fit_fold, training, samples, metadata), masks) if fold is not None]
    for index, fold in enumerate(folds):  # Each fold starts at a different box.
        first = index % len(fold.boxes)
        boxes = fold.boxes[first:] + fold.boxes[:first]
        folds[index] = replace(fold, boxes=boxes[: config.max_boxes // len(folds)])
    return folds


def _whiten_test_samples(fold: Fold, config: Config) -> Samples:
    """The held-out samples, completed and transformed like the training samples."""
    training = fold.training
    support = training.statistics.support
    test = Samples.from_array(fold.test, config=config)
    if not support.all() or np.isnan(fold.test).any():
        settings = config.get_default_imputation(training.rows.source.size)
        test = draw_missing_values(test, training.separable, support, np.ones(len(test)), settings)
    standardized = standardize_samples(test, fold.fitted.whitening.inverse_scales, config)
    return whiten_samples(remove_components(standardized, fold.fitted.components), fold.fitted.whitening)


def _select_ranks(folds: Sequence[Fold], config: Config) -> tuple[Ranks, Array]:
    """The lowest ranks whose held-out gain is not significantly below the best, and all gains over (1, 1).

    To second order in the residual R, ``I + w R`` gains ``w (2 <R, S> - w <R, R>) / 4`` in log-likelihood on m samples
    with the residual S, and twice that if they are complex. ``<R, S>`` has the variance ``2 <R, R> / m``, or half that.
    """
    products = [
        compute_held_out_products(fold.residual, _whiten_test_samples(fold, config))
        for fold in folds
        if fold.residual is not None
    ]
    if len(products) < len(folds):
        return (1, 1), np.zeros((1, 1))
    J, K = np.min([test_products.shape for test_products, _ in products], axis=0)
    mean_products = np.mean([np.array(pair)[:, :J, :K] for pair in products], axis=0)
    test_products, energy = mean_products.cumsum(axis=1).cumsum(axis=2)
    weights = np.clip(test_products / (energy + 1e-300), 0, 1)
    divisor = 1 if np.iscomplexobj(folds[0].test) else 2
    gains = weights * (2 * test_products - weights * energy) / (2 * divisor)

    J, K = select_best_truncation(gains)
    omitted_energy = np.maximum(energy[J - 1, K - 1] - energy[:J, :K], 0)
    value_count = sum(fold.test.size for fold in folds)
    standard_errors = weights[J - 1, K - 1] * np.sqrt(omitted_energy / (divisor * value_count))
    is_sufficient = gains[J - 1, K - 1] - gains[:J, :K] <= config.rank_gain_z_score * standard_errors
    return find_lowest_ranks(is_sufficient), gains - gains[0, 0]


def _create_boxes(fold: Fold, names: Sequence[str], ranks: Ranks, config: Config) -> tuple[list[Box], Array]:
    """A fold's boxes with the named terms, and each term's mean variance over the sample's."""
    terms = dict(fold.fitted.terms)
    if "train" in names and fold.residual is not None:
        is_covered = np.all(np.less_equal(clip_ranks(ranks, fold.fitted.whitening.shape), fold.residual.train.ranks))
        residual = fold.residual if is_covered else fit_fold_train(fold.fitted, ranks, config)
        terms["train"] = create_train_term(fold.fitted, residual.truncate(ranks), config)

    def create_term_box(indices: BoxIndices) -> Box:
        return create_box(fold, indices, [terms[name] for name in names], fold.fitted.whitening, config)

    statistics = fold.training.statistics
    unit_ratios = fold.fitted.whitening.scales[statistics.support] ** 2 / statistics.variance[statistics.support]
    variance_ratios = [np.mean(terms[name].diagonal()[statistics.support] * unit_ratios) for name in names]
    return list(map_parallel(create_term_box, fold.boxes)), np.array(variance_ratios)


def evaluate_ranks(folds: Sequence[Fold], ranks: Ranks, config: Config) -> Candidate:
    """Optimize the weights of the terms that every fold has, with the train truncated to ``ranks``."""
    names = [name for name in folds[0].fitted.terms if all(name in fold.fitted.terms for fold in folds)]
    if all(fold.residual is not None for fold in folds):
        names.append("train")
    fold_boxes, fold_ratios = zip(*map_parallel(lambda fold: _create_boxes(fold, names, ranks, config), folds))
    boxes = [box for group in fold_boxes for box in group]
    constraints = Constraints(
        is_free=np.not_equal(names, "leading"),
        lower_bounds=config.min_separable_weight * np.equal(names, "separable"),
        variance_ratios=np.mean(fold_ratios, axis=0),
        ratio_range=config.variance_ratio_range,
    )

    # Start where the estimate has the sample's variance.
    free_weights = np.array([_RELATIVE_INITIAL_WEIGHTS.get(name, 1.0) for name in names]) * constraints.is_free
    free_ratio = max(1 - constraints.variance_ratios[names.index("leading")], _MIN_INITIAL_RATIO)
    free_weights *= min(free_ratio / (constraints.variance_ratios @ free_weights), 1 / free_weights.sum())
    weights = optimize_weights(boxes, np.where(constraints.is_free, free_weights, 1.0), constraints, config)
    # The spectral term has full rank too, so beside it the separable term's minimum weight would only cost time.
    separable, spectral = names.index("separable"), names.index("spectral")
    if np.isclose(weights[separable], config.min_separable_weight) and weights[spectral] > weights[separable]:
        weights[separable] = 0.0
    return Candidate(ranks, dict(zip(names, weights.tolist())), [compute_score(group, weights) for group in fold_boxes])


def _create_separable_boxes(fold: Fold, config: Config) -> list[Box]:
    """A single Kronecker product, on the same boxes and held-out samples as a candidate's terms."""
    separable = fold.training.separable
    return [create_box(fold, box, [SeparableTerm(tuple(separable.roots))], separable, config) for box in fold.boxes]


def cross_validate(training: TrainingData) -> CrossValidation | None:
    """Fit the terms to each fold, and select the ranks and then the weights. Returns None if there is no fold."""
    config = training.config
    samples, metadata = take_selection_samples(training)
    folds = _fit_folds(training, samples, metadata)
    if not folds:
        return None
    ranks, gains = _select_ranks(folds, config)
    best = evaluate_ranks(folds, ranks, config)
    if not best.weights.get("train"):
        best = best._replace(ranks=(1, 1))

    separable_boxes = [_create_separable_boxes(fold, config) for fold in folds]
    separable_scores = [compute_score(boxes, np.ones(1)) for boxes in separable_boxes]
    kronecker = Candidate((1, 1), dict.fromkeys(best.weights, 0.0) | {KRONECKER_TERM: 1.0}, separable_scores)
    if best.score.deviance > kronecker.score.deviance + config.max_deviance_loss:
        best = kronecker
    # The reported baseline keeps its own variances, as ``method="kronecker"`` does.
    unclipped_boxes = [
        box._replace(variance_bounds=np.array([0, np.inf])) for boxes in separable_boxes for box in boxes
    ]
    baseline_score = compute_score(unclipped_boxes, np.ones(1))

    n_leading = count_leading_components(training, metadata.groups, config)
    mean_squares = compute_mean_squares(divide_by_std(training.statistics.center_samples(samples), training.statistics))
    return CrossValidation(folds, n_leading, best, gains, baseline_score, mean_squares)


def create_hyperparameters(
    validation: CrossValidation | None, ranks: Ranks | None, n_iter: int, config: Config
) -> tuple[Hyperparameters, Candidate | None]:
    """The best hyperparameters, at the given ``ranks`` if there are any, and their scored candidate."""
    if validation is None:
        return Hyperparameters(config.cell_power, 0, ranks or (1, 1), n_iter, dict(config.default_weights)), None
    candidate = validation.best
    if ranks is not None and ranks != candidate.ranks:
        candidate = evaluate_ranks(validation.folds, ranks, config)
    n_leading = 0 if KRONECKER_TERM in candidate.weights else validation.n_leading
    return Hyperparameters(config.cell_power, n_leading, candidate.ranks, n_iter, candidate.weights), candidate
