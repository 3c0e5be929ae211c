"""Plots of the rank search."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from ..runtime import Array, Ranks
from .style import (
    BLUE,
    GRAY,
    ORANGE,
    SEQUENTIAL_COLORMAP,
    ColorScale,
    Drawing,
    add_colorbar,
    add_legend,
    draw_message,
    set_integer_axis,
    set_labels,
)

_GAIN_LABEL = "estimated gain over (1, 1)"
# The lowest ranks have far lower gains than the rest, and would take up most of the color scale.
_COLOR_MINIMUM_QUANTILE = 0.15


def _format_score(ranks: Ranks, scores: Mapping[Ranks, float]) -> str:
    return f"{ranks}, score {scores[ranks]:.4f}" if ranks in scores else f"{ranks}, not scored"


def _draw_gain_table(screen: Array, scores: Mapping[Ranks, float], ranks: Ranks, ax: Axes) -> None:
    minimum = float(np.quantile(screen, _COLOR_MINIMUM_QUANTILE))
    maximum = float(screen.max())
    scale = ColorScale(SEQUENTIAL_COLORMAP, minimum, maximum if maximum > minimum else minimum + 1e-3, _GAIN_LABEL)
    extent = (0.5, screen.shape[1] + 0.5, 0.5, screen.shape[0] + 0.5)
    ax.imshow(screen, scale.colormap, vmin=scale.minimum, vmax=scale.maximum, origin="lower", extent=extent)
    ax.set_aspect("auto")
    add_colorbar(ax, scale)

    title_lines = []
    if scores:
        best_ranks = max(scores, key=scores.__getitem__)
        title_lines.append(f"★ best of {len(scores)} scored: {_format_score(best_ranks, scores)}")
        ax.plot(*best_ranks[::-1], "*", color="white", markeredgecolor="black", markersize=13, clip_on=False)
    title_lines.append(f"□ this fit: {_format_score(ranks, scores)}")
    ax.plot(*ranks[::-1], "s", fillstyle="none", color=ORANGE, markersize=15, markeredgewidth=1.5, clip_on=False)
    set_labels(ax, "\n".join(title_lines), "K", "J")
    max_j, max_k = np.max([screen.shape, ranks, *scores], axis=0)
    set_integer_axis(ax, "x", max_k)
    set_integer_axis(ax, "y", max_j)


def _draw_gain_profiles(screen: Array, ranks: Ranks, ax: Axes) -> None:
    """Draw the column and row of ``screen`` nearest ``ranks``, and a vertical line at each rank."""
    set_labels(ax, f"Gains estimated by truncating one fit\nDashed: this fit's ranks, {ranks}", "rank", _GAIN_LABEL)
    J, K = np.minimum(ranks, screen.shape)
    profiles = {f"J, at K = {K}": screen[:, K - 1], f"K, at J = {J}": screen[J - 1]}
    for (label, gains), rank, color in zip(profiles.items(), ranks, (BLUE, GRAY)):
        ax.plot(np.arange(1, len(gains) + 1), gains, ".-", color=color, label=label)
        ax.axvline(rank, ymax=0.9, color=color, linestyle="--", linewidth=1)
    ax.margins(y=0.15)
    set_integer_axis(ax, "x", max(*screen.shape, *ranks))
    add_legend(ax)


def create_rank_plots(screen: Array, scores: Mapping[Ranks, float], ranks: Ranks) -> list[Drawing]:
    """Create the two plots of a rank search.

    Parameters
    ----------
    screen, scores
        As in `Diagnostics`. A star marks the pair with the highest of ``scores``.
    ranks : (J, K)
        The current fit's, which may lie outside ``screen``.
    """
    if screen.size < 2:
        message = partial(draw_message, "This fit searched no ranks.")
        return [message, message]
    return [partial(_draw_gain_table, screen, scores, ranks), partial(_draw_gain_profiles, screen, ranks)]
