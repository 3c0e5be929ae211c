"""The terms' weights that maximize the likelihood of held-out samples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import nnls  # Dask workers never use it, and so do not load it.

from ...config import Config
from ...runtime import Array
from .likelihood import Box, Objective, evaluate_objective

_STEP_LENGTHS = (1.0, 0.4, 0.1)
_MAX_REDUCTION = 10  # of a weight in one step: the quadratic model misses how the deviance rises near a singular sum
_RIDGE = 1e-6  # on the curvature, after scaling it to a unit diagonal
_EQUALITY_WEIGHT = 1e4


class Constraints(NamedTuple):
    """``weights >= lower_bounds``, and ``variance_ratios @ weights`` within ``ratio_range``."""

    is_free: Array  # The other weights keep their initial values.
    lower_bounds: Array
    variance_ratios: Array  # each term's mean variance over the sample's
    ratio_range: tuple[float, float]


def _predict_change(objective: Objective, step: Array) -> float:
    return float(objective.gradient @ step + step @ objective.curvature @ step / 2)


def _minimize_quadratic(objective: Objective, weights: Array, constraints: Constraints, fixed_step: Array) -> Array:
    """The step that minimizes the deviance's quadratic model. The weights that are not free move by ``fixed_step``.

    This is nonnegative least squares in the distances from the lower bounds. If its solution leaves the ratio range,
    the nearest end is imposed as a heavily weighted equation (Lawson and Hanson, 1974, chapter 22).
    """
    free = np.flatnonzero(constraints.is_free)
    base_step = np.where(constraints.is_free, constraints.lower_bounds - weights, fixed_step)
    gradient = (objective.gradient + objective.curvature @ base_step)[free]
    scales = np.sqrt(np.abs(objective.curvature.diagonal()[free])) + 1e-9
    eigenvalues, eigenvectors = np.linalg.eigh(objective.curvature[np.ix_(free, free)] / scales / scales[:, None])
    root_eigenvalues = np.sqrt(np.maximum(eigenvalues, 0) + _RIDGE)
    matrix = root_eigenvalues[:, None] * eigenvectors.T
    # The ridge is centered on the current weights.
    target = -eigenvectors.T @ (gradient / scales + _RIDGE * base_step[free] * scales) / root_eigenvalues
    distances, _ = nnls(matrix, target)

    ratio_row = constraints.variance_ratios[free] / scales
    base_ratio = constraints.variance_ratios @ (weights + base_step)
    ratio = base_ratio + ratio_row @ distances
    bounded_ratio = np.clip(ratio, *constraints.ratio_range)
    if bounded_ratio != ratio and ratio_row.any():
        row_weight = _EQUALITY_WEIGHT / np.linalg.norm(ratio_row)
        matrix = np.vstack([matrix, row_weight * ratio_row])
        distances, _ = nnls(matrix, np.append(target, row_weight * (bounded_ratio - base_ratio)))
    step = base_step.copy()
    step[free] += distances / scales
    return step


def _run_newton(
    boxes: Sequence[Box], weights: Array, constraints: Constraints, config: Config
) -> tuple[Array, Objective]:
    """Newton's method with the average information, as for variance components, with a backtracking line search."""
    objective = evaluate_objective(boxes, weights)
    for _ in range(config.max_newton_steps):
        lower_bounds = np.maximum(weights / _MAX_REDUCTION, constraints.lower_bounds)
        step = _minimize_quadratic(objective, weights, constraints._replace(lower_bounds=lower_bounds), 0 * weights)
        if _predict_change(objective, step) > -config.deviance_tolerance:
            break
        for length in _STEP_LENGTHS:
            trial = evaluate_objective(boxes, weights + length * step)
            if trial.deviance < objective.deviance:
                break
        else:
            break
        weights = weights + length * step
        objective = trial
    return weights, objective


def _prune_terms(objective: Objective, weights: Array, constraints: Constraints, config: Config) -> Array:
    """One last step, in which the terms that the quadratic model says gain too little go to their lower bounds."""
    removal_step = (constraints.lower_bounds - weights) * constraints.is_free
    step = _minimize_quadratic(objective, weights, constraints, removal_step)
    max_change = _predict_change(objective, step) + config.min_term_gain
    for term in np.argsort(weights * np.sqrt(np.abs(objective.curvature.diagonal()))):
        is_free = constraints.is_free & (np.arange(len(weights)) != term)
        if constraints.is_free[term] and is_free.any():
            trial_step = _minimize_quadratic(objective, weights, constraints._replace(is_free=is_free), removal_step)
            if _predict_change(objective, trial_step) < max_change:
                constraints = constraints._replace(is_free=is_free)
                step = trial_step
    return np.maximum(weights + step, constraints.lower_bounds)


def optimize_weights(boxes: Sequence[Box], initial_weights: Array, constraints: Constraints, config: Config) -> Array:
    """Minimize the held-out deviance, and drop the terms that do not lower it."""
    # The start must be feasible, since every step preserves feasibility.
    start_ratio = float(constraints.variance_ratios @ initial_weights)
    low, high = constraints.ratio_range
    constraints = constraints._replace(ratio_range=(min(low, start_ratio), max(high, start_ratio)))

    weights, objective = _run_newton(boxes, initial_weights, constraints, config)
    if not np.isfinite(objective.deviance):
        return weights
    pruned_weights = _prune_terms(objective, weights, constraints, config)
    pruned_deviance = evaluate_objective(boxes, pruned_weights).deviance
    return pruned_weights if pruned_deviance < objective.deviance + config.deviance_tolerance else weights
