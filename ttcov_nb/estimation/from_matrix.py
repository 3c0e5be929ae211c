"""From a covariance matrix to an estimate."""

from dataclasses import replace

import numpy as np

from ..config import DEFAULT_CONFIG, Config
from ..covariance.covariance import TrainCovariance
from ..data.samples import Samples
from ..data.statistics import SampleMetadata
from ..decomposition.backend import MomentBackend
from ..decomposition.packed import PackedMoments
from ..kernels import partial_trace
from ..linalg.dense import compute_root_rows
from ..linalg.eigen import compute_spectral_norm
from ..linalg.elementwise import square_magnitude
from ..runtime import Array, Shape
from .estimate import Estimate
from .measurement import MeasuredSamples
from .options import Options
from .paper.estimator import PaperEstimators
from .separable.estimator import fit_kronecker


def _fit_kronecker_to_matrix(S: Array, shape: Shape, config: Config) -> Estimate:
    """Fit rows whose second moments are S."""
    root = compute_root_rows(S)
    if not len(root) or not np.allclose(square_magnitude(root).sum(axis=0), S.diagonal(), rtol=1e-6, atol=0):
        raise ValueError('method="kronecker" needs an S that is positive semidefinite and not zero')
    rows = np.concatenate([root, -root]).reshape(-1, *shape) * len(root) ** 0.5
    metadata = SampleMetadata.create_uniform(len(rows), center=False)
    measured = MeasuredSamples.from_samples(Samples.from_array(rows, config=config), metadata)
    return fit_kronecker(measured, config, allow_shrinkage=False)


def _fit_train_to_matrix(S: Array, shape: Shape, options: Options, n_samples: int, config: Config) -> Estimate:
    backend = MomentBackend(PackedMoments.from_covariance(S, shape, config), config=config)
    estimators = PaperEstimators(
        backend, lambda modes: compute_spectral_norm(partial_trace(S, *shape, modes)), n_samples
    )
    train, report = estimators.fit(options)
    support = S.diagonal() != 0
    support[~support] = S[~support].any(axis=1)
    return Estimate(TrainCovariance.from_train(train, support.reshape(shape)), np.zeros(shape, S.dtype), train, report)


def estimate_from_covariance(
    S: Array, shape: Shape, options: Options, n_samples: int, config: Config = DEFAULT_CONFIG
) -> Estimate:
    """The estimate from a validated Hermitian matrix in double precision. ``n_samples`` is 0 if unknown."""
    if options.method == "kronecker":
        estimate = _fit_kronecker_to_matrix(S, shape, config)
    else:
        estimate = _fit_train_to_matrix(S, shape, options, n_samples, config)
    report = replace(
        estimate.report,
        method=options.method,
        n_iter=options.n_iter,
        n_samples=n_samples,
        n_effective=n_samples,
    )
    return estimate._replace(report=report)
