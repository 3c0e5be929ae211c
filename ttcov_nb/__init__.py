"""The covariance of three-way samples, as a tensor train of Kronecker products.

Importing this package adds the ``.ttcov`` accessor to xarray's DataArray and Dataset.
"""

from . import accessor, kernels, simulate  # noqa: F401
from .api import fill, fit, fit_covariance, load
from .assembly import from_factors
from .covariance.definite import NotPositiveDefiniteError
from .diagnostics.diagnostics import Diagnostics
from .diagnostics.fit_warnings import FitWarning
from .eofs import EOFs
from .factorization import decompose, hardtth
from .filling.result import FillResult
from .linalg.krylov import ConvergenceError
from .model import Model
from .posterior import Posterior

__version__ = "0.4.0"
__all__ = [
    "ConvergenceError",
    "Diagnostics",
    "EOFs",
    "FillResult",
    "FitWarning",
    "Model",
    "NotPositiveDefiniteError",
    "Posterior",
    "decompose",
    "fill",
    "fit",
    "fit_covariance",
    "from_factors",
    "hardtth",
    "kernels",
    "load",
    "simulate",
]
