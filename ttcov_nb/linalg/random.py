"""Seeded random vectors."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..runtime import Array


def draw_signs(count: int, shape: tuple[int, ...], seed: int = 0) -> Array:
    """Draw ``count`` Rademacher tensors, the probes of a stochastic trace estimate."""
    return np.random.default_rng(seed).integers(0, 2, (count, *shape), np.int8) * 2.0 - 1.0


def draw_gaussian(rng: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Draw independent Gaussian values of unit variance, circularly symmetric if ``dtype`` is complex."""
    real_dtype: Any = np.empty(0, dtype).real.dtype
    if real_dtype == dtype:
        return rng.standard_normal(shape, real_dtype)
    real_and_imaginary = rng.standard_normal((*shape, 2), real_dtype)
    return real_and_imaginary.view(dtype)[..., 0] * 0.5**0.5
