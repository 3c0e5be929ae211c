"""The paper's estimators on any three-way tensor."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .decomposition.block_tensor import BlockTensor
from .decomposition.methods import PAPER_METHODS, Parameters
from .estimation.options import Penalty
from .labeled.arrays import to_numeric_array
from .linalg.elementwise import to_double
from .runtime import Array
from .runtime.blas import limit_blas_threads
from .validation import check_iteration_count, check_penalties, check_ranks

TENSOR_METHODS = tuple(PAPER_METHODS)


class Factors(NamedTuple):
    """The tensor train ``sum_jk kron(U[j], W[j, k], V[k])``."""

    U: Any
    W: Any
    V: Any


def _compute_safe_scale(Y: Array) -> float:
    """Compute a divisor that keeps the Gram matrices of ``Y`` within the range of float64: 1 for ordinary values."""
    with np.errstate(over="ignore"):
        norm = float(np.linalg.norm(Y.ravel()))
    if 1e-100 < norm < 1e100:
        return 1.0
    max_magnitude = float(np.abs(Y).max())
    if not np.isfinite(max_magnitude):
        raise ValueError("Y has NaN or infinite entries. Fill or drop them first")
    return max_magnitude or 1.0


@limit_blas_threads()
def decompose(
    Y: Any, ranks: Any = None, method: str = "hardtth", n_iter: int = 10, *, penalty: Penalty = None
) -> Factors:
    """Run one of the paper's estimators on any three-way tensor.

    Parameters
    ----------
    Y : array of shape (d1, d2, d3)
    ranks : (J, K) or int
        Required by every method but ``"prls"``.
    method : {"hardtth", "tt_hosvd", "tucker", "tucker_hooi", "prls"}
    n_iter : int
    penalty : float or (float, float)
        Required by ``"prls"``.

    Returns
    -------
    U, W, V : ndarray
        Shaped (d1, J), (J, d2, K) and (d3, K), with orthonormal columns in U and V. The estimate is
        ``np.einsum("aj,jbk,ck->abc", U, W, V)``.
    """
    Y = to_double(to_numeric_array(Y, "Y"))
    if Y.ndim != 3 or not Y.size:
        raise ValueError(f"Y must be a three-way tensor with no empty axis, got shape {Y.shape}")
    if method not in TENSOR_METHODS:
        raise ValueError(f"method must be one of {', '.join(map(repr, TENSOR_METHODS))}; got {method!r}")
    n_iter = check_iteration_count(n_iter)
    scale = _compute_safe_scale(Y)
    if PAPER_METHODS[method].is_penalized:
        first_penalty, second_penalty = check_penalties(penalty, Y.shape[1] == 1)
        parameters = Parameters(penalties=(first_penalty / scale, second_penalty / scale))
    else:
        ranks = check_ranks(ranks, (Y.shape[0], Y.shape[2]), "the lengths of the first and last axes")
        parameters = Parameters(ranks, n_iter)

    tensor = BlockTensor({(0, 0): Y if scale == 1 else Y / scale})
    (left, right, _), compute_core_block = PAPER_METHODS[method].run(tensor, parameters)
    if compute_core_block is None:
        compute_core_block = partial(tensor.compute_core_block, left, right)
    core = compute_core_block(0, 0)
    return Factors(left.vectors[0], scale * core, right.vectors[0])


def hardtth(Y: Any, ranks: Any, n_iter: int = 10) -> Factors:
    """Run Algorithm 1 on any three-way tensor: `decompose` with ``method="hardtth"``.

    Examples
    --------
    >>> import numpy as np, ttcov_nb as tt
    >>> U, W, V = tt.hardtth(np.random.default_rng(0).normal(size=(6, 7, 8)), ranks=(2, 3))
    >>> U.shape, W.shape, V.shape
    ((6, 2), (2, 7, 3), (8, 3))
    """
    return decompose(Y, ranks, "hardtth", n_iter)
