"""Select packed or implicit second moments by their cost, and reject work that is too large."""

from math import prod
from typing import Protocol

from ..config import DEFAULT_CONFIG, Config
from ..data.samples import Samples, is_dask_array
from ..kernels.parity import compute_packed_size
from ..linalg.eigen import MIN_RESOLVING_STEPS
from ..runtime import Ranks, Shape
from ..runtime.memory import require_memory
from .basis import Basis
from .hardtth import Contractible
from .implicit import ImplicitMoments, estimate_pass_flops
from .packed import PackedMoments
from .train import TensorTrain

# A product with few factors is limited by memory bandwidth: reading a packed value takes as long as this many flops.
_FLOPS_PER_READ = 50


class Moments(Contractible, Protocol):
    """Second moments of samples on a (p, q, r) grid."""

    shape: Shape

    def project(self, left: Basis, right: Basis) -> TensorTrain:
        """Project the moments on both bases. Factors are sorted by descending singular value."""

    def compute_squared_norm(self) -> float:
        """Compute the squared Frobenius norm."""


def count_factor_values(shape: Shape, ranks: Ranks) -> int:
    """Count the values in the factors of a train and in their working copies."""
    p, q, r = shape
    J, K = ranks
    return 10 * ((J + 1) * p * p + (J + 1) * K * q * q + (K + 1) * r * r)


def require_factor_memory(shape: Shape, ranks: Ranks) -> None:
    """Raise MemoryError unless the factors of a train fit in memory."""
    require_memory(
        count_factor_values(shape, ranks),
        f"The factors of modes of length {shape} at ranks {ranks}",
        f"Split the mode of length {max(shape)} into two, coarsen it, or lower the ranks.",
    )


def require_packing_memory(shape: Shape, is_complex: bool, copies: int = 1) -> None:
    """Raise MemoryError unless ``copies`` packed covariances and their working arrays fit in memory."""
    p, q, r = shape
    packed_size = compute_packed_size(p, q, r)
    panel_size = p * (q * r) ** 2
    value_count = 10 * packed_size if is_complex else 2 * (packed_size + panel_size)
    require_memory(
        copies * value_count,
        f"The sample covariance of {prod(shape):,} variables",
        'Free some memory or, on samples of a large grid, use method="hardtth", which never forms it.',
    )


def _estimate_implicit_flops(sample_count: int, shape: Shape, ranks: Ranks, n_iter: int) -> float:
    """Estimate the cost of Algorithm 1 on implicit moments: 5 passes per iteration, and 8 outside the loop."""
    return (5 * n_iter + 8) * estimate_pass_flops(sample_count, shape, ranks)


def _estimate_packed_flops(sample_count: int, shape: Shape, n_iter: int, is_approximate: bool) -> float:
    """Estimate the cost of Algorithm 1 on packed moments at low ranks: packing, the first SVD and the reads."""
    p, q, r = shape
    svd_flops = min(p * p, q * q * r * r) / 2
    if is_approximate:  # A few Lanczos steps replace the Gram matrix.
        svd_flops = min(svd_flops, 2 * MIN_RESOLVING_STEPS * _FLOPS_PER_READ)
    read_flops = 2 * (n_iter + 1) * _FLOPS_PER_READ
    return compute_packed_size(p, q, r) * (2.0 * sample_count + svd_flops + read_flops)


def is_packing_preferred(
    sample_count: int, shape: Shape, ranks: Ranks, n_iter: int, is_approximate: bool, config: Config
) -> bool:
    """Whether to pack the covariance. Exact steps may cost twice the implicit ones, unless ``is_approximate``."""
    if compute_packed_size(*shape) > config.max_packed_values:
        return False
    packed_flops = _estimate_packed_flops(sample_count, shape, n_iter, is_approximate)
    implicit_flops = _estimate_implicit_flops(sample_count, shape, ranks, n_iter)
    if is_approximate:
        return packed_flops <= max(config.approximate_negligible_flops, implicit_flops)
    return packed_flops <= max(config.negligible_flops, 2 * implicit_flops)


