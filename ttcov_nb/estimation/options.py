"""The options of a fit, validated once."""

from collections.abc import Callable
from dataclasses import dataclass

from ..data.samples import Samples
from ..data.statistics import SampleMetadata
from ..decomposition.methods import PAPER_METHODS
from ..runtime import Ranks, Shape
from ..validation import check_iteration_count, check_penalties, check_ranks
from .estimate import Hyperparameters

DEFINITE_METHODS = ("regularized", "kronecker")
METHODS = (*DEFINITE_METHODS, *PAPER_METHODS)
_RANK_RULES = ("auto", "threshold", "effective")

type RankSpec = Ranks | int | float | str
type Penalty = float | tuple[float, float] | None


def _check_rank_spec(ranks: RankSpec, shape: Shape) -> Ranks | float | str:
    if isinstance(ranks, str):
        if ranks not in _RANK_RULES:
            raise ValueError(f"ranks must be (J, K), a tolerance, or one of {_RANK_RULES}; got {ranks!r}")
        return ranks
    if isinstance(ranks, float) and 0 < ranks < 1:
        return ranks
    p, _, r = shape
    return check_ranks(ranks, (p**2, r**2), f"the squares of the first and last modes' lengths {p} and {r}")


@dataclass(frozen=True)
class Options:
    """Validated options. ``ranks`` is a pair, the name of a rule, or a tolerance."""

    method: str
    ranks: Ranks | float | str
    n_iter: int
    penalties: tuple[float, float] | None

    @classmethod
    def from_arguments(cls, shape: Shape, method: str, ranks: RankSpec, n_iter: int, penalty: Penalty) -> Options:
        """Validate a user's arguments for samples of this ``shape``."""
        if method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(map(repr, METHODS))}; got {method!r}")
        rank_spec = _check_rank_spec(ranks, shape)
        is_rank_rule = not isinstance(rank_spec, tuple) and rank_spec != "auto"
        if method in DEFINITE_METHODS and (is_rank_rule or penalty is not None):
            raise ValueError(
                f"rank rules and penalty= are for the paper's estimators; got ranks={ranks!r} and penalty={penalty!r} "
                f'with method="{method}". Omit them, or pass method="hardtth"'
            )
        if penalty is not None and rank_spec != "auto" and method != "prls":
            raise ValueError(f"penalty={penalty!r} chooses the ranks, so pass either it or ranks={ranks!r}")
        penalties = None if penalty is None else check_penalties(penalty, shape[1] == 1)
        return cls(method, rank_spec, check_iteration_count(n_iter), penalties)

    @property
    def given_ranks(self) -> Ranks | None:
        return self.ranks if isinstance(self.ranks, tuple) else None


@dataclass(frozen=True, eq=False)
class FitRequest:
    """Validated samples and options."""

    samples: Samples
    metadata: SampleMetadata
    options: Options
    robust: bool
    format_cell: Callable[[int], str] = str  # names a flat cell index in warnings
    hyperparameters: Hyperparameters | None = None  # for the default method; None selects them
