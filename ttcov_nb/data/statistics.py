"""Per-cell counts, means, variances and ranges, from one pass over the samples."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ..kernels.cells import accumulate_cell_statistics
from ..runtime import Array, Shape
from .samples import Samples

_MAX_MAGNITUDE = 1e60  # Fourth powers must be representable in float64.
_COMMON_FILL_VALUES = (1e20, 9.999e20, 1e35, 1e36, 9.96921e36, 3.402823e38)
_MIN_DIVISOR = 1e-300  # Makes 0 / 0 evaluate to 0.

_PROBE_CELL_COUNT = 64
_MAX_PROBE_SAMPLES = 8192
_INVERSE_GOLDEN_RATIO = 0.6180339887

# Merging two blocks' moments costs as much as reading several rows, so a block has many rows where memory allows.
_MIN_BLOCK_ROWS = 16
_MAX_BLOCK_VALUES = 2**24


def get_probe_cells(size: int) -> Array:
    """Return up to 64 flat indices below ``size``, from a golden-ratio sequence so that they follow no grid axis."""
    fractions = np.arange(_PROBE_CELL_COUNT) * _INVERSE_GOLDEN_RATIO % 1
    return np.unique((fractions * size).astype(int))


class SampleMetadata(NamedTuple):
    """Centering, weights and labels of the samples. The arrays are indexed by `Samples.sample_indices`."""

    center: bool
    weights: Array
    classes: Array  # Labels from 0. Each class has its own mean.
    groups: Array | None = None  # Labels from 0. Cross-validation never splits a group.

    @classmethod
    def create_uniform(cls, n: int, center: bool) -> SampleMetadata:
        """Create the metadata of ``n`` samples with equal weights and one class."""
        return cls(center, np.ones(n), np.zeros(n, int))

    def get_weights(self, samples: Samples) -> Array:
        """Return the weights w of ``samples``, scaled to sum to the effective sample size ``sum(w)^2 / sum(w^2)``."""
        weights = self.weights[samples.sample_indices]
        weights = weights / weights.max()
        return weights * (weights.sum() / (weights @ weights))


class _Moments(NamedTuple):
    """Statistics of each column's observed values, in the order that `accumulate_cell_statistics` writes them."""

    observed_count: Array
    weight_sum: Array
    squared_weight_sum: Array
    mean: Array
    squared_deviation_sum: Array
    minimum: Array
    maximum: Array


def _merge_moments(first: _Moments, second: _Moments) -> _Moments:
    """Combine the moments of two disjoint sets of rows, by the pairwise update of Chan, Golub and LeVeque (1979)."""
    with np.errstate(invalid="ignore", over="ignore"):  # Infinite values are reported after the reduction.
        weight_sum = first.weight_sum + second.weight_sum
        second_fraction = second.weight_sum / np.maximum(weight_sum, _MIN_DIVISOR)
        mean_difference = second.mean - first.mean
        within_sum = first.squared_deviation_sum + second.squared_deviation_sum
        between_sum = first.weight_sum * second_fraction * mean_difference**2
        return _Moments(
            observed_count=first.observed_count + second.observed_count,
            weight_sum=weight_sum,
            squared_weight_sum=first.squared_weight_sum + second.squared_weight_sum,
            mean=first.mean + second_fraction * mean_difference,
            squared_deviation_sum=within_sum + between_sum,
            minimum=np.minimum(first.minimum, second.minimum),
            maximum=np.maximum(first.maximum, second.maximum),
        )


@dataclass(frozen=True)
class _BlockSummary:
    """The statistics of consecutive blocks of samples. Addition appends the right operand's blocks."""

    class_moments: dict[int, _Moments]
    observed_counts: tuple[Array, ...]
    probe_values: tuple[Array, ...]

    def __add__(self, other: _BlockSummary) -> _BlockSummary:
        class_moments = self.class_moments | other.class_moments
        for label in self.class_moments.keys() & other.class_moments.keys():
            class_moments[label] = _merge_moments(self.class_moments[label], other.class_moments[label])
        return _BlockSummary(
            class_moments, self.observed_counts + other.observed_counts, self.probe_values + other.probe_values
        )


