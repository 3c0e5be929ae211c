"""Mahalanobis distances under refits that omit each fold."""

import numpy as np
from examples import make_local_fields
from numpy.testing import assert_allclose

import ttcov_nb as tt

X = make_local_fields(500)
TRAINING = X[:100]
TEST = X[200:]


def test_held_out_distances_give_calibrated_threshold():
    model = tt.fit(TRAINING)
    distances = model.diagnostics.held_out_distances
    assert distances.shape == (100,)
    test_distances = model.mahalanobis(TEST)
    assert 0 < np.mean(test_distances > np.quantile(distances, 0.95)) < 0.08
    assert np.mean(test_distances > np.quantile(model.mahalanobis(TRAINING), 0.95)) > 0.2


def test_held_out_distances_are_independent_of_later_changes_to_samples():
    samples = TRAINING[:30].copy()
    model = tt.fit(samples)
    samples[:] = 0
    assert_allclose(model.diagnostics.held_out_distances, tt.fit(TRAINING[:30]).diagnostics.held_out_distances)
