"""A tensor in memory, stored whole or as its nonzero parity blocks. Every SVD of it is exact."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..config import DEFAULT_CONFIG, Config
from ..kernels import mode_product, unfold
from ..runtime import Array
from ..runtime.threads import run_parallel, split_range
from .basis import Basis
from .parity import ANTISYMMETRIC, SYMMETRIC
from .unfolding import Unfolding, compute_leading_basis

_TASK_VALUES = 2**19


def _project_outer_mode(block: Array, vectors: Array, mode: int) -> Array:
    """Compute ``mode_product(block, vectors.conj().T, mode)`` for mode 0 or 2. The new axis is outermost in memory."""
    d0, d1, d2 = block.shape
    length, vector_count = vectors.shape
    fibers = block.reshape(length, -1) if mode == 0 else block.reshape(-1, length).T
    fiber_count = fibers.shape[1]

    # BLAS takes rows in groups of four, and a remainder of three in two slower passes.
    row_count = vector_count + 1 if vector_count % 4 == 3 else vector_count
    adjoint = np.zeros((row_count, length), block.dtype)
    adjoint[:vector_count] = vectors.conj().T
    product = np.empty((row_count, fiber_count), block.dtype)
    run_parallel(
        lambda columns: np.matmul(adjoint, fibers[:, columns], out=product[:, columns]),
        split_range(fiber_count, _TASK_VALUES // length),
    )
    if mode == 0:
        return product[:vector_count].reshape(vector_count, d1, d2)
    return product[:vector_count].reshape(vector_count, d0, d1).transpose(1, 2, 0)


class _AntisymmetricRecord(NamedTuple):
    """The last antisymmetric SVD of one mode."""

    other_vectors: Array
    largest_value: float


class BlockTensor:
    """A `Contractible` whose blocks are keyed by the parities of modes 0 and 2. A plain tensor has only (0, 0).

    The unfoldings are block diagonal, with one block per parity of their mode.
    """

    is_matrix = False

    def __init__(self, blocks: Mapping[tuple[int, int], Array], config: Config = DEFAULT_CONFIG) -> None:
        self.blocks = blocks
        self.config = config
        self._parities = range(2 if len(blocks) > 1 else 1)
        self._heights = {
            0: [blocks[parity, 0].shape[0] for parity in self._parities],
            1: [blocks[0, parity].shape[1] for parity in self._parities],
            2: [blocks[0, parity].shape[2] for parity in self._parities],
        }
        self._antisymmetric_records: dict[int, _AntisymmetricRecord] = {}  # By mode.
        # The SVD of an unprojected unfolding is the costliest step, and searches repeat it.
        self._unprojected_unfoldings: dict[tuple[int, bool], list[Unfolding]] = {}  # By mode and pin_identity.
        self._unprojected_bases: dict[tuple[int, bool, int], Basis] = {}  # By mode, pin_identity and rank.

    def get_max_rank(self, mode: int) -> int:
        """Get the length of a mode."""
        return sum(self._heights[mode])

    def get_pinned_vector(self, mode: int) -> Array | None:
        """Get the coordinates of the identity matrix. A plain tensor has none."""
        return None

    def compute_squared_norm(self) -> float:
        """Compute the squared Frobenius norm."""
        return sum(self._squared_block_norms.values())

    def compute_truncated_svd(
        self,
        mode: int,
        rank: int,
        other: Basis | None = None,
        previous: Basis | None = None,
        pin_identity: bool = False,
    ) -> Basis:
        """See `Contractible`. ``previous`` only predicts whether the antisymmetric block can be skipped."""
        # With `pin_identity`, `other` is orthonormal, so a complete basis changes no singular vector.
        # PRLS passes scaled bases.
        if other is None or (pin_identity and other.rank == self.get_max_rank(2 - mode)):
            return self._compute_unprojected_svd(mode, rank, pin_identity)
        if len(self._parities) == 1 or other.vectors[ANTISYMMETRIC].size > 0:
            unfoldings = [self._create_unfolding(mode, parity, other, pin_identity) for parity in self._parities]
            return compute_leading_basis(unfoldings, rank, self.config)

        # Most covariances have only symmetric factors. Skip the antisymmetric block while a bound excludes it.
        symmetric = self._create_unfolding(mode, SYMMETRIC, other, pin_identity)
        if previous is not None and previous.vectors[ANTISYMMETRIC].size == 0:
            bound = self._bound_antisymmetric_values(mode, other.vectors[SYMMETRIC])
            if bound < previous.values[SYMMETRIC][rank - 1]:
                basis = compute_leading_basis([symmetric], rank, self.config)
                if bound < basis.values[SYMMETRIC][rank - 1]:
                    vectors = (basis.vectors[SYMMETRIC], previous.vectors[ANTISYMMETRIC])
                    return Basis(vectors, (basis.values[SYMMETRIC], previous.values[ANTISYMMETRIC]))

        antisymmetric = self._create_unfolding(mode, ANTISYMMETRIC, other, pin_identity)
        basis = compute_leading_basis([symmetric, antisymmetric], rank, self.config)
        largest_value = basis.values[ANTISYMMETRIC].max(initial=0.0)
        self._antisymmetric_records[mode] = _AntisymmetricRecord(other.vectors[SYMMETRIC], largest_value)
        return basis

    def compute_tucker_svd(self, mode: int, rank: int, other: Basis, middle: Basis) -> Basis:
        """Compute the truncated SVD of an outer mode, with both other modes projected."""
        unfoldings = [
            Unfolding(self._project_blocks(mode, parity, other, middle), self._heights[mode][parity])
            for parity in self._parities
        ]
        return compute_leading_basis(unfoldings, rank, self.config)

    def compute_middle_svd(self, rank: int, outer_bases: tuple[Basis, Basis] | None = None) -> Basis:
        """Compute the truncated SVD of the middle mode, with the outer modes projected on ``outer_bases``."""
        pieces: list[list[Array]] = [[] for _ in self._parities]
        for (first_parity, last_parity), block in self.blocks.items():
            if outer_bases is not None:
                block = self.compute_core_block(*outer_bases, first_parity, last_parity)
            if block.size > 0:
                pieces[first_parity ^ last_parity].append(unfold(block, 1))
        unfoldings = [Unfolding(pieces[parity], self._heights[1][parity]) for parity in self._parities]
        return compute_leading_basis(unfoldings, min(rank, self.get_max_rank(1)), self.config)

    def compute_core_block(self, left: Basis, right: Basis, first_parity: int, last_parity: int) -> Array:
        """Compute one block of ``W = U^T x_1 V^T x_3 Y``, shaped (factors, middle coordinates, factors)."""
        block = self.blocks[first_parity, last_parity]
        U = left.vectors[first_parity]
        V = right.vectors[last_parity]
        if 0 in (block.size, U.size, V.size):
            return np.zeros((U.shape[1], block.shape[1], V.shape[1]))
        return mode_product(_project_outer_mode(block, U, 0), V.conj().T, 2)

    @cached_property
    def _squared_block_norms(self) -> dict[tuple[int, int], float]:
        return {key: float(np.vdot(block, block).real) for key, block in self.blocks.items()}

    def _compute_unprojected_svd(self, mode: int, rank: int, pin_identity: bool) -> Basis:
        if (mode, pin_identity) not in self._unprojected_unfoldings:
            unfoldings = [self._create_unfolding(mode, parity, None, pin_identity) for parity in self._parities]
            self._unprojected_unfoldings[mode, pin_identity] = unfoldings
        if (mode, pin_identity, rank) not in self._unprojected_bases:
            basis = compute_leading_basis(self._unprojected_unfoldings[mode, pin_identity], rank, self.config)
            self._unprojected_bases[mode, pin_identity, rank] = basis
        return self._unprojected_bases[mode, pin_identity, rank]

    def _bound_antisymmetric_values(self, mode: int, other_vectors: Array) -> float:
        """Bound the singular values of the antisymmetric block B, projected on the symmetric vectors V.

        With P the vectors of the last such SVD, ``|B V|_2 <= |B P|_2 + |B|_F |(I - P P^T) V|_F``.
        """
        record = self._antisymmetric_records.get(mode)
        if record is None:
            return np.inf
        residual = other_vectors - record.other_vectors @ (record.other_vectors.T @ other_vectors)
        squared_block_norm = self._squared_block_norms[(1, 0) if mode == 0 else (0, 1)]
        return record.largest_value + (squared_block_norm * float(np.vdot(residual, residual))) ** 0.5

    def _create_unfolding(self, mode: int, parity: int, other: Basis | None, pin_identity: bool) -> Unfolding:
        pinned = self.get_pinned_vector(mode) if pin_identity and parity == SYMMETRIC else None
        return Unfolding(
            self._project_blocks(mode, parity, other), self._heights[mode][parity], pinned, is_approximate=pin_identity
        )

    def _project_blocks(self, mode: int, parity: int, other: Basis | None, middle: Basis | None = None) -> list[Array]:
        """Project and unfold the blocks in which ``mode`` has this parity. Empty results are omitted."""
        pieces = []
        for other_parity in self._parities:
            block = self.blocks[(parity, other_parity) if mode == 0 else (other_parity, parity)]
            if block.size == 0:
                continue
            if other is not None:
                if other.vectors[other_parity].size == 0:
                    continue
                block = _project_outer_mode(block, other.vectors[other_parity], 2 - mode)
            if middle is not None:
                if middle.vectors[parity ^ other_parity].size == 0:
                    continue
                block = mode_product(block, middle.vectors[parity ^ other_parity].conj().T, 1)
            if mode == 2:
                pieces.append(block.reshape(-1, block.shape[2]).T)
            elif block.flags.c_contiguous:
                pieces.append(block.reshape(len(block), -1))
            else:  # The order of the columns is arbitrary, and this one copies contiguous runs.
                pieces.append(block.swapaxes(1, 2).reshape(len(block), -1))
        return pieces
