"""The one place that chooses how to solve with the covariance of observed values."""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import NamedTuple

import numpy as np

from ..config import Config
from ..linalg.costs import EIGH_FLOPS, ELEMENTWISE_FLOPS, ENTRY_FLOPS, PYTHON_CALL_FLOPS, estimate_cholesky_flops
from ..runtime import Array
from ..runtime.memory import fits_in_memory
from .covariance import Covariance
from .observation import ObservationPatterns
from .state import SolverState

# The numbers of Python calls in one iteration, in factorizing one pattern, and in forming one submatrix.
_CALLS_PER_ITERATION = 300
_CALLS_PER_FACTORIZATION = 100
_CALLS_PER_SUBMATRIX = 1000
_CALLS_PER_SPARSE_FACTOR = 100_000  # with its iterations
_SPARSE_FACTOR_FLOPS = 1e7  # for each cell
_NORMAL_DRAW_FLOPS = 500
_PRODUCTS_PER_ITERATIVE_ROOT = 60


class Task(Enum):
    """What is computed from the covariance K of the observed values."""

    MEAN = auto()  # A solve whose result is only multiplied by the covariance.
    SOLVE = auto()
    VARIANCE = auto()
    LOGDET = auto()
    INVERSE_ROOT = auto()


class Method(IntEnum):
    PRIOR = auto()  # Nothing is observed.
    DENSE = auto()  # Factorize K.
    PRECISION = auto()  # Factorize the gaps' block of the support's precision matrix, which the patterns share.
    CELL_SPACE = auto()  # Factorize a matrix over the cells that an operator reads, which are fewer than its values.
    MATRIX_FREE = auto()  # Krylov methods; for variances, local kriging.


class Plan(NamedTuple):
    methods: Array  # a `Method` for each pattern
    forms_dense_matrix: bool  # whether the DENSE patterns index one dense covariance
    max_iterations: int  # after which factorizing, if possible, would have been faster


@dataclass(frozen=True)
class _Costs:
    """Flops for each pattern; infinite where a method does not apply."""

    dense: Array
    matrix_free: Array
    iteration: Array
    forms_dense_matrix: bool


def can_factorize(order: Array | int, config: Config) -> Array:
    """Whether a dense matrix of each order is within the configured size and the available memory."""
    orders = np.asarray(order)
    is_allowed = orders <= config.max_dense_size
    largest = int(orders.max(where=is_allowed, initial=0))
    return is_allowed & fits_in_memory(3 * largest**2)


def _estimate_entry_flops(covariance: Covariance) -> float:
    return ENTRY_FLOPS * len(covariance.terms)


def _estimate_costs(
    state: SolverState, patterns: ObservationPatterns, task: Task, row_counts: Array, rtol: Array | float
) -> _Costs:
    covariance = state.covariance
    config = state.config
    size = covariance.support.size
    counts = patterns.masks.sum(axis=1).astype(float)
    is_complete = patterns.is_exact & (counts == len(state.support))
    is_whole_grid = is_complete & state.covers_grid
    is_factorizable = can_factorize(counts, config)

    row_flops = covariance.flops + 8 * size * sum(covariance.shape) + 20 * ELEMENTWISE_FLOPS * size
    iteration = row_counts * row_flops + _CALLS_PER_ITERATION * PYTHON_CALL_FLOPS / len(patterns)
    iteration_count = config.expected_iterations * np.log(rtol) / np.log(config.solve_rtol)
    matrix_free = iteration * iteration_count * np.where(is_whole_grid, 1, 2)
    if task is Task.LOGDET:
        matrix_free = np.full(len(patterns), config.min_probe_count * config.expected_iterations * row_flops, float)
    if task is Task.VARIANCE:
        matrix_free = np.full(len(patterns), float(config.max_dense_size) ** 3)

    # Only a factorization gives exact variances and determinants, and nothing preconditions an operator well.
    if task in (Task.VARIANCE, Task.LOGDET) or patterns.full.operator is not None:
        matrix_free[is_factorizable] = np.inf
    if covariance.is_separable and task is not Task.VARIANCE:
        matrix_free[is_whole_grid] = 0.0

    # K may be singular. Means tolerate a nugget, and the other results have no matrix-free method at any size.
    is_singular = patterns.has_exact_cell & ~is_whole_grid & covariance.whitening.is_singular
    matrix_free += is_singular * (_CALLS_PER_SPARSE_FACTOR * PYTHON_CALL_FLOPS + _SPARSE_FACTOR_FLOPS * counts)
    needs_dense = is_singular & (task not in (Task.MEAN, Task.VARIANCE))
    needs_dense |= task is Task.VARIANCE and not patterns.full.has_stencil
    matrix_free[needs_dense] = np.inf

    factorizing = _CALLS_PER_FACTORIZATION * PYTHON_CALL_FLOPS + estimate_cholesky_flops(counts, 0)
    factorizing += EIGH_FLOPS * counts**3 * (is_singular | needs_dense | (task is Task.INVERSE_ROOT))
    is_cached = is_complete & (state.factorization is not None)
    if task is Task.INVERSE_ROOT:
        is_cached = np.full(len(patterns), state.dense_inverse_root is not None)

    def estimate_dense_flops(forming: Array) -> Array:
        flops = np.where(is_cached, 0.0, forming + factorizing) + 2 * row_counts * counts**2
        return np.where(is_factorizable | needs_dense, flops, np.inf)

    # Each pattern forms its own K, or all index one dense covariance, whose cost is paid in full if any pattern does.
    forming = _estimate_entry_flops(covariance) * counts**2 + _CALLS_PER_SUBMATRIX * PYTHON_CALL_FLOPS
    if not patterns.full.has_stencil:
        forming = counts * covariance.flops
    dense = estimate_dense_flops(forming)
    shared_forming = 0.0 if state.dense_matrix is not None else _estimate_entry_flops(covariance) * size**2
    indexing = ELEMENTWISE_FLOPS * counts * size
    separate_total = np.minimum(dense, matrix_free)[counts > 0].sum()
    shared_total = shared_forming + np.minimum(estimate_dense_flops(indexing), matrix_free)[counts > 0].sum()
    is_shared = bool(can_factorize(size, config)) and shared_total < separate_total
    if is_shared:
        dense = estimate_dense_flops(indexing + shared_forming / len(patterns))
    return _Costs(dense, matrix_free, iteration, is_shared)


