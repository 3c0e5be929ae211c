"""Constructors of the explorer's controls, and their disposal."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import ipywidgets as widgets


def add_label(name: str, *controls: Any) -> Any:
    """Put ``name`` before controls as plain text. A widget's own ``description`` would be typeset by MathJax."""
    label = widgets.HTML(escape(name))
    label.add_class("mathjax_ignore")
    return widgets.HBox([label, *controls], layout={"margin": "0 14px 0 0"})


def create_row(children: Sequence[Any]) -> Any:
    return widgets.HBox(list(children), layout={"flex_flow": "row wrap"})


def create_slider(minimum: int, width: str = "150px") -> Any:
    """Create a slider without a readout, which would silently clip a typed value to its range."""
    return widgets.IntSlider(minimum, minimum, readout=False, continuous_update=False, layout={"width": width})


def create_dropdown(names: Sequence[str], selected_index: int) -> Any:
    """Create a dropdown whose value is the index of the selected name."""
    options = [(name, index) for index, name in enumerate(names)]
    return widgets.Dropdown(options=options, value=selected_index, layout={"width": "auto"})


def close_parts(parents: Iterable[Any]) -> None:
    """Close the children, layouts and styles of widgets, which ipywidgets leaves open."""
    for parent in parents:
        parts = [getattr(parent, name) for name in ("layout", "style") if parent.has_trait(name)]
        parts += getattr(parent, "children", ())
        close_parts(parts)
        for part in parts:
            part.close()
