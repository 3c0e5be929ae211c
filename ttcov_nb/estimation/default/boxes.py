"""Boxes of closely correlated cells, small enough to factorize, on which held-out samples are scored."""

from collections.abc import Sequence
from math import ceil, prod

import numpy as np

from ...config import Config
from ...runtime import Array


def _compute_side_lengths(mode_lengths: Sequence[int], cell_count: int) -> list[int]:
    """The sides of a box of about ``cell_count`` cells that is as near a cube as the modes allow."""
    sides = [0, 0, 0]
    remaining_count = float(cell_count)
    for done_count, mode in enumerate(np.argsort(mode_lengths, kind="stable")):
        sides[mode] = min(mode_lengths[mode], round(remaining_count ** (1 / (3 - done_count))))
        remaining_count /= sides[mode]
    return sides


def _find_neighborhoods(correlations: Array, size: int, max_count: int) -> list[Array]:
    """Sets of labels: each is a center and the labels most correlated with it. The least covered is the next center."""
    labels = np.flatnonzero(correlations.diagonal() > 0)
    similarities = correlations[np.ix_(labels, labels)]
    tie_breaker = -1e-9 * similarities.sum(axis=1)  # independent of the labels' order
    coverage = tie_breaker
    neighborhoods = []
    for _ in range(min(ceil(len(labels) / size), max_count)):
        members = np.argsort(-similarities[coverage.argmin()].round(9), kind="stable")[:size]
        coverage = np.maximum(coverage, similarities[members].max(axis=0) + tie_breaker)
        neighborhoods.append(labels[np.sort(members)])
    return neighborhoods


def select_boxes(correlations: Sequence[Array], is_scored: Array, config: Config) -> list[tuple[Array, ...]]:
    """Boxes with many ``is_scored`` cells, each as a set of labels for each mode."""
    sides = _compute_side_lengths(
        [int(np.count_nonzero(matrix.diagonal())) for matrix in correlations], config.box_cells
    )
    neighborhoods = [
        _find_neighborhoods(matrix, side, config.max_boxes_per_fold) for matrix, side in zip(correlations, sides)
    ]
    counts = [len(sets) for sets in neighborhoods]

    def get_diagonal_offsets(index: tuple[int, ...]) -> list[int]:
        """Ordering by these follows the diagonals of the grid of boxes, so the first few differ in every mode."""
        reference = index[np.argmax(counts)]
        return sorted(((i - reference) % count for i, count in zip(index, counts)), reverse=True)

    indices = sorted(np.ndindex(*counts), key=get_diagonal_offsets)
    boxes = [tuple(sets[i] for sets, i in zip(neighborhoods, index)) for index in indices]
    scored_counts = [is_scored[np.ix_(*box)].sum() for box in boxes]
    min_scored_count = max(1, max(scored_counts) / 2)
    box_count = min(config.max_boxes_per_fold, ceil(is_scored.sum() / prod(sides)))
    return [box for box, count in zip(boxes, scored_counts) if count >= min_scored_count][:box_count]
