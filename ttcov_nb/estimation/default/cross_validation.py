"""Select the default estimator's ranks and weights on held-out samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...config import Config
from ...covariance.terms import BoxIndices, SeparableTerm
from ...data.samples import Samples
from ...data.statistics import SampleMetadata
from ...decomposition.implicit import estimate_pass_flops
from ...decomposition.rank_rules import clip_ranks, select_best_truncation
from ...runtime import Array, Ranks
from ...runtime.progress import report_progress
from ...runtime.threads import map_parallel
from ..estimate import Hyperparameters
from ..preprocessing import PreprocessedSamples
from ..separable.flip_flop import has_several_modes
from ..separable.imputation import draw_missing_values
from ..separable.scaling import standardize_samples, whiten_samples
from ..splitting import count_folds, split_folds
from .components import count_leading_components, remove_components
from .folds import Fold, create_box, create_fold, take_selection_samples
from .likelihood import Box, Score, compute_score, pool_scores
from .redrawing import GapRedrawer, is_bias_significant
from .residual_train import ResidualTrain, compute_held_out_products, fit_residual_train
from .terms import FittedTerms, create_train_term, fit_terms
from .train_root import estimate_root_flops
from .weights import Constraints, optimize_weights

# Where Newton's method starts, up to a common factor. Every other term starts at 1.
_RELATIVE_INITIAL_WEIGHTS = {"spectral": 2.0, "train": 3.0, "diagonal": 0.01}
_MIN_INITIAL_RATIO = 0.05  # of the sample's variance, for the terms other than the leading components


@dataclass(frozen=True, eq=False)
class FoldFit:
    """A fold with its terms."""

    fold: Fold
    n_leading: int
    fitted: FittedTerms
    residual: ResidualTrain | None  # at the searched ranks; None if there is only one mode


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
    fits: list[FoldFit]
    n_leading: int  # by the test on all the samples
    best: Candidate
    rank_gains: Array  # entry [J - 1, K - 1] estimates the log-likelihood per cell gained over ranks (1, 1)
    separable_score: Score


def _create_folds(samples: Samples, metadata: SampleMetadata, data: PreprocessedSamples, config: Config) -> list[Fold]:
    # A long mode's dense factors cost as much as that many samples.
    fold_count = count_folds(max(len(samples), *samples.shape) * samples.cell_count, config)
    masks = split_folds(samples.sample_indices, metadata, config)[:fold_count]
    created = map_parallel(lambda is_test: create_fold(samples, metadata, is_test, data, config), masks)
    folds = [fold for fold in created if fold is not None]
    for index, fold in enumerate(folds):  # Each fold starts at a different box.
        first = index % len(fold.boxes)
        boxes = fold.boxes[first:] + fold.boxes[:first]
        folds[index] = replace(fold, boxes=boxes[: config.max_boxes // len(folds)])
    return folds


def _select_search_ranks(samples: Samples, config: Config) -> Ranks:
    """The highest ranks that the cost limit allows."""
    for rank in range(config.max_search_rank, config.min_search_rank - 1, -1):
        ranks = clip_ranks((rank, rank), samples.shape)
        flops = estimate_pass_flops(len(samples), samples.shape, ranks) + estimate_root_flops(samples.shape, ranks)
        if flops <= config.max_search_flops:
            break
    return ranks


def _fit_fold_train(fitted: FittedTerms, ranks: Ranks, config: Config) -> ResidualTrain:
    return fit_residual_train(fitted.whitened, ranks, config.search_iterations, config.search_tolerance, config)


def _fit_fold(fold: Fold, n_leading: int, config: Config) -> FoldFit:
    fitted = fit_terms(fold.training, config.cell_power, n_leading, config)
    residual = None
    if has_several_modes(fitted.whitening):
        residual = _fit_fold_train(fitted, _select_search_ranks(fitted.whitened.samples, config), config)
    return FoldFit(fold, n_leading, fitted, residual)


def _whiten_test_samples(fit: FoldFit, config: Config) -> Samples:
    """The held-out samples, completed and transformed like the training samples."""
    training = fit.fold.training
    support = training.statistics.support
    test = Samples.from_array(fit.fold.test, config=config)
    if not support.all() or np.isnan(fit.fold.test).any():
        settings = config.get_default_imputation(training.rows.source.size)
        test = draw_missing_values(test, training.separable, support, np.ones(len(test)), settings)
    standardized = standardize_samples(test, fit.fitted.whitening.inverse_scales, config)
    return whiten_samples(remove_components(standardized, fit.fitted.components), fit.fitted.whitening)


def _compute_rank_gains(fits: Sequence[FoldFit], config: Config) -> Array:
    """The held-out log-likelihood per cell that each truncation of the train gains, on the whole grid.

    To second order in the residual R, ``I + w R`` gains ``w (2 <R, S> - w <R, R>) / 4`` on samples with the residual S.
    For complex samples it gains twice that.
    """
    products = [
        compute_held_out_products(fit.residual, _whiten_test_samples(fit, config))
        for fit in fits
        if fit.residual is not None
    ]
    if len(products) < len(fits):
        return np.zeros((1, 1))
    J, K = np.min([test_products.shape for test_products, _ in products], axis=0)
    mean_products = np.mean([np.array(pair)[:, :J, :K] for pair in products], axis=0)
    test_products, energy = mean_products.cumsum(axis=1).cumsum(axis=2)
    weight = np.clip(test_products / (energy + 1e-300), 0, 1)
    divisor = 2 if fits[0].fold.training.rows.is_complex else 4
    return weight * (2 * test_products - weight * energy) / divisor


def _create_boxes(fit: FoldFit, names: Sequence[str], ranks: Ranks, config: Config) -> tuple[list[Box], Array]:
    """A fold's boxes with the named terms, and each term's mean variance over the sample's."""
    terms = dict(fit.fitted.terms)
    if "train" in names and fit.residual is not None:
        is_covered = np.all(np.less_equal(clip_ranks(ranks, fit.fitted.whitening.shape), fit.residual.train.ranks))
        residual = fit.residual if is_covered else _fit_fold_train(fit.fitted, ranks, config)
        terms["train"] = create_train_term(fit.fitted, residual.truncate(ranks), config)

    def create(indices: BoxIndices) -> Box:
        return create_box(fit.fold, indices, [terms[name] for name in names], fit.fitted.whitening, config)

    statistics = fit.fold.training.statistics
    unit_ratios = fit.fitted.whitening.scales[statistics.support] ** 2 / statistics.variance[statistics.support]
    variance_ratios = [np.mean(terms[name].diagonal()[statistics.support] * unit_ratios) for name in names]
    return list(map_parallel(create, fit.fold.boxes)), np.array(variance_ratios)


