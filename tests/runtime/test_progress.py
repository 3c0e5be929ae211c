"""The progress bar, on a terminal and in a notebook."""

import sys
import threading
from contextvars import copy_context

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

import ttcov_nb as tt
from ttcov_nb.runtime.progress import refresh_progress, report_progress, show_progress

SAMPLES = np.random.default_rng(0).normal(size=(30, 3, 4))


@pytest.fixture
def read_terminal(monkeypatch, capsys):
    """Make stderr a terminal, and return a function that reads what was written to it."""
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda self: True, raising=False)
    return lambda: capsys.readouterr().err


def test_bar_shows_stage_and_fraction_and_is_erased(read_terminal):
    with show_progress(True, delay_seconds=0):
        report_progress("Fitting", 0.25)
        assert "Fitting  25% |#####  " in read_terminal()
    erased = read_terminal()
    assert erased.endswith("\r")
    assert erased.isspace()


def test_bar_without_fraction_shows_only_elapsed_time(read_terminal):
    with show_progress(True, delay_seconds=0):
        refresh_progress()
    output = read_terminal()
    assert "Computing 00:0" in output
    assert "%" not in output


def test_nothing_is_written_before_delay(read_terminal):
    with show_progress(True, delay_seconds=1000):
        report_progress("Fitting", 0.5)
    assert read_terminal() == ""


def test_nothing_is_written_without_terminal(capsys, monkeypatch):
    with show_progress(True, delay_seconds=0):
        report_progress("Fitting", 0.5)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys, "stderr", None)
    with show_progress(True, delay_seconds=0):
        assert tt.fit(SAMPLES, method="kronecker").mean.shape == (3, 4)


@pytest.mark.parametrize("progress", [True, False])
def test_fit_draws_on_outer_bar_unless_disabled(progress, read_terminal):
    with show_progress(True, delay_seconds=0):
        tt.fit(SAMPLES, progress=progress)
        output = read_terminal()
    assert bool(output) == progress
    assert not output.endswith("\r")  # The inner context does not erase the bar.


def test_disabled_outer_context_disables_inner_context(read_terminal):
    with show_progress(False), show_progress(True, delay_seconds=0):
        report_progress("Fitting", 0.5)
    assert read_terminal() == ""


def test_inner_context_does_not_change_outer_fraction(read_terminal):
    with show_progress(True, delay_seconds=0):
        with show_progress(False):
            report_progress("Inner", 0.9)
        report_progress("Outer", 0.1)
    assert "Outer  10%" in read_terminal()


def test_keyboard_interrupt_erases_bar(read_terminal):
    with pytest.raises(KeyboardInterrupt), show_progress(True, delay_seconds=0):
        refresh_progress()
        raise KeyboardInterrupt
    assert read_terminal().endswith(" \r")


def test_thread_that_outlives_context_draws_nothing(read_terminal):
    with show_progress(True, delay_seconds=0):
        thread = threading.Thread(target=refresh_progress, context=copy_context())
    thread.start()
    thread.join()
    assert read_terminal() == ""


class RecordingClient(NotebookClient):
    """A notebook client that records the text of every display update."""

    def __init__(self, notebook):
        super().__init__(notebook, timeout=120, kernel_name="python3")
        self.displayed_texts = []

    def process_message(self, message, cell, cell_index):
        if message["msg_type"] == "update_display_data":
            self.displayed_texts.append(message["content"]["data"].get("text/plain"))
        return super().process_message(message, cell, cell_index)


@pytest.mark.slow
def test_finished_bar_leaves_no_data_in_saved_notebook():
    source = """
from ttcov_nb.runtime.progress import report_progress, show_progress
print("before")
with show_progress(True, delay_seconds=0):
    report_progress("Fitting", 0.5)
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    client = RecordingClient(notebook)
    client.execute()
    nbformat.validate(notebook)
    assert client.displayed_texts[0].startswith("Fitting  50%")
    stream, display = notebook.cells[0].outputs
    assert stream.text == "before\n"
    assert display.data == {}
    assert "widgets" not in notebook.metadata
