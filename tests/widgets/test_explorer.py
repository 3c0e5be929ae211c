"""The explorer, driven through its public controls without a browser."""

import base64
import gc
import io
import threading
import weakref

import IPython.display
import ipywidgets
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from comm.base_comm import BaseComm
from examples import DIMS, add_gaps, make_complex_fields, make_data_array, make_dataset, make_smooth_fields
from numpy.testing import assert_allclose
from ttcov_nb.widgets.gallery import create_figure, encode_png
from ttcov_nb.widgets.panels import PANELS

import ttcov_nb as tt
from ttcov_nb.estimation.options import METHODS
from ttcov_nb.fitter import Fitter
from ttcov_nb.plot.style import ColorScale, add_colorbar

X = make_smooth_fields(40, (3, 4, 5))
FIELDS = make_dataset(np.where(np.arange(20).reshape(4, 5) < 3, np.nan, X))
FITTED_CELL_COUNT = 51


@pytest.fixture
def explorer():
    widget = FIELDS.ttcov.explore(DIMS, "time")
    yield widget
    widget.close()


@pytest.fixture
def calls(monkeypatch):
    """The names of the expensive library calls made so far."""
    names = []

    def record_calls(name, function):
        def wrapper(*args, **kwargs):
            names.append(name)
            return function(*args, **kwargs)

        return wrapper

    for owner, name in ((Fitter, "fit"), (tt.Model, "sampling_error"), (tt.Model, "eofs")):
        monkeypatch.setattr(owner, name, record_calls(name, getattr(owner, name)))
    get_distances = record_calls("held_out_distances", tt.Diagnostics.held_out_distances.__get__)
    monkeypatch.setattr(tt.Diagnostics, "held_out_distances", property(get_distances))
    return names


def assert_code_reproduces_model(explorer, **variables):
    xr.testing.assert_identical(eval(explorer.code, globals() | variables).to_dense(), explorer.model.to_dense())


def open_panel(explorer, name):
    """Select a panel, and return its axes."""
    explorer.tabs.selected_index = PANELS.index(name)
    return explorer.galleries[name].axes


def find_empty_axes(explorer):
    """Find the panel and index of each image that shows a message instead of data."""
    return [
        (name, index) for name in PANELS for index, ax in enumerate(open_panel(explorer, name)) if not ax.has_data()
    ]


def click_map(explorer, x, y, index=0):
    """Click a correlation map at data coordinates (x, y)."""
    ax = open_panel(explorer, "Correlation")[index]
    to_figure_fractions = ax.transData + ax.figure.transFigure.inverted()
    explorer.galleries["Correlation"].click(index, *to_figure_fractions.transform((x, y)))


def get_point(explorer):
    return tuple(dropdown.value for dropdown in explorer.point_dropdowns.values())


def get_slider_ranks(explorer):
    return explorer.j_slider.value, explorer.k_slider.value


def patch_to_raise(monkeypatch, owner, name, error):
    def raise_error(*args, **kwargs):
        raise error

    monkeypatch.setattr(owner, name, raise_error)


def test_opens_on_automatic_ranks_and_verdict(explorer):
    expected = FIELDS.ttcov.fit(DIMS)
    assert explorer.ranks == expected.ranks == get_slider_ranks(explorer)
    xr.testing.assert_identical(explorer.model.to_dense(), expected.to_dense())
    assert_code_reproduces_model(explorer)
    image_counts = {name: len(gallery.images) for name, gallery in explorer.galleries.items()}
    assert image_counts == dict.fromkeys(PANELS, 0) | {"Trust": 3}
    first_paragraph = explorer.panel_labels["Trust"].value.split("</div>")[0]
    assert f"{expected.diagnostics.held_out_mean_distance:.2f} (expected 1)" in first_paragraph


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"method": "hardtth", "ranks": (2, 2)}], ids=["default", "hardtth"])
def test_changing_panel_or_point_recomputes_nothing(calls, options):
    explorer = FIELDS.ttcov.explore(DIMS, "time", **options)
    assert calls == ["fit", "eofs", "eofs"]
    calls.clear()
    for name in PANELS:
        open_panel(explorer, name)
        assert "ttcov-error" not in explorer.panel_labels[name].value
    open_panel(explorer, "EOFs")
    explorer.point_dropdowns["variable"].value = 1
    click_map(explorer, -16.3, 17.0)
    assert get_point(explorer) == (1, 3, 4)
    assert calls == []


