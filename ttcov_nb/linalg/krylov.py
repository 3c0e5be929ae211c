"""Krylov methods on batches of vectors, for Hermitian operators that are given by their products."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh_tridiagonal

from ..config import DEFAULT_CONFIG
from ..runtime import Array
from ..runtime.progress import refresh_progress
from .elementwise import to_single

type Operator = Callable[[Array], Array]  # maps a batch (n, ...) to a new array of the same shape

# A Lanczos vector whose norm falls by this factor has exhausted its Krylov space.
_BREAKDOWN_RATIO = 1e-13
# With approximate products, the residual is recomputed each time that its norm has fallen by this factor.
_RESIDUAL_REPLACEMENT_RATIO = 0.01


class ConvergenceError(np.linalg.LinAlgError):
    """An iterative method did not reach its tolerance."""

    def __init__(self, method: str) -> None:
        super().__init__(method)

    def __str__(self) -> str:
        return (
            f"{self.args[0]} did not converge: the covariance is too ill-conditioned on these cells. "
            "Coarsen the grid, or pass a larger `rtol` or `noise` where the operation has them"
        )


def compute_row_dots(x: Array, y: Array) -> Array:
    """The real parts of row-by-row inner products, shaped to broadcast against the rows."""
    products = np.vecdot(x.reshape(len(x), -1), y.reshape(len(y), -1)).real
    return products.reshape(-1, *(1,) * (x.ndim - 1))


def _divide_or_zero(numerator: Array | float, denominator: Array) -> Array:
    return np.divide(numerator, denominator, out=np.zeros_like(denominator), where=denominator != 0)


def apply_in_single_precision(apply: Operator, x: Array) -> Array:
    """A linear operator on x in single precision, with each row normalized so that it cannot overflow."""
    norms = np.sqrt(compute_row_dots(x, x))
    return apply(to_single(x * _divide_or_zero(1.0, norms))) * norms


class _Checkpoint(NamedTuple):
    """An iterate of conjugate gradients whose residual is exact."""

    solution: Array
    residual: Array
    squared_norm: Array


def solve_conjugate_gradients(
    apply: Operator,
    rhs: Array,
    precondition: Operator,
    rtol: Array | float,
    *,
    apply_approximately: Operator | None = None,
    max_atol: Array | float = np.inf,
    max_iterations: int = DEFAULT_CONFIG.max_iterations,
    stop_after: int | None = None,
) -> Array:
    """Solve ``A x = b`` for all rows b of ``rhs`` at once, which SciPy's ``cg`` cannot.

    A row has converged when ``|b - A x| <= min(rtol |b|, max_atol)``, in the norm ``|r|**2 = r^H precondition(r)``.
    Both operators always receive all rows, so they may differ from row to row. ConvergenceError is raised after
    ``max_iterations`` steps; with ``stop_after``, the iterate after that many steps is returned instead.

    The steps use ``apply_approximately`` if it is given. The residual is then replaced with that of ``apply`` at
    intervals, which preserves the accuracy (van der Vorst and Ye, 2000).
    """
    direction = precondition(rhs)
    solution = np.zeros_like(direction)
    residual = rhs.astype(direction.dtype)
    squared_norm = compute_row_dots(residual, direction)
    threshold = np.minimum(rtol**2 * squared_norm, np.square(max_atol))
    is_active = squared_norm != 0
    checkpoint = _Checkpoint(solution.copy(), residual.copy(), squared_norm)
    for _ in range(stop_after or max_iterations):
        if not is_active.any():
            break
        refresh_progress()
        image = (apply_approximately or apply)(direction)
        step = _divide_or_zero(squared_norm, compute_row_dots(direction, image)) * is_active
        solution += step * direction
        residual -= np.multiply(image, step, out=image)
        preconditioned = precondition(residual)
        previous_squared_norm = squared_norm
        squared_norm = compute_row_dots(residual, preconditioned)
        has_decreased = squared_norm <= _RESIDUAL_REPLACEMENT_RATIO**2 * checkpoint.squared_norm
        if apply_approximately is not None and (has_decreased & is_active).any():
            residual = checkpoint.residual - apply(solution - checkpoint.solution)
            preconditioned = precondition(residual)
            squared_norm = compute_row_dots(residual, preconditioned)
            checkpoint = _Checkpoint(solution.copy(), residual.copy(), squared_norm)
        is_active &= ~(squared_norm <= threshold)  # NaN stays active, and so raises.
        direction *= _divide_or_zero(squared_norm, previous_squared_norm) * is_active
        direction += preconditioned
    if is_active.any() and stop_after is None:
        raise ConvergenceError(f"Conjugate gradients (rtol={np.min(rtol):g}, max_iterations={max_iterations})")
    return solution


class _LanczosStep(NamedTuple):
    """For each row: a basis vector, and its diagonal and subdiagonal entries in the tridiagonal matrix."""

    vector: Array
    diagonal: Array
    subdiagonal: Array


def _iterate_lanczos(apply: Operator, start: Array, max_iterations: int) -> Iterator[_LanczosStep]:
    """The Lanczos recurrence. A row whose Krylov space is exhausted continues with zeros."""
    vector = start * _divide_or_zero(1.0, np.sqrt(compute_row_dots(start, start)))
    previous = np.zeros_like(vector)
    subdiagonal = compute_row_dots(previous, previous)
    for _ in range(max_iterations):
        refresh_progress()
        image = apply(vector)
        image -= previous * subdiagonal
        diagonal = compute_row_dots(vector, image)
        image -= vector * diagonal
        norm = np.sqrt(compute_row_dots(image, image))
        subdiagonal = norm * (norm > _BREAKDOWN_RATIO * (np.abs(diagonal) + subdiagonal))
        yield _LanczosStep(vector, diagonal.ravel(), subdiagonal.ravel())
        image *= _divide_or_zero(1.0, subdiagonal)
        previous = vector
        vector = image
    raise ConvergenceError(f"The Lanczos iteration (max_iterations={max_iterations})")


def _diagonalize_rows(diagonals: list[Array], subdiagonals: list[Array]) -> Iterator[tuple[Array, Array]]:
    """The eigenvalues and eigenvectors of each row's tridiagonal matrix, up to its first zero subdiagonal entry."""
    for diagonal, subdiagonal in zip(np.transpose(diagonals), np.transpose(subdiagonals)):
        order = np.count_nonzero(subdiagonal[:-1]) + 1
        yield eigh_tridiagonal(diagonal[:order], subdiagonal[: order - 1])


