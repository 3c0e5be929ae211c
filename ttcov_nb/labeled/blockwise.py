"""Application of a function to each sample of a NumPy array or, lazily, of a dask array."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import numpy as np

from ..data.samples import is_dask_array
from ..runtime import Array, Shape
from ..runtime.blas import limit_blas_threads
from ..runtime.threads import disable_thread_pool
from .arrays import check_finite_or_nan

type BatchFunction = Callable[[Array], Array]  # (n, p, q, r) -> (n, p, q, r), (n,) or (n, modes)


@dataclass(frozen=True)
class SampleMap:
    """A function of batches (n, p, q, r), extended to arrays with any leading batch axes."""

    function: BatchFunction
    mode_shape: Shape
    feature_ndim: int  # the number of trailing axes that hold one input sample
    output_shape: tuple[int, ...]  # of the result for one sample
    output_dtype: Any

    def apply(self, x: Any) -> Any:
        """Return the results for all samples of ``x``, as a dask array if ``x`` is one."""
        if not is_dask_array(x):
            return self._apply_to_array(x)[()]
        batch_ndim = x.ndim - self.feature_ndim
        if max(x.numblocks[batch_ndim:]) > 1:
            x = x.rechunk(("auto",) * batch_ndim + (-1,) * self.feature_ndim)
        chunks = (*x.chunks[:batch_ndim], *self.output_shape)
        return x.map_blocks(
            self._apply_to_chunk,
            chunks=chunks,
            drop_axis=list(range(len(chunks), x.ndim)),
            meta=np.empty((0,) * len(chunks), self.output_dtype),
            name=f"ttcov-{uuid4().hex}",  # An explicit name stops dask from hashing the model.
        )

    def _apply_to_array(self, x: Array) -> Array:
        result_shape = x.shape[: -self.feature_ndim] + self.output_shape
        samples = check_finite_or_nan(x, "x").reshape(-1, *self.mode_shape)
        if len(samples) == 0:
            return np.zeros(result_shape, self.output_dtype)
        with limit_blas_threads():
            return self.function(samples).reshape(result_shape)

    def _apply_to_chunk(self, chunk: Array) -> Array:
        with disable_thread_pool():  # dask already runs the chunks in parallel.
            return self._apply_to_array(chunk)
