"""Speed on grids of 100,000 cells and more, beside an earlier release and beside other libraries.

A ratio is the reference's time over ours, so higher is better. ">" marks a run that was stopped. A baseline run is
stopped once it has taken long enough to show that the target is met.
"""

import argparse
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from dineof import DineofSettings, tune_dineof
from reference import create_kernel_pairs, run_numpy_hardtth, run_tensorly_hardtth
from reporting import (
    create_parser,
    format_duration,
    format_shape,
    print_header,
    print_machine,
    print_row,
    report_failure,
    run_sections,
)
from sklearn.covariance import LedoitWolf
from timing import measure_best_seconds
from workers import REPOSITORY_ROOT, Measurement, Worker, extract_revision
from workloads import (
    PAPER_RANKS,
    Fixture,
    Problem,
    Workload,
    prepare_analysis,
    prepare_call,
    prepare_fit,
    prepare_hardtth,
    prepare_impute,
    prepare_impute_fitted_image,
    prepare_impute_record,
    prepare_method,
    prepare_refit,
)

COLUMNS = ("Case", "Time", "Peak memory", "Reference", "Its time", "Ratio", "Target", "Result")
MIN_BASELINE_TIMEOUT = 10.0
PRODUCT = partial(prepare_method, name="matvec")


@dataclass(frozen=True)
class Comparison:
    """A workload that should be ``target_ratio`` times as fast as on the baseline release."""

    name: str
    workload: Workload
    target_ratio: float
    has_baseline: bool = True


def format_time(measurement: Measurement) -> str:
    prefix = "> " if measurement.timed_out else ""
    return prefix + format_duration(measurement.seconds)


def format_memory(measurement: Measurement) -> str:
    return "" if measurement.peak_bytes is None else f"{measurement.peak_bytes / 1e9:.1f} GB"


def format_ratio(numerator: Measurement, denominator: Measurement) -> str:
    if numerator.timed_out and denominator.timed_out:
        return "unknown"
    ratio = f"{numerator.seconds / denominator.seconds:.3g}x"
    if numerator.timed_out:
        return f"> {ratio}"
    return f"< {ratio}" if denominator.timed_out else ratio


def scale_time(measurement: Measurement, factor: float) -> Measurement:
    return replace(measurement, seconds=factor * measurement.seconds)


def print_comparison(
    name: str, ours: Measurement, reference_name: str, reference: Measurement | None, target_ratio: float | None
) -> None:
    """Print a row of `COLUMNS`. The result is "undecided" if a timeout hides whether the target is met."""
    cells = [name, format_time(ours), format_memory(ours)]
    if reference is None:
        print_row(*cells, "not run", "", "", "", "")
        return
    cells += [reference_name, format_time(reference), format_ratio(reference, ours)]
    if target_ratio is None:
        print_row(*cells, "", "")
        return
    if reference.seconds >= target_ratio * ours.seconds:
        result = "undecided" if ours.timed_out else "met"
    else:
        result = "undecided" if reference.timed_out else "**missed**"
    print_row(*cells, f"{target_ratio:g}x", result)


def compare_with_baseline(comparison: Comparison, arguments: argparse.Namespace) -> None:
    with report_failure(comparison.name):
        ours = arguments.worker.measure(comparison.workload, arguments.timeout)
        baseline = None
        if comparison.has_baseline:
            timeout = max(MIN_BASELINE_TIMEOUT, 1.1 * comparison.target_ratio * ours.seconds)
            if arguments.exhaustive or timeout > arguments.timeout:
                timeout = arguments.timeout
            baseline = arguments.baseline_worker.measure(comparison.workload, timeout)
        print_comparison(comparison.name, ours, "baseline", baseline, comparison.target_ratio)


def fit_problem(worker: Worker, problem: Problem, timeout: float) -> Measurement:
    """Time the default fit, and leave its model in ``worker`` for the workloads that follow."""
    worker.load_problem(problem)
    measurement = worker.fit_model(timeout)
    if measurement.timed_out:
        raise TimeoutError(f"the fit of {problem} exceeded timeout={timeout} s")
    return measurement


