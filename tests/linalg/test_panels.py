"""Products with a matrix that is stored as panels, against dense ones."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from ttcov_nb.linalg.panels import PanelMatrix
from ttcov_nb.linalg.random import draw_gaussian


@given(st.integers(1, 70), st.integers(1, 20), st.sampled_from([0, 0.02, 1]), st.sampled_from([float, complex]))
def test_products_match_dense_ones(row_count, column_count, density, dtype):
    rng = np.random.default_rng(row_count)
    matrix = rng.normal(size=(row_count, column_count)) * (rng.random((row_count, column_count)) < density)
    x = draw_gaussian(rng, (column_count, 3), np.dtype(dtype))
    y = draw_gaussian(rng, (row_count, 3), np.dtype(dtype))
    panels = PanelMatrix(matrix)
    assert_allclose(panels.multiply_transposed(y), matrix.T @ y, atol=1e-12)
    panels.multiply(x, out=y)
    assert_allclose(y, matrix @ x, atol=1e-12)
