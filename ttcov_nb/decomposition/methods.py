"""The table of the paper's estimators, by the name that users pass as ``method``."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..runtime import Ranks
from .baselines import Decomposition, run_prls, run_tucker
from .hardtth import run_hardtth, run_tt_hosvd


class Parameters(NamedTuple):
    """The parameters of one run. Each method reads only those that it takes."""

    ranks: Ranks = (1, 1)
    n_iter: int = 0
    penalties: tuple[float, float] = (0.0, 0.0)


class Method(NamedTuple):
    """One estimator."""

    run: Callable[[Any, Parameters], Decomposition]
    is_iterative: bool = False
    """Whether it takes ``n_iter``."""
    is_penalized: bool = False
    """Whether it takes ``penalties`` instead of ``ranks``."""
    requires_block_tensor: bool = False
    """Whether it needs a `BlockTensor` in memory, rather than any `Contractible`."""


PAPER_METHODS = {
    "hardtth": Method(
        lambda tensor, parameters: Decomposition(run_hardtth(tensor, parameters.ranks, parameters.n_iter)),
        is_iterative=True,
    ),
    "tt_hosvd": Method(
        lambda tensor, parameters: Decomposition(run_tt_hosvd(tensor, parameters.ranks)),
    ),
    "tucker": Method(
        lambda tensor, parameters: run_tucker(tensor, parameters.ranks, 0),
        requires_block_tensor=True,
    ),
    "tucker_hooi": Method(
        lambda tensor, parameters: run_tucker(tensor, parameters.ranks, parameters.n_iter),
        is_iterative=True,
        requires_block_tensor=True,
    ),
    "prls": Method(
        lambda tensor, parameters: run_prls(tensor, parameters.penalties),
        is_penalized=True,
        requires_block_tensor=True,
    ),
}
