"""Settings of the paper's estimators and their second moments."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DecompositionSettings:
    """Settings of the paper's estimators and their second moments. Sizes count float64 values."""

    # The choice between packed and implicit moments. Available memory never affects it.
    max_packed_values: int = 2**27
    """The largest packed covariance. With 0, every fit to samples uses implicit moments."""
    max_dask_packed_values: int = 2**22
    """The same limit for a dask array, each of whose tasks returns one packed covariance."""
    negligible_flops: float = 1e11
    """Packed moments are exact, so the paper's estimators always use them up to this cost."""
    approximate_negligible_flops: float = 1e9
    """The same threshold for the default estimator, which needs no exact steps."""

    # Cost limits.
    max_fit_flops: float = 2e14
    """Given ranks that cost more are rejected. This is over an hour on a core that sustains 50 GFLOP/s."""
    max_search_pass_flops: float = 3e11
    """A rank search tries no ranks at which one pass over the samples costs more."""
    max_search_factor_values: int = 2**28
    """A rank search tries no ranks whose factors and their working copies are larger."""

    # Truncated SVDs of unfoldings.
    min_gram_singular_value: float = 1e-5
    """Relative to the largest. A Gram matrix resolves s only to eps * s_max**2 / s, so smaller values need an SVD."""
    lanczos_ratio: int = 70
    """Use block Lanczos instead of a Gram matrix where the shorter side is this many times the block width."""
    gram_lanczos_ratio: int = 24
    """From this ratio, an approximate SVD takes a few Lanczos steps on the Gram matrix instead of diagonalizing it."""

    # The initialization of implicit moments from pairs of samples.
    max_pair_values: int = 2**24
    """The total size of the stored products of pairs of samples."""
    pair_flops: float = 2e11
    """The cost that the initialization may always have, even if one pass over the samples is cheaper."""
    pair_rtol: float = 1e-3
    """The relative tolerance of its eigenvalues."""
    approximate_pair_flops: float = 1e10
    """`pair_flops` for an initialization that subspace iteration will refine."""
    approximate_pair_rtol: float = 0.03
    """`pair_rtol` for such an initialization."""
    pair_noise_margin: float = 1.3
    """A pinned initialization subtracts this multiple of the smallest squared singular value from the others."""

    # Subspace iteration on implicit moments.
    subspace_rtol: float = 0.01
    """A truncated SVD has converged when a step increases no kept singular value by more than this fraction."""
    max_subspace_steps: int = 4
    """The most steps for one truncated SVD."""
    max_subspace_flops: float = 4e11
    """Steps after the first are taken only while their passes cost less than this in total."""
    identity_start_steps: int = 2
    """Steps on the partial trace that initialize a basis whose first factor is pinned to the identity."""
    sketch_sample_count: int = 64
    """With two modes, a randomized SVD of this many samples initializes that basis instead."""
    early_subspace_change: float = 0.1
    """While a step changes the basis by more than this fraction, its first pass uses a subset of the samples."""
    min_oversampled_singular_value: float = 0.3
    """Relative to the smallest kept singular value. Below this, the next vector is not iterated."""

    # Rank rules and diagnostics.
    max_auto_rank: int = 27
    """The highest rank that ``"auto"`` and ``"effective"`` select."""
    search_iteration_count: int = 3
    """Iterations of Algorithm 1 in each fit of a rank search."""
    threshold_constant: float = 1.0
    """The product C' * omega of the paper's rule (13), which ``benchmarks/rank_rules.py`` calibrates."""
    threshold_delta: float = 0.05
    """The failure probability delta of rule (13)."""
    noise_margin: float = 1.1
    """The noise-level rule keeps the singular values above this multiple of the noise level."""
    spectrum_extra_rank: int = 4
    """How many singular values beyond the fitted ranks the diagnostics report."""
    max_deferred_spectrum_cells: int = 2048
    """Up to this many cells, a model keeps the packed moments and computes those singular values when they are read."""
    max_spectrum_pass_flops: float = 2e10
    """Those singular values are computed only if one pass over the samples costs at most this."""
