"""A one-line verdict on a fit, from checks on held-out samples."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaincinv

from ..estimation.default.advice import NARROW_INTERVALS
from ..estimation.default.held_out import compute_gap_coverage
from ..estimation.refit import create_refit_request
from ..runtime import Array
from ..runtime.progress import show_progress
from .grid import Grid
from .sample_statistics import SampleStatistics

# The accepted coverage of held-out values by their 95% intervals.
MIN_COVERAGE = 0.88
MAX_COVERAGE = 0.99
# The accepted factor between the held-out mean squared distance per cell and its expected value of 1.
MAX_DISTANCE_FACTOR = 1.5
# The accepted fraction of held-out distances above the Gaussian 95% band. The band narrows with the cell count, so
# up to about half lie above it for a calibrated model of samples whose amplitude varies.
MAX_FRACTION_ABOVE_BAND = 0.75


class HeldOutDistances(NamedTuple):
    """Squared Mahalanobis distances per cell, and the band that holds 95% of them for Gaussian samples."""

    values: Array
    lower_bound: float
    upper_bound: float

    @property
    def fraction_above(self) -> float:
        return float(np.mean(self.values > self.upper_bound))

    @property
    def fraction_below(self) -> float:
        return float(np.mean(self.values < self.lower_bound))


class Verdict(NamedTuple):
    """One line of text, and whether the fit passed its checks; None if none applies."""

    text: str
    passed: bool | None


def measure_gap_coverage(grid: Grid, sample: SampleStatistics | None) -> float:
    """Compute the coverage in large gaps, which takes refits. It is NaN unless the fit held samples out."""
    model = grid.model
    if sample is None or np.isnan(model.diagnostics.held_out_coverage):
        return np.nan
    request = create_refit_request(model._estimate, sample.samples.take_subset(), sample.metadata)
    with show_progress(True):
        return compute_gap_coverage(request, model._config)


def compute_held_out_distances(grid: Grid) -> HeldOutDistances:
    """Compute the held-out distances, which takes refits.

    For d cells, a Gaussian sample's squared distance over d is Gamma(a, 1 / a), with a = d / 2 for real samples and
    a = d for circular complex ones.
    """
    cell_count = len(np.unique(grid.compute_flat_indices()[grid.support]))
    shape = cell_count if grid.is_complex else cell_count / 2
    lower_bound, upper_bound = gammaincinv(shape, [0.025, 0.975]) / shape
    return HeldOutDistances(grid.model.diagnostics.held_out_distances / cell_count, lower_bound, upper_bound)


def check_calibration(
    coverage: float,
    mean_distance: float,
    distances: HeldOutDistances | None = None,
    gap_coverage: float = np.nan,
    has_interval_warning: bool = False,
) -> Verdict:
    """Compare each held-out statistic with its limits, and name it. One that is NaN or None is not checked."""
    if np.isnan([coverage, mean_distance]).all():
        return Verdict("Not checked: held-out checks need the default method, and enough samples to hold out.", None)
    coverages = {
        "held-out values, given their neighbors": coverage,
        "those in a gap over 30% of the grid": gap_coverage,
    }
    mean_distances = {"on small boxes": mean_distance}
    fraction_above = np.nan
    if distances is not None and len(distances.values):
        mean_distances["on the whole grid"] = float(distances.values.mean())
        fraction_above = distances.fraction_above
    coverages = {name: value for name, value in coverages.items() if not np.isnan(value)}

    findings = [f"95% intervals cover {value:.0%} of {name}" for name, value in coverages.items()]
    for name, value in mean_distances.items():
        findings.append(f"{name}, the mean squared distance per cell is {value:.2f} (expected 1)")
    if not np.isnan(fraction_above):
        findings.append(f"{fraction_above:.0%} of distances are above the 95% band")
    if has_interval_warning:
        findings.append(f"a warning says that intervals {NARROW_INTERVALS}")
    details = "; ".join(findings)

    is_undercovered = min(coverages.values(), default=1) < MIN_COVERAGE
    is_distant = max(mean_distances.values()) > MAX_DISTANCE_FACTOR or fraction_above > MAX_FRACTION_ABOVE_BAND
    if is_undercovered or is_distant or has_interval_warning:
        return Verdict(f"Overconfident: {details}.", False)
    if max(coverages.values(), default=0) > MAX_COVERAGE or min(mean_distances.values()) < 1 / MAX_DISTANCE_FACTOR:
        return Verdict(f"Underconfident: {details}.", False)
    if np.isnan(gap_coverage):
        return Verdict(f"Calibrated locally: {details}. Large gaps are not checked.", None)
    return Verdict(f"Calibrated: {details}.", True)


def check_fit(grid: Grid, distances: HeldOutDistances | None, gap_coverage: float) -> Verdict:
    """The verdict from the signs of a fit's variances, its held-out statistics and its warnings. It refits nothing."""
    negative_count = np.count_nonzero(grid.variance < 0)
    if negative_count:
        return Verdict(f"Not a valid covariance: the variance is negative in {negative_count:,} of its cells.", False)
    diagnostics = grid.model.diagnostics
    has_interval_warning = any(NARROW_INTERVALS in warning for warning in diagnostics.warnings)
    return check_calibration(
        diagnostics.held_out_coverage, diagnostics.held_out_mean_distance, distances, gap_coverage, has_interval_warning
    )
