"""The paper's error bound, distances between subspaces, and noise levels."""

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from reference import reconstruct_tensor

import ttcov_nb as tt
from ttcov_nb.decomposition.noise import compute_spectral_edge
from ttcov_nb.decomposition.theorem import compute_sin_theta


def compute_unfolding_norm(tensor, mode):
    return np.linalg.norm(reference.unfold(tensor, mode), 2)


@given(st.integers(0, 1000), st.integers(1, 3), st.integers(1, 3), st.floats(0.01, 1.0), st.integers(0, 3))
def test_theorem_b1_bounds_error(seed, J, K, noise_level, n_iter):
    _, truth = tt.simulate.noisy_tensor((3, 2, 4), (J, K), seed=seed)
    sigma_j = np.linalg.svdvals(reference.unfold(truth, 0))[J - 1]
    sigma_k = np.linalg.svdvals(reference.unfold(truth, 2))[K - 1]
    E = np.random.default_rng(seed).normal(size=truth.shape)
    # Scale the noise so that condition (15) holds.
    E *= noise_level * min(sigma_j / compute_unfolding_norm(E, 0), sigma_k / compute_unfolding_norm(E, 2)) / 24
    U = reference.compute_leading_vectors(truth, 0, J)
    V = reference.compute_leading_vectors(truth, 2, K)
    alpha_u = compute_unfolding_norm(reference.multiply_mode(E, V.T, 2), 0)
    alpha_v = compute_unfolding_norm(reference.multiply_mode(E, U.T, 0), 2)

    # Each supremum is replaced by a lower bound, which makes the test stricter.
    beta_u = alpha_u
    beta_v = alpha_v
    bound = np.linalg.norm(reference.project_outer_modes(E, U, V)) + 4 * K**0.5 * alpha_v + 4 * J**0.5 * alpha_u
    bound += 48 * (K**0.5 * beta_v * alpha_u / sigma_j + J**0.5 * beta_u * alpha_v / sigma_k)
    contraction = 64 * beta_u * beta_v / (sigma_j * sigma_k)
    bound += 3 * (J**0.5 + K**0.5) * contraction**n_iter * compute_unfolding_norm(E, 0)
    assert np.linalg.norm(reconstruct_tensor(tt.hardtth(truth + E, (J, K), n_iter)) - truth) <= bound


@pytest.mark.parametrize("angle", [0.0, 1e-9, 0.3, 1.2, np.pi / 2])
@pytest.mark.parametrize("phase", [1, 1j])
def test_sin_theta_matches_rotation_angle(angle, phase):
    first, second, third, _ = np.eye(4).reshape(4, 2, 2)
    rotated = np.array([first, np.cos(angle) * second + phase * np.sin(angle) * third])
    assert compute_sin_theta(rotated, np.array([second, first])) == pytest.approx(np.sin(angle), abs=1e-14)
    assert compute_sin_theta(rotated, first[None]) == 1


def test_spectral_edge_matches_random_matrix():
    assert compute_spectral_edge(np.ones(100), np.full(400, 4.0)) == pytest.approx(2 * (10 + 20), rel=0.005)
    rows = np.linspace(0.1, 1, 300)
    columns = np.linspace(1, 3, 900)
    noise = np.sqrt(np.outer(rows, columns)) * np.random.default_rng(0).normal(size=(300, 900))
    assert compute_spectral_edge(rows, columns) == pytest.approx(np.linalg.norm(noise, 2), rel=0.02)
