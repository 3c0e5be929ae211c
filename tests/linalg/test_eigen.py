"""Leading eigenpairs, against operators with known spectra."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from ttcov_nb.linalg.eigen import compute_block_eigenpairs, compute_spectral_norm, compute_top_eigenpairs

SIZE = 150
DECAYING = 1 / np.arange(1.0, SIZE + 1)
SPECTRA = {
    "decaying": DECAYING,
    "graded": 0.03 ** np.arange(SIZE),
    "indefinite": np.where(np.arange(SIZE) % 2, -5, 1) * DECAYING,
    "negative": -1 / DECAYING,
    "zero": np.zeros(SIZE),
    "identity": np.ones(SIZE),
    "rank 3": np.pad([3.0, 2.0, 1.0], (0, SIZE - 3)),
    "identity with 5 equal spikes": 1.0 + (np.arange(SIZE) < 5),
    "tiny": 1e-170 * DECAYING,
    "huge": 1e170 * DECAYING,
}


def make_hermitian(spectrum, dtype=float, seed=0):
    rng = np.random.default_rng(seed)
    entries = rng.normal(size=(len(spectrum), len(spectrum), 2)).view(complex)[..., 0]
    Q = np.linalg.qr(entries if dtype is complex else entries.real).Q
    return Q * spectrum @ Q.conj().T


def assert_eigenpairs_match(matrix, spectrum, count, rtol):
    values, vectors = compute_block_eigenpairs(lambda rows: rows @ matrix.T, len(matrix), count, rtol)
    scale = np.abs(spectrum).max() or 1.0
    assert_allclose(values, np.sort(spectrum)[::-1][:count], rtol=rtol, atol=1e-13 * scale)
    assert_allclose(vectors @ vectors.conj().T, np.eye(count), atol=1e-12)
    residual_norms = np.linalg.norm((vectors @ matrix.T - values[:, None] * vectors) / scale, axis=1)
    assert np.all(residual_norms <= rtol * np.abs(values) / scale + 1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("name", SPECTRA)
@pytest.mark.parametrize("count", [1, 2, 9, 37, 60])
def test_block_eigenpairs_match_spectrum(name, count):
    spectrum = SPECTRA[name]
    for matrix in (np.diag(spectrum), make_hermitian(spectrum), make_hermitian(spectrum, complex)):
        assert_eigenpairs_match(matrix, spectrum, count, 1e-10)


@pytest.mark.slow
@settings(max_examples=100)
@given(
    multiplicities=st.lists(st.integers(1, 8), min_size=1, max_size=6),
    count=st.integers(1, 20),
    dtype=st.sampled_from([float, complex]),
    rtol=st.sampled_from([1e-10, 2e-3]),
    relative_split=st.sampled_from([0, 0.1]),
)
def test_block_eigenpairs_include_repeated_eigenvalues(multiplicities, count, dtype, rtol, relative_split):
    repeats = multiplicities + [1] * (SIZE - len(multiplicities))
    spectrum = np.repeat(DECAYING, repeats)[:SIZE] * (1 + relative_split * rtol * np.sin(np.arange(SIZE)))
    assert_eigenpairs_match(make_hermitian(spectrum, dtype), spectrum, count, rtol)


def test_block_eigenpairs_converge_across_restarts():
    spectrum = np.linspace(1, 2, 400)
    assert_eigenpairs_match(make_hermitian(spectrum, complex), spectrum, 4, 1e-10)


@pytest.mark.parametrize("name", ["decaying", "indefinite", "zero", "tiny"])
@pytest.mark.parametrize("dtype", [float, complex])
def test_top_eigenpairs_match_spectrum(name, dtype):
    matrix = make_hermitian(SPECTRA[name], dtype)
    expected = np.sort(SPECTRA[name])[::-1][:4]
    values, vectors = compute_top_eigenpairs(lambda rows: rows @ matrix.T, SIZE, 4, 1e-10)
    assert_allclose(values, expected)
    assert_allclose(vectors @ matrix.T, values[:, None] * vectors, atol=1e-8 * expected[0])
    assert_allclose(compute_spectral_norm(matrix), expected[0])


def test_block_lanczos_resolves_eigenvalues_far_below_the_first():
    diagonal = np.append(1e13, np.linspace(1.3, 0.1, 179))
    values, _ = compute_block_eigenpairs(lambda rows: rows * diagonal, 180, 5, 1e-10)
    np.testing.assert_allclose(values, diagonal[:5], rtol=0.02)
