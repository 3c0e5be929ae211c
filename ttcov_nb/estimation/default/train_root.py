"""The square root of a fitted train, as a train. Its square is positive semidefinite by construction."""

import numpy as np
from numpy.polynomial import Polynomial

from ...config import Config
from ...decomposition.train import TensorTrain
from ...linalg.dense import compute_gram
from ...linalg.elementwise import conjugate_transpose, square_magnitude
from ...runtime import Array, Ranks, Shape
from ...runtime.threads import map_row_blocks
from .residual_train import ResidualTrain, add_identity, estimate_error_norm

_BLOCK_VALUES = 2**18


def estimate_root_flops(shape: Shape, ranks: Ranks) -> float:
    """The cost of one projected square, of which each step of `compute_train_root` takes up to two."""
    p, q, r = shape
    J, K = ranks
    table_flops = J * J * p * p * (J + p) + K * K * r * r * (K + r)
    return 2.0 * (table_flops + J * K * K * q * q * (J * J + J * q + K))


def _compute_product_table(factors: Array) -> Array:
    """At (j, a, b), the coordinate of ``factors[a] @ factors[b]`` along the orthonormal ``factors[j]``."""
    return np.tensordot(factors.conj(), factors[:, None] @ factors, ((1, 2), (2, 3)))


def _compute_projected_square(left_table: Array, core: Array, right_table: Array) -> Array:
    """The core of a train's square, projected onto its own outer factors.

    Slice (j, k) is the sum over a, b, c and d of ``left_table[j, a, b] right_table[k, c, d] core[a, c] @ core[b, d]``.
    """
    J, K, q, _ = core.shape
    second_factors = np.tensordot(core, right_table, (1, 2)).transpose(0, 4, 1, 3, 2).reshape(J, -1)
    first_factors = core.transpose(2, 0, 1, 3).reshape(q, -1)

    def compute_slices(table_rows: Array) -> Array:
        return first_factors @ (table_rows @ second_factors).reshape(len(table_rows), -1, K * q)

    slices = map_row_blocks(compute_slices, left_table, _BLOCK_VALUES // (K * q) ** 2 * J)
    return slices.reshape(J, q, K, q).swapaxes(1, 2)


def _find_step_size(error: Array, linear: Array, quadratic: Array) -> float:
    """The step size s in [0, 1] that minimizes ``|error - s linear - s^2 quadratic|``, whose square is a quartic."""
    terms = np.stack([error, -linear, -quadratic]).reshape(3, -1)
    gram = (terms.conj() @ terms.T).real
    squared_norm = Polynomial([np.trace(gram[::-1], offset) for offset in range(-2, 3)])
    candidates = np.append(squared_norm.deriv().roots().real.clip(0, 1), 0.0)
    return float(candidates[squared_norm(candidates).argmin()])


def _augment_factors(factors: Array, slice_norms: Array, min_norm: float, max_count: int) -> Array:
    """Orthonormal ``factors``, then the principal directions of their products that lie outside their span.

    Each product is weighted by its two factors' ``slice_norms``. A direction is kept if its norm exceeds ``min_norm``.
    """
    count, length, _ = factors.shape
    if count >= min(max_count, length**2):
        return factors
    weighted = factors * slice_norms[:, None, None]
    products = (weighted[:, None] @ weighted).reshape(count**2, -1)
    basis = factors.reshape(count, -1)
    products -= products @ conjugate_transpose(basis) @ basis
    squared_norms, combinations = np.linalg.eigh(compute_gram(products))
    kept = np.flatnonzero(squared_norms > min_norm**2)[count - max_count :]
    directions = conjugate_transpose(combinations[:, kept] / np.sqrt(squared_norms[kept])) @ products
    return np.concatenate([factors, directions.reshape(-1, length, length)])


def _augment_train(train: TensorTrain, min_norm: float, max_rank: int) -> TensorTrain:
    """The same residual R, with outer factors that also span the parts of ``E^2 = R^2 / 4`` above ``min_norm``."""
    p, q, r = train.shape
    energy = square_magnitude(train.W).sum(axis=(2, 3))
    # The product of two m x m matrices has about the product of their norms, over sqrt(m).
    U = _augment_factors(train.U, np.sqrt(energy.sum(axis=1)), 4 * (q * r) ** 0.5 * min_norm, max_rank)
    V = _augment_factors(train.V, np.sqrt(energy.sum(axis=0)), 4 * (p * q) ** 0.5 * min_norm, max_rank)
    return TensorTrain(U, train.pad((len(U), len(V))).W, V)


def compute_train_root(residual: ResidualTrain, config: Config) -> TensorTrain:
    """``I + E``, where E solves ``2 E + E^2 = R`` within the span of the residual R's augmented outer factors.

    From E = 0, each step moves along the equation's error. Its size comes from an exact line search, as halving
    it would make the result jump by far more than the tolerance under a small change of R.
    """
    error_norm = estimate_error_norm(residual.train.shape, residual.train.ranks, residual.entry_variance)
    train = _augment_train(residual.train, config.min_augmentation_norm * error_norm, config.max_search_rank)
    tolerance = config.root_tolerance * error_norm
    left_table = _compute_product_table(train.U)
    right_table = _compute_product_table(train.V)
    core = np.zeros_like(train.W)
    square = np.zeros_like(train.W)
    error = train.W
    step_size = 0.5
    for _ in range(config.max_root_steps):
        if np.linalg.norm(error) <= 2 * tolerance:
            break
        error_square = _compute_projected_square(left_table, error, right_table)
        sum_square = _compute_projected_square(left_table, core + error, right_table) if core.any() else error_square
        cross_terms = sum_square - square - error_square
        step_size = _find_step_size(error, 2 * error + cross_terms, error_square)
        core = core + step_size * error
        square = square + step_size * cross_terms + step_size**2 * error_square
        error = train.W - 2 * core - square
    return add_identity(train.replace_core(core + step_size * error), 1.0)
