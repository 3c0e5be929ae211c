"""Sparse inverse Cholesky factors, against dense regressions."""

import numpy as np
import pytest
from examples import make_complex_fields, make_local_fields
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import ttcov_nb as tt
from ttcov_nb.linalg.vecchia import NeighborPattern, sparsify_precision


@pytest.fixture(scope="module", params=[make_local_fields, make_complex_fields])
def covariance(request):
    samples = request.param(60, (2, 7, 8))
    samples[:, :, 0, :3] = np.nan
    return tt.fit(samples, (2, 2))._estimate.covariance


def read_entries(covariance, pattern):
    pairs = pattern.pairs
    return covariance.compute_standardized_pairs(pairs) * pairs.take_products(covariance.scales)


def test_pair_entries_match_the_dense_matrix(covariance):
    pattern = NeighborPattern(covariance.mode_correlations, covariance.support, 9)
    rows = pattern.pairs.take_rows(np.arange(covariance.support.size))

    assert_allclose(read_entries(covariance, pattern), covariance.to_dense()[rows, pattern.pairs.partners], atol=1e-7)


@pytest.mark.parametrize("neighbor_count", [1, 9, 200])
def test_each_row_is_a_standardized_regression_residual(covariance, neighbor_count):
    pattern = NeighborPattern(covariance.mode_correlations, covariance.support, neighbor_count)
    factor = pattern.compute_factor(read_entries(covariance, pattern), jitter=0).toarray()
    products = factor @ covariance.to_dense()[np.ix_(pattern.cells, pattern.cells)]

    assert sorted(pattern.cells) == list(np.flatnonzero(covariance.support))
    assert list(np.count_nonzero(factor, axis=1)) == [min(rank, neighbor_count) + 1 for rank in range(len(factor))]
    assert_allclose(products[np.tril(factor, -1) != 0], 0, atol=1e-6)
    assert_allclose(np.vecdot(factor, products), 1, atol=1e-6)


@given(st.integers(0, 1000), st.integers(20, 40))
def test_sparsifying_commutes_with_a_permutation(seed, size):
    rng = np.random.default_rng(seed)
    matrix = np.cov(rng.normal(size=(size, 3 * size)).cumsum(axis=0))
    order = np.ix_(*[rng.permutation(size)] * 2)

    assert_allclose(sparsify_precision(matrix[order], 5, 0.0), sparsify_precision(matrix, 5, 0.0)[order], rtol=1e-7)
