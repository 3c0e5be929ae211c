"""The interface between a model and its inputs and outputs, implemented for plain arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from math import prod
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator

from ..decomposition.train import TensorTrain
from ..runtime import Array, Shape
from ..validation import check_count
from .arrays import (
    broadcast_values,
    check_finite_or_nan,
    check_operator,
    check_variances,
    format_argument,
    resolve_noise,
    to_numeric_array,
)
from .blockwise import BatchFunction, SampleMap
from .decoding import decode_array
from .indexing import ModeSizes, resolve_indexers, select_box

__all__ = [
    "Batch",
    "Layout",
    "ObservedData",
    "Quantity",
    "check_shape",
    "check_variances",
    "expand_to_three_modes",
    "to_numeric_array",
]


class Quantity(Enum):
    """The kind of an output, which determines its units."""

    DATA = auto()
    SPREAD = auto()  # a standard deviation
    VARIANCE = auto()
    RATIO = auto()  # dimensionless
    PRODUCT = auto()  # the covariance times the input
    SOLUTION = auto()  # the inverse covariance times the input
    PER_SAMPLE = auto()  # a scalar or a vector of scores for each sample

    @property
    def is_linear_map(self) -> bool:
        """Whether the input is an arbitrary vector, and not data in the model's units."""
        return self in (Quantity.PRODUCT, Quantity.SOLUTION)


class Batch(NamedTuple):
    """The axes along which an input's samples were arranged."""

    shape: tuple[int, ...]
    dims: tuple[Any, ...] = ()
    coords: Any = None  # xarray coordinates, or a table's row index


class ObservedData(NamedTuple):
    """The validated arguments of `Model.condition`."""

    values: Array  # (n, m), with NaN where nothing was observed
    operator: LinearOperator | None  # (m, cells); None if the values are the cells themselves
    noise: Array  # (n, m)
    batch: Batch


def expand_to_three_modes(entries: Sequence[tuple[Any, ...]]) -> tuple[tuple[Any, ...], ...]:
    """Pad to three modes with empty ones. A single mode becomes the middle one, and two become the outer ones."""
    if len(entries) == 1:
        return (), entries[0], ()
    if len(entries) == 2:
        return entries[0], (), entries[1]
    return tuple(entries)


