"""The methods of ``model.plot``, and the verdict."""

import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from examples import DIMS, add_gaps, make_dataset, make_smooth_fields, make_unusual_labels
from numpy.testing import assert_allclose

import ttcov_nb as tt
from ttcov_nb.plot.ranks import create_rank_plots
from ttcov_nb.plot.trust import format_outliers
from ttcov_nb.plot.verdict import HeldOutDistances, check_calibration

X = make_smooth_fields(40, (3, 4, 5))
FIELDS = make_dataset(np.where(np.arange(20).reshape(4, 5) < 3, np.nan, X))
FITTED_CELL_COUNT = 51


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def model():
    return FIELDS.ttcov.fit(DIMS)


def get_map_values(ax):
    return ax.collections[0].get_array().filled(np.nan)


def test_maps_match_model_and_sample(model):
    point = {"variable": "u", "lat": 12.4, "lon": -18.5}
    sample_ax, model_ax = model.plot.correlation(point, data=FIELDS)
    assert_allclose(get_map_values(model_ax), model.correlation_with(point).u)
    assert_allclose(get_map_values(sample_ax), xr.corr(FIELDS.u, FIELDS.u.isel(lat=1, lon=2), "time"))
    assert_allclose(model_ax.lines[0].get_xydata(), [[-18.5, 12.4]])

    sample_ax, model_ax = model.plot.variance({"variable": "v"}, FIELDS.isel(lat=slice(None, None, -1)))
    assert_allclose(get_map_values(model_ax), model.variance().v)
    assert_allclose(get_map_values(sample_ax), FIELDS.v.var("time", ddof=1))

    eof_ax = model.plot.eofs(2, dims=("lon", "lat"))[1]
    assert_allclose(get_map_values(eof_ax), model.eofs(2).patterns.t[1].T)


def test_sample_correlation_uses_pairwise_complete_samples():
    data = add_gaps(X[:, 0], 0.2)
    deviations = (data - np.nanmean(data, axis=0)).reshape(40, -1)
    expected = []
    for column in deviations.T:
        pairs = np.array([column, deviations[:, 7]])
        x, y = pairs[:, ~np.isnan(pairs).any(axis=0)]
        expected.append(x @ y / np.linalg.norm(x) / np.linalg.norm(y))
    sample_ax, _ = tt.fit(data, method="kronecker").plot.correlation((1, 2), data)
    assert_allclose(get_map_values(sample_ax).ravel(), expected)


def test_variable_that_lacks_a_dim_is_broadcast_along_it():
    data = make_dataset(X[:, :2])
    data["u"] = data.u.isel(lat=0, drop=True)
    model = data.ttcov.fit((("variable", "lat"), "lon"), "time", variables=["t", "u"])
    sample_ax, model_ax = model.plot.variance({"variable": "u"}, data)
    assert_allclose(get_map_values(sample_ax), np.tile(data.u.var("time", ddof=1), (4, 1)))
    assert_allclose(get_map_values(model_ax), np.tile(model.variance().u, (4, 1)))


def test_table_model_is_plotted_by_column_name():
    columns = pd.MultiIndex.from_product([list("abcd"), range(5)], names=["station", "hour"])
    table = pd.DataFrame(X[:, 0].reshape(40, 20), columns=columns)
    model = tt.fit(table)
    sample_ax, model_ax = model.plot.correlation(("c", 1), table.iloc[:, ::-1])
    assert_allclose(get_map_values(sample_ax).ravel(), table.corr()["c", 1])
    assert_allclose(get_map_values(model_ax).ravel(), model.correlation_with(("c", 1)))
    weights = 1 / table.std()
    (eof_ax,) = model.plot.eofs(1, weights=weights[::-1])
    assert_allclose(get_map_values(eof_ax).ravel(), np.ravel(model.eofs(1, weights).patterns))
    assert all(ax.has_data() for ax in model.plot.trust(table))


def test_sample_variance_uses_fit_weights():
    weights = np.arange(40.0)
    sample_ax, _ = tt.fit(X[:, 0], method="kronecker", sample_weight=weights).plot.variance(data=X[:, 0])
    assert_allclose(get_map_values(sample_ax).ravel(), np.cov(X[:, 0].reshape(40, 20).T, aweights=weights).diagonal())


