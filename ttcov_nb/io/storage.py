"""Models as netCDF files. docs/file-format.md describes the format."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..covariance.covariance import Covariance, DefiniteCovariance, TrainCovariance
from ..covariance.whitening import Whitening
from ..decomposition.train import TensorTrain
from ..estimation.estimate import Estimate, FitReport, Hyperparameters, Spectra
from ..labeled.array_layout import Layout
from ..runtime import Array
from ..runtime.deferred import Deferred
from . import legacy, netcdf
from .codec import dumps, loads
from .labels import describe_labels, read_layout
from .netcdf import Contents
from .terms import MODE_NAMES, describe_terms, name_dims, read_terms

FORMAT_VERSION = 4
_VERSION_ATTRIBUTE = "ttcov_format_version"
_WHITENED_DIMS = ("a", "b", "c")

# The attributes of `FitReport` and `Hyperparameters`, by their stored names. Every other field is not stored.
_REPORT_ENTRIES = {
    "method": "method",
    "rank_rule": "rank_rule",
    "n_iter": "n_iter",
    "centered": "centered",
    "robust": "robust",
    "n_samples": "n_samples",
    "n_effective": "n_effective",
    "n_empty": "n_empty",
    "n_gaps": "n_gaps",
    "redraw_rounds": "redraw_rounds",
    "choices": "choices",
    "penalties": "penalties",
    "criterion": "criterion",
    "scores": "scores",
    "score": "score",
    "separable_score": "separable_score",
    "mean_distance": "mean_distance",
    "coverage": "held_out_coverage",
    "notes": "warnings",
    "sample_options": "sample_options",
}
_REPORT_VARIABLES = {name: name for name in ("screen", "changes", "outliers")}
_SPECTRA_VARIABLES = ("left_spectrum", "right_spectrum", "noise_levels")
_HYPERPARAMETER_ENTRIES = {name: name for name in ("cell_power", "n_leading", "ranks", "n_iter", "weights")}


def _describe_whitening(whitening: Whitening) -> Contents:
    arrays: Contents = {}
    if whitening.cell_scales is not None:
        arrays["cell_scales"] = MODE_NAMES, whitening.cell_scales
    if whitening.spectral_scales is not None:
        arrays["gains"] = _WHITENED_DIMS, whitening.spectral_scales
    for mode, (dim, whitened_dim) in enumerate(zip(MODE_NAMES, _WHITENED_DIMS)):
        arrays[f"scales_{dim}"] = (dim,), whitening.label_scales[mode]
        arrays[f"vectors_{dim}"] = (dim, whitened_dim), whitening.eigenvectors[mode]
        arrays[f"values_{dim}"] = (whitened_dim,), whitening.eigenvalues[mode]
    return arrays


def _read_whitening(arrays: dict[str, Array]) -> Whitening | None:
    if "scales_p" not in arrays:
        return None
    return Whitening(
        label_scales=tuple(arrays[f"scales_{dim}"] for dim in MODE_NAMES),
        eigenvectors=tuple(arrays[f"vectors_{dim}"] for dim in MODE_NAMES),
        eigenvalues=tuple(arrays[f"values_{dim}"] for dim in MODE_NAMES),
        cell_scales=arrays.get("cell_scales"),
        spectral_scales=arrays.get("gains"),
    )


def _describe_report(report: FitReport) -> tuple[dict[str, Any], Contents]:
    """Held-out distances are stored only if they were computed, so saving fits nothing."""
    entries = {name: getattr(report, attribute) for name, attribute in _REPORT_ENTRIES.items()}
    variables = {name: getattr(report, attribute) for name, attribute in _REPORT_VARIABLES.items()}
    variables |= zip(_SPECTRA_VARIABLES, report.spectra.get())
    if report.held_out_distances.computed_value is not None:
        variables["held_out_distances"] = report.held_out_distances.computed_value
    return entries, {name: name_dims(name, values) for name, values in variables.items()}


def _read_report(entries: dict[str, Any], arrays: dict[str, Array]) -> FitReport:
    fields = {attribute: entries[name] for name, attribute in _REPORT_ENTRIES.items() if name in entries}
    fields |= {attribute: arrays[name] for name, attribute in _REPORT_VARIABLES.items() if name in arrays}
    if "noise_levels" in arrays:
        fields["spectra"] = Deferred(Spectra(*(arrays[name] for name in _SPECTRA_VARIABLES)))
        fields["held_out_distances"] = Deferred(arrays.get("held_out_distances"))
    return FitReport(**fields)


def _read_estimate(arrays: dict[str, Array], attrs: dict[str, Any]) -> Estimate:
    missing_names = set(attrs["contents"].split()) - set(arrays)
    if missing_names:
        raise KeyError(*missing_names)
    entries = loads(attrs["record"])
    report = _read_report(entries, arrays)
    whitening = _read_whitening(arrays)
    train = TensorTrain(arrays["train_U"], arrays["train_W"], arrays["train_V"])
    if attrs[_VERSION_ATTRIBUTE] == 1:
        return legacy.read_format_1(arrays, train, whitening, report, entries["noise_variance"])

    terms = read_terms(json.loads(attrs["terms"]), arrays)
    support = arrays["support"] != 0
    covariance: Covariance = (
        TrainCovariance(terms, support) if whitening is None else DefiniteCovariance(terms, support, whitening)
    )
    estimate = Estimate(covariance, arrays["mean"], train, report)
    if attrs[_VERSION_ATTRIBUTE] == 2:
        return legacy.upgrade_format_2(estimate, arrays)
    if "hyperparameters" not in attrs:
        return estimate
    stored = loads(attrs["hyperparameters"])
    fields = {attribute: stored[name] for name, attribute in _HYPERPARAMETER_ENTRIES.items()}
    return estimate._replace(hyperparameters=Hyperparameters(**fields))


def save(target: Path, estimate: Estimate, layout: Layout) -> None:
    """Write a model in the current format."""
    covariance = estimate.covariance
    arrays: Contents = {
        "mean": (MODE_NAMES, estimate.mean),
        "support": (MODE_NAMES, covariance.support.astype(np.int8)),
        "train_U": (("j", "p", "p_2"), estimate.train.U),
        "train_W": (("j", "k", "q", "q_2"), estimate.train.W),
        "train_V": (("k", "r", "r_2"), estimate.train.V),
    }
    if isinstance(covariance, DefiniteCovariance):
        arrays |= _describe_whitening(covariance.whitening)
    term_entries = describe_terms(covariance.terms, arrays)
    report_entries, report_arrays = _describe_report(estimate.report)
    layout_entries, label_arrays = describe_labels(layout)
    arrays |= report_arrays | label_arrays

    attrs = {
        _VERSION_ATTRIBUTE: FORMAT_VERSION,
        "layout": dumps(layout_entries),
        "record": dumps(report_entries),
        "terms": json.dumps(term_entries),
        "contents": " ".join(arrays),
    }
    if estimate.hyperparameters is not None:
        entries = _HYPERPARAMETER_ENTRIES.items()
        attrs["hyperparameters"] = dumps(
            {name: getattr(estimate.hyperparameters, attribute) for name, attribute in entries}
        )
    netcdf.write(target, arrays, attrs)


def load(path: str | PathLike[str]) -> tuple[Estimate, Layout]:
    """Read a model of any released format."""
    arrays, attrs = netcdf.read(path, version_attribute=_VERSION_ATTRIBUTE)
    version = attrs[_VERSION_ATTRIBUTE]
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has format version {version}, and this ttcov_nb reads up to {FORMAT_VERSION}. Upgrade ttcov_nb"
        )
    try:
        return _read_estimate(arrays, attrs), read_layout(loads(attrs["layout"]), arrays)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is a damaged ttcov_nb model: cannot read {error}") from error
