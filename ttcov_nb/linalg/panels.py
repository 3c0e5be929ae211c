"""Sparse matrices that are multiplied by BLAS, as dense panels of consecutive rows."""

import numpy as np

from ..kernels.panels import multiply_panels, multiply_panels_transposed
from ..runtime import Array

_PANEL_HEIGHT = 24


class PanelMatrix:
    """A real matrix whose products skip the columns that are zero in a whole panel.

    Operands are C-contiguous and have its precision. They may be complex.
    """

    def __init__(self, matrix: Array) -> None:
        self.shape = matrix.shape
        height = min(len(matrix), _PANEL_HEIGHT)
        panels = np.pad(matrix, ((0, -len(matrix) % height), (0, 0))).reshape(-1, height, matrix.shape[1])
        panel_indices, columns = np.nonzero(panels.any(axis=1))
        self._starts = np.searchsorted(panel_indices, np.arange(len(panels) + 1))
        self._columns = np.ascontiguousarray(columns)
        self._values = np.ascontiguousarray(panels[panel_indices, :, columns])

    def _view_as_real(self, x: Array, row_count: int) -> Array:
        """x as a real matrix, in which a complex entry is two columns."""
        return x.reshape(row_count, -1).view(self._values.dtype)

    def multiply(self, x: Array, out: Array) -> None:
        """Set ``out`` to the product with the matrix x."""
        operands = (self._view_as_real(x, self.shape[1]), self._view_as_real(out, self.shape[0]))
        multiply_panels(self._starts, self._columns, self._values, *operands)

    def multiply_transposed(self, x: Array) -> Array:
        """Compute the transpose's product with the leading axes of x, as a matrix."""
        x_parts = self._view_as_real(x, self.shape[0])
        product = np.zeros((self.shape[1], x_parts.shape[1]), x_parts.dtype)
        multiply_panels_transposed(self._starts, self._columns, self._values, x_parts, product)
        return product.view(x.dtype)
