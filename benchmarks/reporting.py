"""Command-line sections and Markdown tables, shared by every benchmark."""

import argparse
import os
import platform
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version

import numpy as np
from threadpoolctl import threadpool_info
from timing import measure_best_seconds

type Sections = Mapping[str, Callable[[argparse.Namespace], None]]

_failed_cases: list[str] = []


def create_parser(description: str | None, sections: Sections) -> argparse.ArgumentParser:
    """Return a parser of section names and ``--quick``, to which a script adds its own options."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", choices=list(sections), help="the sections to run; by default, all")
    parser.add_argument("--quick", action="store_true", help="use tiny problems, only to check that the script runs")
    return parser


def run_sections(sections: Sections, arguments: argparse.Namespace) -> None:
    """Run the selected sections in order, then exit with status 1 if any case raised an exception."""
    for name in arguments.sections or sections:
        start = time.perf_counter()
        with report_failure(f"section {name}"):
            sections[name](arguments)
        print(f"\nSection `{name}` took {time.perf_counter() - start:.0f} s.", flush=True)
    if _failed_cases:
        raise SystemExit(f"Failed: {'; '.join(_failed_cases)}")


@contextmanager
def report_failure(case_name: str) -> Iterator[None]:
    """Print an exception as a table row, with its traceback on stderr, and continue with the next case."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        _failed_cases.append(case_name)
        print_row(case_name, f"failed: {format_exception(error)}")


def print_header(title: str, columns: Sequence[str]) -> None:
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_machine() -> None:
    """Print the core count, the library versions and the speed of a large matrix product."""
    size = 1500
    matrix = np.ones((size, size))
    flop_rate = 2 * size**3 / measure_best_seconds(lambda: matrix @ matrix)
    blas = next(pool for pool in threadpool_info() if pool["user_api"] == "blas")
    print(
        f"{os.process_cpu_count()} cores; Python {platform.python_version()}, NumPy {version('numpy')}, "
        f"Numba {version('numba')}; {blas['internal_api']} {blas['version']} on {blas['num_threads']} threads, "
        f"dgemm at {flop_rate / 1e9:.0f} GFLOP/s",
        flush=True,
    )


def format_duration(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:.0f} s"
    if seconds >= 1:
        return f"{seconds:.3g} s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} µs"


def format_shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def format_exception(error: BaseException) -> str:
    """Return the exception's type and the start of its message, on one line."""
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message[:150]}"
