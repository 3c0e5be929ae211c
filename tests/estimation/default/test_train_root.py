"""The square root of a residual train."""

import numpy as np
import pytest
from examples import make_local_fields

from ttcov_nb.config import DEFAULT_CONFIG
from ttcov_nb.data.samples import Samples
from ttcov_nb.estimation.default.residual_train import WhitenedSamples, fit_residual_train
from ttcov_nb.estimation.default.train_root import compute_train_root

pytestmark = pytest.mark.slow


def test_root_is_continuous_in_a_large_residual():
    X = make_local_fields(60, (2, 8, 8), noise=0.5)
    whitened = WhitenedSamples.from_samples(Samples.from_array(X / X.std()))
    residual = fit_residual_train(whitened, (1, 8), 2, 0.0, DEFAULT_CONFIG)
    train = residual.train

    def compute_root(scale):
        return compute_train_root(
            residual._replace(train=train.replace_core(scale * train.W)), DEFAULT_CONFIG
        ).to_dense()

    roots = np.array([compute_root(scale) for scale in np.linspace(0.5, 2, 200)])
    changes = np.linalg.norm(np.diff(roots, axis=0).reshape(199, -1), axis=1)
    assert changes.max() < 5 * np.median(changes)
