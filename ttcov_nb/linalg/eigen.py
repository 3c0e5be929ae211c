"""Leading eigenpairs of a Hermitian operator that maps batches (n, size) of row vectors."""

import numpy as np
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh

from ..runtime import Array
from ..runtime.progress import refresh_progress
from .elementwise import conjugate_transpose
from .krylov import ConvergenceError, Operator

_MAX_DENSE_SIZE = 100  # Up to this size, forming the matrix is cheaper than iterating.
_MAX_LANCZOS_STEPS = 20_000
MIN_RESOLVING_STEPS = 6  # These find the eigenvalues that are well separated from the rest.
_EPSILON = np.finfo(float).eps
_PROJECTION_ERROR = 100 * _EPSILON  # A relative remainder below this is rounding error.
_MIN_REMAINDER = 1e-8  # Below this fraction of the operator's norm, rounding errors along earlier vectors matter.


def _is_dense_cheaper(size: int, count: int) -> bool:
    return size <= max(_MAX_DENSE_SIZE, 4 * count)


def _compute_dense_eigenpairs(apply: Operator, size: int, count: int) -> tuple[Array, Array]:
    values, vectors = np.linalg.eigh(apply(np.eye(size)).T)
    return values[::-1][:count], vectors.T[::-1][:count]


def compute_top_eigenpairs(apply: Operator, size: int, count: int, tolerance: float) -> tuple[Array, Array]:
    """Return the ``count`` largest eigenvalues, descending, and their eigenvectors as rows, by ARPACK.

    ARPACK iterates on a single vector, so it can miss copies of a repeated eigenvalue. Where those matter, use
    `compute_block_eigenpairs`.
    """
    if _is_dense_cheaper(size, count):
        return _compute_dense_eigenpairs(apply, size, count)
    start = np.random.default_rng(0).normal(size=size)
    image = apply(start[None])
    # ARPACK's convergence test has an absolute floor, so the operator is scaled to a norm near 1.
    scale = np.abs(image).max() / np.abs(start).max()
    if scale == 0:
        return np.zeros(count), np.eye(count, size)
    operator = LinearOperator((size, size), lambda v: apply(v.reshape(1, size))[0] / scale, dtype=image.dtype)
    try:
        values, vectors = eigsh(operator, count, which="LA", v0=start, tol=tolerance)
    except ArpackNoConvergence as error:
        raise ConvergenceError("ARPACK") from error
    order = np.argsort(values)[::-1]
    return scale * values[order], vectors.T[order]


def compute_spectral_norm(matrix: Array) -> float:
    """Return the largest eigenvalue of a Hermitian matrix."""
    values, _ = compute_top_eigenpairs(lambda rows: rows @ matrix.T, len(matrix), 1, tolerance=1e-8)
    return float(values[0])


