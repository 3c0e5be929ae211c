"""Corrupt samples are excluded, and legitimate large samples are kept."""

import numpy as np
import pytest
from examples import make_local_fields, make_smooth_fields
from numpy.testing import assert_array_equal
from reference import compute_relative_error

import ttcov_nb as tt

X = make_local_fields(500)
TRAINING, TEST = np.split(X, [200])


def compute_imputation_error(model):
    is_hidden = np.random.default_rng(0).random(X.shape[1:]) < 0.5
    return np.std(model.impute(np.where(is_hidden, np.nan, TEST)) - TEST)


def add_corruption(samples, indices, relative_std):
    corrupt = samples.copy()
    corrupt[indices] += relative_std * X.std() * np.random.default_rng(0).normal(size=corrupt[indices].shape)
    return corrupt


def get_outlier_warnings(model):
    return [warning for warning in model.diagnostics.warnings if "excluded" in warning or "extreme value" in warning]


@pytest.fixture(scope="module")
def clean_imputation_error():
    return compute_imputation_error(tt.fit(TRAINING))


@pytest.mark.slow
@pytest.mark.parametrize(("count", "relative_std"), [(1, 1e6), (2, 3), (2, 10), (20, 10)])
def test_corrupt_samples_are_excluded_and_counted(count, relative_std, clean_imputation_error):
    indices = np.arange(count) * 9 + 3
    corrupt = add_corruption(TRAINING, indices, relative_std)
    model = tt.fit(corrupt)
    assert_array_equal(model.diagnostics.outliers, indices)
    assert f"{count} excluded as outliers" in repr(model)
    (warning,) = get_outlier_warnings(model)
    assert warning.startswith(f"{count} sample")
    expected = tt.fit(np.delete(TRAINING, indices, axis=0))
    assert compute_relative_error(model.to_dense(), expected.to_dense()) < 1e-9

    nonrobust = tt.fit(corrupt, robust=False)
    assert not len(nonrobust.diagnostics.outliers)
    assert compute_imputation_error(model) < 1.03 * clean_imputation_error < compute_imputation_error(nonrobust)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("samples", "training_count"),
    [(X, 200), (X, 12), (make_smooth_fields(900), 300), (make_smooth_fields(4000, (2, 3, 2)), 2000)],
)
def test_gaussian_samples_have_no_outliers_and_keep_their_score(samples, training_count):
    training, test = np.split(samples, [training_count])
    model = tt.fit(training)
    assert not len(model.diagnostics.outliers)
    assert not get_outlier_warnings(model)
    assert model.score(test) > tt.fit(training, robust=False).score(test) - 0.002 * test[0].size


@pytest.mark.parametrize("dry_fraction", [0, 0.9])
def test_intermittent_events_are_not_outliers(dry_fraction):
    is_wet = np.random.default_rng(0).random((200, 1, 1, 1)) >= dry_fraction
    rain = np.maximum(TRAINING - 2.5, 0) ** 2 * is_wet
    model = tt.fit(rain)
    assert not len(model.diagnostics.outliers)
    assert not get_outlier_warnings(model)
    varies = rain.std(axis=0) > 0
    ratios = model.variance()[varies] / rain.var(axis=0, ddof=1)[varies]
    assert np.abs(np.log(ratios)).max() < np.log(2)


def get_regime_options(option, is_regime):
    """With ``sample_weight``, the regime has nearly all the weight."""
    values = {"sample_weight": np.where(is_regime, 1, 1e-3), "classes": is_regime}
    return {} if option is None else {option: values[option]}


@pytest.mark.slow
@pytest.mark.parametrize("option", [None, "sample_weight", "classes"])
@pytest.mark.parametrize(
    ("is_regime", "std_ratio"),
    [(np.arange(200) >= 160, 4), (np.arange(200) % 12 < 2, 5), (np.arange(200) < 60, 10)],
    ids=["last fifth", "seasonal", "first third"],
)
def test_high_variance_regime_is_kept(is_regime, std_ratio, option):
    samples = TRAINING * np.where(is_regime, std_ratio, 1)[:, None, None, None]
    options = get_regime_options(option, is_regime)
    model = tt.fit(samples, **options)
    assert not len(model.diagnostics.outliers)
    expected = np.average(samples**2, axis=0, weights=options.get("sample_weight")).mean()
    assert model.variance().mean() == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize("option", [None, "sample_weight", "classes"])
def test_corrupt_samples_are_excluded_beside_regime(option):
    is_regime = np.arange(200) >= 160
    samples = TRAINING * np.where(is_regime, 4, 1)[:, None, None, None]
    model = tt.fit(add_corruption(samples, [20, 180], 100), **get_regime_options(option, is_regime))
    assert_array_equal(model.diagnostics.outliers, [20, 180])
    assert get_outlier_warnings(model)[0].startswith("2 samples")


def test_outlier_indices_count_empty_and_zero_weight_samples():
    samples = add_corruption(TRAINING[:60], [30], 100)
    samples[10] = np.nan
    model = tt.fit(samples, sample_weight=np.arange(60) >= 5)
    assert_array_equal(model.diagnostics.outliers, [30])


def test_offset_of_a_minority_class_is_not_an_extreme_value():
    samples = np.random.default_rng(0).normal(size=(100, 4, 5))
    is_minority = np.arange(100) % 10 == 0
    samples[is_minority, 1, 2] += 200
    model = tt.fit(samples, classes=is_minority)
    assert model.mean == pytest.approx(samples.mean(axis=0))
    assert not any("extreme" in warning for warning in model.diagnostics.warnings)


def test_singleton_classes_do_not_downweight_the_other_samples():
    samples = np.random.default_rng(0).normal(size=(4, 9, 2))
    expected = samples[2:].var(axis=0, ddof=1).mean()
    assert tt.fit(samples, classes=[1, 0, 3, 3]).variance().mean() == pytest.approx(expected, rel=0.5)


def test_exclusions_raise_one_python_warning_at_the_call():
    samples = add_corruption(TRAINING[:60], [7, 30], 100)
    samples[11, 0, 0, 0] = 1e5
    with pytest.warns(tt.FitWarning, match="sample 11 .* 2 samples were excluded") as caught:
        tt.fit(samples)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_advice_raises_no_python_warning():
    assert tt.fit(TRAINING[:60] + np.arange(60)[:, None, None, None]).diagnostics.warnings