@pytest.mark.slow
def test_refits_wait_for_cross_check(explorer, calls):
    explorer.ranks = (3, 2)
    assert calls == ["fit", "eofs", "eofs"]
    assert "Cross-check" in explorer.panel_labels["Trust"].value
    explorer.cross_check_button.click()
    assert explorer.cross_check_button.disabled
    assert "above the 95% band" in explorer.panel_labels["Trust"].value
    assert "in a gap over 30% of the grid" in explorer.panel_labels["Trust"].value
    drawn = explorer.galleries["Trust"].axes[3].lines[0].get_ydata()
    assert_allclose(drawn * FITTED_CELL_COUNT, FIELDS.ttcov.fit(DIMS, ranks=(3, 2)).diagnostics.held_out_distances)

    summary = explorer.panel_labels["Summary"]
    open_panel(explorer, "Summary")
    assert "sampling_error" not in calls
    assert f"{explorer.model.diagnostics.score:.4f}" in summary.value
    explorer.cross_check_button.click()
    assert f"{explorer.model.sampling_error(FIELDS):.0%} in the Frobenius norm" in summary.value
    explorer.ranks = (2, 2)
    assert "(2, 2)" in summary.value
    assert "Frobenius" not in summary.value
    assert not explorer.cross_check_button.disabled


