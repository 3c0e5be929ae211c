"""A fill in data units: the transform, the bounds and the observed values around a `RecordFiller`."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtri

from ..config import Config
from ..data.samples import Samples
from ..data.statistics import CellStatistics, SampleMetadata
from ..estimation.default.likelihood import get_squared_limit
from ..labeled.record import Record
from ..linalg.elementwise import square_magnitude
from ..runtime import Array
from .filler import fit_record
from .transforms import Transform, get_transform


class ArrayFill:
    """A record's fill in data units, on arrays (n, p, q, r) in the order of time. Each part is computed on request."""

    def __init__(
        self, values: Any, record: Record, times: Array, transform_name: str | None, seed: int, config: Config
    ) -> None:
        self.values = values
        self._seed = seed
        samples = Samples.from_array(values, config=config)
        statistics = CellStatistics.from_samples(samples, SampleMetadata.create_uniform(len(samples), center=True))
        minimum = statistics.minimum[..., 0]
        self.observed_counts = statistics.count.astype(int)
        self._is_complex = samples.is_complex
        self._bounds = record.compute_bounds(minimum)
        self._transform: Transform | None = None
        if transform_name is not None:
            self._transform = get_transform(transform_name, minimum.min(), samples.is_complex)
            values = self._transform.forward(values)
        self.filler = fit_record(values, times, seed, config)
        self._means = self.filler.compute_means()

    @cached_property
    def _variances(self) -> Any:
        return self.filler.compute_variances(self._seed)

    @cached_property
    def _moments(self) -> tuple[Any, Any]:
        assert self._transform is not None
        return self._transform.compute_moments(self._means, self._variances)

    def _merge_observed(self, gap_values: Any) -> Any:
        """The observed values, and at the gaps ``gap_values`` within their bounds."""
        bounded = gap_values if self._is_complex else np.clip(gap_values, *self._bounds)
        return np.where(np.isnan(self.values), bounded, self.values)

    def _invert_transform(self, transformed: Any) -> Any:
        return self._merge_observed(transformed if self._transform is None else self._transform.inverse(transformed))

    def compute_filled(self) -> Any:
        return self._merge_observed(self._means if self._transform is None else self._moments[0])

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
        return self._invert_transform(self._means - half_widths), self._invert_transform(self._means + half_widths)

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
            return square_magnitude(truth - self._means) <= get_squared_limit(is_complex=True) * self._variances
        lower, upper = self.compute_interval(0.95)
        return (lower <= truth) & (truth <= upper)

    def draw_record(self, seed: int) -> Any:
        return self._invert_transform(self._means + self.filler.draw_errors(seed))
