"""Lookup of labels in a pandas index, with a tolerance for floating-point labels."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from ..runtime import Array

_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)


def format_label(label: Any) -> str:
    """Format a label for a message, without NumPy's type names."""
    if isinstance(label, tuple):
        return f"({', '.join(map(format_label, label))})"
    return str(label) if isinstance(label, np.number) else repr(label)


def require_unique(index: pd.Index, description: str) -> None:
    """Raise a ValueError, which starts with ``description``, if ``index`` has duplicates."""
    if not index.is_unique:
        raise ValueError(
            f"{description} has the label {format_label(index[index.duplicated()][0])} more than once, so its cells "
            "are ambiguous. Relabel it, or drop the duplicates"
        )


def compute_label_tolerance(values: Array, spacing: float) -> float:
    """Return an absolute tolerance that covers float32 arithmetic on ``values``, and is at most 5% of ``spacing``."""
    rounding_error = _FLOAT32_EPSILON * float(np.abs(values).max(initial=0))
    if not 0 < spacing < np.inf:
        return rounding_error / 2
    return min(max(4 * rounding_error, 1e-4 * spacing), 0.05 * spacing)


def get_levels(index: pd.Index) -> list[pd.Index]:
    """Return the values of each level, in order. pandas would take an index for an integer level name."""
    unnamed_index = index.set_names([None] * index.nlevels)
    return [unnamed_index.get_level_values(level) for level in range(index.nlevels)]


def _match_tuples(labels: pd.MultiIndex, index: pd.MultiIndex) -> Array:
    if Counter(labels.names) != Counter(index.names):
        return np.full(len(labels), -1)
    label_levels = get_levels(labels)
    if labels.names != index.names:
        label_levels = [label_levels[labels.names.index(name)] for name in index.names]
    label_codes = []
    index_codes = []
    for label_level, index_level in zip(label_levels, get_levels(index)):
        codes, distinct_labels = index_level.factorize(use_na_sentinel=False)
        index_codes.append(codes)
        label_codes.append(match_labels(label_level, distinct_labels))
    return pd.MultiIndex.from_arrays(index_codes).get_indexer(pd.MultiIndex.from_arrays(label_codes))


def _match_numbers(labels: pd.Index, index: pd.Index) -> Array:
    values = index.to_numpy(float)
    order = np.argsort(values)
    sorted_values = values[order]
    finite_values = sorted_values[np.isfinite(sorted_values)]
    tolerance = compute_label_tolerance(finite_values, np.diff(finite_values).min(initial=np.inf))
    targets = labels.to_numpy(float)
    sorted_index = pd.Index(sorted_values)
    exact_indices = sorted_index.get_indexer(targets)
    with np.errstate(invalid="ignore"):  # Infinite labels have no distance, and match exactly.
        nearest_indices = sorted_index.get_indexer(targets, method="nearest", tolerance=tolerance)
    indices = np.where(exact_indices < 0, nearest_indices, exact_indices)
    return np.where(indices < 0, -1, order[indices])


def match_labels(labels: pd.Index, index: pd.Index) -> Array:
    """Return the index of each of ``labels`` in a unique ``index``, or -1. Floats may differ by float32 rounding."""
    if labels.nlevels > 1 and index.nlevels > 1:
        return _match_tuples(labels, index)
    if labels.nlevels > 1 or index.nlevels > 1:
        return index.to_flat_index().get_indexer(labels.to_flat_index())
    labels = get_levels(labels)[0]  # A MultiIndex may have a single level.
    index = get_levels(index)[0]
    if index.hasnans:  # None, NaN and NA all match each other.
        is_missing = index.isna()
        present_indices = np.append(np.flatnonzero(~is_missing), -1)
        return np.where(labels.isna(), is_missing.argmax(), present_indices[match_labels(labels, index[~is_missing])])
    kinds = {labels.dtype.kind, index.dtype.kind}
    if "f" in kinds and kinds <= set("fiu") and not index.empty:
        return _match_numbers(labels, index)
    return index.get_indexer(labels)


def match_level_order(labels: pd.Index, index: pd.Index) -> pd.Index:
    """Return ``labels`` with its levels in the order of their names in ``index``. Unnamed levels match by order.

    `pandas.MultiIndex.equals` ignores the names, so two levels with equal values would be taken for each other.
    """
    if labels.nlevels == 1 or labels.nlevels != index.nlevels or labels.names == index.names:
        return labels
    if len(set(labels.names)) == labels.nlevels and set(labels.names) == set(index.names):
        return pd.MultiIndex.from_arrays(
            [get_levels(labels)[labels.names.index(name)] for name in index.names], names=index.names
        )
    if any(
        name is not None and name != other and name in index.names for name, other in zip(labels.names, index.names)
    ):
        raise ValueError(f"the levels {list(labels.names)} do not match the data's {list(index.names)}. Rename them")
    return labels
