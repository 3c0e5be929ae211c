"""Pack a symmetric matrix into the four non-zero parity blocks of its rearrangement.

Each mode's m x m matrices split into symmetric (S) and antisymmetric (A) ones. Both orthonormal bases
list the pairs i < j in row-major order, and the symmetric one then lists the diagonal.
"""

from typing import Any

import numpy as np
from numba import uint64

from ..runtime import Array, Shape
from .arguments import check_mode_lengths, prepare_output, to_float_array
from .compilation import compile_kernel, inline_kernel, make_jitable

type Blocks = tuple[Array, Array, Array, Array]


@inline_kernel
def _get_pair_index(i: int, j: int, m: int) -> int:
    """Get the coordinate of entry (i, j), i <= j, of an m x m matrix."""
    if i == j:
        return m * (m - 1) // 2 + i
    return i * (2 * m - i - 1) // 2 + j - i - 1


@compile_kernel
def pack_rows(rows: Array, first_column: int, a: int, shape: Shape, scale: float, blocks: Blocks) -> None:
    """Fill the blocks' slices (a, a2), a2 >= a, from the q*r matrix rows whose first-mode index is ``a``.

    ``rows[:, first_column:]`` holds the columns of first-mode indices a, a + 1, ..., p - 1. Shapes are not checked.
    """
    p, q, r = shape
    sss, saa, aas, asa = blocks
    row_length = rows.shape[1]
    flat = rows.reshape(-1)
    root_half = np.sqrt(0.5)

    # The offsets in `flat` of the entries (c, c2) and (c2, c) of an r x r tile.
    pair_count = r * (r - 1) // 2
    upper_offsets = np.empty(pair_count, np.uint64)
    lower_offsets = np.empty(pair_count, np.uint64)
    for c in range(r):
        for c2 in range(c + 1, r):
            upper_offsets[_get_pair_index(c, c2, r)] = c * row_length + c2
            lower_offsets[_get_pair_index(c, c2, r)] = c2 * row_length + c

    # Diagonal entries have no antisymmetric coordinate. Writing those here keeps the inner loops free of branches.
    discarded = np.empty(pair_count + r, sss.dtype)

    for b in range(q):
        for a2 in range(a, p):
            i = _get_pair_index(a, a2, p)
            column = first_column + (a2 - a) * q * r
            for b2 in range(b, q):
                j = _get_pair_index(b, b2, q)
                tile = uint64(b * r * row_length + column + b2 * r)
                mirror_tile = uint64(b2 * r * row_length + column + b * r)
                diagonal_weight = scale * (root_half if a2 == a else 1.0) * (root_half if b2 == b else 1.0)
                pair_weight = diagonal_weight * root_half
                sss_fiber = sss[i, j]
                saa_fiber = saa[i, j] if b2 != b else discarded
                aas_fiber = aas[i, j] if b2 != b and a2 != a else discarded
                asa_fiber = asa[i, j] if a2 != a else discarded
                for k in range(uint64(pair_count)):
                    upper = flat[tile + upper_offsets[k]]
                    lower = flat[tile + lower_offsets[k]]
                    mirror_upper = flat[mirror_tile + upper_offsets[k]]
                    mirror_lower = flat[mirror_tile + lower_offsets[k]]
                    upper_sum = upper + mirror_upper
                    lower_sum = lower + mirror_lower
                    upper_difference = upper - mirror_upper
                    lower_difference = lower - mirror_lower
                    sss_fiber[k] = pair_weight * (upper_sum + lower_sum)
                    asa_fiber[k] = pair_weight * (upper_sum - lower_sum)
                    aas_fiber[k] = pair_weight * (upper_difference + lower_difference)
                    saa_fiber[k] = pair_weight * (upper_difference - lower_difference)
                for c in range(r):
                    offset = uint64(c * row_length + c)
                    k = uint64(pair_count + c)
                    sss_fiber[k] = diagonal_weight * (flat[tile + offset] + flat[mirror_tile + offset])
                    aas_fiber[k] = diagonal_weight * (flat[tile + offset] - flat[mirror_tile + offset])


@make_jitable
def compute_packed_size(p: int, q: int, r: int) -> int:
    """Count the values in the four blocks, which is the size of one triangle of the matrix."""
    return p * q * r * (p * q * r + 1) // 2


@make_jitable
def split_blocks(packed: Array, p: int, q: int, r: int) -> Blocks:
    """Split ``packed`` into views of the four consecutive blocks."""
    p_symmetric = p * (p + 1) // 2
    q_symmetric = q * (q + 1) // 2
    r_symmetric = r * (r + 1) // 2
    p_antisymmetric = p_symmetric - p
    q_antisymmetric = q_symmetric - q
    r_antisymmetric = r_symmetric - r
    saa_start = p_symmetric * q_symmetric * r_symmetric
    aas_start = saa_start + p_symmetric * q_antisymmetric * r_antisymmetric
    asa_start = aas_start + p_antisymmetric * q_antisymmetric * r_symmetric
    return (
        packed[:saa_start].reshape(p_symmetric, q_symmetric, r_symmetric),
        packed[saa_start:aas_start].reshape(p_symmetric, q_antisymmetric, r_antisymmetric),
        packed[aas_start:asa_start].reshape(p_antisymmetric, q_antisymmetric, r_symmetric),
        packed[asa_start:].reshape(p_antisymmetric, q_symmetric, r_antisymmetric),
    )


@make_jitable
def pack(S: Array, p: int, q: int, r: int, out: Any = None) -> Blocks:
    """Rearrange a symmetric matrix and keep only the half that is not zero.

    Parameters
    ----------
    S : ndarray of shape (p*q*r, p*q*r)
        Taken to equal its transpose, even if it is complex: only the blocks on and above the diagonal are read.
    p, q, r : int
        Lengths of the three modes.
    out : ndarray of shape (p*q*r * (p*q*r + 1) // 2,), optional
        Receives the blocks consecutively.

    Returns
    -------
    sss, saa, aas, asa : ndarray
        ``rearrange(S, p, q, r)`` in orthonormal bases of symmetric (s) and antisymmetric (a) matrices.
        A mode of length m has m(m+1)/2 symmetric entries, the pairs i < j in row-major order and then
        the diagonal, and m(m-1)/2 antisymmetric ones, the same pairs.
    """
    matrix = to_float_array(S, 2, "S")
    shape = check_mode_lengths(matrix, p, q, r)
    packed = prepare_output(out, (compute_packed_size(*shape),), matrix)
    blocks = split_blocks(packed, *shape)
    row_count = shape[1] * shape[2]
    for a in range(shape[0]):
        start = a * row_count
        pack_rows(matrix[start : start + row_count], start, a, shape, 1.0, blocks)
    return blocks
