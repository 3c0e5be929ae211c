"""Give a few large-scale indices, such as area means, the covariance that they have in the samples.

The weights of the terms are selected on boxes of cells, which cannot see the largest scales. Let the columns of Q be
the indices' weights, ``B = Q^H C Q`` their covariance under the estimate C, and A that in the samples. Then
``C + C Q B^-1 (A - B) B^-1 Q^H C`` gives them the covariance A, and keeps the cells' distribution given the indices.
"""

from functools import partial

import numpy as np

from ...covariance.covariance import LARGE_SCALE_TERM, DefiniteCovariance
from ...covariance.terms import LowRankUpdate
from ...data.samples import Samples
from ...linalg.elementwise import conjugate_transpose, invert_nonzero
from ...linalg.kronecker import compute_inner_products, form_outer_product
from ...runtime import Array
from .training import TrainingData

_MIN_RELATIVE_VARIANCE = 1e-10  # Below this fraction of the largest, an index is a linear relation among labels.


def _get_mode_patterns(training: TrainingData, mode: int, count: int) -> tuple[Array, Array]:
    """The roughness of a mode's ``count`` smoothest patterns, and those patterns as columns.

    They are the eigenvectors of its graph, whose first nonconstant one has a roughness of 1. A mode without a graph
    has the eigenvectors of its covariance, which all count as nearly smooth.
    """
    graph = training.label_graphs[mode]
    if graph is None:
        patterns = training.separable.eigenvectors[mode][:, :count]
        return training.config.ungraphed_roughness_step * np.arange(patterns.shape[1]), patterns
    roughness = np.append(0, graph.eigenvalues[1:count] / graph.eigenvalues[1])
    patterns = np.zeros((len(graph.is_node), len(roughness)))
    patterns[graph.is_node] = graph.eigenvectors[:, :count]
    return roughness, patterns


def compute_index_weights(training: TrainingData, count: int) -> Array:
    """Up to ``count`` fields: the smoothest products of the modes' patterns, over the label scales.

    Patterns of equal roughness have no order, so either all of them are taken or none.
    """
    (first, A), (middle, B), (last, C) = (_get_mode_patterns(training, mode, count + 1) for mode in range(3))
    roughness = first[:, None, None] + middle[:, None] + last
    excluded_roughness = np.sort(roughness, axis=None)[count:].min(initial=np.inf)
    a, b, c = np.nonzero(roughness * (1 + training.config.roughness_rtol) < excluded_roughness)
    products = np.einsum("ak,bk,ck->kabc", A[:, a], B[:, b], C[:, c])
    label_scales = form_outer_product(training.separable.label_scales)
    return products * invert_nonzero(label_scales) * training.statistics.support


def match_large_scales(
    covariance: DefiniteCovariance, training: TrainingData, rows: Samples, is_used: Array
) -> DefiniteCovariance:
    """The covariance with the term "large_scales", for indices of the cells ``is_used``.

    A is that of the ``rows``, shrunk towards B with the weight of one sample.
    """
    config = training.config
    divisor = training.rows.divisor
    weights = compute_index_weights(
        training, min(config.max_index_count, int(divisor + 1) // config.min_samples_per_index)
    )
    weights = weights * is_used
    if not weights.any():
        return covariance
    products = covariance.matvec(weights)
    variances, rotation = np.linalg.eigh(compute_inner_products(products, weights))
    is_kept = variances > _MIN_RELATIVE_VARIANCE * variances[-1]
    whitening = conjugate_transpose(rotation[:, is_kept] / np.sqrt(variances[is_kept]))

    # After gaps, the rows are each sample and its antithetic partner, which share a scale.
    # In whitened indices B is the identity. Like the cells' variances, A is that before downweighting.
    row_scales = (
        np.resize(training.sample_scales, len(rows)) * (divisor / rows.divisor / training.variance_correction) ** 0.5
    )
    indices = rows.measure_rows(partial(compute_inner_products, fields=weights)) * row_scales[:, None]
    whitened_indices = indices @ conjugate_transpose(whitening)
    sample_variances, axes = np.linalg.eigh(conjugate_transpose(whitened_indices) @ whitened_indices)
    gains = (sample_variances + 1) / (divisor + 1) - 1
    combinations = conjugate_transpose(axes) @ whitening
    update = LowRankUpdate(
        rows=np.tensordot(combinations, products, 1) * covariance.whitening.inverse_scales,
        gains=gains,
        duals=np.tensordot(combinations, weights, 1) * covariance.whitening.scales,
    )
    return covariance.add_term(LARGE_SCALE_TERM, update)
