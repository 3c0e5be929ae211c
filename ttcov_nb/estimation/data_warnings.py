"""Warnings about the samples, where only the user can decide what to do."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy.fft

from ..config import Config
from ..data.statistics import get_probe_cells
from ..linalg.elementwise import square_magnitude
from ..runtime import Array
from .measurement import MeasuredSamples

_OVERSAMPLING = 4  # of the periodogram
_MAX_LISTED = 3
_ADVICE = "Remove it first, unless the covariance should describe it."


def _find_peak_period(power: Array, peak: int, sample_count: int) -> float:
    """The period at the vertex of the parabola through the periodogram's peak and its neighbors."""
    before, at, after = np.pad(power, 1, "reflect")[peak : peak + 3]
    curvature = before - 2 * at + after
    offset = np.clip((before - after) / (2 * curvature), -0.5, 0.5) if curvature else 0.0
    return float(_OVERSAMPLING * sample_count / (peak + offset))


def compute_autocovariance(series: Array) -> Array:
    """The lagged products of real series (n, cells), summed over the times and the cells."""
    length = scipy.fft.next_fast_len(2 * len(series), real=True)
    spectra = scipy.fft.rfft(np.ascontiguousarray(series.T), length)
    return scipy.fft.irfft(square_magnitude(spectra).sum(axis=0, dtype=float), length)[: len(series)]


def _check_trend_and_cycle(series: Array, config: Config) -> list[str]:
    """Whether a linear trend or one frequency holds most of the variance of centered series (n, cells)."""
    sample_count = len(series)
    total = square_magnitude(series).sum()
    ramp = np.arange(sample_count) - (sample_count - 1) / 2
    trend_fraction = square_magnitude(ramp @ series).sum() / (ramp @ ramp) / total
    if trend_fraction > config.max_cycle_fraction:
        return [f"A trend holds {trend_fraction:.0%} of the variance. {_ADVICE}"]

    autocovariance = compute_autocovariance(np.ascontiguousarray(series).view(float).astype(np.float32))
    power = 2 * scipy.fft.rfft(autocovariance, _OVERSAMPLING * sample_count).real - autocovariance[0]
    first_frequency = int(config.min_cycle_count * _OVERSAMPLING)
    peak = first_frequency + int(power[first_frequency:].argmax())
    cycle_fraction = min(2 * power[peak] / sample_count / total, 1)
    if cycle_fraction > config.max_cycle_fraction:
        period = _find_peak_period(power, peak, sample_count)
        return [
            f"A cycle of about {period:.3g} samples, such as the seasons, holds {cycle_fraction:.0%} of the variance. "
            + _ADVICE
        ]
    return []


def _check_circularity(series: Array, config: Config) -> list[str]:
    """Whether ``|E x^2| / E |x|^2``, which is zero for circular samples, is clearly positive."""
    pseudo_variances = square_magnitude(np.sum(series**2, axis=0))
    impropriety = np.sqrt(np.mean(pseudo_variances / (square_magnitude(series).sum(axis=0) ** 2 + 1e-300)))
    if impropriety <= config.max_impropriety + 2 / len(series) ** 0.5:
        return []
    return [
        "The samples are clearly not circular, and a complex covariance omits how their real and imaginary parts "
        "differ. To keep that, fit those parts as two real variables."
    ]


def find_data_warnings(measured: MeasuredSamples, config: Config) -> tuple[str, ...]:
    """Examine the first samples of a few cells, spread over the grid."""
    statistics = measured.statistics
    sample_count = len(statistics.probe_values)
    if sample_count < config.min_examined_samples:
        return ()
    cells = get_probe_cells(measured.samples.cell_count)
    classes = statistics.metadata.classes[measured.samples.sample_indices[:sample_count]]
    deviations = statistics.probe_values - statistics.means.reshape(len(statistics.means), -1)[:, cells][classes]
    variances = statistics.variance.ravel()[cells]
    series = deviations.compress(variances > 0, axis=1) * variances[variances > 0] ** -0.5
    series[np.isnan(series)] = 0
    warnings = []
    if (series != series[0]).any():
        warnings += _check_trend_and_cycle(series - series.mean(axis=0), config)
    if np.iscomplexobj(series) and series.any():
        warnings += _check_circularity(series, config)
    return tuple(warnings)


def format_list[Item](items: Sequence[Item] | Array, format_item: Callable[[Item], str]) -> str:
    """The first few items, and the number of the others."""
    remainder = f"; and {len(items) - _MAX_LISTED:,} more" if len(items) > _MAX_LISTED else ""
    return "; ".join(map(format_item, items[:_MAX_LISTED])) + remainder


def describe_refit(
    lost_cells: Array, sample_counts: tuple[int, int], format_cell: Callable[[int], str], config: Config
) -> tuple[str, ...]:
    """Warn of cells that only the first fit covers, and of ``sample_counts`` (fit, refit) that differ widely."""
    warnings = []
    if len(lost_cells):
        locations = format_list(lost_cells, format_cell)
        warnings.append(f"data has no values for cells of the first fit, so this model masks them: {locations}.")
    fit_count, refit_count = sample_counts
    if fit_count and max(sample_counts) > config.max_refit_count_ratio * min(sample_counts):
        warnings.append(
            f"The hyperparameters were selected for {fit_count:,} samples, but data has {refit_count:,}. refit uses "
            "none of the earlier samples: include them in data, or call fit."
        )
    return tuple(warnings)
