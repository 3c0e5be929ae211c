"""Fit other samples with the method and hyperparameters of an earlier estimate."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..config import Config
from ..data.samples import Samples
from ..data.statistics import SampleMetadata
from ..decomposition.rank_rules import clip_ranks
from .data_warnings import describe_refit
from .estimate import Estimate
from .metadata import create_metadata
from .methods import FitRequest, estimate_covariance
from .options import METHODS, Options


def create_refit_request(estimate: Estimate, samples: Samples, metadata: SampleMetadata) -> FitRequest:
    """A request that leaves nothing to select, unless the model is from release 0.1 and has no hyperparameters."""
    report = estimate.report
    # A model that was not fitted, such as a simulator's truth, is a plain train.
    method = report.method if report.method in METHODS else "hardtth"
    n_iter = report.n_iter if report.method in METHODS else 10
    penalties = report.penalties
    if penalties is not None and report.n_samples:
        noise_ratio = (report.n_samples / len(samples)) ** 0.5  # The penalties follow the sampling noise.
        penalties = (penalties[0] * noise_ratio, penalties[1] * noise_ratio)
    options = Options(method, clip_ranks(estimate.train.ranks, samples.shape), n_iter, penalties)
    hyperparameters = estimate.hyperparameters and replace(estimate.hyperparameters, ranks=estimate.train.ranks)
    return FitRequest(samples, metadata, options, report.robust, hyperparameters=hyperparameters)


def refit_estimate(
    estimate: Estimate,
    samples: Any,
    sample_options: Mapping[str, Any],
    format_cell: Callable[[int], str],
    config: Config,
) -> Estimate:
    """The estimate from ``samples`` (n, p, q, r). ``sample_options`` holds their groups, weights and classes."""
    if len(samples) < 2:
        raise ValueError(f"a covariance needs at least 2 samples; data has {len(samples)}")
    metadata = create_metadata(len(samples), estimate.report.centered, **sample_options)
    request = create_refit_request(estimate, Samples.from_array(samples, config=config.execution), metadata)
    refitted = estimate_covariance(replace(request, format_cell=format_cell), config)
    lost_cells = np.flatnonzero(np.isnan(refitted.mean) & ~np.isnan(estimate.mean))
    warnings = describe_refit(lost_cells, (estimate.report.n_samples, len(samples)), format_cell)
    report = replace(refitted.report, rank_rule="refit", warnings=refitted.report.warnings + warnings)
    return refitted._replace(report=report)
