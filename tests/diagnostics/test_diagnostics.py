"""`Diagnostics`, against dense algebra and simulated truths."""

import numpy as np
import pytest
import reference
from examples import DIMS, fit_with_config, make_data_array, make_smooth_fields
from numpy.testing import assert_allclose

import ttcov_nb as tt
from ttcov_nb.config import Config

SHAPE = (5, 6, 7)
X, TRUTH = tt.simulate.tensor_train(3000, SHAPE, (2, 3), seed=0)
MOMENT_CONFIGS = {"packed": Config(), "implicit": Config(max_packed_values=0)}


@pytest.mark.parametrize("method", ["hardtth", "regularized"])
def test_partial_trace_dimensions_and_eigenvalue_match_dense_algebra(method):
    model = tt.fit(X, (2, 3), method) if method == "hardtth" else tt.fit(make_smooth_fields(60, SHAPE))
    dense = model.to_dense()

    def compute_norm(*traced_modes):
        return np.linalg.eigvalsh(reference.compute_partial_trace(dense, *SHAPE, traced_modes))[-1]

    assert_allclose(model.diagnostics.partial_trace((0, 2)), reference.compute_partial_trace(dense, *SHAPE, (0, 2)))
    expected = (
        max(compute_norm(0) / compute_norm(), compute_norm(0, 1) / compute_norm(1)),
        max(compute_norm(1) / compute_norm(), compute_norm(1, 2) / compute_norm(2)),
        max(
            compute_norm(2) / compute_norm(),
            compute_norm(0, 2) / compute_norm(0),
            compute_norm(0, 1, 2) / compute_norm(0, 1),
        ),
    )
    assert_allclose(model.diagnostics.effective_dimensions, expected, rtol=1e-6)
    assert model.diagnostics.smallest_eigenvalue == pytest.approx(np.linalg.eigvalsh(dense)[0], rel=0.01)


def test_labeled_diagnostics_have_named_dims():
    diagnostics = make_data_array(X).ttcov.fit(DIMS, ranks=(2, 3), method="hardtth").diagnostics
    for modes in (["variable", "lon"], range(0, 3, 2), np.array([0, 2])):
        assert diagnostics.partial_trace(modes).dims == ("lat", "lat_2")
    assert diagnostics.spectra[0].values.dims == ("component",)


def test_kept_spectrum_matches_singular_values_of_estimate():
    model = tt.fit(X, (2, 3), "hardtth", n_iter=30)
    Y = reference.rearrange(model.to_dense(), *SHAPE)
    for mode, (values, rank, _) in zip((0, 2), model.diagnostics.spectra):
        assert_allclose(values[:rank], np.linalg.svdvals(reference.unfold(Y, mode))[:rank], rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["hardtth", "regularized"])
@pytest.mark.parametrize("shape", [(6, 7), (6, 3, 7)])
def test_spectra_show_signal_beyond_insufficient_rank(method, shape):
    samples = tt.simulate.cp(100_000, shape, 6, seed=0).samples
    for spectrum in tt.fit(samples, (2, 2), method).diagnostics.spectra:
        assert spectrum.kept == 2
        assert spectrum.values[2:4].min() > 1.5 * spectrum.noise_level


@pytest.mark.slow
@pytest.mark.parametrize("method", ["hardtth", "regularized"])
@pytest.mark.parametrize("moments", MOMENT_CONFIGS)
def test_noise_level_separates_signal_from_noise(method, moments):
    config = MOMENT_CONFIGS[moments]
    assert fit_with_config(X, config, (2, 3), method).diagnostics.warnings == []
    overfitted = fit_with_config(X, config, (5, 6), method).diagnostics
    for spectrum, true_rank in zip(overfitted.spectra, (2, 3)):
        assert spectrum.values[true_rank - 1] > 1.2 * spectrum.noise_level
        assert 0.6 < spectrum.values[true_rank] / spectrum.noise_level < 1.15
    assert sum("sampling noise reaches" in warning for warning in overfitted.warnings) == 2


def test_changes_decrease_with_each_iteration():
    changes = tt.fit(X, (2, 3), "hardtth", n_iter=4).diagnostics.changes
    assert len(changes) == 4
    assert np.all(np.diff(changes) < 0)


def test_sin_theta_is_the_sine_of_a_known_rotation():
    def create_model(first_angle, last_angle):
        U, V = (np.diag([np.cos(angle), np.sin(angle)])[None] for angle in (first_angle, last_angle))
        return tt.from_factors(U, np.eye(3)[None, None], V)

    assert_allclose(create_model(0.3, 0.2).diagnostics.sin_theta(create_model(0.7, 1.1)), np.sin([0.4, 0.9]))


def test_theorem_terms_match_their_formulas():
    dense = TRUTH.to_dense()
    terms = tt.fit(X, (2, 3), "hardtth", center=False).diagnostics.theorem(TRUTH)
    r1, r2, r3 = TRUTH.diagnostics.effective_dimensions
    complexity = 2 * r1**2 + 6 * r2**2 + 3 * r3**2 + np.log(48 / 0.05)
    expected_variance = 96 * 2.11 * np.linalg.norm(dense, 2) * np.sqrt(complexity / 3000)
    assert terms["variance"] == pytest.approx(expected_variance, rel=1e-5)
    singular_values = np.linalg.svdvals(reference.unfold(reference.rearrange(dense, *SHAPE), 0))
    assert terms["sigma_J"] == pytest.approx(singular_values[1])
    assert terms["bias"] < 1e-10 * terms["frobenius_norm"]
    assert not terms["conditions_hold"]


def test_theorem_bias_bounds_truncation_error():
    terms = tt.fit(X, (1, 2), "hardtth").diagnostics.theorem(TRUTH)
    Y = reference.rearrange(TRUTH.to_dense(), *SHAPE)
    assert terms["bias"] > np.linalg.norm(Y - reference.hardtth(Y, (1, 2))) > 0


def test_theorem_conditions_hold_at_large_sample_count():
    terms = tt.fit_covariance(TRUTH.to_dense(), SHAPE, (2, 3), n_samples=10**13).diagnostics.theorem()
    assert terms["conditions_hold"]
    assert terms["bound"] < 0.01 * terms["frobenius_norm"]
