"""The spaces in which a record can be filled, and the moments in data units of a Gaussian in each."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr


class Transform(NamedTuple):
    forward: Callable[[Any], Any]
    inverse: Callable[[Any], Any]  # nondecreasing, so that it maps quantiles to quantiles
    compute_moments: Callable[[Any, Any], tuple[Any, Any]]  # the inverse's mean and variance, from a mean and variance
    domain: str
    is_in_domain: Callable[[float], bool]


def _compute_lognormal_moments(mean: Any, variance: Any) -> tuple[Any, Any]:
    expectation = np.exp(mean + variance / 2)
    return expectation, expectation**2 * np.expm1(variance)


def _compute_squared_moments(mean: Any, variance: Any) -> tuple[Any, Any]:
    """The moments of ``max(z, 0)^2``, from the second and fourth moments of a truncated Gaussian z."""
    std = np.sqrt(variance)
    z_score = np.clip(mean / (std + 1e-150), -40, 40)
    probability = ndtr(z_score)
    density_term = std * np.exp(-(z_score**2) / 2) / np.sqrt(2 * np.pi)
    second = (mean**2 + variance) * probability + mean * density_term
    fourth = (mean**4 + 6 * mean**2 * variance + 3 * variance**2) * probability
    fourth = fourth + (mean**3 + 5 * mean * variance) * density_term
    return second, np.maximum(fourth - second**2, 0)


def _square_positive_part(values: Any) -> Any:
    return np.maximum(values, 0) ** 2


_TRANSFORMS = {
    "log": Transform(np.log, np.exp, _compute_lognormal_moments, "positive", partial(operator.lt, 0)),
    "sqrt": Transform(np.sqrt, _square_positive_part, _compute_squared_moments, "nonnegative", partial(operator.le, 0)),
}


def get_transform(name: str, minimum: float, is_complex: bool) -> Transform:
    """The named transform, for data whose smallest value is ``minimum``."""
    if name not in tuple(_TRANSFORMS):
        raise ValueError(f'transform must be None, "log" or "sqrt", got {name!r}')
    transform = _TRANSFORMS[name]
    if is_complex or not transform.is_in_domain(minimum):
        problem = "is complex" if is_complex else f"has the value {minimum:g}"
        advice = 'transform="sqrt" allows zeros' if minimum == 0 else "Omit it, or make invalid values NaN"
        raise ValueError(f'transform="{name}" needs {transform.domain} data, and the data {problem}. {advice}')
    return transform
