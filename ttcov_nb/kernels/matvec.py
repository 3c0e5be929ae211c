"""Products with a Kronecker product, and with a tensor train of Kronecker products."""

from typing import Any

import numpy as np

from ..runtime import Array
from .arguments import prepare_output, promote_dtype, require, to_batch, to_float_array
from .compilation import make_jitable
from .products import reverse_leading_axes, transpose_matrix

_CACHE_VALUES = 2**16
_LAYOUT_ADVICE = (
    ". train_matvec takes stacks of matrices. To convert the result of tt.hardtth or tt.decompose, "
    "pass *tt.from_factors(U, W, V).factors"
)


@make_jitable
def _compute_block_length(sample_count: int, values_per_sample: int, factor_values: int) -> int:
    """Compute how many samples to multiply at once: enough to fill the cache, and to amortize reading the factors."""
    workspace_values = max(_CACHE_VALUES, 4 * factor_values)
    return max(1, min(sample_count, workspace_values // values_per_sample))


@make_jitable
def _multiply_kronecker(A: Array, B: Array, C: Array, x: Array, out: Array) -> None:
    """With the sample axis last, each product contracts the first axis of a block and appends the new axis."""
    a, p = A.shape
    b, q = B.shape
    c, r = C.shape
    buffer_size = r * max(p * q, q * a, a * b)
    block_length = _compute_block_length(len(x), 2 * buffer_size, A.size + B.size + C.size)
    workspace = np.empty((2, block_length * buffer_size), x.dtype)
    for start in range(0, len(x), block_length):
        block = x[start : start + block_length]
        n = len(block)
        transposed = workspace[0, : block.size].reshape(p * q * r, n)
        after_first = workspace[1, : q * r * n * a].reshape(q * r * n, a)
        after_middle = workspace[0, : r * n * a * b].reshape(r * n * a, b)
        transpose_matrix(block.reshape(n, p * q * r), transposed)
        np.dot(transposed.reshape(p, q * r * n).T, A.T, after_first)
        np.dot(after_first.reshape(q, r * n * a).T, B.T, after_middle)
        np.dot(after_middle.reshape(r, n * a * b).T, C.T, out[start : start + n].reshape(n * a * b, c))


@make_jitable
def kron_matvec(A: Array, B: Array, C: Array, x: Array, out: Any = None) -> Array:
    """Multiply by ``kron(A, kron(B, C))`` without forming it.

    Parameters
    ----------
    A, B, C : ndarray of shape (a, p), (b, q) and (c, r)
    x : ndarray of shape (p, q, r) or (n, p, q, r)
    out : ndarray, optional

    Returns
    -------
    ndarray of shape (a, b, c) or (n, a, b, c)

    Examples
    --------
    >>> kron_matvec(2 * np.eye(1), np.eye(1), np.ones((1, 3)), np.array([[[1.0, 2.0, 3.0]]]))
    array([[[12.]]])
    """
    first = to_float_array(A, 2, "A")
    middle = to_float_array(B, 2, "B")
    last = to_float_array(C, 2, "C")
    batch = promote_dtype(promote_dtype(promote_dtype(to_batch(x), first), middle), last)
    input_shape = (first.shape[1], middle.shape[1], last.shape[1])
    output_shape = (len(first), len(middle), len(last))
    require(
        batch.shape[1:] == input_shape and min(input_shape + output_shape) >= 1,
        "A, B and C must have as many columns as x has entries along each mode, and not be empty",
        (first.shape, middle.shape, last.shape, np.shape(x)),
    )
    result = prepare_output(out, np.shape(x)[:-3] + output_shape, batch, first, middle, last)
    _multiply_kronecker(
        promote_dtype(first, batch),
        promote_dtype(middle, batch),
        promote_dtype(last, batch),
        batch,
        result.reshape((len(batch), *output_shape)),
    )
    return result


@make_jitable
def _multiply_train(U: Array, W: Array, V: Array, x: Array, out: Array) -> None:
    """A block of samples is reordered to (q, p, n, r), so that each factor multiplies all of it at once."""
    J, a, p = U.shape
    _, K, b, q = W.shape
    _, c, r = V.shape
    first = np.empty((a, J * p), x.dtype)
    reverse_leading_axes(U.reshape(J, 1, a, p), first.reshape(a, 1, J, p))
    middle = np.empty((b * J, K * q), x.dtype)
    reverse_leading_axes(W.reshape(J * K, 1, b, q), middle.reshape(b, 1, J * K, q))

    # Successive intermediate results alternate between two buffers.
    buffer_size = max(q * p * r, K * q * p * c, b * J * p * c, a * b * c)
    block_length = _compute_block_length(len(x), 2 * buffer_size, U.size + W.size + V.size)
    workspace = np.empty((2, block_length * buffer_size), x.dtype)

    for start in range(0, len(x), block_length):
        block = x[start : start + block_length]
        n = len(block)

        reordered = workspace[0, : block.size].reshape(q, p, n, r)
        reverse_leading_axes(block, reordered)
        after_last = workspace[1, : K * q * p * n * c].reshape(K, q * p * n, c)
        for k in range(K):
            np.dot(reordered.reshape(q * p * n, r), V[k].T, after_last[k])

        after_middle = workspace[0, : b * J * p * n * c].reshape(b * J, p * n * c)
        np.dot(middle, after_last.reshape(K * q, p * n * c), after_middle)

        before_first = workspace[1, : after_middle.size].reshape(J * p, 1, b, n * c)
        reverse_leading_axes(after_middle.reshape(b, 1, J * p, n * c), before_first)
        after_first = workspace[0, : a * b * n * c].reshape(a, b * n * c)
        np.dot(first, before_first.reshape(J * p, b * n * c), after_first)
        reverse_leading_axes(after_first.reshape(a * b, 1, n, c), out[start : start + n].reshape(n, 1, a * b, c))


@make_jitable
def train_matvec(U: Array, W: Array, V: Array, x: Array, out: Any = None) -> Array:
    """Multiply by the tensor train ``sum_jk kron(U[j], kron(W[j, k], V[k]))`` without forming it.

    Parameters
    ----------
    U, W, V : ndarray of shape (J, a, p), (J, K, b, q) and (K, c, r)
        Such as a model's ``factors``. `ttcov_nb.from_factors` converts the result of `ttcov_nb.hardtth`.
    x : ndarray of shape (p, q, r) or (n, p, q, r)
    out : ndarray, optional

    Returns
    -------
    ndarray of shape (a, b, c) or (n, a, b, c)
    """
    first = to_float_array(U, 3, "U", _LAYOUT_ADVICE)
    middle = to_float_array(W, 4, "W", _LAYOUT_ADVICE)
    last = to_float_array(V, 3, "V", _LAYOUT_ADVICE)
    batch = promote_dtype(promote_dtype(promote_dtype(to_batch(x), first), middle), last)
    require(
        middle.shape[:2] == (len(first), len(last)) and min(first.size, middle.size, last.size) >= 1,
        "W must hold one matrix for each pair of matrices in U and V, and none may be empty",
        (first.shape, middle.shape, last.shape),
    )
    require(
        batch.shape[1:] == (first.shape[2], middle.shape[3], last.shape[2]),
        "the matrices in U, W and V must have as many columns as x has entries along each mode",
        (first.shape, middle.shape, last.shape, np.shape(x)),
    )
    output_shape = (first.shape[1], middle.shape[2], last.shape[1])
    result = prepare_output(out, np.shape(x)[:-3] + output_shape, batch, first, middle, last)
    _multiply_train(
        promote_dtype(first, batch),
        promote_dtype(middle, batch),
        promote_dtype(last, batch),
        batch,
        result.reshape((len(batch), *output_shape)),
    )
    return result