def test_decomposition_plots_match_diagnostics(model):
    diagnostics = model.diagnostics
    assert_allclose(model.plot.spectra()[1].lines[0].get_ydata(), diagnostics.spectra[1].values[: model.ranks[1]])
    assert_allclose(model.plot.scores()[0].images[0].get_array(), diagnostics.screen)
    _, ax = plt.subplots()
    assert model.plot.convergence(ax) == [ax]
    assert_allclose(ax.lines[0].get_ydata(), diagnostics.changes)


def test_trust_plots_match_diagnostics_and_dense_references(model):
    diagnostics = model.diagnostics
    share_ax, variance_ax, eof_ax, distance_ax = model.plot.trust(FIELDS)
    assert_allclose([bar.get_width() / 100 for bar in share_ax.patches], list(diagnostics.variance_shares.values()))
    ratios = (model.variance() / FIELDS.var("time", ddof=1)).to_dataarray().values.ravel()
    is_fitted = ~np.isnan(ratios)
    assert_allclose(variance_ax.lines[0].get_ydata(), ratios[is_fitted])
    assert_allclose(distance_ax.lines[0].get_ydata() * FITTED_CELL_COUNT, diagnostics.held_out_distances)
    assert f"{diagnostics.held_out_mean_distance:.2f}" in share_ax.figure.get_suptitle()

    rows = X.reshape(40, -1)[:, is_fitted]
    stds = rows.std(axis=0, ddof=1)
    covariance = model.to_dense().values.reshape(60, 60)[np.ix_(is_fitted, is_fitted)]
    sample_eigenvalues, sample_eigenvectors = np.linalg.eigh(np.corrcoef(rows.T))
    model_eigenvalues, model_eigenvectors = np.linalg.eigh(covariance / np.outer(stds, stds))
    heights = [bar.get_height() for bar in eof_ax.patches]
    assert_allclose(heights, [*sample_eigenvalues[:-4:-1], *model_eigenvalues[:-4:-1]], rtol=1e-4)
    cosines = np.linalg.norm(sample_eigenvectors[:, :-4:-1].T @ model_eigenvectors[:, -3:], axis=1)
    assert_allclose([float(text.get_text()) for text in eof_ax.texts], cosines, atol=0.006)


def test_sample_statistics_omit_outliers():
    data = X.copy()
    data[10] += 300 * np.random.default_rng(0).normal(size=X.shape[1:])
    model = tt.fit(data)
    assert model.diagnostics.outliers.tolist() == [10]
    _, variance_ax, _, distance_ax = model.plot.trust(data)
    assert_allclose(variance_ax.lines[0].get_xdata(), np.delete(data, 10, axis=0).var(axis=0, ddof=1).ravel())
    assert "1 outlier excluded: sample index 10" in distance_ax.get_title()


def test_outlier_text_separates_count_from_indices():
    assert format_outliers(np.arange(0)) == "No outliers excluded"
    assert format_outliers(np.array([3, 10])) == "2 outliers excluded: sample indices 3, 10"
    assert format_outliers(np.arange(5, 12)) == "7 outliers excluded: sample indices 5, 6, 7, 8, …"


@pytest.mark.parametrize(
    ("coverage", "mean_distance", "count_above", "expected_prefix", "expected_passed"),
    [
        (0.95, 1.0, 2, "Calibrated", True),
        (0.95, 1.0, 53, "Calibrated", True),
        (0.55, 1.0, 2, "Overconfident", False),
        (0.95, 3.0, 2, "Overconfident", False),
        (np.nan, 3.0, 2, "Overconfident", False),
        (0.95, 1.0, 94, "Overconfident", False),
        (1.0, 1.0, 0, "Underconfident", False),
        (0.95, 0.3, 0, "Underconfident", False),
    ],
)
def test_each_check_can_fail(coverage, mean_distance, count_above, expected_prefix, expected_passed):
    distances = HeldOutDistances(np.where(np.arange(100) < count_above, 1.3, 1.0), 0.8, 1.2)
    verdict = check_calibration(coverage, mean_distance, distances, gap_coverage=coverage)
    assert verdict.text.startswith(expected_prefix)
    assert verdict.passed is expected_passed
    assert f"{count_above}% of distances are above" in verdict.text
    assert "nan" not in verdict.text


