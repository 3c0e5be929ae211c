"""Plots of the tensor train decomposition: its singular spectra, its convergence and its factors."""

from functools import partial
from math import ceil, isqrt, prod
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ..decomposition.train import TensorTrain
from ..linalg.elementwise import invert_nonzero, square_magnitude
from ..linalg.kronecker import get_other_axes
from ..model import Model
from ..runtime import Array
from ..runtime.blas import limit_blas_threads
from .axes import format_distinct_labels
from .grid import Grid
from .style import (
    ANNOTATION_STYLE,
    BLUE,
    DIVERGING_COLORMAP,
    GRAY,
    ORANGE,
    PHASE_SCALE,
    SEQUENTIAL_COLORMAP,
    ColorScale,
    Drawing,
    add_colorbar,
    add_legend,
    draw_message,
    set_integer_axis,
    set_labels,
    set_log_axis,
)

_SINGULAR_VALUE_COUNT = 20
_MAX_FACTOR_COUNT = 6
_FACTORS_PER_ROW = 3
# The horizontal and vertical spacing of the factors, each of which is a unit square.
_COLUMN_SPACING = 1.1
_ROW_SPACING = 1.25


def _draw_spectrum(values: Array, rank: int, noise_level: float, title: str, ylabel: str, ax: Axes) -> None:
    if not values.any():
        draw_message("This estimate has no spectrum.", ax)
        return
    set_labels(ax, title, "component", ylabel)
    values = values[: max(_SINGULAR_VALUE_COUNT, rank + 4)]
    values = values[values > 1e-12 * values[0]]
    numbers = np.arange(1, len(values) + 1)
    ax.plot(numbers[:rank], values[:rank], "o", color=BLUE, markersize=5, label="kept")
    ax.plot(numbers[rank:], values[rank:], "o", color=GRAY, markersize=5, fillstyle="none", label="truncated")
    levels = values
    if noise_level > 0:
        ax.axhline(noise_level, linestyle="--", color=ORANGE, linewidth=1, label="noise level")
        levels = np.append(values, noise_level)
    legend_margin = (levels.max() / levels.min()) ** 0.12
    set_integer_axis(ax, "x", len(values))
    set_log_axis(ax, "y", levels.min(), levels.max() * legend_margin)
    add_legend(ax)


def create_spectrum_plots(grid: Grid) -> list[Drawing]:
    """Create plots of the singular values of the first and third unfoldings."""
    diagnostics = grid.model.diagnostics
    ylabel = "singular value, whitened" if diagnostics.method == "regularized" else "singular value"
    drawings: list[Drawing] = []
    for mode, rank_name, (values, rank, noise_level) in zip((0, 2), "JK", diagnostics.spectra):
        title = f"{grid.format_mode(mode)}: {rank_name} = {rank}"
        drawings.append(partial(_draw_spectrum, np.asarray(values), rank, noise_level, title, ylabel))
    return drawings


def _draw_convergence(changes: Array, title: str, ax: Axes) -> None:
    set_labels(ax, title, "iteration", "relative change")
    ax.plot(np.arange(1, len(changes) + 1), changes, "o-", color=BLUE)
    set_integer_axis(ax, "x", len(changes))
    set_log_axis(ax, "y", changes.min() / 1.5, changes.max() * 1.5)


def create_convergence_plots(model: Model) -> list[Drawing]:
    """Create the plot of the fit's relative change in each iteration."""
    changes = np.maximum(model.diagnostics.changes, 1e-16)
    if not len(changes):
        return [partial(draw_message, "This fit ran no iterations.")]
    title = "Change of the fit"
    if model.diagnostics.method == "regularized":
        title += ",\nwhich stops early once it has converged"
    return [partial(_draw_convergence, changes, title)]


