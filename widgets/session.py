"""The explorer's fits, and the cache that they share."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ttcov_nb.estimation.metadata import create_metadata
from ttcov_nb.fitter import Fitter
from ttcov_nb.labeled.prepare import prepare_samples
from ttcov_nb.model import Model
from ttcov_nb.plot.grid import Grid
from ttcov_nb.plot.sample_statistics import SampleStatistics
from ttcov_nb.runtime import Array, Ranks

UNRANKED_METHODS = ("kronecker", "prls")
PER_SAMPLE_OPTIONS = ("groups", "sample_weight", "classes")


@dataclass(frozen=True)
class FitSettings:
    """The options of ``fit`` that the controls change. ``ranks`` is a pair, or a rule that selects one."""

    dims: tuple[Any, ...]
    method: str
    ranks: Any
    n_iter: int
    penalty: Any = None


@dataclass(frozen=True)
class FitResult:
    """A model, and what is known of its method from the fits so far.

    Attributes
    ----------
    settings : FitSettings
        They reproduce the model, with any rank rule replaced by the ranks that it selected.
    screen : ndarray or None
        ``diagnostics.screen`` of this method's latest rank search; None if there was none.
    scores : mapping
        The held-out score of every rank pair that was scored with this method and ``n_iter``.
    """

    model: Model
    grid: Grid
    settings: FitSettings
    sample: SampleStatistics
    screen: Array | None
    scores: Mapping[Ranks, float]


class FitSession:
    """Fits of one DataArray or Dataset with one order of ``dims``, which share all rank-independent work.

    ``fixed_options`` holds the options of ``fit`` that no control changes.
    """

    def __init__(self, data: Any, dims: tuple[Any, ...], fixed_options: Mapping[str, Any]) -> None:
        self.dims = dims
        per_sample_options = {name: fixed_options[name] for name in PER_SAMPLE_OPTIONS}
        self._values, layout, per_sample_values = prepare_samples(
            data, dims, fixed_options["sample_dim"], fixed_options["variables"], per_sample_options
        )
        self.shape = layout.shape
        center = fixed_options["center"]
        self._fitter = Fitter(self._values, layout, center, fixed_options["robust"], **per_sample_values)
        self._metadata = create_metadata(len(self._values), bool(center), **per_sample_values)
        self._fit_cache: dict[Any, Any] = {}
        self._statistics_by_outliers: dict[tuple[int, ...], SampleStatistics] = {}
        self._screen_by_method: dict[str, Array] = {}
        self._scores_by_method_and_n_iter: dict[tuple[str, int], dict[Ranks, float]] = {}

    def fit(self, settings: FitSettings, progress: bool = False) -> FitResult:
        method = settings.method
        model = self._fitter.fit(settings.ranks, method, settings.n_iter, settings.penalty, progress, self._fit_cache)
        diagnostics = model.diagnostics
        grid = Grid(model)

        outliers = tuple(diagnostics.outliers)
        if outliers not in self._statistics_by_outliers:
            self._statistics_by_outliers[outliers] = SampleStatistics(grid, self._values, self._metadata)
        sample = self._statistics_by_outliers[outliers]

        is_search = settings.ranks == "auto" and settings.penalty is None
        if is_search or diagnostics.screen.size > 1:
            self._screen_by_method[method] = diagnostics.screen
        screen = self._screen_by_method.get(method)
        scores = self._scores_by_method_and_n_iter.setdefault((method, settings.n_iter), {})
        scores.update(diagnostics.scores)

        if method not in UNRANKED_METHODS:
            settings = replace(settings, ranks=model.ranks, penalty=None)
        return FitResult(model, grid, settings, sample, screen, dict(scores))
