"""Fill a cloudy record from itself, by ``fit(cloudy).impute(cloudy)`` and by DINEOF (the ``pydineof`` package).

Our fit has its default settings. DINEOF's rank, centering and tolerance are tuned against the hidden truth, with and
without its temporal filter, and only its best run is timed.
"""

import argparse
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import iris_sample_data
import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from cubes import add_data_option, load_gaussian_cubes
from dineof import DineofResult, DineofSettings, tune_dineof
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
from scipy.ndimage import gaussian_filter
from timing import measure_call

import ttcov_nb as tt

CLOUD_FRACTION = 0.3
DINEOF_RANKS = (3, 5, 7, 10, 16)
COLUMNS = ("Record", "Method", "RMS error", "Time", "Coverage of 95% intervals", "Tuned settings")
OSTIA_CREDIT = "OSTIA sea surface temperature: Met Office, UK Open Government Licence. The clouds are simulated."


@dataclass(frozen=True)
class FilledRecord:
    cloudy: np.ndarray
    filled: np.ndarray
    best_dineof: DineofResult


def hide_clouds(record: np.ndarray, widths: tuple[float, float]) -> np.ndarray:
    """Hide `CLOUD_FRACTION` of ``record``, where white noise, smoothed by ``widths`` along the map, is highest."""
    noise = np.random.default_rng(0).standard_normal(record.shape)
    density = gaussian_filter(noise, widths, axes=(-2, -1))
    return np.where(density > np.quantile(density, 1 - CLOUD_FRACTION), np.nan, record)


def compare_methods(name: str, truth: np.ndarray, cloudy: np.ndarray, quick: bool) -> FilledRecord:
    """Print a row for our fit and for each variant of DINEOF. Our time includes the fit, but not the intervals."""
    name = f"{name}, {format_shape(truth.shape)}"
    model, fit_seconds = measure_call(partial(tt.fit, cloudy, progress=False))
    filled, impute_seconds = measure_call(partial(model.impute, cloudy))
    _, std = model.impute(cloudy, return_std=True)
    is_scored = find_scored_gaps(cloudy, truth)
    coverage = compute_coverage((filled - truth)[is_scored], std[is_scored])
    error = compute_gap_error(filled, cloudy, truth)
    print_row(name, "ttcov_nb", f"{error:.3f}", format_duration(fit_seconds + impute_seconds), f"{coverage:.0%}", "")

    ranks = [rank for rank in DINEOF_RANKS[: 1 if quick else None] if rank + 7 <= len(cloudy)]
    results = []
    for method, use_filter in (("DINEOF", False), ("DINEOF with its temporal filter", True)):
        candidates = [DineofSettings(rank, use_filter, center) for rank, center in product(ranks, (False, True))]
        result = tune_dineof(cloudy, truth, candidates)
        results.append(result)
        settings = f"nev={result.settings.max_rank}, toliter={result.settings.toliter:g}"
        if result.settings.remove_cell_means:
            settings += ", cell means removed"
        print_row(name, method, f"{result.rms_error:.3f}", format_duration(result.seconds), "", settings)
    return FilledRecord(cloudy, filled, min(results, key=lambda result: result.rms_error))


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


def run_ostia(arguments: argparse.Namespace) -> None:
    dataset = xr.load_dataset(Path(iris_sample_data.path, "ostia_monthly.nc"))
    record = dataset.surface_temperature[:, :, 180:330].astype(float)
    if arguments.quick:
        record = record[:, ::2, ::5]
    print_header(f"OSTIA in the equatorial Pacific, with {CLOUD_FRACTION:.0%} cloud; errors in K", COLUMNS)
    cloudy = hide_clouds(record.values, widths=(2, 2) if arguments.quick else (5, 8))
    result = compare_methods("OSTIA", record.values, cloudy, arguments.quick)
    if arguments.picture:
        draw_picture(record, result, arguments.picture)


def run_cubes(arguments: argparse.Namespace) -> None:
    """Fill the first 48 samples of each map. Each variable or level is divided by its RMS anomaly, as DINEOF needs."""
    print_header(f"Further records, with {CLOUD_FRACTION:.0%} cloud; errors in standard deviations", COLUMNS)
    for cube in load_gaussian_cubes(arguments.data):
        if not cube.is_map:
            continue
        with report_failure(cube.name):
            record = cube.subsample_cells(150 if arguments.quick else 2100).samples[:48]
            masked = np.ma.masked_invalid(record)
            level_mean = masked.mean(axis=(0, -2, -1), keepdims=True)
            level_std = np.sqrt(masked.var(axis=0, keepdims=True).mean(axis=(-2, -1), keepdims=True))
            truth = ((masked - level_mean) / level_std).filled(np.nan)
            compare_methods(cube.name, truth, hide_clouds(truth, widths=(2, 2)), arguments.quick)


SECTIONS = {"ostia": run_ostia, "cubes": run_cubes}

if __name__ == "__main__":
    parser = create_parser(__doc__, SECTIONS)
    add_data_option(parser)
    parser.add_argument("--picture", type=Path, metavar="PNG", help="draw OSTIA, as in docs/images/gap_filling.png")
    run_sections(SECTIONS, parser.parse_args())
