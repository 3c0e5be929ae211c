"""The default estimator: a weighted sum of positive semidefinite terms. docs/method.md has its formulas."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...config import Config
from ...covariance.covariance import DefiniteCovariance, WeightedTerm
from ...covariance.preconditioner import EXTREME_VALUE_TERM
from ...covariance.terms import DiagonalTerm
from ...decomposition.noise import compute_noise_levels
from ...decomposition.train import TensorTrain
from ...runtime import Array, Ranks
from ...runtime.deferred import Deferred
from ...runtime.progress import report_progress
from ..data_warnings import describe_drift
from ..estimate import Cache, Estimate, FitReport, Hyperparameters, Spectra, call_cached
from ..measurement import MeasuredSamples
from ..options import Options
from ..preprocessing import PreprocessedSamples, preprocess_samples
from ..separable.estimator import to_kronecker_train
from .cross_validation import CrossValidation, cross_validate, evaluate_ranks
from .redrawing import redraw_gaps
from .residual_train import ResidualTrain, add_identity
from .terms import FittedTerms, fit_weighted_terms


class Selection(NamedTuple):
    hyperparameters: Hyperparameters
    report_fields: dict[str, Any]  # what `FitReport` records of the selection


def fit_regularized(
    measured: MeasuredSamples, options: Options, robust: bool, config: Config, cache: Cache = None
) -> tuple[Estimate, PreprocessedSamples]:
    """Preprocess the samples, select the hyperparameters on folds, and fit all the samples with them."""
    data = call_cached(cache, preprocess_samples, measured, robust, config)
    validation = call_cached(cache, cross_validate, data, config)
    selection = select_hyperparameters(data, validation, options, config)
    estimate = fit_with_hyperparameters(data, selection.hyperparameters, config)
    return estimate._replace(report=replace(estimate.report, **selection.report_fields)), data


def select_hyperparameters(
    data: PreprocessedSamples, validation: CrossValidation | None, options: Options, config: Config
) -> Selection:
    """Those that cross-validation found best, or the best weights at the ranks that ``options`` gives."""
    given_ranks = options.given_ranks
    if validation is None:
        weights = dict(config.default_weights)
        hyperparameters = Hyperparameters(config.cell_power, 0, given_ranks or (1, 1), options.n_iter, weights)
        return Selection(hyperparameters, {"rank_rule": "given" if given_ranks else "too few samples to choose"})

    candidate = validation.best
    if given_ranks is not None and given_ranks != candidate.ranks:
        candidate = evaluate_ranks(validation.fits, given_ranks, config)
    hyperparameters = Hyperparameters(
        config.cell_power, validation.n_leading, candidate.ranks, options.n_iter, candidate.weights
    )

    is_complex = data.training.rows.is_complex
    scored_candidates = (validation.best, candidate)
    report_fields: dict[str, Any] = {
        "rank_rule": "given" if given_ranks else "held-out",
        "criterion": "held-out log-likelihood per cell",
        "scores": {scored.ranks: _to_log_likelihood(scored.score.deviance, is_complex) for scored in scored_candidates},
        "screen": validation.rank_gains,
        "score": _to_log_likelihood(candidate.score.deviance, is_complex),
        "separable_score": _to_log_likelihood(validation.separable_score.deviance, is_complex),
        "mean_distance": candidate.score.distance,
        "warnings": describe_drift(candidate.fold_scores),
        "held_out_coverage": candidate.score.coverage,
    }
    searched = validation.fits[0].residual
    if searched is not None and np.all(np.less_equal(candidate.ranks, searched.train.ranks)):
        report_fields["spectra"] = Deferred(partial(_compute_spectra, searched))  # These show what the ranks leave out.
    return Selection(hyperparameters, report_fields)


def fit_with_hyperparameters(data: PreprocessedSamples, hyperparameters: Hyperparameters, config: Config) -> Estimate:
    """The final fit, `Model.refit`, `Model.sampling_error` and the held-out distances all come here."""
    training, redraw_rounds = redraw_gaps(data.training, data.screened.clean, hyperparameters, config)
    report_progress("Fitting all the samples", 0.9)
    covariance, fitted, residual = fit_weighted_terms(training, hyperparameters, config)
    covariance = _add_extreme_variance(covariance, data.screened.extreme_variance)

    report = FitReport(
        choices=hyperparameters.to_choices(),
        outliers=data.screened.outlier_indices,
        n_effective=training.statistics.divisor,
        redraw_rounds=redraw_rounds,
    )
    if residual is not None:
        report = replace(
            report, changes=residual.subspaces.changes, spectra=Deferred(partial(_compute_spectra, residual))
        )
    factors = _compute_factors(fitted, residual, hyperparameters.ranks)
    return Estimate(covariance, training.statistics.mean, factors, report, hyperparameters)


def _add_extreme_variance(covariance: DefiniteCovariance, extreme_variance: Array) -> DefiniteCovariance:
    """Add what the extreme values contribute to their own cells' variances."""
    if not extreme_variance.any() or covariance.whitening.is_singular:
        return covariance
    term = DiagonalTerm(extreme_variance * covariance.whitening.inverse_scales**2)
    return replace(covariance, terms={**covariance.terms, EXTREME_VALUE_TERM: WeightedTerm(1.0, term)})


def _compute_factors(fitted: FittedTerms, residual: ResidualTrain | None, ranks: Ranks) -> TensorTrain:
    """The HardTTh fit in the units of the labels, padded with zeros where a singular mode allows only lower ranks."""
    if residual is None:
        train = to_kronecker_train(fitted.whitening)
    else:
        train = add_identity(residual.train, 1.0).transform(fitted.whitening.scaled_roots)
    return train.pad(ranks).normalize()


def _compute_spectra(residual: ResidualTrain) -> Spectra:
    """The singular values up to the train's ranks. Beyond them, each spectrum would be cut short by the other rank."""
    train = residual.train
    J, K = train.ranks
    noise_levels = compute_noise_levels(train, TensorTrain.create_identity(train.shape), residual.entry_variance)
    return Spectra(
        residual.subspaces.left.get_spectrum()[:J], residual.subspaces.right.get_spectrum()[:K], np.array(noise_levels)
    )


def _to_log_likelihood(deviance: float, is_complex: bool) -> float:
    return float(-(deviance + np.log(np.pi)) if is_complex else -(deviance + np.log(2 * np.pi)) / 2)