def test_code_names_only_variables_bound_to_the_data():
    other = make_data_array(2 * X)
    data = make_data_array(X)
    assert data.ttcov.explore(DIMS, method="kronecker").code.startswith("data.ttcov.fit(")
    code = other[:30].ttcov.explore(DIMS, method="kronecker", groups=np.arange(30) // 3).code
    assert code.startswith("YOUR_DATA.ttcov.fit(")
    assert "groups=YOUR_GROUPS" in code
    notebook = {"da": other, "DIMS": DIMS}
    exec("explorer = da.ttcov.explore(DIMS, method='kronecker'); before = explorer.code; da = 2 * da", notebook)
    assert notebook["before"].startswith("da.")
    assert notebook["explorer"].code.startswith("YOUR_DATA.")


@pytest.mark.slow
def test_every_control_matches_fit(explorer):
    best_score = explorer.model.diagnostics.score
    open_panel(explorer, "Summary")  # It draws nothing.
    explorer.ranks = (2, 22)
    assert explorer.model.ranks == (2, 22) == get_slider_ranks(explorer)
    assert explorer.k_slider.max == 25
    explorer.k_slider.value = 3
    explorer.iteration_slider.value = 2
    assert "ranks=(2, 3), method='regularized', n_iter=2" in explorer.code
    for method in METHODS[::-1]:
        explorer.method_dropdown.value = method
        assert explorer.model.diagnostics.method == method
        assert explorer.model.ranks == get_slider_ranks(explorer)
        assert not (explorer.j_slider.disabled and "lower" in explorer.warning_label.value)
        assert_code_reproduces_model(explorer)
    explorer.best_ranks_button.click()
    assert explorer.model.diagnostics.score >= best_score
    explorer.k_slider.value = 19
    explorer.middle_mode_dropdown.value = 2
    explorer.k_slider.value = 16
    assert explorer.model.to_dense().dims[:3] == ("variable", "lon", "lat")
    assert explorer.status_label.value == ""
    assert_code_reproduces_model(explorer)
    with pytest.raises(ValueError, match="ranks"):
        explorer.ranks = (100, 1)


def test_prls_leaves_no_trace_on_sliders():
    data = make_data_array(make_smooth_fields(40, (7, 2, 7)))
    explorer = data.ttcov.explore(DIMS, method="prls", ranks=(2, 3), penalty=1e-9)
    assert min(get_slider_ranks(explorer)) > 20
    explorer.method_dropdown.value = "hardtth"
    assert get_slider_ranks(explorer) == (2, 3)
    assert (explorer.j_slider.max, explorer.k_slider.max) == (20, 20)


def test_each_paper_method_has_its_own_score():
    samples = tt.simulate.tensor_train(200, (5, 4, 5), (2, 3), seed=0).samples
    methods = ("hardtth", "tt_hosvd", "tucker", "tucker_hooi")
    assert len({tt.fit(samples, method=method).diagnostics.score for method in methods}) == 4


@pytest.mark.slow
def test_star_marks_best_score_among_fits(explorer):
    scores = dict(explorer.model.diagnostics.scores)
    for ranks in ((1, 1), (3, 5), (7, 14)):
        explorer.ranks = ranks
        scores[ranks] = explorer.model.diagnostics.score
    ax = open_panel(explorer, "Ranks")[0]
    best_ranks = max(scores, key=scores.get)
    assert [line.get_xydata().tolist() for line in ax.lines] == [[list(best_ranks[::-1])], [[14, 7]]]
    assert f"{best_ranks}, score {scores[best_ranks]:.4f}\n" in ax.get_title()
    assert ax.get_title().endswith(f"(7, 14), score {scores[7, 14]:.4f}")
    assert "Move J and K" in explorer.panel_labels["Ranks"].value
    explorer.best_ranks_button.click()
    assert explorer.ranks == best_ranks


def test_rank_hint_matches_method():
    explorer = FIELDS.ttcov.explore(DIMS, method="hardtth", ranks=(2, 2))
    hint = explorer.panel_labels["Ranks"]
    assert open_panel(explorer, "Ranks") == []
    assert "Press Best ranks" in hint.value
    explorer.best_ranks_button.click()
    best_ranks = explorer.ranks
    explorer.ranks = (9, 1)
    title = explorer.galleries["Ranks"].axes[0].get_title()
    assert f"{best_ranks}, score" in title
    assert "(9, 1), not scored" in title
    assert "scores only the pair that Best ranks selects" in hint.value
    explorer.method_dropdown.value = "kronecker"
    assert "takes no ranks" in hint.value
    assert explorer.galleries["Ranks"].images == []


@pytest.mark.slow
def test_click_selects_cell_on_uneven_and_descending_axes():
    data = make_data_array(X).assign_coords(lat=[80.0, 20.0, 10.0, 0.0], lon=[0.0, 1.0, 2.0, 10.0, 40.0])
    explorer = data.ttcov.explore(DIMS, method="kronecker")
    for x, y, expected in ((26, 51, (0, 0, 4)), (24, 49, (0, 1, 3)), (-0.4, -4, (0, 3, 0))):
        click_map(explorer, x, y, index=1)
        assert get_point(explorer) == expected
    click_map(explorer, 60, 50)  # on the color bar
    assert get_point(explorer) == (0, 3, 0)

    explorer.map_dropdowns[0].value = 0
    assert open_panel(explorer, "Correlation")[0].get_ylabel() == "variable"
    click_map(explorer, 10, 2)
    assert get_point(explorer) == (2, 3, 3)
    explorer.map_dropdowns[0].value = 2
    click_map(explorer, 2.2, 0.9)
    assert get_point(explorer) == (2, 3, 2)


def test_masked_cell_keeps_both_maps(explorer):
    gallery = explorer.galleries["Correlation"]
    label = explorer.panel_labels["Correlation"]
    click_map(explorer, -20.7, 12.4)
    images = gallery.images
    assert len(images) == 2

    click_map(explorer, -19.6, 10.1)
    assert "variable = t, lat = 10.1, lon = -19.6 has no data" in label.value
    assert get_point(explorer) == (0, 1, 0)
    assert gallery.images == images

    explorer.point_dropdowns["lat"].value = 0
    assert "lat = 10.1, lon = -20.7 has no data" in label.value
    assert gallery.images == images

    explorer.point_dropdowns["lon"].value = 4
    assert "no data" not in label.value
    assert gallery.images != images
    assert gallery.axes[1].get_title().startswith("Model, with × at 10.1, -16.3")


def test_stations_are_drawn_and_clicked_as_points():
    random = np.random.default_rng(0)
    coords = {"lat": ("site", random.uniform(40, 50, 60)), "lon": ("site", random.uniform(0, 9, 60))}
    data = xr.DataArray(X.reshape(40, 60), coords, ("time", "site"))
    explorer = data.ttcov.explore(("site",))
    ax = open_panel(explorer, "Correlation")[1]
    assert_allclose(ax.collections[0].get_offsets(), np.column_stack([data.lon, data.lat]))
    for site in (3, 41):
        click_map(explorer, data.lon.item(site), data.lat.item(site))
        assert get_point(explorer) == (site,)


@pytest.mark.slow
def test_sample_statistics_use_fit_options_and_omit_outliers():
    classes = np.arange(40) % 2
    values = X + 3 * classes[:, None, None, None]
    values[10] += 300 * np.random.default_rng(0).normal(size=X.shape[1:])
    explorer = make_data_array(values).ttcov.explore(DIMS, classes=classes)
    assert "1 outlier excluded: sample index 10" in explorer.panel_labels["Trust"].value
    class_samples = (np.delete(values[::2, 0], 5, axis=0), values[1::2, 0])
    pooled_variance = sum(len(samples) * samples.var(axis=0) for samples in class_samples) / 37
    assert_allclose(open_panel(explorer, "Variance")[0].collections[0].get_array(), pooled_variance)

    weights = np.arange(40.0)
    explorer = make_data_array(values).ttcov.explore(DIMS, method="kronecker", sample_weight=weights)
    expected = np.cov(values[:, 0].reshape(40, -1).T, aweights=weights).diagonal()
    assert_allclose(open_panel(explorer, "Variance")[0].collections[0].get_array().ravel(), expected)


def test_indefinite_fit_is_reported_and_keeps_sample_map():
    scales = np.exp(3 * np.random.default_rng(1).normal(size=(3, 4, 5)))
    noise = scales * np.random.default_rng(0).normal(size=(3, 3, 4, 5))
    explorer = make_data_array(noise).ttcov.explore(DIMS, method="hardtth", ranks=(2, 2))
    assert explorer.model.variance().min() < 0
    assert "Not a valid covariance" in explorer.panel_labels["Trust"].value
    assert [ax.has_data() for ax in open_panel(explorer, "Correlation")] == [True, False]
    open_panel(explorer, "Summary")
    explorer.cross_check_button.click()
    summary = explorer.panel_labels["Summary"].value
    assert f">{explorer.model.diagnostics.smallest_eigenvalue:.3g}</td>" in summary
    assert ">positive definite</th>" in summary


@pytest.mark.slow
def test_complex_data_shows_magnitude_and_phase():
    explorer = make_data_array(make_complex_fields(30, (2, 4, 5))).ttcov.explore(DIMS)
    assert [len(open_panel(explorer, name)) for name in PANELS] == [3, 2, 2, 1, 6, 4, 2, 6, 0]
    assert all(ax.has_data() for gallery in explorer.galleries.values() for ax in gallery.axes)
    click_map(explorer, -18.5, 12.4, index=3)
    magnitude, phase = (ax.collections[0].get_array() for ax in explorer.galleries["Correlation"].axes[2:])
    expected = explorer.model.correlation_with({"variable": "t", "lat": 12.4, "lon": -18.5})[0]
    assert_allclose(magnitude * np.exp(1j * np.deg2rad(phase)), expected)


@pytest.mark.slow
def test_labels_are_not_parsed_as_markup():
    data = make_data_array(X).rename(lat="<b>$x_$", lon='it\'s "x"').assign_coords(variable=["<i>", r"$\oops$", "'"])
    explorer = data.ttcov.explore(("<b>$x_$", "variable", 'it\'s "x"'), method="hardtth")
    explorer.map_dropdowns[0].value = 1
    assert find_empty_axes(explorer) == []
    assert [name for name in PANELS if not explorer.galleries[name].images] == ["Summary"]
    for label in (explorer.code_label, explorer.panel_labels["Summary"]):
        assert "&lt;b&gt;" in label.value
        assert "<b>$" not in label.value
    assert_code_reproduces_model(explorer, data=data)


@pytest.mark.parametrize("limit", [1, 0.03, 0.006, 4e4, 3e6])
def test_colorbar_label_is_inside_image(limit):
    figure = create_figure(lambda ax: add_colorbar(ax, ColorScale("RdBu_r", -limit, limit, "loading")))
    encode_png(figure)
    assert figure.axes[0].child_axes[0].yaxis.label.get_window_extent().x1 < figure.bbox.x1


def test_axis_label_is_inside_image_beside_long_tick_labels():
    data = make_data_array(X).assign_coords(lat=["Wanshouxigong", "Nongzhanguan", "Dongsi", "Changping"])
    ax = open_panel(data.ttcov.explore(DIMS, method="kronecker"), "Variance")[0]
    assert ax.get_ylabel() == "lat"
    assert ax.yaxis.label.get_window_extent().x0 > 2


def test_image_covers_whole_figure_despite_savefig_settings(explorer):
    """Clicks are converted as fractions of the whole figure."""
    with plt.rc_context({"savefig.bbox": "tight", "savefig.dpi": 300}):
        open_panel(explorer, "Correlation")
    image = plt.imread(io.BytesIO(explorer.galleries["Correlation"].images[0]))
    assert image.shape[:2] == (330, 430)


def test_only_calling_thread_updates_widgets(explorer, monkeypatch):
    threads = set()
    monkeypatch.setattr(BaseComm, "send", lambda *_, **__: threads.add(threading.current_thread()))
    explorer.ranks = (1, 2)
    open_panel(explorer, "Summary")
    assert threads == {threading.current_thread()}


def test_failed_fit_keeps_previous_model(explorer, monkeypatch):
    previous_model = explorer.model
    with monkeypatch.context() as patch:
        patch_to_raise(patch, Fitter, "fit", MemoryError("too <large>"))
        explorer.k_slider.value = 17
    assert explorer.model is previous_model
    assert get_slider_ranks(explorer) == previous_model.ranks
    assert "too &lt;large&gt;" in explorer.status_label.value
    explorer.ranks = (2, 1)
    assert explorer.ranks == (2, 1)
    assert explorer.status_label.value == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("control_name", "value"), [("k_slider", 17), ("method_dropdown", "hardtth"), ("middle_mode_dropdown", 0)]
)
def test_interrupted_fit_restores_controls(explorer, monkeypatch, control_name, value):
    control = getattr(explorer, control_name)
    previous_value = control.value
    previous_code = explorer.code
    with monkeypatch.context() as patch:
        patch_to_raise(patch, Fitter, "fit", KeyboardInterrupt())
        with pytest.raises(KeyboardInterrupt):
            control.value = value
    assert control.value == previous_value
    assert explorer.code == previous_code
    assert "Stopped" in explorer.status_label.value
    control.value = value
    assert explorer.code != previous_code
    assert_code_reproduces_model(explorer)


