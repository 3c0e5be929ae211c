"""The fitted model: every operation, for arrays and labeled data alike."""

from collections.abc import Callable
from functools import cached_property, partial
from numbers import Real
from os import PathLike
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from .config import DEFAULT_CONFIG, Config
from .covariance.definite import create_indefinite_error
from .covariance.gaussian import Gaussian
from .data.samples import Samples
from .diagnostics.diagnostics import Diagnostics
from .diagnostics.fit_warnings import warn_of_exclusions
from .diagnostics.summary import format_html, format_text, get_summary_lines
from .eofs import EOFs, compute_eofs
from .estimation.estimate import Estimate, take_marginal
from .estimation.refit import estimate_sampling_error, refit_estimate
from .factorization import Factors
from .io import netcdf, storage
from .labeled.array_layout import Layout, Quantity
from .labeled.arrays import check_variances
from .linalg.elementwise import invert_nonzero, to_double
from .linalg.krylov import compute_row_dots
from .linalg.positive import LogDeterminant
from .posterior import Posterior, read_index, run_operation
from .runtime import Array, Ranks
from .runtime.blas import limit_blas_threads
from .runtime.memory import require_memory
from .runtime.progress import show_progress
from .validation import check_count
lazy from .plot import ModelPlots


def _adapt_to_columns(function: Callable[[Array], Array], shape: tuple[int, ...]) -> Callable[[Array], Array]:
    """Adapt a function of batches (n, *shape) to the flat columns that SciPy's operators pass."""

    @run_operation()
    def multiply(columns: Array) -> Array:
        rows = to_double(np.asarray(columns).T).reshape(-1, *shape)
        return function(rows).reshape(len(rows), -1).T

    return multiply


def _check_rtol(rtol: Any) -> float | None:
    if rtol is None:
        return None
    if not isinstance(rtol, Real) or not 0 < float(rtol) < 1:
        raise ValueError(f"rtol must be None or a number between 0 and 1, got {rtol!r}")
    return float(rtol)


