"""Cell scales, and samples in standardized and whitened coordinates."""

from dataclasses import replace

import numpy as np

from ...config import Config
from ...covariance.whitening import Whitening
from ...data.samples import Samples
from ...linalg.elementwise import invert_nonzero, to_single
from ...linalg.kronecker import apply_kronecker, form_outer_product
from ...runtime import Array


def fit_cell_scales(whitening: Whitening, variance: Array, count: Array, power: float) -> Whitening:
    """Move each cell's scale from the product of its label scales towards its own standard deviation.

    With t the log ratio of the two variances, the squared cell scale is ``exp(t - (1 - power) * c * tanh(t / c))``.
    So t is multiplied by ``power`` while it is below c, the size that sampling error can explain, and kept beyond.
    """
    count = np.maximum(count, 1)
    varies = (variance > 0) & whitening.nonzero_variance_mask
    variance_ratios = variance * invert_nonzero(form_outer_product(whitening.label_scales)) ** 2
    log_ratios = np.log(variance_ratios, where=varies, out=np.zeros(variance.shape))
    log_ratios = whitening.average_related_labels(log_ratios * (1 - 1 / count), varies)
    noise_limit = np.maximum(2, 8 / count**0.5)
    noise_limit = whitening.average_related_labels(noise_limit, whitening.nonzero_variance_mask + 1e-9)
    tempered = log_ratios - (1 - power) * noise_limit * np.tanh(log_ratios / noise_limit)
    return replace(whitening, cell_scales=np.exp(tempered / 2))


def standardize_samples(samples: Samples, inverse_scales: Array, config: Config) -> Samples:
    """Multiply the samples by ``inverse_scales``. Large sets continue in single precision."""
    if samples.source.size < config.min_single_precision_values:
        return samples.map(lambda block, _: block * inverse_scales).materialize()
    return samples.map(lambda block, _: to_single(block * inverse_scales)).materialize()


def whiten_samples(standardized: Samples, whitening: Whitening) -> Samples:
    """Standardized samples in the coordinates where the separable fit is the identity."""
    inverse_roots = whitening.inverse_roots
    return standardized.map(lambda block, _: apply_kronecker(inverse_roots, block), whitening.shape).materialize()
