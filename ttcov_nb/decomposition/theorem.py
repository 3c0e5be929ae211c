"""Theorem 2.2 of the paper, term by term, and distances between subspaces."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import subspace_angles

from ..kernels import mode_product, unfold
from ..runtime import Array, Ranks
from .block_tensor import BlockTensor
from .hardtth import run_hardtth

GAUSSIAN_OMEGA = 2.11  # The constant of Assumption 2.1 for Gaussian samples.
_BEST_APPROXIMATION_ITERATIONS = 30


def _compute_singular_values(tensor: Array, mode: int, count: int) -> Array:
    """Compute the first ``count`` singular values of an unfolding, padded with zeros."""
    values = np.linalg.svdvals(unfold(tensor, mode))
    return np.pad(values[:count], (0, max(0, count - len(values))))


def compute_sin_theta(estimate: Array, truth: Array) -> float:
    """Compute the sine of the largest principal angle between the spans of two stacks of factors."""
    if len(estimate) != len(truth):
        return 1.0
    angles = subspace_angles(estimate.reshape(len(estimate), -1).T, truth.reshape(len(truth), -1).T)
    return float(np.sin(angles.max()))


def compute_theorem_terms(
    tensor: Array,
    norm: float,
    dimensions: Sequence[float],
    ranks: Ranks,
    n: int,
    n_iter: int,
    delta: float,
    omega: float,
) -> dict[str, float | bool]:
    """Evaluate the conditions and the bound of Theorem 2.2.

    ``tensor`` is the rearranged covariance, up to rotations of its outer modes, ``norm`` its spectral norm, and
    ``dimensions`` its effective dimensions. Each supremum over factors is replaced by an upper bound. Two misprints
    of Table 1 are corrected: beta_V follows Lemma C.2, and the noise in r_T is multiplied by ``norm``.
    """
    J, K = ranks
    r1_squared, r2_squared, r3_squared = np.square(dimensions)

    # The misspecification is the residual of the best approximation at these ranks.
    attainable_ranks = (min(J, tensor.shape[0]), min(K, tensor.shape[2]))
    left, right, _ = run_hardtth(BlockTensor({(0, 0): tensor}), attainable_ranks, _BEST_APPROXIMATION_ITERATIONS)
    U = left.vectors[0]
    V = right.vectors[0]
    residual = tensor - mode_product(mode_product(tensor, U @ U.conj().T, 0), V @ V.conj().T, 2)
    left_residual_values = _compute_singular_values(residual, 0, J)
    right_residual_values = _compute_singular_values(residual, 2, K)
    residual_u = _compute_singular_values(mode_product(residual, V.conj().T, 2), 0, 1)[0]
    residual_v = _compute_singular_values(mode_product(residual, U.conj().T, 0), 2, 1)[0]
    sigma_j = _compute_singular_values(tensor, 0, J)[-1]
    sigma_k = _compute_singular_values(tensor, 2, K)[-1]

    def bound_noise(dimension: float, event_count: int = 48) -> float:
        return float(32 * omega * norm * np.sqrt((dimension + np.log(event_count / delta)) / n))

    first_step_noise = bound_noise(r1_squared + r2_squared * r3_squared, event_count=6)
    second_step_noise = bound_noise(J * r1_squared + J * r2_squared + r3_squared)
    model_dimension = J * r1_squared + J * K * r2_squared + K * r3_squared
    alpha_u = residual_u + bound_noise(r1_squared + K * r2_squared)
    alpha_v = residual_v + bound_noise(r3_squared + J * r2_squared)
    beta_u = left_residual_values[0] + bound_noise(r1_squared + K * r2_squared + K * r3_squared)
    beta_v = right_residual_values[0] + second_step_noise

    projected_residual = min(np.linalg.norm(left_residual_values), np.linalg.norm(right_residual_values))
    bias = np.linalg.norm(residual) + projected_residual + 4 * J**0.5 * residual_u + 4 * K**0.5 * residual_v
    variance = 3 * bound_noise(model_dimension)
    with np.errstate(divide="ignore", over="ignore"):  # Ranks above the true ones make the bound infinite.
        second_order = 96 * (K**0.5 * beta_v * alpha_u / sigma_j + J**0.5 * beta_u * alpha_v / sigma_k)
        contraction = 200 * beta_v * beta_u / (sigma_j * sigma_k)
        iteration = (J**0.5 + K**0.5) * contraction**n_iter * (left_residual_values[0] + first_step_noise)

    terms = {
        "sigma_J": sigma_j,
        "sigma_J_needed": 25 * left_residual_values[0] + 24 * first_step_noise,
        "sigma_K": sigma_k,
        "sigma_K_needed": 25 * right_residual_values[0] + 24 * second_step_noise,
        "n": n,
        "n_needed": model_dimension + r2_squared * r3_squared + np.log(48 / delta),
        "alpha_U": alpha_u,
        "alpha_V": alpha_v,
        "beta_U": beta_u,
        "beta_V": beta_v,
        "bias": bias,
        "variance": variance,
        "second_order": second_order,
        "iteration": iteration,
        "bound": bias + variance + second_order + iteration,
        "frobenius_norm": np.linalg.norm(tensor),
    }
    conditions_hold = all(terms[name] >= terms[f"{name}_needed"] for name in ("sigma_J", "sigma_K", "n"))
    return {"conditions_hold": conditions_hold} | {name: float(value) for name, value in terms.items()}
