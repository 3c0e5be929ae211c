"""HardTTh, Algorithm 1 of the paper, and its non-iterative baseline TT-HOSVD.

The paper counts modes from 1 and the code from 0, so its unfoldings m_1 and m_3 are modes 0 and 2 here. The paper's
U and V are ``left`` and ``right``. The comments in `run_hardtth` quote the steps of the algorithm.
"""

from typing import NamedTuple, Protocol

import numpy as np

from ..runtime import Array, Ranks
from ..runtime.progress import refresh_progress
from .basis import Basis, compute_subspace_change


class Contractible(Protocol):
    """The tensor Y of Algorithm 1, which is accessed only through truncated SVDs of its unfoldings."""

    is_matrix: bool
    """Whether the middle mode has length 1 and SVDs are exact, so that both unfoldings share their singular values."""

    def compute_truncated_svd(
        self,
        mode: int,
        rank: int,
        other: Basis | None = None,
        previous: Basis | None = None,
        pin_identity: bool = False,
    ) -> Basis:
        """Compute ``SVD_rank(m_mode(other^T x Y))``.

        Parameters
        ----------
        mode : {0, 2}
        rank : int
        other : Basis, optional
            The basis on which the other outer mode is projected first.
        previous : Basis, optional
            The last result for this mode, as a warm start.
        pin_identity : bool
            Constrain the first vector to be the identity matrix.
        """


class Subspaces(NamedTuple):
    """The outer bases of a fit, and the relative change of the fit in each iteration."""

    left: Basis
    right: Basis
    changes: Array


def run_hardtth(
    tensor: Contractible, ranks: Ranks, n_iter: int, *, pin_identity: bool = False, tolerance: float = 0.0
) -> Subspaces:
    """Run Algorithm 1 up to its last line, ``W = U^T x_1 V^T x_3 Y``, which is the tensor's projection on the result.

    Parameters
    ----------
    tensor : Contractible
        The paper's Y.
    ranks : (J, K)
    n_iter : int
        The paper's T.
    pin_identity, tolerance
        Extensions for the default estimator; their defaults give the paper's algorithm. ``pin_identity`` constrains
        the first factor of each basis to the identity matrix. The loop stops once an iteration changes the fit by less
        than ``tolerance``.
    """
    J, K = ranks
    # U_0 = SVD_J(m_1(Y))
    left = tensor.compute_truncated_svd(0, J, pin_identity=pin_identity)
    # V_0 = SVD_K(m_3(U_0^T x_1 Y))
    right = tensor.compute_truncated_svd(2, K, other=left, pin_identity=pin_identity)

    changes = []
    for _ in range(n_iter):
        refresh_progress()
        previous_bases = (left, right)
        # U_t = SVD_J(m_1(V_{t-1}^T x_3 Y))
        left = tensor.compute_truncated_svd(0, J, other=right, previous=left, pin_identity=pin_identity)
        # V_t = SVD_K(m_3(U_t^T x_1 Y))
        right = tensor.compute_truncated_svd(2, K, other=left, previous=right, pin_identity=pin_identity)
        changes.append(compute_subspace_change((left, right), previous_bases))
        if changes[-1] < tolerance:
            break
    return Subspaces(left, right, np.array(changes))


def run_tt_hosvd(tensor: Contractible, ranks: Ranks) -> Subspaces:
    """Run TT-HOSVD as in the paper's tables: ``U = SVD_J(m_1(Y))`` and ``V = SVD_K(m_3(Y))``."""
    J, K = ranks
    left = tensor.compute_truncated_svd(0, J)
    if tensor.is_matrix and J == K:
        # A matrix's right singular vectors follow from its left ones, at a fraction of the cost.
        right = tensor.compute_truncated_svd(2, K, other=left)._replace(values=left.values)
    else:
        right = tensor.compute_truncated_svd(2, K)
    return Subspaces(left, right, np.zeros(0))
