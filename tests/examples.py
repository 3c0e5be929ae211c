"""Seeded data sets and helpers that several test files share."""

import threading
from contextlib import contextmanager

import numpy as np
import pandas as pd
import xarray as xr
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

from ttcov_nb.config import Config
from ttcov_nb.fitter import Fitter
from ttcov_nb.labeled.array_layout import Layout

DIMS = ("variable", "lat", "lon")
ITERATIVE_CONFIG = Config(max_dense_size=0, conditioning_rtol=1e-10, calibration_rtol=1e-10, calibration_value_count=1)


def make_smooth_fields(n, shape=(3, 8, 9), seed=0):
    """Smooth, nonseparable fields with two strong patterns, so that the default estimator uses all its terms."""
    rng = np.random.default_rng(seed)
    p, q, r = shape
    frequencies = np.hypot(np.fft.fftfreq(2 * q)[:, None], np.fft.fftfreq(2 * r))
    spectra = (0.08 + frequencies) ** -np.linspace(2.0, 3.0, p)[:, None, None]
    waves = np.fft.ifft2(np.fft.fft2(rng.normal(size=(n, p, 2 * q, 2 * r))) * spectra).real[..., :q, :r]
    waves = np.einsum("ab,nbqr->naqr", np.eye(p) + 0.4, waves / waves.std(axis=(0, 2, 3), keepdims=True))
    patterns = np.tensordot(rng.normal(size=(n, 2)), waves[:2], 1)
    return 5 + (waves + patterns) * np.exp(0.15 * rng.normal(size=shape))


def make_traveling_wave(n, shape=(6, 3, 7), seed=0):
    """A plane wave of random phase along the outer modes, plus white noise."""
    rng = np.random.default_rng(seed)
    first, middle, last = np.ogrid[: shape[0], : shape[1], : shape[2]]
    phase = rng.uniform(0, 2 * np.pi, (n, 1, 1, 1))
    return 2 * (1 + 0.2 * middle) * np.cos(0.9 * first - 0.7 * last + phase) + 0.3 * rng.normal(size=(n, *shape))


def make_data_array(X):
    n, p, q, r = X.shape
    coords = {
        "time": np.datetime64("2020-01-01") + np.arange(n).astype("m8[D]"),
        "variable": list("tuvwxyz"[:p]),
        "lat": 10.1 + 2.3 * np.arange(q),
        "lon": -20.7 + 1.1 * np.arange(r),
    }
    return xr.DataArray(X, coords, name="field", attrs={"units": "K"})


def make_dataset(X):
    ds = make_data_array(X).to_dataset("variable")
    for name, units in zip(ds, ("K", "m/s", "Pa")):
        ds[name].attrs["units"] = units
    return ds


def make_unusual_labels(X):
    """DataArrays (time, 3, 4, 5) with uncommon coordinate types, attributes and dim names."""
    unlabeled = xr.DataArray(X, dims=("time", "a", "y", "x"))
    stations = pd.MultiIndex.from_product([["north", "south"], [1.5, 2.5]], names=["region", "height"])
    grid = np.add.outer(np.arange(4.0), 0.1 * np.arange(5))
    attrs = {"flag": True, "nothing": None, "nested": {"a": (1, 2)}, "range": np.array([0, 9], "f4"), "units": "m"}
    return {
        "none": unlabeled,
        "curvilinear": unlabeled.assign_coords(
            latitude=(("y", "x"), grid, attrs), longitude=(("x", "y"), -grid.T), z=2.0
        ),
        "multiindex": unlabeled.assign_coords(xr.Coordinates.from_pandas_multiindex(stations, "y")),
        "cftime": unlabeled.assign_coords(
            x=xr.date_range("2001-02-28", periods=5, calendar="360_day", use_cftime=True),
            y=xr.date_range("2001-02-28", periods=4, calendar="standard", use_cftime=True),
        ),
        "times": unlabeled.assign_coords(x=np.arange(5).astype("M8[s]"), y=np.arange(4).astype("m8[ms]")),
        "strings": unlabeled.assign_coords(
            a=["<b>", "$x_", "é\"'"], y=np.array([b"a", b"b", b"c", b"d"]), ok=("a", [True] * 3)
        ),
        "variable-width text": unlabeled.assign_coords(name=("a", np.array(["é", "bb", ""], "T"))),
        "objects": unlabeled.assign_coords(a=np.array(["a", 1, 2.5], object), y=pd.interval_range(0, 4)),
        "taken names": unlabeled.rename(a="j", y="lat", x="lat_2").assign_coords(
            lat=np.arange(4, dtype="i2"), sample=1
        ),
    }