def evaluate_ranks(fits: Sequence[FoldFit], ranks: Ranks, config: Config) -> Candidate:
    """Optimize the weights of the terms that every fold has, with the train truncated to ``ranks``."""
    names = [name for name in fits[0].fitted.terms if all(name in fit.fitted.terms for fit in fits)]
    if all(fit.residual is not None for fit in fits):
        names.append("train")
    fold_boxes, fold_ratios = zip(*map_parallel(lambda fit: _create_boxes(fit, names, ranks, config), fits))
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


def _score_separable_fit(folds: Sequence[Fold], config: Config) -> Score:
    """The score of a single Kronecker product, on the same boxes and held-out samples as a candidate's."""
    boxes = []
    for fold in folds:
        separable = fold.training.separable
        term = SeparableTerm(tuple(separable.roots))
        for indices in fold.boxes:
            box = create_box(fold, indices, [term], separable, config)
            boxes.append(box._replace(variance_bounds=np.array([0, np.inf])))
    return compute_score(boxes, np.ones(1))


def _select_candidate(fits: list[FoldFit], config: Config) -> tuple[Candidate, Array]:
    """The ranks with the best gain and their weights, and the gains of all ranks over (1, 1)."""
    gains = _compute_rank_gains(fits, config)
    best = evaluate_ranks(fits, select_best_truncation(gains, config.rank_gain_tolerance), config)
    if not best.weights.get("train"):
        best = best._replace(ranks=(1, 1))
    return best, gains - gains[0, 0]


def _redraw_and_refit(
    fits: list[FoldFit], redrawers: list[GapRedrawer], candidate: Candidate, config: Config
) -> list[FoldFit]:
    def refit_fold(index: int) -> FoldFit:
        fit = fits[index]
        n_iter = config.search_iterations
        redrawers[index].run_round(
            Hyperparameters(config.cell_power, fit.n_leading, candidate.ranks, n_iter, candidate.weights)
        )
        return _fit_fold(replace(fit.fold, training=redrawers[index].training), fit.n_leading, config)

    return list(map_parallel(refit_fold, range(len(fits))))


def cross_validate(data: PreprocessedSamples, config: Config) -> CrossValidation | None:
    """Fit the terms to each fold, and select the ranks and then the weights. Returns None if there is no fold."""
    report_progress("Fitting the folds", 0.15)
    samples, metadata = take_selection_samples(data, config)
    folds = _create_folds(samples, metadata, data, config)
    if not folds:
        return None

    def fit_fold(fold: Fold) -> FoldFit:
        return _fit_fold(fold, count_leading_components(fold.training, metadata.groups, config), config)

    fits = list(map_parallel(fit_fold, folds))
    report_progress("Selecting the ranks and weights", 0.4)
    best, gains = _select_candidate(fits, config)

    # The final fit redraws its gaps, which changes its terms. So the folds do too, each from its own training samples.
    if is_bias_significant(data.training, len(data.training.rows)):
        redrawers = [GapRedrawer(fold.training, fold.measured, config) for fold in folds]
        for round_number in range(1, config.max_redraw_rounds + 1):
            report_progress(f"Redrawing the folds' gaps, round {round_number}", 0.5)
            fits = _redraw_and_refit(fits, redrawers, best, config)
            best, gains = _select_candidate(fits, config)
            if all(redrawer.has_converged for redrawer in redrawers):
                break
    n_leading = count_leading_components(data.training, metadata.groups, config)
    return CrossValidation(fits, n_leading, best, gains, _score_separable_fit(folds, config))
