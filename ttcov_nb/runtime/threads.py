"""One thread pool for blocks of serial work. Results never depend on the number of threads."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from itertools import chain

import numpy as np

from . import Array
from .blas import get_thread_count, limit_current_thread
from .progress import disable_progress, refresh_progress

BATCH_VALUE_COUNT = 2**22  # The number of values that an operation on many vectors processes at a time.

_POLL_INTERVAL_SECONDS = 0.25


class _ThreadState(threading.local):
    is_pool_disabled = False


_thread_state = _ThreadState()


def _initialize_worker() -> None:
    limit_current_thread()
    disable_progress()


@cache
def _get_pool(worker_count: int, process_id: int) -> ThreadPoolExecutor:
    """Return the pool of one process. A forked child inherits its parent's pool object, but not the threads."""
    return ThreadPoolExecutor(worker_count, "ttcov", initializer=_initialize_worker)


@contextmanager
def disable_thread_pool() -> Iterator[None]:
    """Run the calling thread's parallel loops serially, as a task of another scheduler should."""
    was_disabled = _thread_state.is_pool_disabled
    _thread_state.is_pool_disabled = True
    try:
        yield
    finally:
        _thread_state.is_pool_disabled = was_disabled


def _submit_task[Item, Result](worker_count: int, task: Callable[[Item], Result], item: Item) -> Future[Result]:
    try:
        return _get_pool(worker_count, os.getpid()).submit(task, item)
    except RuntimeError:  # An executor rejects tasks after the main thread has exited.
        future: Future[Result] = Future()
        future.set_result(task(item))
        return future


def _wait_for_result[Result](future: Future[Result]) -> Result:
    """Poll ``future``, so that the progress bar is redrawn and Ctrl-C is handled on every platform."""
    while not future.done():
        refresh_progress()
        wait([future], _POLL_INTERVAL_SECONDS)
    return future.result()


def map_parallel[Item, Result](task: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield ``task(item)`` for each item, in order. Few results are pending at a time, which bounds the memory."""
    items = list(items)
    worker_count = 1 if _thread_state.is_pool_disabled else get_thread_count()
    if worker_count == 1 or len(items) == 1:
        for item in items:
            refresh_progress()
            yield task(item)
        return
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            refresh_progress()
            pending.append(_submit_task(worker_count, task, item))
            if len(pending) > worker_count + 1:
                yield _wait_for_result(pending.popleft())
        while pending:
            yield _wait_for_result(pending.popleft())
    finally:
        for future in pending:
            future.cancel()


def run_parallel[Item](task: Callable[[Item], object], items: Sequence[Item]) -> None:
    """Run ``task`` on every item, in parallel, for its side effects."""
    if len(items) == 1:
        task(items[0])
        return
    for _ in map_parallel(task, items):
        pass


def split_range(length: int, max_length: int) -> list[slice]:
    """Split ``range(length)`` into slices of nearly equal lengths, at most ``max(1, max_length)``."""
    if length <= max_length:
        return [slice(0, length)]
    slice_count = max(1, -(-length // max(1, max_length)))
    return [slice(length * i // slice_count, length * (i + 1) // slice_count) for i in range(slice_count)]


def map_row_blocks(function: Callable[[Array], Array], rows: Array, block_values: int = 2**17) -> Array:
    """Compute ``function(rows)``, which maps each row independently, in parallel blocks of about ``block_values``."""
    row_slices = split_range(len(rows), block_values * len(rows) // max(1, rows.size))
    if len(row_slices) == 1:
        return function(rows)
    blocks = map_parallel(lambda row_slice: function(rows[row_slice]), row_slices)
    first_block = next(blocks)
    result = np.empty((len(rows), *first_block.shape[1:]), first_block.dtype)
    for row_slice, block in zip(row_slices, chain([first_block], blocks)):
        result[row_slice] = block
    return result
