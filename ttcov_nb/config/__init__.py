"""The thresholds, tolerances and size limits of the estimators and solvers. Only tests change them."""

from dataclasses import dataclass

from .decomposition import DecompositionSettings
from .execution import ExecutionSettings
from .fit import FitSettings
from .solver import SolverSettings


@dataclass(frozen=True)
class Config(FitSettings, DecompositionSettings, SolverSettings, ExecutionSettings):
    """The settings of one fit, and of the model that it returns."""


DEFAULT_CONFIG = Config()
