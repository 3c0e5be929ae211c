"""Validate ``groups``, ``sample_weight`` and ``classes``."""

from typing import Any

import numpy as np
import pandas as pd

from ..data.statistics import SampleMetadata
from ..linalg.elementwise import to_double
from ..runtime import Array

_MIN_RELATIVE_WEIGHT = 1e-30  # The square of a smaller weight would underflow.


def _check_length(values: Any, name: str, sample_count: int) -> Array:
    if np.shape(values) != (sample_count,):
        raise ValueError(
            f"{name} must hold one value for each of the {sample_count} samples; it has shape {np.shape(values)}"
        )
    return np.asanyarray(values)


def _encode_labels(labels: Any, name: str, sample_count: int) -> Array:
    """Integer codes from 0, in order of appearance. All missing labels share one code."""
    values = _check_length(labels, name, sample_count)
    if np.ma.isMaskedArray(values):
        values = np.array(values.tolist(), object)
    codes, _ = pd.factorize(values, use_na_sentinel=False)
    return codes


def _check_weights(sample_weight: Any, sample_count: int) -> Array:
    values = _check_length(sample_weight, "sample_weight", sample_count)
    if values.dtype.kind not in "biufc":
        raise TypeError(f"sample_weight must hold numbers, not {values.dtype}")
    weights = to_double(values)
    is_invalid = ~(np.isfinite(weights) & (weights.real >= 0) & np.isrealobj(weights))
    if is_invalid.any():
        index = is_invalid.argmax()
        raise ValueError(f"sample_weight must be real, finite and not negative; entry {index} is {weights[index]}")
    if not weights.any():
        raise ValueError("sample_weight must not be all zero")
    relative_weights = weights / weights.max()
    return np.where(relative_weights > _MIN_RELATIVE_WEIGHT, relative_weights, 0.0)


def create_metadata(
    sample_count: int, center: bool, groups: Any = None, sample_weight: Any = None, classes: Any = None
) -> SampleMetadata:
    """How each sample counts, from a user's arguments."""
    metadata = SampleMetadata.create_uniform(sample_count, center)
    if groups is not None:
        group_codes = _encode_labels(groups, "groups", sample_count)
        if not group_codes.any():
            raise ValueError("groups has only one label, so no group can be held out. Omit it to use contiguous blocks")
        metadata = metadata._replace(groups=group_codes)
    if classes is not None:
        if not center:
            raise ValueError("classes= removes each class's mean, so it cannot be combined with center=False")
        metadata = metadata._replace(classes=_encode_labels(classes, "classes", sample_count))
    if sample_weight is not None:
        metadata = metadata._replace(weights=_check_weights(sample_weight, sample_count))
    return metadata


def get_given_options(metadata: SampleMetadata) -> tuple[str, ...]:
    """The names of the arguments that differ from their defaults."""
    is_given = {
        "groups": metadata.groups is not None,
        "sample_weight": np.ptp(metadata.weights) > 0,
        "classes": metadata.classes.any(),
    }
    return tuple(name for name in is_given if is_given[name])