def describe_problem(problem: Problem) -> str:
    description = f"{problem.sample_count} samples of {format_shape(problem.shape)}"
    if problem.land_fraction:
        description += f", {problem.land_fraction:.0%} land"
    if problem.gap_fraction:
        description += f", {problem.gap_fraction:.0%} cloud"
    return description


def run_two_modes(arguments: argparse.Namespace) -> None:
    run_grid((16, 20) if arguments.quick else (250, 400), arguments)


def run_three_modes(arguments: argparse.Namespace) -> None:
    run_grid((3, 10, 12) if arguments.quick else (5, 100, 200), arguments)


def run_grid(shape: tuple[int, ...], arguments: argparse.Namespace) -> None:
    """Time the fit and the operations on one grid, without land and with it.

    Unless the run is exhaustive, the baseline skips its slowest cases: everything on three modes with land (whose
    ``impute`` target then uses the product without land), and the analyses with land.
    """
    is_two_mode = len(shape) == 2
    observation_count = 50 if arguments.quick else 1000
    fit_without_land = None
    baseline_product = None
    for land_fraction in (0.0, 0.3):
        problem = Problem(shape, land_fraction=land_fraction)
        has_baseline = arguments.exhaustive or is_two_mode or not land_fraction
        print_header(describe_problem(problem), COLUMNS)

        our_fit = None
        with report_failure("default fit"):
            our_fit = fit_problem(arguments.worker, problem, 2 * arguments.timeout)
        if our_fit is None:
            continue

        with report_failure("default fit of the baseline"):
            baseline_fit = None
            if has_baseline:
                baseline_fit = fit_problem(arguments.baseline_worker, problem, 2 * arguments.timeout)
            print_comparison("default fit", our_fit, "baseline", baseline_fit, 3)
            if not land_fraction:
                fit_without_land = our_fit
            elif fit_without_land:
                print_comparison("default fit", our_fit, "twice ours without land", scale_time(fit_without_land, 2), 1)

        with report_failure("`refit`"):
            refit = arguments.worker.measure(prepare_refit, arguments.timeout)
            print_comparison("`refit`", refit, "our `fit`", our_fit, 5)

        with report_failure("one product"):
            our_product = arguments.worker.measure(PRODUCT, arguments.timeout, repeat_seconds=1)
            if has_baseline:
                baseline_product = arguments.baseline_worker.measure(PRODUCT, arguments.timeout, repeat_seconds=1)
            print_comparison("one product", our_product, "baseline", baseline_product if has_baseline else None, 2.5)

        for between_cells in (False, True):
            name = f"analysis of {observation_count:,} observations {'between' if between_cells else 'on'} cells"
            workload = partial(prepare_analysis, observation_count=observation_count, between_cells=between_cells)
            compare_with_baseline(Comparison(name, workload, 20, arguments.exhaustive or not land_fraction), arguments)

        for name, return_std, product_count in (("`impute`, 30% cloud", False, 60), ("with `return_std`", True, 120)):
            with report_failure(name):
                ours = arguments.worker.measure(partial(prepare_impute, return_std=return_std), arguments.timeout)
                products = scale_time(baseline_product, product_count) if baseline_product else None
                print_comparison(name, ours, f"{product_count} baseline products", products, 1)

        for name, workload in (
            ("`eofs(10)`", partial(prepare_call, name="eofs", arguments=(10,))),
            ("`mahalanobis`", partial(prepare_method, name="mahalanobis")),
            ("`score`", partial(prepare_method, name="score")),
        ):
            compare_with_baseline(Comparison(name, workload, 4, has_baseline), arguments)