def _summarize_block(weights: Array, classes: Array, block: Array, sample_indices: Array) -> _BlockSummary:
    """Compute the statistics of one block. Real and imaginary parts are separate columns."""
    rows = block.reshape(len(block), -1)
    if np.iscomplexobj(rows):
        rows = np.where(np.isnan(rows), complex(np.nan, np.nan), rows).view(float)

    block_classes = classes[sample_indices]
    labels = np.unique(block_classes)
    class_moments = {}
    observed_counts = np.empty(len(rows))
    for label in labels:
        selection = slice(None) if len(labels) == 1 else block_classes == label  # A slice avoids a copy.
        class_rows = rows[selection]
        table = np.empty((len(_Moments._fields), rows.shape[1]))
        class_counts = np.empty(len(class_rows))
        accumulate_cell_statistics(class_rows, weights[sample_indices[selection]], table, class_counts)
        class_moments[label] = _Moments(*table)
        observed_counts[selection] = class_counts

    probe_rows = block.reshape(len(block), -1)[: np.searchsorted(sample_indices, _MAX_PROBE_SAMPLES)]
    probe_values = probe_rows.take(get_probe_cells(probe_rows.shape[1]), axis=1)
    return _BlockSummary(class_moments, (observed_counts,), (probe_values,))


def check_fill_value(largest: float) -> None:
    """Raise ValueError if ``largest``, the data's maximum magnitude, is a common fill value."""
    if largest > 1e19 and np.isclose(largest, _COMMON_FILL_VALUES, rtol=1e-6).any():
        raise ValueError(
            f"the data has values of magnitude {largest:.6g}, which is likely a fill value that was never declared. "
            f"Replace them with NaN, as in data.where(abs(data) < {largest / 10:.0e})"
        )


def _check_magnitudes(magnitudes: Array) -> None:
    """Raise ValueError if the cells' maximum ``magnitudes`` are infinite, fill values or out of range."""
    largest = magnitudes.max()
    if largest == np.inf:
        raise ValueError(
            f"the data has infinite values in {np.isposinf(magnitudes).sum()} cells. Replace them with NaN to treat "
            "them as missing, as in data.where(np.isfinite(data))"
        )
    check_fill_value(largest)
    if largest > _MAX_MAGNITUDE or 0 < largest < 1 / _MAX_MAGNITUDE:
        raise ValueError(
            f"the data's magnitude is about {largest:.0e}, and float64 cannot represent its fourth power. Rescale it"
        )


def _compute_degrees_of_freedom(weight_sums: Array, squared_weight_sums: Array, center: bool) -> Array:
    """Sum ``sum(w) - sum(w^2) / sum(w)``, or ``sum(w)`` without centering, over the classes along axis 0."""
    if not center:
        return weight_sums.sum(axis=0)
    return np.sum(weight_sums - squared_weight_sums / np.maximum(weight_sums, _MIN_DIVISOR), axis=0)


