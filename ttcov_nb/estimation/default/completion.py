"""Complete a record with gaps by draws from the default estimator's own fits: stochastic EM on the whole record.

Draws from the separable fit alone would bias the covariance towards it, however many samples there are. So each round
fits the default to the completed record, and conditions the record on that fit.
"""

from dataclasses import replace
from math import log
from typing import NamedTuple

import numpy as np
from scipy.linalg import orth

from ...config import Config
from ...covariance.covariance import Covariance, DefiniteCovariance
from ...data.samples import Samples
from ...data.statistics import CellStatistics
from ...linalg.vecchia import NeighborPattern
from ...runtime import Array
from ...runtime.progress import report_progress
from ...runtime.threads import map_parallel
from ..estimate import Hyperparameters
from ..measurement import MeasuredSamples, take_covering_subset
from ..missing.persistence import estimate_autocorrelations, get_level_edges
from ..missing.record import RecordConditional, RecordModel, SparseFactor, Timeline
from ..missing.relations import restore_relations
from ..separable.flip_flop import has_several_modes
from ..separable.imputation import draw_missing_values
from ..splitting import assign_folds, split_folds
from .cross_validation import create_hyperparameters, cross_validate
from .folds import take_selection_samples
from .regressors import form_indicators
from .terms import STRUCTURED_TERMS, fit_weighted_terms, refit_sample_terms
from .training import TrainingData, create_training_data


class Completion(NamedTuple):
    """A record's conditional means plus one draw of their errors, as training data."""

    training: TrainingData
    error_rows: Array  # the part of ``training.rows`` that the errors make up
    means: Array  # (times, p, q, r), in data units and in the order of the timeline


def count_rounds(statistics: CellStatistics, config: Config) -> int:
    """Enough rounds to reduce the bias to the sampling error, if each fit multiplies it by the gaps' fraction."""
    gap_fraction = max(1 - statistics.observed_fraction, 1e-9)
    round_count = log(config.redraw_tolerance / statistics.divisor**0.5) / log(gap_fraction)
    return int(np.clip(round_count, 1, config.max_redraw_rounds))


def form_mean_regressors(training: TrainingData, sample_indices: Array) -> Array:
    """Columns of about unit magnitude that span the class means and any regressors that were removed before the fit."""
    metadata = training.statistics.metadata
    if training.regressors.size:
        return training.regressors[sample_indices] * len(training.samples) ** 0.5
    indicators = form_indicators(metadata.classes[sample_indices])
    return indicators if metadata.center else indicators[:, :0]


