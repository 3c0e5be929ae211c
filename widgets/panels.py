"""What each of the explorer's panels shows of a fit."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ttcov_nb.diagnostics.summary import format_html
from ttcov_nb.eofs import EOFs
from ttcov_nb.linalg.krylov import ConvergenceError
from ttcov_nb.plot import decomposition, maps, ranks, trust, verdict
from ttcov_nb.plot.grid import MapView
from ttcov_nb.plot.style import Drawing

from .markup import TextStyle, format_paragraph
from .session import UNRANKED_METHODS, FitResult

MAP_PANELS = ("Correlation", "Variance", "EOFs")
PANELS = ("Trust", "Spectra", "Ranks", "Convergence", "Factors", *MAP_PANELS, "Summary")

_EOF_COUNT = 3
_MIN_SAMPLES_TO_HALVE = 4
_VERDICT_STYLES: dict[bool | None, TextStyle] = {True: "success", False: "warning", None: "hint"}


class PanelContent(NamedTuple):
    """A panel's text, and the drawings below it."""

    html: str
    drawings: Sequence[Drawing]


class FitPanels:
    """The panels of one fit of ``data``. Whatever does not depend on the map view is computed once.

    Only `cross_check` refits.
    """

    def __init__(self, result: FitResult, data: Any) -> None:
        self._result = result
        self._grid = result.grid
        self._model = result.model
        self._data = data
        self._distances: verdict.HeldOutDistances | None = None
        self._gap_coverage = np.nan
        self._measures: dict[str, str] | None = None

    @cached_property
    def _trust_plots(self) -> list[Drawing]:
        return [trust.create_share_plot(self._grid), *trust.create_comparison_plots(self._grid, self._result.sample)]

    @cached_property
    def _spectrum_plots(self) -> list[Drawing]:
        return decomposition.create_spectrum_plots(self._grid)

    @cached_property
    def _factor_plots(self) -> list[Drawing]:
        return decomposition.create_factor_plots(self._grid)

    @cached_property
    def _eofs(self) -> EOFs:
        return maps.compute_eofs(self._grid, _EOF_COUNT)

    def precompute(self) -> None:
        """Compute the expensive parts of all the panels, so that a change of panel only has to draw."""
        for attribute in ("_trust_plots", "_spectrum_plots", "_factor_plots", "_eofs"):
            # A failure recurs, and is reported, when its panel is opened.
            with suppress(ValueError, MemoryError, ConvergenceError):
                getattr(self, attribute)

    def can_cross_check(self, name: str) -> bool:
        """Whether the panel ``name`` has content that `cross_check` has yet to compute."""
        if name == "Trust":
            return not np.isnan(self._model.diagnostics.held_out_coverage) and self._distances is None
        return name == "Summary" and self._measures is None

    def cross_check(self, name: str) -> None:
        """Compute the content of the panel ``name`` that takes refits."""
        if name == "Trust":
            self._gap_coverage = verdict.measure_gap_coverage(self._grid, self._result.sample)
            self._distances = verdict.compute_held_out_distances(self._grid)
        elif name == "Summary":
            self._measures = self._compute_measures()

    def create_content(self, name: str, view: MapView) -> PanelContent:
        match name:
            case "Trust":
                return self._create_trust_content()
            case "Spectra":
                return PanelContent("", self._spectrum_plots)
            case "Ranks":
                return self._create_rank_content()
            case "Convergence":
                return PanelContent("", decomposition.create_convergence_plots(self._model))
            case "Factors":
                return PanelContent("", self._factor_plots)
            case "Correlation":
                hint = format_paragraph("Click a map to move the point.", "hint")
                return PanelContent(hint, maps.create_correlation_maps(view, self._result.sample))
            case "Variance":
                return PanelContent("", maps.create_variance_maps(view, self._result.sample))
            case "EOFs":
                return PanelContent("", maps.create_eof_maps(view, self._eofs))
            case "Summary":
                return self._create_summary_content()
        raise ValueError(f"name must be one of {PANELS}, got {name!r}")

    def _create_trust_content(self) -> PanelContent:
        text, passed = verdict.check_fit(self._grid, self._distances, self._gap_coverage)
        html = f"<b>{format_paragraph(text, _VERDICT_STYLES[passed])}</b>"
        outliers = self._model.diagnostics.outliers
        if len(outliers):
            html += format_paragraph(f"{trust.format_outliers(outliers)}. The sample statistics omit outliers.", "hint")
        if self.can_cross_check("Trust"):
            html += format_paragraph(
                "Press Cross-check to test the whole grid and large gaps, which takes refits.", "hint"
            )
        if self._distances is None:
            return PanelContent(html, self._trust_plots)
        return PanelContent(html, [*self._trust_plots, trust.create_distance_plot(self._grid, self._distances)])

    def _create_rank_content(self) -> PanelContent:
        result = self._result
        method = result.settings.method
        if method in UNRANKED_METHODS:
            return PanelContent(format_paragraph(f"method={method!r} takes no ranks, so it searches none.", "hint"), [])
        if result.screen is None:
            return PanelContent(format_paragraph("Press Best ranks to search the ranks of this method.", "hint"), [])
        if result.screen.size < 2:
            hint = "There is nothing to search: that takes at least two modes, and enough samples to hold out."
            return PanelContent(format_paragraph(hint, "hint"), [])
        if method == "regularized":
            hint = "Move J and K to score another pair."
        else:
            hint = f"method={method!r} scores only the pair that Best ranks selects."
        hint += " Scores come from held-out samples, and higher is better. The colors are a quick estimate. "
        hint += result.describe_search_limit()
        drawings = ranks.create_rank_plots(result.screen, result.scores, self._model.ranks)
        return PanelContent(format_paragraph(hint, "hint"), drawings)

    def _create_summary_content(self) -> PanelContent:
        html = self._model._repr_html_()
        if self._measures is None:
            hint = "Press Cross-check for the sampling error, the effective dimensions and the smallest eigenvalue."
            return PanelContent(html + format_paragraph(hint, "hint"), [])
        return PanelContent(html + format_html(self._measures, title="Cross-check"), [])

    def _compute_measures(self) -> dict[str, str]:
        """Compute the rows of the summary that take refits or iterative solves."""
        diagnostics = self._model.diagnostics
        dimensions = [
            f"{self._grid.format_mode(mode)}: {dimension:.1f}"
            for mode, dimension in enumerate(diagnostics.effective_dimensions)
            if self._grid.modes[mode]
        ]
        measures = {"effective dimensions": "; ".join(dimensions)}
        measures["smallest eigenvalue"] = f"{diagnostics.smallest_eigenvalue:.3g}"
        if diagnostics.smallest_eigenvalue <= 0:
            measures["positive definite"] = "no, so the model cannot solve, score, impute or sample"
        if diagnostics.n_samples >= _MIN_SAMPLES_TO_HALVE:
            measures["sampling error"] = f"{self._model.sampling_error(self._data):.0%} in the Frobenius norm"
        else:
            measures["sampling error"] = f"unknown, with n_samples={diagnostics.n_samples}"
        return measures
