"""The change of variables in which a separable covariance is the identity."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import scipy.linalg

from ..linalg.dense import compute_left_svd, orthonormalize
from ..linalg.elementwise import conjugate_transpose, invert_nonzero, square_magnitude
from ..linalg.kronecker import apply_kronecker, form_outer_product
from ..runtime import Array, Shape
from ..runtime.threads import map_row_blocks

# Matrix powers give a null direction this fraction of its mode's mean eigenvalue.
NULL_VARIANCE = 1e-6
# A label's coefficient in a linear relation is rounding error below this.
_MIN_RELATION_COEFFICIENT = 1e-4


@dataclass(frozen=True, eq=False)
class Whitening:
    """The map ``x = scales * kron(roots) @ (spectral_scales * z)`` from whitened z to data x.

    Mode i has the covariance ``eigenvectors[i] @ diag(eigenvalues[i]) @ eigenvectors[i].H``. A rank-deficient mode has
    fewer eigenvectors than labels, and a label without variance has a zero scale. Data divided by `scales` is called
    standardized.
    """

    label_scales: tuple[Array, ...]
    eigenvectors: tuple[Array, ...]
    eigenvalues: tuple[Array, ...]
    cell_scales: Array | None = None  # (p, q, r): each cell's scale over the product of its labels' scales
    spectral_scales: Array | None = None  # one for each whitened coordinate

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Pickle without the caches."""
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @property
    def shape(self) -> Shape:
        """The shape of z."""
        p, q, r = map(len, self.eigenvalues)
        return p, q, r

    @property
    def separable(self) -> Whitening:
        """This whitening without its spectral scales."""
        return self if self.spectral_scales is None else replace(self, spectral_scales=None)

    @cached_property
    def scales(self) -> Array:
        label_product = form_outer_product(self.label_scales)
        return label_product if self.cell_scales is None else label_product * self.cell_scales

    @cached_property
    def inverse_scales(self) -> Array:
        return invert_nonzero(self.scales)

    @cached_property
    def nonzero_variance_mask(self) -> Array:
        """True at the cells all of whose labels have variance."""
        return form_outer_product([scale > 0 for scale in self.label_scales])

    @cached_property
    def roots(self) -> list[Array]:
        return [vectors * np.sqrt(values) for vectors, values in zip(self.eigenvectors, self.eigenvalues)]

    @property
    def scaled_roots(self) -> list[Array]:
        """Each mode's root, in the units of its labels."""
        return [scale[:, None] * root for scale, root in zip(self.label_scales, self.roots)]

    @cached_property
    def inverse_roots(self) -> list[Array]:
        scaled = [vectors / np.sqrt(values) for vectors, values in zip(self.eigenvectors, self.eigenvalues)]
        return [np.ascontiguousarray(conjugate_transpose(matrix)) for matrix in scaled]

    # Rank-deficient modes

    @cached_property
    def null_vectors(self) -> list[Array]:
        """For each mode, the combinations of standardized labels that have no variance, as columns."""
        bases = []
        for vectors, scale in zip(self.eigenvectors, self.label_scales):
            nullity = np.count_nonzero(scale) - vectors.shape[1]
            if nullity:
                projector = np.diag(scale > 0) - vectors @ conjugate_transpose(vectors)
                bases.append(np.linalg.eigh(projector).eigenvectors[:, -nullity:])
            else:
                bases.append(vectors[:, :0])
        return bases

    @property
    def is_singular(self) -> bool:
        return any(null.size for null in self.null_vectors)

    def average_related_labels(self, values: Array, weights: Array) -> Array:
        """Average ``values`` over the labels in a linear relation, so that scales made from them preserve it."""
        values = values.copy()
        for mode, null in enumerate(self.null_vectors):
            if null.size:
                is_related = np.linalg.norm(null, axis=1) > _MIN_RELATION_COEFFICIENT
                related = (slice(None),) * mode + (is_related,)
                weighted_sum = np.sum((values * weights)[related], axis=mode, keepdims=True)
                total_weight = weights[related].sum(axis=mode, keepdims=True)
                values[related] = weighted_sum * invert_nonzero(total_weight)
        return values

    def project_onto_span(self, x: Array) -> Array:
        """Remove the components along the null vectors from a standardized batch."""
        projectors = [
            vectors @ conjugate_transpose(vectors) if null.size else None
            for vectors, null in zip(self.eigenvectors, self.null_vectors)
        ]
        return apply_kronecker(projectors, x)

    @cached_property
    def _null_space_projectors(self) -> list[Array | None]:
        projectors: list[Array | None] = []
        for null, scale in zip(self.null_vectors, self.label_scales):
            if null.size:
                basis = orthonormalize(null * invert_nonzero(scale)[:, None])
                projectors.append(np.eye(len(null)) - basis @ conjugate_transpose(basis))
            else:
                projectors.append(None)
        return projectors

    def project_out_null_space(self, x: Array) -> Array:
        """Project a batch in data units orthogonally onto the range of the covariance."""
        return apply_kronecker(self._null_space_projectors, x)

    @property
    def independent_mask(self) -> Array:
        """`nonzero_variance_mask` without one label for each linear relation, which the other labels determine."""
        masks = [scale > 0 for scale in self.label_scales]
        for mask, null in zip(masks, self.null_vectors):
            if null.size:
                _, pivots = scipy.linalg.qr(conjugate_transpose(null), mode="r", pivoting=True)
                mask[pivots[: null.shape[1]]] = False
        return form_outer_product(masks)

    def take(self, indices: Sequence[Array]) -> Whitening:
        """The whitening of the marginal on a box of cells, without spectral scales."""
        eigenvectors = []
        eigenvalues = []
        for vectors, root, selected in zip(self.eigenvectors, self.roots, indices):
            span, cosines = compute_left_svd(vectors[selected])
            span = span[:, cosines > _MIN_RELATION_COEFFICIENT]
            rotation, singular_values = compute_left_svd(conjugate_transpose(span) @ root[selected])
            eigenvectors.append(span @ rotation)
            eigenvalues.append(singular_values**2)
        label_scales = tuple(scale[selected] for scale, selected in zip(self.label_scales, indices))
        cell_scales = None if self.cell_scales is None else self.cell_scales[np.ix_(*indices)]
        return Whitening(label_scales, tuple(eigenvectors), tuple(eigenvalues), cell_scales)

    # Powers of the standardized covariance

    @cached_property
    def _mode_power_cache(self) -> dict[float, list[Array]]:
        return {}

    def get_mode_powers(self, power: float) -> list[Array]:
        """A power of each mode's covariance, with `NULL_VARIANCE` along its null vectors."""
        if power not in self._mode_power_cache:
            matrices = []
            for vectors, values, null in zip(self.eigenvectors, self.eigenvalues, self.null_vectors):
                range_part = (vectors * values**power) @ conjugate_transpose(vectors)
                null_part = (NULL_VARIANCE * values.mean()) ** power * null @ conjugate_transpose(null)
                matrices.append(range_part + null_part)
            self._mode_power_cache[power] = matrices
        return self._mode_power_cache[power]

    @cached_property
    def spectrum(self) -> Array:
        """The eigenvalues of the standardized covariance, shaped like z."""
        separable_spectrum = form_outer_product(self.eigenvalues)
        return separable_spectrum if self.spectral_scales is None else separable_spectrum * self.spectral_scales**2

    def apply_power(self, x: Array, power: float) -> Array:
        """A power of the standardized covariance times a batch. With spectral scales, no mode may be singular."""
        if self.spectral_scales is None:
            return apply_kronecker(self.get_mode_powers(power), x)
        z = apply_kronecker([conjugate_transpose(vectors) for vectors in self.eigenvectors], x)
        z *= self.spectrum**power
        return apply_kronecker(self.eigenvectors, z)

    @cached_property
    def precision_diagonal(self) -> Array:
        """The diagonal of the inverse of the standardized covariance."""
        if self.spectral_scales is None:
            return form_outer_product([precision.diagonal().real for precision in self.get_mode_powers(-1)])
        squared_vectors = [square_magnitude(vectors) for vectors in self.eigenvectors]
        return apply_kronecker(squared_vectors, 1 / self.spectrum[None])[0]

    # The inverse map and its adjoint

    def whiten(self, x: Array) -> Array:
        """z from a batch of x."""

        def whiten_block(block: Array) -> Array:
            z = apply_kronecker(self.inverse_roots, block * self.inverse_scales)
            return z if self.spectral_scales is None else np.divide(z, self.spectral_scales, out=z)

        return map_row_blocks(whiten_block, x)

    def whiten_adjoint(self, z: Array) -> Array:
        scaled = z if self.spectral_scales is None else z / self.spectral_scales
        return apply_kronecker([conjugate_transpose(root) for root in self.inverse_roots], scaled) * self.inverse_scales

    @cached_property
    def logdet(self) -> float:
        """The log-determinant of the covariance of x for white z, over its nonzero eigenvalues."""
        total = 0.0
        for values, scale, null in zip(self.eigenvalues, self.label_scales, self.null_vectors):
            mode_logdet = np.log(values).sum() + 2 * np.log(scale[scale > 0]).sum()
            if null.size:
                scaled_null = null * invert_nonzero(scale)[:, None]
                mode_logdet += np.linalg.slogdet(conjugate_transpose(scaled_null) @ scaled_null).logabsdet
            total += mode_logdet * prod(self.shape) / len(values)
        if self.cell_scales is not None:
            # Related labels share their cell scales, and each has a leverage below 1.
            leverages = form_outer_product([np.linalg.norm(vectors, axis=1) ** 2 for vectors in self.eigenvectors])
            mask = self.nonzero_variance_mask
            total += 2 * np.log(self.cell_scales[mask]) @ leverages[mask]
        if self.spectral_scales is not None:
            total += 2 * np.log(self.spectral_scales).sum()
        return float(total)
