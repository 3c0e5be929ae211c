"""Fit seeded random crops of real cubes, and report each exception and each unusually slow fit.

A fit is slow if it takes over five times the median of the crops nearest to it in sample count and cell count.
"""

import argparse
import signal
import warnings
from dataclasses import dataclass
from functools import partial
from types import FrameType

import numpy as np
from cubes import Cube, add_data_option, load_cubes
from reporting import (
    create_parser,
    format_duration,
    format_shape,
    print_header,
    print_row,
    report_failure,
    run_sections,
)
from scipy.spatial import KDTree
from timing import measure_call

import ttcov_nb as tt

MIN_SAMPLE_COUNT = 5
MAX_SAMPLE_COUNT = 150
MAX_SLOWDOWN = 5
NEIGHBOR_COUNT = 21


@dataclass(frozen=True)
class Crop:
    expression: str  # the indexing expression that reproduces it
    samples: np.ndarray


def draw_slice(rng: np.random.Generator, length: int, count: int) -> slice:
    """Draw a slice of ``count`` out of ``length`` labels, with a step of at most 3."""
    step = int(rng.integers(1, min(3, length // count) + 1))
    span = (count - 1) * step + 1
    start = int(rng.integers(length - span + 1))
    return slice(start, start + span, step)


def draw_crop(rng: np.random.Generator, cube: Cube, max_cell_count: int) -> Crop:
    """Draw at most ``max_cell_count`` cells, of which at least one varies, and a log-uniform number of samples."""
    available_count, *shape = cube.samples.shape
    log_sample_range = np.log([MIN_SAMPLE_COUNT, min(MAX_SAMPLE_COUNT, available_count)])
    while True:
        sample_count = round(np.exp(rng.uniform(*log_sample_range)))
        lengths = [int(rng.integers(1, length + 1)) for length in shape]
        if np.prod(lengths) > max_cell_count:
            continue
        index = tuple(map(partial(draw_slice, rng), cube.samples.shape, [sample_count, *lengths], strict=True))
        samples = cube.samples[index]
        if np.any(np.fmax.reduce(samples) > np.fmin.reduce(samples)):
            subscripts = ", ".join(f"{part.start}:{part.stop}:{part.step}" for part in index)
            return Crop(f"`{cube.name}[{subscripts}]`", samples)


def raise_timeout(signal_number: int, frame: FrameType | None) -> None:
    raise TimeoutError("the fit exceeded --timeout")


def measure_fit(crop: Crop, timeout: int) -> float:
    """Return the duration of the default fit. Raise an exception if it times out or has an invalid variance."""
    signal.signal(signal.SIGALRM, raise_timeout)
    signal.alarm(timeout)
    try:
        model, seconds = measure_call(partial(tt.fit, crop.samples, progress=False))
    finally:
        signal.alarm(0)
    variances = model.variance()[np.isfinite(crop.samples).sum(axis=0) > 1]
    if not np.all(np.isfinite(variances) & (variances >= 0)):
        raise ValueError("a cell with two or more values has a negative or non-finite variance")
    return seconds


def compute_local_medians(crops: list[Crop], durations: list[float]) -> np.ndarray:
    """Return each crop's median duration over its `NEIGHBOR_COUNT` nearest crops, in log samples and log cells."""
    log_sizes = np.log([(len(crop.samples), crop.samples[0].size) for crop in crops])
    _, neighbors = KDTree(log_sizes).query(log_sizes, k=range(1, min(NEIGHBOR_COUNT, len(crops)) + 1))
    return np.median(np.array(durations)[neighbors], axis=1)


def run_crops(arguments: argparse.Namespace) -> None:
    warnings.simplefilter("ignore", UserWarning)
    cubes = load_cubes(arguments.data)
    rng = np.random.default_rng(arguments.seed)
    crop_count = len(cubes) if arguments.quick else arguments.count
    max_cell_count = 100 if arguments.quick else 2000
    crops = [draw_crop(rng, cubes[index % len(cubes)], max_cell_count) for index in range(crop_count)]
    tt.fit(tt.simulate.tensor_train(20, (3, 8, 9), (2, 2), seed=0).samples, progress=False)  # Compile the kernels.

    print_header("Exceptions", ["Crop", "Exception"])
    fitted_crops = []
    durations = []
    for crop in crops:
        with report_failure(crop.expression):
            durations.append(measure_fit(crop, arguments.timeout))
            fitted_crops.append(crop)

    print_header(
        f"Fits over {MAX_SLOWDOWN} times the median for their size", ["Crop", "Shape", "Missing", "Time", "Ratio"]
    )
    ratios = []
    for crop, seconds, median in zip(fitted_crops, durations, compute_local_medians(fitted_crops, durations)):
        if seconds > MAX_SLOWDOWN * median:  # Time it again, in case another process delayed it.
            with report_failure(crop.expression):
                seconds = min(seconds, measure_fit(crop, arguments.timeout))
        ratios.append(seconds / median)
        if seconds > MAX_SLOWDOWN * median:
            shape = format_shape(crop.samples.shape)
            missing = f"{np.isnan(crop.samples).mean():.0%}"
            print_row(crop.expression, shape, missing, format_duration(seconds), f"{ratios[-1]:.1f}x")

    slow_count = sum(ratio > MAX_SLOWDOWN for ratio in ratios)
    print(
        f"\nOf {crop_count} crops of {len(cubes)} cubes, {crop_count - len(fitted_crops)} raised an exception and "
        f"{slow_count} were slow. The median fit took {format_duration(np.median(durations))}, and the largest ratio "
        f"to the median for a size was {max(ratios):.1f}."
    )


SECTIONS = {"crops": run_crops}

if __name__ == "__main__":
    parser = create_parser(__doc__, SECTIONS)
    add_data_option(parser, required=True)
    parser.add_argument("--count", type=int, default=240, help="the number of crops")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=int, default=30, help="seconds per fit")
    run_sections(SECTIONS, parser.parse_args())
