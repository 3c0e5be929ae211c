"""Fit the paper's estimators, exactly as printed, with ranks or penalties that are given or selected."""

from collections.abc import Callable
from functools import cache, cached_property, partial
from math import prod
from typing import Any

import numpy as np

from ...data.samples import Samples
from ...decomposition import rank_rules
from ...decomposition.backend import MomentBackend
from ...decomposition.hardtth import Subspaces, run_hardtth, run_tt_hosvd
from ...decomposition.methods import PAPER_METHODS, Parameters
from ...decomposition.noise import Modes, compute_noise_levels
from ...decomposition.parity import MatrixSpace
from ...decomposition.train import TensorTrain
from ...runtime import Ranks
from ...runtime.deferred import Deferred
from ...runtime.progress import report_progress
from ..estimate import FitReport, Spectra
from ..options import Options
from .selection import MomentFold, PaperSelection, run_method

_CRITERION = "held-out share of the squared norm"

type ReportFields = dict[str, Any]


class PaperEstimators:
    """Fits of the paper's estimators to one set of second moments. Later fits reuse the work of earlier ones.

    Parameters
    ----------
    backend : MomentBackend
    compute_norm : callable
        Gives the spectral norm of the moments' partial trace over a tuple of modes.
    n : float
        The divisor of the moments, or 0 if it is unknown.
    held_out : callable, optional
        Gives the pairs of training and test samples. It is called at most once, and only to select ranks or penalties.
    """

    def __init__(
        self,
        backend: MomentBackend,
        compute_norm: Callable[[Modes], float],
        n: float,
        held_out: Callable[[], list[tuple[Samples, Samples]]] = list,
    ) -> None:
        self._backend = backend
        self._config = backend.config
        self._compute_norm = cache(compute_norm)
        self._n = n
        self._split_samples = held_out

    def fit(self, options: Options) -> tuple[TensorTrain, FitReport]:
        """Select the ranks or penalties unless ``options`` gives them, and fit."""
        if PAPER_METHODS[options.method].is_penalized:
            subspaces, train, fields = self._fit_penalized(options)
        else:
            ranks, fields = self._select_ranks(options)
            report_progress("Fitting all the samples", 0.5)
            subspaces, train = run_method(self._backend, options.method, Parameters(ranks, options.n_iter))

        report = FitReport(changes=subspaces.changes, spectra=self._defer_spectra(subspaces, train), **fields)
        return train.fix_signs(), report

    def _defer_spectra(self, subspaces: Subspaces, train: TensorTrain) -> Deferred[Spectra]:
        """The spectra take a second fit, which waits until they are read if a model can afford to keep the moments."""
        backend = self._backend
        if backend.uses_packed(train.ranks, 1) and prod(backend.shape) <= self._config.max_deferred_spectrum_cells:
            packed_backend = MomentBackend(backend.get_packed(), config=self._config)  # It holds no samples.
            n = self._n
            return Deferred(
                lambda: _compute_spectra(_extend_subspaces(packed_backend, subspaces, train.ranks), train, n)
            )
        return Deferred(partial(_compute_spectra, _extend_subspaces(backend, subspaces, train.ranks), train, self._n))

    @cached_property
    def _cross_validation(self) -> PaperSelection | None:
        """None if there are no samples to hold out."""
        folds = [MomentFold.from_samples(training, test, self._config) for training, test in self._split_samples()]
        return PaperSelection(folds, self._config) if folds else None

    def _select_ranks(self, options: Options) -> tuple[Ranks, ReportFields]:
        backend = self._backend
        rule = options.ranks
        if isinstance(rule, tuple):
            return rule, {}

        report_progress("Choosing the ranks", 0.2)
        if options.penalties is not None:
            left_threshold, right_threshold = np.sqrt(options.penalties)
            ranks = rank_rules.select_ranks_above(backend, left_threshold, lambda _: right_threshold)
            return ranks, {"rank_rule": "penalty"}
        if not isinstance(rule, str):
            return rank_rules.select_ranks_by_tolerance(backend, rule), {"rank_rule": "tolerance"}
        if rule == "effective":
            return rank_rules.select_effective_ranks(backend), {"rank_rule": rule}
        if rule == "threshold":
            if not self._n:
                raise ValueError('ranks="threshold" needs the number of samples: pass n_samples=')
            return rank_rules.select_ranks_by_threshold(backend, self._compute_norm, self._n), {"rank_rule": rule}

        cross_validation = self._cross_validation
        if cross_validation is None:
            return rank_rules.select_ranks_by_noise_level(backend, self._n), {"rank_rule": "noise level"}
        # HardTTh selects the ranks for every method, which is then scored at them.
        ranks, truncation_scores = cross_validation.rank_search
        parameters = Parameters(ranks, min(options.n_iter, self._config.search_iteration_count))
        score = float(cross_validation.compute_slice_scores(options.method, parameters).sum())
        return ranks, {
            "rank_rule": "held-out",
            "criterion": _CRITERION,
            "screen": truncation_scores - truncation_scores[0, 0],
            "separable_score": float(truncation_scores[0, 0]),
            "score": score,
            "scores": {ranks: score},
        }

    @cached_property
    def _selected_penalties(self) -> tuple[float, float]:
        cross_validation = self._cross_validation
        if cross_validation is None:
            raise ValueError('method="prls" has no samples to hold out here, so pass penalty=(first, second)')
        largest_value = self._backend.get_packed().compute_truncated_svd(0, 1).get_spectrum()[0]
        first, second = cross_validation.search_penalties(largest_value)
        # The noise, and so the best penalty, is inversely proportional to the square root of the sample size.
        scale = largest_value * (cross_validation.folds[0].training_divisor / self._n) ** 0.5
        return float(scale * first), float(scale * second)

    def _fit_penalized(self, options: Options) -> tuple[Subspaces, TensorTrain, ReportFields]:
        """Fit at the given or selected penalties. Selected ones are halved until the estimate is not zero."""
        penalties = options.penalties or self._selected_penalties
        while True:
            subspaces, train = run_method(self._backend, options.method, Parameters(penalties=penalties))
            if train.W.any() or self._backend.get_packed().compute_squared_norm() == 0:
                return (
                    subspaces,
                    train,
                    {"rank_rule": "penalty", "penalties": penalties, "choices": {"penalty": penalties}},
                )
            if options.penalties is not None:
                raise ValueError(f"penalty={options.penalties} shrinks the estimate to zero. Lower it")
            penalties = (penalties[0] / 2, penalties[1] / 2)


