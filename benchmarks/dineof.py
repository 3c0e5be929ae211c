"""The ``pydineof`` package, called on a NumPy record and tuned against the truth."""

import io
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pydineof
import xarray as xr
from metrics import compute_gap_error
from timing import measure_call

# pydineof fills log(x) in single precision and drops x <= 0. Passing exp(anomaly / scale) makes it fill the anomalies
# themselves, for data of any sign.
_SCALE_IN_STANDARD_DEVIATIONS = 10


@dataclass(frozen=True)
class DineofSettings:
    max_rank: int
    """pydineof's ``nev``. It cross-validates the ranks up to this one, and needs ``max_rank + 7`` samples."""
    use_temporal_filter: bool = False
    """Whether to smooth along time, at pydineof's default strength."""
    remove_cell_means: bool = False
    """Whether to remove each cell's mean first. pydineof itself removes only the overall mean."""
    toliter: float = 1e-2
    """The convergence threshold. pydineof's default is 1e-3, which takes several times as long."""


@dataclass(frozen=True)
class DineofResult:
    settings: DineofSettings
    filled: np.ndarray
    rms_error: float
    seconds: float


def fill_by_dineof(cloudy: np.ndarray, settings: DineofSettings) -> np.ndarray:
    """Fill the gaps of ``cloudy``, whose first axis is time. A cell without any data stays NaN."""
    rows = cloudy.reshape(len(cloudy), -1)
    has_data = np.isfinite(rows).any(axis=0)
    observed = rows[:, has_data]
    mean = np.nanmean(observed, axis=0 if settings.remove_cell_means else None)
    scale = _SCALE_IN_STANDARD_DEVIATIONS * np.nanstd(observed - mean)
    positive = np.exp((observed - mean) / scale)
    data = xr.DataArray(positive[:, None], {"time": np.arange(len(rows))}, ("time", "y", "x"))

    with redirect_stdout(io.StringIO()):
        result = pydineof.run_2D(
            data,
            nev=settings.max_rank,
            ncv=min(len(rows) - 1, 2 * settings.max_rank + 6),
            toliter=settings.toliter,
            numit=3 if settings.use_temporal_filter else 0,
            rec=False,
            seed=0,
        )

    reconstruction = mean + scale * np.log(result.values[:, 0].astype(float))
    filled = rows.copy()
    filled[:, has_data] = np.where(np.isnan(observed), reconstruction, observed)
    return filled.reshape(cloudy.shape)


def tune_dineof(cloudy: np.ndarray, truth: np.ndarray, candidates: Iterable[DineofSettings]) -> DineofResult:
    """Return the run with the smallest true error, among ``candidates`` and the best of them at ``toliter=1e-3``.

    Its ``seconds`` are those of that one run, so the tuning is not counted.
    """

    def evaluate_settings(settings: DineofSettings) -> DineofResult:
        filled, seconds = measure_call(partial(fill_by_dineof, cloudy, settings))
        return DineofResult(settings, filled, compute_gap_error(filled, cloudy, truth), seconds)

    best = min(map(evaluate_settings, candidates), key=lambda result: result.rms_error)
    converged = evaluate_settings(replace(best.settings, toliter=1e-3))
    return converged if converged.rms_error < best.rms_error else best
