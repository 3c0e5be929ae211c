"""From measured samples to what the default estimator's terms are fitted to."""

from dataclasses import dataclass, replace

from ..config import Config
from ..covariance.whitening import Whitening
from ..data.samples import Samples
from ..data.statistics import CellStatistics
from ..runtime import Array
from ..runtime.progress import report_progress
from .default.downweighting import DownweightedSamples
from .default.outliers import ScreenedSamples, screen_samples
from .default.regressors import compute_dof_ratio, find_regressors
from .default.tapers import compute_label_correlations, fit_tapers
from .default.variances import compute_variance_bounds
from .measurement import MeasuredSamples
from .separable.flip_flop import rescale_to_trace


@dataclass(frozen=True, eq=False)
class TrainingData:
    """Complete rows, and what is estimated from them before any hyperparameter is known."""

    rows: Samples  # in data units; their second moments are the downweighted sample covariance
    statistics: CellStatistics  # of the observed values, before downweighting
    variance: Array  # of the rows
    variance_bounds: Array
    separable: Whitening
    label_correlations: list[Array]
    tapers: dict[str, tuple[Array, ...]]
    informative_fraction: float  # of the values; the others were drawn from the separable fit


@dataclass(frozen=True, eq=False)
class PreprocessedSamples:
    screened: ScreenedSamples
    regressors: Array  # as `find_regressors` returns them
    training: TrainingData  # of all the clean samples
    robust: bool


def create_training_data(data: DownweightedSamples, regressors: Array, config: Config) -> TrainingData:
    """Correct the degrees of freedom for the removed ``regressors``, and learn the tapers and the variance bounds."""
    dof_ratio = compute_dof_ratio(regressors, data.rows.sample_indices, data.statistics.metadata)
    divisor = data.statistics.divisor * dof_ratio
    statistics = replace(data.statistics, variance=data.statistics.variance / dof_ratio, divisor=divisor)
    label_correlations = compute_label_correlations(data, config)
    return TrainingData(
        rows=replace(data.rows, divisor=divisor),
        statistics=statistics,
        variance=data.variance / dof_ratio,
        variance_bounds=compute_variance_bounds(statistics, data.variance_inflation, config),
        separable=rescale_to_trace(data.separable, data.separable.spectrum.sum() / dof_ratio),
        label_correlations=label_correlations,
        tapers=fit_tapers(label_correlations, data.separable, config),
        informative_fraction=statistics.observed_fraction,
    )


def preprocess_samples(measured: MeasuredSamples, robust: bool, config: Config) -> PreprocessedSamples:
    """Remove outliers, impute and downweight the samples, and find any regression that they are the residuals of."""
    report_progress("Preprocessing the samples", 0.05)
    screened = screen_samples(measured, robust, config)
    regressors = find_regressors(measured, config)
    training = create_training_data(screened.downweighted, regressors, config)
    return PreprocessedSamples(screened, regressors, training, robust)