@dataclass(frozen=True)
class CellStatistics:
    """Weighted statistics of each cell's observed values.

    Attributes
    ----------
    metadata : SampleMetadata
    count : ndarray of shape (p, q, r)
        The number of observed values.
    means : ndarray of shape (class_count, p, q, r)
        NaN at masked cells, which have too few observed values for a variance.
    class_fractions : ndarray of shape (class_count,)
        The weight of each class in the overall mean.
    variance : ndarray of shape (p, q, r)
        The pooled within-class variance; zero at masked and constant cells.
    minimum, maximum : ndarray of shape (p, q, r, part_count)
        The last axis has the real part and, for complex data, the imaginary part.
    observed_counts : ndarray of shape (n,)
        The number of observed values in each sample; twice that for complex data.
    probe_values : ndarray
        The values of the first samples at `get_probe_cells`.
    divisor : float
        The degrees of freedom of a cell without missing values.
    """

    metadata: SampleMetadata
    count: Array
    means: Array
    class_fractions: Array
    variance: Array
    minimum: Array
    maximum: Array
    observed_counts: Array
    probe_values: Array
    divisor: float

    @classmethod
    def from_samples(cls, samples: Samples, metadata: SampleMetadata) -> CellStatistics:
        """Compute the statistics in one pass over ``samples``, and validate the range of their values."""
        center = metadata.center
        weights = metadata.get_weights(samples)
        summarize = partial(_summarize_block, samples.scatter_by_sample(weights), metadata.classes)
        block_values = min(_MIN_BLOCK_ROWS * samples.cell_count, _MAX_BLOCK_VALUES)
        summary = samples.reduce_blocks(summarize, max(block_values, 8 * samples.config.block_values))

        # Each field gets the axes (class, p, q, r, part).
        labels = list(summary.class_moments)
        fields = zip(*summary.class_moments.values())
        moments = _Moments(*(np.stack(field).reshape(len(labels), *samples.shape, -1) for field in fields))
        counts = moments.observed_count[..., 0]
        weight_sums = moments.weight_sum[..., 0]
        minimum = moments.minimum.min(axis=0)
        maximum = moments.maximum.max(axis=0)
        _check_magnitudes(np.maximum(-minimum, maximum).max(axis=-1))

        class_means = moments.mean
        square_sums = moments.squared_deviation_sum
        if not center:
            square_sums = square_sums + moments.weight_sum * class_means**2
            class_means = np.zeros_like(class_means)
        cell_divisors = _compute_degrees_of_freedom(weight_sums, moments.squared_weight_sum[..., 0], center)
        min_count = 2 if center else 1
        is_valid = (counts >= min_count).any(axis=0) & (cell_divisors > 0)
        variance = np.divide(square_sums.sum(axis=(0, -1)), cell_divisors, out=np.zeros(samples.shape), where=is_valid)

        # Where a class has no observed value, its mean is the overall mean.
        class_means = class_means.view(complex if samples.is_complex else float)[..., 0]
        overall_mean = np.sum(class_means * (weight_sums / np.maximum(weight_sums.sum(axis=0), _MIN_DIVISOR)), axis=0)
        class_count = metadata.classes.max() + 1
        means = np.repeat(overall_mean[None], class_count, axis=0)
        means[labels] = np.where(counts > 0, class_means, overall_mean)
        means[:, ~is_valid] = np.nan

        classes = metadata.classes[samples.sample_indices]
        class_weights = np.bincount(classes, weights, class_count)
        class_squared_weights = np.bincount(classes, weights**2, class_count)
        return cls(
            metadata=metadata,
            count=counts.sum(axis=0),
            means=means,
            class_fractions=class_weights / class_weights.sum(),
            variance=variance,
            minimum=minimum,
            maximum=maximum,
            observed_counts=np.concatenate(summary.observed_counts),
            probe_values=np.concatenate(summary.probe_values),
            divisor=float(_compute_degrees_of_freedom(class_weights, class_squared_weights, center)),
        )

    @property
    def shape(self) -> Shape:
        return self.variance.shape

    @property
    def mean(self) -> Array:
        """The weighted mean over all classes."""
        return self.means[0] if len(self.means) == 1 else np.tensordot(self.class_fractions, self.means, 1)

    @cached_property
    def support(self) -> Array:
        """The mask of the cells with positive variance."""
        return self.variance > 0

    @property
    def n_samples(self) -> int:
        return len(self.observed_counts)

    @cached_property
    def n_gaps(self) -> int:
        """The number of missing values on the support."""
        return int((self.n_samples - self.count[self.support]).sum())

    @property
    def observed_fraction(self) -> float:
        """The fraction of the values on the support that are observed."""
        return float(1 - self.n_gaps / max(1, self.n_samples * self.support.sum()))

    def shift_means(self, offsets: Array) -> CellStatistics:
        """Add ``offsets`` to the means on the support. Without centering, the means stay zero."""
        if not self.metadata.center:
            return self
        return replace(self, means=self.means + offsets * self.support)

    def center_samples(self, samples: Samples) -> Samples:
        """Subtract each sample's class mean. Missing values and masked cells are NaN in the result."""
        means = self.means
        classes = self.metadata.classes
        if len(means) == 1:
            return samples.map(lambda block, _: block - means)
        return samples.map(lambda block, sample_indices: block - means[classes[sample_indices]])

    def weight_samples(self, deviations: Samples) -> Samples:
        """Scale centered samples so that their second moments are the weighted sample covariance."""
        weights = self.metadata.get_weights(deviations)
        return replace(deviations.scale_rows(np.sqrt(weights)), divisor=self.divisor)
