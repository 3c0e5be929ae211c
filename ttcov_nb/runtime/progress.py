"""A progress bar that appears after a delay, on a terminal or in a notebook, and is erased when the work ends."""

import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

lazy import IPython.display

_REDRAW_INTERVAL_SECONDS = 0.5
_BAR_WIDTH = 20


class _TerminalDisplay:
    """One line of ``sys.stderr``, if that is a terminal."""

    def __init__(self) -> None:
        self._stream = sys.stderr
        self._length = 0

    def write(self, text: str) -> None:
        if self._stream.isatty():
            text = text[: shutil.get_terminal_size().columns - 1]
            print(f"\r{text:<{self._length}}", end="", file=self._stream, flush=True)
            self._length = len(text)

    def erase(self) -> None:
        self.write("")
        self.write("")  # This returns the cursor.


class _NotebookDisplay:
    """A text output that is updated in place. A closed widget would leave a dangling reference in the saved file."""

    def __init__(self) -> None:
        self._handle: Any = IPython.display.display({}, raw=True, display_id=True)

    def write(self, text: str) -> None:
        self._handle.update({"text/plain": text}, raw=True)

    def erase(self) -> None:
        self._handle.update({}, raw=True)


def _is_notebook() -> bool:
    """Whether this process is a Jupyter kernel."""
    return "ipykernel" in sys.modules and hasattr(IPython.get_ipython(), "kernel")


class _ProgressBar:
    """The timer and the display that nested `show_progress` contexts share."""

    def __init__(self, delay_seconds: float) -> None:
        self._start_time = time.monotonic()
        self._next_draw_time = self._start_time + delay_seconds
        self._display: _TerminalDisplay | _NotebookDisplay | None = None
        self._lock = threading.Lock()  # dask's threads inherit the context, and with it the bar.

    def draw(self, stage: str, fraction: float | None) -> None:
        if time.monotonic() < self._next_draw_time or sys.stderr is None:
            return
        with self._lock:
            now = time.monotonic()
            if now < self._next_draw_time:
                return
            self._next_draw_time = now + _REDRAW_INTERVAL_SECONDS
            if self._display is None:
                self._display = _NotebookDisplay() if _is_notebook() else _TerminalDisplay()
            self._display.write(_format_progress(stage, fraction, now - self._start_time))

    def close(self) -> None:
        with self._lock:
            self._next_draw_time = float("inf")
            if self._display is not None:
                self._display.erase()


def _format_progress(stage: str, fraction: float | None, elapsed_seconds: float) -> str:
    minutes, seconds = divmod(int(elapsed_seconds), 60)
    elapsed = f"{minutes:02}:{seconds:02}"
    if fraction is None:
        return f"{stage} {elapsed}"
    filled = "#" * round(fraction * _BAR_WIDTH)
    return f"{stage} {fraction:4.0%} |{filled:<{_BAR_WIDTH}}| {elapsed}"


@dataclass
class _ProgressContext:
    """The state of one `show_progress` context. ``bar`` is None if it is disabled."""

    bar: _ProgressBar | None
    stage: str = "Computing"
    fraction: float | None = None


_current_context: ContextVar[_ProgressContext | None] = ContextVar("progress_context", default=None)


@contextmanager
def show_progress(enabled: bool, delay_seconds: float = 2.0) -> Iterator[None]:
    """Display the progress that the enclosed code reports, from ``delay_seconds`` after it starts.

    A nested context has its own stage and fraction, and draws on the outermost context's bar. Nothing is displayed
    inside a context that is not ``enabled``.
    """
    outer_context = _current_context.get()
    if not enabled:
        context = _ProgressContext(None)
    elif outer_context is None:
        context = _ProgressContext(_ProgressBar(delay_seconds))
    else:
        context = _ProgressContext(outer_context.bar, outer_context.stage)
    token = _current_context.set(context)
    try:
        yield
    finally:
        _current_context.reset(token)
        if outer_context is None and context.bar is not None:
            context.bar.close()


def disable_progress() -> None:
    """Disable the display permanently in the calling thread, as a thread of the pool does when it starts."""
    _current_context.set(_ProgressContext(None))


def report_progress(stage: str, fraction: float) -> None:
    """Set the current ``stage`` and the completed ``fraction`` of the context's work, which never decreases."""
    context = _current_context.get()
    if context is not None:
        context.stage = stage
        context.fraction = max(fraction, context.fraction or 0.0)
        refresh_progress()


def refresh_progress() -> None:
    """Redraw the bar if that is due. Without a reported fraction, it shows the elapsed time alone."""
    context = _current_context.get()
    if context is not None and context.bar is not None:
        context.bar.draw(context.stage, context.fraction)
