"""Prepare samples for the paper's estimators, which take second moments."""

from dataclasses import replace
from functools import partial

import numpy as np

from ...config import Config
from ...data.samples import Samples
from ...data.statistics import CellStatistics, SampleMetadata
from ...decomposition.backend import MomentBackend
from ...decomposition.rank_rules import compute_traced_norm
from ..measurement import MeasuredSamples
from ..separable.imputation import impute_samples
from ..splitting import count_folds, split_folds
from .estimator import PaperEstimators


def _split_deviations(deviations: Samples, metadata: SampleMetadata, config: Config) -> list[tuple[Samples, Samples]]:
    """Pairs of weighted training and held-out samples, both centered by the training means."""
    subset = deviations.take_subset()
    unweighted = metadata._replace(weights=np.ones(len(metadata.weights)))
    fold_count = count_folds(len(subset) * subset.cell_count, config)
    pairs = []
    for is_test in split_folds(subset.sample_indices, unweighted, config)[:fold_count]:
        training = subset.take(~is_test)
        statistics = CellStatistics.from_samples(training, metadata)
        has_class = (statistics.class_fractions > 0)[:, None, None, None]
        statistics = replace(statistics, means=np.nan_to_num(statistics.means) * has_class)
        test = statistics.weight_samples(statistics.center_samples(subset.take(is_test)))
        test = replace(test, divisor=metadata.get_weights(test).sum())
        pairs.append((statistics.weight_samples(statistics.center_samples(training)), test))
    return pairs


def prepare_paper_estimators(measured: MeasuredSamples, config: Config) -> tuple[PaperEstimators, CellStatistics]:
    """Center the samples, impute any missing values from a separable fit, and set up their second moments."""
    statistics = measured.statistics
    deviations = statistics.center_samples(measured.samples)
    if statistics.count.min() < statistics.n_samples or np.isnan(statistics.mean).any():
        deviations, statistics, _ = impute_samples(measured, np.ones(len(deviations)), config.imputation, config)
    rows = statistics.weight_samples(deviations)
    estimators = PaperEstimators(
        MomentBackend(rows, config=config),
        partial(compute_traced_norm, rows),
        statistics.divisor,
        partial(_split_deviations, deviations, statistics.metadata, config),
    )
    return estimators, statistics
