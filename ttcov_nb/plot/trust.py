"""Plots that check a fit: its terms, its agreement with the samples, and its held-out distances."""

from collections.abc import Mapping
from functools import partial
from math import ceil

import numpy as np
from matplotlib.axes import Axes

from ..runtime import Array
from .grid import Grid
from .sample_statistics import SampleStatistics
from .style import (
    ANNOTATION_STYLE,
    BLUE,
    GRAY,
    ORANGE,
    Drawing,
    add_legend,
    draw_message,
    set_integer_axis,
    set_labels,
    set_log_axis,
)
from .verdict import HeldOutDistances

_MAX_POINT_COUNT = 2000
_MAX_LISTED_OUTLIERS = 4
_BAR_WIDTH = 0.38


def format_outliers(indices: Array) -> str:
    """State how many samples were excluded as outliers, and the first few indices."""
    if len(indices) == 0:
        return "No outliers excluded"
    if len(indices) == 1:
        return f"1 outlier excluded: sample index {indices[0]}"
    listed = ", ".join(map(str, indices[:_MAX_LISTED_OUTLIERS]))
    ellipsis = ", …" if len(indices) > _MAX_LISTED_OUTLIERS else ""
    return f"{len(indices):,} outliers excluded: sample indices {listed}{ellipsis}"


def _draw_variance_shares(shares: Mapping[str, float], ax: Axes) -> None:
    set_labels(ax, "Contribution of each term", "share of a cell's variance [%]")
    percentages = 100 * np.array(list(shares.values()))
    bars = ax.barh(range(len(shares)), percentages, color=BLUE, height=0.6)
    ax.bar_label(bars, fmt=" %.0f", **ANNOTATION_STYLE)
    ax.set_yticks(range(len(shares)), [name.replace("_", "\n") for name in shares], **ANNOTATION_STYLE)
    ax.set_xlim(min(0, 1.2 * percentages.min()), 1.12 * max(100, percentages.max()))
    ax.set_ylim(len(shares) - 0.4, -0.6)


def _draw_variance_ratios(sample_variances: Array, ratios: Array, ax: Axes) -> None:
    lower, median, upper = np.quantile(ratios, [0.05, 0.5, 0.95])
    title = f"Variance ratio on the fitted samples: median {median:.2f}"
    title += f"\n5th to 95th percentile: {lower:.2f} to {upper:.2f}"
    set_labels(ax, title, "sample variance", "model / sample")
    step = ceil(len(ratios) / _MAX_POINT_COUNT)
    clipped = np.clip(ratios, 1e-2, 1e2)
    ax.plot(sample_variances[::step], clipped[::step], ".", color=BLUE, markersize=4, alpha=0.5, markeredgewidth=0)
    ax.axhline(1, color=GRAY, linewidth=1)
    set_log_axis(ax, "x", sample_variances.min(), sample_variances.max())
    set_log_axis(ax, "y", min(clipped.min(), 0.5), max(clipped.max(), 2))


def _draw_eof_variances(sample_variances: Array, model_variances: Array, cosines: Array, ax: Axes) -> None:
    title = "EOFs of the standardized cells\nAbove each: cosine to the span of the model's"
    set_labels(ax, title, "EOF", "variance")
    numbers = np.arange(1, len(cosines) + 1)
    ax.bar(numbers - _BAR_WIDTH / 2, sample_variances, _BAR_WIDTH, color=GRAY, label="sample")
    ax.bar(numbers + _BAR_WIDTH / 2, model_variances, _BAR_WIDTH, color=BLUE, label="model")
    heights = np.maximum(sample_variances, model_variances)
    for number, (height, cosine) in enumerate(zip(heights, cosines), 1):
        ax.text(number, height + 0.01 * heights[0], f"{cosine:.2f}", ha="center", va="bottom", **ANNOTATION_STYLE)
    set_integer_axis(ax, "x", len(numbers))
    ax.set_ylim(0, 1.25 * heights[0])
    add_legend(ax)


def _draw_distances(distances: HeldOutDistances, outliers: Array, ax: Axes) -> None:
    fractions = f"{distances.fraction_above:.0%} above the band, {distances.fraction_below:.0%} below"
    title = f"Held-out distances: {fractions}\n{format_outliers(outliers)}"
    set_labels(ax, title, "held-out sample", "squared distance per cell")
    values = np.maximum(distances.values, 1e-3)
    _, lower_bound, upper_bound = distances
    ax.axhspan(lower_bound, upper_bound, color=ORANGE, alpha=0.25, linewidth=0, label="95% of Gaussian samples")
    ax.plot(np.arange(1, len(values) + 1), values, ".", color=BLUE, markersize=4)
    set_integer_axis(ax, "x", len(values))
    set_log_axis(ax, "y", min(lower_bound, values.min()), 1.4 * max(upper_bound, values.max()))
    add_legend(ax)


def create_share_plot(grid: Grid) -> Drawing:
    """Create the plot of each term's share of the variance."""
    return partial(_draw_variance_shares, grid.model.diagnostics.variance_shares)


def create_comparison_plots(grid: Grid, sample: SampleStatistics) -> list[Drawing]:
    """Create plots that compare the model's variances and EOFs with the sample's."""
    is_compared = (sample.variance > 0) & ~np.isnan(grid.variance)
    if not is_compared.any():
        message = partial(draw_message, "No fitted cell varies in the samples.")
        return [message, message]
    sample_variances = sample.variance[is_compared]
    ratios = grid.variance[is_compared] / sample_variances

    eigenvalues, eigenvectors = sample.eofs
    model_eofs = grid.model.eofs(len(eigenvalues), grid.to_model_input(sample.inverse_std))
    patterns = np.nan_to_num(grid.to_array(model_eofs.patterns)).reshape(len(eigenvalues), -1)
    # The norm of a unit vector's projection on orthonormal patterns is the cosine of its angle to their span.
    cosines = np.linalg.norm(eigenvectors.conj() @ patterns.T, axis=1)
    return [
        partial(_draw_variance_ratios, sample_variances, ratios),
        partial(_draw_eof_variances, eigenvalues, np.asarray(model_eofs.variances), cosines),
    ]


def create_distance_plot(grid: Grid, distances: HeldOutDistances) -> Drawing:
    """Create the plot of the held-out distances against their Gaussian band."""
    if not len(distances.values):
        text = "No held-out distances: they need the default method, all its cells, and enough samples to hold out."
        return partial(draw_message, text)
    return partial(_draw_distances, distances, grid.model.diagnostics.outliers)
