"""The limit on BLAS threads, and its restoration."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import dask
import dask.array as da
import pytest
from examples import make_smooth_fields
from reference import compute_relative_error, compute_sample_covariance
from threadpoolctl import threadpool_info, threadpool_limits

import ttcov_nb as tt
from ttcov_nb.runtime.blas import (
    allow_blas_threads,
    get_thread_count,
    limit_blas_threads,
    read_environment_thread_count,
)


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def use_three_blas_threads():
    """With the environment's count, which may be 1, a missing limit or restoration could go unnoticed."""
    with threadpool_limits(3, "blas"):
        yield


@contextmanager
def hold_limit_in_thread():
    """Keep another thread inside `limit_blas_threads`."""
    has_entered = threading.Event()
    may_exit = threading.Event()

    def hold_limit():
        with limit_blas_threads():
            has_entered.set()
            may_exit.wait(30)

    thread = threading.Thread(target=hold_limit)
    thread.start()
    assert has_entered.wait(30)
    try:
        yield
    finally:
        may_exit.set()
        thread.join()


def test_limit_nests_and_is_restored():
    with limit_blas_threads():
        with limit_blas_threads():
            assert get_thread_count() == 3
        assert get_blas_thread_counts() == {1}
    assert get_blas_thread_counts() == {3}
    assert get_thread_count() == 1


def test_limit_applies_in_worker_while_main_thread_holds_threadpool_limits():
    @limit_blas_threads()
    def read_counts():
        return get_blas_thread_counts(), get_thread_count()

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as executor:
        assert executor.submit(read_counts).result() == ({1}, 2)
        assert get_blas_thread_counts() == {2}
    assert get_blas_thread_counts() == {3}


def test_threadpool_limits_that_ends_first_is_not_reinstated():
    outer_limits = threadpool_limits(2, "blas")
    with hold_limit_in_thread():
        outer_limits.restore_original_limits()
    assert get_blas_thread_counts() == {3}


def test_overlapping_limits_are_restored_by_last_thread():
    first_limit = limit_blas_threads()
    first_limit.__enter__()
    with hold_limit_in_thread():
        first_limit.__exit__(None, None, None)
        assert get_blas_thread_counts() == {1}
    assert get_blas_thread_counts() == {3}


def test_only_large_exclusive_factorization_gets_threads():
    with limit_blas_threads():
        with allow_blas_threads(1e12):
            assert get_blas_thread_counts() == {3}
        with allow_blas_threads(1e6):
            assert get_blas_thread_counts() == {1}
        with hold_limit_in_thread(), allow_blas_threads(1e12):
            assert get_blas_thread_counts() == {1}


@pytest.mark.parametrize(("setting", "expected"), [("7,2", 7), (" 4", 4), ("0", None), ("", None), ("all", None)])
def test_environment_thread_count(setting, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert read_environment_thread_count() == (expected or os.process_cpu_count())


def test_sigint_stops_fit_and_restores_thread_counts(request):
    X = make_smooth_fields(60)
    counts_during_reads = []

    def interrupt_read(block):
        counts_during_reads.append(get_blas_thread_counts())
        signal.raise_signal(signal.SIGINT)
        return block

    # A shell starts background jobs with SIGINT ignored.
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, original_handler))
    lazy_samples = da.from_array(X, (10, -1, -1, -1)).map_blocks(interrupt_read, meta=X[:0])
    with dask.config.set(scheduler="synchronous"), pytest.raises(KeyboardInterrupt):
        tt.fit(lazy_samples)
    assert counts_during_reads == [{1}]
    assert get_blas_thread_counts() == {3}
    assert compute_relative_error(tt.fit(X, (9, 81), "hardtth").to_dense(), compute_sample_covariance(X)) < 1e-10
