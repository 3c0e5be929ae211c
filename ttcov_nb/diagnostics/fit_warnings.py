"""Warnings about a fit, from what it recorded."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from warnings import warn

import numpy as np

from ..covariance.covariance import DefiniteCovariance
from ..estimation.estimate import Estimate, FitReport
from ..runtime import Ranks

_MIN_SIGNAL_TO_NOISE = 1.1  # of a singular value
_MAX_FINAL_CHANGE = 0.01
_MIN_SCORE_GAIN = 1e-3
_ITERATIVE_METHODS = ("hardtth", "tucker_hooi")


class FitWarning(UserWarning):
    """A fit excluded some samples or values."""


def warn_of_exclusions(messages: Sequence[str]) -> None:
    """Issue one `FitWarning` for all ``messages``, attributed to the user's call."""
    if messages:
        library_paths = (str(Path(__file__).parents[1]) + os.sep, contextlib.__file__)
        warn(" ".join(messages), FitWarning, skip_file_prefixes=library_paths)


def _check_ranks(report: FitReport, ranks: Ranks) -> list[str]:
    """Ranks that held-out samples did not choose may include components at the noise level."""
    if report.rank_rule in ("held-out", "penalty", "refit"):
        return []
    effect = "Shrinkage limits the harm" if report.method == "regularized" else "The fit includes that noise"
    spectra = report.spectra.get()
    warnings = []
    for name, singular_values, rank, noise_level in zip(
        "JK", (spectra.left, spectra.right), ranks, spectra.noise_levels
    ):
        is_signal = singular_values >= _MIN_SIGNAL_TO_NOISE * noise_level
        if 1 < rank <= len(singular_values) and np.isfinite(noise_level) and not is_signal[rank - 1]:
            signal_count = max(1, int(np.count_nonzero(is_signal)))
            warnings.append(
                f"The weakest of the {name} = {rank} components has the singular value "
                f"{singular_values[rank - 1]:.3g}, and sampling noise reaches {noise_level:.3g}; {signal_count} "
                f"{'exceeds' if signal_count == 1 else 'exceed'} it by 10%. {effect}, so lower {name} or add samples."
            )
    return warnings


def _check_held_out_scores(report: FitReport) -> list[str]:
    if report.method != "regularized" or report.rank_rule == "refit":
        return []
    if not report.criterion:
        return ["There were too few samples to hold any out, so the weights are defaults."]
    if report.score < report.separable_score + _MIN_SCORE_GAIN:
        return ["On held-out samples this fit is no better than the separable one."]
    return []


def find_fit_warnings(estimate: Estimate) -> list[str]:
    """The warnings about the samples, and then those about the fit."""
    report = estimate.report
    warnings = [*report.warnings, *_check_ranks(report, estimate.train.ranks)]
    if report.method in _ITERATIVE_METHODS and len(report.changes) and report.changes[-1] > _MAX_FINAL_CHANGE:
        warnings.append(f"The last iteration still changed the fit by {report.changes[-1]:.1%}. Raise n_iter.")
    warnings += _check_held_out_scores(report)
    if not isinstance(estimate.covariance, DefiniteCovariance) and (estimate.covariance.diagonal < 0).any():
        warnings.append('Some variances are negative. The default, method="regularized", is always positive definite.')
    return warnings
