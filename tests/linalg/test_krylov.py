"""Krylov methods against dense algebra."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ttcov_nb.config import Config
from ttcov_nb.linalg.krylov import ConvergenceError, apply_inverse_root, solve_conjugate_gradients
from ttcov_nb.linalg.positive import IdentityPlusLowRank, estimate_log_quadratic_forms

EIGENVALUES = np.geomspace(0.1, 30, 80)
EIGENVECTORS = np.linalg.qr(np.random.default_rng(0).normal(size=(80, 80))).Q
# A random row, a zero row, and a row whose Krylov space has dimension 1.
ROWS = np.array([np.random.default_rng(1).normal(size=80), np.zeros(80), EIGENVECTORS[:, 5]])


def apply_function(function, rows):
    return (rows @ EIGENVECTORS * function(EIGENVALUES)) @ EIGENVECTORS.T


def apply_matrix(rows):
    return apply_function(np.positive, rows)


def test_conjugate_gradients_solve_a_different_system_for_each_row():
    shifts = np.array([[0.0], [1.0], [50.0]])
    solution = solve_conjugate_gradients(lambda rows: apply_matrix(rows) + shifts * rows, ROWS, np.copy, 1e-12)
    assert_allclose(solution, apply_function(lambda values: 1 / (values + shifts), ROWS), atol=1e-10)


def test_approximate_products_keep_the_accuracy_and_replace_most_exact_ones():
    exact_calls = []

    def apply_exactly(rows):
        exact_calls.append(rows)
        return apply_matrix(rows)

    def apply_approximately(rows):
        return apply_matrix(rows) + 1e-5 * rows[:, ::-1]

    solution = solve_conjugate_gradients(apply_exactly, ROWS, np.copy, 1e-12, apply_approximately=apply_approximately)
    assert_allclose(solution, apply_function(np.reciprocal, ROWS), atol=1e-9)
    assert len(exact_calls) < 15


def test_max_atol_bounds_the_residual_of_a_large_row():
    solution = solve_conjugate_gradients(apply_matrix, 1e4 * ROWS, np.copy, 0.1, max_atol=1.0)
    assert np.linalg.norm(apply_matrix(solution) - 1e4 * ROWS, axis=1).max() <= 1


def test_convergence_error_survives_pickling():
    with pytest.raises(ConvergenceError, match="max_iterations=2") as raised:
        solve_conjugate_gradients(apply_matrix, ROWS, np.copy, 1e-10, max_iterations=2)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_inverse_root_matches_the_eigendecomposition():
    expected = apply_function(lambda values: values**-0.5, ROWS)
    assert_allclose(apply_inverse_root(apply_matrix, ROWS, 1e-11, 1000), expected, atol=1e-9)


def test_log_quadratic_forms_match_the_eigendecomposition():
    probes = ROWS[[0, 2]]
    actual = estimate_log_quadratic_forms(apply_matrix, probes, Config(quadrature_tolerance=1e-9))
    assert_allclose(actual, np.vecdot(probes, apply_function(np.log, probes)), atol=1e-6)


def test_low_rank_update_has_one_matrix_for_each_row():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(2, 3, 7)) + 1j * rng.normal(size=(2, 3, 7))
    x = rng.normal(size=(2, 7))
    matrices = np.eye(7) + z.swapaxes(1, 2) @ z.conj()
    update = IdentityPlusLowRank(z)
    assert_allclose(np.matvec(matrices, update.solve(x)), x, atol=1e-12)
    assert_allclose(update.apply_inverse_root(update.apply_inverse_root(x)), update.solve(x), atol=1e-12)
    assert_allclose(update.logdets, np.linalg.slogdet(matrices).logabsdet)
