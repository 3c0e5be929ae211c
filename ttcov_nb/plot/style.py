"""Colors, fonts and axis formatting that the plots share."""

import textwrap
from collections.abc import Callable, Sequence
from math import ceil
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
lazy import matplotlib.pyplot as plt

# From Okabe and Ito's color-blind-safe palette.
BLUE = "#0072B2"
ORANGE = "#D55E00"
GRAY = "#8A8A8A"
MISSING_COLOR = "#D9D9D9"
DIVERGING_COLORMAP = "RdBu_r"
SEQUENTIAL_COLORMAP = "viridis"
# `parse_math=False` keeps dollar signs in users' labels from being parsed as mathtext.
LABEL_STYLE: dict[str, Any] = {"parse_math": False, "fontsize": 9}
ANNOTATION_STYLE: dict[str, Any] = {"parse_math": False, "fontsize": 8}
AXES_SIZE_INCHES = (4.3, 3.3)

# A function that draws precomputed values on empty axes.
type Drawing = Callable[[Axes], None]


class ColorScale(NamedTuple):
    """A colormap, the values at its ends, and the label of its color bar."""

    colormap: str
    minimum: float
    maximum: float
    label: str

    def create_mappable(self) -> ScalarMappable:
        return ScalarMappable(Normalize(self.minimum, self.maximum), self.colormap)


PHASE_SCALE = ColorScale("twilight", -180, 180, "phase [degrees]")


def set_labels(ax: Axes, title: str, xlabel: str = "", ylabel: str = "") -> None:
    # An explicit `y` skips the automatic title placement, which measures every tick label.
    ax.set_title(title, y=1.0, fontsize=9.5, parse_math=False)
    ax.set_xlabel(xlabel, **LABEL_STYLE)
    ax.set_ylabel(ylabel, **LABEL_STYLE)
    ax.tick_params(labelsize=8)


def set_integer_axis(ax: Axes, name: Literal["x", "y"], maximum: int) -> None:
    """Show the integers from 1 to ``maximum`` on one axis."""
    axis = ax.xaxis if name == "x" else ax.yaxis
    ax.set(**{f"{name}lim": (0.5, maximum + 0.5)})
    axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))


def set_log_axis(ax: Axes, name: Literal["x", "y"], minimum: float, maximum: float) -> None:
    """Make one axis logarithmic over ``[minimum, maximum]`` and a margin, with decimal tick labels."""
    axis = ax.xaxis if name == "x" else ax.yaxis
    ax.set(**{f"{name}scale": "log"})
    ax.set(**{f"{name}lim": (minimum / 1.25, maximum * 1.25)})
    multiples = (1, 2, 5) if maximum < 40 * minimum else (1,)
    axis.set_major_locator(LogLocator(subs=multiples, numticks=6))
    axis.set_major_formatter("{x:.3g}")
    axis.set_minor_locator(NullLocator())


def add_legend(ax: Axes) -> None:
    """Add a one-row legend along the top of the axes."""
    ax.legend(
        loc="upper right", ncols=3, frameon=False, fontsize=8, columnspacing=1, handletextpad=0.3, borderaxespad=0.1
    )


def add_colorbar(ax: Axes, scale: ColorScale) -> None:
    colorbar_axes = ax.inset_axes((1.04, 0, 0.04, 1))
    colorbar = ax.figure.colorbar(scale.create_mappable(), cax=colorbar_axes, ticks=MaxNLocator(4))
    colorbar.set_label(scale.label, **LABEL_STYLE)
    colorbar_axes.tick_params(labelsize=8)
    colorbar_axes.yaxis.get_offset_text().set_fontsize(8)


def draw_message(text: str, ax: Axes) -> None:
    """Show ``text`` instead of a plot."""
    ax.set_axis_off()
    ax.text(0.5, 0.5, textwrap.fill(text, 48), transform=ax.transAxes, ha="center", va="center", **LABEL_STYLE)


def _create_axes(count: int) -> list[Axes]:
    """Create a figure with ``count`` axes, in rows of three if they fill those, and otherwise of two."""
    column_count = 3 if count % 3 == 0 else min(count, 2)
    row_count = ceil(count / column_count)
    width, height = AXES_SIZE_INCHES
    figure = plt.figure(figsize=(width * column_count, height * row_count), layout="constrained")
    return [figure.add_subplot(row_count, column_count, number) for number in range(1, count + 1)]


def draw_on_axes(drawings: Sequence[Drawing], ax: Any) -> list[Axes]:
    axes = _create_axes(len(drawings)) if ax is None else list(np.ravel(ax))
    if len(axes) != len(drawings):
        raise ValueError(f"ax must hold {len(drawings)} axes for this plot, got {len(axes)}")
    for target, draw in zip(axes, drawings):
        draw(target)
    return axes