class Model:
    """An immutable covariance estimate, made by `fit`, `fit_covariance`, ``.ttcov.fit`` or `load`.

    Wherever a method takes ``x``, it has the modes' shape after any leading batch axes. A model fitted on
    labeled data takes and returns xarray objects, matched by label. Cells that had no data are ignored in
    inputs and NaN in outputs. A dask-backed ``x`` gives a lazy result.
    """

    _estimate: Estimate
    _layout: Layout
    _config: Config

    def __init__(self, estimate: Estimate, layout: Layout, config: Config = DEFAULT_CONFIG) -> None:
        object.__setattr__(self, "_estimate", estimate)
        object.__setattr__(self, "_layout", layout)
        object.__setattr__(self, "_config", config)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"cannot modify {name!r}: a Model is immutable")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __reduce__(self) -> tuple[type, tuple[Estimate, Layout, Config]]:
        self._estimate.report.spectra.get()  # They are cheap, and would be lost.
        return Model, (self._estimate, self._layout, self._config)

    def __repr__(self) -> str:
        return format_text(get_summary_lines(self.diagnostics, self._layout))

    def _repr_html_(self) -> str:
        return format_html(get_summary_lines(self.diagnostics, self._layout))

    @cached_property
    def _gaussian(self) -> Gaussian:
        return Gaussian(self._estimate.covariance, self._estimate.mean, self._config)

    def _get_definite_gaussian(self) -> Gaussian:
        """Raises NotPositiveDefiniteError now, and not when a lazy result is computed."""
        self._gaussian.get_solver_state()
        return self._gaussian

    @property
    def ranks(self) -> Ranks:
        """The tensor train's ranks (J, K)."""
        return self._estimate.train.ranks

    @property
    def factors(self) -> Factors:
        """U (J, p, p), W (J, K, q, q) and V (K, r, r), with orthonormal U and V, strongest first.

        For the paper's estimators and the separable fit they are the whole estimate. For the default method they
        are its HardTTh fit alone: see ``diagnostics.variance_shares`` for the other terms.
        """
        return Factors(*self._layout.wrap_factors(self._estimate.train))

    @property
    def mean(self) -> Any:
        """The mean of each cell; zero if the fit did not center."""
        return self._layout.wrap_field(self._estimate.mean.copy(), Quantity.DATA)

    @cached_property
    def diagnostics(self) -> Diagnostics:
        """What was chosen and why."""
        return Diagnostics(self._estimate, self._layout, self._config)

    @property
    def plot(self) -> ModelPlots:
        """Plots on matplotlib axes, such as ``model.plot.spectra()``."""
        return ModelPlots(self)

    @run_operation()
    def to_dense(self) -> Any:
        """The (pqr, pqr) matrix in C order; labeled, a DataArray that has each dim twice.

        Raises
        ------
        MemoryError
            At once, if it would not fit.
        """
        covariance = self._estimate.covariance
        return self._layout.wrap_matrix(covariance.to_dense(self._gaussian.mask_missing(covariance.scales)), range(3))

    @run_operation()
    def variance(self) -> Any:
        """The variance of each cell."""
        values = self._gaussian.mask_missing(self._estimate.covariance.diagonal.copy())
        return self._layout.wrap_field(values, Quantity.VARIANCE, "variance")

    @run_operation()
    def variance_of(self, weights: Any) -> Any:
        """The variance of an index: the sum of ``weights * x``, such as an area mean or a portfolio.

        Parameters
        ----------
        weights : values that broadcast over the cells
            Of any sign. NaN and absent labels count as zero, so a region's own weights suffice. Any further leading
            axes, dims or rows hold several indices, which give one variance each in place of a float.
        """
        fields, batch = self._layout.read_index_weights(weights)
        vectors = self._gaussian.create_sum_vectors(fields)
        variances = compute_row_dots(vectors, self._estimate.covariance.matvec(vectors)).ravel()
        return self._layout.wrap_per_sample(variances, batch) if batch.shape else float(variances[0])

    @run_operation()
    def covariance_with(self, point: Any, method: str | None = None) -> Any:
        """The covariance of every cell with one cell, or with an index.

        Parameters
        ----------
        point : tuple of int, dict, or weights
            The cell's indices, or for a labeled model its label along each dim. An array, DataArray, Dataset or Series
            holds the weights of an index, as for `variance_of`.
        method : "nearest", optional
            Take the nearest number or date along each dim, in place of an exact label.
        """
        vectors, batch, cell = read_index(self._gaussian, self._layout, point, method)
        values = self._gaussian.mask_missing(self._estimate.covariance.matvec(vectors))
        return self._layout.wrap_field(
            values, Quantity.VARIANCE, "covariance", point=cell, batch=batch if batch.shape else None
        )

    @run_operation()
    def correlation_with(self, point: Any, method: str | None = None) -> Any:
        """The correlation of every cell with a cell or an index, as for `covariance_with`; 0 for a constant cell."""
        covariance = self._estimate.covariance
        vectors, batch, _ = read_index(self._gaussian, self._layout, point, method)
        products = covariance.matvec(vectors)
        index_variances = compute_row_dots(vectors, products)
        if (covariance.diagonal[covariance.support] <= 0).any() or (index_variances < 0).any():
            raise create_indefinite_error(covariance, self._config)
        correlations = products * invert_nonzero(np.sqrt(covariance.diagonal * index_variances))
        values = self._gaussian.mask_missing(correlations)
        return self._layout.wrap_field(values, Quantity.RATIO, "correlation", batch=batch if batch.shape else None)

    @run_operation()
    def matvec(self, x: Any) -> Any:
        """The covariance times x."""
        return self._layout.map_samples(self._gaussian.matvec, x, Quantity.PRODUCT, self._gaussian.dtype)

    @run_operation()
    def solve(self, x: Any, rtol: float | None = None) -> Any:
        """The inverse covariance times x; the pseudo-inverse if cells are constant or a mode lost rank.

        Parameters
        ----------
        x : array, DataArray, Dataset or DataFrame
        rtol : float, optional
            The relative preconditioned residual at which an iterative solve stops. The default is 1e-10.

        Raises
        ------
        NotPositiveDefiniteError
            Like every method that needs an inverse or a root, for an estimate that is not positive definite.
        """
        solve = partial(self._get_definite_gaussian().solve, rtol=_check_rtol(rtol))
        return self._layout.map_samples(solve, x, Quantity.SOLUTION, self._gaussian.dtype)

    @run_operation()
    def logdet(self, return_error: bool = False) -> float | LogDeterminant:
        """The log-determinant, over the non-zero eigenvalues.

        Exact up to 8,192 variables. Above that it is a seeded estimate, except for the separable fit.

        Parameters
        ----------
        return_error : bool
            Return ``(value, standard_error)``.
        """
        result = self._get_definite_gaussian().compute_logdet()
        return result if return_error else result.value

    def as_linear_operator(self) -> LinearOperator:
        """A SciPy operator on flat vectors in C order. Its rows and columns are zero for cells without data."""
        covariance = self._estimate.covariance
        multiply = _adapt_to_columns(
            lambda x: covariance.matvec(np.where(covariance.support, x, 0.0)), covariance.shape
        )
        size = covariance.support.size
        return LinearOperator((size, size), multiply, multiply, multiply, self._gaussian.dtype, multiply)

    @run_operation()
    def sqrt(self) -> LinearOperator:
        """A SciPy operator R of shape (cells, k), with ``R @ R.H`` equal to the covariance.

        ``R @ z`` turns white noise into a draw about zero, on flat cells in C order. Rows of cells without data are
        zero. For the default method k is larger than the number of cells, and no product needs an iteration.
        """
        gaussian = self._get_definite_gaussian()
        shape = (gaussian.mean.size, gaussian.root_width)

        def apply_adjoint(x: Array) -> Array:
            return gaussian.apply_root_adjoint(np.where(gaussian.support, x, 0.0))

        forward = _adapt_to_columns(gaussian.apply_root, shape[1:])
        adjoint = _adapt_to_columns(apply_adjoint, gaussian.mean.shape)
        return LinearOperator(shape, forward, adjoint, forward, gaussian.dtype, adjoint)

    @run_operation()
    def score_samples(self, x: Any) -> Any:
        """Each sample's Gaussian log-likelihood, over its observed cells; NaN if it has none."""
        return self._layout.map_samples(self._get_definite_gaussian().compute_log_density, x, Quantity.PER_SAMPLE)

    @run_operation()
    def score(self, x: Any) -> float:
        """The mean of `score_samples`, over the samples in x that are not empty."""
        densities = np.asarray(self.score_samples(x))
        if np.isnan(densities).all():
            raise ValueError("x has no observed value in any fitted cell, so there is nothing to score")
        return float(np.nanmean(densities))

    @run_operation()
    def mahalanobis(self, x: Any) -> Any:
        """Each sample's squared distance from the mean, over its observed cells; NaN if it has none."""
        return self._layout.map_samples(self._get_definite_gaussian().mahalanobis, x, Quantity.PER_SAMPLE)

    @run_operation()
    def whiten(self, x: Any) -> Any:
        """``x - mean``, made uncorrelated with unit variance. The result has the shape of x, and gaps stay NaN."""
        return self._layout.map_samples(self._get_definite_gaussian().whiten, x, Quantity.RATIO, self._gaussian.dtype)

    @run_operation()
    def sample(self, n: int = 1, seed: Any = None) -> Any:
        """Gaussian draws, along a new first axis (the dim ``"sample"``).

        Parameters
        ----------
        n : int
        seed : int or numpy.random.Generator, optional
        """
        gaussian = self._get_definite_gaussian()
        draw_count = check_count(n, "n", 1)
        require_memory(3 * draw_count * gaussian.mean.size, f"n={draw_count:,} draws", "Draw fewer at a time.")
        draws = gaussian.draw_deviations(draw_count, np.random.default_rng(seed))
        draws += gaussian.mean
        return self._layout.wrap_field(draws, Quantity.DATA, new_dim="sample")

    @run_operation()
    def impute(self, x: Any, noise: Any = 0.0, return_std: bool = False, rtol: float | None = None) -> Any:
        """Fill the NaNs of x with their conditional mean given its other cells (kriging).

        Each sample is treated on its own. To fill a record from itself, in space and time, use `ttcov_nb.fill`.

        Parameters
        ----------
        x : array, DataArray or Dataset
            Its observed values are returned as they are; `condition` corrects them too.
        noise : float, or values that broadcast over the cells
            The variance of the error in the observed values.
        return_std : bool
            Return ``(filled, std)``, with each cell's conditional standard deviation. That is zero only where x
            is observed without noise. It is exact for up to 8,192 observed cells, or few gaps. Otherwise it is
            approximated as in `Posterior.variance`.
        rtol : float, optional
            The relative preconditioned residual at which an iterative solve stops. By default, the result is exact
            for up to 8,192 observed cells; above that, its error is under 1% of the conditional standard deviation.
        """
        gaussian = self._get_definite_gaussian()
        cell_noise = self._layout.broadcast_to_cells(noise, "noise")
        noise_row = check_variances(cell_noise[gaussian.support], "noise")[None]
        fill_gaps = partial(gaussian.impute, noise=noise_row, rtol=_check_rtol(rtol))
        filled = self._layout.map_samples(fill_gaps, x, Quantity.DATA, gaussian.dtype)
        if not return_std:
            return filled
        compute_std = partial(gaussian.compute_imputation_std, noise=noise_row)
        return filled, self._layout.map_samples(compute_std, x, Quantity.SPREAD)

    @run_operation()
    def condition(self, x: Any, noise: Any = None, H: Any = None, rtol: float | None = None) -> Posterior:
        """The posterior of the field, given observations of it.

        Parameters
        ----------
        x : array, DataArray or Dataset
            The observed values, after any batch axes; NaN is no observation. They may be on the grid; or, for a
            labeled model, at points between cells, as ``data.interp`` returns them; or the m values of ``H @ x``.
            A Dataset's variables that are left out are not observed.
            A point beside a cell without data is interpolated from its other neighbors.
        noise : float, or values that broadcast against x
            The variance of each observation's error. Errors are independent. On the grid the default is 0. For points
            and with ``H`` it is required, and should include the error of the interpolation: with ``noise=0``, the
            analysis fits every observation exactly, which amplifies their errors.
        H : array, sparse matrix or LinearOperator of shape (m, cells), optional
            On flat cells in C order. Its columns at cells without data are ignored.
        rtol : float, optional
            The relative preconditioned residual at which an iterative solve stops. By default, the result is exact
            for up to 8,192 observations; above that, its error is under 1% of the posterior standard deviation.

        Returns
        -------
        Posterior

        Raises
        ------
        ValueError
            If ``noise`` is not given for points or with ``H``.

        Examples
        --------
        >>> import numpy as np, ttcov_nb as tt
        >>> model = tt.fit_covariance(np.array([[1.0, 0.8], [0.8, 1.0]]), shape=(2,))
        >>> model.condition([2.0, np.nan], noise=1.0).mean.round(6)
        array([1. , 0.8])
        """
        gaussian = self._get_definite_gaussian()
        constant_mask = ~gaussian.support & ~gaussian.masked
        observed = self._layout.read_observations(x, noise, H, gaussian.masked, constant_mask)
        return Posterior(gaussian, self._layout, observed, _check_rtol(rtol))

    @run_operation()
    def isel(self, indexers: Any = None, **by_dim: Any) -> Model:
        """The marginal on some of the cells, selected by index. It is a Model with every operation.

        Parameters
        ----------
        indexers : dict or tuple, optional
            For each dim an integer, a slice, or a list of indices or booleans; each applies on its own, as in
            xarray. A plain array's model takes a dict by axis number, or a tuple such as ``np.s_[:, 2:5]``.
        **by_dim
            The same, as keywords.
        """
        if indexers is None:
            indexers = by_dim
        elif by_dim:
            indexers = indexers | by_dim
        layout, labels = self._layout.select(indexers)
        return Model(take_marginal(self._estimate, labels), layout, self._config)

    def sel(self, indexers: Any = None, method: str | None = None, **by_dim: Any) -> Model:
        """`isel`, by labels, slices of labels or lists of them. ``method`` is as in xarray's ``sel``."""
        return self.isel(self._layout.get_indexers(dict(indexers or {}) | by_dim, method))

    @run_operation()
    def eofs(self, k: int, weights: Any = None) -> EOFs:
        """The leading empirical orthogonal functions.

        Parameters
        ----------
        k : int
            The number of EOFs.
        weights : values that broadcast over the cells, optional
            Factors for the data, such as the root of the cosine of latitude. A cell whose weight is NaN is left out.

        Returns
        -------
        EOFs
        """
        cell_weights = self._layout.broadcast_to_cells(1.0 if weights is None else weights, "weights")
        is_included = self._gaussian.support & ~np.isnan(cell_weights)
        factors = check_variances(np.where(is_included, cell_weights, 0.0), "weights")
        if not factors.any():
            raise ValueError("no cell that varies has a weight above zero, so there are no EOFs")
        count = check_count(k, "k", 1)
        degrees_of_freedom = self._estimate.report.n_effective
        return compute_eofs(self._gaussian, self._layout, count, factors, degrees_of_freedom, self._config)

    @run_operation()
    def sampling_error(
        self, data: Any, repeats: int = 3, *, groups: Any = None, sample_weight: Any = None, classes: Any = None
    ) -> float:
        """Estimate this fit's sampling error, in the Frobenius norm relative to the estimate's.

        The model is refitted to disjoint halves of the samples, and the distance between the two
        fits is halved. The fit's ``groups`` stay whole. This leaves out bias: the error of the model's structure,
        which both halves share.

        Parameters
        ----------
        data : array, DataArray or Dataset
            The samples that the model was fitted on.
        repeats : int
            The number of pairs of halves to average over.
        groups, sample_weight, classes : optional
            Those of the fit. Only a loaded model needs them, since files do not store them.
        """
        options = {"groups": groups, "sample_weight": sample_weight, "classes": classes}
        sample_options = self._layout.read_sample_options(data, options)
        samples = Samples.from_array(self._layout.read_samples(data), config=self._config)
        repeat_count = check_count(repeats, "repeats", 1)
        return estimate_sampling_error(self._estimate, samples, sample_options, repeat_count, self._config)

    @limit_blas_threads()
    def refit(
        self, data: Any, *, groups: Any = None, sample_weight: Any = None, classes: Any = None, progress: bool = True
    ) -> Model:
        """Fit other samples on the same grid, with this model's method and hyperparameters.

        Nothing is selected on held-out samples, which makes it much faster than `fit`.

        Parameters
        ----------
        data : array, DataArray, Dataset or DataFrame
            Samples like those that this model was fitted to.
        groups, sample_weight, classes, progress
            As in `fit`. Those of the first fit describe its samples, so they are not reused.

        Returns
        -------
        Model
        """
        options = {"groups": groups, "sample_weight": sample_weight, "classes": classes}
        samples = self._layout.read_samples(data)
        sample_options = self._layout.read_sample_options(data, options)
        with show_progress(progress):
            estimate = refit_estimate(self._estimate, samples, sample_options, self._layout.format_cell, self._config)
        warn_of_exclusions(estimate.report.exclusions)
        return Model(estimate, self._layout, self._config)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model as netCDF, for `load`. Only a regular, writable file is replaced, atomically.

        Raises
        ------
        OSError
            With the reason, if it cannot be written.
        """
        target = netcdf.check_output_path(path)
        with run_operation():
            storage.save(target, self._estimate, self._layout)
