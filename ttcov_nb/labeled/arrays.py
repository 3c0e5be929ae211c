"""Validation of the arrays and operators that users pass."""

import textwrap
from typing import Any

import numpy as np
from scipy.sparse import issparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from ..covariance.observation import SparseOperator
from ..data.samples import is_dask_array
from ..data.statistics import check_fill_value
from ..linalg.elementwise import to_double
from ..runtime import Array

NUMERIC_KINDS = "biufc"


def format_argument(value: Any) -> str:
    """Return a description of an argument that fits on one line of an error message."""
    if hasattr(value, "coords"):
        return f"a {type(value).__name__}"
    return textwrap.shorten(repr(value), 80)


def to_numeric_array(values: Any, name: str) -> Any:
    """Return ``values`` as a numeric NumPy, masked or dask array, without copying. ``name`` is for error messages."""
    if hasattr(type(values), "magnitude"):
        raise TypeError(
            f"{name} has units, which a plain array's model cannot check. Pass its .magnitude, or use xarray"
        )
    if isinstance(values, list | tuple):
        values = np.ma.array(values)
    elif isinstance(values, np.matrix):
        values = np.asarray(values)
    elif not isinstance(getattr(values, "chunksize", None), tuple):  # Of the dask collections, only arrays have it.
        values = np.asanyarray(values)
    if values.dtype.kind not in NUMERIC_KINDS:
        raise TypeError(f"{name} must hold numbers, not {values.dtype}. Convert it, as in .astype(float)")
    return values


def check_finite_or_nan(values: Any, name: str) -> Array:
    """Return ``values`` in double precision with NaN at masked entries. Reject infinities and common fill values."""
    if is_dask_array(values):
        values = values.compute()
    array = to_double(values).reshape(np.shape(values))
    components = array.reshape(-1).view(float)
    max_magnitude = max(np.fmax.reduce(components, initial=0.0), -np.fmin.reduce(components, initial=0.0))
    if max_magnitude == np.inf:
        raise ValueError(f"{name} has infinite values. Replace them with NaN to treat them as gaps")
    check_fill_value(max_magnitude)
    return array


def check_variances(values: Array, name: str) -> Array:
    """Return ``values`` if they are all real, finite and nonnegative."""
    requirement = f"{name} must be real, finite and not negative wherever it applies"
    if np.iscomplexobj(values):
        raise ValueError(f"{requirement}; it has dtype {values.dtype}")
    is_valid = np.isfinite(values) & (values >= 0)
    if not is_valid.all():
        raise ValueError(f"{requirement}; it has the value {values[~is_valid].flat[0]}")
    return values


def broadcast_values(values: Any, shape: tuple[int, ...], name: str) -> Array:
    """Return a read-only double-precision view of ``values`` with this ``shape``."""
    array = to_double(to_numeric_array(values, name)).reshape(np.shape(values))
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise ValueError(f"{name} of shape {array.shape} does not broadcast to {shape}") from None


def check_operator(H: Any, cell_count: int) -> LinearOperator:
    """Return the observation operator ``H`` as a LinearOperator that has an adjoint."""
    if not isinstance(H, LinearOperator):
        H = H.tocsr() if issparse(H) else np.atleast_2d(to_double(to_numeric_array(H, "H")))
        entries = H.data if issparse(H) else H
        if not np.isfinite(entries).all():
            raise ValueError("H has NaN or infinite entries. Set the entries of unused cells to zero")
    if H.ndim != 2 or H.shape[1] != cell_count:
        raise ValueError(f"H must have shape (observations, {cell_count}), with one column per cell; got {H.shape}")
    operator = SparseOperator(H) if issparse(H) else aslinearoperator(H)
    try:
        operator.rmatvec(np.zeros(operator.shape[0]))
    except NotImplementedError:
        raise ValueError("H must have an adjoint: give the LinearOperator an rmatvec") from None
    return operator


def resolve_noise(noise: Any, is_on_grid: bool) -> Any:
    """Return ``noise``, or its default of 0 for observations on the grid. Other observations have no default."""
    if noise is not None:
        return noise
    if is_on_grid:
        return 0.0
    raise ValueError(
        "noise is required for observations at points or through H, got noise=None. Pass the variance of their error, "
        "including the error of representing them on the grid. noise=0 fits them exactly, which amplifies any error"
    )
