"""What every method does with storage formats, extreme magnitudes and infeasible ranks."""

import dask.array
import numpy as np
import pytest
from examples import add_gaps, make_smooth_fields
from numpy.testing import assert_array_equal
from reference import compute_relative_error

import ttcov_nb as tt
from ttcov_nb.estimation.options import METHODS


@pytest.mark.slow
def test_empty_samples_and_masked_arrays_give_same_estimate():
    X = add_gaps(make_smooth_fields(30), 0.02)
    expected = tt.fit(X).to_dense()
    padded = tt.fit(np.insert(X, [0, 11, 11], np.nan, axis=0))
    assert_array_equal(padded.to_dense(), expected)
    assert "3 empty" in repr(padded)
    masked = np.ma.array(np.nan_to_num(X, nan=1e20), mask=np.isnan(X))
    model = tt.fit(masked)
    assert_array_equal(model.to_dense(), expected)
    assert model.score(masked) == model.score(X)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["regularized", "hardtth"])
@pytest.mark.parametrize("dtype", ["f4", ">f4", ">f8", "i4", "u8"])
def test_any_dtype_gives_float64_estimate(method, dtype):
    X = (1e5 + 30 * make_smooth_fields(30, (2, 4, 5))).astype(dtype)
    X.flags.writeable = False
    assert_array_equal(tt.fit(X, method=method).to_dense(), tt.fit(X.astype(float), method=method).to_dense())


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("scale", [1e-55, 1e55])
def test_documented_range_does_not_overflow(method, scale):
    X = make_smooth_fields(30, (3, 4, 5))
    actual = tt.fit(scale * X, method=method).to_dense() / scale**2
    assert compute_relative_error(actual, tt.fit(X, method=method).to_dense()) < 1e-6


def test_prls_estimate_is_never_zero():
    X = np.random.default_rng(0).normal(size=(30, 4, 5, 6))
    X[15, 1, 2, 3] = 1e4
    assert tt.fit(X, method="prls").to_dense().any()
    with pytest.raises(ValueError, match="shrinks the estimate to zero"):
        tt.fit(X, method="prls", penalty=1e12)


@pytest.mark.parametrize(("shape", "ranks"), [((20, 20, 20), (200, 200)), ((40, 40), (1600, 1600))])
def test_infeasible_ranks_are_rejected_before_samples_are_read(shape, ranks):
    def read_block(block):
        raise AssertionError("the samples were read")

    zeros = dask.array.zeros((50, *shape))
    with pytest.raises((ValueError, MemoryError), match=rf"ranks[ =]\({ranks[0]}, {ranks[1]}\)"):
        tt.fit(zeros.map_blocks(read_block, meta=np.zeros(0)), ranks)
