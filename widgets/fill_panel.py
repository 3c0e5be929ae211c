"""The explorer's Fill panel. It fills the record once, when it is first opened."""

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property

import ipywidgets as widgets

from ttcov_nb.filling.result import FillResult
from ttcov_nb.labeled.stacking import Dims
from ttcov_nb.plot.fill import FillViews
from ttcov_nb.plot.grid import MapView

from .controls import add_label, create_row, create_slider
from .markup import format_paragraph
from .panels import PanelContent

_HINT = "The fill selects its own ranks. The series is that of the cell marked ×, which a click on a map moves."
_COLUMNS = {"rms_error": "{:.3g}", "relative_error": "{:.2f}", "coverage": "{:.0%}"}

type Point = Mapping[Hashable, int]


class FillPanel:
    """The controls and the content of the panel. ``fill`` computes the result for a record of ``time_count`` times."""

    def __init__(self, fill: Callable[[], FillResult], time_count: int) -> None:
        self._fill = fill
        self._validation_html = ""
        self.time_slider = create_slider(0, width="400px")
        self.time_slider.max = time_count - 1
        self.validate_button = widgets.Button(description="Validate", tooltip="Hide known values, and fill them")
        self.row = create_row([add_label("time", self.time_slider), self.validate_button])

    @cached_property
    def result(self) -> FillResult:
        return self._fill()

    @cached_property
    def _views(self) -> FillViews:
        return FillViews(self.result)

    def _create_view(self, point: Point, map_dims: Dims) -> MapView:
        grid = self._views.grid
        return MapView(grid, tuple(point[dim] for dim in grid.dims), map_dims)

    def create_content(self, point: Point, map_dims: Dims) -> PanelContent:
        view = self._create_view(point, map_dims)
        time_index = self.time_slider.value
        drawings = [
            *self._views.create_maps(view, time_index, marks_cell=True),
            self._views.create_series(view, time_index),
        ]
        return PanelContent(format_paragraph(_HINT, "hint") + self._validation_html, drawings)

    def validate(self) -> None:
        formatters = {name: pattern.format for name, pattern in _COLUMNS.items()}
        table = self.result.validate().to_html(formatters=formatters, na_rep="", border=0)
        self._validation_html = f'<div class="jp-RenderedHTMLCommon tex2jax_ignore mathjax_ignore">{table}</div>'
        self.validate_button.disabled = True
