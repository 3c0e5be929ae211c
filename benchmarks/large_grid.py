"""Speed on grids of 100,000 cells and more, beside an earlier release and beside other libraries.

A ratio is the reference's time over ours, so higher is better. ">" marks a run that was stopped. A baseline run is
stopped once it has taken long enough to show that the target is met.
"""

import argparse
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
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
    prepare_fill,
    prepare_fit,
    prepare_hardtth,
    prepare_impute,
    prepare_method,
    prepare_rank_change,
    prepare_refit,
)

COLUMNS = ("Case", "Time", "Peak memory", "Reference", "Its time", "Ratio", "Target", "Result")
MIN_BASELINE_TIMEOUT = 10.0
PRODUCT = partial(prepare_method, name="matvec")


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
    print_row(*cells, f"{target_ratio:.2g}x", result)


def compare_with_baseline(
    name: str, workload: Workload, arguments: argparse.Namespace, target_ratio: float | None = None
) -> None:
    """Time a workload. The baseline runs it too if there is a target, or if the run is exhaustive."""
    with report_failure(name):
        ours = arguments.worker.measure(workload, arguments.timeout)
        baseline = None
        if arguments.exhaustive:
            baseline = arguments.baseline_worker.measure(workload, arguments.timeout)
        elif target_ratio:
            timeout = max(MIN_BASELINE_TIMEOUT, 1.1 * target_ratio * ours.seconds)
            baseline = arguments.baseline_worker.measure(workload, timeout)
        print_comparison(name, ours, "baseline", baseline, target_ratio)


def compare_fits(problem: Problem, arguments: argparse.Namespace, target_ratio: float | None = None) -> None:
    """Time the default fit, which leaves a model in each worker that `compare_with_baseline` will use."""
    print_header(describe_problem(problem), COLUMNS)
    ours = fit_problem(arguments.worker, problem, arguments.timeout)
    baseline = None
    if target_ratio or arguments.exhaustive:
        baseline = fit_problem(arguments.baseline_worker, problem, arguments.timeout)
    print_comparison("default fit", ours, "baseline", baseline, target_ratio)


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
    """Time the fit and the operations on one grid, without land and with it."""
    analysis = partial(prepare_analysis, observation_count=50 if arguments.quick else 1000)
    workloads: dict[str, Workload] = {
        "`refit`": prepare_refit,
        "analysis on cells": analysis,
        "analysis between cells": partial(analysis, between_cells=True),
        "`impute`, 30% cloud": prepare_impute,
        "with `return_std`": partial(prepare_impute, return_std=True),
        "`eofs(10)`": partial(prepare_call, name="eofs", arguments=(10,)),
        "`mahalanobis`": partial(prepare_method, name="mahalanobis"),
        "`score`": partial(prepare_method, name="score"),
    }
    for land_fraction in (0.0, 0.3):
        compare_fits(Problem(shape, land_fraction=land_fraction), arguments, target_ratio=1 / 1.15)
        product = arguments.worker.measure(PRODUCT, arguments.timeout, repeat_seconds=1)
        print_comparison("one product", product, "", None, None)
        for name, workload in workloads.items():
            compare_with_baseline(name, workload, arguments)


def run_long_records(arguments: argparse.Namespace) -> None:
    cases = [
        (365, (100, 100), 0),
        (365, (100, 100), 0.2),
        (1000, (80, 125), 0),
        (300, (5, 40, 50), 0),
        (600, (10, 25, 40), 0.25),
    ]
    for sample_count, shape, land_fraction in [(60, (8, 9), 0.2)] if arguments.quick else cases:
        compare_fits(Problem(shape, sample_count, land_fraction), arguments, target_ratio=1.5)
        compare_with_baseline("`refit`", prepare_refit, arguments, target_ratio=2)


def run_fill(arguments: argparse.Namespace) -> None:
    """A year of images beside the baseline's fit without clouds, and few large images beside its fit and impute."""
    worker = arguments.worker
    year = Problem((20, 20) if arguments.quick else (100, 100), 365, 0.2, gap_fraction=0.45, autocorrelation=0.7)
    print_header(describe_problem(year), COLUMNS)
    complete_fit = fit_problem(arguments.baseline_worker, replace(year, gap_fraction=0), arguments.timeout)
    worker.load_problem(year)
    for name, with_std, factor in (("`fill`", False, 5), ("with `std`", True, 7)):
        ours = worker.measure(partial(prepare_fill, with_std=with_std), arguments.timeout)
        print_comparison(name, ours, f"{factor} complete baseline fits", scale_time(complete_fit, factor), 1)

    images = Problem((30, 40) if arguments.quick else (250, 400), land_fraction=0.3, gap_fraction=0.3)
    print_header(describe_problem(images), COLUMNS)
    worker.load_problem(images)
    arguments.baseline_worker.load_problem(images)
    compare_with_baseline("`fill`", prepare_fill, arguments, target_ratio=3)


