"""The statistical thresholds, tolerances and size limits of the estimators and solvers. Only tests change them.

Guards against rounding, step rules of optimizers and block sizes stand beside the code that uses them.
"""

from dataclasses import dataclass

from .advice import AdviceSettings
from .decomposition import DecompositionSettings
from .execution import ExecutionSettings
from .fit import FitSettings
from .solver import SolverSettings


@dataclass(frozen=True)
class Config(FitSettings, AdviceSettings, DecompositionSettings, SolverSettings, ExecutionSettings):
    """The settings of one fit, and of the model that it returns."""


DEFAULT_CONFIG = Config()
