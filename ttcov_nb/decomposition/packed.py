"""Second moments stored as their rearrangement in real coordinates, which is half the size of a dense covariance."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..config import DEFAULT_CONFIG, Config
from ..data.samples import Samples
from ..kernels import rearrange
from ..kernels.parity import compute_packed_size, pack_rows, split_blocks
from ..linalg.dense import compute_gram
from ..runtime import Array, Shape
from ..runtime.threads import run_parallel
from .basis import Basis
from .block_tensor import BlockTensor
from .parity import MatrixSpace
from .train import TensorTrain, assemble_train

_BLOCK_KEYS = ((0, 0), (0, 1), (1, 0), (1, 1))  # The outer parities of the blocks that `kernels.pack` returns.
_MIN_PARALLEL_VALUES = 2**21
_BATCH_VALUES = 2**24


def _pack_sample_products(block: Array, scale: float) -> Array:
    """Pack ``scale * sum_i outer(x_i, x_i)`` for real samples, forming only q*r rows of that matrix at a time."""
    n, p, q, r = block.shape
    rows = block.reshape(n, p * q * r)
    width = q * r
    packed = np.empty(compute_packed_size(p, q, r), block.dtype)
    parity_blocks = split_blocks(packed, p, q, r)

    def pack_panel(a: int) -> None:
        columns = rows[:, a * width : (a + 1) * width]
        panel = np.empty((width, (p - a) * width), block.dtype)
        np.matmul(columns.T, columns, out=panel[:, :width])
        np.matmul(columns.T, rows[:, (a + 1) * width :], out=panel[:, width:])
        pack_rows(panel, 0, a, (p, q, r), scale, parity_blocks)

    run_parallel(pack_panel, range(p))
    return packed


def _rearrange_hermitian(S: Array, shape: Shape) -> Array:
    """Rearrange a Hermitian matrix, with each mode in the coordinates of a complex `MatrixSpace`."""
    p, q, r = shape
    sums = rearrange(S.real + S.imag, p, q, r).reshape(p, p, q, q, r, r)
    total = np.add(sums.swapaxes(0, 1), sums.swapaxes(2, 3), order="C")
    total += sums.swapaxes(4, 5)
    total -= sums.transpose(1, 0, 3, 2, 5, 4)
    total /= 2
    return total.reshape(p * p, q * q, r * r)


class PackedMoments(BlockTensor):
    """The rearranged covariance as a `BlockTensor`: four parity blocks if it is real, and one if it is complex."""

    def __init__(self, blocks: tuple[Array, ...], shape: Shape, config: Config) -> None:
        super().__init__(dict(zip(_BLOCK_KEYS, blocks)), config)
        self.shape = shape
        self.is_complex = len(blocks) == 1
        self.is_matrix = shape[1] == 1
        self._spaces = [MatrixSpace(length, self.is_complex) for length in shape]

    @classmethod
    def from_samples(cls, samples: Samples, config: Config) -> PackedMoments:
        """Pack the second moments of samples, in one pass."""
        if samples.is_complex:
            total = samples.sum_blocks(
                lambda block: compute_gram(block.reshape(len(block), -1).T), _BATCH_VALUES, threaded=False
            )
            total /= samples.divisor
            return cls.from_covariance(total, samples.shape, config)
        pack_block = partial(_pack_sample_products, scale=1 / samples.divisor)
        packed = samples.sum_blocks(pack_block, _BATCH_VALUES, threaded=False)
        return cls(split_blocks(packed, *samples.shape), samples.shape, config)

    @classmethod
    def from_covariance(cls, S: Array, shape: Shape, config: Config = DEFAULT_CONFIG) -> PackedMoments:
        """Pack a C-contiguous Hermitian matrix."""
        if np.iscomplexobj(S):
            return cls((_rearrange_hermitian(S, shape),), shape, config)
        p, q, r = shape
        width = q * r
        blocks = split_blocks(np.empty(compute_packed_size(p, q, r)), p, q, r)

        def pack_panels(indices: range) -> None:
            for a in indices:
                pack_rows(S[a * width : (a + 1) * width], a * width, a, shape, 1.0, blocks)

        tasks = [range(p)] if S.size < _MIN_PARALLEL_VALUES else [range(a, a + 1) for a in range(p)]
        run_parallel(pack_panels, tasks)
        return cls(blocks, shape, config)

    def get_pinned_vector(self, mode: int) -> Array:
        """Get the coordinates of the identity matrix, scaled to unit norm."""
        return self._spaces[mode].unit_identity

    def project(self, left: Basis, right: Basis) -> TensorTrain:
        """See `Moments`."""
        return self.create_train(left, right, partial(self.compute_core_block, left, right))

    def create_train(self, left: Basis, right: Basis, compute_core_block: Callable[[int, int], Array]) -> TensorTrain:
        """Create the train with these outer bases, and with the core whose blocks ``compute_core_block`` gives."""

        def compute_matrices(first_parity: int, last_parity: int) -> Array:
            coordinates = compute_core_block(first_parity, last_parity).swapaxes(1, 2).astype(float)
            return self._spaces[1].to_matrices(coordinates, first_parity ^ last_parity)

        core_rows = [
            np.concatenate([compute_matrices(first, last) for last in self._parities], axis=1)
            for first in self._parities
        ]
        return assemble_train(left, np.concatenate(core_rows), right, self._spaces)
