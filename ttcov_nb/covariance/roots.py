"""Whitening and square roots. The root is that of the terms or, if they have none, the one that whitening defines.

With the transform T of `IterativeSystem` and ``A = T C T^H``, the matrix ``G = A**-0.5 T`` has ``G C G^H = I``, and
``C G^H`` is a root of C.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import scipy.linalg

from ..linalg.elementwise import conjugate_transpose, invert_nonzero
from ..linalg.kronecker import compute_inner_products
from ..linalg.krylov import ConvergenceError
from ..runtime import Array
from ..runtime.blas import allow_blas_threads
from ..runtime.memory import require_memory
from ..runtime.threads import map_row_blocks
from .conditioning import solve_on_support
from .covariance import LARGE_SCALE_TERM
from .direct import factorize_observation, form_observed_covariance
from .observation import ObservationPatterns, group_rows
from .selection import Method, Task, can_factorize, select_solver
from .state import SolverState
from .terms import LowRankUpdate, create_unit_vectors


def _form_inverse_root(state: SolverState) -> Array:
    matrix = form_observed_covariance(state.covariance, state.support, state.dense_matrix)
    with allow_blas_threads(len(matrix) ** 3):
        values, vectors = np.linalg.eigh(state.get_root_system().transform_matrix(matrix))
        # Rounding can make the smallest eigenvalues of a nearly singular matrix negative.
        vectors *= np.maximum(values, np.finfo(float).eps * values[-1]) ** -0.25
        return vectors @ conjugate_transpose(vectors)


def _apply_inverse_root(state: SolverState, z: Array) -> Array:
    """``A**-0.5`` times each row. Both methods give the same result."""
    config = state.config
    plan = select_solver(state, state.support_patterns, Task.INVERSE_ROOT, np.array([len(z)]))
    if plan.methods[0] == Method.MATRIX_FREE:
        if not can_factorize(len(state.support), config):
            return state.get_root_system().apply_whitened_inverse_root(z, config.max_iterations)
        with suppress(ConvergenceError):
            return state.get_root_system().apply_whitened_inverse_root(z, config.fallback_iterations)
    if state.dense_inverse_root is None:
        state.dense_inverse_root = _form_inverse_root(state)
    transposed = state.dense_inverse_root.T
    return map_row_blocks(lambda rows: rows @ transposed, z, 2**20)


def _has_singular_marginal(state: SolverState) -> bool:
    return state.covariance.whitening.is_singular and not state.covers_grid


def _whiten_support(state: SolverState, values: Array) -> Array:
    if _has_singular_marginal(state):
        return state.get_factorization().whiten(values)
    system = state.get_root_system()
    return system.square_preconditioner.rotate_to_values(_apply_inverse_root(state, system.apply_transform(values)))


def _remove_gap_directions(whitened: Array, gap_images: Array, gaps: Array) -> Array:
    """Project whitened rows off ``gap_images``, then rotate that space minimally onto the observed cells."""
    basis = np.linalg.qr(gap_images.T).Q
    projected = whitened - whitened @ basis.conj() @ basis.T
    left, cosines, right = np.linalg.svd(basis[gaps])
    return projected - (projected[:, gaps] @ left.conj() / (1 + cosines)) @ right.conj() @ basis.T


def whiten(state: SolverState, values: Array) -> Array:
    """Rows (n, support) made uncorrelated with unit variance. The result is undefined at the NaNs of ``values``."""
    is_observed = ~np.isnan(values)
    observed = np.where(is_observed, values, 0.0)
    whitened = _whiten_support(state, observed)
    patterns = ObservationPatterns.from_masks(state.support, is_observed)
    has_gaps = patterns.masks.any(axis=1) & ~patterns.masks.all(axis=1)
    groups = group_rows(patterns.row_patterns, has_gaps[patterns.row_patterns])
    if state.covariance.whitening.is_singular:
        for pattern, rows in groups:
            block = np.ix_(rows, patterns.masks[pattern])
            factor = factorize_observation(state.covariance, patterns.get_observation(pattern))
            whitened[block] = factor.whiten(observed[block])
    elif has_gaps.any():
        union = np.flatnonzero(~patterns.masks[has_gaps].all(axis=0))
        require_memory(3 * len(union) * len(state.support), f"Whitening with {len(union):,} gaps", "Impute them first.")
        images = _whiten_support(state, create_unit_vectors(union, (len(state.support),)))
        for pattern, rows in groups:
            gaps = np.flatnonzero(~patterns.masks[pattern])
            whitened[rows] = _remove_gap_directions(whitened[rows], images[np.searchsorted(union, gaps)], gaps)
    return whitened


def _get_root_update(state: SolverState) -> tuple[Array, Array]:
    """Fields F and G (k, p, q, r) such that ``(I + F G^H) R`` is a root, where R is that without the low-rank update.

    For the update ``V D V^H`` and ``G = (R R^H)^-1 V``, this holds with ``F = V (I + sqrt(I + D V^H G))^-1 D``.
    """
    covariance = state.covariance
    if state.root_update is None:
        update = covariance.terms[LARGE_SCALE_TERM].term
        assert isinstance(update, LowRankUpdate)
        rows = update.rows * covariance.scales
        if update.duals is None:
            terms = {name: term for name, term in covariance.terms.items() if name != LARGE_SCALE_TERM}
            remainder = SolverState(replace(covariance, terms=terms), state.config)
            duals = state.support.adjoint(solve_on_support(remainder, state.support.apply(rows)))
        else:
            duals = update.duals * invert_nonzero(covariance.scales)
        identity = np.eye(len(rows))
        root = scipy.linalg.sqrtm(identity + update.gains[:, None] * compute_inner_products(duals, rows).T)
        coefficients = np.linalg.solve(identity + root, np.diag(update.gains))
        state.root_update = np.tensordot(coefficients.T, rows, 1), duals
    return state.root_update


def _update_root(state: SolverState, x: Array, is_adjoint: bool) -> Array:
    """``I + F G^H``, or its adjoint, times a batch."""
    if LARGE_SCALE_TERM not in state.covariance.terms:
        return x
    left, right = _get_root_update(state)[:: -1 if is_adjoint else 1]
    return x + np.tensordot(compute_inner_products(x, right), left, 1)


def get_root_width(state: SolverState) -> int:
    if state.covariance.has_root:
        return state.covariance.root_width
    return state.get_root_system().preconditioner.whitened_mask.shape[1]


def apply_root(state: SolverState, z: Array) -> Array:
    """The terms' own root, or else ``C G^H``, times rows (n, root width), as a batch (n, p, q, r)."""
    if state.covariance.has_root:
        return _update_root(state, state.covariance.apply_root(z), is_adjoint=False)
    weights = state.get_root_system().apply_transform_adjoint(_apply_inverse_root(state, z))
    return state.covariance.matvec(state.support.adjoint(weights))


def apply_root_adjoint(state: SolverState, x: Array) -> Array:
    if state.covariance.has_root:
        return state.covariance.apply_root_adjoint(_update_root(state, x, is_adjoint=True))
    values = state.support.apply(state.covariance.matvec(x))
    return _apply_inverse_root(state, state.get_root_system().apply_transform(values))
