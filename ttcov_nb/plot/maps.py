"""Maps of correlations, variances and EOFs. Cells without data are gray."""

from collections.abc import Hashable, Iterable
from functools import partial
from math import ceil
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.ticker import MaxNLocator

from ..covariance.definite import NotPositiveDefiniteError
from ..eofs import EOFs
from ..labeled.units import raise_to_power
from ..runtime import Array
from .axes import compute_cell_edges, format_longitude
from .grid import CellIndex, Grid, MapView
from .sample_statistics import SampleStatistics
from .style import (
    BLUE,
    DIVERGING_COLORMAP,
    LABEL_STYLE,
    MISSING_COLOR,
    PHASE_SCALE,
    SEQUENTIAL_COLORMAP,
    ColorScale,
    Drawing,
    add_colorbar,
    draw_message,
    set_labels,
)

_MAX_TICK_COUNT = 26
_MAX_UNROTATED_CHARACTERS = 26
_CORRELATION_SCALE = ColorScale(DIVERGING_COLORMAP, -1, 1, "correlation")


def _compute_color_limit(view: MapView, fields: Iterable[Array]) -> float:
    """Compute the largest finite magnitude of ``fields`` in the view, or 1 if that is zero."""
    magnitudes = np.abs([view.take_slice(field) for field in fields])
    return float(magnitudes[np.isfinite(magnitudes)].max(initial=0.0)) or 1.0


def _format_longitudes(axis: Axis, view: MapView, name: Hashable) -> None:
    """Label longitudes east and west if they were unwrapped, since they then differ from the coordinate's."""
    grid = view.grid
    if grid.has_longitudes(name) and np.nanmax(np.abs(grid.get_axis_coordinates(name) - grid.coords[name].values)) > 1:
        axis.set_major_formatter(format_longitude)
        axis.set_label_text(str(name), **LABEL_STYLE)


def _set_ticks(axis: Axis, view: MapView, dim: Hashable) -> None:
    """Set round ticks on a numeric axis. On any other, label evenly spaced cells, including the view's own."""
    labels = view.grid.get_labels(dim)
    if view.grid.has_numeric_axis(dim):
        axis.set_major_locator(MaxNLocator(5, integer=labels.dtype.kind != "f", min_n_ticks=1))
        _format_longitudes(axis, view, dim)
        return
    step = ceil(len(labels) / _MAX_TICK_COUNT)
    indices = range(view.get_index(dim) % step, len(labels), step)
    texts = [view.grid.get_label_texts(dim)[index] for index in indices]
    axis.set_ticks(indices, texts, parse_math=False, fontsize=8 if len(texts) < 16 else 6.5)
    if isinstance(axis, XAxis) and len(texts) * max(map(len, texts)) > _MAX_UNROTATED_CHARACTERS:
        axis.set_tick_params(labelrotation=90)


def _draw_mesh(view: MapView, values: Array, scale: ColorScale, title: str, ax: Axes) -> None:
    grid = view.grid
    y_dim, x_dim = view.dims
    set_labels(ax, title, grid.format_axis_label(x_dim), grid.format_axis_label(y_dim))
    x_edges, columns = compute_cell_edges(grid.get_axis_coordinates(x_dim))
    y_edges, rows = compute_cell_edges(grid.get_axis_coordinates(y_dim))
    values = np.pad(values, (0, 1), constant_values=np.nan)[np.ix_(rows, columns)]
    ax.set_facecolor(MISSING_COLOR)
    ax.pcolormesh(
        x_edges, y_edges, values, cmap=scale.colormap, vmin=scale.minimum, vmax=scale.maximum, rasterized=True
    )
    ax.yaxis.set_inverted(not grid.has_numeric_axis(y_dim))
    _set_ticks(ax.xaxis, view, x_dim)
    _set_ticks(ax.yaxis, view, y_dim)
    add_colorbar(ax, scale)


def _draw_points(view: MapView, values: Array, scale: ColorScale, title: str, ax: Axes) -> None:
    ylabel, xlabel = map(view.grid.format_axis_label, view.geographic_coords)
    set_labels(ax, title, xlabel, ylabel)
    x, y = view.compute_centers()
    area = np.clip(12000 / len(x), 4, 70)
    colors: dict[str, Any] = {"cmap": scale.colormap, "vmin": scale.minimum, "vmax": scale.maximum}
    ax.scatter(x, y, area, values, edgecolors="0.4", linewidths=0.3, plotnonfinite=True, **colors)
    _format_longitudes(ax.xaxis, view, view.geographic_coords[1])
    add_colorbar(ax, scale)


def _draw_line(view: MapView, values: Array, scale: ColorScale, title: str, ax: Axes) -> None:
    (dim,) = view.dims
    set_labels(ax, title, view.grid.format_axis_label(dim), scale.label)
    ax.plot(view.grid.get_axis_coordinates(dim), values, "o", color=BLUE, markersize=3)
    margin = 0.06 * (scale.maximum - scale.minimum)
    ax.set_ylim(scale.minimum - margin, scale.maximum + margin)
    _set_ticks(ax.xaxis, view, dim)