def estimate_from_ritz_values(
    apply: Operator,
    start: Array,
    estimate: Callable[[Array, Array], Array | float],
    max_iterations: int,
    rtol: float = 0.0,
    atol: float = 0.0,
    min_iterations: int = 5,
) -> Array:
    """``estimate(nodes, weights)`` for each row v of ``start``, once more Lanczos steps no longer change it.

    The nodes are the increasing Ritz values. With the weights they are the Gauss quadrature
    ``v^H f(A) v ~ sum(weights * f(nodes))`` (Golub and Meurant, 2010).
    """
    squared_norms = compute_row_dots(start, start).ravel()
    diagonals: list[Array] = []
    subdiagonals: list[Array] = []
    steps = _iterate_lanczos(apply, start, max_iterations)
    step_count = min_iterations
    previous = None
    while True:
        while len(diagonals) < step_count:
            step = next(steps)
            diagonals.append(step.diagonal)
            subdiagonals.append(step.subdiagonal)
        rules = zip(_diagonalize_rows(diagonals, subdiagonals), squared_norms)
        current = np.array([estimate(nodes, vectors[0] ** 2 * mass) for (nodes, vectors), mass in rules])
        if previous is not None and np.allclose(previous, current, rtol, atol):
            return current
        previous = current
        step_count += max(2, step_count // 4)


def apply_inverse_root(apply: Operator, x: Array, rtol: float, max_iterations: int) -> Array:
    """``A**-0.5 @ x`` for each row, as ``|x| V T**-0.5 e_1`` with the Lanczos basis V and tridiagonal matrix T.

    It stops at the step where conjugate gradients would reach ``rtol``. That residual is the product of the
    subdiagonal entries of T over the pivots of its LDL factorization.
    """
    basis: list[Array] = []
    diagonals: list[Array] = []
    subdiagonals: list[Array] = []
    residuals = np.ones(len(x))
    eliminated = np.zeros(len(x))
    for step in _iterate_lanczos(apply, x, max_iterations):
        basis.append(step.vector)
        diagonals.append(step.diagonal)
        subdiagonals.append(step.subdiagonal)
        multipliers = _divide_or_zero(step.subdiagonal, step.diagonal - eliminated)
        eliminated = multipliers * step.subdiagonal
        residuals *= np.abs(multipliers)
        if (residuals <= rtol).all():
            break
    norms = np.sqrt(compute_row_dots(x, x))
    coefficients = np.zeros((len(basis), len(x)))
    for row, (nodes, vectors) in enumerate(_diagonalize_rows(diagonals, subdiagonals)):
        if nodes[0] < 0:
            raise ConvergenceError(f"The Lanczos iteration (smallest Ritz value {nodes[0]:g})")
        coefficients[: len(nodes), row] = vectors @ _divide_or_zero(vectors[0], np.sqrt(nodes))
    result = np.zeros_like(basis[-1])
    for vector, row_coefficients in zip(basis, coefficients):
        result += row_coefficients.reshape(norms.shape) * vector
    return result * norms
