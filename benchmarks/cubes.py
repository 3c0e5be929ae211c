"""Real data for the benchmarks. Each netCDF file in ``--data DIR`` holds one DataArray, with its samples first."""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import xarray as xr


@dataclass(frozen=True)
class Cube:
    name: str
    samples: np.ndarray
    subjects: np.ndarray | None = None  # one label a sample, if the file has a "subject" coordinate
    is_map: bool = False  # whether the last two modes are latitude and longitude

    def select_samples(self, index: np.ndarray | slice) -> Self:
        subjects = None if self.subjects is None else self.subjects[index]
        return replace(self, samples=self.samples[index], subjects=subjects)

    def split_samples(self) -> tuple[Self, Self]:
        """Return the first three quarters of the samples, or of the subjects if there are any, and the rest."""
        labels = np.arange(len(self.samples)) if self.subjects is None else self.subjects
        unique_labels = list(dict.fromkeys(labels))
        is_test = np.isin(labels, unique_labels[len(unique_labels) * 3 // 4 :])
        return self.select_samples(~is_test), self.select_samples(is_test)

    def subsample_cells(self, max_cell_count: int) -> Self:
        """Keep every second label of the longest mode, until at most ``max_cell_count`` cells remain."""
        samples = self.samples
        while samples[0].size > max_cell_count:
            axis = 1 + int(np.argmax(samples.shape[1:]))
            samples = samples.take(np.arange(0, samples.shape[axis], 2), axis)
        return replace(self, samples=samples)


def add_data_option(parser: argparse.ArgumentParser, required: bool = False) -> None:
    parser.add_argument("--data", type=Path, required=required, metavar="DIR", help="a directory of netCDF cubes")


def load_cubes(directory: Path | None) -> list[Cube]:
    if directory is None:
        return []
    paths = sorted(directory.glob("*.nc"))
    if not paths:
        raise FileNotFoundError(f"--data={directory} holds no .nc file")
    cubes = []
    for path in paths:
        data = xr.load_dataarray(path)
        subjects = data["subject"].values if "subject" in data.coords else None
        is_map = data.dims[-2:] == ("lat", "lon")
        cubes.append(Cube(path.stem, data.values.astype(float), subjects, is_map))
    return cubes


def load_gaussian_cubes(directory: Path | None) -> list[Cube]:
    """Load the cubes that have a meaningful held-out Gaussian likelihood.

    They have at least 20 samples, and fewer than 40% of their values are missing or zero (as sea ice mostly is).
    """
    return [
        cube
        for cube in load_cubes(directory)
        if len(cube.samples) >= 20 and np.mean(np.isnan(cube.samples) | (cube.samples == 0)) < 0.4
    ]
