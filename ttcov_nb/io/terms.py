"""A covariance's terms as JSON and named arrays. The stored names are fixed here, whatever the classes are called."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..covariance.covariance import WeightedTerm
from ..covariance.terms import (
    DiagonalTerm,
    LowRankTerm,
    LowRankUpdate,
    ScaledTerm,
    SeparableTerm,
    SquaredTrainTerm,
    TaperedTerm,
    Term,
    TrainTerm,
)
from ..runtime import Array
from .legacy import FORMAT_2_KINDS, StretchedTerm, WhitenedTrainTerm
from .netcdf import Contents

MODE_NAMES = ("p", "q", "r")


class _Kind(NamedTuple):
    term_type: type[Term]
    attributes: Mapping[str, str]  # by stored name


_KINDS = {
    "diagonal": _Kind(DiagonalTerm, {"variances": "variances"}),
    "low_rank": _Kind(LowRankTerm, {"rows": "rows"}),
    "low_rank_update": _Kind(LowRankUpdate, {name: name for name in ("rows", "gains", "duals")}),
    "tapered": _Kind(TaperedTerm, {"rows": "rows", "taper_roots": "taper_roots"}),
    "separable": _Kind(SeparableTerm, {"roots": "roots", "gains": "spectral_scales"}),
    "squared_train": _Kind(SquaredTrainTerm, {"factors": "factors"}),
    "scaled": _Kind(ScaledTerm, {"term": "term", "scales": "scales"}),
    "train": _Kind(TrainTerm, {"factors": "factors"}),
    "stretched": _Kind(StretchedTerm, {name: name for name in ("term", "patterns", "scores", "partners")}),
    "whitened_train": _Kind(WhitenedTrainTerm, {"factors": "factors", "roots": "roots", "gains": "spectral_scales"}),
}
_KIND_NAMES = {kind.term_type: name for name, kind in _KINDS.items()}


def name_dims(name: str, values: Array) -> tuple[tuple[str, ...], Array]:
    """An array with dims that no other variable shares."""
    return tuple(f"{name}_{axis}" for axis in range(values.ndim)), values


def _describe(name: str, value: Any, arrays: Contents) -> Any:
    """A term as a dict, a tuple of matrices as a list of names, and an array as its name in ``arrays``."""
    if isinstance(value, Term):
        kind_name = _KIND_NAMES[type(value)]
        description = {"kind": kind_name}
        for stored_name, attribute in _KINDS[kind_name].attributes.items():
            if getattr(value, attribute) is not None:
                description[stored_name] = _describe(f"{name}_{stored_name}", getattr(value, attribute), arrays)
        return description
    if isinstance(value, tuple):
        return [_describe(f"{name}_{mode}", matrix, arrays) for mode, matrix in zip(MODE_NAMES, value)]
    for existing_name, (_, existing) in arrays.items():
        if existing is value:
            return existing_name
    arrays[name] = name_dims(name, np.asarray(value))
    return name


def describe_terms(terms: Mapping[str, WeightedTerm], arrays: Contents) -> list[dict[str, Any]]:
    """The terms' description. Their arrays are added to ``arrays``, unless they are already there."""
    return [
        {"name": name, "weight": weight, "term": _describe(f"term_{name}", term, arrays)}
        for name, (weight, term) in terms.items()
    ]


def _restore(description: Any, arrays: Mapping[str, Array]) -> Any:
    if isinstance(description, str):
        return arrays[description]
    if isinstance(description, list):
        return tuple(arrays[name] for name in description)
    kind = _KINDS[FORMAT_2_KINDS.get(description["kind"], description["kind"])]
    stored_fields = {name: value for name, value in description.items() if name != "kind"}
    return kind.term_type(**{kind.attributes[name]: _restore(value, arrays) for name, value in stored_fields.items()})


def read_terms(entries: list[dict[str, Any]], arrays: Mapping[str, Array]) -> dict[str, WeightedTerm]:
    """The inverse of `describe_terms`."""
    return {entry["name"]: WeightedTerm(entry["weight"], _restore(entry["term"], arrays)) for entry in entries}
