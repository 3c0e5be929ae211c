"""Dense factorizations against their definitions."""

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from ttcov_nb.linalg.cholesky import Cholesky
from ttcov_nb.linalg.dense import complete_basis, decompose_symmetric
from ttcov_nb.linalg.random import draw_gaussian

DTYPES = st.sampled_from([np.dtype(float), np.dtype(complex)])


@given(st.integers(1, 8), st.integers(0, 8), DTYPES, st.booleans())
def test_completed_basis_is_unitary_and_starts_with_the_columns(count, extra_count, dtype, has_zero_rows):
    matrix = draw_gaussian(np.random.default_rng(0), (count + extra_count, count), dtype)
    if has_zero_rows:
        matrix[:extra_count] = 0
    columns = np.linalg.qr(matrix).Q
    basis = complete_basis(columns)
    assert_allclose(basis[:, :count], columns)
    assert_allclose(basis.conj().T @ basis, np.eye(len(basis)), atol=1e-13)


@pytest.mark.parametrize(("dtype", "atol"), [("f4", 1e-4), ("f8", 1e-12)])
@pytest.mark.parametrize("order", [1, 2, 60])
def test_symmetric_eigenpairs_keep_the_precision_and_the_input(dtype, atol, order):
    matrix = np.random.default_rng(0).normal(size=(order, order)).astype(dtype)
    matrix += matrix.T
    values, vectors = decompose_symmetric(matrix)
    assert values.dtype == vectors.dtype == dtype
    assert_allclose(values, np.linalg.eigvalsh(matrix), atol=atol)
    assert_allclose(vectors * values @ vectors.T, matrix, atol=atol)


@given(st.integers(1, 6), st.integers(0, 14), DTYPES, DTYPES, st.sampled_from("CF"), st.sampled_from([1, -1]))
def test_cholesky_solves_rows_in_any_memory_order(order, row_count, dtype, row_dtype, memory_order, step):
    rng = np.random.default_rng(0)
    root = draw_gaussian(rng, (order, 3 * order), dtype)
    matrix = root @ root.conj().T
    rows = np.array(draw_gaussian(rng, (row_count, order), row_dtype), order=memory_order)[::step]
    factor = Cholesky(matrix.copy())
    whitened = scipy.linalg.solve_triangular(np.linalg.cholesky(matrix), rows.T, lower=True).T
    assert_allclose(factor.whiten(rows), whitened, atol=1e-10)
    assert_allclose(factor.solve(rows), np.linalg.solve(matrix, rows.T).T, atol=1e-10)
    assert_allclose(factor.compute_distances(rows), np.linalg.norm(whitened, axis=1) ** 2, atol=1e-10)
