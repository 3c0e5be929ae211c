"""The leading principal components: how many the separable fit misses, and their removal from the samples."""

from typing import NamedTuple

import numpy as np

from ...config import Config
from ...covariance.terms import SeparableTerm, TaperedTerm, Term
from ...data.samples import Samples
from ...linalg.dense import compute_gram, compute_root_rows, orthonormalize
from ...linalg.eigen import compute_top_eigenpairs
from ...linalg.elementwise import (
    cast_to_precision,
    compute_dominant_signs,
    conjugate_transpose,
    square_magnitude,
    to_double,
)
from ...linalg.kronecker import compute_inner_products
from ...runtime import Array
from ...runtime.threads import map_row_blocks
from ..separable.flip_flop import compute_shrinkage, has_several_modes, run_flip_flop
from ..separable.scaling import fit_cell_scales, standardize_samples
from .downweighting import compute_ar1_inflation
from .training import TrainingData

_MIN_EIGENVALUE_RATIO = 1e-6  # A weaker component is rounding error in single precision.
_EIGENVECTOR_RTOL = 1e-10


class Components(NamedTuple):
    """A sample x has the scores ``filters.conj() @ x``, which explain ``scores @ loadings`` of it."""

    filters: Array
    loadings: Array
    rows: Array  # whose second moments are those of the explained part


def compute_principal_rows(rows: Array) -> Array:
    """The fewest rows with the same second moments, in a form that depends on those moments alone."""
    flat = to_double(rows).reshape(len(rows), -1)
    if len(flat) >= flat.shape[1]:
        return compute_root_rows(compute_gram(flat.T)).reshape(-1, *rows.shape[1:])
    values, vectors = np.linalg.eigh(compute_gram(flat))
    min_value = (1e-14 + 100 * np.finfo(rows.dtype).eps ** 2) * values[-1]
    rotation = conjugate_transpose(vectors[:, values > min_value])[::-1]
    principal = map_row_blocks(lambda block: block @ flat, rotation, 16 * len(flat))
    principal *= compute_dominant_signs(principal).conj()[:, None]
    return principal.reshape(-1, *rows.shape[1:])


def _compute_patterns(rows: Array, count: int) -> Array:
    """Up to ``count`` leading right singular vectors of flat rows, times their singular values.

    The last nonzero one is left out, so that the other terms have something to fit.
    """
    gram = to_double(compute_gram(rows))
    values, vectors = compute_top_eigenpairs(
        lambda x: x @ gram.T, len(gram), min(count + 1, len(gram)), _EIGENVECTOR_RTOL
    )
    count = int(np.count_nonzero(values > _MIN_EIGENVALUE_RATIO * values[0])) - 1
    return to_double(cast_to_precision(rows, vectors[: max(count, 0)].conj()) @ rows)


def _compute_dependence_inflation(samples: Samples, groups: Array | None, config: Config) -> float:
    """How much dependence raises the variance of a sample covariance: each sample's summed squared correlations.

    They are those within its group, where there are ``groups``, and at least those of an AR(1) series.
    """
    inflation = compute_ar1_inflation(samples.source[: config.dependence_sample_count])
    if groups is None:
        return inflation
    codes = groups[samples.sample_indices]
    indices = np.argsort(codes, kind="stable")[: config.dependence_sample_count]
    gram = compute_gram(samples.source[indices].reshape(len(indices), -1))
    is_same_group = codes[indices] == codes[indices, None]
    squared_products = square_magnitude(to_double(gram))
    return max(inflation, float(squared_products[is_same_group].sum() / squared_products.trace()))


def count_leading_components(training: TrainingData, groups: Array | None, config: Config) -> int:
    """Count the principal components up to the last whose pattern differs significantly from the separable fit's.

    Each is compared as a regression pattern: the sample's, and the separable fit's along the same direction. If the fit
    is right, their squared distance is about the remaining variance over the effective number of samples. A small
    error is left to the train, since removing components would destroy the Kronecker structure that it fits.
    """
    scaling = fit_cell_scales(training.separable, training.row_variance, training.statistics.count, config.cell_power)
    subset = standardize_samples(training.rows.take_subset(), scaling.inverse_scales, config)
    inflation = _compute_dependence_inflation(subset, groups, config)
    sample_limit = subset.divisor / inflation // config.min_samples_per_component
    cell_limit = subset.cell_count // config.min_cells_per_component
    max_count = max(1, int(min(config.max_components, sample_limit, cell_limit)))
    subset = subset.condense()
    rows = subset.source.reshape(-1, subset.cell_count)
    sample_patterns = _compute_patterns(rows, max_count) / subset.divisor**0.5
    count = len(sample_patterns)
    if not count:
        return 0

    reference: Term
    if has_several_modes(scaling) or not training.tapers:
        shrinkage = compute_shrinkage(scaling, training.statistics, config)
        separable = run_flip_flop(
            subset, scaling, shrinkage, config.mode_neighbor_count, config.preprocessing_rtol, config
        )
        reference = SeparableTerm(tuple(separable.roots))
    else:  # The separable fit of one mode is the sample covariance itself.
        reference = TaperedTerm(to_double(subset.source) / subset.divisor**0.5, training.tapers["medium"])
    products = reference.matvec(sample_patterns.reshape(count, *subset.shape)).reshape(count, -1)
    model_root = np.linalg.cholesky(products @ conjugate_transpose(sample_patterns))
    model_patterns = np.linalg.solve(model_root, products)

    explained_variances = square_magnitude(sample_patterns).sum(axis=1)
    total_variance = square_magnitude(rows).sum(dtype=float) / subset.divisor
    remaining_variances = total_variance - np.cumsum(explained_variances) + explained_variances / 2
    expected_distances = remaining_variances * inflation / (subset.divisor - np.arange(count))
    distances = square_magnitude(sample_patterns - model_patterns).sum(axis=1)
    is_significant = distances > config.component_significance * expected_distances
    is_large = distances > config.min_relative_pattern_error**2 * explained_variances
    return int(np.flatnonzero(is_significant & is_large).max(initial=-1) + 1)


def fit_components(samples: Samples, count: int) -> Components:
    """The filters come from a subset of the samples, and the loadings from regressing all samples on their scores."""
    empty = np.zeros((0, *samples.shape))
    patterns = (
        _compute_patterns(samples.take_subset().source.reshape(-1, samples.cell_count), count) if count else empty
    )
    if not len(patterns):
        return Components(empty, empty, empty)
    directions = orthonormalize(np.transpose(patterns)).T

    def compute_score_products(block: Array) -> Array:
        flat = block.reshape(len(block), -1)
        scores = flat @ cast_to_precision(flat, conjugate_transpose(directions))
        score_gram = to_double(conjugate_transpose(scores)) @ to_double(scores)
        return np.hstack([score_gram, conjugate_transpose(scores) @ flat])

    score_gram, score_products = np.hsplit(samples.sum_blocks(compute_score_products), [len(directions)])
    normalization = np.linalg.inv(np.linalg.cholesky(score_gram))
    filters = (normalization @ directions).reshape(-1, *samples.shape)
    loadings = (normalization @ score_products).reshape(-1, *samples.shape)
    return Components(filters, loadings, compute_principal_rows(loadings) / samples.divisor**0.5)


def remove_components(samples: Samples, components: Components) -> Samples:
    """The samples less the part that the components explain."""

    def subtract_explained(block: Array, _: Array) -> Array:
        scores = compute_inner_products(block, cast_to_precision(block, components.filters))
        return block - np.tensordot(scores, cast_to_precision(block, components.loadings), 1)

    return samples.map(subtract_explained) if len(components.rows) else samples
