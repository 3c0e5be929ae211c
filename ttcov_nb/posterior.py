"""The distribution of a field, given observations of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from .covariance.conditional_variance import ConditionalDistribution
from .covariance.gaussian import Gaussian
from .covariance.observation import Observation, ObservationPatterns, extract_sparse_matrix
from .covariance.terms import create_unit_vectors
from .labeled.array_layout import Batch, Layout, ObservedData, Quantity
from .labeled.arrays import check_variances
from .linalg.krylov import compute_row_dots
from .runtime import Array
from .runtime.blas import limit_blas_threads
from .runtime.memory import require_memory
from .runtime.progress import show_progress
from .validation import check_count


@contextmanager
def run_operation() -> Iterator[None]:
    """The context of a public operation: BLAS is limited to one thread, and a slow one shows a progress bar."""
    with limit_blas_threads(), show_progress(True):
        yield


def read_index(gaussian: Gaussian, layout: Layout, point: Any, method: str | None) -> tuple[Array, Batch, int]:
    """The sum vectors of a cell or of some indices, their batch axes, and the cell that gives them their units."""
    if layout.is_index_weights(point):
        weights, batch = layout.read_index_weights(point)
        vectors = gaussian.create_sum_vectors(weights)
        return vectors, batch, int(np.abs(vectors[0]).argmax())
    cell = layout.locate_fitted_cell(point, method, gaussian.masked)
    return create_unit_vectors(np.array([cell]), gaussian.mean.shape), Batch(()), cell


class Posterior:
    """What `Model.condition` returns. Its outputs have the observations' batch axes, and then the model's.

    It takes the model's mean and covariance as exact.
    """

    def __init__(self, gaussian: Gaussian, layout: Layout, observed: ObservedData, rtol: float | None = None) -> None:
        values, operator, noise, batch = observed
        state = gaussian.get_solver_state()
        if operator is None:
            full = state.support
            values = values[:, full.entries]
            noise = noise[:, full.entries]
        else:
            sparse_matrix = extract_sparse_matrix(operator, gaussian.config.max_stencil_size)
            full = Observation(gaussian.mean.shape, np.arange(operator.shape[0]), operator, None, sparse_matrix)
        innovations = values - full.apply(np.nan_to_num(gaussian.mean)[None])
        gaussian.require_matching_type(innovations)
        is_observed = ~np.isnan(innovations)
        noise = check_variances(np.where(is_observed, noise, 0.0), "noise")

        self._gaussian = gaussian
        self._layout = layout
        self._batch = batch
        self._rtol = rtol
        self._innovations = innovations
        self._patterns = ObservationPatterns.from_masks(full, is_observed, noise)
        self._conditional = ConditionalDistribution(state, self._patterns)

    def _wrap_fields(self, values: Array, quantity: Quantity, name: str = "", **options: Any) -> Any:
        fields = self._gaussian.mask_missing(values)
        return self._layout.wrap_field(fields, quantity, name, batch=self._batch, **options)

    @cached_property
    @run_operation()
    def _mean(self) -> Array:
        return self._gaussian.mean + self._conditional.compute_means(self._innovations, self._rtol)

    @property
    def mean(self) -> Any:
        """The analysis: the mean of every cell, the observed ones included."""
        return self._wrap_fields(self._mean.copy(), Quantity.DATA)

    @run_operation()
    def variance(self) -> Any:
        """The variance of each cell's error.

        It is exact for up to 8,192 observations or cells that they touch, or where all cells but a few are observed
        without noise. Otherwise it may be approximated by local kriging, with a seeded correction for the distant
        observations. The standard deviation is then within 5% at the median cell, and 20% at the worst.
        `variance_of` and `covariance_with` make no such approximation.
        """
        variances = self._conditional.compute_variances()[self._patterns.row_patterns]
        return self._wrap_fields(variances, Quantity.VARIANCE, "variance")

    @run_operation()
    def variance_of(self, weights: Any) -> Any:
        """The variance of the error in the sum of ``weights * x``, with weights as for `Model.variance_of`.

        Several indices need observations without batch axes.
        """
        fields, batch = self._layout.read_index_weights(weights)
        vectors = self._gaussian.create_sum_vectors(fields)
        covariances, batch = self._condition_covariances(vectors, batch)
        return self._layout.wrap_per_sample(
            compute_row_dots(*np.broadcast_arrays(vectors, covariances)).ravel().clip(0), batch
        )

    def _condition_covariances(self, vectors: Array, batch: Batch) -> tuple[Array, Batch]:
        """The posterior covariances of the cells with some indices, and the batch axes that they run along."""
        patterns = self._patterns
        if batch.shape and self._batch.shape:
            raise ValueError("weights has several indices, and the observations have batch axes. Pass one at a time")
        prior = self._gaussian.covariance.matvec(vectors)
        values = np.tile(patterns.full.apply(prior), (len(patterns), 1))
        covariances = prior - self._conditional.compute_means(
            values, self._rtol, np.arange(len(patterns)).repeat(len(prior))
        )
        return (covariances, batch) if batch.shape else (covariances[patterns.row_patterns], self._batch)

    @run_operation()
    def covariance_with(self, point: Any, method: str | None = None) -> Any:
        """The covariance of every cell's error with that of a cell or an index, as for `Model.covariance_with`."""
        vectors, batch, cell = read_index(self._gaussian, self._layout, point, method)
        covariances, batch = self._condition_covariances(vectors, batch)
        fields = self._gaussian.mask_missing(covariances)
        return self._layout.wrap_field(fields, Quantity.VARIANCE, "covariance", point=cell, batch=batch)

    @run_operation()
    def sample(self, n: int = 1, seed: Any = None) -> Any:
        """Draws along a new first axis (the dim ``"sample"``).

        Each is a prior draw plus the conditional mean of its residuals (Matheron's rule).

        Parameters
        ----------
        n : int
        seed : int or numpy.random.Generator, optional
        """
        gaussian = self._gaussian
        patterns = self._patterns
        draw_count = check_count(n, "n", 1)
        row_count = len(self._innovations)
        require_memory(7 * draw_count * row_count * gaussian.mean.size, f"n={draw_count:,} draws", "Draw fewer.")
        random = np.random.default_rng(seed)
        row_patterns = np.tile(patterns.row_patterns, draw_count)

        draws = gaussian.draw_deviations(len(row_patterns), random)
        residuals = np.tile(self._innovations, (draw_count, 1)) - self._conditional.observe(draws, row_patterns, random)
        draws += gaussian.mean + self._conditional.compute_means(residuals, self._rtol, row_patterns)
        return self._wrap_fields(
            draws.reshape(draw_count, row_count, *gaussian.mean.shape), Quantity.DATA, new_dim="sample"
        )
