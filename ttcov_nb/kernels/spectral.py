"""The steps of a small truncated SVD on which BLAS and LAPACK are slow. Shapes are not checked."""

import numpy as np
from numba import uint64

from ..runtime import Array
from .compilation import compile_kernel, inline_kernel

_TILE_COLUMNS = 1024
_BISECTION_STEPS = 55  # Resolves an interval to the precision of float64.
_MAX_EIGENVECTOR_OVERLAP = 1e-7


@compile_kernel
def compute_short_gram(rows: Array) -> Array:
    """Compute ``rows @ rows.T`` for few, long rows, in tiles of 4 x 3 dot products that stay in registers."""
    row_count, column_count = rows.shape
    last = row_count - 1
    sums = np.zeros((row_count + 3, row_count + 6))  # Padded to whole tiles, which repeat the last row.
    for start in range(0, column_count, _TILE_COLUMNS):
        stop = min(start + _TILE_COLUMNS, column_count)
        for i in range(0, row_count, 4):
            a = rows[i]
            b = rows[min(i + 1, last)]
            c = rows[min(i + 2, last)]
            d = rows[min(i + 3, last)]
            for j in range(0, i + 4, 3):
                x = rows[min(j, last)]
                y = rows[min(j + 1, last)]
                z = rows[min(j + 2, last)]
                ax = ay = az = bx = by = bz = cx = cy = cz = dx = dy = dz = 0.0
                for k in range(uint64(start), uint64(stop)):
                    ax += a[k] * x[k]
                    ay += a[k] * y[k]
                    az += a[k] * z[k]
                    bx += b[k] * x[k]
                    by += b[k] * y[k]
                    bz += b[k] * z[k]
                    cx += c[k] * x[k]
                    cy += c[k] * y[k]
                    cz += c[k] * z[k]
                    dx += d[k] * x[k]
                    dy += d[k] * y[k]
                    dz += d[k] * z[k]
                for index, product in enumerate((ax, ay, az, bx, by, bz, cx, cy, cz, dx, dy, dz)):
                    sums[i + index // 3, j + index % 3] += product
    gram = np.empty((row_count, row_count))
    for i in range(row_count):
        for j in range(i + 1):
            gram[i, j] = sums[i, j]
            gram[j, i] = sums[i, j]
    return gram


@compile_kernel
def compute_largest_eigenvalues(diagonal: Array, off_diagonal: Array, count: int) -> Array:
    """Compute the ``count`` largest eigenvalues of a positive semidefinite tridiagonal matrix T, descending.

    All are bisected at once, one per SIMD lane. By Sylvester's law of inertia, the number of eigenvalues above a
    shift is the number of positive pivots of ``T - shift * I``.
    """
    upper_bound = 0.0  # Gershgorin's bound, as no entry exceeds the largest on the diagonal.
    for entry in diagonal:
        upper_bound = max(upper_bound, 3.0 * entry)
    lower_ends = np.zeros(count)  # Of the intervals, in units of `upper_bound`.
    if upper_bound == 0.0:
        return lower_ends
    size = len(diagonal)
    scaled_diagonal = np.empty(size)
    couplings = np.zeros(size)
    for i in range(size):
        scaled_diagonal[i] = diagonal[i] / upper_bound
        if i > 0:
            couplings[i] = (off_diagonal[i - 1] / upper_bound) ** 2 + 1e-300  # Prevents 0 / 0 after a zero pivot.

    pivots = np.empty(count)
    positive_counts = np.empty(count)
    width = 1.0
    for _ in range(_BISECTION_STEPS):
        width *= 0.5
        for lane in range(uint64(count)):
            pivots[lane] = 1.0
            positive_counts[lane] = 0.0
        for i in range(size):
            coupling = couplings[i]
            shifted = scaled_diagonal[i] - width
            for lane in range(uint64(count)):
                pivots[lane] = shifted - lower_ends[lane] - coupling / pivots[lane]
                positive_counts[lane] += 1.0 if pivots[lane] >= 0.0 else 0.0
        for lane in range(count):
            if positive_counts[lane] > lane:
                lower_ends[lane] += width
    for lane in range(count):
        lower_ends[lane] *= upper_bound
    return lower_ends


@inline_kernel
def _solve_twisted_systems(diagonal: Array, off_diagonal: Array, eigenvalues: Array) -> Array:
    """Compute unit eigenvectors (rows) of a tridiagonal matrix by twisted factorization (Parlett and Dhillon, 1997)."""
    size = len(diagonal)
    count = len(eigenvalues)
    min_pivot = 1e-40 * eigenvalues[0]

    # The pivots of each shifted matrix, eliminated from the first row and from the last.
    forward = np.empty((size, count))
    backward = np.empty((size, count))
    for step in range(size):
        i = size - 1 - step
        forward_coupling = off_diagonal[step - 1] ** 2 if step > 0 else 0.0
        backward_coupling = off_diagonal[i] ** 2 if step > 0 else 0.0
        for lane in range(uint64(count)):
            pivot = diagonal[step] - eigenvalues[lane] - (forward_coupling / forward[step - 1, lane] if step else 0.0)
            forward[step, lane] = pivot if abs(pivot) > min_pivot else min_pivot
            pivot = diagonal[i] - eigenvalues[lane] - (backward_coupling / backward[i + 1, lane] if step else 0.0)
            backward[i, lane] = pivot if abs(pivot) > min_pivot else min_pivot

    vectors = np.empty((count, size))
    for lane in range(count):
        twist_index = 0
        min_residual = np.inf
        for i in range(size):
            residual = abs(forward[i, lane] + backward[i, lane] - diagonal[i] + eigenvalues[lane])
            if residual < min_residual:
                twist_index = i
                min_residual = residual
        vector = vectors[lane]
        vector[twist_index] = 1.0
        squared_norm = 1.0
        for i in range(twist_index - 1, -1, -1):
            vector[i] = -off_diagonal[i] / forward[i, lane] * vector[i + 1]
            squared_norm += vector[i] * vector[i]
        for i in range(twist_index + 1, size):
            vector[i] = -off_diagonal[i - 1] / backward[i, lane] * vector[i - 1]
            squared_norm += vector[i] * vector[i]
        scale = 1.0 / np.sqrt(squared_norm)
        for i in range(size):
            vector[i] *= scale
    return vectors


@compile_kernel
def compute_eigenvectors(
    reflectors: Array, scales: Array, diagonal: Array, off_diagonal: Array, eigenvalues: Array
) -> Array:
    """Compute the eigenvectors (rows) at ``eigenvalues`` of a matrix that LAPACK's ``sytrd`` made tridiagonal.

    Row k of ``reflectors`` holds Householder vector k from index k + 2 on. Returns no rows if the eigenvalues are
    too close to give orthogonal vectors.
    """
    size = len(diagonal)
    vectors = _solve_twisted_systems(diagonal, off_diagonal, eigenvalues)

    for k in range(size - 2, -1, -1):
        reflector = reflectors[k]
        for lane in range(len(vectors)):
            vector = vectors[lane]
            coefficient = vector[k + 1]
            for i in range(uint64(k + 2), uint64(size)):
                coefficient += reflector[i] * vector[i]
            coefficient *= scales[k]
            vector[k + 1] -= coefficient
            for i in range(uint64(k + 2), uint64(size)):
                vector[i] -= coefficient * reflector[i]

    # Gram-Schmidt removes the overlaps that rounding leaves.
    for lane in range(1, len(vectors)):
        for previous in range(lane):
            overlap = 0.0
            for i in range(uint64(size)):
                overlap += vectors[lane, i] * vectors[previous, i]
            if not abs(overlap) < _MAX_EIGENVECTOR_OVERLAP:
                return vectors[:0]
            for i in range(uint64(size)):
                vectors[lane, i] -= overlap * vectors[previous, i]
    return vectors
