"""Heavy-tailed samples are downweighted."""

import numpy as np
import pytest
from reference import compute_relative_error

import ttcov_nb as tt

pytestmark = pytest.mark.slow


def compute_normalized_error(samples, truth):
    """The relative error of the default estimate, after scaling both matrices to unit trace."""
    estimate = tt.fit(samples).to_dense()
    return compute_relative_error(estimate / np.trace(estimate), truth / np.trace(truth))


@pytest.mark.parametrize(("sample_count", "shape", "ranks"), [(400, (6, 6, 6), (3, 3)), (500, (10, 10, 10), (7, 9))])
def test_heavy_tails_raise_error_by_a_bounded_factor(sample_count, shape, ranks):
    gaussian_errors = []
    student_errors = []
    for seed in range(3):
        gaussian, truth = tt.simulate.tensor_train(sample_count, shape, ranks, seed=seed)
        student = gaussian / np.sqrt(np.random.default_rng(seed).chisquare(3, (sample_count, 1, 1, 1)))
        gaussian_errors.append(compute_normalized_error(gaussian, truth.to_dense()))
        student_errors.append(compute_normalized_error(student, truth.to_dense()))
    # The large-scale indices take the sample covariance before downweighting, which has no fourth moment here.
    assert np.mean(student_errors) < (1.65 if sample_count == 400 else 1.25) * np.mean(gaussian_errors)
