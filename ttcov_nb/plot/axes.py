"""Where a coordinate's cells lie along an axis, and the text of their labels."""

from collections import Counter
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

import numpy as np
from scipy.ndimage import median_filter

from ..runtime import Array

_MAX_LABEL_LENGTH = 24
_HEAD_LENGTH = 8  # of a shortened label, before its ellipsis
_MIN_HOLE_RATIO = 1.75  # of a step to the steps around it


def format_label(label: Any) -> str:
    """Format a coordinate label in full."""
    if isinstance(label, tuple):
        return ", ".join(map(format_label, label))
    return f"{label:.7g}" if isinstance(label, float | np.floating) else str(label).removesuffix(" 00:00:00")


def _shorten_text(text: str, shared_length: int) -> str:
    """Keep the start of a long text and its end or, if other texts share more than that, what follows their prefix."""
    if len(text) <= _MAX_LABEL_LENGTH:
        return text
    tail_length = _MAX_LABEL_LENGTH - _HEAD_LENGTH - 1
    start = min(shared_length, len(text) - tail_length) if shared_length > _HEAD_LENGTH else len(text) - tail_length
    ellipsis = "…" if start + tail_length < len(text) else ""
    return f"{text[:_HEAD_LENGTH]}…{text[start : start + tail_length]}{ellipsis}"


def format_distinct_labels(labels: Iterable[Any]) -> list[str]:
    """Format the labels of one dim as short texts. Any that would still read alike get their index."""
    texts = [format_label(label) for label in labels]
    long_texts = [text for text in texts if len(text) > _MAX_LABEL_LENGTH]
    shared_length = len(list(takewhile(lambda characters: len(set(characters)) == 1, zip(*long_texts))))
    texts = [_shorten_text(text, shared_length) for text in texts]
    counts = Counter(texts)
    return [text if counts[text] == 1 else f"{text} [{index}]" for index, text in enumerate(texts)]


def unwrap_longitudes(longitudes: Array) -> Array:
    """Shift longitudes by whole turns, so that a region across their seam is one interval."""
    ordered = np.unique(longitudes[np.isfinite(longitudes)])
    steps = np.diff(ordered)
    if not steps.size or steps.max() < _MIN_HOLE_RATIO * max(360 - steps.sum(), np.median(steps)):
        return longitudes
    unwrapped = np.where(longitudes <= ordered[steps.argmax()], longitudes + 360, longitudes)
    return unwrapped - 360 * (np.nanmax(unwrapped) > 360)


def format_longitude(longitude: float, _: float) -> str:
    degrees = (longitude + 180) % 360 - 180
    return f"{abs(degrees):g}°{'' if degrees in (0, -180) else 'E' if degrees > 0 else 'W'}"


def compute_cell_edges(centers: Array) -> tuple[Array, Array]:
    """The increasing edges of the cells, and the index of the cell between each two; -1 in a hole of the coordinate."""
    order = np.argsort(centers)
    ordered = centers[order]
    steps = np.diff(ordered)
    if not steps.size:
        return ordered + np.array([-0.5, 0.5]), order
    typical_steps = median_filter(steps, 5, mode="mirror")
    is_hole = steps > _MIN_HOLE_RATIO * typical_steps
    half_widths = np.where(is_hole, typical_steps, steps) / 2
    edges = np.r_[ordered[0] - half_widths[0], ordered[:-1] + half_widths, ordered[-1] + half_widths[-1]]
    holes = np.flatnonzero(is_hole)
    return np.insert(edges, holes + 2, (ordered[1:] - half_widths)[holes]), np.insert(order, holes + 1, -1)
