"""Order cells from coarse to fine, and find each one's nearest predecessors. Shapes are not checked.

The distance between two cells is the sum of the distances between their labels. For each mode, ``labels[mode][a]``
lists the labels by increasing distance from label a, and ``distances[mode][a]`` holds those distances. A search
therefore leaves each loop at its radius, and costs as much as the ball that it covers.
"""

import heapq

import numpy as np
from numba import uint64

from ..runtime import Array
from .compilation import compile_kernel, inline_kernel

type ModeTables = tuple[Array, Array, Array]


@compile_kernel
def order_by_maximin(labels: ModeTables, distances: ModeTables, is_included: Array, first_cell: int) -> Array:
    """The flat indices of the included cells. Each is the farthest from all those before it (Guinness, 2018)."""
    p, q, r = is_included.shape
    nearest_distances = np.full(p * q * r, np.inf)
    order = np.empty(is_included.sum(), np.int64)
    heap = [(-np.inf, int(cell)) for cell in np.flatnonzero(is_included) if cell != first_cell]
    cell = first_cell
    for rank in range(len(order)):
        if rank:  # Distances only decrease, so an outdated entry returns to the heap with its current one.
            key, cell = heapq.heappop(heap)
            while key != -nearest_distances[cell]:
                key, cell = heapq.heappushpop(heap, (-nearest_distances[cell], cell))
        order[rank] = cell
        radius = nearest_distances[cell]
        a, b, c = cell // (q * r), cell // r % q, cell % r
        for i in range(p):
            if distances[0][a, i] >= radius:
                break
            for j in range(q):
                fiber_distance = distances[0][a, i] + distances[1][b, j]
                if fiber_distance >= radius:
                    break
                fiber_start = (labels[0][a, i] * q + labels[1][b, j]) * r
                for k in range(r):
                    distance = fiber_distance + distances[2][c, k]
                    if distance >= radius:
                        break
                    other = fiber_start + labels[2][c, k]
                    nearest_distances[other] = min(nearest_distances[other], distance)
    return order


@inline_kernel
def _insert_sorted(keys: Array, values: Array, key: float, value: int) -> None:
    """Insert into increasing ``keys`` and their ``values``, and drop the last of each."""
    index = len(keys) - 1
    while index and keys[index - 1] > key:
        keys[index] = keys[index - 1]
        values[index] = values[index - 1]
        index -= 1
    keys[index] = key
    values[index] = value


@compile_kernel
def find_nearest_predecessors(
    labels: ModeTables, distances: ModeTables, ranks: Array, cells: Array, out: Array
) -> None:
    """Write the ranks of each cell's nearest predecessors into its row of ``out``, which keeps -1 where they run out.

    ``ranks`` is each flat cell's index in the order, and exceeds all of those for a cell that is not in it.
    """
    p, q, r = len(labels[0]), len(labels[1]), len(labels[2])
    for row, cell in enumerate(cells):
        nearest_distances = np.full(out.shape[1], np.inf)
        a, b, c = cell // (q * r), cell // r % q, cell % r
        for i in range(p):
            if distances[0][a, i] >= nearest_distances[-1]:
                break
            for j in range(q):
                fiber_distance = distances[0][a, i] + distances[1][b, j]
                if fiber_distance >= nearest_distances[-1]:
                    break
                fiber_start = (labels[0][a, i] * q + labels[1][b, j]) * r
                for k in range(r):
                    distance = fiber_distance + distances[2][c, k]
                    if distance >= nearest_distances[-1]:
                        break
                    rank = ranks[fiber_start + labels[2][c, k]]
                    if rank < ranks[cell]:
                        _insert_sorted(nearest_distances, out[row], distance, rank)


@compile_kernel
def index_pairs(
    set_starts: Array, members: Array, membership_starts: Array, memberships: Array, entry_starts: Array
) -> tuple[Array, Array, Array]:
    """List the distinct pairs of cells that share a set, by the cell that comes later in it.

    ``set_starts`` and ``members`` are the sets in compressed-row form. ``membership_starts`` and ``memberships`` list
    the sets of each cell likewise. Returns the pairs in that form too, and the index among them of each entry of each
    set's lower triangle, whose rows are packed from ``entry_starts``.
    """
    cell_count = len(membership_starts) - 1
    pair_starts = np.zeros(cell_count + 1, np.int64)
    partners = np.empty(entry_starts[-1], np.int32)
    pair_indices = np.empty(entry_starts[-1], np.int32)
    latest_pair = np.full(cell_count, -1)
    pair_count = 0
    for cell in range(cell_count):
        for set_index in memberships[membership_starts[cell] : membership_starts[cell + 1]]:
            set_members = members[set_starts[set_index] : set_starts[set_index + 1]]
            row = 0
            while set_members[row] != cell:
                row += 1
            row_start = entry_starts[set_index] + row * (row + 1) // 2
            for column in range(row + 1):
                partner = set_members[column]
                if latest_pair[partner] < pair_starts[cell]:
                    latest_pair[partner] = pair_count
                    partners[pair_count] = partner
                    pair_count += 1
                pair_indices[row_start + column] = latest_pair[partner]
        pair_starts[cell + 1] = pair_count
    return pair_starts, partners[:pair_count].copy(), pair_indices


@compile_kernel
def regress_on_neighbors(
    entries: Array, pair_indices: Array, set_starts: Array, entry_starts: Array, jitter: float, out: Array
) -> None:
    """Write the last row of the inverse Cholesky factor of each set's matrix into ``out``, from ``set_starts``.

    The matrices are ``entries[pair_indices]``, as `index_pairs` packs them, with each variance times ``1 + jitter``.
    """
    max_size = np.diff(set_starts).max()
    lower = np.empty((max_size, max_size), entries.dtype)
    column = np.empty(max_size, entries.dtype)
    for set_index in range(len(set_starts) - 1):
        size = set_starts[set_index + 1] - set_starts[set_index]
        indices = pair_indices[entry_starts[set_index] : entry_starts[set_index + 1]]
        for i in range(uint64(size)):
            for j in range(i + uint64(1)):
                lower[i, j] = entries[uint64(indices[i * (i + uint64(1)) // uint64(2) + j])]
        for j in range(uint64(size)):
            variance = lower[j, j].real
            for i in range(j, uint64(size)):
                entry = lower[i, j]
                for k in range(j):
                    entry -= lower[i, k] * np.conj(lower[j, k])
                column[i] = entry
            inverse_pivot = 1 / np.sqrt(max(column[j].real, 0.0) + jitter * variance)
            for i in range(j, uint64(size)):
                lower[i, j] = column[i] * inverse_pivot
            lower[j, j] = inverse_pivot

        row = out[set_starts[set_index] : set_starts[set_index + 1]]
        row[:] = 0
        row[-1] = 1
        for i in range(size - 1, -1, -1):
            row[i] *= lower[i, i]
            for k in range(uint64(i)):
                row[k] -= row[i] * lower[i, k]
