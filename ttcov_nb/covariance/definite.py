"""Whether an estimate is positive definite, and its smallest eigenvalue."""

from functools import partial

import numpy as np
import scipy.linalg

from ..config import DEFAULT_CONFIG, Config
from ..decomposition.train import TensorTrain
from ..linalg.cholesky import Cholesky
from ..linalg.eigen import compute_top_eigenpairs
from ..linalg.elementwise import invert_nonzero
from ..linalg.kronecker import get_other_axes
from ..linalg.krylov import estimate_from_ritz_values
from ..runtime.blas import allow_blas_threads
from .conditioning import solve_on_support
from .covariance import Covariance, DefiniteCovariance, WeightedTerm
from .direct import form_observed_covariance
from .selection import can_factorize
from .separable_fit import fit_label_scales, replace_modes
from .state import SolverState
from .terms import TrainTerm
from .whitening import Whitening

# A train is singular to working precision below any of these: a Cholesky pivot relative to its variance, an
# eigenvalue of a standardized partial trace, or an eigenvalue of the whitened matrix.
_MIN_PIVOT = 1e-11
_MIN_MODE_EIGENVALUE = 1e-9
_MIN_WHITENED_EIGENVALUE = 1e-6


class NotPositiveDefiniteError(np.linalg.LinAlgError):
    """An operation needs a positive definite covariance, and the estimate is not one."""


def _compute_smallest_train_eigenvalue(covariance: Covariance, config: Config) -> float:
    """Exact for a small matrix, and a Lanczos upper bound for a large one."""
    support = covariance.support
    if not support.any():
        return 0.0
    if support.size <= config.max_dense_eigenvalue_size:
        cells = np.flatnonzero(support)
        with allow_blas_threads(len(cells) ** 3):
            return float(scipy.linalg.eigvalsh(covariance.to_dense()[np.ix_(cells, cells)], subset_by_index=(0, 0))[0])
    start = np.random.default_rng(0).normal(size=(1, *support.shape)) * support
    atol = 1e-5 * np.abs(covariance.diagonal).max()
    estimates = estimate_from_ritz_values(
        covariance.matvec, start, lambda nodes, _: nodes[0], config.max_iterations, atol=atol, min_iterations=30
    )
    return float(estimates[0])


def _attach_whitening(covariance: Covariance) -> DefiniteCovariance | None:
    """A train with the whitening of its partial traces, or None if those show that it is not positive definite."""
    term = covariance.terms["train"].term
    if not isinstance(term, TrainTerm):
        raise TypeError(f"a covariance without a whitening must be a TrainTerm; got {type(term).__name__}")
    if not (covariance.diagonal[covariance.support] > 0).all():
        return None
    scales = fit_label_scales(covariance.diagonal)
    train = TensorTrain(*term.factors).transform([np.diag(invert_nonzero(scale)) for scale in scales])
    bases = tuple(np.eye(len(scale))[:, scale > 0] for scale in scales)
    marginals = {}
    for mode, basis in enumerate(bases):
        marginal = train.trace_modes(get_other_axes(mode)).to_dense()
        marginals[mode] = marginal * basis.shape[1] / np.trace(marginal).real
        # Whitening would amplify the rounding errors in a null direction until they appeared positive.
        if np.linalg.eigvalsh(basis.T @ marginals[mode] @ basis)[0] <= _MIN_MODE_EIGENVALUE:
            return None
    identity = Whitening(scales, bases, tuple(basis.sum(axis=0) for basis in bases))
    terms = {"train": WeightedTerm(1.0, TrainTerm(train.factors))}
    return DefiniteCovariance(terms, covariance.support, replace_modes(identity, marginals))


def _verify_definite(state: SolverState) -> bool:
    """Whether the covariance is positive definite. A factorization that shows it is kept in ``state``."""
    if not can_factorize(len(state.support), state.config):
        eigenvalue = state.get_root_system().estimate_smallest_whitened_eigenvalue(atol=_MIN_WHITENED_EIGENVALUE / 1000)
        return eigenvalue > _MIN_WHITENED_EIGENVALUE
    try:
        factor = Cholesky(form_observed_covariance(state.covariance, state.support))
    except np.linalg.LinAlgError:
        return False
    state.factorization = factor
    return factor.smallest_pivot > _MIN_PIVOT


def create_solver_state(covariance: Covariance, config: Config) -> SolverState:
    """The state for solving with a covariance. Raises NotPositiveDefiniteError unless it is positive definite."""
    if not covariance.support.any():
        raise NotPositiveDefiniteError("no cell of this model varies, so its covariance is zero")
    if isinstance(covariance, DefiniteCovariance):
        return SolverState(covariance, config)
    candidate = _attach_whitening(covariance)
    if candidate is not None:
        state = SolverState(candidate, config)
        if _verify_definite(state):
            return state
    raise create_indefinite_error(covariance, config)


def create_indefinite_error(covariance: Covariance, config: Config) -> NotPositiveDefiniteError:
    eigenvalue = _compute_smallest_train_eigenvalue(covariance, config)
    return NotPositiveDefiniteError(
        f"this estimate is not positive definite to working precision: its smallest eigenvalue is {eigenvalue:.4g}. "
        'Fit with the default, method="regularized", which is always positive definite'
    )


def compute_smallest_eigenvalue(covariance: Covariance, config: Config = DEFAULT_CONFIG) -> float:
    """Over the cells that vary. For a definite covariance it is the smallest nonzero one, to about 1%."""
    if not isinstance(covariance, DefiniteCovariance):
        return _compute_smallest_train_eigenvalue(covariance, config)
    state = create_solver_state(covariance, config)
    size = len(state.support)
    solve = state.get_factorization().solve if can_factorize(size, config) else partial(solve_on_support, state)
    values, _ = compute_top_eigenpairs(solve, size, 1, tolerance=0.01)
    return float(1 / values[0])
