"""The separable fit, against a dense flip-flop iteration."""

import pytest
import reference
from examples import make_smooth_fields
from reference import compute_relative_error

import ttcov_nb as tt

pytestmark = pytest.mark.slow

SAMPLES = {
    "real": make_smooth_fields(40, (3, 4, 5)),
    "complex": tt.simulate.tensor_train(600, (4, 3, 5), (2, 3), seed=0, dtype=complex).samples,
}


@pytest.mark.parametrize("name", SAMPLES)
def test_kronecker_fit_maximizes_likelihood(name):
    X = SAMPLES[name]
    expected = reference.run_flip_flop(X - X.mean(axis=0), len(X) - 1)
    from_samples = tt.fit(X, method="kronecker")
    from_matrix = tt.fit_covariance(reference.compute_sample_covariance(X), X.shape[1:], method="kronecker")
    for model in (from_samples, from_matrix):
        assert compute_relative_error(model.to_dense(), expected) < 1e-7
        assert compute_relative_error(reference.compute_dense_train(*model.factors), expected) < 1e-7
