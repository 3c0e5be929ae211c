"""Seeded simulators. Each returns samples and the true model, and never forms the dense covariance."""

from collections.abc import Callable, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from .covariance.covariance import TrainCovariance
from .decomposition.train import TensorTrain
from .estimation.estimate import Estimate, FitReport
from .labeled.array_layout import Layout, check_shape
from .linalg.elementwise import conjugate_transpose, square_magnitude
from .linalg.kronecker import apply_kronecker
from .linalg.random import draw_gaussian
from .model import Model
from .runtime import Array, Ranks
from .runtime.blas import limit_blas_threads
from .runtime.memory import require_memory
from .runtime.threads import run_parallel, split_range
from .validation import check_count, check_ranks

__all__ = ["Simulation", "block_toeplitz", "cp", "kronecker", "noisy_tensor", "tensor_train"]

_BLOCK_VALUES = 2**16  # Each block of samples has its own random stream, so seeded results depend on this size.

# Eigenvalues as functions of their indices 1, ..., m.
_SPECTRA: dict[str, Callable[[Array], Array]] = {
    "inverse_square": lambda indices: 1 / indices**2,
    "exponential": lambda indices: np.exp(1 - indices),
    "linear": lambda indices: 1 - (indices - 1) / len(indices),
}
_FACTOR_KINDS = ("random", "symmetric", *_SPECTRA)


class Simulation(NamedTuple):
    """Zero-mean Gaussian samples (n, p, q, r), and their covariance."""

    samples: Array
    truth: Model


def _get_double_dtype(dtype: Any) -> np.dtype:
    if np.dtype(dtype).kind not in "fc":
        raise TypeError(f"dtype must be a float or complex type, got {np.dtype(dtype)}")
    return np.result_type(dtype, float)


def _check_train_ranks(ranks: Any, layout: Layout) -> Ranks:
    p, _, r = layout.shape
    return check_ranks(ranks, (p * p, r * r), "the squares of the first and last modes' lengths")


def _draw_square_matrices(rng: np.random.Generator, dtype: Any, batch_shape: tuple[int, ...], size: int) -> Array:
    """Draw matrices of shape (*batch_shape, size, size) with standard normal entries."""
    shape = (*batch_shape, size, size)
    require_memory(16 * prod(shape), f"Factors of shape {shape}", "Use shorter modes or lower ranks.")
    return draw_gaussian(rng, shape, _get_double_dtype(dtype))


def _draw_hermitian_matrices(rng: np.random.Generator, dtype: Any, batch_shape: tuple[int, ...], size: int) -> Array:
    """Draw symmetric or Hermitian matrices with standard normal entries on and above the diagonal."""
    entries = _draw_square_matrices(rng, dtype, batch_shape, size)
    upper = np.triu(entries, 1)
    diagonal = np.eye(size) * (entries.real + entries.imag)
    return upper + conjugate_transpose(upper) + diagonal


def _draw_factors(rng: np.random.Generator, dtype: Any, batch_shape: tuple[int, ...], size: int, kind: str) -> Array:
    """Draw matrices of one of the `_FACTOR_KINDS`."""
    if kind == "symmetric":
        return _draw_hermitian_matrices(rng, dtype, batch_shape, size)
    entries = _draw_square_matrices(rng, dtype, batch_shape, size)
    if kind == "random":
        return entries
    eigenvectors = np.linalg.qr(entries).Q
    eigenvalues = _SPECTRA[kind](np.arange(1.0, size + 1))
    return eigenvectors * eigenvalues @ conjugate_transpose(eigenvectors)


