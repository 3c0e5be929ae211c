"""What the default estimator reports about its samples."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtr
lazy from scipy.stats import rankdata

from ...config import Config
from ...runtime import Array
from ..data_warnings import format_list
from .cross_validation import Candidate, CrossValidation
from .outliers import Exclusions
from .training import TrainingData

NARROW_INTERVALS = "will be too narrow"  # A warning with these words fails the verdict of `plot.verdict`.


def describe_exclusions(
    exclusions: Exclusions,
    format_cell: Callable[[int], str],
    consequence: str,
    format_sample: Callable[[int], str] = str,
) -> tuple[str, ...]:
    """Name the values and samples that were excluded. The ``consequence`` follows the samples."""
    warnings = []
    if len(exclusions.extreme_values):
        locations = format_list(
            exclusions.extreme_values, lambda row: f"sample {format_sample(row[0])} at {format_cell(row[1])}"
        )
        warnings.append(
            f"An extreme value was treated as a gap, so it affects no other cell: {locations}. If it is an error or a "
            "fill value, make it NaN."
        )
    outlier_count = len(exclusions.outlier_indices)
    if outlier_count:
        subject = "1 sample was" if outlier_count == 1 else f"{outlier_count:,} samples were"
        indices = format_list(exclusions.outlier_indices, format_sample)
        warnings.append(f"{subject} excluded as outlying, by index: {indices}. {consequence}")
    return tuple(warnings)


def _compute_rank_sum_p_value(values: Array, is_test: Array) -> float:
    """The p-value of Wilcoxon's test that the held-out ``values`` are larger, allowing for AR(1) persistence."""
    ranks = rankdata(values)
    blocks = np.array_split(ranks, max(1, len(ranks) // is_test.sum()))  # Their means hold the drift itself.
    residuals = np.concatenate([block - block.mean() for block in blocks])
    autocorrelation = np.clip(residuals[1:] @ residuals[:-1] / (residuals @ residuals + 1e-300), 0, 0.99)
    variance = ranks.var(ddof=1) * (1 / is_test.sum() - 1 / len(ranks)) * (1 + autocorrelation) / (1 - autocorrelation)
    return float(ndtr((ranks.mean() - ranks[is_test].mean()) / np.sqrt(variance + 1e-300)))


def describe_drift(validation: CrossValidation, candidate: Candidate, config: Config) -> tuple[str, ...]:
    """Warn if a fold is far from its fit, and its samples are significantly larger than the others.

    The test uses only ranks, so its false-alarm rate holds for independent samples of any distribution.
    """
    level = config.drift_false_alarm_rate / len(validation.folds)
    distances = [
        score.distance
        for fold, score in zip(validation.folds, candidate.fold_scores)
        if score.distance > config.max_held_out_distance
        and _compute_rank_sum_p_value(validation.mean_squares, fold.is_test) < level
    ]
    if not distances:
        return ()
    return (
        f"Some held-out samples score far worse than the fitted ones: their squared distance is {max(distances):.3g} "
        "per cell, where 1 is calibrated. The samples drift or cluster "
        f"(p < {config.drift_false_alarm_rate}), so intervals for new samples {NARROW_INTERVALS}. Remove the drift, or "
        "pass classes=.",
    )


def describe_anomaly_gaps(screened: TrainingData) -> tuple[str, ...]:
    """Warn that a climatology of the observed values has an error at each gap, which no covariance of cells holds."""
    if not screened.regressors.size or not screened.statistics.n_gaps:
        return ()
    return (
        "A climatology was removed from this record, which has gaps. If it is the mean of the record's own observed "
        f"values, its error adds to that of each imputed value, so impute's intervals {NARROW_INTERVALS}. Use fill.",
    )
