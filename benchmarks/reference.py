"""The library's computations as a user would write them in NumPy or TensorLy, for comparisons of speed."""

from functools import partial

import numpy as np
from tensorly.decomposition import partial_tucker
from timing import Task

lazy from ttcov_nb import kernels

ITERATION_COUNT = 10


def rearrange_covariance(covariance: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    p, q, r = shape
    return covariance.reshape(p, q, r, p, q, r).transpose(0, 3, 1, 4, 2, 5).reshape(p * p, q * q, r * r)


def compute_left_singular_vectors(matrix: np.ndarray, rank: int) -> np.ndarray:
    _, vectors = np.linalg.eigh(matrix @ matrix.T)
    return vectors[:, -rank:].copy()


def run_numpy_hardtth(covariance: np.ndarray, shape: tuple[int, int, int], ranks: tuple[int, int]) -> np.ndarray:
    """Return the core of Algorithm 1, computed with Gram matrices and ``eigh``."""
    tensor = rearrange_covariance(covariance, shape)
    first_size, _, last_size = tensor.shape
    first_unfolding = tensor.reshape(first_size, -1)
    last_unfolding = tensor.reshape(-1, last_size)
    U = compute_left_singular_vectors(first_unfolding, ranks[0])
    V = compute_left_singular_vectors((U.T @ first_unfolding).reshape(-1, last_size).T, ranks[1])
    for _ in range(ITERATION_COUNT):
        U = compute_left_singular_vectors((last_unfolding @ V).reshape(first_size, -1), ranks[0])
        V = compute_left_singular_vectors((U.T @ first_unfolding).reshape(-1, last_size).T, ranks[1])
    return U.T @ (last_unfolding @ V).reshape(first_size, -1)


def run_tensorly_hardtth(covariance: np.ndarray, shape: tuple[int, int, int], ranks: tuple[int, int]) -> object:
    """Run Algorithm 1 as a Tucker decomposition of the outer modes, with TensorLy's fastest SVD for it."""
    tensor = rearrange_covariance(covariance, shape)
    return partial_tucker(tensor, ranks, modes=[0, 2], n_iter_max=ITERATION_COUNT, tol=0, svd="randomized_svd")


def compute_mode_gram(samples: np.ndarray, mode: int) -> np.ndarray:
    rows = np.moveaxis(samples, mode + 1, -1).reshape(-1, samples.shape[mode + 1])
    return rows.T @ rows


def create_kernel_pairs(shape: tuple[int, int, int], sample_count: int = 20) -> dict[str, tuple[Task, Task]]:
    """Return, by name, a call of each kernel and the NumPy expression with the same result."""
    p, q, r = shape
    rng = np.random.default_rng(0)
    samples = rng.standard_normal((sample_count, *shape))
    U = rng.standard_normal((3, p, p))
    W = rng.standard_normal((3, 3, q, q))
    V = rng.standard_normal((3, r, r))

    def multiply_kronecker() -> np.ndarray:
        partial_product = W[0, 0] @ (samples @ V[0].T)
        return (U[0] @ partial_product.reshape(sample_count, p, -1)).reshape(samples.shape)

    subscripts = "jad,jkbe,kcf,ndef->nabc"
    path, _ = np.einsum_path(subscripts, U, W, V, samples, optimize=("optimal", 2**40))
    multiply_train = partial(np.einsum, subscripts, U, W, V, samples, optimize=path)

    pairs: dict[str, tuple[Task, Task]] = {
        "`kron_matvec`": (partial(kernels.kron_matvec, U[0], W[0, 0], V[0], samples), multiply_kronecker),
        "`train_matvec`": (partial(kernels.train_matvec, U, W, V, samples), multiply_train),
    }
    for mode in range(3):
        kernel = partial(kernels.mode_gram, samples, mode)
        pairs[f"`mode_gram` of mode {mode}"] = (kernel, partial(compute_mode_gram, samples, mode))
    return pairs
