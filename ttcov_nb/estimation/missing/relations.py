"""Keep the exact linear relations among a mode's labels, such as an average reference, in a completed record."""

import numpy as np

from ...covariance.whitening import Whitening
from ...linalg.elementwise import conjugate_transpose, invert_nonzero
from ...linalg.kronecker import apply_along_mode, form_outer_product
from ...runtime import Array

_RIDGE = 1e-6  # A gap with a smaller squared coefficient in a relation is not determined by it.


def restore_relations(record: Array, observed: Array, classes: Array, whitening: Whitening) -> Array:
    """The nearest record in which each relation has the constant value that it has where it is ``observed`` whole.

    Conditional draws satisfy a relation only approximately, which would hide it from a fit and shift the mean off it.
    """
    label_scales = form_outer_product(whitening.label_scales)

    def evaluate_relations(fields: Array, mode: int) -> Array:
        standardized = np.where(label_scales > 0, fields, 0) * invert_nonzero(label_scales)
        return apply_along_mode(conjugate_transpose(whitening.null_vectors[mode]), standardized, mode)

    for mode, null_vectors in enumerate(whitening.null_vectors):
        if not null_vectors.size:
            continue
        values = evaluate_relations(record, mode)
        exact_values = evaluate_relations(observed, mode)
        is_exact = ~np.isnan(exact_values)
        best_values = np.where(is_exact, exact_values, values)
        for code in np.unique(classes):
            is_member = classes == code
            values[is_member] -= np.average(best_values[is_member], axis=0, weights=is_exact[is_member] + 1e-30)
        record = record - apply_along_mode(null_vectors, np.nan_to_num(values), mode) * label_scales
    return record


def impose_relations(deviations: Array, is_gap: Array, whitening: Whitening) -> Array:
    """Deviations from the mean, changed as little as possible at ``is_gap`` so that they satisfy the relations."""
    for mode, null_vectors in enumerate(whitening.null_vectors):
        if not null_vectors.size:
            continue
        fibers = np.moveaxis(deviations * whitening.inverse_scales, mode + 1, -1)[..., None]
        gap_vectors = null_vectors * np.moveaxis(is_gap, mode + 1, -1)[..., None]
        gram = conjugate_transpose(gap_vectors) @ gap_vectors + _RIDGE * np.eye(null_vectors.shape[1])
        corrections = gap_vectors @ np.linalg.solve(gram, conjugate_transpose(null_vectors) @ fibers)
        deviations = deviations - np.moveaxis(np.nan_to_num(corrections[..., 0]), -1, mode + 1) * whitening.scales
    return deviations