def run_gaps(arguments: argparse.Namespace) -> None:
    print_header("The default fit with 30% cloud", COLUMNS)
    cases = [(100, (20, 30)), (100, (4, 30, 40)), (100, (2000,)), (365, (100, 100)), (40, (250, 400))]
    for sample_count, shape in cases[: 1 if arguments.quick else None]:
        problem = Problem(shape, sample_count)
        complete = fit_problem(arguments.worker, problem, arguments.timeout)
        gappy = fit_problem(arguments.worker, replace(problem, gap_fraction=0.3), arguments.timeout)
        print_comparison(describe_problem(problem), gappy, "5 fits without gaps", scale_time(complete, 5), 1)


def run_million(arguments: argparse.Namespace) -> None:
    compare_fits(Problem((8, 8, 8) if arguments.quick else (100, 100, 100), train_ranks=(3, 3)), arguments)
    compare_with_baseline("`solve`", partial(prepare_method, name="solve"), arguments)
    compare_with_baseline("`eofs(5)`", partial(prepare_call, name="eofs", arguments=(5,)), arguments)


def run_one_mode(arguments: argparse.Namespace) -> None:
    print_header("The default fit of one mode", COLUMNS)
    for sample_count, cell_count in ((9, 1280), (100, 2000), (40, 5000)):
        problem = Problem((cell_count // (20 if arguments.quick else 1),), sample_count)
        arguments.worker.load_problem(problem)
        arguments.baseline_worker.load_problem(problem)
        compare_with_baseline(describe_problem(problem), prepare_fit, arguments)


def run_hardtth(arguments: argparse.Namespace) -> None:
    shape = (4, 4, 4) if arguments.quick else (10, 10, 10)
    problem = Problem(shape, sample_count=2000, train_ranks=PAPER_RANKS, interface="arrays")
    print_header(f'`"hardtth"` at ranks {PAPER_RANKS}, 10 iterations: {describe_problem(problem)}', COLUMNS)
    rows = Fixture(problem).samples.reshape(problem.sample_count, -1)
    covariance = np.cov(rows, rowvar=False)
    covariance_seconds = measure_best_seconds(lambda: rows.T @ rows)
    tensorly_seconds = measure_best_seconds(partial(run_tensorly_hardtth, covariance, shape, PAPER_RANKS))
    numpy_seconds = measure_best_seconds(partial(run_numpy_hardtth, covariance, shape, PAPER_RANKS))

    worker = arguments.worker
    worker.load_problem(problem)
    ours = worker.measure(partial(prepare_hardtth, from_covariance=True), arguments.timeout, repeat_seconds=1)
    print_comparison("from the covariance", ours, "TensorLy", Measurement(tensorly_seconds), 25)
    print_comparison("from the covariance", ours, "NumPy", Measurement(numpy_seconds), 4)
    ours = worker.measure(partial(prepare_hardtth, from_covariance=False), arguments.timeout, repeat_seconds=1)
    print_comparison("from the samples", ours, "1.5 times `X.T @ X`", Measurement(1.5 * covariance_seconds), 1)

    worker.load_problem(replace(problem, interface="accessor"))
    ours = worker.measure(prepare_rank_change, arguments.timeout, repeat_seconds=2)
    print_comparison("a rank change in the explorer", ours, "100 ms", Measurement(0.1), 1)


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

    def measure_fill(problem: Problem) -> Measurement:
        worker.load_problem(replace(problem, gap_fraction=0.3))
        return worker.measure(prepare_fill, arguments.timeout)

    base_fill = measure_fill(base)
    larger_problems = {
        "samples": replace(base, sample_count=10 * base.sample_count),
        "cells": replace(base, shape=(base.shape[0] * 5 // 2, base.shape[1] * 4)),
    }
    for size_name, problem in larger_problems.items():
        with report_failure(size_name):
            for operation, after in measure_problem(problem).items():
                print_growth(size_name, operation, base_measurements[operation], after)
            fill = measure_fill(problem)
            print_growth(size_name, f"`fill`, {format_memory(base_fill)} and {format_memory(fill)}", base_fill, fill)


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
    "long_records": run_long_records,
    "fill": run_fill,
    "gaps": run_gaps,
    "one_mode": run_one_mode,
    "million": run_million,
    "hardtth": run_hardtth,
    "ledoit_wolf": run_ledoit_wolf,
    "kernels": run_kernels,
    "growth": run_growth,
    "interfaces": run_interfaces,
}


def main() -> None:
    parser = create_parser(__doc__, SECTIONS)
    parser.add_argument("--baseline", default="f58fc9f", metavar="REV", help="a git revision; by default, 0.3.1")
    parser.add_argument("--timeout", type=float, default=240, help="seconds per case")
    parser.add_argument("--exhaustive", action="store_true", help="run every baseline case, up to --timeout")
    arguments = parser.parse_args()
    print_machine()
    print(f"Baseline: {arguments.baseline}")

    with (
        extract_revision(arguments.baseline) as baseline_root,
        closing(Worker(baseline_root)) as arguments.baseline_worker,
        closing(Worker(REPOSITORY_ROOT)) as arguments.worker,
    ):
        workloads = [PRODUCT, prepare_impute, partial(prepare_analysis, observation_count=20), prepare_fill]
        for worker in (arguments.worker, arguments.baseline_worker):
            with report_failure("warm-up"):
                worker.warm_up(Problem((3, 10, 12), sample_count=12, gap_fraction=0.1), workloads)
        run_sections(SECTIONS, arguments)


if __name__ == "__main__":
    main()
