"""Products and solves with one sparse factor for many samples at once, and along time. Shapes are not checked.

A sparse matrix is the tuple (indptr, indices, data) of its compressed rows, with sorted indices. Samples are taken
`LANE_COUNT` at a time, and are the contiguous axis of a buffer, so that each nonzero entry is one vector operation.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types, uint64
from numba.core import cgutils
from numba.extending import intrinsic, overload

from ..runtime import Array
from .compilation import compile_kernel, inline_kernel

LANE_COUNT = 16

type SparseRows = tuple[Array, Array, Array]


def _sum_scaled_rows(data: Array, indices: Array, start: int, stop: int, rows: Array, total: Array) -> None:
    """For C-contiguous arrays. Compiled code calls `_sum_in_registers` instead."""
    total[:] = data[start:stop] @ rows[indices[start:stop]]


@overload(_sum_scaled_rows, inline="always")
def _select_compiled_sum(data: Any, indices: Any, start: Any, stop: Any, rows: Any, total: Any) -> Any:
    def call_intrinsic(data: Any, indices: Any, start: Any, stop: Any, rows: Any, total: Any) -> Any:
        _sum_in_registers(data, indices, start, stop, rows, total)

    return call_intrinsic


@intrinsic
def _sum_in_registers(context: Any, data: Any, indices: Any, start: Any, stop: Any, rows: Any, total: Any) -> Any:
    """Numba would keep the sum of such short rows in memory, as scalars. This keeps it in vector registers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data, indices, rows, total = (
            context.make_array(signature.args[i])(context, builder, arguments[i]).data for i in (0, 1, 4, 5)
        )
        vector = ir.VectorType(context.get_data_type(signature.args[0].dtype), LANE_COUNT)
        zeros = ir.Constant(vector, None)
        first_lane = ir.Constant(ir.VectorType(ir.IntType(32), LANE_COUNT), None)
        accumulator = cgutils.alloca_once_value(builder, zeros)
        with cgutils.for_range(builder, arguments[3], arguments[2]) as loop:
            scale = builder.insert_element(zeros, builder.load(builder.gep(data, [loop.index])), ir.IntType(32)(0))
            row_index = builder.load(builder.gep(indices, [loop.index]))
            row = builder.load(builder.gep(builder.bitcast(rows, vector.as_pointer()), [row_index]), align=1)
            product = builder.fmul(builder.shuffle_vector(scale, zeros, first_lane), row, flags=["contract"])
            builder.store(builder.fadd(builder.load(accumulator), product, flags=["contract"]), accumulator)
        builder.store(builder.load(accumulator), builder.bitcast(total, vector.as_pointer()), align=1)

    return types.void(data, indices, types.intp, types.intp, rows, total), generate


@inline_kernel
def _allocate_lanes(cell_count: int, like: Array) -> Array:
    """Zeros (cells, lanes) whose rows start at cache lines."""
    buffer = np.zeros((cell_count + 1) * LANE_COUNT, like.dtype)
    start = (64 - np.int64(buffer.ctypes.data) % 64) % 64 // buffer.itemsize
    return buffer[start : start + cell_count * LANE_COUNT].reshape(cell_count, LANE_COUNT)


@compile_kernel
def multiply_sparse(matrix: SparseRows, x: Array, out: Array) -> None:
    """Write the matrix times each row of ``x`` (samples, cells) into ``out``."""
    indptr, indices, data = matrix
    cell_count = uint64(x.shape[1])
    lanes = _allocate_lanes(x.shape[1], x)
    total = np.empty(LANE_COUNT, x.dtype)
    for first in range(0, len(x), LANE_COUNT):
        source = x[first : first + LANE_COUNT]
        target = out[first : first + LANE_COUNT]
        for i in range(cell_count):
            for lane in range(uint64(len(source))):
                lanes[i, lane] = source[lane, i]
        for i in range(cell_count):
            _sum_scaled_rows(data, indices, indptr[i], indptr[i + uint64(1)], lanes, total)
            for lane in range(uint64(len(source))):
                target[lane, i] = total[lane]


@compile_kernel
def solve_on_gaps(matrix: SparseRows, is_lower: bool, is_gap: Array, x: Array, out: Array) -> None:
    """For each row of ``x``, solve with the rows and columns of a triangular matrix at its gaps. The rest is 0."""
    indptr, indices, data = matrix
    cell_count = x.shape[1]
    lanes = _allocate_lanes(cell_count, x)
    total = np.empty(LANE_COUNT, x.dtype)
    for first in range(0, len(x), LANE_COUNT):
        source = x[first : first + LANE_COUNT]
        target = out[first : first + LANE_COUNT]
        mask = is_gap[first : first + LANE_COUNT]
        for step in range(cell_count):
            i = uint64(step if is_lower else cell_count - 1 - step)
            start = indptr[i]
            stop = indptr[i + uint64(1)]
            inverse_pivot = x.dtype.type(1) / data[stop - 1 if is_lower else start]
            _sum_scaled_rows(data, indices, start + (not is_lower), stop - is_lower, lanes, total)
            for lane in range(uint64(len(source))):
                value = (source[lane, i] - total[lane]) * inverse_pivot * x.dtype.type(mask[lane, i])
                lanes[i, lane] = value
                target[lane, i] = value


@compile_kernel
def multiply_tridiagonal(bands: Array, edges: Array, x: Array, out: Array) -> None:
    """Multiply the columns ``edges[l] : edges[l + 1]`` of ``x`` (times, cells) by the l-th tridiagonal matrix.

    ``bands[l, t]`` holds the coefficients of the times t - 1, t and t + 1 in its row t.
    """
    for time in range(len(x)):
        previous = x[max(time - 1, 0)]
        current = x[time]
        following = x[min(time + 1, len(x) - 1)]
        target = out[time]
        for level in range(len(bands)):
            before, at, after = bands[level, time]
            for i in range(uint64(edges[level]), uint64(edges[level + 1])):
                target[i] = before * previous[i] + at * current[i] + after * following[i]


@compile_kernel
def factorize_tridiagonal(bands: Array, edges: Array, is_gap: Array) -> Array:
    """The inverse pivots of each cell's matrix at the rows and columns of its gaps, and 0 at its other times."""
    inverse_pivots = np.zeros(is_gap.shape, bands.dtype)
    for time in range(len(is_gap)):
        previous = inverse_pivots[max(time - 1, 0)]
        for level in range(len(bands)):
            before, at, _ = bands[level, time]
            for i in range(uint64(edges[level]), uint64(edges[level + 1])):
                inverse_pivots[time, i] = is_gap[time, i] / (at - before * before * previous[i])
    return inverse_pivots


@compile_kernel
def solve_tridiagonal(bands: Array, edges: Array, inverse_pivots: Array, x: Array) -> None:
    """Solve in place with the matrices of `factorize_tridiagonal`, by Thomas's algorithm."""
    x[0] *= inverse_pivots[0]
    for time in range(1, len(x)):
        previous = x[time - 1]
        current = x[time]
        scales = inverse_pivots[time]
        for level in range(len(bands)):
            before = bands[level, time, 0]
            for i in range(uint64(edges[level]), uint64(edges[level + 1])):
                current[i] = (current[i] - before * previous[i]) * scales[i]
    for time in range(len(x) - 2, -1, -1):
        following = x[time + 1]
        current = x[time]
        scales = inverse_pivots[time]
        for level in range(len(bands)):
            after = bands[level, time, 2]
            for i in range(uint64(edges[level]), uint64(edges[level + 1])):
                current[i] -= after * following[i] * scales[i]
