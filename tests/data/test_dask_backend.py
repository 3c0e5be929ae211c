"""Fits and operations on dask arrays, against the same data in memory."""

import os
import weakref

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from examples import DIMS, fit_with_config, make_dataset, make_smooth_fields
from numpy.testing import assert_allclose, assert_array_equal
from reference import compute_relative_error

from ttcov_nb.config import Config
from ttcov_nb.data.dask_backend import load_array

CELL_COUNT = 3 * 8 * 9
# With these sizes, small arrays take the code paths of large ones.
SMALL_TASKS = Config(
    block_values=4 * CELL_COUNT,
    max_materialized_values=20 * CELL_COUNT,
    dask_task_values=8 * CELL_COUNT,
    dask_batch_values=16 * CELL_COUNT,
)
CHUNKS = [(1, -1, -1, -1), (7, 2, 5, 4), (-1, 1, 4, -1), -1]


@pytest.mark.parametrize("chunks", [*CHUNKS, ((3, 0, 38), (1, 2), (8,), (2, 7))])
def test_load_array_matches_source(chunks):
    X = make_smooth_fields(41).astype("f4")
    loaded = load_array(da.from_array(X, chunks), SMALL_TASKS)
    assert_array_equal(loaded, X.astype(float), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("chunks", CHUNKS)
@pytest.mark.parametrize("method", ["regularized", "hardtth"])
def test_fit_is_independent_of_chunks(chunks, method):
    X = make_smooth_fields(41).astype("f4")
    X[5] = np.nan
    X[:, :, 0, :2] = np.nan
    X[9, 1, 4] = np.nan
    expected = fit_with_config(X, SMALL_TASKS, (2, 2), method).to_dense()
    actual = fit_with_config(da.from_array(X, chunks), SMALL_TASKS, (2, 2), method).to_dense()
    assert_allclose(actual, expected, atol=1e-9 * np.nanmax(expected))


def test_lazy_fit_reads_twice_and_retains_few_chunks():
    X = make_smooth_fields(400)
    read_lengths = []
    chunk_references = []
    retained_counts = []

    def read_chunk(block):
        chunk = block.copy()
        read_lengths.append(len(chunk))
        chunk_references.append(weakref.ref(chunk))
        retained_counts.append(sum(reference() is not None for reference in chunk_references))
        return chunk

    lazy_samples = da.from_array(X, (8, -1, -1, -1)).map_blocks(read_chunk, meta=X[:0])
    with dask.config.set(num_workers=2):
        model = fit_with_config(lazy_samples, SMALL_TASKS, (2, 2), "hardtth")
    assert_allclose(model.to_dense(), fit_with_config(X, SMALL_TASKS, (2, 2), "hardtth").to_dense(), atol=1e-10)
    assert sum(read_lengths) == 2 * len(X)
    assert 1 <= max(retained_counts) <= 6  # of 50 chunks


@pytest.mark.parametrize("method_name", ["whiten", "mahalanobis", "impute"])
def test_per_sample_operation_is_lazy(method_name):
    dataset = make_dataset(make_smooth_fields(30))
    operation = getattr(dataset.ttcov.fit(DIMS), method_name)
    incomplete = dataset.where(dataset.lat != dataset.lat[2])
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("the result was computed eagerly")):
        actual = operation(incomplete.chunk(time=7, lon=4))
    assert dask.is_dask_collection(actual)
    expected = operation(incomplete)
    if method_name != "mahalanobis":
        actual = actual.to_dataarray()
        expected = expected.to_dataarray()
    assert_allclose(actual, expected, rtol=1e-7, atol=1e-9)


@pytest.mark.slow
def test_fit_on_cluster_recovers_from_worker_exit(tmp_path):
    X = make_smooth_fields(200)
    exit_marker = tmp_path / "worker_exited"

    def read_chunk(block, block_id=None):
        if block_id[0] == 12 and not exit_marker.exists():
            exit_marker.touch()
            os._exit(1)
        return block

    expected = fit_with_config(X, SMALL_TASKS, (2, 2))
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster):
        lazy_samples = da.from_array(X, (8, -1, -1, -1)).map_blocks(read_chunk, meta=X[:0])
        model = fit_with_config(lazy_samples, SMALL_TASKS, (2, 2))
        distances = model.mahalanobis(lazy_samples).compute()
    assert exit_marker.exists()
    assert compute_relative_error(model.to_dense(), expected.to_dense()) < 1e-9
    assert_allclose(distances, expected.mahalanobis(X))
