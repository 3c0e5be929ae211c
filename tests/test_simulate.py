"""The simulators, against the moments of their samples."""

from functools import partial

import numpy as np
import pytest
import reference
from numpy.testing import assert_array_equal
from reference import compute_relative_error

from ttcov_nb import simulate

SIMULATORS = {
    "tensor_train": (partial(simulate.tensor_train, shape=(3, 2, 4), ranks=(2, 3)), (2, 3)),
    "kronecker": (partial(simulate.kronecker, shape=(3, 2, 4)), (1, 1)),
    "cp": (partial(simulate.cp, shape=(3, 4), rank=2), (2, 2)),
    "block_toeplitz": (partial(simulate.block_toeplitz, shape=(4, 2, 3)), (3, 4)),
}


@pytest.mark.parametrize("name", SIMULATORS)
def test_samples_have_true_covariance(name):
    simulator, expected_ranks = SIMULATORS[name]
    samples, truth = simulator(40000, seed=0)
    assert truth.ranks == expected_ranks
    assert compute_relative_error(reference.compute_sample_covariance(samples), truth.to_dense()) < 0.03
    assert_array_equal(simulator(40000, seed=0).samples, samples)
    assert_array_equal(simulator(0, seed=0).truth.to_dense(), truth.to_dense())


@pytest.mark.parametrize("name", SIMULATORS)
def test_complex_samples_are_circular_with_true_covariance(name):
    simulator, _ = SIMULATORS[name]
    n = 20000
    samples, truth = simulator(n, shape=(3, 2, 2), seed=0, dtype="c8")
    assert samples.dtype == "c8"
    for rows in (samples.reshape(n, -1), truth.sample(n, seed=0).reshape(n, -1)):
        assert compute_relative_error(rows.T @ rows.conj() / n, truth.to_dense()) < 0.04
        assert np.linalg.norm(rows.T @ rows / n) < 0.05 * np.linalg.norm(truth.to_dense())


@pytest.mark.parametrize("factors", ["random", "symmetric", "inverse_square", "exponential", "linear"])
def test_noisy_tensor_has_given_ranks_and_noise(factors):
    noisy, truth = simulate.noisy_tensor((4, 5, 6), (2, 3), 0.2, factors, seed=0)
    assert [np.linalg.matrix_rank(reference.unfold(truth, mode)) for mode in (0, 2)] == [2, 3]
    assert compute_relative_error(noisy, truth) == pytest.approx(0.2, rel=0.03)


@pytest.mark.parametrize(
    ("call", "error_type", "message"),
    [
        (lambda: simulate.kronecker(-1, (2, 3)), ValueError, "n must be .* got -1"),
        (lambda: simulate.kronecker(5, (2, 3), dtype=int), TypeError, "dtype must be .* got int"),
        (lambda: simulate.tensor_train(5, (2, 3, 4), (5, 1)), ValueError, r"ranks \(5, 1\) .* at most \(4, 16\)"),
        (lambda: simulate.tensor_train(5, (2, 3, 4), (1.5, 1)), ValueError, r"ranks must be .* got \(1.5, 1\)"),
        (lambda: simulate.block_toeplitz(5, (2, 3, 4), lags=2), ValueError, "lags must be .* got 2"),
        (lambda: simulate.noisy_tensor(factors="cubic"), ValueError, "factors must be .* got 'cubic'"),
    ],
)
def test_error_message_names_parameter_and_value(call, error_type, message):
    with pytest.raises(error_type, match=message):
        call()
