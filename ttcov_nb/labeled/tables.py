"""Validation of pandas tables, and matching of their labels."""

from itertools import combinations
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from ..runtime import Array
from .arrays import NUMERIC_KINDS
from .matching import format_label, match_labels, match_level_order, require_unique

_LONG_TABLE_HINT = (
    "A table needs one row per sample and one column per cell. Convert a long table with "
    "table.pivot(index=SAMPLE, columns=STATION, values=VALUE)"
)
_MIN_LONG_TABLE_ROWS = 12  # With fewer rows, two columns of counts can hold every pair of their values by chance.
_MAX_KEY_COLUMNS = 4  # Only the leading columns are searched for the keys of a long table.


def _convert_objects(values: pd.Series, description: str) -> pd.Series:
    """Convert an object Series that holds only numbers and missing values; raise a TypeError for any other."""
    present = values.dropna().astype(object)
    is_number = present.map(lambda value: isinstance(value, Number | np.bool_)).to_numpy(bool)
    if is_number.all() and not isinstance(values.dtype, pd.CategoricalDtype):
        is_complex = any(isinstance(value, complex) for value in present)
        return values.astype(object).where(values.notna(), np.nan).astype(complex if is_complex else float)
    is_unparsable = pd.to_numeric(present.astype(str), errors="coerce").isna().to_numpy()
    row = is_unparsable.argmax()
    example = f", such as {present.iloc[row]!r} at {format_label(present.index[row])}" if len(present) else ""
    raise TypeError(
        f"{description} must hold numbers, not {values.dtype}{example}. If it holds labels, move it to the index with "
        "set_index. If it holds numbers as text, check the header, sep, decimal and na_values of read_csv. "
        f"{_LONG_TABLE_HINT}"
    )


def convert_table_to_array(table: pd.DataFrame | pd.Series, name: str) -> Array:
    """Return the values as a NumPy array, with NaN for pandas' missing values. ``name`` is for error messages."""
    if isinstance(table, pd.Series):
        series = table if table.dtype.kind in NUMERIC_KINDS else _convert_objects(table, name)
        return convert_table_to_array(series.to_frame(), name)[:, 0]
    dtypes = set(table.dtypes)
    if len(dtypes) == 1 and all(isinstance(dtype, np.dtype) and dtype.kind in NUMERIC_KINDS for dtype in dtypes):
        return table.to_numpy()
    table = table.copy(deep=False)
    for index, (label, dtype) in enumerate(table.dtypes.items()):
        if dtype.kind not in NUMERIC_KINDS:
            table.isetitem(index, _convert_objects(table.iloc[:, index], f"column {format_label(label)} of {name}"))
    is_complex = any(dtype.kind == "c" for dtype in table.dtypes)
    return table.to_numpy(complex if is_complex else float, na_value=np.nan)


def _find_long_table_keys(table: pd.DataFrame) -> tuple[str, str] | None:
    """Describe two integer columns, or the index and one, that hold each pair of their values exactly once."""
    if len(table) < _MIN_LONG_TABLE_ROWS:
        return None
    keys = {"the index": table.index.to_flat_index()}
    for label, column in table.iloc[:, :_MAX_KEY_COLUMNS].items():
        if column.dtype.kind in "iu":
            keys[f"column {format_label(label)}"] = pd.Index(column)
    for first, second in combinations(keys, 2):
        counts = keys[first].nunique(), keys[second].nunique()
        is_factorial = min(counts) > 1 and counts[0] * counts[1] == len(table)
        if is_factorial and pd.MultiIndex.from_arrays([keys[first], keys[second]]).is_unique:
            return first, second
    return None


def require_wide_table(table: pd.DataFrame | pd.Series, name: str) -> None:
    """Raise a ValueError unless the table has one row per sample and one column per cell."""
    if isinstance(table, pd.Series) or (table.index.nlevels > 1 and table.shape[1] == 1):
        raise ValueError(
            f"{name} has a single column of values. {_LONG_TABLE_HINT}, or with table.unstack(STATION) if the "
            "stations are a level of its index"
        )
    if table.columns.empty:
        raise ValueError(f"{name} has no columns. If it was read from a file, check the sep of read_csv")
    if table.columns[:1].tolist() == ["Unnamed: 0"]:
        raise ValueError(f"column 'Unnamed: 0' of {name} holds the row labels of a file. Use read_csv(index_col=0)")
    keys = _find_long_table_keys(table)
    if keys is not None:
        raise ValueError(f"{name} is a long table: {keys[0]} and {keys[1]} identify its rows. {_LONG_TABLE_HINT}")


def match_table_labels(labels: pd.Index, index: pd.Index, name: str, index_description: str) -> Array:
    """Return the index of each of ``labels`` in ``index``; raise a ValueError for a duplicate or unknown label.

    Levels are matched by name if both have the same names, and otherwise by order.
    """
    labels = match_level_order(labels, index)
    if labels.equals(index) and labels.names == index.names:
        return np.arange(len(index))
    require_unique(labels, name)
    require_unique(index, index_description)
    if labels.nlevels == index.nlevels and set(labels.names) != set(index.names):
        labels = labels.set_names(index.names)
    indices = match_labels(labels, index)
    if (indices < 0).any():
        examples = ", ".join(map(format_label, index[:3])) + (", ..." if len(index) > 3 else "")
        raise ValueError(
            f"{name} has the label {format_label(labels[np.argmax(indices < 0)])}, which is not among "
            f"{index_description}: [{examples}]. "
            "Rename or drop it"
        )
    require_unique(index[indices], name)
    return indices


def reindex_values(values: Array, indices: Array, size: int, fill_value: Any = np.nan) -> Array:
    """Return an array with ``values`` at ``indices`` of a last axis of this ``size``, and ``fill_value`` elsewhere."""
    if np.array_equal(indices, np.arange(size)):
        return values
    result = np.full((*values.shape[:-1], size), fill_value, np.result_type(values, np.float32))
    result[..., indices] = values
    return result