def compute_block_eigenpairs(apply: Operator, size: int, count: int, rtol: float) -> tuple[Array, Array]:
    """Return the ``count`` largest eigenvalues, descending and with multiplicity, and orthonormal eigenvectors as rows.

    Each pair satisfies ``norm(A v - value * v) <= rtol * abs(value)``, up to rounding relative to ``norm(A)``.

    A Krylov space from b random vectors contains at most b copies of an eigenvalue, and the number of products grows
    with b. The iteration therefore starts with a small block, and is repeated with twice the size whenever it finds
    b equal eigenvalues.
    """
    if _is_dense_cheaper(size, count):
        return _compute_dense_eigenpairs(apply, size, count)
    block_size = min(count, max(2, count // 8))
    while True:
        values, vectors, is_converged = run_block_lanczos(apply, size, count, block_size, rtol, _MAX_LANCZOS_STEPS)
        if not is_converged:
            raise ConvergenceError("The block Lanczos iteration")
        values = values[:count]
        vectors = vectors[:count]
        if not _has_saturated_cluster(values, block_size, rtol):
            return values, vectors
        block_size = min(count, 2 * block_size)


def _has_saturated_cluster(values: Array, block_size: int, rtol: float) -> bool:
    """Whether ``block_size`` of the descending ``values`` are equal, and further copies would displace the last."""
    upper_values = values[: len(values) - block_size + 1]
    lower_values = values[block_size - 1 :]
    tolerances = rtol * np.abs(upper_values) + len(values) * _EPSILON * np.abs(values).max()
    is_cluster = upper_values - lower_values <= tolerances
    exceeds_last = lower_values - values[-1] > tolerances
    return bool(np.any(is_cluster & exceeds_last))


def run_block_lanczos(
    apply: Operator, size: int, count: int, block_size: int, rtol: float, max_steps: int, min_value: float = -np.inf
) -> tuple[Array, Array, bool]:
    """Run block Lanczos with full reorthogonalization and thick restarts (Wu and Simon, 2000).

    Returns at least ``count`` descending Ritz values, their vectors as rows, and whether each of the first ``count``
    has reached ``rtol`` or is bounded below ``min_value``.

    The orthonormal basis V and ``T = V^H A V`` satisfy ``A V = V T + R E^H``, where E selects the last block. The
    residual norm of the Ritz vector ``V y`` is thus ``norm(R E^H y)``, which needs no product.
    """
    max_basis_size = min(3 * count + 4 * block_size + 20, size - block_size)
    restart_size = min((max_basis_size + count) // 2, max_basis_size - block_size)
    rng = np.random.default_rng(0)
    block = _orthonormalize_rows(rng.normal(size=(block_size, size)))
    images = apply(block)
    basis = np.empty((max_basis_size, size), images.dtype)
    projection = np.zeros((max_basis_size, max_basis_size), images.dtype)  # The lower triangle of T's transpose.
    basis_size = 0
    coupled_start = 0  # In exact arithmetic, the last block's images are orthogonal to the vectors before this.

    for step in range(1, max_steps + 1):
        refresh_progress()
        last_block = slice(basis_size, basis_size + block_size)
        basis[last_block] = block
        basis_size += block_size
        coefficients, remainder = _project_out(images, basis[coupled_start:basis_size])
        directions, singular_values, rotation = np.linalg.svd(remainder.T, full_matrices=False)
        if coupled_start and singular_values[-1] < _MIN_REMAINDER * np.abs(projection).max():
            coupled_start = 0
            coefficients, remainder = _project_out(images, basis[:basis_size])
            directions, singular_values, rotation = np.linalg.svd(remainder.T, full_matrices=False)
        projection[last_block] = 0
        projection[last_block, coupled_start:basis_size] = coefficients
        coupled_start = last_block.start

        values, eigenvectors = np.linalg.eigh(projection[:basis_size, :basis_size], UPLO="L")
        values = values[::-1]
        ritz_coefficients = conjugate_transpose(eigenvectors)[::-1]
        rounding_error = _EPSILON * np.abs(values).max()

        residuals = ritz_coefficients[:count, last_block] @ rotation.T * singular_values
        residual_norms = np.hypot.reduce(np.abs(residuals), axis=1)  # Squares could overflow.
        is_resolved = residual_norms <= rtol * np.abs(values[:count]) + rounding_error
        is_negligible = (values[:count] + residual_norms < min_value) & (step >= MIN_RESOLVING_STEPS)
        is_converged = basis_size >= count and bool(np.all(is_resolved | is_negligible))
        if is_converged or step == max_steps:
            break

        # Where the Krylov space is invariant, continue in random directions.
        block = directions.T
        is_exhausted = singular_values <= _PROJECTION_ERROR * np.abs(coefficients).max()
        block[is_exhausted] = rng.normal(size=(np.count_nonzero(is_exhausted), size)) / np.sqrt(size)
        _, block = _project_out(block, basis[:basis_size])
        block = _orthonormalize_rows(block)

        if basis_size + block_size > max_basis_size:
            basis[:restart_size] = ritz_coefficients[:restart_size] @ basis[:basis_size]
            projection[:restart_size, :restart_size] = np.diag(values[:restart_size])
            basis_size = restart_size
            coupled_start = 0
        images = apply(block)
    kept = slice(max(count, 2 * block_size))
    return values[kept], ritz_coefficients[kept] @ basis[:basis_size], is_converged


def _project_out(rows: Array, basis: Array) -> tuple[Array, Array]:
    """Return the coefficients of ``rows`` in the orthonormal rows of ``basis``, and the orthogonal remainder."""
    coefficients = conjugate_transpose(basis @ conjugate_transpose(rows))
    return coefficients, rows - coefficients @ basis


def _orthonormalize_rows(rows: Array) -> Array:
    return np.ascontiguousarray(np.linalg.qr(rows.T).Q.T)
