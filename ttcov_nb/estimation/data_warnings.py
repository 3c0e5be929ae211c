"""Warnings about the samples, where only the user can decide what to do."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy.fft

from ..data.statistics import get_probe_cells
from ..linalg.elementwise import square_magnitude
from ..runtime import Array
from .default.likelihood import Score
from .default.outliers import ScreenedSamples
from .measurement import MeasuredSamples

_MIN_SAMPLES = 24
_MAX_VARIANCE_FRACTION = 0.5
_OVERSAMPLING = 4  # of the periodogram
_MIN_CYCLES = 1.5  # in the record
_MAX_IMPROPRIETY = 0.3
_MAX_HELD_OUT_DISTANCE = 1.3  # per cell; at this, 95% intervals cover 91%
_MAX_REFIT_COUNT_RATIO = 3
_MAX_LISTED = 3
_ADVICE = "Remove it first, unless the covariance should describe it."


def _find_peak_period(power: Array, peak: int, sample_count: int) -> float:
    """The period at the vertex of the parabola through the periodogram's peak and its neighbors."""
    before, at, after = np.pad(power, 1, "reflect")[peak : peak + 3]
    curvature = before - 2 * at + after
    offset = np.clip((before - after) / (2 * curvature), -0.5, 0.5) if curvature else 0.0
    return float(_OVERSAMPLING * sample_count / (peak + offset))


def _compute_periodogram(series: Array) -> Array:
    """The oversampled power of series (n, cells), summed over the cells through their autocovariance."""
    sample_count = len(series)
    rows = np.ascontiguousarray(np.ascontiguousarray(series).view(float).T, np.float32)
    length = scipy.fft.next_fast_len(2 * sample_count, real=True)
    spectra = scipy.fft.rfft(rows, length)
    autocovariance = scipy.fft.irfft(square_magnitude(spectra).sum(axis=0, dtype=float), length)[:sample_count]
    return 2 * scipy.fft.rfft(autocovariance, _OVERSAMPLING * sample_count).real - autocovariance[0]


def _check_trend_and_cycle(series: Array) -> list[str]:
    """Whether a linear trend or one frequency holds most of the variance of centered series (n, cells)."""
    sample_count = len(series)
    total = square_magnitude(series).sum()
    ramp = np.arange(sample_count) - (sample_count - 1) / 2
    trend_fraction = square_magnitude(ramp @ series).sum() / (ramp @ ramp) / total
    if trend_fraction > _MAX_VARIANCE_FRACTION:
        return [f"A trend holds {trend_fraction:.0%} of the variance. {_ADVICE}"]

    power = _compute_periodogram(series)
    first_frequency = int(_MIN_CYCLES * _OVERSAMPLING)
    peak = first_frequency + int(power[first_frequency:].argmax())
    cycle_fraction = min(2 * power[peak] / sample_count / total, 1)
    if cycle_fraction > _MAX_VARIANCE_FRACTION:
        period = _find_peak_period(power, peak, sample_count)
        return [
            f"A cycle of about {period:.3g} samples, such as the seasons, holds {cycle_fraction:.0%} of the variance. "
            + _ADVICE
        ]
    return []


def _check_circularity(series: Array) -> list[str]:
    """Whether ``|E x^2| / E |x|^2``, which is zero for circular samples, is clearly positive."""
    pseudo_variances = square_magnitude(np.sum(series**2, axis=0))
    impropriety = np.sqrt(np.mean(pseudo_variances / (square_magnitude(series).sum(axis=0) ** 2 + 1e-300)))
    if impropriety <= _MAX_IMPROPRIETY + 2 / len(series) ** 0.5:
        return []
    return [
        "The samples are clearly not circular, and a complex covariance omits how their real and imaginary parts "
        "differ. To keep that, fit those parts as two real variables."
    ]


