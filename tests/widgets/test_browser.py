"""The explorer in JupyterLab and Notebook 7, driven with a real pointer."""

import base64
import io

import matplotlib.image
import numpy as np
import pytest
from jupyter import CHROMIUM, TIMEOUT_SECONDS, open_notebook, run_cell, run_command, wait_until_idle
from playwright.sync_api import expect

pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")]
expect.set_options(timeout=1000 * TIMEOUT_SECONDS)

MARKUP_CELL = """
import ttcov_nb as tt, xarray as xr
data = xr.DataArray(tt.simulate.tensor_train(500, (4, 5, 6), (2, 3), seed=0).samples, dims=("t", "<b>a", "$b_$", "c"))
explorer = data.ttcov.explore(data.dims[1:], method="hardtth", ranks=(2, 3))
explorer
"""
MAP_CELL = """
import numpy as np, ttcov_nb, xarray as xr
values = np.random.default_rng(0).normal(size=(20, {shape[0]}, {shape[1]}))
values[:, 8:12, 2:5] = np.nan
data = xr.DataArray(values, {{"y": np.arange({shape[0]}), "x": np.arange({shape[1]})}}, ("time", "y", "x"))
data.ttcov.explore(("y", "x"), method="kronecker")
"""
# The first fit lasts long enough to show a progress bar, and one at ranks (9, 3) lasts until it is interrupted.
SLOW_FIT_CELL = """
import time
from ttcov_nb.fitter import Fitter
from ttcov_nb.runtime.progress import report_progress, show_progress
fit = Fitter.fit

def fit_slowly(self, ranks, method, n_iter, penalty, progress, cache):
    with show_progress(progress, delay_seconds=0):
        report_progress("Waiting", 0.5)
        while ranks == (9, 3):
            time.sleep(0.05)
        return fit(self, ranks, method, n_iter, penalty, progress, cache)

Fitter.fit = fit_slowly
"""


def wait_for_widget_text(page, text):
    """The hidden static copy of a panel repeats its text, so only the live widget is searched."""
    page.locator(".ttcov").get_by_text(text).wait_for()


def open_correlation_panel(page):
    """Select the Correlation panel of the last explorer, and return a locator of its two maps."""
    explorer = page.locator(".ttcov").last
    explorer.locator(".lm-TabBar-tab", has_text="Correlation").click()
    images = explorer.locator(".ttcov-clickable img")
    expect(images).to_have_count(2)
    return images


def drag_one_step(page, handle):
    step_count = float(handle.get_attribute("aria-valuemax")) - float(handle.get_attribute("aria-valuemin"))
    track_width = handle.evaluate("handle => handle.closest('.noUi-base').clientWidth")
    box = handle.bounding_box()
    x = box["x"] + box["width"] / 2
    y = box["y"] + box["height"] / 2
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + track_width / step_count, y)
    page.mouse.up()


def enter_rank(page, index, rank):
    text_box = page.locator(".ttcov input[type=number]").nth(index)
    text_box.fill(str(rank))
    text_box.press("Enter")


def find_plot_frame(image):
    """Find the (left, right, bottom, top) of a map's black frame in an image's pixels, as fractions of its size."""
    encoded_png = image.evaluate("async image => (await (await fetch(image.src)).bytes()).toBase64()")
    is_black = matplotlib.image.imread(io.BytesIO(base64.b64decode(encoded_png)))[..., :3].max(axis=2) < 0.1
    height, width = is_black.shape
    left, right = np.flatnonzero(is_black.mean(axis=0) > 0.5)[:2] + 0.5  # The color bar's edges follow.
    top, bottom = np.flatnonzero(is_black.mean(axis=1) > 0.5) + 0.5
    return left / width, right / width, bottom / height, top / height


def click_cell(page, image, shape, cell):
    """Click the center of the cell (row, column) of a map whose rows ascend from the bottom."""
    left, right, bottom, top = find_plot_frame(image)
    x = left + (right - left) * (cell[1] + 0.5) / shape[1]
    y = bottom + (top - bottom) * (cell[0] + 0.5) / shape[0]
    image.scroll_into_view_if_needed()
    box = image.bounding_box()
    page.mouse.click(box["x"] + x * box["width"], box["y"] + y * box["height"])


def assert_click_selects_cell(page, image, shape, cell):
    previous_source = image.get_attribute("src")
    click_cell(page, image, shape, cell)
    expect(image).not_to_have_attribute("src", previous_source)
    dropdowns = page.locator(".ttcov").last.locator(".widget-tab-contents select:visible")
    *_, row, column, _, _ = dropdowns.evaluate_all("dropdowns => dropdowns.map(dropdown => dropdown.value)")
    assert (int(row), int(column)) == cell