def _draw_map(view: MapView, values: Array, scale: ColorScale, title: str, marks_cell: bool, ax: Axes) -> None:
    slice_labels = view.format_labels(dim for dim in view.grid.dims if dim not in view.dims)
    title = f"{title}\n{slice_labels}".strip()
    x, y = view.compute_centers()
    if len(view.dims) == 2:
        _draw_mesh(view, values, scale, title, ax)
    elif view.geographic_coords:
        _draw_points(view, values, scale, title, ax)
    else:
        _draw_line(view, values, scale, title, ax)
        y = values
    if marks_cell:
        index = tuple(map(view.get_index, view.dims))
        ax.plot(x[index], y[index], "X", color="white", markeredgecolor="black", markersize=8, clip_on=False)


def create_maps(view: MapView, field: Array, scale: ColorScale, title: str, marks_cell: bool = False) -> list[Drawing]:
    """Create one map of a real field, or maps of a complex field's magnitude and phase."""
    values = view.take_slice(field)
    if not np.iscomplexobj(values):
        return [partial(_draw_map, view, values, scale, title, marks_cell)]
    magnitude_scale = ColorScale(SEQUENTIAL_COLORMAP, 0, scale.maximum, f"magnitude of the {scale.label}")
    return [
        partial(_draw_map, view, np.abs(values), magnitude_scale, title, marks_cell),
        partial(_draw_map, view, np.angle(values, deg=True), PHASE_SCALE, title, marks_cell),
    ]


def find_nearest_cell(view: MapView, ax: Axes, pixel: Array) -> CellIndex:
    """Find the cell whose center is nearest ``pixel``, an (x, y) in the display coordinates of a map of ``view``."""
    x, y = view.compute_centers()
    centers = ax.transData.transform(np.column_stack([x.ravel(), y.ravel()]))
    distances = np.linalg.norm(centers - pixel, axis=1)
    indices = dict(zip(view.dims, np.unravel_index(np.nanargmin(distances), x.shape)))
    return tuple(int(indices.get(dim, index)) for dim, index in zip(view.grid.dims, view.cell))


def create_correlation_maps(view: MapView, sample: SampleStatistics | None) -> list[Drawing]:
    """Create maps of the correlation with the view's cell: the sample's, if given, and then the model's."""
    grid = view.grid
    if np.isnan(grid.variance[view.cell]):
        raise ValueError(f"point selects a cell that has no data: {view.format_labels(grid.dims)}")
    suffix = f", with × at {view.format_labels(view.dims, with_names=False)}"
    drawings = []
    if sample is not None:
        field = sample.compute_correlation(view.cell)
        drawings += create_maps(view, field, _CORRELATION_SCALE, "Sample" + suffix, marks_cell=True)
    try:
        field = grid.to_array(grid.model.correlation_with(grid.get_point(view.cell)))
    except NotPositiveDefiniteError:
        message = partial(draw_message, "This fit has negative variances, so its correlations are undefined.")
        return drawings + ([message, message] if grid.is_complex else [message])
    return drawings + create_maps(view, field, _CORRELATION_SCALE, "Model" + suffix, marks_cell=True)


def create_variance_maps(view: MapView, sample: SampleStatistics | None) -> list[Drawing]:
    """Create maps of the variance on one color scale: the sample's, if given, and then the model's."""
    fields = {} if sample is None else {"Sample variance": sample.variance}
    fields["Model variance"] = view.grid.variance
    limit = _compute_color_limit(view, fields.values())
    units = raise_to_power(view.grid.get_units(view.cell), 2)
    label = f"variance [{units}]" if units else "variance"
    if (view.take_slice(view.grid.variance) < 0).any():
        scale = ColorScale(DIVERGING_COLORMAP, -limit, limit, label)
    else:
        scale = ColorScale(SEQUENTIAL_COLORMAP, 0, limit, label)
    return [drawing for title, field in fields.items() for drawing in create_maps(view, field, scale, title)]


def compute_eofs(grid: Grid, max_count: int, weights: Any = None) -> EOFs:
    """Compute the model's first ``max_count`` EOFs, or all of them if it has fewer."""
    return grid.model.eofs(min(max_count, int(grid.support.sum())), grid.convert_weights(weights))


def create_eof_maps(view: MapView, eofs: EOFs) -> list[Drawing]:
    """Create a map of each EOF, on one color scale."""
    patterns = view.grid.to_array(eofs.patterns)
    limit = _compute_color_limit(view, patterns)
    scale = ColorScale(DIVERGING_COLORMAP, -limit, limit, "loading")
    drawings = []
    for number, (pattern, share) in enumerate(zip(patterns, np.asarray(eofs.shares)), 1):
        drawings += create_maps(view, pattern, scale, f"EOF {number}: {share:.1%} of the variance")
    return drawings
