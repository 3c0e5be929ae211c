"""The explorer's fits, and the cache that they share."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ttcov_nb.config import DEFAULT_CONFIG
from ttcov_nb.data.samples import Samples
from ttcov_nb.decomposition.rank_rules import select_best_truncation
from ttcov_nb.estimation.metadata import create_metadata
from ttcov_nb.estimation.splitting import split_folds
from ttcov_nb.filling.result import FillResult
from ttcov_nb.fitter import Fitter
from ttcov_nb.labeled.prepare import PreparedSamples, prepare_samples
from ttcov_nb.labeled.record import Record
from ttcov_nb.labeled.schema import Schema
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

    def describe_search_limit(self) -> str:
        """A sentence if the search's best estimate lies at ranks that it could not exceed, and otherwise nothing."""
        if self.screen is None or self.screen.size < 2:
            return ""
        limits = np.array(self.screen.shape)
        p, _, r = self.model._layout.shape
        if not np.any((select_best_truncation(self.screen) == limits) & (limits < (p * p, r * r))):
            return ""
        return f"The search ended at its limit, ranks {self.screen.shape}. Higher ones may score better: type them."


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
        self._data = data
        self._layout = layout
        self.shape = layout.shape
        self.sample_count = len(self._values)
        self.has_one_sample_dim = isinstance(layout, Schema) and len(layout.sample_dims) == 1
        center = fixed_options["center"]
        self._fitter = Fitter(self._values, layout, center, fixed_options["robust"], **per_sample_values)
        self._metadata = create_metadata(len(self._values), bool(center), **per_sample_values)
        self.can_hold_out = bool(split_folds(np.arange(len(self._values)), self._metadata, DEFAULT_CONFIG))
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

    def fill(self) -> FillResult:
        """Fill the record. A dask array is loaded if it fits, since each view of a lazy result would solve again."""
        samples = Samples.from_array(self._values)
        values = samples.load().source if samples.is_materializable else self._values
        return FillResult(Record.from_samples(self._data, PreparedSamples(values, self._layout, {})), None, 0, False)