def run_record(arguments: argparse.Namespace) -> None:
    """Fit a cloudy record and fill it. DINEOF has no separate fit, so it is compared with the sum of both steps."""
    problem = Problem((30, 40) if arguments.quick else (250, 400), land_fraction=0.3, gap_fraction=0.3)
    print_header(describe_problem(problem), COLUMNS)
    fit = fit_problem(arguments.worker, problem, 2 * arguments.timeout)
    one_image = arguments.worker.measure(prepare_impute_fitted_image, arguments.timeout)
    record = arguments.worker.measure(prepare_impute_record, 2 * arguments.timeout)
    per_image = scale_time(record, 1 / problem.sample_count)
    print_comparison("`impute` of the record, per image", per_image, "ours for one image", one_image, 1)

    fixture = Fixture(problem)
    dineof = tune_dineof(fixture.samples, fixture.complete_samples, [DineofSettings(rank) for rank in (1, 3, 6)])
    total = replace(record, seconds=fit.seconds + record.seconds)
    print_comparison("fit and `impute` of the record", total, "pydineof", Measurement(dineof.seconds), None)
    our_error = "unknown" if record.rms_error is None else f"{record.rms_error:.3f}"
    print(
        f"\nOur fit took {format_time(fit)}. The RMS error is {our_error} for ours, and {dineof.rms_error:.3f} for "
        f"pydineof at its best rank (nev={dineof.settings.max_rank})."
    )


def run_million(arguments: argparse.Namespace) -> None:
    problem = Problem((8, 8, 8) if arguments.quick else (100, 100, 100), train_ranks=(3, 3), interface="arrays")
    print_header(f"{describe_problem(problem)}, from a train of ranks (3, 3)", COLUMNS)
    our_fit = fit_problem(arguments.worker, problem, 2 * arguments.timeout)
    baseline_fit = fit_problem(arguments.baseline_worker, problem, 2 * arguments.timeout)
    print_comparison("default fit, ranks given", our_fit, "baseline", baseline_fit, None)
    compare_with_baseline(Comparison("`solve`", partial(prepare_method, name="solve"), 4), arguments)
    compare_with_baseline(Comparison("`eofs(5)`", partial(prepare_call, name="eofs", arguments=(5,)), 4), arguments)


