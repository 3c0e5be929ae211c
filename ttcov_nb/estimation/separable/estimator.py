"""The separable estimator, ``method="kronecker"``."""

from dataclasses import replace

import numpy as np

from ...config import Config
from ...covariance.covariance import DefiniteCovariance
from ...covariance.whitening import Whitening
from ...decomposition.train import TensorTrain
from ...linalg.elementwise import conjugate_transpose, square_magnitude
from ...runtime.blas import allow_blas_threads
from ..estimate import Estimate, FitReport
from ..measurement import MeasuredSamples
from .flip_flop import compute_aspect_ratios, rescale_to_trace, run_flip_flop
from .imputation import impute_samples


def to_kronecker_train(whitening: Whitening) -> TensorTrain:
    """The product of the modes' covariances in the units of their labels, as a train of ranks (1, 1)."""
    with allow_blas_threads(max(whitening.shape) ** 3):
        return TensorTrain.from_kronecker(*(root @ conjugate_transpose(root) for root in whitening.scaled_roots))


def fit_kronecker(measured: MeasuredSamples, config: Config, allow_shrinkage: bool = True) -> Estimate:
    """The maximum-likelihood Kronecker product. A mode with few fibers is shrunk towards its diagonal."""
    deviations, statistics, start = impute_samples(measured, np.ones(len(measured.samples)), config.imputation, config)
    start = replace(start, cell_scales=None)
    shrinkage = tuple(
        float(ratio / (1 + ratio)) if allow_shrinkage and ratio > config.max_unshrunk_ratio else 0.0
        for ratio in compute_aspect_ratios(start, statistics)
    )
    standardized = statistics.weight_samples(deviations).map(lambda block, _: block * start.inverse_scales)
    standardized = standardized.condense().materialize()
    whitening = run_flip_flop(standardized, start, shrinkage, None, config.kronecker_rtol, config)
    if any(shrinkage):  # Whitening by a shrunk mode understates the variance.
        sum_of_squares = standardized.sum_blocks(lambda block: square_magnitude(block).sum())
        whitening = rescale_to_trace(whitening, sum_of_squares / standardized.divisor)

    covariance = DefiniteCovariance.from_whitening(whitening, statistics.support)
    train = to_kronecker_train(whitening).normalize()
    return Estimate(covariance, statistics.mean, train, FitReport(choices={"shrinkage": shrinkage}))
