"""The default estimator: a weighted sum of positive semidefinite terms. docs/method.md has its formulas."""

from dataclasses import replace

import numpy as np

from ...config import Config
from ...covariance.preconditioner import EXTREME_VALUE_TERM
from ...covariance.terms import DiagonalTerm
from ...covariance.whitening import Whitening
from ...data.samples import Samples
from ...decomposition.noise import compute_noise_levels
from ...decomposition.train import TensorTrain
from ...runtime import Ranks
from ...runtime.deferred import Deferred
from ...runtime.progress import report_progress
from ..estimate import Cache, Estimate, FitReport, Hyperparameters, Spectra, call_cached
from ..measurement import MeasuredSamples
from ..options import FitRequest
from ..separable.estimator import to_kronecker_train
from .advice import describe_anomaly_gaps, describe_drift, describe_exclusions
from .completion import RecordFit, count_rounds
from .cross_validation import Candidate, CrossValidation, create_hyperparameters, cross_validate
from .large_scales import match_large_scales
from .likelihood import Score
from .outliers import screen_samples
from .residual_train import ResidualTrain, add_identity
from .terms import clip_variances, fit_weighted_terms, replace_rows_with_components
from .training import TrainingData


def fit_regularized(
    measured: MeasuredSamples, request: FitRequest, config: Config, cache: Cache = None
) -> tuple[Estimate, TrainingData]:
    """Screen the samples, complete their gaps, select the hyperparameters on folds, and fit all the samples with them.

    Returns the estimate and the screened samples. A ``request`` with hyperparameters skips the selection.
    """
    screened, exclusions = call_cached(cache, screen_samples, measured, request.robust, config)
    training, rows, round_count = call_cached(cache, complete_gaps, screened, request.hyperparameters)

    hyperparameters = request.hyperparameters
    report = FitReport(robust=request.robust, outliers=exclusions.outlier_indices, redraw_rounds=round_count)
    if hyperparameters is None:
        report_progress("Selecting the ranks and weights", 0.15)
        validation = call_cached(cache, cross_validate, training)
        given_ranks = request.options.given_ranks
        hyperparameters, candidate = create_hyperparameters(validation, given_ranks, request.options.n_iter, config)
        report = _record_selection(report, validation, candidate, given_ranks is not None)

    report_progress("Fitting all the samples", 0.8)
    covariance, residual = fit_weighted_terms(training, rows, hyperparameters)
    covariance = replace_rows_with_components(covariance)
    extreme_variance = exclusions.extreme_variance * (not covariance.whitening.is_singular)
    if extreme_variance.any():  # An extreme value adds to its own cell's variance, unless that would break a relation.
        covariance = covariance.add_term(
            EXTREME_VALUE_TERM, DiagonalTerm(extreme_variance * covariance.whitening.inverse_scales**2)
        )
    covariance = match_large_scales(covariance, training, rows, extreme_variance == 0)
    covariance = clip_variances(covariance, training.variance_bounds + extreme_variance)

    consequence = "See diagnostics.outliers. A fit with robust=False counts every sample in full."
    exclusion_warnings = describe_exclusions(exclusions, request.format_cell, consequence)
    report = replace(
        report,
        choices=hyperparameters.to_choices(),
        n_effective=training.statistics.divisor,
        exclusions=exclusion_warnings,
        warnings=exclusion_warnings + describe_anomaly_gaps(screened) + report.warnings,
    )
    if residual is not None:
        report = replace(report, changes=residual.subspaces.changes)
        if not report.spectra.get().left.size:
            report = replace(report, spectra=Deferred(_compute_spectra(residual)))
    factors = _compute_factors(covariance.whitening, residual, hyperparameters.ranks)
    return Estimate(covariance, training.statistics.mean, factors, report, hyperparameters), screened


def complete_gaps(screened: TrainingData, hyperparameters: Hyperparameters | None) -> tuple[TrainingData, Samples, int]:
    """Training data without gaps, the rows to fit the terms to, and the number of rounds of redraws.

    Only samples in memory are redrawn. A longer record keeps its draws from the separable fit if their bias, which is
    about the gaps' fraction, is below the sampling error of those samples.
    """
    config = screened.config
    statistics = screened.statistics
    tolerable_fraction = 0.0
    if not screened.samples.is_materializable:
        tolerable_fraction = (screened.samples.cell_count / config.max_materialized_values) ** 0.5
    if 1 - statistics.observed_fraction <= tolerable_fraction or len(screened.samples) <= config.min_training_samples:
        return screened, screened.rows, 0
    rng = np.random.default_rng(0)
    round_count = count_rounds(statistics, config)
    record_fit = RecordFit(screened)
    completion = record_fit.run_rounds(round_count, hyperparameters, rng)
    return *record_fit.create_final_data(completion, rng), round_count


def _record_selection(
    report: FitReport, validation: CrossValidation | None, candidate: Candidate | None, has_given_ranks: bool
) -> FitReport:
    if validation is None or candidate is None:
        return replace(report, rank_rule="given" if has_given_ranks else "too few samples to choose")
    is_complex = np.iscomplexobj(validation.folds[0].test)
    scores = {scored.ranks: _to_log_likelihood(scored.score, is_complex) for scored in (validation.best, candidate)}
    search_train = validation.folds[0].residual
    if search_train is not None and np.all(np.less_equal(candidate.ranks, search_train.train.ranks)):
        # Its spectra include the omitted components.
        report = replace(report, spectra=Deferred(_compute_spectra(search_train)))
    return replace(
        report,
        rank_rule="given" if has_given_ranks else "held-out",
        criterion="held-out log-likelihood per cell",
        scores=scores,
        screen=validation.rank_gains,
        score=scores[candidate.ranks],
        separable_score=_to_log_likelihood(validation.separable_score, is_complex),
        mean_distance=candidate.score.distance,
        held_out_coverage=candidate.score.coverage,
        warnings=describe_drift(validation, candidate, validation.folds[0].training.config),
    )


def _compute_factors(whitening: Whitening, residual: ResidualTrain | None, ranks: Ranks) -> TensorTrain:
    """The HardTTh fit in the units of the labels, padded with zeros where a singular mode allows only lower ranks."""
    if residual is None:
        train = to_kronecker_train(whitening)
    else:
        train = add_identity(residual.train, 1.0).transform(whitening.scaled_roots)
    return train.pad(ranks).normalize()


def _compute_spectra(residual: ResidualTrain) -> Spectra:
    """The singular values up to the train's ranks. Beyond them, each spectrum would be cut short by the other rank."""
    train = residual.train
    J, K = train.ranks
    noise_levels = compute_noise_levels(train, TensorTrain.create_identity(train.shape), residual.entry_variance)
    return Spectra(
        residual.subspaces.left.get_spectrum()[:J], residual.subspaces.right.get_spectrum()[:K], np.array(noise_levels)
    )


def _to_log_likelihood(score: Score, is_complex: bool) -> float:
    return float(-(score.deviance + np.log(np.pi)) if is_complex else -(score.deviance + np.log(2 * np.pi)) / 2)