def make_local_fields(n, shape=(2, 10, 12), seed=0, noise=0.1):
    """Smoothed noise with a nonstationary length scale, which no short sum of Kronecker products fits."""
    p, q, r = shape
    coordinates = np.indices((q, r)).reshape(2, -1).T
    lengths = 0.9 + 0.7 * np.sin(0.9 * coordinates.sum(axis=1))[:, None] ** 2
    smoother = np.exp(-np.sum((coordinates[:, None] - coordinates) ** 2, axis=2) / (2 * lengths**2))
    rng = np.random.default_rng(seed)
    fields = rng.normal(size=(n, p, q * r)) @ (smoother / np.linalg.norm(smoother, axis=1, keepdims=True)).T
    return ((np.eye(p) + 0.5) @ fields).reshape(n, *shape) + noise * rng.normal(size=(n, *shape))


def make_canceling_fields(n, shape=(2, 10, 12), seed=0):
    """Local fields whose second variable has an area mean near zero, as winds do."""
    X = make_local_fields(n, shape, seed)
    X[:, 1] -= 0.9 * X[:, 1].mean(axis=(1, 2), keepdims=True)
    return X


def make_complex_fields(n, shape=(2, 7, 8), seed=0):
    """Circular complex fields, with a linear phase along the last mode."""
    real_part = make_local_fields(n, shape, seed)
    imaginary_part = make_local_fields(n, shape, seed + 1000)
    return (real_part + 1j * imaginary_part) * np.exp(0.7j * np.arange(shape[2]))


def make_stationary_fields(n, shape=(12, 14), seed=0):
    """Gaussian-filtered noise of unit variance, plus white noise of standard deviation 0.3."""
    rng = np.random.default_rng(seed)
    fields = gaussian_filter(rng.normal(size=(n, *shape)), 1.5, mode="wrap", axes=range(1, len(shape) + 1))
    return fields / fields.std() + 0.3 * rng.normal(size=fields.shape)


def make_factor_samples(n, shape, factor_count, noise_variance, seed=0):
    """Samples of a factor model with unstructured loadings, and their true covariance."""
    rng = np.random.default_rng(seed)
    cell_count = np.prod(shape)
    loadings = rng.normal(size=(factor_count, cell_count)) / factor_count**0.5
    rows = rng.normal(size=(n, factor_count)) @ loadings + noise_variance**0.5 * rng.normal(size=(n, cell_count))
    return rows.reshape(n, *shape), loadings.T @ loadings + noise_variance * np.eye(cell_count)


def add_gaps(X, fraction, seed=0):
    """Replace each value by NaN independently, with probability ``fraction``."""
    return np.where(np.random.default_rng(seed).random(X.shape) < fraction, np.nan, X)


def add_clouds(X, fraction):
    """Replace ``fraction`` of the values of X (n, p, q, r) by NaN, in contiguous regions of the last two modes."""
    # No data set has this seed. With theirs, the clouds would cover their low values, and not be missing at random.
    cloudiness = gaussian_filter(np.random.default_rng(999).normal(size=X.shape), (0, 9, 1.5, 1.5))
    return np.where(cloudiness < np.quantile(cloudiness, fraction), np.nan, X)


def fit_with_config(X, config, ranks="auto", method="regularized", n_iter=10, penalty=None, **options):
    """`tt.fit` on an array, with other settings than the defaults. The model keeps them."""
    layout = Layout.from_shape(X.shape[1:])
    fitter = Fitter(X.reshape(len(X), *layout.shape), layout, config=config, **options)
    return fitter.fit(ranks, method, n_iter, penalty, progress=False)


@contextmanager
def record_calls():
    """Collect the names of the Python functions that any thread calls."""
    names = set()
    threading.setprofile_all_threads(lambda frame, event, argument: names.add(frame.f_code.co_name))
    try:
        yield names
    finally:
        threading.setprofile_all_threads(None)


def make_station_record(n, station_count, autocorrelation=0.0, seed=0, correlation_length=0.7):
    """Series of unit variance, with an exponential correlation in space, that are AR(1) in time."""
    rng = np.random.default_rng(seed)
    points = rng.random((station_count, 2))
    correlation = np.exp(-np.linalg.norm(points[:, None] - points, axis=-1) / correlation_length)
    return add_persistence(rng.multivariate_normal(np.zeros(station_count), correlation, n), autocorrelation)


def add_persistence(X, autocorrelation):
    """Make independent zero-mean samples AR(1) in time, with the same covariance."""
    record = X.copy()
    for index in range(1, len(record)):
        record[index] = autocorrelation * record[index - 1] + (1 - autocorrelation**2) ** 0.5 * X[index]
    return record


def compute_rms(values):
    return float(np.sqrt(np.mean(np.abs(values) ** 2)))


def create_array(shape, storage):
    values = np.random.default_rng(0).integers(-9, 9, shape).astype(float)
    if storage == "read-only":
        values.flags.writeable = False
        return values
    if storage == "strided":
        return np.repeat(values, 2, axis=-1)[..., ::2]
    return np.asfortranarray(values) if storage == "fortran" else values.astype(storage)


@st.composite
def shapes_and_ranks(draw, max_length=5):
    p, q, r = (draw(st.integers(1, max_length)) for _ in range(3))
    return (p, q, r), (draw(st.integers(1, min(p * p, 6))), draw(st.integers(1, min(r * r, 6))))
