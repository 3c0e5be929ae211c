"""Validation of scalar arguments."""

from numbers import Integral, Real
from typing import Any

import numpy as np

from .runtime import Ranks

_MAX_ITERATION_COUNT = 10_000


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_finite_and_nonnegative(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < np.inf


def check_count(value: Any, name: str, minimum: int) -> int:
    """Return the parameter ``name`` as an int; raise ValueError unless it is an integer of at least ``minimum``."""
    if not _is_integer(value) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    return int(value)


def check_iteration_count(n_iter: Any) -> int:
    """Return ``n_iter`` as an int; raise ValueError unless it is an integer from 0 to 10,000."""
    iteration_count = check_count(n_iter, "n_iter", 0)
    if iteration_count > _MAX_ITERATION_COUNT:
        raise ValueError(
            f"n_iter may be at most {_MAX_ITERATION_COUNT:,}, got {n_iter:,}. Ten iterations usually converge"
        )
    return iteration_count


def check_ranks(ranks: Any, max_ranks: Ranks, reason: str) -> Ranks:
    """Return (J, K) from a pair, or from one integer for both. ``reason`` explains ``max_ranks`` in the error."""
    pair = tuple(ranks) if np.iterable(ranks) else (ranks, ranks)
    if len(pair) != 2 or not all(_is_integer(rank) and rank >= 1 for rank in pair):
        raise ValueError(f"ranks must be two positive integers (J, K), got {ranks!r}")
    J, K = map(int, pair)
    if max_ranks[0] < J or max_ranks[1] < K:
        raise ValueError(f"ranks {(J, K)} are impossible: they can be at most {max_ranks}, {reason}. Lower them")
    return J, K


def check_penalties(penalty: Any, is_two_way: bool) -> tuple[float, float]:
    """Return a penalty for each unfolding. With two modes both are the same matrix, so a scalar applies once."""
    pair: Any = penalty
    if isinstance(penalty, Real):
        pair = (penalty, 0.0 if is_two_way else penalty)
    if np.shape(pair) != (2,) or not all(map(_is_finite_and_nonnegative, pair)):
        raise ValueError(f"penalty must be one or two finite numbers that are not negative, got {penalty!r}")
    return float(pair[0]), float(pair[1])
