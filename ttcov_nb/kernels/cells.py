"""Per-cell statistics of a block of flattened samples. Shapes are not checked."""

import numpy as np
from numba import uint64

from ..runtime import Array
from .compilation import compile_kernel


@compile_kernel
def accumulate_cell_statistics(rows: Array, weights: Array, table: Array, observed_counts: Array) -> None:
    """Fill ``table`` with each column's statistics, skipping NaN, and ``observed_counts`` with each row's value count.

    The rows of ``table`` are the count, the sum of the weights, the sum of their squares, the weighted mean, the
    weighted sum of squared deviations, the minimum and the maximum.
    """
    row_count, cell_count = rows.shape
    table[:5] = 0.0
    table[5] = np.inf
    table[6] = -np.inf
    count = table[0]
    weight_sum = table[1]
    squared_weight_sum = table[2]
    mean = table[3]
    squared_deviations = table[4]
    minimum = table[5]
    maximum = table[6]

    # Conditional expressions in place of branches let the inner loops vectorize. NaN fails every comparison.
    complete_sums = np.zeros(3)  # The first three statistics of the rows without NaN, which all cells share.
    for i in range(row_count):
        row = rows[i]
        weight = weights[i]
        observed_count = 0
        for j in range(uint64(cell_count)):
            value = row[j]
            observed_count += value == value
            mean[j] += weight * value if value == value else 0.0
            minimum[j] = value if value < minimum[j] else minimum[j]
            maximum[j] = value if value > maximum[j] else maximum[j]
        observed_counts[i] = observed_count
        if observed_count == cell_count:
            complete_sums[0] += 1.0
            complete_sums[1] += weight
            complete_sums[2] += weight * weight
            continue
        for j in range(uint64(cell_count)):
            indicator = 1.0 if row[j] == row[j] else 0.0
            count[j] += indicator
            weight_sum[j] += indicator * weight
            squared_weight_sum[j] += indicator * weight * weight

    for j in range(cell_count):
        for statistic in range(3):
            table[statistic, j] += complete_sums[statistic]
        if minimum[j] == maximum[j]:
            mean[j] = minimum[j]  # Exact, so that a constant cell has zero variance.
        elif count[j] > 0:
            mean[j] /= weight_sum[j]

    for i in range(row_count):
        row = rows[i]
        weight = weights[i]
        for j in range(uint64(cell_count)):
            squared_deviations[j] += weight * (row[j] - mean[j]) ** 2 if row[j] == row[j] else 0.0
