"""`tt.from_factors`."""

import pickle

import numpy as np
import pytest
import reference
import xarray as xr
from examples import DIMS, make_data_array, make_dataset, make_traveling_wave, make_unusual_labels
from numpy.testing import assert_allclose, assert_array_equal
from reference import compute_relative_error

import ttcov_nb as tt
from ttcov_nb.kernels import rearrange, train_matvec

SHAPE = (3, 4, 5)
X, TRUTH = tt.simulate.tensor_train(400, SHAPE, (2, 2), seed=0)
U, W, V = TRUTH.factors


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("method", ["hardtth", "tucker_hooi"])
def test_decomposition_layout_matches_fit_covariance(dtype, method):
    S = reference.compute_sample_covariance(tt.simulate.tensor_train(400, SHAPE, (2, 2), seed=0, dtype=dtype).samples)
    model = tt.from_factors(*tt.decompose(rearrange(S, *SHAPE), (2, 3), method))
    expected = tt.fit_covariance(S, SHAPE, (2, 3), method).to_dense()
    assert model.ranks == (2, 3)
    assert compute_relative_error(model.to_dense(), expected) < 1e-9
    assert_allclose(train_matvec(*model.factors, X[0]).ravel(), expected @ X[0].ravel(), rtol=1e-7)


@pytest.mark.parametrize("shape", [(6, 3, 7), (6, 7), (7,)])
def test_model_factors_round_trip(shape):
    samples = make_traveling_wave(60).reshape(60, -1)[:, : np.prod(shape)].reshape(60, *shape)
    fitted = tt.fit(samples, 3 if len(shape) > 1 else 1, "hardtth")
    model = tt.from_factors(*fitted.factors, mean=fitted.mean)
    assert compute_relative_error(model.to_dense(), fitted.to_dense()) < 1e-12
    assert_array_equal(model.mean, fitted.mean)
    assert tt.from_factors(*fitted.factors).variance().shape == shape


def test_factors_need_be_neither_orthonormal_nor_symmetric():
    rng = np.random.default_rng(0)
    A, B, C = (rng.integers(-3, 4, (length, length)) for length in SHAPE)
    factors = (np.stack([A, A.T]), np.array([[B, 0 * B], [0 * B, B.T]]), np.stack([C, C.T]))
    model = tt.from_factors(*factors)
    assert_allclose(model.to_dense(), reference.compute_dense_train(*factors), atol=1e-12)
    rows = model.factors.U.reshape(2, -1)
    assert_allclose(rows @ rows.T, np.eye(2), atol=1e-12)


@pytest.mark.parametrize("has_mask", [False, True])
def test_operations_match_dense_algebra(has_mask, tmp_path):
    mean = np.random.default_rng(0).normal(size=SHAPE)
    if has_mask:
        mean[0, 0, :2] = np.nan
    tt.from_factors(U, W, V, mean).save(tmp_path / "model.nc")
    model = pickle.loads(pickle.dumps(tt.load(tmp_path / "model.nc")))

    is_valid = ~np.isnan(mean.ravel())
    C = TRUTH.to_dense()[np.ix_(is_valid, is_valid)]
    x = X[0] + mean
    deviation = X[0].ravel()[is_valid]
    assert_allclose(model.to_dense()[np.ix_(is_valid, is_valid)], C, atol=1e-10 * C.max())
    assert_allclose(model.mahalanobis(x), deviation @ np.linalg.solve(C, deviation))
    assert_allclose(model.logdet(), np.linalg.slogdet(C)[1])
    assert_allclose(model.eofs(2).variances, np.linalg.eigvalsh(C)[:-3:-1], rtol=1e-6)
    x[1, 2] = np.nan
    expected, _ = reference.krige(C, mean.ravel()[is_valid], x.ravel()[is_valid])
    assert_allclose(model.impute(x).ravel()[is_valid], expected, rtol=1e-6)
    assert model.sample(2, seed=0).shape == (2, *SHAPE)
    assert_allclose(model.isel(np.s_[1:]).variance(), TRUTH.variance()[1:])
    assert "3 x 4 x 5" in repr(model)


def test_model_does_not_share_memory_with_arguments():
    arguments = [array.copy() for array in (U, W, V, X[0])]
    model = tt.from_factors(*arguments)
    for array in arguments:
        array[:] = 0
    assert compute_relative_error(model.to_dense(), TRUTH.to_dense()) < 1e-12
    assert_array_equal(model.mean, X[0])


LABELED_CASES = {
    "three modes": (make_data_array(X), DIMS),
    "stacked modes": (make_data_array(X), (("variable", "lon"), "lat")),
    "one mode": (make_data_array(X)[:, 0, 0], ("lon",)),
    "dataset": (make_dataset(X), DIMS),
    "dataset with one variable": (make_dataset(X)[["t"]], ("lat", "lon")),
    "multiindex": (make_unusual_labels(X)["multiindex"], ("a", "y", "x")),
    "no coordinates": (make_unusual_labels(X)["none"], ("a", "y", "x")),
}


@pytest.mark.parametrize("case", LABELED_CASES)
def test_labeled_factors_give_labeled_model(case, tmp_path):
    data, dims = LABELED_CASES[case]
    fitted = data.ttcov.fit(dims, "time", method="kronecker")
    tt.from_factors(*fitted.factors, mean=fitted.mean).save(tmp_path / "model.nc")
    model = tt.load(tmp_path / "model.nc")
    xr.testing.assert_identical(model.mean, fitted.mean)
    xr.testing.assert_allclose(model.variance(), fitted.variance())
    xr.testing.assert_allclose(model.mahalanobis(data), fitted.mahalanobis(data))


def test_labeled_factors_and_mean_align_by_label():
    data = make_data_array(X)
    fitted = data.ttcov.fit(DIMS, method="kronecker")
    first, middle, last = fitted.factors
    model = tt.from_factors(first, middle.isel(lat_2=[2, 0, 3, 1]), last, fitted.mean.isel(lon=slice(None, None, -1)))
    xr.testing.assert_allclose(model.mahalanobis(data), fitted.mahalanobis(data))
    with pytest.raises(ValueError, match=r"W must have 2 rank dim.*Transpose"):
        tt.from_factors(first, middle.transpose(), last)
    with pytest.raises(ValueError, match="other labels along 'lat_2'"):
        tt.from_factors(first, middle.assign_coords(lat_2=[1, 2, 3, 4]), last)
    with pytest.raises(TypeError, match="all DataArrays"):
        tt.from_factors(first, middle.values, last)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((U, V, W), ValueError, r"must have shapes.*got \(2, 3, 3\), \(2, 5, 5\)"),
        ((U[:1], W, V), ValueError, "must have shapes"),
        ((U[:, :2], W, V), ValueError, "must have shapes"),
        ((U[:0], W[:0], V), ValueError, "no empty axis"),
        (tt.hardtth(X[0], (2, 2)), ValueError, "U must hold flattened square matrices.*3"),
        ((U, W * np.nan, V), ValueError, "W has NaN"),
        ((U, W, np.triu(V)), ValueError, "not symmetric"),
        ((U, 1j * W, V), ValueError, "not Hermitian"),
        ((U, W * 1e200, V), ValueError, "Rescale"),
        ((U.astype(str), W, V), TypeError, "U must hold numbers"),
        ((U, W, V, np.ones(7)), ValueError, "mean"),
        ((U, W, V, np.inf), ValueError, "mean"),
        ((U, W, V, np.nan), ValueError, "mean"),
        ((U, W, V, 1j), TypeError, "mean"),
    ],
)
def test_error_message_names_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        tt.from_factors(*arguments)
