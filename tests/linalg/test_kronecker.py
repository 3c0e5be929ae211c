"""Products with Kronecker matrices and tensor trains, at sizes that are split across threads."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ttcov_nb.decomposition.train import TensorTrain
from ttcov_nb.linalg.kronecker import apply_kronecker

SHAPES = [(3, 4, 5), (1, 7, 1), (130, 1, 9), (70, 45, 50)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("identity_mode", [None, 0, 1])
def test_apply_kronecker_matches_einsum(shape, identity_mode):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, *shape)).astype("f4")
    matrices = [None if mode == identity_mode else rng.normal(size=(m + 1, m)) for mode, m in enumerate(shape)]
    dense_matrices = [np.eye(m) if matrix is None else matrix for matrix, m in zip(matrices, shape)]
    expected = np.einsum("ad,be,cf,ndef->nabc", *dense_matrices, x, optimize=True)
    actual = apply_kronecker(matrices, x)
    assert actual.dtype == np.float32
    assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("shape", SHAPES)
def test_train_matvec_matches_einsum(shape):
    rng = np.random.default_rng(0)
    p, q, r = shape
    U, W, V = (rng.normal(size=size) for size in [(3, p, p), (3, 2, q, q), (2, r, r)])
    x = rng.normal(size=(2, *shape))
    expected = np.einsum("jad,jkbe,kcf,ndef->nabc", U, W, V, x, optimize=("optimal", 2**30))
    assert_allclose(TensorTrain(U, W, V).matvec(x), expected, atol=1e-12 * np.abs(expected).max())