def test_click_selects_center_and_corners(tmp_path):
    shapes = [(73, 12), (32, 64)]
    with open_notebook(tmp_path, [MAP_CELL.format(shape=shape) for shape in shapes]) as page:
        for index, shape in enumerate(shapes):
            run_cell(page, index)
            expect(page.locator(".ttcov")).to_have_count(index + 1)
            images = open_correlation_panel(page)
            corners = [(row, column) for row in (0, shape[0] - 1) for column in (0, shape[1] - 1)]
            center = (shape[0] // 2, shape[1] // 2)
            for count, cell in enumerate([*corners, center]):
                assert_click_selects_cell(page, images.nth(count % 2), shape, cell)

        click_cell(page, images.first, shape, (9, 3))
        wait_for_widget_text(page, "The cell at y = 9, x = 3 has no data")
        assert images.count() == 2

        page.add_style_tag(content=".ttcov { max-width: 350px !important }")
        assert images.first.bounding_box()["width"] < 350
        assert_click_selects_cell(page, images.first, shape, (31, 63))


@pytest.mark.parametrize("program", ["jupyterlab", "notebook"])
def test_controls_refit_and_layout_adapts_to_narrow_window(program, tmp_path):
    with open_notebook(tmp_path, [MARKUP_CELL, "print('model has', explorer.model.ranks)"], program) as page:
        run_cell(page, 0)
        images = open_correlation_panel(page)
        for name in ("<b>a", "$b_$"):
            expect(page.locator(".ttcov .widget-html-content:visible").get_by_text(name, exact=True)).to_have_count(1)
        previous_source = images.last.get_attribute("src")

        drag_one_step(page, page.locator(".noUi-handle").first)
        wait_for_widget_text(page, "data.ttcov.fit(dims=('<b>a', '$b_$', 'c'), ranks=(3, 3)")
        expect(images.last).not_to_have_attribute("src", previous_source)
        assert_click_selects_cell(page, images.first, (5, 6), (4, 0))
        run_cell(page, 1)
        page.get_by_text("model has (3, 3)").wait_for()

        enter_rank(page, 1, 4)
        wait_for_widget_text(page, "ranks=(3, 4)")
        if program == "jupyterlab":  # Notebook 7 handles the arrow keys as shortcuts before a slider receives them.
            page.locator(".noUi-handle").first.press("ArrowRight")
            wait_for_widget_text(page, "ranks=(4, 4)")

        page.set_viewport_size({"width": 700, "height": 1900})
        page.wait_for_function(
            "([first, second]) => second.getBoundingClientRect().top >= first.getBoundingClientRect().bottom",
            arg=images.element_handles(),
        )
        labels = page.locator(".ttcov .lm-TabBar-tabLabel")
        assert labels.evaluate_all("labels => labels.map(x => x.scrollWidth <= x.clientWidth)") == [True] * 9


def test_explorer_survives_interrupt_and_reload(tmp_path):
    with open_notebook(tmp_path, [SLOW_FIT_CELL, MARKUP_CELL]) as page:
        run_cell(page, 0)
        run_cell(page, 1)
        enter_rank(page, 0, 9)
        page.get_by_text("working…").wait_for()
        run_command(page, "notebook:interrupt-kernel")
        wait_for_widget_text(page, "Stopped.")
        expect(page.locator(".ttcov input[type=number]").first).to_have_value("2")
        assert page.get_by_text("working…").count() == 0

        page.evaluate("async () => { await window.jupyterapp.shell.currentWidget.context.save() }")
        page.reload()
        wait_until_idle(page)
        expect(page.locator(".ttcov img:visible")).to_have_count(3)
        assert page.get_by_text("Error displaying widget").count() == 0
        assert page.locator(".jp-OutputArea").get_by_text("Waiting").count() == 0
        enter_rank(page, 0, 4)
        wait_for_widget_text(page, "ranks=(4, 3)")


def test_picture_downloads_and_stays_in_a_notebook_without_its_kernel(tmp_path):
    with open_notebook(tmp_path, [MARKUP_CELL]) as page:
        run_cell(page, 0)
        open_correlation_panel(page)
        static_images = page.locator("[class^=ttcov-snapshot] img:visible")
        expect(static_images).to_have_count(0)
        with page.expect_download() as download:
            page.locator(".ttcov button:visible", has_text="Save").last.click()
        assert matplotlib.image.imread(download.value.path(), "png").shape[1] > 1200

        page.evaluate("async () => { await window.jupyterapp.shell.currentWidget.context.save() }")
        page.evaluate("async () => { await window.jupyterapp.shell.currentWidget.sessionContext.restartKernel() }")
        page.reload()
        expect(static_images).to_have_count(2)
        assert page.get_by_text("children=").count() == 0
