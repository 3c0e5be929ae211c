"""Label scales and mode covariances of a separable approximation."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..linalg.elementwise import compute_dominant_signs, conjugate_transpose, invert_nonzero
from ..linalg.kronecker import form_outer_product, get_other_axes
from ..runtime import Array
from .whitening import Whitening

# The product of the modes' smallest relative eigenvalues stays above this, so that rounding cannot make the dense
# matrix indefinite.
_MIN_RELATIVE_EIGENVALUE = 1e-10
_SCALE_SWEEPS = 3


def _fit_log_effects(variance: Array, counts: list[Array]) -> list[Array]:
    """The least-squares fit ``log variance[a, b, c] = u[a] + v[b] + w[c]`` over the cells that vary."""
    support = variance > 0
    log_variance = np.log(variance, out=np.zeros(variance.shape), where=support)
    sums = [log_variance.sum(get_other_axes(mode)) for mode in range(3)]
    is_balanced = np.array_equal(support, form_outer_product([count > 0 for count in counts]))
    if is_balanced:
        return [total * invert_nonzero(count) for total, count in zip(sums, counts)]

    counts_01 = support.sum(axis=2)
    counts_02 = support.sum(axis=1)
    counts_12 = support.sum(axis=0)
    normal_matrix = np.block(
        [
            [np.diag(counts[0]), counts_01, counts_02],
            [counts_01.T, np.diag(counts[1]), counts_12],
            [counts_02.T, counts_12.T, np.diag(counts[2])],
        ]
    )
    effects = np.linalg.lstsq(normal_matrix, np.concatenate(sums), rcond=1e-11)[0]
    return np.split(effects, np.cumsum(variance.shape)[:2])


def fit_label_scales(variance: Array) -> tuple[Array, ...]:
    """Scales of each mode's labels whose outer product best matches the cells' standard deviations.

    Multiplying one label's cells by any factor multiplies that label's scale, and no other, by it.
    """
    counts = [np.sum(variance > 0, axis=get_other_axes(mode)) for mode in range(3)]
    # The additive fit of the logarithms is exact in any units. Proportional fitting then matches arithmetic means.
    label_variances = []
    for effect, count in zip(_fit_log_effects(variance, counts), counts):
        varies = count > 0
        label_variances.append(np.exp(effect - effect[varies].mean()) * varies)
    for _ in range(_SCALE_SWEEPS):
        for mode in range(3):
            ratios = variance * invert_nonzero(form_outer_product(label_variances))
            ratio_sums = ratios.sum(get_other_axes(mode))
            label_variances[mode] = label_variances[mode] * ratio_sums * invert_nonzero(counts[mode])
    return tuple(np.sqrt(values) for values in label_variances)


def compute_mean_eigenvalue(values: Array) -> float:
    """The mean, at a third of the cost of ``values.mean()``, which matters in small fits."""
    return float(values.sum()) / len(values)


def replace_eigenpairs(whitening: Whitening, eigenpairs: Mapping[int, tuple[Array, Array]]) -> Whitening:
    """Replace some modes' descending eigenvalues and their eigenvectors, and bound the condition number."""
    eigenvectors = list(whitening.eigenvectors)
    eigenvalues = list(whitening.eigenvalues)
    for mode, (values, vectors) in eigenpairs.items():
        eigenvectors[mode] = vectors * compute_dominant_signs(vectors.T).conj()
        eigenvalues[mode] = np.maximum(values, _MIN_RELATIVE_EIGENVALUE * compute_mean_eigenvalue(values))

    # Divide the allowed condition number among the modes, starting with the best conditioned.
    means = [compute_mean_eigenvalue(values) for values in eigenvalues]
    smallest_ratios = [float(values[-1]) / mean for values, mean in zip(eigenvalues, means)]
    remaining_ratio = _MIN_RELATIVE_EIGENVALUE
    for done_count, mode in enumerate(sorted(range(3), key=smallest_ratios.__getitem__, reverse=True)):
        min_ratio = remaining_ratio ** (1 / (3 - done_count))
        if smallest_ratios[mode] < min_ratio:
            eigenvalues[mode] = np.maximum(eigenvalues[mode], means[mode] * min_ratio)
        remaining_ratio /= max(smallest_ratios[mode], min_ratio)
    return replace(whitening, eigenvectors=tuple(eigenvectors), eigenvalues=tuple(eigenvalues))


def replace_modes(whitening: Whitening, covariances: Mapping[int, Array]) -> Whitening:
    """Replace some modes' covariances, each projected onto the span of that mode's current eigenvectors."""
    eigenpairs = {}
    for mode, covariance in covariances.items():
        span = whitening.eigenvectors[mode]
        if span.shape == covariance.shape:  # The span is the whole space.
            values, vectors = np.linalg.eigh(covariance)
        else:
            values, rotation = np.linalg.eigh(conjugate_transpose(span) @ covariance @ span)
            vectors = span @ rotation
        eigenpairs[mode] = (values[::-1], vectors[:, ::-1])
    return replace_eigenpairs(whitening, eigenpairs)
