"""The result of a truncated SVD of an unfolding."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..runtime import Array


class Basis(NamedTuple):
    """Orthonormal factors of one mode. Each tuple has an entry per parity (see `parity`); a plain tensor has one."""

    vectors: tuple[Array, ...]
    """The kept left singular vectors, as columns."""
    values: tuple[Array, ...]
    """All computed singular values, descending, including those beyond the kept vectors."""
    oversampling_vectors: tuple[Array, ...] = ()
    """The next singular vectors. Only subspace iteration sets them, for its next step."""
    is_unconverged: bool = False
    """Whether subspace iteration is still far from convergence."""

    @property
    def rank(self) -> int:
        """The number of kept vectors."""
        return sum(vectors.shape[1] for vectors in self.vectors)

    def get_kept_values(self) -> Array:
        """Get the singular values of the kept vectors, in the order of their columns."""
        return np.concatenate([values[: vectors.shape[1]] for values, vectors in zip(self.values, self.vectors)])

    def get_order(self) -> Array:
        """Get the indices that sort the kept vectors by descending singular value."""
        return np.argsort(-self.get_kept_values(), kind="stable")

    def get_spectrum(self) -> Array:
        """Get the singular values of all parities, descending. Subspace iteration resolves only one beyond the rank."""
        values = np.sort(np.concatenate(self.values))[::-1]
        return values[: self.rank + 1] if self.oversampling_vectors else values

    def drop_extra_values(self) -> Basis:
        """Return the basis with only the singular values of its kept vectors."""
        return self._replace(
            values=tuple(values[: vectors.shape[1]] for values, vectors in zip(self.values, self.vectors))
        )


def compute_subspace_change(bases: Sequence[Basis], previous_bases: Sequence[Basis]) -> float:
    """Compute the relative norm of the part of a fit that lies outside the previous subspaces.

    With vectors U, singular values S and previous vectors P, its square is
    ``2 * sum |(I - P P^H) U S|^2 / sum |S|^2``, where the sums run over the bases.
    """
    outside = 0.0
    total = 0.0
    for basis, previous in zip(bases, previous_bases):
        for vectors, values, previous_vectors in zip(basis.vectors, basis.values, previous.vectors):
            if vectors.size == 0:
                continue
            kept_values = values[: vectors.shape[1]]
            residual = vectors - previous_vectors @ (previous_vectors.conj().T @ vectors)
            residual *= kept_values
            outside += np.vdot(residual, residual).real
            total += kept_values @ kept_values
    return float(2 * outside / total) ** 0.5 if total > 0 else 0.0