def test_interrupted_drawing_removes_images_of_previous_fit(explorer, monkeypatch):
    patch_to_raise(monkeypatch, tt.Model, "eofs", KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        explorer.ranks = (1, 2)
    assert explorer.ranks == get_slider_ranks(explorer) == (1, 2)
    assert explorer.galleries["Trust"].images == []
    assert "Stopped" in explorer.status_label.value


@pytest.mark.slow
def test_fits_share_cache_and_close_frees_it(monkeypatch):
    class Marker:
        """An entry of the cache that can be weakly referenced."""

    references = []
    fit = Fitter.fit

    def fit_and_mark_cache(self, ranks, method, n_iter, penalty, progress, cache):
        references.append(weakref.ref(cache.setdefault("marker", Marker())))
        return fit(self, ranks, method, n_iter, penalty, progress, cache)

    monkeypatch.setattr(Fitter, "fit", fit_and_mark_cache)
    explorer = FIELDS.ttcov.explore(DIMS)
    explorer.ranks = (1, 2)
    assert references[0]() is references[1]() is not None
    explorer.close()
    gc.collect()
    assert references[0]() is None
    assert explorer.model.variance().t.shape == (4, 5)
    assert "ranks=(1, 2)" in explorer.code
    with pytest.raises(RuntimeError, match="closed"):
        explorer.ranks = (2, 2)


@pytest.mark.slow
def test_fill_panel_fills_once_and_follows_the_time_and_the_click(monkeypatch):
    data = make_data_array(add_gaps(X, 0.2))
    expected = data.ttcov.fill(DIMS, "time")
    explorer = data.ttcov.explore(DIMS, "time")
    gallery = explorer.galleries["Fill"]
    explorer.tabs.selected_index = explorer.tabs.titles.index("Fill")
    with monkeypatch.context() as patch:
        patch_to_raise(patch, tt.FillResult, "__init__", AssertionError("filled again"))
        explorer.time_slider.value = 9
        to_figure_fractions = gallery.axes[1].transData + gallery.axes[1].figure.transFigure.inverted()
        gallery.click(1, *to_figure_fractions.transform((-16.3, 17.0)))

    for ax, field in zip(gallery.axes, (data, expected.filled, expected.std)):
        assert_allclose(ax.collections[0].get_array().filled(np.nan), field[9, 0])
    assert_allclose(gallery.axes[3].lines[0].get_ydata(), expected.filled[:, 0, 3, 4])
    assert "data.ttcov.fill(dims=" in explorer.code_label.value
    explorer.validate_button.click()
    assert f"{expected.validate().rms_error.iloc[0]:.3g}" in explorer.panel_labels["Fill"].value


def test_typed_rank_is_used_or_refused_with_its_cause(explorer):
    explorer.ranks = (1, 1)
    explorer.k_input.value = 23
    assert explorer.ranks == get_slider_ranks(explorer) == (1, 23)
    explorer.k_input.value = 26
    assert explorer.k_input.value == 23
    assert "at most (9, 25)" in explorer.status_label.value


def test_only_a_search_that_ends_at_its_limit_says_so(explorer):
    explorer.best_ranks_button.click()
    assert explorer.ranks[1] == 12
    assert "ended at its limit, ranks (9, 12)" in explorer.status_label.value
    separable = make_data_array(tt.simulate.kronecker(300, (3, 4, 5), seed=0).samples).ttcov.explore(DIMS)
    separable.best_ranks_button.click()
    assert separable.status_label.value == ""


def test_picture_is_saved_at_print_resolution(explorer, tmp_path):
    explorer.galleries["Trust"].save(tmp_path / "trust.png", 1)
    assert plt.imread(tmp_path / "trust.png").shape[1] > 1200


def test_static_copy_follows_the_panel(explorer, monkeypatch):
    bundles = []
    handle = IPython.display.DisplayHandle()
    monkeypatch.setattr(IPython.display, "display", lambda bundle, **_: bundles.append(bundle) or handle)
    monkeypatch.setattr(handle, "update", lambda bundle, **_: bundles.append(bundle))
    explorer._ipython_display_()
    open_panel(explorer, "Variance")
    assert "<b>Trust</b>" in bundles[1]["text/html"]
    assert base64.b64encode(explorer.galleries["Variance"].images[1]).decode() in bundles[-1]["text/html"]
    assert not any("children=" in bundle["text/plain"] for bundle in bundles)


@pytest.mark.parametrize("data", [make_data_array(add_gaps(X, 0.1)), make_data_array(X)[:, 0, 0]])
def test_close_closes_every_widget(data, monkeypatch):
    created = []
    monkeypatch.setattr(ipywidgets.Widget, "_widget_construction_callback", created.append)
    data.ttcov.explore(data.dims[1:], method="kronecker").close()
    assert len(created) > 50
    assert [widget for widget in created if widget.comm is not None] == []


def test_three_samples_offer_nothing_that_needs_held_out_ones():
    explorer = make_data_array(X[:3]).ttcov.explore(DIMS)
    assert "prls" not in explorer.method_dropdown.options
    assert explorer.cross_check_button.disabled
    assert "Cross-check" not in explorer.panel_labels["Trust"].value


def test_stations_with_a_second_dim_are_mapped_against_their_coordinates():
    coords = {"lat": ("site", np.arange(20.0)), "lon": ("site", np.arange(20.0) % 7)}
    data = xr.DataArray(X.reshape(40, 3, 20), coords, ("time", "pollutant", "site"))
    explorer = data.ttcov.explore(("pollutant", "site"), method="kronecker")
    assert [dropdown.label for dropdown in explorer.map_dropdowns] == ["site", "its coordinates"]
