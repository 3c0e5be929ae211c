"""Settings of solving and conditioning."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SolverSettings:
    """Settings of solving and conditioning.

    Attributes
    ----------
    max_dense_size
        The largest order of a matrix that is formed and factorized. Up to it, results are exact.
    solve_rtol
        The default relative residual of conjugate gradients in `solve`, and in any problem within `max_dense_size`.
    conditioning_rtol
        The same for conditional means above that size. It keeps their error under 1% of the posterior standard
        deviation.
    distance_rtol
        The same for Mahalanobis distances, whose relative error is about its square.
    max_iterations
        The number of conjugate-gradient or Lanczos steps after which ConvergenceError is raised.
    fallback_iterations
        The number of steps after which a solve changes to a factorization or, if that is too large, its preconditioner
        to a sparse inverse Cholesky factor.
    sparse_factor_row_count
        The number of rows with the same gaps from which an iterative solve starts with that factor.
    singular_nugget
        Conditional means add this fraction of each observed cell's variance to it, if a mode lost rank.
    max_entries_per_value, iteration_overhead_values
        A matrix is factorized if it has at most this many entries for each value of the fields that an iteration would
        multiply. The iteration's Python calls count as `iteration_overhead_values` more values.
    submatrix_overhead_entries
        Forming a submatrix takes as long as this many more entries. Many submatrices index one dense covariance.
    max_stacked_gap_count
        Patterns with up to this many gaps are solved together through the precision, however few cells they observe.
    max_precision_solves
        Variances and determinants take this many iterative solves at most, to be exact at that many gaps.
    max_single_precision_error
        Iterations multiply in single precision if its measured relative error in whitened coordinates is below this.
    interpolation_power, interpolation_damping
        The preconditioner fills gaps with means weighted by this power of the separable correlation. The damping is
        added to the sum of the weights.
    max_deflation_rank
        The number of rows of each low-rank term that the preconditioner includes.
    max_stencil_size
        An observation operator with up to this many nonzero entries in a row is applied to closed-form entries of the
        covariance. A denser one is applied to products with it.
    probe_value_count, min_probe_count, max_probe_count
        A log-determinant is estimated from ``probe_value_count / size`` random vectors, within these bounds.
    quadrature_tolerance
        The change at which each vector's Lanczos quadrature stops, divided by the square root of the size.
    tile_cell_count, neighbor_count
        Approximate conditional variances are computed for tiles of about `tile_cell_count` cells, each from the
        `neighbor_count` observations that have the most weight in interpolating it.
    calibration_value_count, calibration_probe_range, calibration_rtol
        The effect of the other observations on each tile is estimated from ``calibration_value_count / size`` draws,
        within that range, whose conditional means are solved to `calibration_rtol`.
    checked_std_rtol
        As many cells, where that effect is largest, must have standard deviations this near to the exact ones.
    max_exact_variance_size, calibration_draws
        If they do not, up to `max_exact_variance_size` observations are factorized after all. With more, the effect on
        each cell is estimated from `calibration_draws`.
    trace_box_cell_count
        The number of cells in each dense block of a partial trace.
    max_dense_norm_size
        The largest partial trace whose spectral norm is computed from its dense matrix.
    max_dense_eigenvalue_size
        The largest covariance whose smallest eigenvalue is computed from its dense matrix.
    """

    max_dense_size: int = 8192
    solve_rtol: float = 1e-10
    conditioning_rtol: float = 1e-4
    distance_rtol: float = 1e-5
    max_iterations: int = 5000
    fallback_iterations: int = 500
    sparse_factor_row_count: int = 64
    singular_nugget: float = 1e-9
    max_entries_per_value: int = 700
    iteration_overhead_values: int = 1000
    submatrix_overhead_entries: int = 20_000
    max_stacked_gap_count: int = 150
    max_precision_solves: int = 32
    max_single_precision_error: float = 1e-3
    interpolation_power: int = 4
    interpolation_damping: float = 0.01
    max_deflation_rank: int = 64
    max_stencil_size: int = 16
    probe_value_count: int = 2**21
    min_probe_count: int = 8
    max_probe_count: int = 64
    quadrature_tolerance: float = 0.03
    tile_cell_count: int = 600
    neighbor_count: int = 1100
    calibration_value_count: int = 2**18
    calibration_probe_range: tuple[int, int] = (5, 24)
    calibration_rtol: float = 1e-3
    checked_std_rtol: float = 0.17
    max_exact_variance_size: int = 16384
    calibration_draws: int = 300
    trace_box_cell_count: int = 300
    max_dense_norm_size: int = 2048
    max_dense_eigenvalue_size: int = 3000
