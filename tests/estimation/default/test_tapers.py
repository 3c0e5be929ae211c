"""Localization is learned from correlations, without coordinates."""

import numpy as np
import pytest
from examples import make_local_fields
from numpy.testing import assert_allclose
from reference import compute_relative_error
from sklearn.covariance import LedoitWolf

import ttcov_nb as tt
from ttcov_nb.config import Config
from ttcov_nb.covariance.whitening import Whitening
from ttcov_nb.estimation.default.tapers import fit_label_graphs, fit_tapers


@pytest.mark.parametrize("length", [200, 450])
def test_narrow_root_is_sparse_and_its_taper_is_gaussian(length):
    distances = np.abs(np.subtract.outer(np.arange(length), np.arange(length)))
    ones = (np.ones(length),) * 3
    whitening = Whitening(ones, (np.eye(length),) * 3, ones)
    root = fit_tapers(fit_label_graphs([np.exp(-distances / 5)] * 3, whitening, Config()), whitening.shape, Config())[
        "narrow"
    ][0]
    assert np.count_nonzero(root) < 16 * length
    # Away from the ends, the heat kernel on a line is a Gaussian. This one has an area of 8 labels.
    middle = length // 2
    assert_allclose(root @ root[middle], np.exp(-np.pi * (distances[middle] / 8) ** 2), atol=0.04)


def test_localization_is_equivariant_to_label_order():
    X = make_local_fields(340)
    rng = np.random.default_rng(0)
    model = tt.fit(X[:40])
    assert sum(share for name, share in model.diagnostics.variance_shares.items() if "local" in name) > 0.2
    permutations = np.ix_(*(rng.permutation(length) for length in X.shape[1:]))
    cells = np.arange(240).reshape(X.shape[1:])[permutations].ravel()
    permuted = tt.fit(X[:40][:, *permutations])
    assert compute_relative_error(permuted.to_dense(), model.to_dense()[np.ix_(cells, cells)]) < 1e-6


def test_unordered_stations_outscore_ledoit_wolf():
    stations = make_local_fields(340)[:, 0].reshape(340, -1)[:, np.random.default_rng(0).permutation(120)]
    training, test = np.split(stations, [40])
    assert tt.fit(training).score(test) > LedoitWolf().fit(training).score(test) + 0.3 * 120