def run_one_mode(arguments: argparse.Namespace) -> None:
    divisor = 20 if arguments.quick else 1
    print_header("The default fit of one mode", COLUMNS)
    for sample_count, cell_count in ((9, 1280), (100, 2000)):
        problem = Problem((cell_count // divisor,), sample_count)
        arguments.worker.load_problem(problem)
        arguments.baseline_worker.load_problem(problem)
        compare_with_baseline(Comparison(describe_problem(problem), prepare_fit, 10), arguments)

    problem = Problem((5000 // divisor,))
    arguments.worker.load_problem(problem)
    ours = arguments.worker.measure(prepare_fit, arguments.timeout)
    result = "undecided"
    if ours.peak_bytes is not None:
        result = "met" if ours.peak_bytes <= 4e9 else "**missed**"
    print_row(describe_problem(problem), format_time(ours), format_memory(ours), "", "", "", "4 GB", result)


def run_hardtth(arguments: argparse.Namespace) -> None:
    shape = (4, 4, 4) if arguments.quick else (10, 10, 10)
    problem = Problem(shape, sample_count=2000, train_ranks=PAPER_RANKS, interface="arrays")
    print_header(f'`"hardtth"` at ranks {PAPER_RANKS}, 10 iterations: {describe_problem(problem)}', COLUMNS)
    rows = Fixture(problem).samples.reshape(problem.sample_count, -1)
    covariance = np.cov(rows, rowvar=False)
    covariance_seconds = measure_best_seconds(lambda: rows.T @ rows)
    tensorly_seconds = measure_best_seconds(partial(run_tensorly_hardtth, covariance, shape, PAPER_RANKS))
    numpy_seconds = measure_best_seconds(partial(run_numpy_hardtth, covariance, shape, PAPER_RANKS))

    with extract_revision(arguments.hardtth_baseline) as source_root, closing(Worker(source_root)) as baseline_worker:
        arguments.worker.load_problem(problem)
        baseline_worker.load_problem(problem)
        for from_covariance in (True, False):
            name = "from the covariance" if from_covariance else "from the samples"
            workload = partial(prepare_hardtth, from_covariance=from_covariance)
            extra_seconds = 0.0 if from_covariance else covariance_seconds
            with report_failure(name):
                baseline = baseline_worker.measure(workload, arguments.timeout, repeat_seconds=1)
                ours = arguments.worker.measure(workload, arguments.timeout, repeat_seconds=1)
                print_comparison(name, ours, arguments.hardtth_baseline, baseline, 1)
                tensorly = Measurement(tensorly_seconds + extra_seconds)
                print_comparison(name, ours, "TensorLy", tensorly, 25 if from_covariance else None)
                print_comparison(name, ours, "NumPy", Measurement(numpy_seconds + extra_seconds), None)


def run_ledoit_wolf(arguments: argparse.Namespace) -> None:
    """Ledoit-Wolf does less: it forms one dense matrix, with no search and no inverse."""
    print_header("The default fit beside scikit-learn", COLUMNS)
    for shape in [(4, 4, 4)] if arguments.quick else [(10, 10, 10), (10, 20, 20), (20, 20, 20)]:
        problem = Problem(shape, sample_count=200, interface="arrays")
        with report_failure(describe_problem(problem)):
            rows = Fixture(problem).samples.reshape(problem.sample_count, -1)
            reference = Measurement(measure_best_seconds(partial(LedoitWolf(store_precision=False).fit, rows)))
            arguments.worker.load_problem(problem)
            ours = arguments.worker.measure(prepare_fit, arguments.timeout, repeat_seconds=1)
            print_comparison(describe_problem(problem), ours, "`LedoitWolf`", reference, None)


def run_kernels(arguments: argparse.Namespace) -> None:
    print_header("Kernels, called from Python on 20 samples", COLUMNS)
    budget_seconds = 0.01 if arguments.quick else 0.2
    for shape, target_ratio in (((2, 200, 7), 1), ((20, 20, 20), None)):
        for name, (kernel, expression) in create_kernel_pairs(shape).items():
            with report_failure(name):
                np.testing.assert_allclose(kernel(), expression(), atol=1e-8)
                ours = Measurement(measure_best_seconds(kernel, budget_seconds))
                numpy = Measurement(measure_best_seconds(expression, budget_seconds))
                print_comparison(f"{name}, {format_shape(shape)}", ours, "NumPy", numpy, target_ratio)


def run_growth(arguments: argparse.Namespace) -> None:
    """Multiply one size by ten at a time."""
    worker = arguments.worker
    base = Problem((10, 12) if arguments.quick else (100, 100), sample_count=20)
    observation_count = 10 if arguments.quick else 200
    analysis = partial(prepare_analysis, observation_count=observation_count)
    workloads = {"`impute`": prepare_impute, "analysis": analysis, "`solve`": partial(prepare_method, name="solve")}
    print_header(f"Growth from {describe_problem(base)}", ["Ten times the", "Operation", "Before", "After", "Ratio"])

    def measure_problem(problem: Problem) -> dict[str, Measurement]:
        measurements = {"fit": fit_problem(worker, problem, arguments.timeout)}
        for name, workload in workloads.items():
            measurements[name] = worker.measure(workload, arguments.timeout)
        return measurements

    def print_growth(size_name: str, operation: str, before: Measurement, after: Measurement) -> None:
        print_row(size_name, operation, format_time(before), format_time(after), format_ratio(after, before))

    base_measurements = measure_problem(base)
    with report_failure("observations"):
        after = worker.measure(partial(analysis, observation_count=10 * observation_count), arguments.timeout)
        print_growth(f"observations, from {observation_count}", "analysis", base_measurements["analysis"], after)
    with report_failure("gaps in one image"):
        before = worker.measure(partial(prepare_impute, cloud_fraction=0.03), arguments.timeout)
        print_growth("gaps, from 3%", "`impute`", before, base_measurements["`impute`"])
    with report_failure("gaps in the fit"):
        before = fit_problem(worker, replace(base, gap_fraction=0.03), arguments.timeout)
        after = fit_problem(worker, replace(base, gap_fraction=0.3), arguments.timeout)
        print_growth("gaps, from 3%", "fit", before, after)

    larger_problems = {
        "samples": replace(base, sample_count=10 * base.sample_count),
        "cells": replace(base, shape=(base.shape[0] * 5 // 2, base.shape[1] * 4)),
    }
    for size_name, problem in larger_problems.items():
        with report_failure(size_name):
            for operation, after in measure_problem(problem).items():
                print_growth(size_name, operation, base_measurements[operation], after)


def run_interfaces(arguments: argparse.Namespace) -> None:
    """Time each operation through arrays, the accessor and dask. Those that take samples get four.

    An operation that takes less than 0.3 s is repeated, so its time is that with the model's caches filled.
    """
    interfaces = ("arrays", "accessor", "dask")
    workloads: dict[str, Workload] = {"refit": prepare_refit, "impute": partial(prepare_impute, sample_count=4)}
    workloads["condition"] = partial(prepare_analysis, observation_count=30)
    for name in ("matvec", "solve", "mahalanobis", "score", "whiten"):
        workloads[name] = partial(prepare_method, name=name, sample_count=4)
    for name, call_arguments in (("variance", ()), ("sample", (4,)), ("eofs", (5,))):
        workloads[name] = partial(prepare_call, name=name, arguments=call_arguments)

    for shape in [(3, 7, 9)] if arguments.quick else [(3, 7, 9), (90, 130)]:
        problem = Problem(shape, sample_count=24, land_fraction=0.2)
        columns = ["fit", *workloads]
        print_header(describe_problem(problem), ["Interface", *(f"`{name}`" for name in columns)])
        for interface in interfaces:
            with report_failure(interface):
                fit = fit_problem(arguments.worker, replace(problem, interface=interface), arguments.timeout)
                times = dict.fromkeys(workloads, "failed")
                for name, workload in workloads.items():
                    with report_failure(f"`{name}` through {interface}"):
                        measurement = arguments.worker.measure(workload, arguments.timeout, repeat_seconds=0.3)
                        times[name] = format_time(measurement)
                print_row(interface, format_time(fit), *times.values())


SECTIONS = {
    "two_modes": run_two_modes,
    "three_modes": run_three_modes,
    "record": run_record,
    "one_mode": run_one_mode,
    "million": run_million,
    "hardtth": run_hardtth,
    "ledoit_wolf": run_ledoit_wolf,
    "kernels": run_kernels,
    "growth": run_growth,
    "interfaces": run_interfaces,
}
SECTIONS_WITH_BASELINE = {"two_modes", "three_modes", "one_mode", "million"}


def main() -> None:
    parser = create_parser(__doc__, SECTIONS)
    parser.add_argument("--baseline", default="ad8ece5", metavar="REV", help="a git revision; by default, 0.2.0")
    parser.add_argument("--hardtth-baseline", default="4a68865", metavar="REV", help="the same for hardtth: 0.1.1")
    parser.add_argument("--timeout", type=float, default=120, help="seconds per case; twice that for the longest")
    parser.add_argument("--exhaustive", action="store_true", help="run every baseline case, up to --timeout")
    arguments = parser.parse_args()
    print_machine()
    print(f"Baseline: {arguments.baseline}")

    with (
        extract_revision(arguments.baseline) as baseline_root,
        closing(Worker(baseline_root)) as arguments.baseline_worker,
        closing(Worker(REPOSITORY_ROOT)) as arguments.worker,
    ):
        workers = [arguments.worker]
        if SECTIONS_WITH_BASELINE.intersection(arguments.sections or SECTIONS):
            workers.append(arguments.baseline_worker)
        workloads = [PRODUCT, prepare_impute, partial(prepare_analysis, observation_count=20)]
        for worker in workers:
            with report_failure("warm-up"):
                worker.warm_up(Problem((3, 10, 12), sample_count=12), workloads)
        run_sections(SECTIONS, arguments)


if __name__ == "__main__":
    main()
