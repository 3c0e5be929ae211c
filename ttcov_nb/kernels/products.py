"""Unfoldings of three-way tensors, and products along one mode."""

from typing import Any

import numpy as np
from numba import uint64
from numba.extending import overload

from ..runtime import Array
from .arguments import check_mode, prepare_output, promote_dtype, require, to_float_array
from .compilation import compile_kernel, make_jitable

# A block of `mode_gram` has this many values, or this many fibers if that is more.
_GRAM_BLOCK_VALUES = 2**15
_GRAM_BLOCK_FIBERS = 2**11


@compile_kernel
def transpose_matrix(source: Array, target: Array) -> None:
    """Set ``target[j, i] = source[i, j]``, in tiles that fit in the cache. Shapes are not checked."""
    row_count, column_count = source.shape
    for top in range(0, row_count, 256):
        for left in range(0, column_count, 64):
            for j in range(uint64(left), uint64(min(left + 64, column_count))):
                for i in range(uint64(top), uint64(min(top + 256, row_count))):
                    target[j, i] = source[i, j]


@compile_kernel
def _transpose_slices(source: Array, target: Array) -> None:
    """Set ``target[i] = source[i].T`` for every i. Shapes are not checked."""
    slice_count, row_count, column_count = source.shape
    for i in range(uint64(slice_count)):
        for column in range(uint64(column_count)):
            for row in range(uint64(row_count)):
                target[i, column, row] = source[i, row, column]


@compile_kernel
def _add_matrix(source: Array, target: Array) -> None:
    """Compute ``target += source``. Unlike that expression in a jitted caller, this is compiled only once."""
    row_count, column_count = source.shape
    for i in range(uint64(row_count)):
        for j in range(uint64(column_count)):
            target[i, j] += source[i, j]


@compile_kernel
def reverse_leading_axes(source: Array, target: Array) -> None:
    """Set ``target[k, j, i, :] = source[i, j, k, :]``. Shapes are not checked."""
    d0, d1, d2, run_length = source.shape
    for i in range(uint64(d0)):
        for j in range(uint64(d1)):
            if run_length >= 16:
                for k in range(uint64(d2)):
                    for offset in range(uint64(run_length)):
                        target[k, j, i, offset] = source[i, j, k, offset]
            else:  # A vectorized loop over a short run costs more to enter than to execute.
                for offset in range(uint64(run_length)):
                    for k in range(uint64(d2)):
                        target[k, j, i, offset] = source[i, j, k, offset]


def _multiply_slices(matrix: Array, tensor: Array, out: Array) -> None:
    """Set ``out[i] = matrix @ tensor[i]`` for every i."""
    np.matmul(matrix, tensor, out)


@overload(_multiply_slices, strict=False)
def _overload_multiply_slices(matrix: Any, tensor: Any, out: Any) -> Any:
    def multiply_slices_jitted(matrix: Array, tensor: Array, out: Array) -> None:
        for i in range(len(tensor)):
            np.dot(matrix, tensor[i], out[i])

    return multiply_slices_jitted


def _conjugate(values: Array) -> Array:
    """Conjugate ``values``. A real array is not copied, so NumPy recognizes ``A @ A.T`` and halves its cost."""
    return values.conj()


@overload(_conjugate, strict=False)
def _overload_conjugate(values: Any) -> Any:
    if values.dtype.name.startswith("complex"):
        return lambda values: np.conj(values)
    return lambda values: values


@make_jitable
def unfold(T: Array, mode: int, out: Any = None) -> Array:
    """Unfold a tensor into a matrix whose rows run over one mode.

    Parameters
    ----------
    T : ndarray of shape (d0, d1, d2)
    mode : {0, 1, 2}
    out : ndarray, optional

    Returns
    -------
    ndarray
        Columns run over the other modes in cyclic order, as in the paper: (1, 2), (2, 0) or (0, 1).
        Without ``out``, mode 0 of a contiguous tensor is a view of it.
    """
    tensor = to_float_array(T, 3, "T")
    axis = check_mode(mode)
    d0, d1, d2 = tensor.shape
    if axis == 0 and out is None:
        return tensor.reshape(d0, d1 * d2)
    result_shape = ((d0, d1 * d2), (d1, d2 * d0), (d2, d0 * d1))[axis]
    result = prepare_output(out, result_shape, tensor)
    # A cyclic permutation of the axes is the transpose of a matrix.
    row_count, column_count = ((tensor.size, 1), (d0, d1 * d2), (d0 * d1, d2))[axis]
    transpose_matrix(tensor.reshape(row_count, column_count), result.reshape(column_count, row_count))
    return result


