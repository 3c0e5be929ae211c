"""Maps and series of a filled record."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter

from ..covariance.covariance import DefiniteCovariance
from ..decomposition.train import TensorTrain
from ..estimation.estimate import Estimate, FitReport
from ..filling.result import FillResult
from ..labeled.align import find_label_index
from ..model import Model
from .axes import format_label
from .grid import Grid, MapView
from .maps import create_maps
from .style import BLUE, ORANGE, SEQUENTIAL_COLORMAP, ColorScale, Drawing, add_legend, draw_on_axes, set_labels


class FillViews:
    """The drawings of one fill. Its arrays are read once, so drawing another time or cell computes nothing."""

    def __init__(self, result: FillResult) -> None:
        record = result._record
        filler = result._fill.filler
        # A grid needs a model only for its labels and mask, so the separable start avoids the fit of `result.model`.
        covariance = DefiniteCovariance.from_whitening(filler.whitening, ~np.isnan(filler.model.means[0]))
        train = TensorTrain.create_identity(record.layout.shape)
        self.grid = Grid(Model(Estimate(covariance, filler.model.means[0], train, FitReport()), record.layout))
        self.labels = record.labels[record.order]
        self._cells = self.grid.compute_flat_indices()
        self._name = record.data.name if isinstance(record.data, xr.DataArray) else None
        self._result = result

    @cached_property
    def _fields(self) -> list[Any]:
        """The input, the fill and its standard deviation, as (times, flat cells)."""
        fill = self._result._fill
        with self._result._enter_context():
            fields = (fill.values, fill.compute_filled(), fill.compute_std())
        return [field.reshape(len(field), -1) for field in fields]

    def find_time(self, time: Any) -> int:
        """The index of the nearest label. By default, that of the time whose gap count is at the 90th percentile."""
        if time is None:
            gap_counts = np.asarray(np.isnan(self._fields[0]).sum(axis=1))
            return int(np.argsort(gap_counts)[int(0.9 * len(gap_counts))])
        return find_label_index(
            time, xr.Dataset(coords={"time": self.labels.rename("time")}), "time", len(self.labels), "nearest"
        )

    def create_maps(self, view: MapView, time_index: int, marks_cell: bool = False) -> list[Drawing]:
        """Maps of the input, the fill and its standard deviation. Complex values show their real part."""
        observed, filled, std = (np.asarray(field[time_index]).real[self._cells] for field in self._fields)
        label = self.grid.get_units(view.cell) or ""
        shown = np.ma.masked_invalid(view.take_slice(filled))
        minimum, maximum = (shown.min(), shown.max()) if shown.count() else (0, 1)
        scale = ColorScale(SEQUENTIAL_COLORMAP, minimum, maximum, label)
        std_scale = ColorScale("magma", 0, float(np.nanmax(view.take_slice(std), initial=0)) or 1.0, label)
        time = format_label(self.labels[time_index])
        name = "" if self._name is None else f" {self._name}"
        return [
            *create_maps(view, observed, scale, f"Input{name}, {time}", marks_cell),
            *create_maps(view, filled, scale, f"Filled{name}, {time}"),
            *create_maps(view, std, std_scale, f"Standard deviation of the fill, {time}"),
        ]

    def create_series(self, view: MapView, time_index: int | None) -> Drawing:
        """The series of the view's cell, with its 95% band, and a line at ``time_index``."""
        cell = self._cells[view.cell]
        observed, filled, _ = (np.asarray(field[:, cell]).real for field in self._fields)
        lower, upper = self._result._fill.compute_cell_interval(cell)
        is_plottable = isinstance(self.labels, pd.DatetimeIndex) or self.labels.dtype.kind in "fiu"
        times = self.labels if is_plottable else self._result._record.times

        def draw(ax: Axes) -> None:
            xlabel = "" if is_plottable else f"steps since {format_label(self.labels[0])}"
            set_labels(ax, view.format_labels(self.grid.dims), xlabel, self.grid.get_units(view.cell) or "")
            ax.fill_between(times, lower, upper, color=ORANGE, alpha=0.25, linewidth=0, label="95% interval")
            ax.plot(times, filled, color=ORANGE, linewidth=0.8, label="filled")
            ax.plot(times, observed, ".-", color=BLUE, linewidth=0.8, markersize=3, label="observed")
            if time_index is not None:
                ax.axvline(times[time_index], color="0.4", linewidth=0.8)
            if isinstance(self.labels, pd.DatetimeIndex):
                ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
            ax.margins(y=0.15)
            add_legend(ax)

        return draw


def plot_fill(result: FillResult, time: Any, point: Any, dims: Any, ax: Any) -> list[Axes]:
    """See `FillResult.plot`."""
    views = FillViews(result)
    view = views.grid.create_view(point, dims)
    is_stations = len(view.dims) == 1 or isinstance(result._record.data, pd.DataFrame)
    if is_stations and dims is None:
        return draw_on_axes([views.create_series(view, None if time is None else views.find_time(time))], ax)
    return draw_on_axes(views.create_maps(view, views.find_time(time)), ax)
