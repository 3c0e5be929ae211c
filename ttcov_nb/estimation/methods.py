"""From samples to an estimate, by any method."""

from dataclasses import replace

from ..config import Config
from ..covariance.covariance import TrainCovariance
from ..data.samples import Samples
from ..decomposition.backend import check_rank_cost, require_factor_memory, require_packing_memory
from ..decomposition.methods import PAPER_METHODS
from ..runtime.memory import require_memory
from .data_warnings import find_data_warnings
from .default.estimator import fit_regularized
from .default.held_out import defer_held_out_distances
from .default.train_root import estimate_root_flops
from .estimate import Cache, Estimate, call_cached
from .measurement import MeasuredSamples, measure_samples
from .metadata import get_given_options
from .options import FitRequest, Options
from .paper.samples import prepare_paper_estimators
from .separable.estimator import fit_kronecker


def _run_method(measured: MeasuredSamples, request: FitRequest, config: Config, cache: Cache) -> Estimate:
    if request.options.method == "regularized":
        estimate, screened = fit_regularized(measured, request, config, cache)
        distances = defer_held_out_distances(screened, replace(request, hyperparameters=estimate.hyperparameters))
        return estimate._replace(report=replace(estimate.report, held_out_distances=distances))
    if request.options.method == "kronecker":
        return call_cached(cache, fit_kronecker, measured, config)
    estimators, statistics = call_cached(cache, prepare_paper_estimators, measured, config)
    train, report = estimators.fit(request.options)
    return Estimate(TrainCovariance.from_train(train, measured.statistics.support), statistics.mean, train, report)


def _check_cost(samples: Samples, options: Options, config: Config) -> None:
    """Refuse a fit that cannot finish, before it starts."""
    ranks = options.given_ranks
    require_factor_memory(samples.shape, ranks or (1, 1))
    if options.method in PAPER_METHODS and PAPER_METHODS[options.method].requires_block_tensor:
        require_packing_memory(samples.shape, samples.is_complex, copies=2)
    if ranks is None or options.method in ("kronecker", "prls"):
        return
    check_rank_cost(len(samples), samples.shape, ranks, options.n_iter, config)
    if options.method == "regularized":
        root_flops = estimate_root_flops(samples.shape, ranks)
        if root_flops > config.max_root_flops:
            raise ValueError(
                f"ranks={ranks} are too high for the default method on modes {samples.shape}: each product in the "
                f"train's square root would take {root_flops:.0e} flops. Lower them, or pass ranks='auto'"
            )
        require_memory(3 * (ranks[0] * ranks[1]) ** 2, f"The square of a train of ranks {ranks}", "Lower the ranks.")


def estimate_covariance(request: FitRequest, config: Config, cache: Cache = None) -> Estimate:
    """Run the requested method, and record what it was given."""
    options = request.options
    _check_cost(request.samples, options, config)
    measured = call_cached(cache, measure_samples, request.samples, request.metadata)
    estimate = _run_method(measured, request, config, cache)
    report = replace(
        estimate.report,
        method=options.method,
        n_iter=options.n_iter,
        centered=request.metadata.center,
        n_samples=measured.statistics.n_samples,
        n_effective=estimate.report.n_effective or measured.statistics.divisor,
        n_empty=measured.empty_count,
        n_gaps=measured.statistics.n_gaps,
        warnings=estimate.report.warnings + call_cached(cache, find_data_warnings, measured, config),
        sample_options=get_given_options(request.metadata),
        metadata=request.metadata,
    )
    return estimate._replace(report=report)
