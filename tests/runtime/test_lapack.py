"""LAPACK calls through ctypes."""

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import cython_lapack

from ttcov_nb.runtime.lapack import call_lapack, get_integer_type


def test_integer_type_matches_exported_signature():
    has_32_bit_signature = "void (char *, int *," in repr(cython_lapack.__pyx_capi__["dpotrf"])
    assert ctypes.sizeof(get_integer_type()) == (4 if has_32_bit_signature else 8)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
def test_potrf_matches_numpy(dtype):
    matrix = (np.eye(4) + 0.5).astype(dtype)
    expected = np.linalg.cholesky(matrix, upper=True)
    call_lapack("potrf", b"L", 4, matrix, 4)
    assert_allclose(np.triu(matrix), expected, rtol=1e-6)


def test_failure_raises_lin_alg_error():
    with pytest.raises(np.linalg.LinAlgError, match=r"info=2.*not positive definite"):
        call_lapack("potrf", b"L", 2, np.diag([1.0, -1.0]), 2)


def test_strided_array_is_rejected():
    with pytest.raises(TypeError, match="contiguous"):
        call_lapack("potrf", b"L", 2, np.eye(4)[::2, ::2], 2)