@dataclass(frozen=True, eq=False)
class Layout:
    """Converts inputs to arrays (n, p, q, r) in its ``read_`` methods, and results back in its ``wrap_`` methods.

    Attributes
    ----------
    sizes
        For each of the three modes, the lengths of its axes. A mode of length 1 may have no axis.
    """

    sizes: ModeSizes

    @classmethod
    def from_shape(cls, shape: Sequence[int]) -> Layout:
        return cls(expand_to_three_modes([(int(size),) for size in shape]))

    @property
    def shape(self) -> Shape:
        """The lengths (p, q, r) of the three modes."""
        p, q, r = map(prod, self.sizes)
        return p, q, r

    @property
    def feature_shape(self) -> tuple[int, ...]:
        """The shape of one sample, as the user sees it."""
        return sum(self.sizes, ())

    @property
    def padding_count(self) -> int:
        """The number of cells that exist only to make the grid rectangular."""
        return 0

    def format_cell(self, cell: int) -> str:
        """Describe a flat cell index by the user's indices or labels."""
        return str(tuple(map(int, np.unravel_index(cell, self.feature_shape))))

    def describe(self) -> dict[str, str]:
        """Return the layout's lines of a model summary."""
        return {"modes": " x ".join(map(str, self.feature_shape))}

    def to_grid_layout(self) -> Layout:
        """Return the equivalent layout whose fields have one axis per dim. It differs only for tables."""
        return self

    def to_grid_data(self, data: Any) -> Any:
        """Convert an input of this layout to an input of `to_grid_layout`."""
        return data

    def map_samples(
        self, function: BatchFunction, x: Any, quantity: Quantity, dtype: Any = float, score_count: int = 0
    ) -> Any:
        """Apply ``function`` to each sample of ``x``, lazily if ``x`` is a dask array.

        The result has this ``dtype``. It is a field for each sample or, for `Quantity.PER_SAMPLE`, a vector of
        ``score_count`` values (a scalar if that is 0).
        """
        x = decode_array(x, "x")
        feature_ndim = len(self.feature_shape)
        if x.shape[-feature_ndim:] != self.feature_shape:
            raise ValueError(
                f"x must end in the model's shape {self.feature_shape}, after any batch axes; it has shape {x.shape}"
            )
        output_shape = self.feature_shape
        if quantity is Quantity.PER_SAMPLE:
            output_shape = (score_count,) if score_count else ()
        output_dtype = np.result_type(dtype, x.dtype) if quantity.is_linear_map else dtype
        return SampleMap(function, self.shape, feature_ndim, output_shape, output_dtype).apply(x)

    def broadcast_to_cells(self, values: Any, name: str) -> Array:
        """Broadcast weights or variances to (p, q, r)."""
        return broadcast_values(values, self.feature_shape, name).reshape(self.shape)

    def is_index_weights(self, point: Any) -> bool:
        """Whether an argument that may be a cell or the weights of an index is the latter."""
        is_array = isinstance(point, np.ndarray) and point.ndim > 0
        return is_array and not (point.dtype.kind in "iu" and point.shape == (len(self.feature_shape),))

    def read_index_weights(self, weights: Any) -> tuple[Array, Batch]:
        """Return the weights (k, p, q, r) of some indices, with NaN for absent labels, and the indices' batch axes."""
        batch = Batch(np.shape(weights)[: -len(self.feature_shape)])
        return broadcast_values(weights, batch.shape + self.feature_shape, "weights").reshape(-1, *self.shape), batch

    def read_samples(self, data: Any) -> Any:
        """Return samples on the model's grid as an array (n, p, q, r), decoded as in a fit."""
        samples = decode_array(data, "data")
        if samples.shape[1:] != self.feature_shape:
            expected = ", ".join(map(str, self.feature_shape))
            raise ValueError(f"data must have shape (n, {expected}), got {samples.shape}")
        return samples.reshape(len(samples), *self.shape)

    def read_sample_options(self, data: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return ``groups``, ``sample_weight`` and ``classes`` as one value per sample, in `read_samples` order."""
        return dict(options)

    def read_observations(
        self, x: Any, noise: Any, H: Any, masked: Array, constant_mask: Array | None = None
    ) -> ObservedData:
        """Validate the arguments of `Model.condition`.

        ``masked`` (p, q, r) marks the cells without data, and ``constant_mask`` those with data and zero variance.
        Only the interpolation to points needs them.
        """
        noise = resolve_noise(noise, is_on_grid=H is None)
        operator = None if H is None else check_operator(H, prod(self.shape))
        values = check_finite_or_nan(decode_array(x, "x"), "x")
        sample_shape = self.feature_shape if operator is None else operator.shape[:1]
        if values.shape[-len(sample_shape) :] != sample_shape:
            raise ValueError(
                f"x must end in the shape {sample_shape}, after any batch axes; it has shape {values.shape}"
            )
        variances = broadcast_values(noise, values.shape, "noise")
        batch = Batch(values.shape[: -len(sample_shape)])
        flat_shape = prod(batch.shape), prod(sample_shape)
        return ObservedData(values.reshape(flat_shape), operator, variances.reshape(flat_shape), batch)

    def read_scores(self, scores: Any, score_count: int) -> tuple[Array, Batch]:
        """Return EOF scores as an array (n, score_count), and their batch axes."""
        values = check_finite_or_nan(to_numeric_array(scores, "scores"), "scores")
        if values.shape[-1:] != (score_count,):
            raise ValueError(
                f"scores must hold {score_count} values, one for each EOF, along their last axis; got {values.shape}"
            )
        return values.reshape(-1, score_count), Batch(values.shape[:-1])

    def wrap_field(
        self,
        values: Array,
        quantity: Quantity,
        name: str = "",
        new_dim: str = "",
        point: Any = None,
        batch: Batch | None = None,
    ) -> Any:
        """Wrap values whose axes are a new dim named ``new_dim`` if given, the flat ``batch`` if given, and (p, q, r).

        For covariances with one cell, ``point`` is its flat index.
        """
        new_shape = values.shape[:1] if new_dim else ()
        batch_shape = batch.shape if batch else ()
        return values.reshape(new_shape + batch_shape + self.feature_shape)

    def wrap_like(self, data: Any, values: Any, quantity: Quantity) -> Any:
        """Wrap fields (n, p, q, r) of the samples that this layout was made from, like that ``data``."""
        return values.reshape(len(values), *self.feature_shape)

    def wrap_per_sample(self, values: Array, batch: Batch) -> Any:
        """Wrap one value for each sample of a flat batch."""
        return values.reshape(batch.shape)[()]

    def wrap_matrix(self, values: Array, modes: Sequence[int]) -> Any:
        """Wrap a covariance matrix over some of the three modes."""
        return values

    def wrap_series(self, values: Array, quantity: Quantity, name: str, dim: str) -> Any:
        """Wrap a vector along a new ``dim``."""
        return values

    def wrap_factors(self, train: TensorTrain) -> tuple[Any, Any, Any]:
        """Wrap copies of a train's U, W and V."""
        return train.U.copy(), train.W.copy(), train.V.copy()

    def locate_cell(self, point: Any, method: str | None = None) -> int:
        """Return the flat index of one cell."""
        shape = self.feature_shape
        indices = tuple(point) if np.iterable(point) else (point,)
        are_integers = len(indices) == len(shape) and all(isinstance(index, Integral) for index in indices)
        if not are_integers or not all(-size <= index < size for index, size in zip(indices, shape)):
            raise ValueError(
                f"point must be {len(shape)} integer indices within the shape {shape}, got {format_argument(point)}"
            )
        return int(np.ravel_multi_index(indices, shape, mode="wrap"))

    def locate_fitted_cell(self, point: Any, method: str | None, masked: Array) -> int:
        """Return the flat index of one cell, which must not be ``masked``."""
        if method not in (None, "nearest"):
            raise ValueError(f'method must be None or "nearest", got {method!r}')
        cell = self.locate_cell(point, method)
        if masked.flat[cell]:
            raise ValueError(
                f"the cell at {self.format_cell(cell)} has no data, so the model leaves it out. Choose another point"
            )
        return cell

    def get_mode_indices(self, modes: Any) -> tuple[int, ...]:
        """Convert the user's mode numbers, which skip empty modes, to indices among the three modes."""
        nonempty_modes = [index for index, sizes in enumerate(self.sizes) if sizes]
        numbers = tuple(modes) if np.iterable(modes) else (modes,)
        if len(set(numbers)) < len(numbers) or not set(numbers) <= set(range(len(nonempty_modes))):
            raise ValueError(f"modes must be distinct numbers below {len(nonempty_modes)}, got {modes!r}")
        return tuple(nonempty_modes[number] for number in numbers)

    def get_indexers(self, indexers: Any, method: str | None) -> Any:
        """Convert indexers by label to indexers for `select`."""
        raise TypeError("this model was fitted to a plain array, so it has no labels. Select by index, with isel")

    def select(self, indexers: Any) -> tuple[Layout, list[Array]]:
        """Return the layout of a box of cells, and the selected indices along each of the three modes."""
        axis_indices = resolve_indexers(indexers, dict(enumerate(self.feature_shape)))
        sizes, mode_indices = select_box(self.sizes, list(axis_indices.values()))
        return Layout(sizes), [np.ravel(indices) for indices in mode_indices]


def check_shape(shape: Sequence[int]) -> Layout:
    """Return the layout of arrays whose samples have this ``shape``."""
    if not np.iterable(shape) or len(shape) not in (1, 2, 3):
        raise ValueError(f"shape must be (p, q, r), (p, r) or (q,), got {shape!r}")
    return Layout.from_shape([check_count(size, "each length in shape", 1) for size in shape])
