"""Replace the separable fit's draws at gaps by draws from the whole estimate.

Draws from a separable fit bias the covariance towards it, however many samples there are. And a term made of the
samples reproduces each sample's own draw. So each fold's gaps are drawn from a fit to the other folds, in antithetic
pairs ``mean + error`` and ``mean - error``. A pair has the second moments of the two rows ``mean`` and ``error``.
"""

from dataclasses import replace

import numpy as np

from ...config import Config
from ...covariance.covariance import DefiniteCovariance
from ...covariance.gaussian import Gaussian
from ...data.samples import Samples
from ...linalg.elementwise import invert_nonzero, square_magnitude
from ...linalg.random import draw_signs
from ...runtime import Array
from ...runtime.progress import report_progress
from ..estimate import Hyperparameters
from ..measurement import MeasuredSamples, take_covering_subset
from ..preprocessing import TrainingData
from .terms import fit_weighted_terms

_PROBE_COUNT = 16


def _draw_antithetic_pair(
    covariance: DefiniteCovariance, incomplete: Array, seed: int, config: Config
) -> tuple[Array, Array]:
    """The conditional means of centered samples with NaN, and draws of their errors."""
    # Masked cells are drawn too, since the structured terms need a complete grid.
    varies = covariance.whitening.nonzero_variance_mask
    gaussian = Gaussian(replace(covariance, support=varies), np.zeros(varies.shape, incomplete.dtype), config)
    draws = gaussian.draw_deviations(len(incomplete), np.random.default_rng(seed))
    observed = np.concatenate([incomplete, np.where(np.isnan(incomplete), np.nan, draws)])
    means, predicted_draws = np.split(gaussian.impute(observed, None, config.redraw_rtol), 2)
    return means, draws - predicted_draws


def _probe_covariance(rows: Array, divisor: float, variance: Array) -> tuple[Array, float]:
    """The correlation matrix of the rows times fixed random vectors, and the norm of that product's sampling error."""
    inverse_std = invert_nonzero(np.sqrt(variance)).ravel()
    flat = rows.reshape(len(rows), -1)
    probes = draw_signs(_PROBE_COUNT, inverse_std.shape) * inverse_std
    products = (probes @ flat.conj().T) @ flat * inverse_std / divisor
    # E |S - C|^2 = (tr(C)^2 + |C|^2) / n for Gaussian samples.
    squared_norms = _PROBE_COUNT * np.count_nonzero(inverse_std) ** 2 + square_magnitude(products).sum()
    return products, float(squared_norms / divisor) ** 0.5


def is_bias_significant(training: TrainingData, sample_count: float) -> bool:
    """Whether the separable draws' bias, about the gaps' fraction, exceeds the sampling error of this many samples."""
    return 1 - training.statistics.observed_fraction > sample_count**-0.5


class GapRedrawer:
    """Rounds of redraws of the gaps of ``measured``, which ``training`` was made from.

    Only samples in memory can be redrawn, so `training` then has a subset of a long record.
    """

    def __init__(self, training: TrainingData, measured: MeasuredSamples, config: Config) -> None:
        self.training = training
        self.has_converged = False
        self._config = config
        subset = take_covering_subset(measured.samples, measured.statistics)
        rows = training.rows.take(np.isin(training.rows.sample_indices, subset.sample_indices))
        support = training.statistics.support
        self._is_missing = np.isnan(subset.source) | ~support
        self._has_gaps = np.any(self._is_missing & support, axis=(1, 2, 3))
        self._weights = training.statistics.metadata.get_weights(subset)
        self._divisor = rows.divisor
        self._means = rows.to_array().copy()
        self._errors = np.zeros_like(self._means)
        self._has_errors = np.zeros(len(subset), bool)

    def _create_training(self, is_included: Array) -> TrainingData:
        rows = np.concatenate([self._means[is_included], self._errors[is_included & self._has_errors]])
        divisor = self._divisor * self._weights[is_included].sum() / self._weights.sum()
        samples = Samples.from_array(rows, divisor, self._config)
        return replace(self.training, rows=samples, informative_fraction=1.0)

    def run_round(self, hyperparameters: Hyperparameters) -> None:
        """Redraw each fold in turn. Convergence is that of the means, as the errors stay random in every round."""
        folds = np.arange(len(self._means)) % self._config.redraw_fold_count
        previous_products, _ = _probe_covariance(self._means, self._divisor, self.training.variance)
        for fold in np.unique(folds[self._has_gaps]):
            covariance, _, _ = fit_weighted_terms(self._create_training(folds != fold), hyperparameters, self._config)
            selected = self._has_gaps & (folds == fold)
            root_weights = np.sqrt(self._weights[selected])[:, None, None, None]
            incomplete = np.where(self._is_missing[selected], np.nan, self._means[selected] / root_weights)
            means, errors = _draw_antithetic_pair(covariance, incomplete, fold, self._config)
            self._means[selected] = means * root_weights
            self._errors[selected] = errors * root_weights
            self._has_errors |= selected
        self.training = self._create_training(np.ones(len(folds), bool))
        products, sampling_error = _probe_covariance(self._means, self._divisor, self.training.variance)
        change = np.linalg.norm(products - previous_products)
        self.has_converged = bool(change < self._config.redraw_tolerance * sampling_error)


def redraw_gaps(
    training: TrainingData, measured: MeasuredSamples, hyperparameters: Hyperparameters, config: Config
) -> tuple[TrainingData, int]:
    """The training data with its gaps redrawn until their conditional means converge, and the number of rounds."""
    if not training.statistics.n_gaps or len(training.rows) <= config.min_training_samples:
        return training, 0
    subset_count = config.max_materialized_values / training.rows.cell_count
    if not measured.samples.is_materializable and not is_bias_significant(training, subset_count):
        return training, 0  # Dropping samples would cost more than the bias.
    redrawer = GapRedrawer(training, measured, config)
    round_count = 0
    while not redrawer.has_converged and round_count < config.max_redraw_rounds:
        round_count += 1
        report_progress(f"Redrawing the gaps, round {round_count}", 0.7)
        redrawer.run_round(hyperparameters)
    return redrawer.training, round_count
