"""Checks that new data lies on a model's grid, by the coordinates that are not matched as labels."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
import xarray as xr

from ..runtime import Array
from .align import match_coordinate_labels
from .axes import has_same_units, is_periodic
from .matching import compute_label_tolerance, format_label


def require_same_units(expected: xr.DataArray, data: xr.DataArray) -> None:
    """Raise a ValueError if ``data`` has the model's coordinate ``expected`` in other units."""
    if expected.name not in data.coords or has_same_units(expected, data[expected.name]):
        return
    expected_units = repr(expected.attrs["units"]) if "units" in expected.attrs else "undeclared units"
    raise ValueError(
        f"the coordinate {expected.name!r} is in {data[expected.name].attrs['units']!r}, and the model's in "
        f"{expected_units}. Convert it or, if they are the same units, change the attribute"
    )


def require_same_grid_units(grid: xr.Dataset, data: xr.DataArray) -> None:
    """Apply `require_same_units` to each coordinate along the grid's dims."""
    for coord in grid.coords.values():
        if coord.dims:
            require_same_units(coord, data)


def require_same_scalar(expected: xr.DataArray, data: xr.DataArray) -> None:
    """Raise a ValueError if ``data`` has the model's scalar coordinate ``expected`` with any other value."""
    name = expected.name
    if name not in data.coords:
        return
    require_same_units(expected, data)
    expected_labels = pd.Index(expected.values.ravel(), tupleize_cols=False)
    actual_labels = pd.Index(data[name].values.ravel(), tupleize_cols=False)
    if actual_labels.equals(expected_labels):
        return
    is_different = match_coordinate_labels(actual_labels, expected_labels, expected) < 0
    if is_different.any():
        raise ValueError(
            f"the model is at {name}={format_label(expected_labels[0])}, and the data has {name}="
            f"{format_label(actual_labels[is_different.argmax()])}. Select the same label or, to compare them "
            f"anyway, use drop_vars({name!r})"
        )


def _compare_values(expected: xr.DataArray, actual: Array) -> Array:
    """Return where ``actual``, whose last axes are those of ``expected``, equals it."""
    values = expected.values
    kinds = {values.dtype.kind, actual.dtype.kind}
    if "f" in kinds and kinds <= set("fiu"):
        finite_values = values[np.isfinite(values)].astype(float)
        spacing = np.ptp(finite_values) / max(values.shape) if finite_values.size else 0.0
        if is_periodic(expected, actual):
            actual = actual - 360 * np.round(np.nan_to_num(actual - values.astype(float)) / 360)
        tolerance = compute_label_tolerance(finite_values, spacing)
        return np.isclose(values, actual, rtol=0, atol=tolerance, equal_nan=True)
    values = np.broadcast_to(values, actual.shape)
    is_equal = pd.isna(values) & pd.isna(actual)
    is_present = pd.notna(values) & pd.notna(actual)
    is_equal[is_present] = values[is_present] == actual[is_present]
    return is_equal


def require_same_auxiliary_coords(grid: xr.Dataset, data: xr.DataArray) -> None:
    """Compare the coordinates that locate cells: those along dims without labels, and curvilinear ones.

    ``data`` must be in the grid's label order. Its coordinates may also have batch dims, as WRF's ``XLAT`` does.
    """
    for name, expected in grid.coords.items():
        unlabeled_dims: list[Hashable] = [
            dim for dim in expected.dims if dim not in grid.xindexes or dim not in data.xindexes
        ]
        is_locating = bool(unlabeled_dims) or (expected.ndim > 1 and expected.dtype.kind == "f")
        if not is_locating or name not in data.coords or not set(expected.dims) <= set(data[name].dims):
            continue
        actual = data[name].variable.transpose(..., *expected.dims).values
        is_equal = _compare_values(expected, actual)
        if not is_equal.all():
            index = np.unravel_index(is_equal.argmin(), is_equal.shape)
            raise ValueError(
                f"the data is on another grid along dim {(unlabeled_dims or expected.dims)[0]!r}: its coordinate "
                f"{name!r} is {format_label(actual[index])} where the model's is "
                f"{format_label(expected.values[index[-expected.ndim :]])}"
            )
