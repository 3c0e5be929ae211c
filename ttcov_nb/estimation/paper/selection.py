"""Select ranks and penalties for the paper's estimators, by their Frobenius error on held-out samples."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from ...config import Config
from ...data.samples import Samples
from ...decomposition import rank_rules
from ...decomposition.backend import MomentBackend
from ...decomposition.baselines import run_prls
from ...decomposition.hardtth import Subspaces
from ...decomposition.methods import PAPER_METHODS, Parameters
from ...decomposition.train import TensorTrain
from ...runtime import Array, Ranks
from ...runtime.threads import map_parallel

_PENALTY_GRID = 2 * 2 ** (-np.arange(49) / 3)  # In units of the largest singular value.
_MIN_IMPROVEMENT = 1e-10  # Smaller differences of the loss are rounding errors.


def descend_grid[Candidate](
    grid: Sequence[Candidate], compute_loss: Callable[[Candidate], float], start: int = 0, step: int = 1
) -> Candidate:
    """Find a local minimum of the loss from the index ``start``, halving ``step`` when neither neighbor is better."""

    @cache
    def get_loss(index: int) -> float:
        return compute_loss(grid[index])

    best_index = start % len(grid)
    while step > 0:
        for index in (best_index + step, best_index - step):
            if 0 <= index < len(grid) and get_loss(index) < get_loss(best_index) - _MIN_IMPROVEMENT:
                best_index = index
                break
        else:
            step //= 2
    return grid[best_index]


def run_method(backend: MomentBackend, name: str, parameters: Parameters) -> tuple[Subspaces, TensorTrain]:
    """Run one of the paper's estimators on second moments."""
    method = PAPER_METHODS[name]
    if method.requires_block_tensor:
        packed = backend.get_packed()
        subspaces, compute_core_block = method.run(packed, parameters)
        assert compute_core_block is not None
        return subspaces, packed.create_train(subspaces.left, subspaces.right, compute_core_block)
    moments = backend.select_moments(parameters.ranks, parameters.n_iter if method.is_iterative else 0)
    subspaces, _ = method.run(moments, parameters)
    return subspaces, moments.project(subspaces.left, subspaces.right)


class MomentFold(NamedTuple):
    """Training and test moments. The gain of a fit F on test moments S is ``|S|^2 - |S - F|^2 = <F, 2 S - F>``."""

    training: MomentBackend
    test: MomentBackend
    training_divisor: float

    @classmethod
    def from_samples(cls, training: Samples, test: Samples, config: Config) -> MomentFold:
        test = test.condense().materialize()
        return cls(MomentBackend(training, config=config), MomentBackend(test, config=config), training.divisor)

    def compute_slice_gains(self, method: str, parameters: Parameters) -> Array:
        """Compute the gain of each core slice (j, k) of a fit."""
        subspaces, train = run_method(self.training, method, parameters)
        test = self.test.get_implicit().project(subspaces.left, subspaces.right)
        return np.sum(train.W.conj() * (2 * test.W - train.W), axis=(2, 3)).real

    def compute_prls_gain(self, penalties: tuple[float, float]) -> float:
        """Compute the gain of PRLS, whose ranks can be too high to project the test samples."""
        subspaces, compute_core_block = run_prls(self.training.get_packed(), penalties)
        assert compute_core_block is not None
        test = self.test.get_packed()
        gain = 0.0
        for parities in test.blocks:
            fitted_block = compute_core_block(*parities)
            test_block = test.compute_core_block(subspaces.left, subspaces.right, *parities)
            gain += float(np.vdot(fitted_block, 2 * test_block - fitted_block))
        return gain


class PaperSelection:
    """Selection on held-out samples. Its results do not depend on the options of a fit, so each is computed once."""

    def __init__(self, folds: list[MomentFold], config: Config) -> None:
        self.folds = folds
        self._config = config

    @cached_property
    def _test_squared_norm(self) -> float:
        return sum(fold.test.get_implicit().compute_squared_norm() for fold in self.folds) or 1.0

    def compute_slice_scores(self, method: str, parameters: Parameters) -> Array:
        """Compute each core slice's gain over all folds, as a fraction of the squared norm of the test moments."""
        gains = map_parallel(lambda fold: fold.compute_slice_gains(method, parameters), self.folds)
        return np.sum(list(gains), axis=0) / self._test_squared_norm

    @cached_property
    def rank_search(self) -> tuple[Ranks, Array]:
        """The best ranks for HardTTh, and the score of each truncation (J, K) at index [J - 1, K - 1]."""
        scores = np.zeros((0, 0))

        def select_within(caps: Ranks) -> Ranks:
            nonlocal scores
            slice_scores = self.compute_slice_scores("hardtth", Parameters(caps, self._config.search_iteration_count))
            scores = slice_scores.cumsum(axis=0).cumsum(axis=1)
            return rank_rules.select_best_truncation(scores)

        ranks = rank_rules.search_with_caps(select_within, self.folds[0].training, self._config.max_auto_rank)
        return ranks, scores

    def search_penalties(self, largest_value: float) -> tuple[float, float]:
        """Search the PRLS penalties by coordinate descent, in units of the ``largest_value`` of the first unfolding."""
        first_grid = _PENALTY_GRID
        is_matrix = self.folds[0].training.shape[1] == 1
        second_grid = np.zeros(1) if is_matrix else _PENALTY_GRID

        @cache
        def compute_loss(first_index: int, second_index: int) -> float:
            penalties = (largest_value * first_grid[first_index], largest_value * second_grid[second_index])
            gains = map_parallel(lambda fold: fold.compute_prls_gain(penalties), self.folds)
            return -sum(gains) / (largest_value**2 or 1.0)

        first_index = 4  # Start at a high penalty: low ones keep many components, and are slow to evaluate.
        second_index = len(second_grid) // 2
        for step in (4, 2):
            compute_first_loss = partial(compute_loss, second_index=second_index)
            first_index = descend_grid(range(len(first_grid)), compute_first_loss, first_index, step)
            second_index = descend_grid(range(len(second_grid)), partial(compute_loss, first_index), second_index, step)
        return first_grid[first_index], second_grid[second_index]
