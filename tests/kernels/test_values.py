"""The kernels, called from Python, against dense NumPy references."""

import itertools

import numpy as np
import pytest
import reference
from examples import create_array
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import ttcov_nb as tt
from ttcov_nb.decomposition.parity import MatrixSpace
from ttcov_nb.kernels import (
    kron_matvec,
    mode_gram,
    mode_product,
    pack,
    partial_trace,
    rearrange,
    train_matvec,
    unfold,
    unrearrange,
)
from ttcov_nb.kernels.spectral import compute_largest_eigenvalues, compute_short_gram

shapes = st.tuples(*[st.integers(1, 6)] * 3)
storages = st.sampled_from(["f8", "f4", ">f8", "f2", "i4", "read-only", "strided", "fortran"])
dtypes = st.sampled_from(["f8", "f4", "c16", "c8"])


def draw_array(rng, dtype, *shape):
    values = rng.normal(size=shape) + 1j * rng.normal(size=shape)
    return (values if np.dtype(dtype).kind == "c" else values.real).astype(dtype)


@given(shapes, storages)
def test_matrix_kernels_match_reference(shape, storage):
    S = create_array((np.prod(shape),) * 2, storage)
    Y = rearrange(S, *shape)
    assert Y.dtype == (np.float32 if storage in ("f4", "f2") else np.float64)
    assert_array_equal(Y, reference.rearrange(S, *shape))
    assert_array_equal(unrearrange(Y), S)
    for count in range(4):
        for modes in itertools.permutations(range(3), count):
            assert_array_equal(
                partial_trace(S, *shape, modes), reference.compute_partial_trace(S.astype(float), *shape, modes)
            )


@given(st.tuples(*[st.integers(1, 19)] * 3), storages, st.integers(0, 2))
def test_tensor_kernels_match_reference(shape, storage, mode):
    T = create_array(shape, storage)
    M = create_array((3, shape[mode]), storage)
    assert_array_equal(unfold(T, mode), reference.unfold(T, mode))
    assert_array_equal(mode_product(T, M, mode), reference.multiply_mode(T.astype(float), M.astype(float), mode))


def test_rearrange_maps_kronecker_product_to_outer_product():
    A, B, C = (np.random.default_rng(length).normal(size=(length, length)) for length in (2, 3, 4))
    expected = np.einsum("a,b,c->abc", A.ravel(), B.ravel(), C.ravel())
    assert_allclose(rearrange(np.kron(np.kron(A, B), C), 2, 3, 4), expected)


@given(shapes)
def test_pack_returns_parity_blocks_and_preserves_norm(shape):
    S = create_array((np.prod(shape),) * 2, "f8")
    S = S + S.T
    blocks = pack(S, *shape)
    for block, parities in zip(blocks, ((0, 0, 0), (0, 1, 1), (1, 1, 0), (1, 0, 1))):
        expected = reference.rearrange(S, *shape)
        for mode, (length, parity) in enumerate(zip(shape, parities)):
            space = MatrixSpace(length)
            basis = space.to_matrices(np.eye(space.dimensions[parity]), parity).reshape(-1, length**2)
            expected = reference.multiply_mode(expected, basis, mode)
        assert_allclose(block, expected, atol=1e-12)
    assert_allclose(sum(np.sum(block**2) for block in blocks), np.sum(S**2))


@given(st.integers(1, 20), st.integers(1, 2500))
def test_spectral_kernels_match_lapack(row_count, column_count):
    rows = np.random.default_rng(column_count).normal(size=(row_count, column_count))
    assert_allclose(compute_short_gram(rows), rows @ rows.T, atol=1e-9)
    diagonal = 2 + rows[:, 0] ** 2
    off_diagonal = np.tanh(rows[1:, 0]) * (np.arange(row_count - 1) % 3 > 0)
    expected = np.linalg.eigvalsh(np.diag(diagonal) + np.diag(off_diagonal, -1))[::-1]
    assert_allclose(compute_largest_eigenvalues(diagonal, off_diagonal, row_count), expected, rtol=1e-13)


@given(shapes, shapes, dtypes, dtypes, st.sampled_from([(), (0,), (3,)]))
@example((5, 3, 17), (4, 6, 19), "f8", "f8", (157,))  # Several blocks of samples, and a shorter last one.
def test_matvec_kernels_match_dense_matrix(output_shape, input_shape, dtype, x_dtype, batch_shape):
    rng = np.random.default_rng(0)
    U, W, V = (
        draw_array(rng, dtype, *ranks, row_count, column_count)
        for ranks, row_count, column_count in zip([(2,), (2, 3), (3,)], output_shape, input_shape)
    )
    x = draw_array(rng, x_dtype, *batch_shape, *input_shape)
    for product, dense in (
        (train_matvec(U, W, V, x), reference.compute_dense_train(U, W, V)),
        (kron_matvec(U[0], W[0, 0], V[0], x), np.kron(np.kron(U[0], W[0, 0]), V[0])),
    ):
        assert product.dtype == np.result_type(dtype, x_dtype)
        expected = (x.reshape(-1, np.prod(input_shape)) @ dense.T).reshape(*batch_shape, *output_shape)
        assert_allclose(product, expected, atol=1e-3)