def check_rank_cost(sample_count: int, shape: Shape, ranks: Ranks, n_iter: int, config: Config) -> None:
    """Reject ranks at which Algorithm 1 would take hours or exceed the available memory.

    Parameters
    ----------
    sample_count : int
        The number of samples, or 0 for a covariance matrix.
    shape : (p, q, r)
    ranks : (J, K)
        Ranks (1, 1) cannot be lowered, so only their memory is checked.
    n_iter : int
        The number of iterations that will run.
    config : Config

    Raises
    ------
    MemoryError
        If the factors do not fit in memory.
    ValueError
        If the estimated cost exceeds ``config.max_fit_flops``.
    """
    require_factor_memory(shape, ranks)
    p, q, r = shape
    J, K = ranks
    if sample_count == 0 or is_packing_preferred(sample_count, shape, ranks, n_iter, False, config):
        projection_flops = 2.0 * compute_packed_size(p, q, r) * (J + K)
        unfolding_shapes = ((p * p / 2, K * q * q / 2), (r * r / 2, J * q * q / 2))
        svd_flops = sum(10 * min(sides) ** 2 * max(sides) for sides in unfolding_shapes)
        flops = (n_iter + 1) * (projection_flops + svd_flops)
    else:
        flops = _estimate_implicit_flops(sample_count, shape, ranks, n_iter)
    if flops > config.max_fit_flops and ranks != (1, 1):
        raise ValueError(
            f"ranks={ranks} with n_iter={n_iter} on modes of length {shape} would take hours: about {flops:.1e} "
            f"floating-point operations, where the limit is {config.max_fit_flops:.1e}. Lower `ranks` or `n_iter`"
        )


class MomentBackend:
    """The second moments of one covariance matrix or one set of samples, in the cheaper of two representations.

    Each representation is built on first use and then reused. With ``is_approximate``, steps need not be exact.
    """

    def __init__(
        self,
        source: Samples | PackedMoments,
        is_approximate: bool = False,
        config: Config = DEFAULT_CONFIG,
    ) -> None:
        self.source = source
        self.shape = source.shape
        self.config = config
        self._is_approximate = is_approximate
        self._packed: PackedMoments | None = None
        self._implicit: ImplicitMoments | None = None

    def uses_packed(self, ranks: Ranks, n_iter: int) -> bool:
        """Whether `select_moments` returns packed moments."""
        source = self.source
        if isinstance(source, PackedMoments):
            return True
        limit = self.config.max_dask_packed_values if is_dask_array(source.source) else self.config.max_packed_values
        value_count = compute_packed_size(*self.shape) * (5 if source.is_complex else 1)
        if value_count > limit:
            return False
        return is_packing_preferred(len(source), self.shape, ranks, n_iter, self._is_approximate, self.config)

    def is_within_flop_limit(self, ranks: Ranks, max_pass_flops: float | None = None) -> bool:
        """Whether a search may try ``ranks``. ``max_pass_flops`` defaults to ``config.max_search_pass_flops``."""
        if count_factor_values(self.shape, ranks) > self.config.max_search_factor_values:
            return False
        if isinstance(self.source, PackedMoments) or self.uses_packed(ranks, self.config.search_iteration_count):
            return True
        if max_pass_flops is None:
            max_pass_flops = self.config.max_search_pass_flops
        return estimate_pass_flops(len(self.source), self.shape, ranks) <= max_pass_flops

    def get_packed(self) -> PackedMoments:
        """Get the packed moments."""
        if isinstance(self.source, PackedMoments):
            return self.source
        if self._packed is None:
            require_packing_memory(self.shape, self.source.is_complex)
            self._packed = PackedMoments.from_samples(self.source, self.config)
        return self._packed

    def get_implicit(self) -> ImplicitMoments:
        """Get the implicit moments. The source must be samples."""
        assert isinstance(self.source, Samples)
        if self._implicit is None:
            self._implicit = ImplicitMoments(self.source.materialize(), self.config)
        return self._implicit

    def select_moments(self, ranks: Ranks, n_iter: int) -> Moments:
        """Select the representation on which to run ``n_iter`` iterations of Algorithm 1."""
        require_factor_memory(self.shape, ranks)
        return self.get_packed() if self.uses_packed(ranks, n_iter) else self.get_implicit()