def test_verdict_passes_gaussian_samples():
    samples = tt.simulate.kronecker(200, (3, 4, 5), seed=0).samples
    figure = tt.fit(samples).plot.trust()[0].figure
    assert figure.get_suptitle().startswith("Calibrated")


def test_verdict_fails_samples_from_few_clusters():
    noise = np.random.default_rng(0).normal(size=(60, 3, 4, 5))
    model = tt.fit(np.repeat(noise[:5], 12, axis=0) + 0.1 * noise)
    title = model.plot.trust()[0].figure.get_suptitle()
    assert title.startswith(f"Overconfident: 95% intervals cover {model.diagnostics.held_out_coverage:.0%} of")


def test_method_without_held_out_checks_gets_no_pass():
    figure = tt.fit(X, (2, 2), "hardtth").plot.trust()[0].figure
    assert figure.get_suptitle().startswith("Not checked")


def test_trust_keeps_existing_figure_title(model):
    figure, axes = plt.subplots(1, 2)
    figure.suptitle("January")
    model.plot.trust(ax=axes)
    assert figure.get_suptitle() == "January"


def test_trust_draws_for_loaded_model(tmp_path):
    tt.fit(X).save(tmp_path / "model.nc")
    axes = tt.load(tmp_path / "model.nc").plot.trust(X)
    assert all(ax.has_data() for ax in axes[:3])
    assert "held_out_distances" in axes[3].texts[0].get_text()
    assert "mean squared distance" in axes[0].figure.get_suptitle()


def test_rank_markers_are_at_best_score_and_current_ranks():
    screen = np.arange(12.0).reshape(3, 4)
    scores = {(3, 4): -1.0, (2, 6): -0.5, (7, 2): -2.0}
    _, (table_ax, profile_ax) = plt.subplots(1, 2)
    draw_table, draw_profiles = create_rank_plots(screen, scores, (7, 2))
    draw_table(table_ax)
    draw_profiles(profile_ax)
    markers = {line.get_marker(): line.get_xydata().tolist() for line in table_ax.lines}
    assert markers == {"*": [[6, 2]], "s": [[2, 7]]}
    assert table_ax.get_title() == "★ best of 3 scored: (2, 6), score -0.5000\n□ this fit: (7, 2), score -2.0000"
    assert (table_ax.get_xlim()[1], table_ax.get_ylim()[1]) == (6.5, 7.5)
    assert [line.get_xdata()[0] for line in profile_ax.lines if line.get_linestyle() == "--"] == [7, 2]
    assert profile_ax.get_xlim()[1] > 7


@pytest.mark.parametrize("count", [24, 60])
def test_tick_labels_include_the_point(count):
    names = [f"station {index}" for index in range(count)]
    data = xr.DataArray(X.reshape(40, 60)[:, :count], {"site": names}, ("time", "site"))
    (ax,) = data.ttcov.fit(("site",)).plot.correlation({"site": "station 7"})
    assert [label.get_text() for label in ax.get_xticklabels()] == (names if count == 24 else names[1::3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dims": ("lat", "lat")}, r"dims must be one or two of .* got \('lat', 'lat'\)"),
        ({"dims": "depth"}, "dims must be one or two of .* got 'depth'"),
        ({"point": {"depth": 1}}, "point names .*depth"),
        ({"point": ("t", 12.4)}, r"point must give a label for each .* got \('t', 12.4\)"),
        ({"point": ("t", 10.1, -20.7)}, "no data: variable = t, lat = 10.1, lon = -20.7"),
        ({"ax": []}, "ax must hold 1 axes for this plot, got 0"),
    ],
)
def test_error_message_names_parameter(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.plot.correlation(**arguments)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*make_unusual_labels(X), "array", "two modes"])
def test_every_plot_draws_for_any_labels(name):
    if name in ("array", "two modes"):
        data = X if name == "array" else X[:, 0]
        model = tt.fit(data)
    else:
        data = make_unusual_labels(X)[name]
        model = data.ttcov.fit(data.dims[1:])
    for method in ("trust", "spectra", "scores", "convergence", "factors", "correlation", "variance", "eofs"):
        options = {"data": data} if method == "trust" else {}
        axes = getattr(model.plot, method)(**options)
        axes[0].figure.set_layout_engine(None)  # It takes most of the time.
        axes[0].figure.canvas.draw()
        assert all(ax.has_data() for ax in axes), method
        plt.close(axes[0].figure)


