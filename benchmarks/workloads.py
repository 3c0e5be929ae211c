"""The problems and operations that ``large_grid.py`` times. They use only the public API, so any release can run them.

A workload takes a `Fixture`, prepares its inputs, and returns the call to be timed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import xarray as xr
from fields import Shape, add_clouds, make_field
from metrics import compute_gap_error
from timing import Task

lazy import ttcov_nb as tt  # A worker process selects its release before the first use.

NOISE_VARIANCE = 0.04
PAPER_RANKS = (7, 9)

type Workload = Callable[[Fixture], Task]


@dataclass(frozen=True)
class Problem:
    """A seeded data set, and the way it is passed to the library.

    With ``train_ranks``, the samples come from a tensor train of those ranks, and the fit is given them. Otherwise
    they come from `fields.make_field`. ``gap_fraction`` of each fitted sample is hidden by clouds.
    """

    shape: Shape
    sample_count: int = 40
    land_fraction: float = 0.0
    gap_fraction: float = 0.0
    autocorrelation: float = 0.0
    train_ranks: tuple[int, int] | None = None
    interface: Literal["arrays", "accessor", "dask"] = "accessor"


class Fixture:
    """A problem's fitted samples, four held-out samples and, after `fit`, its model."""

    model: tt.Model

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.dims = ("level", "y", "x")[-len(problem.shape) :]
        total_count = problem.sample_count + 4
        if problem.train_ranks:
            samples = tt.simulate.tensor_train(total_count, problem.shape, problem.train_ranks, seed=0).samples
        else:
            samples = make_field(total_count, problem.shape, problem.land_fraction, 0, problem.autocorrelation)
        self.complete_samples = samples[: problem.sample_count]
        self.test_samples = samples[problem.sample_count :]
        self.samples = self.complete_samples
        if problem.gap_fraction:
            self.samples = add_clouds(self.complete_samples, problem.gap_fraction)

    def convert_samples(self, samples: np.ndarray) -> Any:
        """Return ``samples`` as the array type of the problem's interface."""
        if self.problem.interface == "arrays":
            return samples
        coords = {dim: np.arange(length, dtype=float) for dim, length in zip(self.dims, self.problem.shape)}
        data = xr.DataArray(samples, coords, ("time", *self.dims))
        if self.problem.interface == "dask":
            return data.chunk(time=max(2, len(samples) // 4))
        return data

    def fit(self) -> None:
        data = self.convert_samples(self.samples)
        ranks = self.problem.train_ranks or "auto"
        if self.problem.interface == "arrays":
            self.model = tt.fit(data, ranks, progress=False)
        else:
            self.model = data.ttcov.fit(self.dims, "time", ranks=ranks, progress=False)


def prepare_fit(fixture: Fixture) -> Task:
    return fixture.fit


def prepare_refit(fixture: Fixture) -> Task:
    return partial(fixture.model.refit, fixture.convert_samples(fixture.samples), progress=False)


def prepare_method(fixture: Fixture, name: str, sample_count: int = 1) -> Task:
    """Apply the model's method ``name`` to held-out samples, and compute the result if it is lazy."""
    method = getattr(fixture.model, name)
    data = fixture.convert_samples(fixture.test_samples[:sample_count])
    return lambda: np.asarray(method(data))


def prepare_call(fixture: Fixture, name: str, arguments: tuple[int, ...] = ()) -> Task:
    """Call the model's method ``name``, which takes no samples."""
    return partial(getattr(fixture.model, name), *arguments)


def prepare_impute(
    fixture: Fixture, cloud_fraction: float = 0.3, sample_count: int = 1, return_std: bool = False
) -> Task:
    data = fixture.convert_samples(add_clouds(fixture.test_samples[:sample_count], cloud_fraction, seed=1))
    return lambda: np.asarray(fixture.model.impute(data, return_std=return_std))


def prepare_fill(fixture: Fixture, with_std: bool = False) -> Task:
    """Fill the samples from themselves; in a release without ``fill``, by ``fit`` and ``impute``."""
    data = fixture.convert_samples(fixture.samples)

    def fill_record() -> float:
        if hasattr(tt, "fill"):
            result = tt.fill(data, progress=False)
            filled = result.filled
            if with_std:
                np.asarray(result.std)
        else:
            filled = tt.fit(fixture.samples, progress=False).impute(fixture.samples)
        return compute_gap_error(np.asarray(filled), fixture.samples, fixture.complete_samples)

    return fill_record


def prepare_rank_change(fixture: Fixture) -> Task:
    """Move a slider of the explorer, which refits and redraws its first panel."""
    explorer = fixture.convert_samples(fixture.samples).ttcov.explore(fixture.dims, method="hardtth", ranks=PAPER_RANKS)

    def change_rank() -> None:
        explorer.k_slider.value = explorer.k_slider.value % 9 + 1

    return change_rank


def prepare_analysis(fixture: Fixture, observation_count: int, between_cells: bool = False) -> Task:
    """Compute the posterior mean and variance, from noisy observations of a held-out sample."""
    rng = np.random.default_rng(0)
    truth = fixture.test_samples[0]
    ocean_indices = np.flatnonzero(np.isfinite(truth))
    observed_indices = rng.choice(ocean_indices, observation_count, replace=False)
    values = truth.flat[observed_indices] + rng.normal(0, NOISE_VARIANCE**0.5, observation_count)

    if between_cells:
        coords = {}
        for dim, indices, length in zip(fixture.dims, np.unravel_index(observed_indices, truth.shape), truth.shape):
            coordinates = indices + rng.uniform(-0.45, 0.45, observation_count)
            coords[dim] = ("station", coordinates.clip(0, length - 1))
        observations = xr.DataArray(values, coords, "station")
    else:
        grid = np.full((1, *truth.shape), np.nan)
        grid.flat[observed_indices] = values
        observations = fixture.convert_samples(grid)[0]

    def compute_analysis() -> tuple[np.ndarray, np.ndarray]:
        posterior = fixture.model.condition(observations, noise=NOISE_VARIANCE)
        return np.asarray(posterior.mean), np.asarray(posterior.variance())

    return compute_analysis


def prepare_hardtth(fixture: Fixture, from_covariance: bool) -> Task:
    if from_covariance:
        covariance = np.cov(fixture.samples.reshape(len(fixture.samples), -1), rowvar=False)
        return partial(tt.fit_covariance, covariance, fixture.problem.shape, PAPER_RANKS)
    return partial(tt.fit, fixture.samples, PAPER_RANKS, "hardtth", progress=False)
