"""Anomalies, whose removed climatology or trend makes them linearly dependent."""

import numpy as np
import pytest
from examples import add_gaps, make_factor_samples, make_stationary_fields
from reference import compute_coverage

import ttcov_nb as tt

TEST_COUNT = 120


def create_regressors(name, time):
    """``time`` is in months."""
    monthly = np.eye(12)[time % 12]
    trend = time[:, None] / 12
    phases = 2 * np.pi * trend * [1, 2, 3]
    regressors = {
        "monthly": monthly,
        "monthly and trend": np.hstack([monthly, trend]),
        "weekly": np.eye(7)[time % 7],
        "harmonics and trend": np.hstack([np.ones_like(trend), trend, np.cos(phases), np.sin(phases)]),
    }
    return regressors[name]


def compute_anomalies(samples, name):
    """Each cell's least-squares residuals over its observed values, and their variance at its degrees of freedom."""
    regressors = create_regressors(name, np.arange(len(samples)))
    anomalies = samples.reshape(len(samples), -1).copy()
    variances = []
    for series in anomalies.T:
        is_observed = ~np.isnan(series)
        coefficients, _, rank, _ = np.linalg.lstsq(regressors[is_observed], series[is_observed])
        series -= regressors @ coefficients
        variances.append(np.nansum(series**2) / (is_observed.sum() - rank))
    return anomalies.reshape(samples.shape), np.reshape(variances, samples.shape[1:])


def make_record(sample_count, shape=(12, 14)):
    """Training and test samples."""
    return np.split(make_stationary_fields(sample_count + TEST_COUNT, shape), [sample_count])


def assert_calibrated(model, test, sample_variance):
    assert compute_coverage(model.to_dense(), test) > 0.88
    assert 0.75 < np.median(model.variance() / sample_variance) < 1.3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sample_count"),
    [
        ("monthly", 24),
        ("monthly", 48),
        ("monthly", 55),
        ("monthly", 120),
        ("monthly and trend", 36),
        ("monthly and trend", 60),
        ("weekly", 28),
        ("harmonics and trend", 30),
    ],
)
def test_anomalies_give_calibrated_intervals(name, sample_count):
    training, test = make_record(sample_count)
    anomalies, sample_variance = compute_anomalies(training, name)
    assert_calibrated(tt.fit(anomalies), test, sample_variance)


@pytest.mark.slow
@pytest.mark.parametrize("gap_fraction", [0.05, 0.25])
@pytest.mark.parametrize("are_gaps_added_first", [True, False])
def test_anomalies_with_gaps_give_calibrated_intervals(gap_fraction, are_gaps_added_first):
    training, test = make_record(48)
    if are_gaps_added_first:
        anomalies, sample_variance = compute_anomalies(add_gaps(training, gap_fraction), "monthly")
    else:
        anomalies, sample_variance = compute_anomalies(training, "monthly")
        anomalies = add_gaps(anomalies, gap_fraction)
    assert_calibrated(tt.fit(anomalies), test, sample_variance)


@pytest.mark.parametrize("shape", [(4, 5), (6, 7), (30,)])
def test_anomalies_of_fewer_cells_than_samples_give_calibrated_intervals(shape):
    training, test = make_record(48, shape)
    anomalies, sample_variance = compute_anomalies(training, "monthly")
    assert_calibrated(tt.fit(anomalies), test, sample_variance)


def test_masked_float32_anomalies_give_calibrated_intervals():
    training, test = make_record(48)
    anomalies, sample_variance = compute_anomalies(280 + training, "monthly")
    anomalies[:, :3] = np.nan
    model = tt.fit(anomalies.astype("f4"))
    assert_calibrated(model.isel(np.s_[3:, :]), test[:, 3:], sample_variance[3:])


def test_anomalies_give_calibrated_held_out_distances():
    training, test = make_record(48)
    anomalies, _ = compute_anomalies(training, "monthly")
    model = tt.fit(anomalies)
    assert model.diagnostics.held_out_distances.mean() == pytest.approx(model.mahalanobis(test).mean(), rel=0.25)


def make_dependent_samples(name):
    """Samples whose Gram matrix is singular, though they are not regression residuals."""
    fields = make_stationary_fields(20)
    match name:
        case "rank 5" | "rank 40":
            return make_factor_samples(60, (12, 14), int(name.removeprefix("rank ")), noise_variance=0)[0]
        case "interpolated":
            time = np.linspace(0, 19, 58)
            return np.tensordot(np.maximum(1 - np.abs(time[:, None] - np.arange(20)), 0), fields, 1)
        case "repeated":
            return np.repeat(fields, 3, axis=0)
        case "concatenated":
            return np.concatenate([fields, fields])


@pytest.mark.parametrize("name", ["rank 5", "rank 40", "interpolated", "repeated", "concatenated"])
def test_other_dependence_does_not_inflate_variances(name):
    X = make_dependent_samples(name)
    assert 0.75 < np.median(tt.fit(X).variance() / X.var(axis=0, ddof=1)) < 1.3


def make_monthly_anomalies(shape):
    fields = make_stationary_fields(60, shape).reshape(5, 12, *shape)
    return (fields - fields.mean(axis=0)).reshape(60, *shape)


def test_anomalies_with_gaps_are_shift_invariant():
    anomalies = add_gaps(make_monthly_anomalies((4, 5)), 0.15)
    expected = tt.fit(anomalies).variance()
    assert tt.fit(anomalies + 1e5).variance() == pytest.approx(expected, rel=1e-3)


def test_strong_cycle_is_not_taken_for_a_removed_climatology():
    noise = make_stationary_fields(120)
    cycle = np.tile(3 * make_stationary_fields(12, seed=1), (10, 1, 1))
    samples = noise + cycle
    assert tt.fit(samples).eofs(1).errors == pytest.approx(tt.fit(samples).eofs(1).variances * (2 / 119) ** 0.5)


def test_empty_sample_does_not_hide_the_climatology():
    anomalies = make_monthly_anomalies((4, 5))
    expected = tt.fit(anomalies).variance().mean()
    anomalies[25] = np.nan
    assert tt.fit(anomalies).variance().mean() == pytest.approx(expected, rel=0.08)


def test_uncentered_fit_keeps_the_second_moment_of_shifted_anomalies():
    samples = make_monthly_anomalies((4, 5)) + 10
    assert 0.75 < tt.fit(samples, center=False).variance().mean() / np.mean(samples**2) < 1.25


def test_uncentered_fit_accounts_for_the_climatology():
    anomalies = make_monthly_anomalies((12, 14))
    expected = tt.fit(anomalies).variance().mean()
    assert tt.fit(anomalies, center=False).variance().mean() == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("gap_fraction", [0, 0.2])
def test_only_anomalies_with_gaps_warn_of_the_climatology_error(gap_fraction):
    anomalies, _ = compute_anomalies(add_gaps(make_stationary_fields(48), gap_fraction), "monthly")
    warnings = tt.fit(anomalies).diagnostics.warnings
    assert any("impute's intervals will be too narrow" in warning for warning in warnings) == (gap_fraction > 0)
