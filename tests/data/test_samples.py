"""Blocks of samples."""

import dask.array as da
import numpy as np
import pytest
from examples import fit_with_config, make_smooth_fields
from numpy.testing import assert_allclose, assert_array_equal
from reference import compute_relative_error

from ttcov_nb.config import Config
from ttcov_nb.data.samples import Samples

X = make_smooth_fields(100, (2, 2, 3))
SMALL_BLOCKS = Config(block_values=36, max_materialized_values=30 * 12, dask_task_values=100)


def add_seeded_noise(block, positions):
    return block + np.random.default_rng(positions[0]).normal(size=block.shape)


@pytest.mark.parametrize("source", [X, da.from_array(X, (7, 1, 2, 2))], ids=["numpy", "dask"])
@pytest.mark.parametrize("block_values", [1, 100, 10**6])
def test_seeded_step_gives_same_rows_in_every_pass(source, block_values):
    expected = Samples.from_array(X, config=SMALL_BLOCKS).map(add_seeded_noise).to_array()
    samples = Samples.from_array(source, config=SMALL_BLOCKS).map(add_seeded_noise)
    assert_array_equal(np.concatenate(samples.sum_blocks(lambda block: (block,), block_values)), expected)


@pytest.mark.parametrize(
    "rows", [slice(10, 30), slice(None, None, 5), np.arange(100) % 5 == 1, np.arange(20) ** 2 // 4]
)
def test_take_selects_rows_and_scales_divisor(rows):
    subset = Samples.from_array(X, divisor=50).take(rows)
    assert_array_equal(subset.to_array(), X[rows])
    assert_array_equal(subset.sample_indices, np.arange(100)[rows])
    assert subset.divisor == 10


def test_subset_has_evenly_spaced_runs_within_limit():
    subset = Samples.from_array(X, config=SMALL_BLOCKS).take_subset()
    assert_array_equal(subset.sample_indices.reshape(5, 6), np.add.outer([0, 23, 47, 70, 94], np.arange(6)))
    assert_array_equal(subset.to_array(), X[subset.sample_indices])


def test_condensed_rows_have_same_second_moments():
    rows = (X + 1j * X[::-1]).reshape(100, -1)
    condensed = Samples.from_array(rows.reshape(X.shape)).condense().to_array().reshape(12, 12)
    assert_allclose(condensed.T @ condensed.conj(), rows.T @ rows.conj())


@pytest.mark.parametrize("method", ["regularized", "kronecker", "hardtth"])
@pytest.mark.parametrize("center", [True, False])
def test_fit_is_independent_of_condensing(method, center):
    samples = make_smooth_fields(1500, (3, 4, 5))
    samples -= samples.mean(axis=2, keepdims=True)
    no_condensing = Config(max_condensed_cells=0)
    actual = fit_with_config(samples, Config(), method=method, center=center)
    expected = fit_with_config(samples, no_condensing, method=method, center=center)
    assert compute_relative_error(actual.to_dense(), expected.to_dense()) < 1e-8
    assert dict(actual.diagnostics.scores) == pytest.approx(dict(expected.diagnostics.scores))
