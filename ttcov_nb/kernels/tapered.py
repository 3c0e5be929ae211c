"""The steps of products with tapered low-rank matrices, and their entries. Shapes are not checked."""

from numba import uint64

from ..runtime import Array
from .compilation import compile_kernel


@compile_kernel
def form_row_products(rows: Array, x: Array, out: Array) -> None:
    """``out[a, n, k, j] = conj(rows[k, a, j]) * x[n, a, j]``."""
    label_count, vector_count, row_count, run_length = out.shape
    for k in range(uint64(row_count)):
        for n in range(uint64(vector_count)):
            for a in range(uint64(label_count)):
                for j in range(uint64(run_length)):
                    out[a, n, k, j] = rows[k, a, j].conjugate() * x[n, a, j]


@compile_kernel
def accumulate_row_products(rows: Array, factors: Array, out: Array) -> None:
    """``out[n, a, j] += sum_k rows[k, a, j] * factors[a, n, k, j]``."""
    label_count, vector_count, row_count, run_length = factors.shape
    for k in range(uint64(row_count)):
        for n in range(uint64(vector_count)):
            for a in range(uint64(label_count)):
                for j in range(uint64(run_length)):
                    out[n, a, j] += rows[k, a, j] * factors[a, n, k, j]


@compile_kernel
def accumulate_tapered_entries(
    gram: Array,
    first: Array,
    middle: Array,
    last: Array,
    row_indices: Array,
    outputs: Array,
    fibers: Array,
    labels: Array,
    out: Array,
) -> None:
    """``out[outputs[i], j] += gram[i, j] * sum_t first[a_i, a_j, t] * middle[b_i, b_j, t] * last[c_i, t, c_j]``.

    ``row_indices[i]`` is (a_i, b_i, c_i). Each row of ``fibers`` is (a_j, b_j, start, stop) for a range of columns,
    and ``labels[j]`` is c_j.
    """
    taper = last[0, 0].copy()
    for i in range(len(outputs)):
        a, b, c = row_indices[i]
        gram_row = gram[i]
        out_row = out[outputs[i]]
        for fiber in range(len(fibers)):
            a_column, b_column, start, stop = fibers[fiber]
            lowest = uint64(labels[start])
            highest = uint64(labels[stop - 1] + 1)
            for label in range(lowest, highest):
                taper[label] = 0.0
            for t in range(first.shape[2]):
                factor = first[a, a_column, t] * middle[b, b_column, t]
                for label in range(lowest, highest):
                    taper[label] += factor * last[c, t, label]
            for j in range(uint64(start), uint64(stop)):
                out_row[j] += gram_row[j] * taper[uint64(labels[j])]
