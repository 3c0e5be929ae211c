"""The start of the flip-flop: how each mode's labels correlate, and any exact linear relations among them."""

from functools import partial

import numpy as np

from ...config import Config
from ...covariance.separable_fit import fit_label_scales, replace_modes
from ...covariance.whitening import Whitening
from ...data.samples import Samples
from ...data.statistics import CellStatistics
from ...kernels.products import mode_gram
from ...linalg.dense import orthonormalize
from ...linalg.elementwise import conjugate_transpose, invert_nonzero, square_magnitude
from ...linalg.kronecker import form_outer_product, get_other_axes, unfold_batch
from ...runtime import Array
from .flip_flop import shrink_to_diagonal


def _compute_rounding_variance(statistics: CellStatistics) -> Array:
    """The variance that float32 storage adds to each cell whose largest value is a float32 number."""
    largest = np.maximum(-statistics.minimum, statistics.maximum).max(axis=-1)
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = largest.astype(np.float32)
        return np.where(statistics.support & (rounded == largest), np.spacing(rounded).astype(float) ** 2 / 12, 0.0)


def _sum_complete_fibers(inverse_scales: Array, has_gaps: bool, block: Array) -> Array:
    """For each mode: the Gram matrix of the fibers without a gap, and their sums and counts over the samples."""
    x = block * inverse_scales
    x[:, inverse_scales == 0] = 0.0
    sums = np.empty((3, 3), object)
    for mode in range(3):
        if has_gaps:
            is_complete = ~np.isnan(x.sum(axis=mode + 1, keepdims=True))
            complete = np.where(is_complete, x, 0.0)
            sums[mode] = mode_gram(complete, mode), complete.sum(axis=0), is_complete.sum(axis=0)
        else:
            sums[mode] = mode_gram(x, mode), 0.0, len(x)
    return sums


def _compute_pairwise_covariance(x: Array, mode: int) -> Array:
    """Each pair of labels' mean product where both are observed, with the signs of its eigenvalues dropped."""
    is_observed = ~np.isnan(x)
    products = mode_gram(np.where(is_observed, x, 0.0), mode)
    values, vectors = np.linalg.eigh(products * invert_nonzero(mode_gram(is_observed, mode)))
    return (vectors * np.abs(values)) @ conjugate_transpose(vectors)


def _find_range(gram: Array, rounding_variances: Array, config: Config) -> Array:
    """An orthonormal basis of the range of a mode's Gram matrix.

    A smooth field's eigenvalues also decay to rounding error, so null ones must be separated from the rest by a gap.
    """
    scales = np.sqrt(gram.diagonal().real)
    values, vectors = np.linalg.eigh(gram / scales / scales[:, None])
    rounding = rounding_variances / scales**2 @ square_magnitude(vectors)
    largest = values[-1]
    limits = np.clip(
        3 * rounding, config.null_eigenvalue_ratio * largest, config.max_rounding_eigenvalue_ratio * largest
    )
    nullity = np.count_nonzero(values <= limits)
    if 0 < nullity < len(values):
        min_gap = max(config.min_eigenvalue_gap, largest / values[nullity])
        if values[nullity] > min_gap * values[nullity - 1]:
            return orthonormalize(scales[:, None] * vectors[:, nullity:])
    return np.eye(len(gram))


def initialize_whitening(deviations: Samples, statistics: CellStatistics, config: Config) -> Whitening:
    """A first separable fit to centered samples in memory. Its modes span the combinations of labels that vary."""
    label_scales = fit_label_scales(statistics.variance)
    scales = form_outer_product(label_scales)
    # A constant cell carries no information on how its labels relate, so it counts as a gap.
    inverse_scales = np.where(statistics.support | (scales == 0), invert_nonzero(scales), np.nan)
    rounding_variance = _compute_rounding_variance(statistics) * np.nan_to_num(inverse_scales) ** 2
    center = statistics.metadata.center
    mean_count = center * len(statistics.means)

    spans = []
    covariances = {}
    has_gaps = bool(statistics.n_gaps or np.isnan(inverse_scales).any())
    fiber_sums = deviations.sum_blocks(partial(_sum_complete_fibers, inverse_scales, has_gaps))
    for mode, (gram, sums, counts) in enumerate(fiber_sums):
        # The complete fibers at one index of the other modes have a mean of their own.
        scaled_means = sums * np.sqrt(invert_nonzero(counts)) * np.ones(statistics.shape) * center
        mean_fibers = unfold_batch(scaled_means[None], mode)
        gram = gram - mean_fibers @ conjugate_transpose(mean_fibers)
        fiber_count = np.sum(np.maximum(counts - mean_count, 0) * statistics.support.any(mode, keepdims=True))
        varies = label_scales[mode] > 0
        label_count = varies.sum()
        span = np.eye(len(gram))[:, varies]
        # With fewer fibers, a low rank would be no evidence of a relation.
        if fiber_count >= 2 * label_count > 2 and (gram.diagonal().real[varies] > 0).all():
            label_rounding = np.sum(rounding_variance * counts, axis=get_other_axes(mode))
            span = span @ _find_range(gram[np.ix_(varies, varies)], label_rounding[varies], config)
            covariances[mode] = shrink_to_diagonal(gram, config.initial_fiber_shrinkage * label_count / fiber_count)
        elif np.ndim(counts) and label_count > 1:
            pairwise = _compute_pairwise_covariance(deviations.source * inverse_scales, mode)
            covariances[mode] = shrink_to_diagonal(pairwise, config.initial_pairwise_shrinkage)
        spans.append(span)

    identity = Whitening(label_scales, tuple(spans), tuple(np.ones(span.shape[1]) for span in spans))
    return replace_modes(identity, {mode: gram / gram.diagonal().real.mean() for mode, gram in covariances.items()})