def _extend_subspaces(backend: MomentBackend, subspaces: Subspaces, ranks: Ranks) -> Subspaces:
    """Run a short fit at higher ranks if it is cheap, because each rank truncates the other mode's spectrum."""
    is_packed = backend.uses_packed(ranks, 1)
    if is_packed and backend.shape[1] == 1:  # A matrix needs no projection.
        return run_tt_hosvd(backend.get_packed(), ranks)
    extra_rank = backend.config.spectrum_extra_rank
    higher_ranks = rank_rules.clip_ranks((ranks[0] + extra_rank, ranks[1] + extra_rank), backend.shape)
    if not is_packed and not backend.is_within_flop_limit(higher_ranks, backend.config.max_spectrum_pass_flops):
        return subspaces
    left, right, changes = run_hardtth(backend.select_moments(ranks, 1), higher_ranks, 1)
    return Subspaces(left.drop_extra_values(), right.drop_extra_values(), changes)


def _compute_spectra(subspaces: Subspaces, train: TensorTrain, n: float) -> Spectra:
    """Compute the two spectra of ``subspaces`` and their noise levels, which are NaN if ``n`` is 0."""
    p, _, r = train.shape
    is_complex = np.iscomplexobj(train.W)
    U = MatrixSpace(p, is_complex).to_factors(subspaces.left.vectors)
    V = MatrixSpace(r, is_complex).to_factors(subspaces.right.vectors)
    noise_levels = compute_noise_levels(TensorTrain(U, train.W, V), train, 1 / n if n else np.nan)
    return Spectra(subspaces.left.get_spectrum(), subspaces.right.get_spectrum(), np.array(noise_levels))
