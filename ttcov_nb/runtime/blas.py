"""Limit BLAS to one thread during a computation, and restore its thread count afterwards.

Threaded BLAS busy-waits, which is very slow beside another busy process, and the pools that NumPy and SciPy bundle
compete for cores. Serial kernels on the pool in `threads` have neither problem.
"""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import scipy.linalg  # noqa: F401  (loads SciPy's BLAS before the controller searches for it)
from threadpoolctl import ThreadpoolController

_MIN_THREADED_FLOPS = 2e9


class _Libraries(NamedTuple):
    """The controllers of the loaded BLAS libraries, by the scope of their thread count."""

    process_wide: list[Any]
    thread_local: list[Any]


@cache
def _find_libraries() -> _Libraries:
    libraries = _Libraries([], [])
    for library in ThreadpoolController().select(user_api="blas").lib_controllers:
        threading_layer = getattr(library, "threading_layer", None)
        if threading_layer in ("disabled", "sequential"):  # Its count of 1 says nothing about the user's limit.
            continue
        if library.internal_api == "mkl" or threading_layer == "openmp":
            libraries.thread_local.append(library)
        else:
            libraries.process_wide.append(library)
    return libraries


def _set_thread_count(library: Any, thread_count: int) -> None:
    if library.internal_api != "openblas":
        library.set_num_threads(thread_count)
        return
    # threadpoolctl ignores the call unless this thread controls OpenBLAS, and a thread inside `threadpool_limits`
    # does. Take control for the call, then release it so that the other thread can restore its own setting.
    library.clear_controlling_thread(force=True)
    library.set_num_threads(thread_count)
    library.clear_controlling_thread()


class _ThreadLimit:
    """A limit of one thread on ``libraries``. If other code changes a count meanwhile, that count is the one kept."""

    def __init__(self, libraries: Sequence[Any] = ()) -> None:
        self.libraries = libraries
        self.original_counts = [1] * len(libraries)

    def apply(self) -> None:
        for index, library in enumerate(self.libraries):
            thread_count = library.num_threads
            if thread_count != 1:
                self.original_counts[index] = thread_count
                _set_thread_count(library, 1)

    def restore(self) -> None:
        for library, original_count in zip(self.libraries, self.original_counts):
            if original_count != 1 and library.num_threads == 1:
                _set_thread_count(library, original_count)


@dataclass
class _ActiveLimits:
    """The process-wide limit, and the thread-local limit of each thread that is inside `limit_blas_threads`."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    process_wide: _ThreadLimit = field(default_factory=_ThreadLimit)
    by_thread_id: dict[int, _ThreadLimit] = field(default_factory=dict)


_active_limits = _ActiveLimits()


def _reset_after_fork() -> None:
    global _active_limits
    if _active_limits.by_thread_id:
        _active_limits.process_wide.restore()
    _active_limits = _ActiveLimits()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def limit_current_thread() -> None:
    """Apply the thread-local limits permanently, as a thread of the pool does when it starts."""
    _ThreadLimit(_find_libraries().thread_local).apply()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. Calls may nest, and may overlap across threads."""
    limits = _active_limits
    thread_id = threading.get_ident()
    if thread_id in limits.by_thread_id:
        yield
        return
    libraries = _find_libraries()
    local_limit = _ThreadLimit(libraries.thread_local)
    try:
        with limits.lock:
            if not limits.by_thread_id:
                limits.process_wide = _ThreadLimit(libraries.process_wide)
            limits.by_thread_id[thread_id] = local_limit
            limits.process_wide.apply()
            local_limit.apply()
        yield
    finally:
        with limits.lock:
            was_registered = limits.by_thread_id.pop(thread_id, None) is not None
            local_limit.restore()
            if was_registered and not limits.by_thread_id:
                limits.process_wide.restore()


@contextmanager
def allow_blas_threads(flops: float) -> Iterator[None]:
    """Lift the limit for one factorization of ``flops`` operations, if it is large and no other thread computes."""
    limits = _active_limits
    thread_id = threading.get_ident()
    if flops < _MIN_THREADED_FLOPS or list(limits.by_thread_id) != [thread_id]:
        yield
        return
    local_limit = limits.by_thread_id[thread_id]
    try:
        limits.process_wide.restore()
        local_limit.restore()
        yield
    finally:
        limits.process_wide.apply()
        local_limit.apply()


def get_thread_count() -> int:
    """Return the thread count that BLAS had before `limit_blas_threads`, or 1 outside that context."""
    local_limit = _active_limits.by_thread_id.get(threading.get_ident())
    if local_limit is None:
        return 1
    original_counts = _active_limits.process_wide.original_counts + local_limit.original_counts
    return min(original_counts) if original_counts else read_environment_thread_count()


def read_environment_thread_count() -> int:
    """Return ``OMP_NUM_THREADS`` or the CPU count, for a BLAS that threadpoolctl does not support, such as Apple's."""
    outer_count = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if outer_count.isdecimal() and int(outer_count) > 0:
        return int(outer_count)
    return os.process_cpu_count() or 1
