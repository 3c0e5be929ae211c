"""Selected entries of a tensor train, without products. Shapes are not checked."""

from typing import Any

import numpy as np
from numba import uint32, uint64

from ..runtime import Array
from .compilation import compile_kernel, inline_kernel

# A matrix product computes this many entries in the time of one inner product.
_MATRIX_PRODUCT_SPEEDUP = 5


@inline_kernel
def _add_scaled(scale: Any, source: Array, target: Array) -> None:
    for i in range(uint64(len(source))):
        target[i] += scale * source[i]


@compile_kernel
def accumulate_train_entries(
    first: Array,
    middle: Array,
    last: Array,
    row_indices: Array,
    row_weights: Array,
    outputs: Array,
    fibers: Array,
    labels: Array,
    column_weights: Array,
    out: Array,
) -> None:
    """``out[outputs[i], j] += u_i v_j sum_mn first[a_i, a_j, m] * middle[b_i, m, b_j, n] * last[c_i, c_j, n]``.

    ``row_indices[i]`` is (a_i, b_i, c_i) and ``row_weights[i]`` is u_i. Consecutive rows with equal (a_i, b_i) share
    the first contraction, and the second if they also have the same output. Each row of ``fibers`` is
    (a_j, b_j, start, stop) for a range of columns, ``labels[j]`` is c_j, and ``column_weights[j]`` is v_j.
    """
    p = first.shape[1]
    _, left_rank, q, right_rank = middle.shape
    r = last.shape[1]
    is_compact = p * q * r <= _MATRIX_PRODUCT_SPEEDUP * len(labels)
    contracted = np.empty((p * q, right_rank), last.dtype)
    last_sum = np.zeros((r, right_rank), last.dtype)
    box = np.empty((p * q if is_compact else 0, r), last.dtype)
    row_count = len(outputs)
    for i in range(row_count):
        a, b, c = row_indices[i]
        if i == 0 or a != row_indices[i - 1, 0] or b != row_indices[i - 1, 1]:
            np.dot(first[a], middle[b].reshape(left_rank, q * right_rank), contracted.reshape(p, q * right_rank))
        _add_scaled(row_weights[i], last[c].reshape(-1), last_sum.reshape(-1))
        if i + 1 < row_count and (a, b, outputs[i]) == (row_indices[i + 1, 0], row_indices[i + 1, 1], outputs[i + 1]):
            continue

        if is_compact:
            np.dot(contracted, last_sum.T, box)
        out_row = out[outputs[i]]
        for fiber in range(len(fibers)):
            a_column, b_column, start, stop = fibers[fiber]
            pair = uint64(a_column * q + b_column)
            if is_compact and stop - start == r:  # The fiber has every label, in order.
                for label in range(uint64(r)):
                    out_row[uint64(start) + label] += column_weights[uint64(start) + label] * box[pair, label]
            elif is_compact:
                for j in range(uint64(start), uint64(stop)):
                    out_row[j] += column_weights[j] * box[pair, uint64(labels[j])]
            else:
                for j in range(uint64(start), uint64(stop)):
                    entry = last.dtype.type(0)
                    for n in range(uint64(right_rank)):
                        entry += contracted[pair, n] * last_sum[uint64(labels[j]), n]
                    out_row[j] += column_weights[j] * entry
        last_sum[:] = 0


@compile_kernel
def accumulate_kronecker_entries(
    first: Array,
    middle: Array,
    last: Array,
    row_indices: Array,
    row_weights: Array,
    outputs: Array,
    fibers: Array,
    labels: Array,
    column_weights: Array,
    out: Array,
) -> None:
    """`accumulate_train_entries` at ranks (1, 1), with matrices in place of its tables."""
    for i in range(len(outputs)):
        a, b, c = row_indices[i]
        last_row = last[c]
        out_row = out[outputs[i]]
        for fiber in range(len(fibers)):
            a_column, b_column, start, stop = fibers[fiber]
            factor = row_weights[i] * first[a, a_column] * middle[b, b_column]
            for j in range(uint64(start), uint64(stop)):
                out_row[j] += factor * column_weights[j] * last_row[uint64(labels[j])]


@compile_kernel
def accumulate_train_pairs(
    first: Array,
    middle: Array,
    last: Array,
    middle_start: int,
    cells: Array,
    starts: Array,
    partners: Array,
    out: Array,
) -> None:
    """Add ``sum_mn first[a, a', m] * middle[b - middle_start, b', m, n] * last[c, c', n]`` at the pairs of ``cells``.

    A cell (a, b, c) has the partners (a', b', c') from ``starts[cell]``. Consecutive cells of one fiber share the
    contraction of the first two tables.
    """
    p = first.shape[1]
    _, q, left_rank, right_rank = middle.shape
    r = last.shape[1]
    contracted = np.empty((p * q, right_rank), out.dtype)
    contracted_fibers = np.full(p * q, -1)
    for cell in cells:
        fiber, c = divmod(cell, r)
        a, b = divmod(fiber, q)
        for pair in range(uint64(starts[cell]), uint64(starts[cell + 1])):
            partner = uint32(partners[pair])
            partner_fiber = partner // uint32(r)
            if contracted_fibers[partner_fiber] != fiber:
                contracted_fibers[partner_fiber] = fiber
                partner_a, partner_b = divmod(np.int64(partner_fiber), q)
                contracted[partner_fiber] = 0
                for m in range(left_rank):
                    _add_scaled(
                        first[a, partner_a, m], middle[b - middle_start, partner_b, m], contracted[partner_fiber]
                    )
            partner_c = partner - partner_fiber * uint32(r)
            entry = out.dtype.type(0)
            for n in range(uint64(right_rank)):
                entry += contracted[partner_fiber, n] * last[uint64(c), partner_c, n]
            out[pair] += entry


@compile_kernel
def compute_pair_products(columns: Array, cells: Array, starts: Array, partners: Array, out: Array) -> None:
    """Write ``sum(columns[cell] * conj(columns[partner]))`` at the pairs of ``cells``, in the precision of ``out``."""
    for cell in cells:
        values = columns[cell].astype(out.dtype)
        for pair in range(uint64(starts[cell]), uint64(starts[cell + 1])):
            partner = uint64(partners[pair])
            entry = out.dtype.type(0)
            for k in range(uint64(len(values))):
                entry += values[k] * np.conj(columns[partner, k])
            out[pair] = entry
