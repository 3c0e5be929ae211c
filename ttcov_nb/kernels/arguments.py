"""Validate and convert the arguments of kernels. Each function has a Python form and an overload for jitted code."""

import operator
from typing import Any

import numba
import numpy as np
from numba import literal_unroll
from numba.extending import overload

from ..runtime import Array
from .compilation import make_jitable

_BLAS_DTYPES = {np.dtype(code) for code in "fdFD"}
_WORKING_TYPE_CODES = {"e": "f", "f": "f", "F": "F", "D": "D", "G": "D"}  # Every other type becomes float64.
_INVALID_OUT_MESSAGE = "out must be a writable, C-contiguous array of the result's shape and dtype"
_OVERLAP_MESSAGE = "out must not overlap an input"


def _get_dtype(array_type: Any) -> np.dtype:
    """Get the NumPy dtype of a Numba array type."""
    return np.dtype(array_type.dtype.name)


def require(condition: bool, message: str, values: Any) -> None:
    """Raise ValueError unless ``condition`` holds. Jitted code omits ``values``, as its messages are constants."""
    if not condition:
        raise ValueError(f"{message}; got {values}")


@overload(require, prefer_literal=True, strict=False)
def _overload_require(condition: Any, message: Any, values: Any) -> Any:
    if not isinstance(message, numba.types.StringLiteral):
        return None
    text = message.literal_value

    def require_jitted(condition: bool, message: str, values: Any) -> None:
        if not condition:
            raise ValueError(text)

    return require_jitted


def to_float_array(values: Any, ndim: int, name: str, advice: str = "") -> Array:
    """Convert the argument ``name`` to a C-contiguous real or complex array with ``ndim`` axes, copying if needed."""
    if type(values) is not np.ndarray or values.dtype not in _BLAS_DTYPES:
        values = np.asanyarray(values)
        if np.ma.is_masked(values):
            raise ValueError(f"{name} has masked entries, which kernels cannot skip: pass {name}.filled(value)")
        if values.dtype.kind not in "biufc":
            raise TypeError(f"{name} must hold numbers, got dtype {values.dtype}")
        values = np.asarray(values, _WORKING_TYPE_CODES.get(values.dtype.char, "d"))
    if values.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} axes, got shape {values.shape}{advice}")
    return np.ascontiguousarray(values)


@overload(to_float_array, prefer_literal=True, strict=False)
def _overload_to_float_array(values: Any, ndim: Any, name: Any, advice: Any = "") -> Any:
    if not isinstance(ndim, numba.types.IntegerLiteral):
        return None
    if values.ndim != ndim.literal_value:
        suffix = advice.literal_value if isinstance(advice, numba.types.StringLiteral) else ""
        raise numba.TypingError(f"{name.literal_value} must have {ndim.literal_value} axes, got {values}{suffix}")
    if _get_dtype(values) in _BLAS_DTYPES:
        return lambda values, ndim, name, advice="": np.ascontiguousarray(values)
    return lambda values, ndim, name, advice="": np.ascontiguousarray(values.astype(np.float64))


def to_batch(x: Any) -> Array:
    """Convert one tensor (p, q, r), or a batch of tensors, to a float array (n, p, q, r)."""
    if np.ndim(x) == 3:
        return to_float_array(x, 3, "x")[None]
    return to_float_array(x, 4, "x", ". One tensor may have 3")


@overload(to_batch, strict=False)
def _overload_to_batch(x: Any) -> Any:
    if x.ndim == 3:
        return lambda x: to_float_array(x, 3, "x").reshape((1, *x.shape))
    return lambda x: to_float_array(x, 4, "x", ". One tensor may have 3")


def promote_dtype(values: Array, other: Array) -> Array:
    """Convert ``values`` to the dtype of its product with ``other``."""
    if values.dtype is other.dtype:
        return values
    return values.astype(np.result_type(values, other), copy=False)


@overload(promote_dtype, strict=False)
def _overload_promote_dtype(values: Any, other: Any) -> Any:
    common_dtype = np.result_type(_get_dtype(values), _get_dtype(other))
    if common_dtype == _get_dtype(values):
        return lambda values, other: values
    return lambda values, other: values.astype(common_dtype)


def to_integer(value: Any) -> int:
    """Widen any integer, because products of narrow integers overflow."""
    return operator.index(value)


@overload(to_integer, strict=False)
def _overload_to_integer(value: Any) -> Any:
    if not isinstance(value, numba.types.Integer):
        return None
    return lambda value: np.int64(value)


def prepare_output(out: Any, shape: tuple[int, ...], *inputs: Array) -> Array:
    """Validate ``out``, or allocate it if it is None. Its dtype is that of the first input."""
    dtype = inputs[0].dtype
    if out is None:
        return np.empty(shape, dtype)
    if type(out) is not np.ndarray or out.shape != shape or out.dtype != dtype or not out.flags.carray:
        raise ValueError(f"{_INVALID_OUT_MESSAGE}: {shape} and {dtype}")
    for values in inputs:
        if np.may_share_memory(out, values):
            raise ValueError(_OVERLAP_MESSAGE)
    return out


@make_jitable
def _require_disjoint(out: Array, inputs: Any) -> None:
    for values in literal_unroll(inputs):
        if out.ctypes.data < values.ctypes.data + values.nbytes and values.ctypes.data < out.ctypes.data + out.nbytes:
            raise ValueError(_OVERLAP_MESSAGE)


@overload(prepare_output, strict=False)
def _overload_prepare_output(out: Any, shape: Any, *inputs: Any) -> Any:
    if not isinstance(out, numba.types.Array):
        return lambda out, shape, *inputs: np.empty(shape, inputs[0].dtype)
    if out.ndim != len(shape) or out.dtype != inputs[0].dtype or out.layout != "C" or not out.mutable:
        raise numba.TypingError(f"{_INVALID_OUT_MESSAGE}, got {out}")

    def check_output(out: Array, shape: tuple[int, ...], *inputs: Array) -> Array:
        if out.shape != shape:
            raise ValueError(_INVALID_OUT_MESSAGE)
        _require_disjoint(out, inputs)
        return out

    return check_output


@make_jitable
def check_mode(mode: Any) -> int:
    """Validate the index of a mode."""
    index = to_integer(mode)
    require(0 <= index <= 2, "mode must be 0, 1 or 2", index)
    return index


@make_jitable
def check_mode_lengths(matrix: Array, first: Any, middle: Any, last: Any) -> tuple[int, int, int]:
    """Validate that ``matrix`` acts on tensors whose modes have these lengths, and return them as (p, q, r)."""
    p = to_integer(first)
    q = to_integer(middle)
    r = to_integer(last)
    size = matrix.shape[0]
    is_in_range = min(p, q, r) >= 1 and max(p, q, r) <= size  # Guards p * q * r against overflow in jitted code.
    require(
        is_in_range and matrix.shape[1] == size and p * q * r == size,
        "S must have shape (p*q*r, p*q*r), with p, q and r at least 1",
        (matrix.shape, (p, q, r)),
    )
    return p, q, r
