"""HardTTh on whitened samples: their covariance less the identity, as a tensor train.

The first outer factors are fixed at multiples of the identity, so adding the identity never raises the ranks.
"""

from typing import NamedTuple

import numpy as np

from ...config import Config
from ...data.samples import Samples
from ...decomposition.backend import MomentBackend
from ...decomposition.hardtth import Subspaces, run_hardtth
from ...decomposition.implicit import ImplicitMoments
from ...decomposition.rank_rules import clip_ranks
from ...decomposition.train import TensorTrain
from ...linalg.dense import compute_gram
from ...linalg.elementwise import square_magnitude
from ...runtime import Array, Ranks, Shape

_EXPECTED_ITERATIONS = 2


class WhitenedSamples(NamedTuple):
    samples: Samples
    squared_norm: float  # the squared Frobenius norm of a subset's covariance
    subset_divisor: float

    @classmethod
    def from_samples(cls, samples: Samples) -> WhitenedSamples:
        subset = samples.take_subset()
        rows = subset.source.reshape(len(subset), -1)
        gram = compute_gram(rows if len(rows) < rows.shape[1] else rows.T)
        squared_norm = square_magnitude(gram).sum(dtype=float) / subset.divisor**2
        return cls(samples, squared_norm, subset.divisor)

    def estimate_entry_variance(self, explained_norm: float) -> float:
        """The variance of an off-diagonal entry of the covariance about a fit of squared norm ``explained_norm``.

        It is 1 / n for independent Gaussian samples, and more for dependent ones.
        """
        cell_count = self.samples.cell_count
        inflation = (self.squared_norm - explained_norm) * self.subset_divisor / (cell_count * (cell_count + 1))
        return max(1.0, inflation) / self.samples.divisor


class ResidualTrain(NamedTuple):
    subspaces: Subspaces
    train: TensorTrain  # after shrinkage
    entry_variance: float

    def truncate(self, ranks: Ranks) -> ResidualTrain:
        return self._replace(train=self.train.truncate(ranks))


def add_identity(train: TensorTrain, multiple: float) -> TensorTrain:
    """``train + multiple * I``."""
    p, q, r = train.shape
    core = train.W.copy()
    core[0, 0] += multiple * p * r / (np.trace(train.U[0]) * np.trace(train.V[0])).real * np.eye(q)
    return train.replace_core(core)


def compute_slice_products(first: TensorTrain, second: TensorTrain) -> Array:
    """The (J, K) inner products of two cores' slices."""
    return np.einsum("jkab,jkab->jk", first.W.conj(), second.W).real


def estimate_error_norm(shape: Shape, ranks: Ranks, entry_variance: float) -> float:
    """The Frobenius norm of a fitted train's sampling error: each of its parameters absorbs one entry's variance."""
    p, q, r = shape
    J, K = ranks
    return float(entry_variance * (J * p * p + J * K * q * q + K * r * r)) ** 0.5


def _compute_slice_shrinkage(residual: TensorTrain, entry_variance: float, is_complex: bool) -> Array:
    """The James-Stein factor ``max(0, 1 - noise / energy)`` of each core slice.

    A slice's noise is that of its own entries, plus its part of what its two outer factors absorbed.
    """
    p, q, r = residual.shape
    energy = compute_slice_products(residual, residual) + 1e-300
    diagonal_excess = 0 if is_complex else 1  # A real diagonal entry has twice the variance of the others.
    dof = np.full(residual.ranks, q * (q + diagonal_excess), float)
    dof[1:] += p * (p + diagonal_excess) * (energy / energy.sum(axis=1, keepdims=True))[1:]
    dof[:, 1:] += r * (r + diagonal_excess) * (energy / energy.sum(axis=0, keepdims=True))[:, 1:]
    return np.maximum(0.0, energy - entry_variance * dof) / energy


def fit_residual_train(
    whitened: WhitenedSamples, ranks: Ranks, n_iter: int, tolerance: float, config: Config
) -> ResidualTrain:
    """Run Algorithm 1 until the fit changes by less than ``tolerance`` times its sampling error, and shrink it."""
    samples = whitened.samples
    ranks = clip_ranks(ranks, samples.shape)
    relative_error = estimate_error_norm(samples.shape, ranks, 1 / samples.divisor) / samples.cell_count**0.5
    backend = MomentBackend(samples, is_approximate=True, config=config)
    moments = backend.select_moments(ranks, _EXPECTED_ITERATIONS)
    subspaces = run_hardtth(moments, ranks, n_iter, pin_identity=True, tolerance=tolerance * relative_error)
    train = moments.project(subspaces.left, subspaces.right)

    entry_variance = whitened.estimate_entry_variance(compute_slice_products(train, train).sum())
    residual = add_identity(train, -1.0)
    factors = _compute_slice_shrinkage(residual, entry_variance, samples.is_complex)
    return ResidualTrain(subspaces, residual.replace_core(residual.W * factors[:, :, None, None]), entry_variance)


def compute_held_out_products(residual: ResidualTrain, test: Samples) -> tuple[Array, Array]:
    """Per slice and cell: the train's inner products with the residual of whitened ``test`` samples, and itself."""
    test_train = ImplicitMoments(test).project(residual.subspaces.left, residual.subspaces.right)
    test_products = compute_slice_products(residual.train, add_identity(test_train, -1.0))
    energy = compute_slice_products(residual.train, residual.train)
    return test_products / test.cell_count, energy / test.cell_count