def _estimate_precision_flops(state: SolverState, gap_union_count: int) -> float:
    """The cost of ``gap_union_count`` columns of the precision matrix."""
    patterns = state.support_patterns
    costs = _estimate_costs(state, patterns, Task.SOLVE, np.array([gap_union_count]), state.config.solve_rtol)
    if not fits_in_memory(3 * gap_union_count * len(state.support)):
        return np.inf
    return float(min(costs.dense[0], costs.matrix_free[0]))


def select_solver(
    state: SolverState,
    patterns: ObservationPatterns,
    task: Task,
    row_counts: Array,
    rtol: Array | float,
    is_factorized: bool = False,
) -> Plan:
    """The cheapest method for each pattern, given what ``state`` already holds.

    A variance or determinant is approximated only where the pattern is too large to factorize. ``is_factorized``
    says that the caller holds the factorization of its single pattern.
    """
    config = state.config
    if is_factorized:
        return Plan(np.array([Method.DENSE]), False, config.max_iterations)
    costs = _estimate_costs(state, patterns, task, row_counts, rtol)
    counts = patterns.masks.sum(axis=1)
    methods = np.where(costs.dense <= costs.matrix_free, Method.DENSE, Method.MATRIX_FREE)
    methods[counts == 0] = Method.PRIOR
    best = np.minimum(costs.dense, costs.matrix_free)

    gap_counts = len(patterns.full) - counts
    precision = 2.0 * estimate_cholesky_flops(gap_counts, row_counts) + 2.0 * row_counts * counts * gap_counts
    prefers_precision = patterns.is_exact & (counts > 0) & (gap_counts > 0) & (precision < best)
    prefers_precision &= not state.covariance.whitening.is_singular
    if task is Task.LOGDET and not can_factorize(len(state.support), config):
        prefers_precision &= np.isinf(costs.dense)  # It would add to an estimate of the support's determinant.
    if prefers_precision.any():
        gap_union_count = int((~patterns.masks[prefers_precision]).any(axis=0).sum())
        savings = (best - precision)[prefers_precision].sum()
        if _estimate_precision_flops(state, gap_union_count) < savings:
            methods[prefers_precision] = Method.PRECISION

    if patterns.full.sparse_matrix is not None:
        for pattern in np.flatnonzero(counts).tolist():
            observation = patterns.get_observation(pattern)
            cell_count = len(observation.compute_stencil().cells)
            is_noisy = observation.noise is not None and observation.noise.all()
            has_gain = methods[pattern] == Method.MATRIX_FREE or (is_noisy and len(observation) > 2 * cell_count)
            if has_gain and cell_count <= len(observation) and can_factorize(cell_count, config):
                methods[pattern] = Method.CELL_SPACE

    is_iterative = methods == Method.MATRIX_FREE
    break_even = costs.dense[is_iterative].sum() / max(costs.iteration[is_iterative].sum(), 1.0)
    max_iterations = int(min(max(break_even, config.expected_iterations), config.max_iterations))
    return Plan(methods, costs.forms_dense_matrix, max_iterations)


def prefers_dense_root(covariance: Covariance, root_width: int, draw_count: int, config: Config) -> bool:
    """Whether ``draw_count`` draws are cheaper from a dense root than from the structured one of ``root_width``."""
    size = covariance.support.size
    structured = covariance.flops / 2 + _NORMAL_DRAW_FLOPS * root_width
    if not covariance.has_root:
        structured *= _PRODUCTS_PER_ITERATIVE_ROOT
    dense = _estimate_entry_flops(covariance) * size**2 + size**3 + 2 * draw_count * size**2
    return size <= config.max_dense_size and dense < draw_count * structured
