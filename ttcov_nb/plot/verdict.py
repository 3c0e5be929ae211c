"""A one-line verdict on a fit, from checks on held-out samples."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaincinv

from ..runtime import Array
from .grid import Grid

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


def compute_held_out_distances(grid: Grid) -> HeldOutDistances:
    """Compute the held-out distances, which takes refits.

    For d cells, a Gaussian sample's squared distance over d is Gamma(a, 1 / a), with a = d / 2 for real samples and
    a = d for circular complex ones.
    """
    cell_count = len(np.unique(grid.compute_flat_indices()[grid.support]))
    shape = cell_count if grid.is_complex else cell_count / 2
    lower_bound, upper_bound = gammaincinv(shape, [0.025, 0.975]) / shape
    return HeldOutDistances(grid.model.diagnostics.held_out_distances / cell_count, lower_bound, upper_bound)


def judge_calibration(coverage: float, mean_distance: float, distances: HeldOutDistances | None = None) -> Verdict:
    """Judge a model's intervals by its held-out statistics. A statistic that is NaN or None is not checked."""
    findings = []
    if not np.isnan(coverage):
        findings.append(f"95% intervals cover {coverage:.0%} of held-out values")
    if not np.isnan(mean_distance):
        findings.append(f"mean squared distance per cell is {mean_distance:.2f} (expected 1)")
    fraction_above = np.nan
    if distances is not None and len(distances.values):
        fraction_above = distances.fraction_above
        findings.append(f"{fraction_above:.0%} of distances are above the 95% band")
    if not findings:
        return Verdict("Not checked: held-out checks need the default method, and enough samples to hold out.", None)

    details = "; ".join(findings)
    if coverage < MIN_COVERAGE or mean_distance > MAX_DISTANCE_FACTOR or fraction_above > MAX_FRACTION_ABOVE_BAND:
        return Verdict(f"Overconfident: {details}.", False)
    if coverage > MAX_COVERAGE or mean_distance < 1 / MAX_DISTANCE_FACTOR:
        return Verdict(f"Underconfident: {details}.", False)
    return Verdict(f"Calibrated: {details}.", True)


def check_calibration(grid: Grid, distances: HeldOutDistances | None) -> Verdict:
    """Judge a fit by the signs of its variances and by its calibration. This refits nothing."""
    negative_count = np.count_nonzero(grid.variance < 0)
    if negative_count:
        return Verdict(f"Not a valid covariance: the variance is negative in {negative_count:,} of its cells.", False)
    diagnostics = grid.model.diagnostics
    return judge_calibration(diagnostics.held_out_coverage, diagnostics.held_out_mean_distance, distances)