def test_matvec_kernels_match_einsum_on_large_tensor():
    rng = np.random.default_rng(0)
    A, B, C = draw_array(rng, "c16", 3, 40, 40)
    x = draw_array(rng, "c16", 40, 40, 40)
    expected = np.einsum("ad,be,cf,def->abc", A, B, C, x, optimize=True)
    assert_allclose(kron_matvec(A, B, C, x), expected)
    assert_allclose(train_matvec(A[None], B[None, None], C[None], x), expected)


@given(st.tuples(*[st.integers(1, 30)] * 3), st.integers(0, 9), dtypes, st.integers(0, 2))
@example((20, 40, 30), 3, "c16", 0)  # One slice per product.
@example((29, 30, 11), 9, "c16", 1)  # Several blocks of slices, and a shorter last one.
def test_mode_gram_matches_reference(shape, sample_count, dtype, mode):
    X = draw_array(np.random.default_rng(sample_count), dtype, sample_count, *shape)
    M = np.moveaxis(X, mode + 1, 0).reshape(shape[mode], -1).astype(complex)
    assert_allclose(mode_gram(X, mode), M @ M.conj().T, atol=1e-5 * M.shape[1])


@pytest.mark.parametrize("integer_type", [np.uint8, np.int8, np.uint64])
def test_mode_lengths_accept_any_integer_type(integer_type):
    S = create_array((200, 200), "f8")
    shape = tuple(map(integer_type, (20, 5, 2)))
    assert_array_equal(rearrange(S, *shape), reference.rearrange(S, 20, 5, 2))
    assert_array_equal(pack(S, *shape)[0], pack(S, 20, 5, 2)[0])
    assert_array_equal(partial_trace(S, *shape, (integer_type(1),)), reference.compute_partial_trace(S, 20, 5, 2, (1,)))


TENSOR = np.ones((2, 3, 4))


@pytest.mark.parametrize(
    ("kernel", "arguments", "message"),
    [
        (rearrange, (np.eye(12), 2, 3, 3), r"S must have shape.*\(12, 12\), \(2, 3, 3\)"),
        (rearrange, (np.eye(12), -2, -3, 2), "S must have shape"),
        (rearrange, (np.ones((12, 6)), 2, 3, 2), "S must have shape"),
        (rearrange, (np.ones(144), 2, 3, 2), r"S must have 2 axes, got shape \(144,\)"),
        (rearrange, (np.ma.masked_equal(np.eye(12), 1), 2, 3, 2), "S has masked entries"),
        (pack, (np.eye(12), 2, 3, 1), "S must have shape"),
        (unrearrange, (np.ones((4, 5, 4)),), r"Y must have shape.*\(4, 5, 4\)"),
        (partial_trace, (np.eye(12), 2, 3, 2, (0, 3)), r"modes must.*\(0, 3\)"),
        (partial_trace, (np.eye(12), 2, 3, 2, (1, 1)), "modes must"),
        (unfold, (TENSOR, 3), "mode must be 0, 1 or 2; got 3"),
        (mode_product, (TENSOR, np.ones((5, 4)), 1), "M must have"),
        (mode_product, (TENSOR, np.ones((5, 4)), -1), "mode must"),
        (mode_gram, (TENSOR, 0), "X must have 4 axes"),
        (kron_matvec, (np.eye(2), np.eye(3), np.eye(3), TENSOR), "A, B and C must"),
        (train_matvec, (np.ones((1, 2, 2)), np.ones((2, 1, 3, 3)), np.ones((1, 4, 4)), TENSOR), "W must hold"),
        (train_matvec, (np.ones((1, 2, 2)), np.ones((1, 1, 3, 3)), np.ones((1, 5, 5)), TENSOR), "as many columns"),
    ],
)
def test_error_message_names_argument(kernel, arguments, message):
    with pytest.raises(ValueError, match=message):
        kernel(*arguments)


def test_train_matvec_names_conversion_for_hardtth_result():
    factors = tt.hardtth(rearrange(np.eye(24), 2, 3, 4), (1, 1))
    with pytest.raises(ValueError, match=r"U must have 3 axes, got shape \(4, 1\).*from_factors\(U, W, V\).factors"):
        train_matvec(*factors, TENSOR)
    assert_allclose(train_matvec(*tt.from_factors(*factors).factors, TENSOR), TENSOR)


def test_invalid_out_is_rejected():
    x = np.ones((2, 2, 2))
    identity = np.eye(2)
    for out in (np.ones((2, 2, 3)), x.astype("f4"), np.ones((2, 2, 2)).T, x):
        with pytest.raises(ValueError, match="out must"):
            kron_matvec(identity, identity, identity, x, out=out)
