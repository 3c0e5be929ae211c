"""Real records with hidden values. Each is a pair of the truth and the record to fill, with time first."""

from pathlib import Path

import iris_sample_data
import numpy as np
import xarray as xr
from scipy.ndimage import gaussian_filter

type RecordPair = tuple[np.ndarray, np.ndarray]


def hide_clouds(truth: np.ndarray, widths: tuple[float, float], fraction: float) -> RecordPair:
    """Hide the ``fraction`` of values at which white noise, smoothed by ``widths`` along the map, is highest."""
    noise = np.random.default_rng(0).standard_normal(truth.shape)
    density = gaussian_filter(noise, widths, axes=(-2, -1))
    return truth, np.where(density > np.quantile(density, 1 - fraction), np.nan, truth)


def copy_gaps(truth: np.ndarray) -> RecordPair:
    """Hide 12% of the observed values under the gaps of random other times.

    Each time keeps a fifth of its values, and a cell that keeps fewer than three is left out.
    """
    rng = np.random.default_rng(0)
    is_known = ~np.isnan(truth)
    is_kept = is_known.copy()
    while is_kept.sum() >= 0.88 * is_known.sum():
        target, source = rng.choice(len(truth), 2, replace=False)
        remaining = is_kept[target] & is_known[source]
        if 5 * remaining.sum() >= is_known[target].sum():
            is_kept[target] = remaining
    truth = np.where(is_kept.sum(axis=0) < 3, np.nan, truth)
    return truth, np.where(is_kept, truth, np.nan)


def hide_days(cube: np.ndarray) -> RecordPair:
    """Unroll 90 days of (day, station, pollutant, hour) in time, and hide 24 hours in every ten days."""
    truth = np.concatenate(np.moveaxis(cube[:90], 3, 1))
    is_hidden = (np.arange(len(truth)) - 30) % 120 < 12
    return truth, np.where(is_hidden[:, None, None], np.nan, truth)


def load_ostia() -> xr.DataArray:
    """The equatorial Pacific."""
    dataset = xr.load_dataset(Path(iris_sample_data.path, "ostia_monthly.nc"))
    return dataset.surface_temperature[:, :, 180:330].astype(float)


def load_records(directory: Path | None) -> dict[str, RecordPair]:
    """OSTIA, and the records of a data ``directory`` whose subdirectory gappy/ holds those with real gaps."""
    records = {"ostia": hide_clouds(load_ostia().values, (5, 8), 0.3)}
    if directory is None:
        return records

    def load_values(path: Path) -> np.ndarray:
        return xr.load_dataarray(path).values.astype(float)

    records["storm1996"] = hide_clouds(load_values(directory / "storm1996.nc")[:, 0], (3, 3), 0.4)
    records["global_temperature"] = hide_clouds(load_values(directory / "global_temperature.nc"), (3, 3), 0.4)
    records |= {path.stem: copy_gaps(load_values(path)) for path in sorted(directory.glob("gappy/*.nc"))}
    return records | {"beijing_air": hide_days(load_values(directory / "beijing_air.nc"))}