def test_verdict_takes_in_large_gaps_and_warnings():
    assert check_calibration(0.95, 1.0).text.endswith("Large gaps are not checked.")
    assert check_calibration(0.95, 1.0).passed is None
    assert check_calibration(0.95, 1.0, gap_coverage=0.78).text.startswith("Overconfident")
    assert check_calibration(0.95, 1.0, has_interval_warning=True).text.startswith("Overconfident")


def test_drift_warning_fails_the_verdict():
    samples = make_smooth_fields(80, (3, 4, 5)) - 5
    samples[64:] *= 2.5
    title = tt.fit(samples, robust=False).plot.trust()[0].figure.get_suptitle()
    assert title.startswith("Overconfident")
    assert "a warning says" in title


def test_gap_coverage_of_gaussian_samples_is_nominal():
    samples = tt.simulate.kronecker(200, (3, 4, 5), seed=0).samples
    title = tt.fit(samples).plot.trust(samples)[0].figure.get_suptitle()
    assert int(re.search(r"(\d+)% of those in a gap", title)[1]) == pytest.approx(95, abs=2)


@pytest.mark.slow
def test_sample_eofs_do_not_count_gaps_as_zero():
    rng = np.random.default_rng(0)
    complete = rng.normal(size=(60, 1, 1)) + 0.4 * rng.normal(size=(60, 8, 9))
    data = add_gaps(complete, 0.35)
    eof_ax = tt.fit(data).plot.trust(data)[2]
    expected = np.linalg.eigvalsh(np.corrcoef(complete.reshape(60, -1).T))[-1]
    assert eof_ax.patches[0].get_height() == pytest.approx(expected, rel=0.07)


@pytest.mark.parametrize(
    ("longitudes", "first_edge"),
    [([-170, -160, 160, 170, 180], 155), ([0, 10, 20, 340, 350], -25), ([170, 180, -170, -160, -150], 165)],
)
def test_region_across_the_seam_is_one_map(longitudes, first_edge):
    data = xr.DataArray(X[:, 0], {"lat": range(4), "lon": longitudes}, ("time", "lat", "lon"))
    model = data.ttcov.fit(("lat", "lon"), method="kronecker")
    (ax,) = model.plot.variance()
    assert_allclose(ax.collections[0].get_coordinates()[0, :, 0], first_edge + 10 * np.arange(6))
    assert_allclose(get_map_values(ax), model.variance()[:, np.argsort((data.lon.values - first_edge) % 360)])
    assert ax.xaxis.get_major_formatter()(190) == "170°W"


def test_stations_across_the_seam_are_adjacent():
    coords = {"lat": ("site", [-17, -18, -16, -19]), "lon": ("site", [177, 179, -179, -178])}
    (ax,) = xr.DataArray(X[:, 0, :, 0], coords, ("time", "site")).ttcov.fit(("site",)).plot.variance()
    assert_allclose(ax.collections[0].get_offsets()[:, 0], [177, 179, 181, 182])


def test_no_cell_is_stretched_over_a_hole():
    data = xr.DataArray(X[:, 0], {"y": range(4), "x": [0, 1, 2, 9, 10]}, ("time", "y", "x"))
    (ax,) = data.ttcov.fit(("y", "x"), method="kronecker").plot.variance()
    assert_allclose(ax.collections[0].get_coordinates()[0, :, 0], [-0.5, 0.5, 1.5, 2.5, 8.5, 9.5, 10.5])
    assert list(np.isnan(get_map_values(ax)[0])) == [False] * 3 + [True] + [False] * 2


@pytest.mark.parametrize(
    "pattern", ["Air quality monitoring station {}", "Air quality monitoring {} (urban background site)"]
)
def test_long_labels_show_what_distinguishes_them(pattern):
    names = ["Dongsi", "Tiantan", "Wanliu", "Shunyi"]
    data = xr.DataArray(X[:, 0, :, 0], {"site": [pattern.format(name) for name in names]}, ("time", "site"))
    (ax,) = data.ttcov.fit(("site",)).plot.variance()
    for name, label in zip(names, ax.get_xticklabels(), strict=True):
        assert name in label.get_text()
        assert len(label.get_text()) <= 25
