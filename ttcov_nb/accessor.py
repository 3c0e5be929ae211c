"""The ``.ttcov`` accessor on DataArray and Dataset. It keeps no state."""

from collections.abc import Hashable, Sequence
from typing import Any

import xarray as xr

from .estimation.options import Penalty, RankSpec
from .filling.result import FillResult
from .fitter import Fitter
from .labeled.prepare import prepare_samples
from .labeled.record import Record
from .model import Model
lazy from .widgets import Explorer

type Names = Hashable | Sequence[Hashable]


@xr.register_dataarray_accessor("ttcov")
@xr.register_dataset_accessor("ttcov")
class Accessor:
    """Covariance estimation on labeled data."""

    def __init__(self, data: xr.DataArray | xr.Dataset) -> None:
        self._data = data

    def fit(
        self,
        dims: Sequence[Names],
        sample_dim: Names = None,
        *,
        ranks: RankSpec = "auto",
        method: str = "regularized",
        n_iter: int = 10,
        center: bool = True,
        variables: Names = None,
        groups: Any = None,
        sample_weight: Any = None,
        classes: Any = None,
        robust: bool = True,
        penalty: Penalty = None,
        progress: bool = True,
    ) -> Model:
        """Estimate the covariance between cells.

        Parameters
        ----------
        dims : sequence
            The one, two or three modes, in order; storage order never matters. A tuple of names is stacked into
            one mode. On a Dataset, ``"variable"`` is the mode that runs over the data variables.
        sample_dim : str or tuple of str, optional
            May be omitted when only one dim remains.
        variables : str or sequence of str, optional
            Which of a Dataset's variables to fit. By default, the numeric ones that have every dim.
        groups, sample_weight, classes : str, DataArray, Series or array, optional
            As in `ttcov_nb.fit`, or the name of a coordinate along the samples.
        ranks, method, n_iter, center, robust, penalty, progress
            As in `ttcov_nb.fit`.

        Returns
        -------
        Model
            Its methods take and return DataArrays, or Datasets if this is one.
        """
        sample_options = {"groups": groups, "sample_weight": sample_weight, "classes": classes}
        prepared = prepare_samples(self._data, dims, sample_dim, variables, sample_options)
        fitter = Fitter(prepared.samples, prepared.layout, center, robust, **prepared.sample_options)
        return fitter.fit(ranks, method, n_iter, penalty, progress)

    def fill(
        self,
        dims: Sequence[Names],
        sample_dim: Hashable = None,
        *,
        variables: Names = None,
        transform: str | None = None,
        seed: int = 0,
        progress: bool = True,
    ) -> FillResult:
        """Fill the gaps of a record from its other cells and times, with error bars.

        Parameters
        ----------
        dims, variables
            As in `fit`.
        sample_dim : str, optional
            The dim of time. Its coordinate gives the steps, which may be uneven or unsorted.
        transform, seed, progress
            As in `ttcov_nb.fill`.

        Returns
        -------
        FillResult
        """
        prepared = prepare_samples(self._data, dims, sample_dim, variables, {})
        return FillResult(Record.from_samples(self._data, prepared), transform, seed, progress)

    def explore(self, dims: Sequence[Names], sample_dim: Names = None, **options: Any) -> Any:
        """Open a notebook widget to choose ranks, check the fit and view the fill. It takes the options of `fit`.

        Returns
        -------
        ttcov_nb.widgets.Explorer
        """
        return Explorer(self._data, dims, sample_dim, **options)