def find_data_warnings(measured: MeasuredSamples) -> tuple[str, ...]:
    """Examine the first samples of a few cells, spread over the grid."""
    statistics = measured.statistics
    sample_count = len(statistics.probe_values)
    if sample_count < _MIN_SAMPLES:
        return ()
    cells = get_probe_cells(measured.samples.cell_count)
    classes = statistics.metadata.classes[measured.samples.sample_indices[:sample_count]]
    deviations = statistics.probe_values - statistics.means.reshape(len(statistics.means), -1)[:, cells][classes]
    variances = statistics.variance.ravel()[cells]
    series = deviations.compress(variances > 0, axis=1) * variances[variances > 0] ** -0.5
    series[np.isnan(series)] = 0
    warnings = []
    if (series != series[0]).any():
        warnings += _check_trend_and_cycle(series - series.mean(axis=0))
    if np.iscomplexobj(series) and series.any():
        warnings += _check_circularity(series)
    return tuple(warnings)


def _format_list(items: list[str], total_count: int) -> str:
    remainder = f"; and {total_count - len(items):,} more" if total_count > len(items) else ""
    return "; ".join(items) + remainder


def describe_screening(screened: ScreenedSamples, format_cell: Callable[[int], str]) -> tuple[str, ...]:
    """Say which values and samples the default estimator set aside."""
    warnings = []
    extreme_values = screened.extreme_values
    if len(extreme_values):
        locations = [f"sample {position} at {format_cell(cell)}" for position, cell in extreme_values[:_MAX_LISTED]]
        warnings.append(
            "An extreme value was treated as a gap, so it affects no other cell: "
            f"{_format_list(locations, len(extreme_values))}. If it is an error or a fill value, make it NaN."
        )
    outlier_count = len(screened.outlier_indices)
    if outlier_count:
        subject = (
            "1 sample was set aside as an outlier"
            if outlier_count == 1
            else f"{outlier_count:,} samples were set aside as outliers"
        )
        warnings.append(f"{subject}: see diagnostics.outliers. Pass robust=False to count every sample in full.")
    return tuple(warnings)


def describe_drift(fold_scores: Sequence[Score]) -> tuple[str, ...]:
    """Warn if a fold's held-out samples are significantly further from its fit than a calibrated model allows."""
    # A mean of m squared Gaussian values has the standard error sqrt(2 / m).
    distances = [
        score.distance
        for score in fold_scores
        if score.distance > _MAX_HELD_OUT_DISTANCE * (1 + 3 * (2 / score.value_count) ** 0.5)
    ]
    if not distances:
        return ()
    return (
        f"Some held-out samples score far worse than the fitted ones: their squared distance is {max(distances):.3g} "
        "per cell, where 1 is calibrated. The samples drift or cluster, so intervals for new samples will be too "
        "narrow. Remove the drift, or pass classes=.",
    )


def describe_gappy_anomalies(regressor_count: int, observed_fraction: float) -> tuple[str, ...]:
    """Warn that a climatology of the observed values has an error at each gap, which no covariance of cells holds."""
    if not regressor_count or observed_fraction == 1:
        return ()
    return (
        "A climatology was removed from this record, which has gaps. If it is the mean of the record's own observed "
        "values, its error adds to that of each imputed value, and impute's std omits it. On a short record, impute "
        "the raw values first, or remove an independent climatology.",
    )


def describe_refit(
    lost_cells: Array, sample_counts: tuple[int, int], format_cell: Callable[[int], str]
) -> tuple[str, ...]:
    """Warn of cells that only the first fit covers, and of ``sample_counts`` (fit, refit) that differ widely."""
    warnings = []
    if len(lost_cells):
        locations = _format_list([format_cell(cell) for cell in lost_cells[:_MAX_LISTED]], len(lost_cells))
        warnings.append(f"data has no values for cells of the first fit, so this model masks them: {locations}.")
    fit_count, refit_count = sample_counts
    if fit_count and max(sample_counts) > _MAX_REFIT_COUNT_RATIO * min(sample_counts):
        warnings.append(
            f"The hyperparameters were selected for {fit_count:,} samples, but data has {refit_count:,}. refit uses "
            "none of the earlier samples: include them in data, or call fit."
        )
    return tuple(warnings)
