"""The first pass of every fit: drop the samples that do not count, and measure the cells."""

from dataclasses import dataclass

import numpy as np

from ..data.samples import Samples
from ..data.statistics import CellStatistics, SampleMetadata
from ..runtime import Array
from ..runtime.progress import report_progress


@dataclass(frozen=True, eq=False)
class MeasuredSamples:
    """Samples in data units, with NaN at missing values, and their statistics."""

    samples: Samples
    statistics: CellStatistics
    empty_count: int = 0  # the all-NaN samples that were dropped

    @classmethod
    def from_samples(cls, samples: Samples, metadata: SampleMetadata) -> MeasuredSamples:
        return cls(samples, CellStatistics.from_samples(samples, metadata))

    def take(self, rows: Array) -> MeasuredSamples:
        """Some of the samples, with their own statistics."""
        return MeasuredSamples.from_samples(self.samples.take(rows), self.statistics.metadata)


def measure_samples(samples: Samples, metadata: SampleMetadata) -> MeasuredSamples:
    """Drop the samples that are empty or have zero weight, and check that the others determine a covariance."""
    report_progress("Reading the samples", 0.0)
    samples = samples.take(metadata.weights[samples.sample_indices] > 0)
    if samples.is_materializable:
        samples = samples.load()
    measured = MeasuredSamples.from_samples(samples, metadata)

    has_values = measured.statistics.observed_counts > 0
    sample_count = np.count_nonzero(has_values)
    if sample_count < 2:
        raise ValueError(
            f"a covariance needs at least 2 samples that are not all NaN and have weight, and there are "
            f"{sample_count}. Check that the sample dim is the right one"
        )
    if not has_values.all():
        measured = measured.take(has_values)
    if measured.statistics.divisor < 1e-9:
        class_count = np.count_nonzero(measured.statistics.class_fractions)
        raise ValueError(
            f"classes and sample_weight leave no degrees of freedom: n_samples={sample_count}, n_classes={class_count}"
        )
    return MeasuredSamples(measured.samples, measured.statistics, len(samples) - int(sample_count))


def take_covering_subset(samples: Samples, statistics: CellStatistics) -> Samples:
    """`Samples.take_subset`, plus samples that observe the cells that are underrepresented in it.

    ``samples`` has NaN at its gaps. A cell is underrepresented if the subset has under half of its share of that cell's
    observations. At most a quarter more samples are added, those with the most such cells first.
    """
    subset = samples.take_subset()
    if len(subset) == len(samples) or not statistics.n_gaps:
        return subset
    subset_counts = subset.sum_blocks(lambda block: np.sum(~np.isnan(block), axis=0))
    expected_counts = statistics.count * len(subset) / len(samples)
    is_underrepresented = statistics.support & (subset_counts < expected_counts / 2)
    if not is_underrepresented.any():
        return subset

    is_selected = np.isin(samples.sample_indices, subset.sample_indices)
    rarity = 1 / statistics.count[is_underrepresented]
    priorities = samples.measure_rows(lambda block: ~np.isnan(block[:, is_underrepresented]) @ rarity)
    priorities[is_selected] = 0
    candidates = np.argsort(-priorities, kind="stable")[: len(subset) // 4]
    is_selected[candidates[priorities[candidates] > 0]] = True
    selected = samples.take(is_selected)
    return selected.replace_rows(selected.to_array())
