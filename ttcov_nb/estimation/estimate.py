"""What an estimator returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..covariance.covariance import Covariance
from ..covariance.terms import BoxIndices, TrainTerm
from ..data.statistics import SampleMetadata
from ..decomposition.train import TensorTrain
from ..runtime import Array, Ranks
from ..runtime.deferred import Deferred

_MARGINAL_SUFFIX = ", of the fit to all the cells"


type Cache = dict[Any, Any] | None  # Its owner uses one for each set of samples.


def call_cached[Result](cache: Cache, step: Callable[..., Result], *arguments: Any) -> Result:
    """``step(*arguments)``, which is computed once for each ``cache``."""
    if cache is None:
        return step(*arguments)
    if step not in cache:
        cache[step] = step(*arguments)
    return cache[step]


def _create_zeros(*shape: int, dtype: type = float) -> Callable[[], Array]:
    return partial(np.zeros, shape, dtype)


class Spectra(NamedTuple):
    """The leading singular values of the first and third unfoldings, and the two levels that sampling noise reaches."""

    left: Array
    right: Array
    noise_levels: Array


@dataclass(frozen=True, eq=False)
class FitReport:
    """What a fit selected and measured. `Diagnostics` documents the public fields."""

    method: str = ""
    rank_rule: str = "given"
    n_iter: int = 0
    centered: bool = True  # whether a refit removes the mean
    robust: bool = False
    n_samples: int = 0  # zero when unknown
    n_effective: float = 0.0  # the degrees of freedom, after weights, means and removed regressors
    n_empty: int = 0
    n_gaps: int = 0
    redraw_rounds: int = 0
    choices: dict[str, Any] = field(default_factory=dict)
    penalties: tuple[float, float] | None = None  # of PRLS
    criterion: str = ""
    scores: dict[Ranks, float] = field(default_factory=dict)
    score: float = np.nan
    separable_score: float = np.nan
    mean_distance: float = np.nan  # of held-out samples, squared and per cell
    held_out_coverage: float = np.nan
    warnings: tuple[str, ...] = ()  # about the samples
    exclusions: tuple[str, ...] = ()  # those of the warnings that name excluded samples or values
    screen: Array = field(default_factory=_create_zeros(0, 0))
    spectra: Deferred[Spectra] = field(
        default_factory=lambda: Deferred(Spectra(np.zeros(0), np.zeros(0), np.full(2, np.nan)))
    )
    changes: Array = field(default_factory=_create_zeros(0))
    outliers: Array = field(default_factory=_create_zeros(0, dtype=int))
    held_out_distances: Deferred[Array] = field(default_factory=lambda: Deferred(np.zeros(0)))
    sample_options: tuple[str, ...] = ()  # which of groups, sample_weight and classes were given
    metadata: SampleMetadata | None = None  # their values, which new files do not store


@dataclass(frozen=True)
class Hyperparameters:
    """With these and the samples, the default estimate is determined."""

    cell_power: float
    n_leading: int  # the number of principal components in the term "leading"
    ranks: Ranks
    n_iter: int  # the iteration limit of Algorithm 1
    weights: Mapping[str, float]  # by term name; an absent term has weight 0, and "leading" always has 1

    def to_choices(self) -> dict[str, Any]:
        """The entries of ``diagnostics.choices``."""
        weights = {f"{name}_weight": weight for name, weight in self.weights.items()}
        return {"cell_power": self.cell_power, "n_leading": self.n_leading} | weights


class Estimate(NamedTuple):
    covariance: Covariance
    mean: Array  # NaN at the cells without data
    train: TensorTrain  # the model's factors
    report: FitReport
    hyperparameters: Hyperparameters | None = None  # of the default estimator


def take_marginal(estimate: Estimate, indices: BoxIndices) -> Estimate:
    """The estimate on a box of cells. Its scores remain those of the whole fit."""
    mean = estimate.mean[np.ix_(*indices)]
    if np.isnan(mean).all():
        raise ValueError("no cell of this selection has data")
    factors = TrainTerm(estimate.train.factors).take(indices).factors
    criterion = estimate.report.criterion
    if criterion and not criterion.endswith(_MARGINAL_SUFFIX):
        criterion += _MARGINAL_SUFFIX
    report = replace(estimate.report, criterion=criterion, held_out_distances=Deferred(np.zeros(0)))
    return estimate._replace(
        covariance=estimate.covariance.take(indices), mean=mean, train=TensorTrain(*factors).normalize(), report=report
    )
