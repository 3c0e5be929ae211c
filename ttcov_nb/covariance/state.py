"""What the solvers of one covariance keep between calls."""

from dataclasses import dataclass, field

import numpy as np

from ..config import Config
from ..linalg.positive import LogDeterminant
from ..runtime import Array
from .covariance import DefiniteCovariance
from .direct import Factorization, factorize_observation
from .iterative import IterativeSystem, WhitenedSystem, get_deflation_rows
from .observation import Observation, ObservationPatterns
from .preconditioner import create_preconditioner


@dataclass(eq=False)
class SolverState:
    """A covariance, and the results on its whole support that are costly to recompute. None is not yet computed."""

    covariance: DefiniteCovariance
    config: Config
    support: Observation = field(init=False)
    support_patterns: ObservationPatterns = field(init=False)
    dense_matrix: Array | None = None
    factorization: Factorization | None = None
    logdet: LogDeterminant | None = None
    system: IterativeSystem | None = None
    root_system: WhitenedSystem | None = None
    dense_inverse_root: Array | None = None  # of the whitened matrix of `root_system`
    root_update: tuple[Array, Array] | None = None

    def __post_init__(self) -> None:
        self.support = Observation(self.covariance.shape, np.flatnonzero(self.covariance.support))
        self.support_patterns = ObservationPatterns.from_masks(self.support, np.ones((1, len(self.support)), bool))

    @property
    def covers_grid(self) -> bool:
        """Whether the support holds every cell whose labels all have variance."""
        return len(self.support) == np.count_nonzero(self.covariance.whitening.nonzero_variance_mask)

    def get_dense_matrix(self) -> Array:
        if self.dense_matrix is None:
            self.dense_matrix = self.covariance.to_dense()
        return self.dense_matrix

    def get_factorization(self) -> Factorization:
        if self.factorization is None:
            self.factorization = factorize_observation(self.covariance, self.support, self.dense_matrix)
        return self.factorization

    def create_system(self, full: Observation, masks: Array, noise: Array | None) -> IterativeSystem:
        """A system that deflates all low-rank terms."""
        rows = get_deflation_rows(self.covariance, self.covariance.terms, self.config.max_deflation_rank)
        preconditioner = create_preconditioner(self.covariance, full, masks, noise, self.config)
        return IterativeSystem(self.covariance, full, masks, noise, preconditioner, rows, self.config)

    def create_whitened_system(self, mask: Array) -> WhitenedSystem:
        """A system for the cells of the support in ``mask`` (1, cells), that deflates all low-rank terms."""
        rows = get_deflation_rows(self.covariance, self.covariance.terms, self.config.max_deflation_rank)
        return WhitenedSystem(self.covariance, self.support, mask, rows, self.config)

    def get_system(self) -> IterativeSystem:
        if self.system is None:
            self.system = self.create_system(self.support, self.support_patterns.masks, None)
        return self.system

    def get_root_system(self) -> WhitenedSystem:
        """The system that defines `whiten`. Deflation rotates its result, so only the leading components take part."""
        if self.root_system is None:
            rows = get_deflation_rows(self.covariance, self.covariance.terms.keys() & {"leading"}, len(self.support))
            masks = self.support_patterns.masks
            self.root_system = WhitenedSystem(self.covariance, self.support, masks, rows, self.config)
        return self.root_system
