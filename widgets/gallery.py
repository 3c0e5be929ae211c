"""A widget that shows drawings as PNG images, saves them, and reports clicks on them."""

from base64 import b64encode
from collections.abc import Callable, Sequence
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import TightLayoutEngine

from ttcov_nb.plot.style import AXES_SIZE_INCHES, Drawing
from ttcov_nb.runtime import Array

DPI = 100
PRINT_DPI = 300


def create_figure(drawing: Drawing) -> Figure:
    """Create a figure of one drawing, which is white in any notebook theme."""
    figure = Figure(figsize=AXES_SIZE_INCHES, dpi=DPI, facecolor="white")
    FigureCanvasAgg(figure)
    drawing(figure.add_subplot())
    # With a layout engine set on the figure, `savefig` would draw it twice.
    TightLayoutEngine(pad=0.5).execute(figure)
    return figure


def encode_png(figure: Figure) -> bytes:
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=DPI, bbox_inches=figure.bbox_inches, pil_kwargs={"compress_level": 1})
    return buffer.getvalue()


class Gallery(anywidget.AnyWidget):
    """Images of drawings.

    Attributes
    ----------
    axes : list of Axes
        The axes of each image, on a figure of their own.
    images : list of bytes
        Those figures in PNG format.
    """

    _esm = Path(__file__).with_name("gallery.js")
    _css = Path(__file__).with_name("explorer.css")
    images = traitlets.List(traitlets.Bytes()).tag(sync=True)

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self.axes: list[Axes] = []
        self._drawings: Sequence[Drawing] = []
        self._click_callback: Callable[[Axes, Array], None] | None = None
        self.on_msg(self._handle_message)

    def show(self, drawings: Sequence[Drawing]) -> None:
        """Replace the images, unless they already show these drawings."""
        if drawings == self._drawings:
            return
        figures = [create_figure(drawing) for drawing in drawings]
        self.images = [encode_png(figure) for figure in figures]
        self.axes = [figure.axes[0] for figure in figures]
        self._drawings = drawings

    def save(self, path: str | PathLike[str] | BytesIO, index: int = 0) -> None:
        """Write image ``index`` at 300 dots per inch, in the format of the file's extension, such as .png or .pdf."""
        create_figure(self._drawings[index]).savefig(path, dpi=PRINT_DPI, bbox_inches="tight")

    def format_images(self) -> str:
        """The images as static HTML."""
        return "".join(f'<img src="data:image/png;base64,{b64encode(image).decode()}">' for image in self.images)

    def on_click(self, callback: Callable[[Axes, Array], None]) -> None:
        """Call ``callback(ax, pixel)`` for each click inside a plot, with the click's display coordinates."""
        self._click_callback = callback
        self.add_class("ttcov-clickable")

    def click(self, index: int, x: float, y: float) -> None:
        """Handle a click on image ``index``, at fractions (x, y) of its size from its lower left corner."""
        # A click can arrive after its image was removed.
        if self._click_callback is None or index >= len(self.axes):
            return
        ax = self.axes[index]
        pixel = ax.figure.transFigure.transform((x, y))
        if ax.has_data() and ax.bbox.contains(*pixel):
            self._click_callback(ax, pixel)

    def _handle_message(self, widget: Any, content: dict[str, Any], buffers: list[bytes]) -> None:
        if "x" in content:
            self.click(content["index"], content["x"], content["y"])
        elif content["index"] < len(self.axes):
            buffer = BytesIO()
            self.save(buffer, content["index"])
            self.send({"name": f"{self._name.lower()}_{content['index'] + 1}.png"}, [buffer.getvalue()])

    def close(self) -> None:
        """Close the widget, and release its figures."""
        self.axes = []
        self._drawings = []
        super().close()
