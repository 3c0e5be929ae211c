"""Every setting that changes a result or selects an algorithm. Users never set them; tests pass them in."""

from dataclasses import dataclass, field

from .decomposition import DecompositionConfig
from .execution import ExecutionConfig
from .fit import FitConfig, ImputationConfig
from .solver import SolverConfig

__all__ = [
    "DEFAULT_CONFIG",
    "Config",
    "DecompositionConfig",
    "ExecutionConfig",
    "FitConfig",
    "ImputationConfig",
    "SolverConfig",
]


@dataclass(frozen=True)
class Config:
    """The settings of one fit, and of the model that it returns."""

    fit: FitConfig = field(default_factory=FitConfig)
    decomposition: DecompositionConfig = field(default_factory=DecompositionConfig)
    solver: SolverConfig = field(default_factory=SolverConfig)
    execution: ExecutionConfig = field(default_factory=ExecutionConfig)


DEFAULT_CONFIG = Config()
