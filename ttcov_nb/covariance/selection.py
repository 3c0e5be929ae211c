"""Select how to solve with the covariance of observed values, from their number and the task."""

from enum import Enum, IntEnum, auto
from typing import NamedTuple

import numpy as np

from ..config import Config
from ..runtime import Array
from ..runtime.memory import fits_in_memory
from .observation import Observation, ObservationPatterns
from .state import SolverState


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


def can_factorize(order: Array | int, config: Config) -> Array:
    """Whether a dense matrix of each order is within the configured size and the available memory."""
    orders = np.asarray(order)
    is_allowed = orders <= config.max_dense_size
    largest = int(orders.max(where=is_allowed, initial=0))
    return is_allowed & fits_in_memory(3 * largest**2)


def _is_factorizing_faster(state: SolverState, counts: Array, row_counts: Array) -> Array:
    """Whether the dense K of each pattern is small beside the values that iterations would pass over."""
    config = state.config
    iterated_values = row_counts * state.covariance.support.size + config.iteration_overhead_values / len(counts)
    return counts**2 <= config.max_entries_per_value * iterated_values


def _find_precision_patterns(
    state: SolverState, patterns: ObservationPatterns, task: Task, row_counts: Array, is_dense: Array
) -> Array:
    """The patterns with fewer gaps than observed cells, if the precision's columns at those gaps are cheap."""
    config = state.config
    support_size = len(state.support)
    counts = patterns.masks.sum(axis=1)
    gap_counts = len(patterns.full) - counts
    has_few_gaps = (gap_counts > 0) & (gap_counts <= np.maximum(counts, config.max_stacked_gap_count))
    is_candidate = patterns.is_exact & (counts > 0) & has_few_gaps & (not state.covariance.whitening.is_singular)
    if not is_candidate.any():
        return is_candidate

    row_count = row_counts[is_candidate].sum()
    if can_factorize(support_size, config) and _is_factorizing_faster(state, np.array([support_size]), row_count):
        return is_candidate & (state.factorization is not None or np.sum(counts[is_candidate] ** 2) > support_size**2)
    # Each column takes a solve.
    is_candidate &= ~is_dense
    column_count = int(np.count_nonzero(~patterns.masks[is_candidate].all(axis=0)))
    max_column_count = row_count / 2 if task in (Task.MEAN, Task.SOLVE) else config.max_precision_solves
    return is_candidate & (column_count <= max_column_count and fits_in_memory(3 * column_count * support_size))


def _prefers_cell_space(observation: Observation, method: Method, config: Config) -> bool:
    """Whether an operator's values outnumber its cells, and are too many to factorize or far more."""
    cell_count = len(observation.compute_stencil().cells)
    is_noisy = observation.noise is not None and observation.noise.all()
    has_gain = method == Method.MATRIX_FREE or (is_noisy and len(observation) > 2 * cell_count)
    return bool(has_gain and cell_count <= len(observation) and can_factorize(cell_count, config))


def select_solver(state: SolverState, patterns: ObservationPatterns, task: Task, row_counts: Array) -> Plan:
    """The method for each pattern, which has ``row_counts`` right-hand sides, given what ``state`` already holds."""
    covariance = state.covariance
    config = state.config
    counts = patterns.masks.sum(axis=1)
    is_complete = patterns.is_exact & (counts == len(state.support))
    is_whole_grid = is_complete & state.covers_grid
    is_singular = patterns.has_exact_cell & ~is_whole_grid & covariance.whitening.is_singular
    cached = state.dense_inverse_root if task is Task.INVERSE_ROOT else state.factorization

    # Only a factorization gives exact variances and determinants, and nothing preconditions an operator well.
    is_dense = np.full(len(patterns), task in (Task.VARIANCE, Task.LOGDET) or patterns.full.operator is not None)
    is_dense |= is_complete & (cached is not None)
    needs_eigenvectors = is_singular | (task is Task.INVERSE_ROOT)
    is_dense |= _is_factorizing_faster(state, counts * np.where(needs_eigenvectors, 3, 1), row_counts)
    is_dense &= can_factorize(counts, config)
    if covariance.is_separable and task is not Task.VARIANCE:  # Its preconditioner is its inverse.
        is_dense &= ~is_whole_grid
    # These have no matrix-free method at any size. The means of a singular K tolerate a nugget.
    is_dense |= is_singular & (task not in (Task.MEAN, Task.VARIANCE))
    is_dense |= task is Task.VARIANCE and not patterns.full.has_stencil

    methods = np.where(is_dense, Method.DENSE, Method.MATRIX_FREE)
    methods[_find_precision_patterns(state, patterns, task, row_counts, is_dense)] = Method.PRECISION
    methods[counts == 0] = Method.PRIOR
    for pattern in np.flatnonzero(counts).tolist() if patterns.full.sparse_matrix is not None else ():
        if _prefers_cell_space(patterns.get_observation(pattern), methods[pattern], config):
            methods[pattern] = Method.CELL_SPACE

    size = covariance.support.size
    entry_count = np.sum(counts[methods == Method.DENSE] ** 2 + config.submatrix_overhead_entries)
    is_shared = state.dense_matrix is not None or (entry_count > size**2 and bool(can_factorize(size, config)))
    return Plan(methods, is_shared)