def _draw_matrices(matrices: Array, names: list[str], title: str, scale: ColorScale, ax: Axes) -> None:
    """Draw real matrices as a table of heat maps."""
    set_labels(ax, title)
    mappable = scale.create_mappable()
    for index, (matrix, name) in enumerate(zip(matrices, names)):
        row, column = divmod(index, _FACTORS_PER_ROW)
        left = column * _COLUMN_SPACING
        top = row * _ROW_SPACING
        ax.pcolorfast((left, left + 1), (top, top + 1), mappable.to_rgba(matrix, bytes=True))
        ax.text(left + 0.5, top, name, ha="center", va="bottom", **ANNOTATION_STYLE)
    column_count = min(_FACTORS_PER_ROW, len(matrices))
    row_count = ceil(len(matrices) / _FACTORS_PER_ROW)
    ax.set_xlim(0, (column_count - 1) * _COLUMN_SPACING + 1)
    ax.set_ylim((row_count - 1) * _ROW_SPACING + 1, -0.2)
    ax.set(xticks=[], yticks=[], frame_on=False)
    size = " x ".join(map(str, matrices.shape[1:]))
    ax.set_xlabel(f"each {size}, with labels scaled to unit variance", **ANNOTATION_STYLE)
    add_colorbar(ax, scale)


def _reshape_to_matrices(factor: Any, rank_shape: tuple[int, ...]) -> Array:
    """Merge the stacked dims of a factor, giving an array (*rank_shape, size, size)."""
    size = isqrt(np.size(factor) // prod(rank_shape))
    return np.asarray(factor).reshape(*rank_shape, size, size)


@limit_blas_threads()
def _standardize_factors(model: Model) -> tuple[Array, Array, Array]:
    """Scale each mode's labels to unit mean variance, so that no label dominates because of its units."""
    J, K = model.ranks
    train = TensorTrain(*map(_reshape_to_matrices, model.factors, [(J,), (J, K), (K,)], strict=True))
    variance = np.abs(train.diagonal())
    label_stds = [np.sqrt(variance.mean(get_other_axes(mode))) for mode in range(3)]
    return train.transform([np.diag(invert_nonzero(std)) for std in label_stds]).normalize().factors


def _select_outer_factors(factors: Array, letter: str) -> tuple[Array, list[str]]:
    selected = factors[:_MAX_FACTOR_COUNT]
    return selected, [f"{letter}{index + 1}" for index in range(len(selected))]


def _select_core_factors(W: Array) -> tuple[Array, list[str]]:
    """Select the slices of largest norm, with their names. Without a middle mode, the core is one J x K matrix."""
    if W.shape[2] == 1:
        return W[None, :, :, 0, 0], ["W"]
    squared_norms = square_magnitude(W).sum(axis=(2, 3))
    order = np.argsort(-squared_norms, axis=None, kind="stable")[:_MAX_FACTOR_COUNT]
    j_indices, k_indices = np.unravel_index(order, squared_norms.shape)
    return W[j_indices, k_indices], [f"W{j + 1},{k + 1}" for j, k in zip(j_indices, k_indices)]


def create_factor_plots(grid: Grid) -> list[Drawing]:
    """Create a plot of each mode's strongest factors; for complex ones, three magnitudes and then three phases."""
    U, W, V = _standardize_factors(grid.model)
    selections = (_select_outer_factors(U, "U"), _select_core_factors(W), _select_outer_factors(V, "V"))
    value_drawings: list[Drawing] = []
    phase_drawings: list[Drawing] = []
    for mode, (matrices, names) in enumerate(selections):
        title = format_distinct_labels([grid.format_mode(mode)])[0] or "weights of the pairs"
        scaled = matrices * invert_nonzero(np.abs(matrices).max(axis=(1, 2), keepdims=True))
        if np.iscomplexobj(W):
            scale = ColorScale(SEQUENTIAL_COLORMAP, 0, 1, "magnitude")
            value_drawings.append(partial(_draw_matrices, np.abs(scaled), names, title, scale))
            phase_drawings.append(partial(_draw_matrices, np.angle(scaled, deg=True), names, title, PHASE_SCALE))
        else:
            scale = ColorScale(DIVERGING_COLORMAP, -1, 1, "relative to the largest entry")
            value_drawings.append(partial(_draw_matrices, scaled, names, title, scale))
    return value_drawings + phase_drawings
