"""Fitting and filling of arrays and tables, fitting of covariance matrices, and loading of saved models."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

import numpy as np
import xarray as xr

from .data.symmetry import require_hermitian
from .estimation.from_matrix import estimate_from_covariance
from .estimation.options import Options, Penalty, RankSpec
from .factorization import TENSOR_METHODS
from .filling.result import FillResult
from .fitter import Fitter
from .io import storage
from .labeled.prepare import prepare_array_or_table, prepare_covariance, prepare_samples
from .labeled.record import Record
from .linalg.elementwise import to_double
from .model import Model
from .runtime.blas import limit_blas_threads
from .validation import check_count


def fit(
    X: Any,
    ranks: RankSpec = "auto",
    method: str = "regularized",
    n_iter: int = 10,
    center: bool = True,
    *,
    groups: Any = None,
    sample_weight: Any = None,
    classes: Any = None,
    robust: bool = True,
    penalty: Penalty = None,
    progress: bool = True,
) -> Model:
    """Estimate the covariance of samples with one, two or three modes.

    Parameters
    ----------
    X : array of shape (n, p, q, r), (n, p, r) or (n, q), or DataFrame
        A NumPy, masked or dask array, real or complex. NaN marks a missing value. It is never changed.
        A DataFrame has one row per sample and one column per cell, and each level of its columns is a mode. Its
        model takes and returns pandas objects, matched by column name.
    ranks : "auto", (J, K) or int
        ``"auto"`` chooses on held-out samples. The paper's estimators also take ``"threshold"`` (rule (13)),
        ``"effective"`` (the effective rank), or a float below 1, the relative error to allow.
        ``"kronecker"`` and ``"prls"`` do not use it.
    method : str
        ``"regularized"``, which is always positive definite; ``"kronecker"``, the separable fit; or one of the
        paper's estimators: ``"hardtth"``, ``"tt_hosvd"``, ``"tucker"``, ``"tucker_hooi"`` and ``"prls"``.
    n_iter : int
        Iterations of Algorithm 1 or HOOI. The default method stops sooner once it has converged.
    center : bool
        Subtract the mean and divide by n - 1; otherwise divide by n, as the paper does.
    groups : array of shape (n,), optional
        Samples with the same label are held out together. By default contiguous blocks are.
        For a DataFrame, this and the next two may also be a Series, or the name of a level of the index.
    sample_weight : array of shape (n,), optional
        How much each sample counts, like the ``aweights`` of `numpy.cov`. Only their ratios matter.
    classes : array of shape (n,), optional
        Each class's own mean is removed, which gives the pooled covariance. The model's mean is the overall one.
    robust : bool
        For the default method: exclude corrupt samples and values, and downweight outlying samples. ``False``
        gives every sample its full weight, as the other methods always do.
    penalty : float or (float, float), optional
        For ``"prls"``, the nuclear-norm penalties, by default chosen on held-out samples. For the paper's other
        estimators, a rank penalty: components whose squared singular value exceeds it are kept.
    progress : bool
        Show a progress bar if the fit takes more than two seconds.

    Returns
    -------
    Model

    Examples
    --------
    >>> import ttcov_nb as tt
    >>> X, truth = tt.simulate.tensor_train(300, shape=(3, 4, 5), ranks=(2, 2), seed=0)
    >>> tt.fit(X).variance().shape
    (3, 4, 5)
    """
    sample_options = {"groups": groups, "sample_weight": sample_weight, "classes": classes}
    prepared = prepare_array_or_table(X, sample_options)
    fitter = Fitter(prepared.samples, prepared.layout, center, robust, **prepared.sample_options)
    return fitter.fit(ranks, method, n_iter, penalty, progress)


def fill(X: Any, *, transform: str | None = None, seed: int = 0, progress: bool = True) -> FillResult:
    """Fill the gaps of a record from its other cells and times, with error bars.

    Outliers are found as in `fit`. They are returned unchanged, but no gap is filled from them. Results are clipped to
    any declared valid range, and at zero for a variable that is never negative.

    Parameters
    ----------
    X : array of shape (n, p, q, r), (n, p, r) or (n, q), DataFrame or DataArray
        As in `fit`, with time first. An array's steps are equal. The index of a DataFrame, or the first coordinate of a
        DataArray, gives the times, which may be uneven or unsorted.
    transform : None, "log" or "sqrt"
        Fill in this space, which suits skewed data. Results are in the data's units.
    seed : int
        The seed of the random draws in the fit and in the standard deviations.
    progress : bool
        Show a progress bar for work that takes more than two seconds.

    Returns
    -------
    FillResult

    Examples
    --------
    >>> import numpy as np, ttcov_nb as tt
    >>> X = tt.simulate.kronecker(60, shape=(2, 3, 4), seed=0).samples
    >>> X[7, 1] = np.nan
    >>> int(tt.fill(X).is_filled.sum())
    12
    """
    if isinstance(X, xr.DataArray):
        prepared = prepare_samples(X, X.dims[1:], X.dims[0], None, {})
    else:
        prepared = prepare_array_or_table(X, {})
    return FillResult(Record.from_samples(X, prepared), transform, seed, progress)


@limit_blas_threads()
def fit_covariance(
    S: Any,
    shape: Sequence[int],
    ranks: RankSpec = "auto",
    method: str = "hardtth",
    n_iter: int = 10,
    *,
    n_samples: int | None = None,
    penalty: Penalty = None,
) -> Model:
    """Fit a covariance matrix, when the samples are not available.

    Parameters
    ----------
    S : array or DataFrame of shape (pqr, pqr)
        Symmetric or Hermitian, with cells in C order. A DataFrame has one level of columns per mode, in any order of
        the cells, and gives a labeled model as in `fit`.
    shape : (p, q, r), (p, r) or (q,)
    ranks : "auto", (J, K), int, "threshold", "effective" or float
        As in `fit`, except that ``"auto"`` keeps the components that exceed the sampling noise.
    method : str
        As in `fit`, except for ``"regularized"``, which needs samples to hold out.
    n_iter : int
    n_samples : int, optional
        The number of samples behind S, which sets the noise level. By default that is estimated from the residual.
    penalty : float or (float, float), optional
        As in `fit`; ``"prls"`` requires it.

    Returns
    -------
    Model
        With zero mean.
    """
    supported_methods = (*TENSOR_METHODS, "kronecker")
    if method not in supported_methods:
        message = f"From a matrix, method must be one of {', '.join(map(repr, supported_methods))}; got {method!r}"
        if method == "regularized":
            message = f'method="regularized" holds samples out, so call fit() on them. {message}'
        raise ValueError(message)
    matrix, layout = prepare_covariance(S, shape)
    options = Options.from_arguments(layout.shape, method, ranks, n_iter, penalty)
    if isinstance(matrix, np.ndarray) and matrix.flags.f_contiguous:
        matrix = matrix.T.conj()  # A Hermitian matrix is unchanged, and a real one needs no copy to be in C order.
    matrix = to_double(matrix)
    require_hermitian(matrix)
    sample_count = 0 if n_samples is None else check_count(n_samples, "n_samples", 1)
    return Model(estimate_from_covariance(matrix, layout.shape, options, sample_count), layout)


@limit_blas_threads()
def load(path: str | PathLike[str]) -> Model:
    """Read a model that `Model.save` wrote.

    Raises
    ------
    ValueError
        If the file is truncated or damaged, is not a model, or has a newer format.
    """
    return Model(*storage.load(path))
