"""The validation of covariance matrices."""

import numpy as np
import pytest

from ttcov_nb.data.symmetry import require_hermitian


def make_covariance(dtype):
    """Return a covariance whose variances span twelve orders of magnitude."""
    rows = np.random.default_rng(0).normal(size=(40, 30, 2)).view(complex)[..., 0] * np.logspace(-3, 3, 30)
    rows = (rows if np.dtype(dtype).kind == "c" else rows.real).astype(dtype)
    return rows.T @ rows.conj()


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
def test_asymmetry_of_small_entry_is_reported(dtype):
    S = make_covariance(dtype)
    require_hermitian(S)
    S[1, 2] += 0.01 * S[1, 1]
    with pytest.raises(ValueError, match=r"S is not (symmetric|Hermitian): S\[1, 2\]"):
        require_hermitian(S)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("index", [(0, 0), (3, 7)])
def test_non_finite_entry_is_reported(value, index):
    S = make_covariance("f8")
    S[index] = value
    with pytest.raises(ValueError, match="NaN or infinite"):
        require_hermitian(S)
