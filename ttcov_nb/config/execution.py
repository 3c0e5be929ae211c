"""Settings of how samples are blocked, stored and read from dask, and of the EOF iteration."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExecutionSettings:
    """Settings of how samples are blocked, stored and read from dask, and of the EOF iteration.

    A size in values counts array elements, which are processed in double precision.

    Attributes
    ----------
    block_values : int
        The size of the blocks of samples that transformations are applied to. Seeded transformations, such as the
        imputation of missing values, draw once per block, so their results depend on it.
    max_materialized_values : int
        The largest set of transformed samples that is stored. Larger sets are transformed again in every pass, and
        hyperparameters are selected on a subset of this size.
    min_subset_samples : int
        The minimum number of samples in that subset, even if they exceed `max_materialized_values`.
    subset_run_count : int
        The number of evenly spaced runs of consecutive samples that form the subset.
    max_condensed_cells : int
        The largest cell count at which many samples are replaced by a root of their Gram matrix.
    min_condensed_samples_per_cell : int
        The smallest ratio of samples to cells at which they are replaced.
    dask_task_values : int
        The target size of the input of one dask task.
    dask_batch_values : int
        The target size of the input of one dask graph, for arrays whose chunks split the cells.
    max_exact_eof_cells : int
        The largest support on which EOFs are computed to `exact_eof_rtol` even if their sampling error is known.
    exact_eof_rtol : float
        The bound on an EOF's residual norm, relative to its variance.
    eof_error_fraction : float
        On a larger support, the bound on the residual norm, relative to the standard error of the variance.
    """

    block_values: int = 2**16
    max_materialized_values: int = 2**25
    min_subset_samples: int = 20
    subset_run_count: int = 5
    max_condensed_cells: int = 4096
    min_condensed_samples_per_cell: int = 3
    dask_task_values: int = 2**21
    dask_batch_values: int = 2**24
    max_exact_eof_cells: int = 2**14
    exact_eof_rtol: float = 1e-10
    eof_error_fraction: float = 0.01
