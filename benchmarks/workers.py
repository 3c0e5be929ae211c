"""Worker processes that time workloads on one release of the library. They need ``fork``, so not Windows."""

import io
import multiprocessing
import os
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import dask
from threadpoolctl import threadpool_limits
from timing import measure_best_seconds, measure_call
from workloads import Fixture, Problem, Workload

lazy import ttcov_nb as tt

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent

# The state of a worker process, which the process forked for each workload inherits.
_fixture: Fixture


@dataclass(frozen=True)
class Measurement:
    """The duration of a workload. After a timeout, ``seconds`` is the timeout, and so a lower bound."""

    seconds: float
    timed_out: bool = False
    peak_bytes: int | None = None  # the largest resident set of the process, libraries and data included
    rms_error: float | None = None  # set if the task returns a float


class Worker:
    """A process that imports the library from ``source_root``, and holds one problem at a time."""

    def __init__(self, source_root: Path) -> None:
        self._source_root = source_root
        self._executor = self._create_executor()

    def load_problem(self, problem: Problem) -> None:
        self._call(None, _load_problem, problem)

    def fit_model(self, timeout: float) -> Measurement:
        """Time the default fit of the loaded problem, and keep the model. A timeout discards the problem."""
        try:
            return self._call(timeout, _fit_model)
        except TimeoutError:
            return Measurement(timeout, timed_out=True)

    def measure(self, workload: Workload, timeout: float, repeat_seconds: float = 0) -> Measurement:
        """Time ``workload`` in a forked process, so that it finds no cache that an earlier workload filled.

        With ``repeat_seconds``, return the best of the runs that start within that time.
        """
        return self._call(None, _measure_in_fork, workload, timeout, repeat_seconds)

    def warm_up(self, problem: Problem, workloads: Sequence[Workload]) -> None:
        """Fit ``problem`` and run ``workloads`` in the worker itself, so that their kernels are compiled."""
        self.load_problem(problem)
        self._call(None, _warm_up, workloads)

    def close(self) -> None:
        self._executor.kill_workers()

    def _create_executor(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _import_release, (self._source_root,))

    def _call[Result](self, timeout: float | None, function: Callable[..., Result], *arguments: object) -> Result:
        try:
            return self._executor.submit(function, *arguments).result(timeout)
        except TimeoutError, BrokenExecutor:
            self.close()
            self._executor = self._create_executor()
            raise


@contextmanager
def extract_revision(revision: str) -> Iterator[Path]:
    """Extract a git revision of this repository to a temporary directory."""
    archive = subprocess.check_output(["git", "archive", revision], cwd=REPOSITORY_ROOT)
    with tempfile.TemporaryDirectory() as directory:
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar_file:
            tar_file.extractall(directory, filter="data")
        yield Path(directory)


def _import_release(source_root: Path) -> None:
    sys.path.insert(0, str(source_root))
    if not Path(tt.__file__).is_relative_to(source_root):
        raise ImportError(f"ttcov_nb was imported from {tt.__file__}, outside source_root={source_root}")
    warnings.simplefilter("ignore")


def _load_problem(problem: Problem) -> None:
    global _fixture
    _fixture = Fixture(problem)


def _fit_model() -> Measurement:
    _, seconds = measure_call(_fixture.fit)
    return Measurement(seconds)


def _warm_up(workloads: Sequence[Workload]) -> None:
    _fixture.fit()
    for workload in workloads:
        workload(_fixture)()


def _measure_in_fork(workload: Workload, timeout: float, repeat_seconds: float) -> Measurement:
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    try:
        return executor.submit(_measure_workload, workload, repeat_seconds).result(timeout)
    except TimeoutError:
        return Measurement(timeout, timed_out=True)
    except BrokenExecutor as error:
        raise RuntimeError("the forked process of the workload was killed") from error
    finally:
        executor.kill_workers()


def _measure_workload(workload: Workload, repeat_seconds: float) -> Measurement:
    # A forked process inherits dask's thread pool without its threads, so tasks sent to that pool would never run.
    dask.config.set(pool=ThreadPoolExecutor(os.process_cpu_count()))
    # OpenBLAS restarts its threads at its first use after a fork, and they spin for a while.
    threadpool_limits(os.process_cpu_count())
    time.sleep(0.3)
    task = workload(_fixture)
    if repeat_seconds:
        return Measurement(measure_best_seconds(task, repeat_seconds))
    result, seconds = measure_call(task)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    return Measurement(seconds, peak_bytes=peak_bytes, rms_error=result if isinstance(result, float) else None)
