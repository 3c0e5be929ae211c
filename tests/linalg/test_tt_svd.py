"""The error bound and the ranks of the tensor-train SVD."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ttcov_nb.linalg.tt_svd import contract_cores, decompose_tensor


@given(st.tuples(*[st.integers(1, 9)] * 3), st.sampled_from([0, 0.01, 0.4]))
def test_truncation_meets_its_bound_and_is_recovered_at_the_same_ranks(shape, atol):
    rng = np.random.default_rng(0)
    tensor = np.exp(np.einsum("a,b,c->abc", *(rng.uniform(0, 1.2, length) for length in shape)))
    cores = decompose_tensor(tensor, atol)
    truncated = contract_cores(cores)
    assert np.abs(truncated - tensor).max() <= 2 * atol + 1e-12
    assert np.all(np.less_equal(decompose_tensor(truncated, 1e-8)[1].shape, cores[1].shape))