@make_jitable
def mode_product(T: Array, M: Array, mode: int, out: Any = None) -> Array:
    """Multiply one mode of a tensor by a matrix.

    Parameters
    ----------
    T : ndarray of shape (d0, d1, d2)
    M : ndarray of shape (m, T.shape[mode])
    mode : {0, 1, 2}
    out : ndarray, optional

    Returns
    -------
    ndarray
        Shaped like ``T``, with length m along ``mode``.
    """
    unpromoted_matrix = to_float_array(M, 2, "M")
    axis = check_mode(mode)
    tensor = promote_dtype(to_float_array(T, 3, "T"), unpromoted_matrix)
    matrix = promote_dtype(unpromoted_matrix, tensor)
    d0, d1, d2 = tensor.shape
    m, length = matrix.shape
    require(
        length == tensor.shape[axis],
        "M must have as many columns as T has entries along the mode",
        (matrix.shape, tensor.shape, axis),
    )
    result_shape = ((m, d1, d2), (d0, m, d2), (d0, d1, m))[axis]
    result = prepare_output(out, result_shape, tensor, matrix)
    if axis == 0:
        _multiply_slices(matrix, tensor.reshape(1, d0, d1 * d2), result.reshape(1, m, d1 * d2))
    elif axis == 1 and d2 != 1:
        _multiply_slices(matrix, tensor, result)
    else:  # The fibers are contiguous.
        fiber_count = d0 * d1 if axis == 2 else d0
        np.dot(tensor.reshape(fiber_count, length), matrix.T, result.reshape(fiber_count, m))
    return result


@make_jitable
def _add_slice_grams(slices: Array, out: Array) -> None:
    """Add ``slices[i] @ slices[i].conj().T`` to ``out`` for every i, with one matrix product per block of slices."""
    slice_count, m, run_length = slices.shape
    if run_length == 1 or m == 1:
        fibers = slices.reshape(slice_count * run_length, m)
        _add_matrix(fibers.T @ _conjugate(fibers), out)
        return
    fibers_per_block = max(_GRAM_BLOCK_FIBERS, _GRAM_BLOCK_VALUES // m)
    block_length = min(fibers_per_block // run_length, slice_count)
    if block_length <= 1:
        for i in range(slice_count):
            _add_matrix(slices[i] @ _conjugate(slices[i]).T, out)
        return
    workspace = np.empty((block_length, run_length, m), slices.dtype)
    for start in range(0, slice_count, block_length):
        block = slices[start : start + block_length]
        transposed = workspace[: len(block)]
        _transpose_slices(block, transposed)
        fibers = transposed.reshape(len(block) * run_length, m)
        _add_matrix(fibers.T @ _conjugate(fibers), out)


@make_jitable
def mode_gram(X: Array, mode: int, out: Any = None) -> Array:
    """Sum ``M @ M.conj().T`` over the samples, where M is a sample's unfolding along one mode.

    Parameters
    ----------
    X : ndarray of shape (n, p, q, r)
    mode : {0, 1, 2}
        The mode of a sample, so 0 gives a p x p matrix.
    out : ndarray, optional

    Returns
    -------
    ndarray of shape (m, m)
    """
    samples = to_float_array(X, 4, "X")
    axis = check_mode(mode)
    n, p, q, r = samples.shape
    slices_shape = ((n, p, q * r), (n * p, q, r), (n * p * q, r, 1))[axis]
    m = slices_shape[1]
    result = prepare_output(out, (m, m), samples)
    result[:] = 0
    if samples.size > 0:
        _add_slice_grams(samples.reshape(slices_shape), result)
    return result
