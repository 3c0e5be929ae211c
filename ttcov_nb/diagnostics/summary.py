"""A model's summary, as text and as HTML."""

from collections.abc import Mapping
from html import escape
from math import isnan, prod

from ..labeled.array_layout import Layout
from .diagnostics import Diagnostics

_CELL_STYLE = "text-align:left;vertical-align:top;padding:2px 16px 2px 0;line-height:1.5"


def _format_counts(total: int, counts: Mapping[str, int]) -> str:
    return "; ".join([f"{total:,}", *(f"{count:,} {description}" for description, count in counts.items() if count)])


def get_summary_lines(diagnostics: Diagnostics, layout: Layout) -> dict[str, str]:
    """What the model is, by heading. Nothing here is costly."""
    lines = {
        "method": diagnostics.method,
        **layout.describe(),
        "ranks": f"{diagnostics.ranks}, {diagnostics.rank_rule}",
    }
    if diagnostics.n_samples:
        sample_counts = {
            "excluded as outliers": len(diagnostics.outliers),
            "empty, left out": diagnostics.n_empty,
            "values missing": diagnostics.n_gaps,
        }
        lines["samples"] = _format_counts(diagnostics.n_samples, sample_counts)
    cell_count = prod(layout.shape) - layout.padding_count
    lines["cells"] = _format_counts(cell_count, {"masked": diagnostics.n_masked, "constant": diagnostics.n_constant})
    if any(diagnostics.n_null):
        lines["lost rank"] = f"{diagnostics.n_null} by mode: new data must obey the same relations between labels"
    fitted_count = cell_count - diagnostics.n_masked
    dense_count = fitted_count * (fitted_count + 1) // 2
    lines["parameters"] = f"{diagnostics.n_parameters:,}, against {dense_count:,} in a dense covariance"
    if not isnan(diagnostics.score):
        lines["score"] = (
            f"{diagnostics.score:.4f}; separable {diagnostics.separable_score:.4f} ({diagnostics.criterion})"
        )
    warnings = diagnostics._estimate.report.warnings
    if warnings:
        lines["warnings"] = " ".join(warnings)
    return lines


def format_text(lines: Mapping[str, str], class_name: str = "Model") -> str:
    return "\n".join([f"<ttcov_nb.{class_name}>", *(f"  {name:<11} {text}" for name, text in lines.items())])


def format_html(lines: Mapping[str, str], title: str = "ttcov_nb.Model") -> str:
    """A table that takes its colors from the page, so that it suits light and dark themes."""
    rows = "".join(
        f'<tr style="background:none"><th style="{_CELL_STYLE};white-space:nowrap;font-weight:normal;opacity:0.7">'
        f'{escape(name)}</th><td style="{_CELL_STYLE}">{escape(text)}</td></tr>'
        for name, text in lines.items()
    )
    heading = f"<b>{escape(title)}</b>" if title else ""
    # The classes keep MathJax from reading dollar signs in labels.
    return f'<div class="tex2jax_ignore mathjax_ignore">{heading}<table style="margin:0">{rows}</table></div>'
