"""Log-determinants and low-rank deflation of positive definite operators."""

from math import prod
from typing import NamedTuple

import numpy as np

from ..config import Config
from ..runtime import Array
from ..runtime.threads import BATCH_VALUE_COUNT, split_range
from .elementwise import conjugate_transpose
from .krylov import Operator, estimate_from_ritz_values

LANCZOS_BATCH_VALUE_COUNT = 2**19  # The inverse root stores this many values at every step.


class LogDeterminant(NamedTuple):
    """A log-determinant and its standard error, which is zero when it is exact."""

    value: float
    standard_error: float = 0.0


def map_batches(function: Operator, x: Array, value_count: int = BATCH_VALUE_COUNT) -> Array:
    """``function(x)`` on about ``value_count`` values at a time, which bounds the memory of an iteration."""
    spans = split_range(len(x), value_count * len(x) // max(1, x.size))
    return np.concatenate([function(x[span]) for span in spans])


def estimate_log_quadratic_forms(apply: Operator, probes: Array, config: Config) -> Array:
    """``v^H log(A) v`` for each probe v, whose mean over random signs is ``logdet(A)`` (Ubaru, Chen and Saad, 2017)."""
    atol = config.quadrature_tolerance * probes[0].size ** 0.5

    def integrate_logarithm(nodes: Array, weights: Array) -> float:
        return float(weights @ np.log(nodes, out=np.full(len(nodes), np.nan), where=nodes > 0))

    def estimate(batch: Array) -> Array:
        return estimate_from_ritz_values(apply, batch, integrate_logarithm, config.max_iterations, atol=atol)

    return map_batches(estimate, probes, LANCZOS_BATCH_VALUE_COUNT)


class IdentityPlusLowRank:
    """The matrices ``I + sum_k z[n, k] z[n, k]^H``: one for each row n of a batch, or a single one for all rows."""

    def __init__(self, z: Array) -> None:
        self._rows = z.reshape(*z.shape[:2], prod(z.shape[2:]))
        values, self._vectors = np.linalg.eigh(self._rows @ conjugate_transpose(self._rows))
        self._values = np.maximum(values, 0)[:, None]
        self.logdets = np.log1p(self._values).sum(axis=(1, 2))

    def _subtract_projection(self, x: Array, divisors: Array) -> Array:
        if not self._rows.size:
            return x
        batches = x.reshape(len(self._rows), -1, self._rows.shape[2])
        loadings = (batches.conj() @ self._rows.swapaxes(1, 2)).conj()
        coefficients = (loadings @ self._vectors / divisors) @ conjugate_transpose(self._vectors)
        return x - (coefficients @ self._rows).reshape(x.shape)

    def solve(self, x: Array) -> Array:
        """The inverse times each row, by the Woodbury identity."""
        return self._subtract_projection(x, 1 + self._values)

    def apply_inverse_root(self, x: Array) -> Array:
        """The inverse of the Hermitian square root times each row."""
        roots = np.sqrt(1 + self._values)
        return self._subtract_projection(x, roots * (1 + roots))
