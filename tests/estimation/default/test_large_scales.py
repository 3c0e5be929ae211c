"""The default gives large-scale indices the covariance that they have in the samples."""

import numpy as np
import pytest
from examples import make_canceling_fields, make_complex_fields, make_local_fields
from numpy.testing import assert_allclose

import ttcov_nb as tt


def make_masked_fields():
    samples = make_local_fields(50)
    samples[:, :, :3, :4] = np.nan
    return samples


def make_average_referenced_fields():
    samples = make_local_fields(50)
    return samples - samples.mean(axis=2, keepdims=True)


def test_one_mode_keeps_the_variance_of_the_mean_and_of_the_first_eof():
    truth = np.exp(-np.abs(np.subtract.outer(np.arange(200), np.arange(200))) / 4) + 0.2
    model = tt.fit(np.random.default_rng(1).multivariate_normal(np.zeros(200), truth, 400))

    assert model.variance_of(1 / 200) == pytest.approx(truth.mean(), rel=0.2)
    assert model.eofs(1).variances[0] == pytest.approx(np.linalg.eigvalsh(truth)[-1], rel=0.2)


@pytest.mark.parametrize(("variable", "max_ratio"), [(0, 1.2), (1, 3.3)], ids=["adding", "canceling"])
def test_area_mean_keeps_its_variance(variable, max_ratio):
    samples = make_canceling_fields(40)
    weights = np.zeros(samples.shape[1:])
    weights[variable] = 1

    assert 0.8 < tt.fit(samples).variance_of(weights) / samples[:, variable].sum(axis=(1, 2)).var(ddof=1) < max_ratio


@pytest.mark.slow
@pytest.mark.parametrize("samples", [make_masked_fields(), make_average_referenced_fields(), make_complex_fields(50)])
def test_root_marginal_and_saved_model_match_the_dense_matrix(samples, tmp_path):
    model = tt.fit(samples)
    model.save(tmp_path / "model.nc")
    dense = np.nan_to_num(model.to_dense())
    cells = np.arange(len(dense)).reshape(samples.shape[1:])[:, 1:, 2:7].ravel()
    marginal = model.isel(np.s_[:, 1:, 2:7])

    assert "large_scales" in model.diagnostics.variance_shares
    assert np.linalg.eigvalsh(dense)[0] > -1e-9
    for actual, expected in [
        (model, dense),
        (tt.load(tmp_path / "model.nc"), dense),
        (marginal, dense[np.ix_(cells, cells)]),
    ]:
        root = actual.sqrt()
        assert_allclose(root @ (root.H @ np.eye(len(expected))), expected, atol=1e-6)
