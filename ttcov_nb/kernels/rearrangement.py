"""Kernels on a matrix that acts on (p, q, r) tensors."""

from typing import Any

from numba import uint64

from ..runtime import Array, Shape
from .arguments import check_mode_lengths, prepare_output, require, to_float_array
from .compilation import compile_kernel, inline_kernel, make_jitable


@inline_kernel
def _copy_four(source: Array, source_index: int, target: Array, target_index: int) -> None:
    """Copy four values. Reading all before writing any lets the compiler use one vector instruction."""
    first = source[source_index]
    second = source[source_index + uint64(1)]
    third = source[source_index + uint64(2)]
    fourth = source[source_index + uint64(3)]
    target[target_index] = first
    target[target_index + uint64(1)] = second
    target[target_index + uint64(2)] = third
    target[target_index + uint64(3)] = fourth


@compile_kernel
def _permute_entries(source: Array, target: Array, p: int, q: int, r: int, to_tensor: bool) -> None:
    """Copy between the matrix order and the tensor order. Unsigned indices avoid Numba's negative-index checks."""
    source = source.reshape(-1)
    target = target.reshape(-1)
    size = p * q * r
    run_length = uint64(r)
    source_stride = uint64(r if to_tensor else r * r)
    target_stride = uint64(r * r if to_tensor else r)
    for a in range(p):
        for b in range(q):
            for a2 in range(p):
                for c in range(r):
                    matrix_index = ((a * q + b) * r + c) * size + a2 * q * r
                    tensor_index = ((a * p + a2) * q + b) * q * r * r + c * r
                    source_index = uint64(matrix_index if to_tensor else tensor_index)
                    target_index = uint64(tensor_index if to_tensor else matrix_index)
                    for _ in range(q):
                        if r < 4:
                            for c2 in range(run_length):
                                target[target_index + uint64(c2)] = source[source_index + uint64(c2)]
                        else:
                            # Short runs copy fastest in groups of four; the last group may overlap the one before.
                            last_offset = run_length - uint64(4)
                            offset = uint64(0)
                            while offset < last_offset:
                                _copy_four(source, source_index + offset, target, target_index + offset)
                                offset += uint64(4)
                            _copy_four(source, source_index + last_offset, target, target_index + last_offset)
                        source_index += source_stride
                        target_index += target_stride


@make_jitable
def rearrange(S: Array, p: int, q: int, r: int, out: Any = None) -> Array:
    """Rearrange a matrix so that Kronecker products become outer products: equation (7).

    Parameters
    ----------
    S : ndarray of shape (p*q*r, p*q*r)
    p, q, r : int
        Lengths of the three modes.
    out : ndarray, optional

    Returns
    -------
    ndarray of shape (p*p, q*q, r*r)
        For ``S = kron(A, B, C)``, the outer product of ``A.ravel()``, ``B.ravel()`` and ``C.ravel()``.
    """
    matrix = to_float_array(S, 2, "S")
    first, middle, last = check_mode_lengths(matrix, p, q, r)
    tensor = prepare_output(out, (first * first, middle * middle, last * last), matrix)
    _permute_entries(matrix, tensor, first, middle, last, True)
    return tensor


@make_jitable
def unrearrange(Y: Array, out: Any = None) -> Array:
    """Invert `rearrange`.

    Parameters
    ----------
    Y : ndarray of shape (p*p, q*q, r*r)
    out : ndarray, optional

    Returns
    -------
    ndarray of shape (p*q*r, p*q*r)
    """
    tensor = to_float_array(Y, 3, "Y")
    p = int(tensor.shape[0] ** 0.5)
    q = int(tensor.shape[1] ** 0.5)
    r = int(tensor.shape[2] ** 0.5)
    require(
        tensor.shape == (p * p, q * q, r * r),
        "Y must have shape (p*p, q*q, r*r), with every length a perfect square",
        tensor.shape,
    )
    matrix = prepare_output(out, (p * q * r, p * q * r), tensor)
    _permute_entries(tensor, matrix, p, q, r, False)
    return matrix


@compile_kernel
def _sum_diagonals(S: Array, shape: Shape, is_traced: tuple[bool, bool, bool], out: Array) -> None:
    """Write to ``out`` the partial trace of S over the modes for which ``is_traced`` is true."""
    p, q, r = shape
    is_p_traced, is_q_traced, is_r_traced = is_traced
    kept_p = 1 if is_p_traced else p
    kept_q = 1 if is_q_traced else q
    kept_r = 1 if is_r_traced else r
    size = p * q * r
    flat = S.reshape(-1)
    out[:] = 0
    for a in range(p):
        for b in range(q):
            out_row = ((0 if is_p_traced else a) * kept_q + (0 if is_q_traced else b)) * kept_r
            for a2 in range(kept_p):
                column = ((a if is_p_traced else a2) * q + (b if is_q_traced else 0)) * r
                start = (a * q + b) * r * size + column
                if is_r_traced:
                    for b2 in range(kept_q):
                        index = uint64(start + b2 * r)
                        total = 0.0
                        for _ in range(r):
                            total += flat[index]
                            index += uint64(size + 1)
                        out[uint64(out_row), uint64(a2 * kept_q + b2)] += total
                else:  # The kept trailing modes form one contiguous run in both matrices.
                    out_column = uint64(a2 * kept_q * r)
                    for c in range(r):
                        index = uint64(start + c * size)
                        target = out[out_row + c]
                        for offset in range(uint64(kept_q * r)):
                            target[out_column + offset] += flat[index + offset]


@make_jitable
def partial_trace(S: Array, p: int, q: int, r: int, modes: tuple[int, ...], out: Any = None) -> Array:
    """Trace out some modes of a matrix.

    Parameters
    ----------
    S : ndarray of shape (p*q*r, p*q*r)
    p, q, r : int
        Lengths of the three modes.
    modes : tuple of int
        The modes to trace out, each of 0, 1 and 2 at most once.
    out : ndarray, optional

    Returns
    -------
    ndarray
        The square matrix over the remaining modes: q x q for ``modes=(0, 2)``, 1 x 1 for all three.
    """
    is_traced = (0 in modes, 1 in modes, 2 in modes)
    traced_count = is_traced[0] + is_traced[1] + is_traced[2]
    require(traced_count == len(modes), "modes must be distinct, and each 0, 1 or 2", modes)
    matrix = to_float_array(S, 2, "S")
    shape = check_mode_lengths(matrix, p, q, r)
    size = 1
    for mode in range(3):
        if not is_traced[mode]:
            size *= shape[mode]
    result = prepare_output(out, (size, size), matrix)
    _sum_diagonals(matrix, shape, is_traced, result)
    return result