@limit_blas_threads()
def _create_simulation(
    n: int,
    layout: Layout,
    train: TensorTrain,
    draw_block: Callable[[int, np.random.Generator], Array],
    rng: np.random.Generator,
    dtype: Any,
) -> Simulation:
    """Draw ``n`` samples by ``draw_block(sample_count, rng)``, and wrap ``train`` as their true covariance."""
    n = check_count(n, "n", 0)
    cell_count = prod(layout.shape)
    value_count = (n + 8) * cell_count * np.dtype(dtype).itemsize / 8
    require_memory(value_count, f"{n:,} samples of {cell_count:,} variables", "Use a smaller n.")
    samples = np.empty((n, *layout.shape), dtype)
    row_slices = split_range(n, _BLOCK_VALUES // cell_count) if n > 0 else []
    block_rngs = rng.spawn(len(row_slices))

    def fill_block(index: int) -> None:
        rows = row_slices[index]
        samples[rows] = draw_block(rows.stop - rows.start, block_rngs[index])

    run_parallel(fill_block, range(len(row_slices)))

    train = train.normalize()
    mean = np.zeros(layout.shape, _get_double_dtype(dtype))
    covariance = TrainCovariance.from_train(train, np.ones(layout.shape, bool))
    truth = Model(Estimate(covariance, mean, train, FitReport(method="truth")), layout)
    return Simulation(samples.reshape(n, *layout.feature_shape), truth)


def _simulate_from_roots(
    n: int, layout: Layout, A: Array, B: Array, C: Array, rng: np.random.Generator, dtype: Any
) -> Simulation:
    """Simulate ``sum_jk kron(A[j], B[j, k], C[k]) @ E_jk`` for Hermitian factors and independent white noise E_jk."""

    def draw_block(sample_count: int, block_rng: np.random.Generator) -> Array:
        block = np.zeros((sample_count, *layout.shape), A.dtype)
        for j in range(len(A)):
            inner_sum = np.zeros_like(block)
            for k in range(len(C)):
                if B[j, k].any():
                    noise = draw_gaussian(block_rng, block.shape, A.dtype)
                    inner_sum += apply_kronecker((None, B[j, k], C[k]), noise)
            block += apply_kronecker((A[j], None, None), inner_sum)
        return block

    return _create_simulation(n, layout, TensorTrain(A @ A, B @ B, C @ C), draw_block, rng, dtype)


def tensor_train(
    n: int, shape: Sequence[int] = (10, 10, 10), ranks: Any = (7, 9), seed: Any = None, dtype: Any = float
) -> Simulation:
    """Simulate the paper's Section 3: ``sum_jk kron(A_j^2, B_jk^2, C_k^2)`` with random symmetric factors.

    Parameters
    ----------
    n : int
        The number of samples. With 0, only the true model is created.
    shape : (p, q, r) or (p, r)
    ranks : (J, K)
    seed : int or numpy.random.Generator, optional
        The true model depends on the seed, and not on n.
    dtype : float or complex type
        The dtype of the samples. Complex samples are circularly symmetric, and their factors are Hermitian.

    Returns
    -------
    Simulation
    """
    layout = check_shape(shape)
    p, q, r = layout.shape
    J, K = _check_train_ranks(ranks, layout)
    rng = np.random.default_rng(seed)
    A = _draw_hermitian_matrices(rng, dtype, (J,), p)
    B = _draw_hermitian_matrices(rng, dtype, (J, K), q)
    C = _draw_hermitian_matrices(rng, dtype, (K,), r)
    return _simulate_from_roots(n, layout, A, B, C, rng, dtype)


def cp(n: int, shape: Sequence[int], rank: int, seed: Any = None, dtype: Any = float) -> Simulation:
    """Simulate the paper's CP covariance (6): ``sum_j kron(A_j^2, B_j^2, C_j^2)`` with random symmetric factors.

    Parameters
    ----------
    n, shape, seed, dtype
        As in `tensor_train`.
    rank : int
        The number of Kronecker products. The tensor train ranks are (rank, rank).

    Returns
    -------
    Simulation
    """
    layout = check_shape(shape)
    rank, _ = _check_train_ranks(rank, layout)
    rng = np.random.default_rng(seed)
    A, B, C = (_draw_hermitian_matrices(rng, dtype, (rank,), size) for size in layout.shape)
    diagonal_core = np.eye(rank)[:, :, None, None] * B
    return _simulate_from_roots(n, layout, A, diagonal_core, C, rng, dtype)


def kronecker(n: int, shape: Sequence[int], seed: Any = None, dtype: Any = float) -> Simulation:
    """Simulate the paper's single Kronecker product (1), of random covariances with condition numbers up to 16.

    Parameters
    ----------
    n, shape, seed, dtype
        As in `tensor_train`.

    Returns
    -------
    Simulation
    """
    layout = check_shape(shape)
    rng = np.random.default_rng(seed)
    roots = []
    for size in layout.shape:
        perturbation = _draw_hermitian_matrices(rng, dtype, (), size)
        roots.append(np.eye(size) + 0.6 * perturbation / np.linalg.norm(perturbation, 2))
    A, B, C = roots
    return _simulate_from_roots(n, layout, A[None], B[None, None], C[None], rng, dtype)


def block_toeplitz(n: int, shape: Sequence[int], lags: int = 1, seed: Any = None, dtype: Any = float) -> Simulation:
    """Simulate the moving average ``x[t] = sum_i kron(B_i, C_i) @ e[t + i]`` along the first mode.

    Its covariance is block Toeplitz, and its lead-lag terms make some factors antisymmetric.

    Parameters
    ----------
    n, shape, seed, dtype
        As in `tensor_train`.
    lags : int
        The order of the moving average. The tensor train ranks are ``(2 * lags + 1, (lags + 1)**2)``.

    Returns
    -------
    Simulation
    """
    layout = check_shape(shape)
    p, q, r = layout.shape
    lags = check_count(lags, "lags", 0)
    if lags >= p:
        raise ValueError(f"lags must be below the first mode's length {p}, got {lags}")
    rng = np.random.default_rng(seed)
    B = _draw_square_matrices(rng, dtype, (lags + 1,), q) / q**0.5
    C = _draw_square_matrices(rng, dtype, (lags + 1,), r) / r**0.5
    B[0] = B[0] / 2 + np.eye(q)
    C[0] = C[0] / 2 + np.eye(r)

    J = 2 * lags + 1
    K = (lags + 1) ** 2
    require_memory(8 * J * (p * p + K * (q * q + r * r)), f"The factors for lags={lags}", "Use fewer lags.")
    U = np.array([np.eye(p, k=offset) for offset in range(-lags, lags + 1)])
    W = np.zeros((J, K, q, q), B.dtype)
    V = np.empty((K, r, r), C.dtype)
    for k, (i, j) in enumerate(product(range(lags + 1), repeat=2)):
        W[lags + i - j, k] = B[i] @ conjugate_transpose(B[j])
        V[k] = C[i] @ conjugate_transpose(C[j])

    def draw_block(sample_count: int, block_rng: np.random.Generator) -> Array:
        innovations = draw_gaussian(block_rng, (sample_count, p + lags, q, r), B.dtype)
        terms = [apply_kronecker((None, B[i], C[i]), innovations[:, i : i + p]) for i in range(lags + 1)]
        return np.sum(terms, axis=0)

    return _create_simulation(n, layout, TensorTrain(U, W, V), draw_block, rng, dtype)


def noisy_tensor(
    shape: Sequence[int] = (10, 10, 10),
    ranks: Any = (7, 9),
    noise: float = 0.3,
    factors: str = "random",
    seed: Any = None,
    dtype: Any = float,
) -> tuple[Array, Array]:
    """Simulate the tensor denoising model of the paper's Appendix F.3.

    Parameters
    ----------
    shape : (p, q, r)
    ranks : (J, K)
    noise : float
        The Frobenius norm of the Gaussian noise, relative to the true tensor's.
    factors : {"random", "symmetric", "inverse_square", "exponential", "linear"}
        Gaussian matrices, symmetric ones, or symmetric ones whose eigenvalues decay in this way.
    seed : int or numpy.random.Generator, optional
    dtype : float or complex type

    Returns
    -------
    noisy, truth : ndarray of shape (p*p, q*q, r*r)
    """
    layout = check_shape(shape)
    p, q, r = layout.shape
    J, K = _check_train_ranks(ranks, layout)
    if factors not in _FACTOR_KINDS:
        raise ValueError(f"factors must be one of {_FACTOR_KINDS}, got {factors!r}")
    require_memory(3 * (p * q * r) ** 2, f"The noisy tensor for shape={layout.feature_shape}", "Use a smaller shape.")

    rng = np.random.default_rng(seed)
    U = _draw_factors(rng, dtype, (J,), p, factors)
    W = _draw_factors(rng, dtype, (J, K), q, factors)
    V = _draw_factors(rng, dtype, (K,), r, factors)
    truth = TensorTrain(U, W, V).rearrange()
    noise_scale = noise * np.sqrt(np.mean(square_magnitude(truth)))
    noisy = truth + noise_scale * draw_gaussian(rng, truth.shape, truth.dtype)
    return noisy.astype(dtype, copy=False), truth.astype(dtype, copy=False)