class RecordFit:
    """The rounds of a fit to the ``screened`` samples that fit in memory.

    Their result is the attribute `model`, whose `timeline` holds the samples sorted by fold.
    ``times`` is indexed by sample index, and makes the folds contiguous. Without it, they keep groups of samples whole.
    """

    def __init__(self, screened: TrainingData, times: Array | None = None) -> None:
        self._screened = screened
        self._config = config = screened.config
        if times is None:
            self._samples, metadata = take_selection_samples(screened)
            times = screened.samples.scatter_by_sample(np.arange(len(screened.samples)))
        else:
            self._samples = take_covering_subset(screened.samples, screened.statistics)
            metadata = screened.statistics.metadata
        self._is_gap = np.isnan(self._samples.source)

        indices = self._samples.sample_indices
        has_folds = len(split_folds(indices, metadata, config)) > 1
        folds = np.unique_inverse(assign_folds(indices, metadata, config) * has_folds).inverse_indices
        self._order = np.argsort(folds, kind="stable")  # from the samples' order to the timeline's
        self._inverse_order = np.argsort(self._order)
        regressors = form_mean_regressors(screened, indices)
        self.timeline = Timeline(times[indices], folds, metadata.classes[indices], regressors).take(self._order)

        support = screened.statistics.support
        is_exact = support.sum() <= np.clip(2 * len(indices), *config.exact_record_cells)
        neighbor_count = support.size if is_exact else config.record_neighbor_count
        separable = DefiniteCovariance.from_whitening(screened.separable, support)
        self._pattern = NeighborPattern(separable.mode_correlations, support, neighbor_count)
        self._scales = separable.scales.ravel()[self._pattern.cells]

        # The separable fit cannot overfit single samples, so all folds share its factor.
        entries = separable.compute_standardized_pairs(self._pattern.pairs)
        factors = [self._compute_factor(separable, entries, config.start_nugget)] * (folds.max() + 1)
        autocorrelations = np.zeros(len(get_level_edges(len(self._scales))) - 1)
        self.model = RecordModel(
            self._pattern.cells, screened.statistics.means, self._scales, factors, autocorrelations
        )

    def _compute_factor(self, covariance: Covariance, standardized_entries: Array, jitter: float) -> SparseFactor:
        matrix = self._pattern.compute_factor(standardized_entries, jitter)
        matrix.data *= (self._scales / covariance.scales.ravel()[self._pattern.cells])[matrix.indices]
        is_large = self._samples.source.size >= self._config.min_single_precision_values
        return SparseFactor.from_matrix(matrix, np.dtype(np.float32 if is_large else float))

    def draw_completion(self, previous: Completion | None, rng: np.random.Generator) -> Completion:
        """Condition the record on `model`, starting from the ``previous`` means."""
        screened = self._screened
        model = self.model
        classes = self.timeline.classes
        observed = model.standardize(self._samples.source[self._order], classes)
        conditional = RecordConditional(model, self.timeline, np.isnan(observed), self._config)
        start = np.nan_to_num(observed) if previous is None else model.standardize(previous.means, classes)
        means = (
            model.to_fields(conditional.compute_mean(start, self._config.record_draw_tolerance)) + model.means[classes]
        )
        errors = conditional.draw_error(rng.standard_normal(observed.shape, observed.dtype))

        # The regressors are projected out of the errors, so that the record's mean is that of the conditional means.
        basis = orth(self.timeline.regressors).astype(errors.dtype)
        errors = model.to_fields(errors - basis @ (basis.T @ errors))
        sample_order = self._inverse_order
        record = np.where(self._is_gap | np.isnan(means[0]), means[sample_order], self._samples.source)
        record = restore_relations(
            record + errors[sample_order], self._samples.source, classes[sample_order], screened.separable
        )
        measured = MeasuredSamples.from_samples(self._samples.replace_rows(record), screened.statistics.metadata)
        training = create_training_data(measured, screened.regressors, screened.robust, self._config)

        weights = training.statistics.metadata.get_weights(self._samples)
        row_scales = np.sqrt(weights * training.variance_correction) / training.sample_scales
        error_rows = errors[sample_order] * row_scales[:, None, None, None]
        return Completion(replace(training, statistics=self._extend_means(training)), error_rows, means)

    def _extend_means(self, training: TrainingData) -> CellStatistics:
        """The statistics of a completed subset, with the means of the whole record as far as any relations allow."""
        if len(self._samples) == len(self._screened.samples):
            return training.statistics
        separable = training.separable
        differences = np.nan_to_num(self._screened.statistics.means - training.statistics.means)
        shifts = separable.project_onto_span(differences * separable.inverse_scales) * separable.scales
        return training.statistics.shift_means(shifts)

    def _fit_fold_factors(self, completion: Completion, hyperparameters: Hyperparameters) -> list[SparseFactor]:
        """Each fold's factor, from the means and the errors of the other folds as separate rows.

        The structured terms of several modes have far fewer parameters than a sample has values, so folds share them.
        """
        training = completion.training
        pairs = self._pattern.pairs
        folds = self.timeline.folds[self._inverse_order]
        weights = training.statistics.metadata.get_weights(self._samples)
        mean_rows = training.rows.to_array() - completion.error_rows
        has_gaps = np.any(self._is_gap & training.statistics.support, axis=(1, 2, 3))
        jitter = self._config.singular_record_jitter if training.separable.is_singular else self._config.record_jitter
        shares_terms = has_several_modes(training.separable)
        if shares_terms:
            full_fit, _ = fit_weighted_terms(training, training.rows, hyperparameters)
            structured = {name: term for name, term in full_fit.terms.items() if name in STRUCTURED_TERMS}
            shared_entries = replace(full_fit, terms=structured).compute_standardized_pairs(pairs)

        def fit_factor(fold: int) -> SparseFactor:
            is_training = (folds != fold) | (folds.max() == 0)
            rows = np.concatenate([mean_rows[is_training], completion.error_rows[is_training & has_gaps]])
            divisor = training.rows.divisor * weights[is_training].sum() / weights.sum()
            samples = Samples.from_array(rows, divisor, self._config)
            if shares_terms:
                covariance = replace(
                    full_fit, terms=refit_sample_terms(training, samples, hyperparameters, full_fit.whitening)
                )
                entries = covariance.compute_standardized_pairs(pairs) + shared_entries
            else:
                covariance, _ = fit_weighted_terms(training, samples, hyperparameters)
                entries = covariance.compute_standardized_pairs(pairs)
            return self._compute_factor(covariance, entries, jitter)

        return list(map_parallel(fit_factor, range(folds.max() + 1)))

    def update_model(self, completion: Completion, hyperparameters: Hyperparameters) -> None:
        """Refit the means, the factors and the autocorrelations of `model`."""
        training = completion.training
        factors = self._fit_fold_factors(completion, hyperparameters)
        model = replace(self.model, means=training.statistics.means, factors=factors)

        deviations = model.standardize(training.samples.source[self._order], self.timeline.classes)
        basis = orth(self.timeline.regressors).astype(deviations.dtype)
        is_gap = np.isnan(model.standardize(self._samples.source[self._order], self.timeline.classes))
        conditional = RecordConditional(model, self.timeline, is_gap, self._config)
        innovations = conditional.compute_innovations(deviations - basis @ (basis.T @ deviations))
        autocorrelations = estimate_autocorrelations(innovations, is_gap, self.timeline.steps, model.level_edges)
        self.model = replace(model, autocorrelations=autocorrelations)

    def run_rounds(
        self, count: int, fixed_hyperparameters: Hyperparameters | None, rng: np.random.Generator
    ) -> Completion:
        """Alternate between completing the record and refitting `model`. Returns the completion of the last fit."""
        config = self._config
        completion = None
        for index in range(count):
            report_progress(f"Fitting the gaps, round {index + 1} of {count}", 0.1 + 0.7 * index / count)
            completion = self.draw_completion(completion, rng)
            hyperparameters = fixed_hyperparameters
            if hyperparameters is None:
                validation = cross_validate(completion.training)
                hyperparameters, _ = create_hyperparameters(validation, None, config.search_iterations, config)
            self.update_model(completion, hyperparameters)
        assert completion is not None
        return completion

    def create_final_data(self, previous: Completion, rng: np.random.Generator) -> tuple[TrainingData, Samples]:
        """The training data of the final fit, whose folds score only observed values, and the rows for its terms.

        Those are the completed rows and their mirror images about the conditional means. Such antithetic pairs cancel
        most of the draws' noise.
        """
        training, error_rows, _ = self.draw_completion(previous, rng)
        support = training.statistics.support
        rows = training.rows.to_array()
        mirrored = training.rows.replace_rows(rows - 2 * error_rows)
        if not support.all():  # The draws at masked cells must follow their neighbors.
            settings = self._config.get_default_imputation(rows.size)
            mirrored = draw_missing_values(mirrored, training.separable, support, np.ones(len(rows)), settings)
        paired = Samples.from_array(
            np.concatenate([rows, mirrored.to_array()]), 2 * training.rows.divisor, self._config
        )
        return replace(training, is_drawn=self._is_gap), paired
