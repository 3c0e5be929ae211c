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
from scipy.special import ndtri

from ..config import DEFAULT_CONFIG, Config
from ..data.samples import Samples, is_dask_array
from ..data.statistics import CellStatistics, SampleMetadata
from ..diagnostics.fit_warnings import warn_of_exclusions
from ..diagnostics.summary import format_text
from ..estimation.default.advice import describe_exclusions
from ..labeled.array_layout import Quantity
from ..labeled.record import Record
from ..labeled.schema import Schema
from ..linalg.elementwise import square_magnitude
from ..model import Model
from ..runtime import Array
from ..runtime.blas import limit_blas_threads
from ..runtime.memory import require_memory
from ..runtime.progress import report_progress, show_progress
from ..runtime.threads import map_parallel
from ..validation import check_count
from .filler import fit_record
from .transforms import Transform, get_transform
from .validation import compare_with_baselines, select_hidden_values
lazy from ..plot.fill import plot_fill


class _Fill:
    """A record's fill in data units, on arrays (n, p, q, r) in the order of time. Each part is computed on request."""

    def __init__(
        self, values: Any, record: Record, times: Array, transform_name: str | None, seed: int, config: Config
    ) -> None:
        self.values = values
        self._seed = seed
        samples = Samples.from_array(values, config=config)
        minimum = CellStatistics.from_samples(samples, SampleMetadata.create_uniform(len(samples), True)).minimum[
            ..., 0
        ]
        self._is_complex = samples.is_complex
        self._bounds = record.get_bounds(minimum)
        self._transform: Transform | None = None
        if transform_name is not None:
            self._transform = get_transform(transform_name, minimum.min(), samples.is_complex)
            values = self._transform.forward(values)
        self.filler, self.finish_fit = fit_record(values, times, seed, config)
        self._means = self.filler.compute_means()

    @cached_property
    def _variances(self) -> Any:
        return self.filler.compute_variances(self._seed)

    @cached_property
    def _moments(self) -> tuple[Any, Any]:
        assert self._transform is not None
        return self._transform.compute_moments(self._means, self._variances)

    def _merge(self, gap_values: Any) -> Any:
        """The observed values, and at the gaps ``gap_values`` within their bounds."""
        bounded = gap_values if self._is_complex else np.clip(gap_values, *self._bounds)
        return np.where(np.isnan(self.values), bounded, self.values)

    def _invert(self, transformed: Any) -> Any:
        return self._merge(transformed if self._transform is None else self._transform.inverse(transformed))

    def compute_filled(self) -> Any:
        return self._merge(self._means if self._transform is None else self._moments[0])

    def compute_is_filled(self) -> Any:
        return np.isnan(self.values) & ~np.isnan(self.filler.model.means)

    def compute_std(self) -> Any:
        variances = self._variances if self._transform is None else self._moments[1]
        gap_std = np.where(np.isnan(self.filler.model.means), np.nan, np.sqrt(variances))
        return np.where(np.isnan(self.values), gap_std, 0.0)

    def compute_interval(self, level: float) -> tuple[Any, Any]:
        if self._is_complex:
            raise TypeError("complex values have no interval. Use std, the RMS magnitude of each error")
        half_widths = ndtri((1 + level) / 2) * np.sqrt(self._variances)
        return self._invert(self._means - half_widths), self._invert(self._means + half_widths)

    def compute_cell_interval(self, cell: int) -> tuple[Array, Array]:
        """One flat cell's 95% interval at each time; of the real part, if it is complex."""
        values, means, variances = (
            np.asarray(x.reshape(len(x), -1)[:, cell]).real for x in (self.values, self._means, self._variances)
        )
        ends = means + np.array([[-1], [1]]) * ndtri(0.975) * np.sqrt(variances / (1 + self._is_complex))
        if self._transform is not None:
            ends = self._transform.inverse(ends)
        if not self._is_complex:
            ends = ends.clip(*(bound.flat[cell] for bound in self._bounds))
        lower, upper = np.where(np.isnan(values), ends, values)
        return lower, upper

    def compute_is_covered(self, truth: Array) -> Array:
        """Whether each value lies in its 95% interval or, if complex, disk."""
        if self._is_complex:
            return square_magnitude(truth - self._means) <= -np.log(0.05) * self._variances
        lower, upper = self.compute_interval(0.95)
        return (lower <= truth) & (truth <= upper)

    def draw(self, seed: int) -> Any:
        return self._invert(self._means + self.filler.draw_errors(seed))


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
        with self._run():
            self._fill = _Fill(record.values, record, record.times, transform, self._seed, config)
        exclusions = self._fill.filler.exclusions
        input_extremes = np.column_stack(
            [record.order[exclusions.extreme_values[:, 0]], exclusions.extreme_values[:, 1]]
        )
        exclusions = exclusions._replace(
            outlier_indices=record.order[exclusions.outlier_indices], extreme_values=input_extremes
        )
        warn_of_exclusions(describe_exclusions(exclusions, record.layout.format_cell))

    @contextmanager
    def _run(self) -> Iterator[None]:
        with limit_blas_threads(), show_progress(self._progress):
            yield

    def __repr__(self) -> str:
        lines = {**self._record.layout.describe(), "times": f"{len(self._record.times):,}"}
        autocorrelations = self._fill.filler.model.autocorrelations
        lines["persistence"] = (
            f"{autocorrelations[0]:.2f} a step at the largest scales, {autocorrelations[-1]:.2f} at the smallest"
        )
        if self._transform is not None:
            lines["transform"] = self._transform
        lines["outputs"] = "filled, std, is_filled, interval(), sample(), validate(), to_dataset(), plot(), model"
        return format_text(lines, "FillResult")

    @cached_property
    def filled(self) -> Any:
        """The record, with the conditional mean at each gap."""
        with self._run():
            return self._record.wrap(self._fill.compute_filled(), Quantity.DATA)

    @cached_property
    def std(self) -> Any:
        """The standard deviation of each filled value's error, and 0 at observed values; computed on request."""
        with self._run():
            return self._record.wrap(self._fill.compute_std(), Quantity.SPREAD)

    @cached_property
    def is_filled(self) -> Any:
        """True at the gaps that were filled."""
        return self._record.wrap(self._fill.compute_is_filled(), Quantity.RATIO)

    @cached_property
    def model(self) -> Model:
        """The default fit to the record in the order of time, after any transform. It is computed when first read."""
        with self._run():
            estimate = self._fill.finish_fit()
        layout = self._record.layout
        if self._transform is not None and isinstance(layout, Schema):
            layout = replace(layout, variables={name: {} for name in layout.variables})
        return Model(estimate, layout, self._config)

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The lower and upper ends of each value's central interval. They are asymmetric under a transform.

        Parameters
        ----------
        level : float
            The probability that the interval holds the true value.
        """
        if not isinstance(level, Real) or not 0 < float(level) < 1:
            raise ValueError(f"level must be a probability between 0 and 1, such as 0.95; got {level!r}")
        with self._run():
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
        with self._run():
            for draw in map_parallel(self._fill.draw, seeds):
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
        count = max(self._config.min_subset_samples, self._config.max_materialized_values // prod(record.layout.shape))
        times = record.times[:count]
        with self._run():
            truth = Samples.from_array(record.values[:count], config=self._config).to_array()
            is_hidden = select_hidden_values(~np.isnan(truth), np.random.default_rng(self._seed))
            fill = _Fill(np.where(is_hidden, np.nan, truth), record, times, self._transform, self._seed, self._config)
            outcome = (fill.compute_filled(), fill.compute_is_covered(truth))
            return compare_with_baselines(truth, is_hidden, times, outcome, record.variable_masks)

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
