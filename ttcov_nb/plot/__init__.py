"""Plots of a model on matplotlib axes. The explorer shows the same drawings."""

from functools import partial
from typing import Any

from matplotlib.axes import Axes

from ..model import Model
from . import decomposition, maps, ranks, trust, verdict
from .grid import Grid
from .sample_statistics import SampleStatistics
from .style import LABEL_STYLE, draw_message, draw_on_axes


class ModelPlots:
    """The methods of ``model.plot``. Each draws on ``ax``, or on a new figure, and returns the list of axes.

    Parameters that several methods share:

    data : array, DataArray, Dataset or DataFrame, optional
        The samples that the model was fitted to. Their own statistics are drawn too, without the samples at the
        indices ``diagnostics.outliers``.
    dims : str or tuple, optional
        The vertical and horizontal dims of a map, by default the two longest; or a single dim. A single dim with
        latitude and longitude coordinates is drawn as points.
    point : dict or tuple, optional
        The cell that a map passes through. A dict may omit dims. The default is a cell with data near the center.
    ax : Axes or sequence of Axes, optional
        A complex field takes two axes, for its magnitude and its phase.
    """

    def __init__(self, model: Model) -> None:
        self._grid = Grid(model)

    def _compute_sample_statistics(self, data: Any) -> SampleStatistics | None:
        if data is None:
            return None
        values = self._grid.read_samples(data)
        return SampleStatistics(self._grid, values, self._grid.get_sample_metadata(len(values)))

    def trust(self, data: Any = None, ax: Any = None) -> list[Axes]:
        """Plot each term's share of the variance and the held-out distances, which take refits, on two axes.

        With ``data``, two more axes between those compare the variances and the EOFs with the sample's. A verdict
        from the held-out checks becomes the figure's title, unless it has one. With ``data`` it includes large gaps.
        """
        drawings = [trust.create_share_plot(self._grid)]
        sample = self._compute_sample_statistics(data)
        if sample is not None:
            drawings += trust.create_comparison_plots(self._grid, sample)
        try:
            distances = verdict.compute_held_out_distances(self._grid)
            drawings.append(trust.create_distance_plot(self._grid, distances))
        except ValueError as error:  # A loaded model has no samples to refit.
            distances = None
            drawings.append(partial(draw_message, str(error)))
        axes = draw_on_axes(drawings, ax)
        figure = axes[0].figure
        if not figure.get_suptitle():
            text, _ = verdict.check_fit(self._grid, distances, verdict.measure_gap_coverage(self._grid, sample))
            figure.suptitle(text, weight="bold", wrap=True, **LABEL_STYLE)
        return axes

    def spectra(self, ax: Any = None) -> list[Axes]:
        """Plot both singular spectra, with the noise level and the kept components, on two axes."""
        return draw_on_axes(decomposition.create_spectrum_plots(self._grid), ax)

    def scores(self, ax: Any = None) -> list[Axes]:
        """Plot the held-out gains over the ranks, for a fit that searched them, on two axes."""
        diagnostics = self._grid.model.diagnostics
        return draw_on_axes(ranks.create_rank_plots(diagnostics.screen, diagnostics.scores, diagnostics.ranks), ax)

    def convergence(self, ax: Any = None) -> list[Axes]:
        """Plot the change of the fit in each iteration."""
        return draw_on_axes(decomposition.create_convergence_plots(self._grid.model), ax)

    def factors(self, ax: Any = None) -> list[Axes]:
        """Plot the strongest factors of each mode as heat maps, on three axes."""
        return draw_on_axes(decomposition.create_factor_plots(self._grid), ax)

    def correlation(self, point: Any = None, data: Any = None, dims: Any = None, ax: Any = None) -> list[Axes]:
        """Plot a one-point correlation map; with ``data``, the sample's and then the model's, on two axes."""
        view = self._grid.create_view(point, dims)
        return draw_on_axes(maps.create_correlation_maps(view, self._compute_sample_statistics(data)), ax)

    def variance(self, point: Any = None, data: Any = None, dims: Any = None, ax: Any = None) -> list[Axes]:
        """Plot a variance map; with ``data``, the sample's and then the model's, on two axes."""
        view = self._grid.create_view(point, dims)
        return draw_on_axes(maps.create_variance_maps(view, self._compute_sample_statistics(data)), ax)

    def eofs(self, k: int = 3, point: Any = None, weights: Any = None, dims: Any = None, ax: Any = None) -> list[Axes]:
        """Plot maps of the first ``k`` EOFs, on ``k`` axes. ``weights`` is as in `Model.eofs`."""
        view = self._grid.create_view(point, dims)
        return draw_on_axes(maps.create_eof_maps(view, maps.compute_eofs(self._grid, k, weights)), ax)
