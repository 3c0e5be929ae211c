"""Elementwise operations and dtype conversions on real or complex arrays."""

from math import prod
from typing import Any

import numpy as np

from ..runtime import Array


def invert_nonzero(values: Array) -> Array:
    """Compute ``1 / values``, with 0 where ``values`` is 0."""
    return np.divide(1.0, values, out=np.zeros(np.shape(values)), where=values != 0)


def to_double(values: Any) -> Array:
    """Convert to C-contiguous, native float64 or complex128, copying only if needed. Masked entries become NaN."""
    dtype = complex if np.iscomplexobj(values) else float
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(dtype), np.nan)
    return np.ascontiguousarray(values, dtype)


def to_single(values: Array) -> Array:
    """Convert to float32 or complex64, copying only if needed."""
    return values.astype(np.complex64 if np.iscomplexobj(values) else np.float32, copy=False)


def conjugate_transpose(matrices: Array) -> Array:
    """Conjugate and transpose each matrix of a stack."""
    return matrices.conj().swapaxes(-1, -2)


def square_magnitude(values: Array) -> Array:
    """Compute ``abs(values) ** 2`` without a square root."""
    if np.iscomplexobj(values):
        return np.square(values.real) + np.square(values.imag)
    return np.square(values)


def cast_to_precision(x: Array, values: Array) -> Array:
    """Cast ``values`` to the precision of ``x``. Real values stay real, and complex ones complex."""
    real_dtype = x.real.dtype
    dtype = np.result_type(real_dtype, np.complex64) if np.iscomplexobj(values) else real_dtype
    return values.astype(dtype, copy=False)


def compute_dominant_signs(rows: Array) -> Array:
    """Compute the sign or phase of each row's first entry within 0.1% of its largest magnitude; 1 for a zero row.

    The margin keeps rounding from deciding between entries of equal magnitude.
    """
    flat = rows.reshape(len(rows), prod(rows.shape[1:]))
    magnitudes = np.abs(flat)
    is_dominant = magnitudes >= 0.999 * magnitudes.max(axis=1, keepdims=True)
    entries = flat[np.arange(len(flat)), np.argmax(is_dominant, axis=1)]
    return np.where(entries == 0, 1.0, np.sign(entries))
