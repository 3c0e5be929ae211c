"""Text as HTML."""

from html import escape
from typing import Literal

type TextStyle = Literal["hint", "success", "warning", "error", "code"]


def format_paragraph(text: str, style: TextStyle) -> str:
    """Format ``text`` literally, without HTML or MathJax markup, in one of the styles of explorer.css."""
    return f'<div class="ttcov-text ttcov-{style} tex2jax_ignore mathjax_ignore">{escape(text)}</div>'
