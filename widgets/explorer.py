"""The explorer's controls, and how a change to them becomes a new fit and new images."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import IPython.display
import ipywidgets as widgets
import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ttcov_nb.estimation.options import METHODS, Options
from ttcov_nb.labeled.stacking import check_modes, to_name_tuple
from ttcov_nb.model import Model
from ttcov_nb.plot.grid import MapView
from ttcov_nb.plot.maps import find_nearest_cell
from ttcov_nb.runtime import Array, Ranks

from .controls import add_label, close_parts, create_dropdown, create_row, create_slider
from .fill_panel import FillPanel
from .fit_call import format_fill_call, format_fit_call, get_caller_namespace
from .gallery import Gallery
from .markup import format_paragraph
from .panels import MAP_PANELS, PANELS, FitPanels
from .session import UNRANKED_METHODS, FitSession, FitSettings

_ITERATIVE_METHODS = ("regularized", "hardtth", "tucker_hooi")
_RANK_SLIDER_STEP = 20  # A rank slider ends at the next multiple of this above its value.
_ITERATION_SLIDER_MAX = 30
_MAX_WIDTH = "900px"  # two images side by side


class Explorer(widgets.VBox):
    """A widget to choose ranks and check a fit. ``.ttcov.explore`` creates it, with the options of ``fit``.

    It fits and draws in the thread that changed a control, since some notebooks drop updates from a background one.

    Attributes
    ----------
    j_slider, k_slider, iteration_slider, method_dropdown, middle_mode_dropdown, best_ranks_button
        The controls that refit.
    j_input, k_input, iteration_input
        Text boxes for the sliders' values, which may exceed their ranges.
    time_slider, validate_button
        The controls of the Fill panel, which only a record with gaps has.
    cross_check_button
        Computes what takes further refits in the Trust and Summary panels.
    tabs
        Its ``selected_index`` selects the panel.
    point_dropdowns : dict
        For each dim, a dropdown whose value is the point's index.
    map_dropdowns : list
        Two dropdowns, whose values are the indices of the maps' vertical and horizontal dims. The second has one more
        value, which draws the first dim against its own coordinates.
    panel_labels, galleries : dict
        Each panel's text and images, by its title.
    status_label, warning_label, code_label
        The other texts.
    """

    _session: FitSession | None = None

    def __init__(
        self,
        data: xr.DataArray | xr.Dataset,
        dims: Sequence[Any],
        sample_dim: Any = None,
        *,
        ranks: Any = "auto",
        method: str = "regularized",
        n_iter: int = 10,
        center: bool = True,
        variables: Any = None,
        groups: Any = None,
        sample_weight: Any = None,
        classes: Any = None,
        robust: bool = True,
        penalty: Any = None,
        progress: bool = True,
    ) -> None:
        check_modes(dims)
        self._data = data
        self._modes = tuple(tuple(mode) if isinstance(mode, list) else mode for mode in dims)
        self._fixed_options = {
            "sample_dim": sample_dim,
            "variables": variables,
            "center": center,
            "robust": robust,
            "groups": groups,
            "sample_weight": sample_weight,
            "classes": classes,
        }
        self._caller_namespace = get_caller_namespace()
        self._is_ignoring_controls = False
        ranks = tuple(ranks) if np.ndim(ranks) else ranks
        penalty = tuple(penalty) if np.ndim(penalty) else penalty
        self._prls_penalty = penalty if method == "prls" else None
        self._snapshots: list[Any] = []
        self._fit(FitSettings(self._modes, method, ranks, n_iter, penalty), progress)

        self._dims = self._grid.dims
        self._last_valid_point = dict(zip(self._dims, self._grid.select_default_cell()))
        self._create_controls()
        super().__init__(self._arrange_controls(), layout={"max_width": _MAX_WIDTH})
        self.add_class("ttcov")
        self._show_fit()
        self._connect_controls()

    @property
    def model(self) -> Model:
        """What ``fit`` returns for the settings shown; after a failed or interrupted fit, the previous model."""
        return self._grid.model

    @property
    def ranks(self) -> Ranks:
        """The ranks (J, K). Setting them moves the sliders and refits."""
        return self.model.ranks

    @ranks.setter
    def ranks(self, ranks: Any) -> None:
        settings = self._settings
        options = Options.from_arguments(self._get_session().shape, settings.method, ranks, settings.n_iter, None)
        self._apply_settings(replace(settings, ranks=options.ranks))

    @property
    def code(self) -> str:
        """The line of code that reproduces `model`. Data that is bound to no variable is called ``YOUR_DATA``."""
        return self._shown_code if self._session is None else self._format_code()

    def close(self) -> None:
        """Close the widget and free its cache. `model` and `code` stay available."""
        if self._session is not None:
            self._session = None
            del self._panels, self._fill_panel, self._data, self._fixed_options, self._caller_namespace
            close_parts([self])
        super().close()

    def _format_snapshot(self) -> dict[str, str]:
        """The current panel as static HTML and as text, by MIME type."""
        name = self._get_panel_name()
        parts = [f"<b>{name}</b>", self.panel_labels[name].value, self.galleries[name].format_images()]
        parts += [self.warning_label.value, self.code_label.value]
        html = f'<div class="{self._snapshot_class}">{"".join(parts)}</div>'
        return {"text/html": html, "text/plain": f"ttcov_nb explorer, at its {name} panel: {self._shown_code}"}

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return super()._repr_mimebundle_(**options) | self._format_snapshot()

    def _ipython_display_(self) -> None:
        """Display the widget, and a static copy of its panel for a notebook that is exported or has no kernel.

        The copy is an output of its own, so that updating it does not rebuild the widget, which hides it.
        """
        if self._session is not None:
            IPython.display.display(super()._repr_mimebundle_() | {"text/plain": ""}, raw=True)
        self._snapshots.append(IPython.display.display(self._format_snapshot(), raw=True, display_id=True))

    # Construction

    def _create_controls(self) -> None:
        self._sliders = [create_slider(minimum) for minimum in (1, 1, 0)]
        self._inputs = [widgets.IntText(layout={"width": "60px"}) for _ in self._sliders]
        self.j_slider, self.k_slider, self.iteration_slider = self._sliders
        self.j_input, self.k_input, self.iteration_input = self._inputs
        can_run_prls = self._get_session().can_hold_out or self._prls_penalty is not None
        methods = [method for method in METHODS if method != "prls" or can_run_prls]
        self.method_dropdown = widgets.Dropdown(options=methods, layout={"width": "130px"})
        mode_names = [" x ".join(map(str, to_name_tuple(mode))) for mode in self._modes]
        self.middle_mode_dropdown = create_dropdown(mode_names, len(self._modes) // 2)
        self.best_ranks_button = widgets.Button(description="Best ranks", tooltip="Search ranks on held-out samples")
        self.cross_check_button = widgets.Button(description="Cross-check", tooltip="Refit to subsets of the samples")
        self.point_dropdowns: dict[Hashable, Any] = {
            dim: create_dropdown(self._grid.get_label_texts(dim), index)
            for dim, index in self._last_valid_point.items()
        }
        dim_names = [str(dim) for dim in self._dims]
        map_dims = self._grid.select_map_dims()
        horizontal_index = self._dims.index(map_dims[1]) if len(map_dims) == 2 else len(dim_names)
        self.map_dropdowns = [
            create_dropdown(dim_names, self._dims.index(map_dims[0])),
            create_dropdown([*dim_names, "its coordinates"], horizontal_index),
        ]

        session = self._get_session()
        self._fill_panel = FillPanel(session.fill, session.sample_count)
        self.time_slider = self._fill_panel.time_slider
        self.validate_button = self._fill_panel.validate_button
        diagnostics = self.model.diagnostics
        can_fill = (diagnostics.n_gaps or diagnostics.n_empty) and session.has_one_sample_dim
        self._panel_names = (*PANELS, "Fill") if can_fill else PANELS

        self.status_label = widgets.HTML()
        self.warning_label = widgets.HTML()
        self.code_label = widgets.HTML()
        self.panel_labels = {name: widgets.HTML() for name in self._panel_names}
        self.galleries = {name: Gallery(name) for name in self._panel_names}
        self.tabs = widgets.Tab()
        self._snapshot_class = f"ttcov-snapshot-{self.tabs.model_id}"

    def _arrange_controls(self) -> list[Any]:
        """Every control gets a parent, so that `close` finds it. Those that do not apply are hidden."""
        map_row = create_row(list(map(add_label, ("map", "against"), self.map_dropdowns, strict=True)))
        view_row = create_row([*(add_label(str(dim), box) for dim, box in self.point_dropdowns.items()), map_row])
        page_controls = dict.fromkeys(MAP_PANELS, (view_row,)) | {"Fill": (view_row, self._fill_panel.row)}
        self.tabs.children = [
            widgets.VBox([*page_controls.get(name, ()), self.panel_labels[name], self.galleries[name]])
            for name in self._panel_names
        ]
        self.tabs.titles = self._panel_names
        self.tabs.selected_index = 0

        slider_row = create_row(
            list(map(add_label, ("J", "K", "iterations"), self._sliders, self._inputs, strict=True))
        )
        middle_mode_row = add_label("middle mode", self.middle_mode_dropdown)
        buttons = [self.best_ranks_button, self.cross_check_button]
        fit_row = create_row([add_label("method", self.method_dropdown), middle_mode_row, *buttons, self.status_label])
        map_row.layout.display = None if len(self._dims) > 1 else "none"
        middle_mode_row.layout.display = None if len(self._modes) == 3 else "none"

        style = widgets.HTML(f"<style>.{self._snapshot_class} {{ display: none }}</style>")
        hidden = widgets.Box([style] if "Fill" in self._panel_names else [style, self._fill_panel.row])
        hidden.layout.display = "none"
        return [slider_row, fit_row, self.tabs, self.warning_label, self.code_label, hidden]

    def _connect_controls(self) -> None:
        for control in (*self._sliders, *self._inputs, self.method_dropdown, self.middle_mode_dropdown):
            control.observe(self._handle_setting_change, "value")
        for control in (*self.point_dropdowns.values(), *self.map_dropdowns, self.time_slider):
            control.observe(self._handle_view_change, "value")
        self.tabs.observe(self._handle_view_change, "selected_index")
        self.best_ranks_button.on_click(self._handle_best_ranks)
        self.cross_check_button.on_click(self._handle_cross_check)
        self.validate_button.on_click(self._handle_validation)
        for name in self.galleries.keys() & {"Correlation", "Fill"}:
            self.galleries[name].on_click(self._handle_map_click)

    # Events

    def _handle_setting_change(self, change: Any) -> None:
        if self._is_ignoring_controls:
            return
        settings = self._settings
        if change.owner is self.middle_mode_dropdown:
            first, last = (mode for index, mode in enumerate(self._modes) if index != change.new)
            settings = replace(settings, dims=(first, self._modes[change.new], last), ranks="auto")
        elif change.owner is self.method_dropdown:
            settings = replace(
                settings, method=change.new, penalty=self._prls_penalty if change.new == "prls" else None
            )
        elif change.owner in (self.iteration_slider, self.iteration_input):
            settings = replace(settings, n_iter=change.new)
        elif change.owner in (self.j_slider, self.j_input):
            settings = replace(settings, ranks=(change.new, self.ranks[1]))
        else:
            settings = replace(settings, ranks=(self.ranks[0], change.new))
        self._apply_settings(settings)

    def _handle_best_ranks(self, _: Any) -> None:
        """Search the ranks, and take the best pair that has been scored, by the search or by the user."""
        with self._report_status("The search failed"):
            self._fit(replace(self._settings, ranks="auto"))
            scores = self._result.scores
            best_ranks = max(scores, key=scores.__getitem__, default=self.ranks)
            if best_ranks != self.ranks:
                self._fit(replace(self._settings, ranks=best_ranks))
            self._show_fit()
        if not self.status_label.value and (notice := self._result.describe_search_limit()):
            self.status_label.value = format_paragraph(notice, "hint")

    def _handle_validation(self, _: Any) -> None:
        with self._report_status("The validation failed"):
            self._fill_panel.validate()
            self._show_panel()

    def _handle_view_change(self, _: Any) -> None:
        if self._is_ignoring_controls:
            return
        with self._report_status():
            self._show_panel()

    def _handle_cross_check(self, _: Any) -> None:
        with self._report_status("The cross-check failed"):
            self._panels.cross_check(self._get_panel_name())
            self._show_panel()

    def _handle_map_click(self, ax: Axes, pixel: Array) -> None:
        name = self._get_panel_name()
        if name == "Fill" and ax is self.galleries[name].axes[-1]:  # the series
            return
        view = self._create_view(self._last_valid_point)
        cell = find_nearest_cell(view, ax, pixel)
        if not self._grid.support[cell]:
            self.panel_labels[name].value = self._format_invalid_cell(view._replace(cell=cell))
            return
        with self._ignore_controls():
            for dim, index in zip(self._grid.dims, cell):
                self.point_dropdowns[dim].value = index
        with self._report_status():
            self._show_panel()

    @contextmanager
    def _ignore_controls(self) -> Iterator[None]:
        """Set the controls' values without triggering a fit or a redraw."""
        self._is_ignoring_controls = True
        try:
            yield
        finally:
            self._is_ignoring_controls = False

    @contextmanager
    def _report_status(self, error_prefix: str = "The update failed") -> Iterator[None]:
        """Show that work is in progress. If it fails or is interrupted, say so and restore the controls."""
        self._get_session()
        self.status_label.value = "⏳ working…"
        try:
            yield
        except KeyboardInterrupt:
            self._show_settings()
            self.status_label.value = format_paragraph("Stopped. The controls show the last completed fit.", "warning")
            raise
        except Exception as error:
            self._show_settings()
            self.status_label.value = format_paragraph(f"{error_prefix}: {error}", "error")
        else:
            self.status_label.value = ""

    # Fitting

    def _get_session(self) -> FitSession:
        if self._session is None:
            raise RuntimeError("this explorer is closed")
        return self._session

    def _fit(self, settings: FitSettings, progress: bool = False) -> None:
        """Fit with ``settings``. The explorer's state changes only once that has succeeded."""
        session = self._session
        if session is None or session.dims != settings.dims:
            session = FitSession(self._data, settings.dims, self._fixed_options)
        result = session.fit(settings, progress)
        self._panels = FitPanels(result, self._data)
        self._result = result
        self._grid = result.grid
        self._settings = result.settings
        self._session = session

    def _apply_settings(self, settings: FitSettings) -> None:
        with self._report_status("The fit failed, so the previous one is shown"):
            if settings != self._settings:
                self._fit(settings)
            self._show_fit()

    # Display

    def _show_fit(self) -> None:
        self._show_settings()
        self._show_panel()
        self._panels.precompute()

    def _format_code(self) -> str:
        return format_fit_call(self._data, self._fixed_options, self._settings, self._caller_namespace)

    def _show_settings(self) -> None:
        """Set the controls, the line of code and the warnings to those of the current fit."""
        settings = self._settings
        p, _, r = self._get_session().shape
        is_unranked = settings.method in UNRANKED_METHODS
        with self._ignore_controls():
            self.method_dropdown.value = settings.method
            self.middle_mode_dropdown.value = self._modes.index(settings.dims[len(self._modes) // 2])
            self.iteration_slider.max = max(_ITERATION_SLIDER_MAX, settings.n_iter)
            self.iteration_slider.value = settings.n_iter
            self.iteration_slider.disabled = settings.method not in _ITERATIVE_METHODS
            self.best_ranks_button.disabled = is_unranked
            for slider, rank, max_rank in zip((self.j_slider, self.k_slider), self.ranks, (p * p, r * r)):
                slider.max = min(max_rank, (rank // _RANK_SLIDER_STEP + 1) * _RANK_SLIDER_STEP)
                slider.value = rank
                slider.disabled = is_unranked
            for slider, text_box in zip(self._sliders, self._inputs):
                text_box.value = slider.value
                text_box.disabled = slider.disabled
        self._shown_code = self._format_code()
        warnings = self.model.diagnostics.warnings
        self.warning_label.value = "".join(format_paragraph(f"⚠ {warning}", "warning") for warning in warnings)

    def _get_panel_name(self) -> str:
        return self._panel_names[self.tabs.selected_index or 0]

    def _create_view(self, point: dict[Hashable, int]) -> MapView:
        map_dims = dict.fromkeys(self._dims[box.value] for box in self.map_dropdowns if box.value < len(self._dims))
        return MapView(self._grid, tuple(point[dim] for dim in self._grid.dims), tuple(map_dims))

    def _format_invalid_cell(self, view: MapView) -> str:
        problem = "has no data" if np.isnan(self._grid.variance[view.cell]) else "is constant"
        text = f"The cell at {view.format_labels(self._grid.dims)} {problem}, so the maps keep the previous point."
        return format_paragraph(text, "warning")

    def _show_panel(self) -> None:
        """Draw the selected panel. A correlation map or a series needs a cell that varies, or keeps the last one."""
        name = self._get_panel_name()
        point = {dim: dropdown.value for dim, dropdown in self.point_dropdowns.items()}
        view = self._create_view(point)
        notice = ""
        if self._grid.support[view.cell]:
            self._last_valid_point = point
        elif name in ("Correlation", "Fill"):
            notice = self._format_invalid_cell(view)
            view = self._create_view(self._last_valid_point)

        code = self._shown_code
        if name == "Fill":
            code = format_fill_call(self._data, self._fixed_options, self._modes, self._caller_namespace)
        self.code_label.value = format_paragraph(code, "code")
        self.cross_check_button.disabled = not self._panels.can_cross_check(name)
        label = self.panel_labels[name]
        gallery = self.galleries[name]
        try:
            if name == "Fill":
                content = self._fill_panel.create_content(self._last_valid_point, view.dims)
            else:
                content = self._panels.create_content(name, view)
            label.value = notice or content.html
            gallery.show(content.drawings)
        except KeyboardInterrupt:  # The images may be those of an earlier fit.
            label.value = format_paragraph("Drawing was stopped. Open this panel again to draw it.", "hint")
            gallery.show([])
            raise
        except Exception as error:
            label.value = format_paragraph(str(error), "error")
            gallery.show([])
        for handle in filter(None, self._snapshots):  # Outside IPython, there is no handle.
            handle.update(self._format_snapshot(), raw=True)
