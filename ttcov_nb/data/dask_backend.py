"""Reductions over the samples of a dask array, on the active scheduler."""

import operator
from collections.abc import Callable
from functools import reduce
from itertools import accumulate, pairwise, product
from math import lcm, prod
from typing import Any

import dask
import numpy as np

from ..config import Config
from ..linalg.elementwise import to_double
from ..runtime import Array
from ..runtime.progress import refresh_progress
from ..runtime.threads import disable_thread_pool, split_range

_REDUCTION_FAN_IN = 4


def sum_over_chunks[Total](
    sum_chunk: Callable[[Array, int], Total], array: Any, block_rows: int, term_rows: int, config: Config
) -> Total:
    """Sum ``sum_chunk(chunk, index of its first row)`` over chunks whose lengths are multiples of ``block_rows``.

    A chunk has about ``term_rows`` rows or more, unless that exceeds ``config.dask_batch_values``.

    If the stored chunks are long in samples and split the cells, one graph would hold all of them at once. Such an
    array is read with one graph per batch of samples, which repeats reads but bounds the memory.
    """
    cell_count = prod(array.shape[1:])
    stored_rows = array.chunksize[0]

    # A task that covers whole stored chunks needs no transfer between workers.
    aligned_rows = lcm(block_rows, stored_rows)
    if aligned_rows * cell_count > config.dask_batch_values:
        aligned_rows = block_rows
    task_values = max(config.dask_task_values, min(term_rows * cell_count, config.dask_batch_values))
    task_rows = aligned_rows * max(1, task_values // (aligned_rows * cell_count))

    batch_rows = task_rows * max(2, config.dask_batch_values // (task_rows * cell_count))
    if stored_rows <= batch_rows or array.numblocks[1:] == (1, 1, 1):
        batch_rows = len(array)

    delayed_sum = dask.delayed(sum_chunk, pure=False, traverse=False)
    batch_totals = (
        _sum_batch(delayed_sum, array[start : start + batch_rows], start, task_rows)
        for start in range(0, len(array), batch_rows)
    )
    return reduce(operator.add, batch_totals)


def _sum_batch(delayed_sum: Any, batch: Any, first_row: int, task_rows: int) -> Any:
    """Compute one graph: a task for every ``task_rows`` samples, and a tree reduction that preserves their order."""
    chunks = batch.rechunk((task_rows, -1, -1, -1), method="tasks").to_delayed().ravel()
    terms = [
        dask.delayed(_call_serially)(delayed_sum, chunk, first_row + index * task_rows)
        for index, chunk in enumerate(chunks)
    ]
    while len(terms) > 1:
        starts = range(0, len(terms), _REDUCTION_FAN_IN)
        terms = [dask.delayed(_add_terms)(*terms[start : start + _REDUCTION_FAN_IN]) for start in starts]
    refresh_progress()
    return terms[0].compute()


def _call_serially[Total](sum_chunk: Callable[[Array, int], Total], chunk: Array, first_row: int) -> Total:
    with disable_thread_pool():
        return sum_chunk(chunk, first_row)


def _add_terms[Total](*terms: Total) -> Total:
    return reduce(operator.add, terms)


def load_array(array: Any, config: Config) -> Array:
    """Load a dask array in double precision, a few chunks at a time so that no worker stores all of it."""
    result = np.empty(array.shape, complex if array.dtype.kind == "c" else float)
    chunks = array.to_delayed().ravel()
    chunk_slices = list(product(*map(_compute_axis_slices, array.chunks)))
    for batch in split_range(len(chunks), config.dask_task_values // prod(array.chunksize)):
        refresh_progress()
        for index, chunk in zip(chunk_slices[batch], dask.compute(*chunks[batch])):
            result[index] = to_double(chunk)
    return result


def _compute_axis_slices(chunk_lengths: tuple[int, ...]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(accumulate(chunk_lengths, initial=0))]
