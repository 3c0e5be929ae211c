"""Products with a sparse matrix that is stored as dense panels. Shapes are not checked.

Panel i holds the rows from ``i * height``, and the columns ``columns[starts[i] : starts[i + 1]]``, which are those with
a nonzero entry in these rows. Its transpose is ``values[starts[i] : starts[i + 1]]``, padded to ``height`` with zeros.
"""

import numpy as np
from numba import uint64

from ..runtime import Array
from .compilation import compile_kernel


@compile_kernel
def multiply_panels(starts: Array, columns: Array, values: Array, x: Array, out: Array) -> None:
    """``out = A @ x``."""
    height = values.shape[1]
    workspace = np.empty((np.diff(starts).max(), x.shape[1]), x.dtype)
    for i in range(len(starts) - 1):
        panel_columns = columns[starts[i] : starts[i + 1]]
        gathered = workspace[: len(panel_columns)]
        for index, column in enumerate(panel_columns):
            for j in range(uint64(x.shape[1])):
                gathered[index, j] = x[column, j]
        product = out[i * height : (i + 1) * height]
        np.dot(np.ascontiguousarray(values[starts[i] : starts[i + 1], : len(product)]).T, gathered, product)


@compile_kernel
def multiply_panels_transposed(starts: Array, columns: Array, values: Array, x: Array, out: Array) -> None:
    """``out += A.T @ x``."""
    height = values.shape[1]
    workspace = np.empty((np.diff(starts).max(), x.shape[1]), x.dtype)
    for i in range(len(starts) - 1):
        panel_columns = columns[starts[i] : starts[i + 1]]
        product = workspace[: len(panel_columns)]
        rows = x[i * height : (i + 1) * height]
        np.dot(np.ascontiguousarray(values[starts[i] : starts[i + 1], : len(rows)]), rows, product)
        for index, column in enumerate(panel_columns):
            for j in range(uint64(x.shape[1])):
                out[column, j] += product[index, j]
