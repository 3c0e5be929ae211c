"""The thread pool."""

import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_limits

from ttcov_nb.runtime.blas import limit_blas_threads
from ttcov_nb.runtime.threads import disable_thread_pool, map_parallel, map_row_blocks, run_parallel, split_range


@contextmanager
def use_two_workers():
    with threadpool_limits(2, "blas"), limit_blas_threads():
        yield


@given(st.integers(0, 200), st.integers(0, 50))
def test_split_range_partitions_evenly(length, max_length):
    parts = [range(length)[part] for part in split_range(length, max_length)]
    lengths = [len(part) for part in parts]
    assert [index for part in parts for index in part] == list(range(length))
    assert max(lengths) <= min(max(1, max_length), min(lengths) + 1)


def test_map_row_blocks_matches_single_call():
    rows = np.random.default_rng(0).normal(size=(50, 7))
    with use_two_workers():
        assert_array_equal(map_row_blocks(lambda block: 1j * block[:, :3], rows, 21), 1j * rows[:, :3])


def test_tasks_run_on_pool_unless_disabled():
    def get_thread_ids():
        return set(map_parallel(lambda _: threading.get_ident(), range(8)))

    with use_two_workers():
        assert threading.get_ident() not in get_thread_ids()
        with disable_thread_pool():
            assert get_thread_ids() == {threading.get_ident()}


@pytest.mark.skipif(sys.platform == "win32", reason="requires pthread_kill")
def test_sigint_does_not_wait_for_running_tasks(request):
    may_finish = threading.Event()
    finished_items = []

    def interrupt_and_block(item):
        if item == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        may_finish.wait(30)
        finished_items.append(item)

    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, original_handler))
    request.addfinalizer(may_finish.set)
    with use_two_workers(), pytest.raises(KeyboardInterrupt):
        run_parallel(interrupt_and_block, range(100))
    assert finished_items == []


@pytest.mark.slow
def test_fit_runs_in_thread_that_outlives_main_thread():
    source = """
import threading, numpy as np, threadpoolctl, ttcov_nb as tt
threadpoolctl.threadpool_limits(2, "blas")

def fit_after_exit():
    threading.main_thread().join()
    print(tt.fit(np.random.default_rng(0).normal(size=(300, 6, 7, 8))).mean.shape)

threading.Thread(target=fit_after_exit).start()
"""
    process = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True)
    assert process.stdout == "(6, 7, 8)\n"
