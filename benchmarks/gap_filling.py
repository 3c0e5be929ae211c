"""Fill records from themselves: by ``tt.fill``, by DINEOF (the ``pydineof`` package) and by interpolation in time.

Ours has its default settings. DINEOF runs at its defaults, and with its rank, centering, temporal filter and tolerance
tuned against the hidden truth; only its best run is then timed.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from cubes import add_data_option
from dineof import DineofResult, DineofSettings, fill_by_dineof, tune_dineof
from fields import add_clouds, make_field
from gappy_records import load_ostia, load_records
from matplotlib.colors import Normalize
from metrics import compute_coverage, compute_gap_error, find_scored_gaps
from reporting import (
    create_parser,
    format_duration,
    format_shape,
    print_header,
    print_row,
    report_failure,
    run_sections,
)
from timing import measure_call

import ttcov_nb as tt

DINEOF_RANKS = (3, 5, 7, 10, 16)
DEFAULT_DINEOF_RANK = 5
COLUMNS = ("Record", "Shape", "Ours", "Coverage", "Time", "With `std`", "DINEOF", "Tuned", "Its time", "Linear in time")
OSTIA_CREDIT = "OSTIA sea surface temperature: Met Office, UK Open Government Licence. The clouds are simulated."


@dataclass(frozen=True)
class FilledRecord:
    cloudy: np.ndarray
    filled: np.ndarray
    best_dineof: DineofResult


def compare_methods(name: str, truth: np.ndarray, cloudy: np.ndarray, ranks: Sequence[int]) -> FilledRecord:
    """Print a row of `COLUMNS`. Errors are scored where every method has a value."""
    result, fill_seconds = measure_call(partial(tt.fill, cloudy, progress=False))
    std, std_seconds = measure_call(lambda: result.std)
    truth = np.where(np.isnan(result.filled), np.nan, truth)
    is_scored = find_scored_gaps(cloudy, truth)
    coverage = compute_coverage((result.filled - truth)[is_scored], std[is_scored])

    ranks = [rank for rank in ranks if rank + 7 <= len(cloudy)]
    default_settings = DineofSettings(min(DEFAULT_DINEOF_RANK, ranks[-1]), use_temporal_filter=True, toliter=1e-3)
    candidates = [DineofSettings(*settings) for settings in product(ranks, (False, True), (False, True))]
    tuned = tune_dineof(cloudy, truth, candidates)
    series = pd.DataFrame(cloudy.reshape(len(cloudy), -1))
    interpolated = series.interpolate(limit_direction="both").to_numpy().reshape(cloudy.shape)

    fills = (result.filled, fill_by_dineof(cloudy, default_settings), tuned.filled, interpolated)
    ours, default, best, linear = (f"{compute_gap_error(fill, cloudy, truth):.3g}" for fill in fills)
    times = [format_duration(seconds) for seconds in (fill_seconds, fill_seconds + std_seconds, tuned.seconds)]
    print_row(name, format_shape(truth.shape), ours, f"{coverage:.0%}", *times[:2], default, best, times[2], linear)
    return FilledRecord(cloudy, result.filled, tuned)


def draw_picture(record: xr.DataArray, result: FilledRecord, path: Path) -> None:
    """Draw the month whose ratio of our error to DINEOF's is the median, among those with at least typical cloud."""
    truth = record.values
    is_gap = find_scored_gaps(result.cloudy, truth)
    fills = {"ttcov_nb": result.filled, "DINEOF, tuned on the truth": result.best_dineof.filled}
    our_squares, dineof_squares = (np.sum((fill - truth) ** 2, axis=(1, 2), where=is_gap) for fill in fills.values())
    gap_counts = is_gap.sum(axis=(1, 2))
    months = np.flatnonzero(gap_counts >= np.median(gap_counts))
    month = months[np.argsort(our_squares[months] / dineof_squares[months])[len(months) // 2]]

    zero_celsius = 273.15
    temperature_style = {"cmap": "magma", "norm": Normalize(*np.nanquantile(truth[month] - zero_celsius, [0, 1]))}
    error_style = {"cmap": "RdBu_r", "norm": Normalize(-1.5, 1.5)}
    figure, axes = plt.subplots(3, 2, figsize=(10, 3.9), sharex=True, sharey=True, layout="constrained")

    def draw_map(ax: plt.Axes, title: str, values: np.ndarray, style: dict[str, object]) -> None:
        ax.pcolormesh(record.longitude, record.latitude, values, **style)
        ax.set_title(title, loc="left", fontsize=10, pad=3)
        ax.set_facecolor("0.85")
        ax.set_xticks([160, 180, 200, 220, 240, 260], ["160°E", "180°", "160°W", "140°W", "120°W", "100°W"])
        ax.set_yticks([-4, 0, 4], ["4°S", "0°", "4°N"])
        ax.tick_params(labelsize=8, length=0)
        ax.spines[:].set_visible(False)

    date = record.time[month].dt.strftime("%B %Y").item()
    input_title = f"Input: {date}, one of {len(truth)} cloudy months"
    draw_map(axes[0, 0], input_title, result.cloudy[month] - zero_celsius, temperature_style)
    draw_map(axes[0, 1], "Truth", truth[month] - zero_celsius, temperature_style)
    for (fill_ax, error_ax), (name, fill) in zip(axes[1:], fills.items()):
        error_title = f"Its error: {compute_gap_error(fill, result.cloudy, truth):.2f} K RMS over all months"
        draw_map(fill_ax, f"Filled by {name}", fill[month] - zero_celsius, temperature_style)
        draw_map(error_ax, error_title, fill[month] - truth[month], error_style)

    for colorbar_axes, label in ((axes[:1, 1], "°C"), (axes[1:, 1], "K")):
        colorbar = figure.colorbar(colorbar_axes[0].collections[0], ax=colorbar_axes, aspect=8 * len(colorbar_axes))
        colorbar.set_label(label, fontsize=8, rotation=0, labelpad=8)
        colorbar.ax.tick_params(labelsize=8)
        colorbar.outline.set_visible(False)
    figure.supxlabel(OSTIA_CREDIT, fontsize=7.5, color="0.4")
    figure.savefig(path, dpi=130)


def run_records(arguments: argparse.Namespace) -> None:
    print_header("RMS error at the hidden values, and the coverage of our 95% intervals", COLUMNS)
    for name, (truth, cloudy) in load_records(arguments.data).items():
        with report_failure(name):
            result = compare_methods(name, truth, cloudy, DINEOF_RANKS[: 1 if arguments.quick else None])
            if name == "ostia" and arguments.picture:
                draw_picture(load_ostia(), result, arguments.picture)


def run_year(arguments: argparse.Namespace) -> None:
    shape = (20, 20) if arguments.quick else (100, 100)
    truth = make_field(365, shape, land_fraction=0.2, autocorrelation=0.7)
    print_header("A simulated year of daily images, with 20% land and 45% cloud", COLUMNS)
    compare_methods("year", truth, add_clouds(truth, 0.45), DINEOF_RANKS[-1:])


SECTIONS = {"records": run_records, "year": run_year}

if __name__ == "__main__":
    parser = create_parser(__doc__, SECTIONS)
    add_data_option(parser)
    parser.add_argument("--picture", type=Path, metavar="PNG", help="draw OSTIA, as in docs/images/gap_filling.png")
    run_sections(SECTIONS, parser.parse_args())
