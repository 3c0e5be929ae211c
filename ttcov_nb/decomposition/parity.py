"""Real coordinates of square matrices, in which a rearranged covariance is a real tensor.

The matrices of a real mode split into symmetric and antisymmetric ones, in the bases that `kernels.pack` uses.
A complex mode needs only Hermitian matrices. They all count as symmetric, with the coordinates ``M.real + M.imag``.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..runtime import Array

SYMMETRIC = 0
ANTISYMMETRIC = 1
PARITIES = (SYMMETRIC, ANTISYMMETRIC)


@lru_cache(maxsize=12)
def _get_entry_table(length: int, parity: int) -> tuple[Array, Array]:
    """For each entry of a flattened square matrix, get the index of its coordinate and that coordinate's weight."""
    rows, columns = np.triu_indices(length, 1)
    pair_count = len(rows)
    indices = np.zeros((length, length), np.intp)
    indices[rows, columns] = np.arange(pair_count)
    indices[columns, rows] = np.arange(pair_count)
    weights = np.zeros((length, length))
    weights[rows, columns] = np.sqrt(0.5)
    weights[columns, rows] = (-1) ** parity * np.sqrt(0.5)
    if parity == SYMMETRIC:
        np.fill_diagonal(indices, pair_count + np.arange(length))
        np.fill_diagonal(weights, 1.0)
    return indices.ravel(), weights.ravel()


class MatrixSpace(NamedTuple):
    """The space of one mode's square factors, whose order is ``length``."""

    length: int
    is_complex: bool = False

    @property
    def dimensions(self) -> tuple[int, int]:
        """The number of coordinates of each parity."""
        m = self.length
        return (m * m, 0) if self.is_complex else (m * (m + 1) // 2, m * (m - 1) // 2)

    @property
    def unit_identity(self) -> Array:
        """The coordinates of the identity matrix, scaled to unit norm."""
        if self.is_complex:
            return np.eye(self.length).ravel() * self.length**-0.5
        pair_count = self.dimensions[ANTISYMMETRIC]
        return np.concatenate([np.zeros(pair_count), np.full(self.length, self.length**-0.5)])

    def to_matrices(self, coordinates: Array, parity: int) -> Array:
        """Convert coordinates (..., dimension) of one parity to matrices (..., length, length)."""
        shape = (*coordinates.shape[:-1], self.length, self.length)
        if coordinates.size == 0:
            return np.zeros(shape, complex if self.is_complex else float)
        if self.is_complex:
            sums = coordinates.reshape(shape)
            return (0.5 + 0.5j) * sums + (0.5 - 0.5j) * sums.swapaxes(-1, -2)
        indices, weights = _get_entry_table(self.length, parity)
        return (coordinates.take(indices, axis=-1) * weights).reshape(shape)

    def to_coordinates(self, matrices: Array, parity: int) -> Array:
        """Convert matrices (..., length, length) to the coordinates (..., dimension) of their part of one parity."""
        if self.is_complex:
            sums = (matrices.real + matrices.imag + (matrices.real - matrices.imag).swapaxes(-1, -2)) / 2
            return sums.reshape(*matrices.shape[:-2], self.length**2)[..., : self.dimensions[parity]]
        rows, columns = np.triu_indices(self.length, 1)
        pairs = np.sqrt(0.5) * (matrices[..., rows, columns] + (-1) ** parity * matrices[..., columns, rows])
        if parity == ANTISYMMETRIC:
            return pairs
        return np.concatenate([pairs, np.diagonal(matrices, axis1=-2, axis2=-1)], axis=-1)

    def to_factors(self, vectors: tuple[Array, ...]) -> Array:
        """Convert the vectors of a `Basis` to one stack of matrices, symmetric ones first."""
        return np.concatenate([self.to_matrices(columns.T, parity) for parity, columns in enumerate(vectors)])
