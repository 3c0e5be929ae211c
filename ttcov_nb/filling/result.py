"""A filled record, in the type, labels and units of its input."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from math import prod
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..config import DEFAULT_CONFIG, Config
from ..data.samples import Samples, is_dask_array
from ..diagnostics.fit_warnings import warn_of_exclusions
from ..diagnostics.summary import format_text
from ..estimation.default.advice import describe_exclusions
from ..fitter import Fitter
from ..labeled.array_layout import Quantity
from ..labeled.record import Record
from ..labeled.schema import Schema
from ..model import Model
from ..runtime.blas import limit_blas_threads
from ..runtime.memory import require_memory
from ..runtime.progress import report_progress, show_progress
from ..runtime.threads import map_parallel
from ..validation import check_count
from .array_fill import ArrayFill
from .validation import compare_with_baselines, select_hidden_values
lazy from ..plot.fill import plot_fill


class FillResult:
    """What `fill` returns. Each output has the input's type, labels and order, and is lazy if that is dask-backed.

    Observed values are returned as they are. A cell with fewer than two observations keeps its gaps as NaN.
    """

    def __init__(
        self, record: Record, transform: str | None, seed: int, progress: bool, config: Config = DEFAULT_CONFIG
    ) -> None:
        self._record = record
        self._transform = transform
        self._seed = check_count(seed, "seed", 0)
        self._progress = progress
        self._config = config
        with self._enter_context():
            self._fill = ArrayFill(record.values, record, record.times, transform, self._seed, config)
        exclusions = self._fill.filler.exclusions
        time_indices, cells = exclusions.extreme_values.T
        exclusions = exclusions._replace(
            outlier_indices=record.order[exclusions.outlier_indices],
            extreme_values=np.column_stack([record.order[time_indices], cells]),
        )
        consequence = "Their values are returned unchanged, and their gaps are filled from other times alone."
        warn_of_exclusions(describe_exclusions(exclusions, record.layout.format_cell, consequence, record.format_time))

    @contextmanager
    def _enter_context(self) -> Iterator[None]:
        with limit_blas_threads(), show_progress(self._progress):
            yield

    def __repr__(self) -> str:
        time_count = len(self._record.times)
        model = self._fill.filler.model
        gap_counts = time_count - self._fill.observed_counts
        filled_count = gap_counts[~np.isnan(model.means[0])].sum()
        unfilled_count = gap_counts.sum() - filled_count - time_count * self._record.layout.padding_count
        lines = {**self._record.layout.describe(), "times": f"{time_count:,}"}
        lines["values"] = (
            f"{self._fill.observed_counts.sum():,} observed, {filled_count:,} filled, "
            f"{unfilled_count:,} left missing in cells with too little data"
        )
        lines["persistence"] = (
            f"lag-1 autocorrelation {model.autocorrelations[0]:.2f} at the largest scales, "
            f"{model.autocorrelations[-1]:.2f} at the smallest"
        )
        if self._transform is not None:
            lines["transform"] = self._transform
        lines["outputs"] = "filled, std, is_filled, interval(), sample(), validate(), to_dataset(), plot(), model"
        return format_text(lines, "FillResult")

    @cached_property
    def filled(self) -> Any:
        """The record, with the conditional mean at each gap, clipped to its bounds."""
        with self._enter_context():
            return self._record.wrap(self._fill.compute_filled(), Quantity.DATA)

    @cached_property
    def std(self) -> Any:
        """The standard deviation of each filled value's error, and 0 at observed values; computed on request."""
        with self._enter_context():
            return self._record.wrap(self._fill.compute_std(), Quantity.SPREAD)

    @cached_property
    def is_filled(self) -> Any:
        """True at the gaps that were filled."""
        return self._record.wrap(self._fill.compute_is_filled(), Quantity.RATIO)

    @cached_property
    def model(self) -> Model:
        """The default fit to the record in the order of time, after any transform. It is computed when first read."""
        layout = self._record.layout
        if self._transform is not None and isinstance(layout, Schema):
            layout = replace(layout, variables={name: {} for name in layout.variables})
        return Fitter(self._fill.filler.values, layout, config=self._config).fit(progress=self._progress)

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The lower and upper ends of each value's central interval. They are asymmetric under a transform.

        Parameters
        ----------
        level : float
            The probability that the interval holds the true value.
        """
        if not isinstance(level, Real) or not 0 < float(level) < 1:
            raise ValueError(f"level must be a probability between 0 and 1, such as 0.95; got {level!r}")
        with self._enter_context():
            lower, upper = self._fill.compute_interval(level)
        return self._record.wrap(lower, Quantity.DATA), self._record.wrap(upper, Quantity.DATA)

    def sample(self, n: int = 1, seed: Any = None) -> Any:
        """Draws of the whole record, along a new first axis, dim or index level named ``"sample"``.

        Their errors correlate in space and time, so the spread of any mean over the draws is the error of that mean.

        Parameters
        ----------
        n : int
        seed : int or numpy.random.Generator, optional
        """
        draw_count = check_count(n, "n", 1)
        if not is_dask_array(self._record.values):
            require_memory(
                2 * draw_count * self._record.values.size, f"n={draw_count:,} draws", "Draw fewer at a time."
            )
        seeds = np.random.default_rng(seed).integers(2**63, size=draw_count).tolist()
        draws = []
        with self._enter_context():
            for draw in map_parallel(self._fill.draw_record, seeds):
                draws.append(draw)
                report_progress("Drawing", len(draws) / draw_count)
        return self._record.wrap_draws(np.stack(draws))

    def validate(self) -> pd.DataFrame:
        """Hide a tenth of the observed values under the gaps of other times, fill again, and compare.

        A record that is too large for memory is tested on its first part.

        Returns
        -------
        DataFrame
            A row for the fill, for each cell's mean and for linear interpolation in time; for several variables, of
            each one. ``rms_error`` is in the data's units, and ``relative_error`` in the cells' standard deviations.
            ``coverage`` is the fraction of the ``n_hidden`` values that lie inside their 95% interval.
        """
        record = self._record
        time_count = max(
            self._config.min_subset_samples, self._config.max_materialized_values // prod(record.layout.shape)
        )
        times = record.times[:time_count]
        with self._enter_context():
            truth = Samples.from_array(record.values[:time_count], config=self._config).to_array()
            is_hidden = select_hidden_values(~np.isnan(truth), np.random.default_rng(self._seed))
            fill = ArrayFill(
                np.where(is_hidden, np.nan, truth), record, times, self._transform, self._seed, self._config
            )
            prediction = (fill.compute_filled(), fill.compute_is_covered(truth))
            return compare_with_baselines(truth, is_hidden, times, prediction, record.variable_masks)

    def to_dataset(self) -> xr.Dataset:
        """Each filled variable NAME with the CF ancillary variables ``NAME_standard_error`` and ``NAME_flag``."""
        return self._record.create_dataset(self.filled, self.std, self.is_filled)

    def plot(self, time: Any = None, point: Any = None, dims: Any = None, ax: Any = None) -> list[Any]:
        """Draw maps of the input, the fill and its `std`; for stations, one station's series with its 95% band.

        Parameters
        ----------
        time : label, optional
            The nearest time is shown; an index if the times have no labels. By default, a time with many gaps.
        point, dims, ax : optional
            As for `Model.plot`. ``point`` selects the station, or the slice along the dims that a map omits.

        Returns
        -------
        list of matplotlib.axes.Axes
        """
        return plot_fill(self, time, point, dims, ax)
