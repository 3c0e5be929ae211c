"""Fit other samples with the method and hyperparameters of an estimate, and so measure its sampling error."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..config import Config
from ..covariance.covariance import Covariance
from ..data.samples import Samples
from ..data.statistics import SampleMetadata
from ..decomposition.rank_rules import clip_ranks
from ..linalg.elementwise import square_magnitude
from ..linalg.random import draw_signs
from ..runtime import Array
from ..runtime.threads import BATCH_VALUE_COUNT, split_range
from .data_warnings import describe_refit
from .estimate import Estimate, FitReport
from .metadata import create_metadata
from .methods import estimate_covariance
from .options import METHODS, FitRequest, Options

_MAX_DENSE_CELLS = 2048
_PROBE_COUNT_RANGE = (16, 128)
_PROBE_VALUES = 2**24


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
    request = create_refit_request(estimate, Samples.from_array(samples, config=config), metadata)
    refitted = estimate_covariance(replace(request, format_cell=format_cell), config)
    lost_cells = np.flatnonzero(np.isnan(refitted.mean) & ~np.isnan(estimate.mean))
    warnings = describe_refit(lost_cells, (estimate.report.n_samples, len(samples)), format_cell, config)
    report = replace(refitted.report, rank_rule="refit", warnings=refitted.report.warnings + warnings)
    return refitted._replace(report=report)


def compute_frobenius_distance(first: Covariance, second: Covariance | None) -> float:
    """The norm of ``first - second``, or of ``first``. Exact for trains and small matrices, and else estimated."""
    covariances = [first] if second is None else [first, second]
    signs = (1, -1)
    trains = [train for train in (covariance.as_train() for covariance in covariances) if train is not None]
    if len(trains) == len(covariances):
        products = [s * t * a.compute_inner_product(b) for s, a in zip(signs, trains) for t, b in zip(signs, trains)]
        return max(0.0, sum(products)) ** 0.5
    cell_count = first.support.size
    if cell_count <= _MAX_DENSE_CELLS:
        return float(np.linalg.norm(sum(sign * covariance.to_dense() for sign, covariance in zip(signs, covariances))))

    # E |A z|^2 = |A|^2 for a vector z of random signs (Hutchinson, 1989).
    probes = draw_signs(int(np.clip(_PROBE_VALUES // cell_count, *_PROBE_COUNT_RANGE)), first.shape)
    sum_of_squares = 0.0
    for rows in split_range(len(probes), BATCH_VALUE_COUNT // cell_count):
        difference = np.sum(
            [sign * covariance.matvec(probes[rows]) for sign, covariance in zip(signs, covariances)], axis=0
        )
        sum_of_squares += square_magnitude(difference).sum()
    return float(sum_of_squares / len(probes)) ** 0.5


def _get_metadata(report: FitReport, sample_count: int, sample_options: Mapping[str, Any]) -> SampleMetadata:
    """The metadata of the fit: from ``sample_options`` if any is given, and otherwise as the model remembers it."""
    if not report.sample_options or any(value is not None for value in sample_options.values()):
        return create_metadata(sample_count, report.centered, **sample_options)
    names = " and ".join(f"{name}=" for name in report.sample_options)
    if report.metadata is None:
        raise ValueError(f"the fit had {names}, which a saved model does not store. Pass the same to sampling_error")
    if len(report.metadata.weights) != sample_count:
        raise ValueError(f"the fit had {names} for {len(report.metadata.weights)} samples, and data has {sample_count}")
    return report.metadata


def estimate_sampling_error(
    estimate: Estimate, samples: Samples, sample_options: Mapping[str, Any], repeats: int, config: Config
) -> float:
    """The relative Frobenius error. Independent fits to n / 2 samples differ by twice the error of one fit to n."""
    sample_count = len(samples)
    if sample_count < 4:
        raise ValueError(f"splitting the samples in halves needs at least 4 of them; data has {sample_count}")
    metadata = _get_metadata(estimate.report, sample_count, sample_options)
    runs = metadata.groups
    if runs is None:
        runs = np.arange(sample_count) * min(config.halving_run_count, sample_count) // sample_count
    run_count = runs.max() + 1

    def refit_half(is_included: Array) -> Covariance:
        return estimate_covariance(
            create_refit_request(estimate, samples.take(is_included), metadata), config
        ).covariance

    rng = np.random.default_rng(0)
    squared_distances = []
    for _ in range(repeats):
        is_first_half = (rng.permutation(run_count) < run_count // 2)[runs]
        squared_distances.append(compute_frobenius_distance(refit_half(is_first_half), refit_half(~is_first_half)) ** 2)
    return float(np.mean(squared_distances) ** 0.5 / 2 / compute_frobenius_distance(estimate.covariance, None))
