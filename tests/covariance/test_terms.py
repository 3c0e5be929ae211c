"""Products and closed-form entries of each term, and of their sum, against matrices built from the definitions."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import compute_dense_train, compute_relative_error

from ttcov_nb.config import Config
from ttcov_nb.covariance.covariance import Covariance, WeightedTerm
from ttcov_nb.covariance.terms import (
    DiagonalTerm,
    LowRankTerm,
    ScaledTerm,
    SeparableTerm,
    SquaredTrainTerm,
    TaperedTerm,
    Term,
    TrainTerm,
)
from ttcov_nb.covariance.traces import compute_partial_trace, compute_traced_norm


@dataclass(frozen=True, eq=False)
class MinimalTerm(Term):
    """Implements only the abstract methods, as the terms of old file formats do."""

    term: Term

    def matvec(self, x):
        return self.term.matvec(x)

    def diagonal(self):
        return self.term.diagonal()

    def to_dense(self):
        return self.term.to_dense()

    def take(self, labels):
        return MinimalTerm(self.term.take(labels))


def make_covariance(shape, is_complex, seed, train_ranks=(2, 3)):
    """A sum of every kind of term, with a mask, and its dense matrix."""
    rng = np.random.default_rng(seed)

    def draw(*size):
        return rng.normal(size=size) + 1j * rng.normal(size=size) if is_complex else rng.normal(size=size)

    def square(matrix):
        return matrix @ matrix.conj().T

    def draw_taper_roots(rank):
        roots = [rng.normal(size=(length, rank)) for length in shape]
        return tuple(root / np.linalg.norm(root, axis=1, keepdims=True) for root in roots)

    p, q, r = shape
    J, K = train_ranks
    rows = draw(3, *shape)
    other_rows = draw(2, *shape)
    empirical = square(rows.reshape(3, -1).T)
    other_empirical = square(other_rows.reshape(2, -1).T)
    narrow = draw_taper_roots(3)
    wide = draw_taper_roots(1)
    roots = tuple(draw(length, length + 1) for length in shape)
    spectral_scales = rng.uniform(0.5, 2, (p + 1, q + 1, r + 1))
    scales = rng.uniform(0.5, 2, shape)
    factors = (draw(J, p, p), draw(J, K, q, q), draw(K, r, r))
    hermitian_factors = tuple(factor + factor.conj().swapaxes(-1, -2) for factor in factors)
    squared_train = square(compute_dense_train(*factors))
    terms_and_matrices = [
        (TaperedTerm(rows, narrow), empirical * square(reduce(np.kron, narrow))),
        (TaperedTerm(rows.copy(), wide), empirical * square(reduce(np.kron, wide))),
        (TaperedTerm(other_rows, narrow), other_empirical * square(reduce(np.kron, narrow))),
        (LowRankTerm(rows), empirical),
        (LowRankTerm(other_rows), other_empirical),
        (DiagonalTerm(scales), np.diag(scales.ravel())),
        (SeparableTerm(roots), square(reduce(np.kron, roots))),
        (SeparableTerm(roots, spectral_scales), square(reduce(np.kron, roots) * spectral_scales.ravel())),
        (ScaledTerm(SquaredTrainTerm(factors), scales), squared_train * np.outer(scales, scales)),
        (TrainTerm(hermitian_factors), compute_dense_train(*hermitian_factors)),
        (MinimalTerm(SquaredTrainTerm(factors)), squared_train),
    ]
    terms = {}
    dense = 0
    for index, (term, matrix) in enumerate(terms_and_matrices):
        weight = rng.uniform(0.5, 1) / np.abs(matrix).max()
        terms[str(index)] = WeightedTerm(weight, term)
        dense = dense + weight * matrix
    support = rng.random(shape) < 0.9
    return Covariance(terms, support), dense * np.outer(support, support)


SHAPES = st.tuples(*[st.integers(1, 6)] * 3)


@given(SHAPES, st.booleans(), st.integers(0, 1000))
def test_products_match_the_definition(shape, is_complex, seed):
    covariance, dense = make_covariance(shape, is_complex, seed)
    x = np.random.default_rng(seed).normal(size=(3, *shape))
    expected = (x.reshape(3, -1) @ dense.T).reshape(x.shape)
    assert_allclose(covariance.matvec(x), expected, atol=1e-11)
    assert_allclose(covariance.matvec(1e60 * x, single_precision=True) / 1e60, expected, atol=1e-4)
    assert_allclose(covariance.to_dense(), dense, atol=1e-12)
    assert_allclose(covariance.diagonal.ravel(), dense.diagonal().real, atol=1e-12)


@given(SHAPES, st.booleans(), st.integers(0, 1000), st.sampled_from([0.05, 0.5, 1]), st.sampled_from([0.05, 0.5, 1]))
def test_entries_match_the_definition(shape, is_complex, seed, row_fraction, column_fraction):
    covariance, dense = make_covariance(shape, is_complex, seed)
    rng = np.random.default_rng(seed)
    rows, columns = (
        np.sort(rng.permutation(len(dense))[: 1 + int(fraction * len(dense))])
        for fraction in (row_fraction, column_fraction)
    )
    assert_allclose(covariance.compute_entries(rows, columns), dense[np.ix_(rows, columns)], atol=1e-12)
    tabulated = covariance.tabulate([np.inf] * 3)
    assert_allclose(tabulated.compute_entries(rows, columns), dense[np.ix_(rows, columns)], atol=1e-12)


@given(SHAPES, st.booleans(), st.booleans(), st.integers(0, 1000), st.sampled_from([0, 0.1, 0.7]))
def test_weighted_rows_match_the_definition(shape, is_complex, has_complex_weights, seed, density):
    covariance, dense = make_covariance(shape, is_complex, seed)
    rng = np.random.default_rng(seed)
    rows, columns = (np.sort(rng.permutation(len(dense))[: 1 + len(dense) // 2]) for _ in range(2))
    weights = rng.normal(size=(5, len(rows))) * (rng.random((5, len(rows))) < density)
    if has_complex_weights:
        weights = weights * np.exp(1j * rng.normal(size=weights.shape))
    actual = covariance.compute_entries(rows, columns, scipy.sparse.csr_array(weights))
    assert_allclose(actual, weights @ dense[np.ix_(rows, columns)], atol=1e-11)


def test_entries_of_a_sparse_taper_include_distant_rows():
    rng = np.random.default_rng(0)
    root = (np.eye(10, 11) + np.eye(10, 11, 1)).repeat(3, axis=0) / 2**0.5
    term = TaperedTerm(rng.normal(size=(3, 4, 1, 30)), (np.eye(4), np.ones((1, 1)), root))
    covariance = Covariance({"local": WeightedTerm(1.0, term)}, np.ones((4, 1, 30), bool))
    dense = term.to_dense()
    columns = np.arange(33, 38)
    for rows in (np.arange(120), np.arange(100, 120)):
        assert_allclose(covariance.compute_entries(rows, columns), dense[np.ix_(rows, columns)], atol=1e-12)


def test_entries_with_tables_too_large_for_one_block():
    rng = np.random.default_rng(0)
    factors = (rng.normal(size=(6, 2, 2)), rng.normal(size=(6, 6, 90, 3)), rng.normal(size=(6, 2, 2)))
    covariance = Covariance({"train": WeightedTerm(1.0, SquaredTrainTerm(factors))}, np.ones((2, 90, 2), bool))
    root = compute_dense_train(*factors)
    cells = np.arange(360)
    assert compute_relative_error(covariance.compute_entries(cells, cells), root @ root.T) < 1e-13


@pytest.mark.parametrize("config", [Config(), Config(trace_box_cell_count=10, max_dense_norm_size=0)])
def test_partial_trace_and_its_norm_match_the_definition(config):
    covariance, dense = make_covariance((4, 3, 5), is_complex=False, seed=0)
    expected = np.einsum("abcadc->bd", dense.reshape(4, 3, 5, 4, 3, 5))
    assert_allclose(compute_partial_trace(covariance, (0, 2), config), expected)
    assert compute_traced_norm(covariance, (0, 2), config) == pytest.approx(np.linalg.norm(expected, 2), rel=1e-5)
