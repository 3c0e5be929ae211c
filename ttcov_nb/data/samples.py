"""Samples as a stream of blocks. Every statistic that a fit needs is a sum over blocks."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import batched
from math import prod
from typing import Any

import numpy as np

from ..config import DEFAULT_CONFIG, Config
from ..linalg.dense import compute_gram, compute_root_rows
from ..linalg.elementwise import cast_to_precision, to_double
from ..runtime import Array, Shape
from ..runtime.threads import map_parallel, run_parallel
lazy from . import dask_backend  # dask is an optional dependency.

type Step = Callable[[Array, Array], Array]  # (block, the sample_indices of its samples) -> block


_BLOCKS_PER_TASK = 4
_MAX_CACHED_GRAM_CELLS = 256  # Up to this cell count, a block and its Gram matrix fit in the CPU cache.
_LARGE_GRAM_BLOCK_VALUES = 2**24


def is_dask_array(array: Any) -> bool:
    """Whether ``array`` implements dask's collection protocol."""
    return hasattr(array, "__dask_graph__")


def _convert_to_double(block: Array, sample_indices: Array) -> Array:
    return to_double(block)


def _apply_steps(rows: Array, sample_indices: Array, steps: tuple[Step, ...], block_rows: int) -> Array:
    """Apply ``steps`` to blocks of ``block_rows`` rows, so that a seeded step gets the same input in every pass."""
    if not steps:
        return rows
    if steps == (_convert_to_double,):
        return to_double(rows)

    def transform_block(start: int) -> Array:
        block = rows[start : start + block_rows]
        for step in steps:
            block = step(block, sample_indices[start : start + block_rows])
        return block

    first_block = transform_block(0)
    if len(rows) <= block_rows:
        return first_block
    result = np.empty((len(rows), *first_block.shape[1:]), first_block.dtype)
    result[:block_rows] = first_block

    def store_blocks(starts: tuple[int, ...]) -> None:
        for start in starts:
            result[start : start + block_rows] = transform_block(start)

    remaining_starts = range(block_rows, len(rows), block_rows)
    run_parallel(store_blocks, list(batched(remaining_starts, _BLOCKS_PER_TASK, strict=False)))
    return result


@dataclass(frozen=True)
class Samples:
    """Rows x_i whose second moments are ``sum_i outer(x_i, x_i.conj()) / divisor``.

    Attributes
    ----------
    source : NumPy or dask array of shape (n, p, q, r)
        The untransformed rows. It is never modified.
    divisor : float
        The degrees of freedom of the second moments.
    sample_indices : ndarray of shape (n,)
        The index of each row among the user's samples, in ascending order.
    shape : (p, q, r)
        The shape of a row after the steps.
    steps : tuple of callables
        Transformations that are applied to each block whenever it is read.
    config : Config
    """

    source: Any
    divisor: float
    sample_indices: Array
    shape: Shape
    steps: tuple[Step, ...] = ()
    config: Config = DEFAULT_CONFIG
    # The source rows that `take_subset` last loaded from dask, by their sample_indices. Copies share this dictionary.
    _subset_cache: dict[bytes, Array] = field(default_factory=dict, repr=False)

    @classmethod
    def from_array(cls, array: Any, divisor: float | None = None, config: Config = DEFAULT_CONFIG) -> Samples:
        """Wrap a numeric array (n, p, q, r), to be read in double precision. ``divisor`` defaults to n."""
        return cls(array, divisor or len(array), np.arange(len(array)), array.shape[1:], (_convert_to_double,), config)

    def __len__(self) -> int:
        return len(self.source)

    @property
    def cell_count(self) -> int:
        return prod(self.shape)

    @property
    def is_complex(self) -> bool:
        return self.source.dtype.kind == "c"

    @property
    def is_materializable(self) -> bool:
        """Whether the source has at most ``config.max_materialized_values`` values."""
        return bool(self.source.size <= self.config.max_materialized_values)

    @property
    def _source_cell_count(self) -> int:
        return prod(self.source.shape[1:])

    @property
    def _block_rows(self) -> int:
        return max(1, self.config.block_values // self._source_cell_count)

    def map(self, step: Step, shape: Shape | None = None) -> Samples:
        """Append a step. Pass ``shape`` if the step changes the shape of a row."""
        return replace(self, steps=(*self.steps, step), shape=shape or self.shape)

    def replace_rows(self, rows: Array) -> Samples:
        """Return samples with the same divisor and sample_indices, ``rows`` as their source, and no steps."""
        return Samples(rows, self.divisor, self.sample_indices, rows.shape[1:], config=self.config)

    def scatter_by_sample(self, values: Array) -> Array:
        """Scatter ``values``, one entry per row, into a table that a step can index by sample_indices."""
        table = np.zeros((self.sample_indices[-1] + 1, *values.shape[1:]), values.dtype)
        table[self.sample_indices] = values
        return table

    def scale_rows(self, factors: Array) -> Samples:
        """Multiply each row by its entry in ``factors``."""
        if (factors == 1).all():
            return self
        table = self.scatter_by_sample(factors)[:, None, None, None]
        return self.map(lambda block, sample_indices: block * cast_to_precision(block, table[sample_indices]))

    def take(self, rows: Any) -> Samples:
        """Select ``rows`` by a slice, a mask or ascending indices, and scale the divisor in proportion."""
        indices = np.arange(len(self))[rows]
        is_contiguous = len(indices) > 0 and (np.diff(indices) == 1).all()
        source = self.source[indices[0] : indices[-1] + 1] if is_contiguous else self.source[rows]
        divisor = self.divisor * len(indices) / len(self)
        return replace(self, source=source, divisor=divisor, sample_indices=self.sample_indices[rows])

    def reduce_blocks[Total](
        self, term: Callable[[Array, Array], Total], values: int = 2**18, threaded: bool = True
    ) -> Total:
        """Sum ``term(block, sample_indices)`` over blocks of transformed rows, in row order.

        Parameters
        ----------
        term : callable
            Its results are combined with ``+``, so tuples are concatenated.
        values : int
            The approximate number of values in a block.
        threaded : bool
            Pass False if ``term`` uses the thread pool itself.
        """
        # The closures are sent to dask workers, so they must not reference `self` and its source.
        steps = self.steps
        sample_indices = self.sample_indices
        block_rows = self._block_rows
        term_rows = block_rows * max(1, values // (block_rows * self.cell_count))

        def sum_chunk(chunk: Array, first_row: int) -> Total:
            chunk_indices = sample_indices[first_row : first_row + len(chunk)]

            def compute_term(start: int) -> Total:
                block_indices = chunk_indices[start : start + term_rows]
                block = _apply_steps(chunk[start : start + term_rows], block_indices, steps, block_rows)
                return term(block, block_indices)

            starts = range(0, len(chunk), term_rows)
            terms = map_parallel(compute_term, starts) if threaded else map(compute_term, starts)
            return reduce(operator.add, terms)

        if is_dask_array(self.source):
            return dask_backend.sum_over_chunks(sum_chunk, self.source, block_rows, term_rows, self.config)
        return sum_chunk(self.source, 0)

    def sum_blocks[Total](self, term: Callable[[Array], Total], values: int = 2**18, threaded: bool = True) -> Total:
        """Sum ``term(block)`` over blocks of transformed rows; see `reduce_blocks`."""
        return self.reduce_blocks(lambda block, _: term(block), values, threaded)

    def measure_rows(self, measure: Callable[[Array], Array]) -> Array:
        """Concatenate ``measure(block)``, which has one entry per row, over all blocks."""
        return np.concatenate(self.sum_blocks(lambda block: (measure(block),), 2 * self.config.block_values))

    def to_array(self) -> Array:
        """Return all transformed rows. The result may be the source itself, so it must not be modified."""
        return _apply_steps(self.load().source, self.sample_indices, self.steps, self._block_rows)

    def load(self) -> Samples:
        """Load a dask source into memory, without applying the steps."""
        if not is_dask_array(self.source):
            return self
        return replace(self, source=dask_backend.load_array(self.source, self.config))

    def materialize(self) -> Samples:
        """Apply the steps and store the result, if the samples are materializable."""
        return self.replace_rows(self.to_array()) if self.is_materializable else self

    def take_subset(self) -> Samples:
        """Materialize all samples or, above the configured limit, evenly spaced runs of consecutive samples."""
        config = self.config
        max_rows = max(config.min_subset_samples, config.max_materialized_values // self._source_cell_count)
        subset = self
        if len(self) > max_rows:
            run_length = max_rows // config.subset_run_count
            run_starts = np.linspace(0, len(self) - run_length, config.subset_run_count).astype(int)
            subset = self.take(np.add.outer(run_starts, np.arange(run_length)).ravel())
        if is_dask_array(subset.source):
            cache_key = subset.sample_indices.tobytes()
            if cache_key not in self._subset_cache:
                self._subset_cache.clear()
                self._subset_cache[cache_key] = subset.load().source
            subset = replace(subset, source=self._subset_cache[cache_key])
        return subset.replace_rows(subset.to_array())

    def condense(self) -> Samples:
        """Replace many rows X by ``cell_count`` rows R with ``R^H R = X^H X``. The rows must have no NaN.

        The second moments and the divisor are unchanged. Outside the configured limits, return ``self``.
        """
        config = self.config
        cell_count = self.cell_count
        if len(self) < config.min_condensed_samples_per_cell * cell_count or cell_count > config.max_condensed_cells:
            return self
        if cell_count <= _MAX_CACHED_GRAM_CELLS:
            gram = self.sum_blocks(_compute_cell_gram, 2 * config.block_values)
        else:
            gram = self.sum_blocks(_compute_cell_gram, _LARGE_GRAM_BLOCK_VALUES, threaded=False)
        root = compute_root_rows(gram)
        rows = np.pad(root, ((0, cell_count - len(root)), (0, 0))).reshape(cell_count, *self.shape)
        return Samples(rows, self.divisor, np.arange(cell_count), self.shape, config=config)


def _compute_cell_gram(block: Array) -> Array:
    return compute_gram(block.reshape(len(block), -1).T)
