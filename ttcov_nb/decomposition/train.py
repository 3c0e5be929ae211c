"""A sum of Kronecker products in tensor-train form: equation (5) of the paper."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..kernels import train_matvec
from ..linalg.elementwise import cast_to_precision, compute_dominant_signs, conjugate_transpose
from ..runtime import Array, Ranks, Shape
from ..runtime.threads import map_parallel, map_row_blocks, run_parallel, split_range
from .basis import Basis
from .parity import MatrixSpace

# The sizes of tasks for the thread pool.
_TASK_VALUES = 2**19
_TASK_FLOPS = 2**22
_MIN_BATCH_VALUES = 2**15
_MIN_TASK_SLICES = 25


def _multiply_pairs(factors: Array) -> Array:
    """Compute ``A @ B.H`` for all pairs of a stack (..., a, p). The result has the axes (..., a) twice."""
    rows = factors.reshape(-1, factors.shape[-1])
    return (rows @ conjugate_transpose(rows)).reshape(2 * factors.shape[:-1])


def _compute_principal_axes(core: Array, axes: tuple[int, int]) -> Array:
    """Compute the real rotation that sorts the core's remaining axis by descending norm.

    A real rotation keeps Hermitian factors Hermitian.
    """
    gram = np.tensordot(core, core.conj(), (axes, axes)).real
    return np.linalg.eigh(gram)[1][:, ::-1]


@dataclass(frozen=True, eq=False)
class TensorTrain:
    """The matrix ``sum_jk kron(U[j], W[j, k], V[k])``. A covariance's factors are square; a root's need not be."""

    U: Array  # (J, a, p)
    W: Array  # (J, K, b, q)
    V: Array  # (K, c, r)

    @classmethod
    def from_kronecker(cls, first: Array, middle: Array, last: Array) -> TensorTrain:
        """Create the train of ranks (1, 1) that equals ``kron(first, middle, last)``."""
        return cls(first[None], middle[None, None], last[None])

    @classmethod
    def create_identity(cls, shape: Sequence[int]) -> TensorTrain:
        """Create the identity matrix on tensors of this shape."""
        return cls.from_kronecker(*(np.eye(length) for length in shape))

    @property
    def factors(self) -> tuple[Array, Array, Array]:
        """(U, W, V)."""
        return self.U, self.W, self.V

    @property
    def ranks(self) -> Ranks:
        """(J, K)."""
        return len(self.U), len(self.V)

    @property
    def shape(self) -> Shape:
        """The shape (p, q, r) of the tensors that the matrix multiplies."""
        return self.U.shape[-1], self.W.shape[-1], self.V.shape[-1]

    @property
    def flops(self) -> int:
        """The cost of one product with a vector."""
        J, K = self.ranks
        p, q, r = self.shape
        return 2 * p * q * r * (J * p + J * K * q + K * r)

    @cached_property
    def adjoint(self) -> TensorTrain:
        """The conjugate transpose."""
        return TensorTrain(*(np.ascontiguousarray(conjugate_transpose(factor)) for factor in self.factors))

    def replace_core(self, W: Array) -> TensorTrain:
        """Return the train with the same outer factors and the core ``W``."""
        return TensorTrain(self.U, W, self.V)

    def truncate(self, ranks: Ranks) -> TensorTrain:
        """Keep the first (J, K) outer factors."""
        J, K = ranks
        return TensorTrain(self.U[:J], np.ascontiguousarray(self.W[:J, :K]), self.V[:K])

    def pad(self, ranks: Ranks) -> TensorTrain:
        """Represent the same matrix at higher ranks, with zeros for the new factors."""
        left_padding = (0, ranks[0] - len(self.U))
        right_padding = (0, ranks[1] - len(self.V))
        return TensorTrain(
            np.pad(self.U, (left_padding, (0, 0), (0, 0))),
            np.pad(self.W, (left_padding, right_padding, (0, 0), (0, 0))),
            np.pad(self.V, (right_padding, (0, 0), (0, 0))),
        )

    def fix_signs(self) -> TensorTrain:
        """Represent the same matrix with the largest entry of each outer factor positive."""
        left_signs = compute_dominant_signs(self.U.real + self.U.imag)
        right_signs = compute_dominant_signs(self.V.real + self.V.imag)
        return TensorTrain(
            self.U * left_signs[:, None, None],
            self.W * np.outer(left_signs, right_signs)[:, :, None, None],
            self.V * right_signs[:, None, None],
        )

    def normalize(self) -> TensorTrain:
        """Represent the same matrix with orthonormal outer factors, sorted by descending singular value."""
        J, K = self.ranks
        p, q, r = self.shape
        left_basis, left_triangle = np.linalg.qr(self.U.reshape(J, -1).T)
        right_basis, right_triangle = np.linalg.qr(self.V.reshape(K, -1).T)
        core = right_triangle @ np.tensordot(left_triangle, self.W.reshape(J, K, -1), 1)
        left_rotation = _compute_principal_axes(core, (1, 2))
        right_rotation = _compute_principal_axes(core, (0, 2))
        core = right_rotation.T @ np.tensordot(left_rotation.T, core, 1)
        return TensorTrain(
            (left_basis @ left_rotation).T.reshape(-1, p, p),
            core.reshape(*core.shape[:2], q, q),
            (right_basis @ right_rotation).T.reshape(-1, r, r),
        ).fix_signs()

    def premultiply(self, matrices: Sequence[Array]) -> TensorTrain:
        """Compute ``kron(*matrices) @ self``."""
        return TensorTrain(*(A @ factor for A, factor in zip(matrices, self.factors)))

    def transform(self, matrices: Sequence[Array]) -> TensorTrain:
        """Compute ``A @ self @ A.H`` for ``A = kron(*matrices)``."""
        return TensorTrain(*(A @ factor @ conjugate_transpose(A) for A, factor in zip(matrices, self.factors)))

    def multiply_by_adjoint(self) -> TensorTrain:
        """Compute ``self @ self.H``, whose ranks are (J*J, K*K)."""
        J, K = self.ranks
        a, b, c = (factor.shape[-2] for factor in self.factors)
        return TensorTrain(
            _multiply_pairs(self.U).swapaxes(1, 2).reshape(J * J, a, a),
            _multiply_pairs(self.W).transpose(0, 3, 1, 4, 2, 5).reshape(J * J, K * K, b, b),
            _multiply_pairs(self.V).swapaxes(1, 2).reshape(K * K, c, c),
        )

    def rearrange(self) -> Array:
        """Form the (p*p, q*q, r*r) tensor of equation (8)."""
        J, K = self.ranks
        left_product = (self.U.reshape(J, -1).T @ self.W.reshape(J, -1)).reshape(-1, K, self.W[0, 0].size)
        return left_product.transpose(0, 2, 1) @ self.V.reshape(K, -1)

    def to_dense(self) -> Array:
        """Form the matrix."""
        J, a, p = self.U.shape
        _, K, b, q = self.W.shape
        _, c, r = self.V.shape
        matrix = np.empty((a, b, c, p * q, r), np.result_type(*self.factors))
        last = np.ascontiguousarray(self.V.transpose(1, 0, 2))

        def fill_rows(rows: slice) -> None:
            left_product = (self.U[:, rows].reshape(J, -1).T @ self.W.reshape(J, -1)).reshape(-1, p, K, b, q)
            np.matmul(left_product.transpose(0, 3, 1, 4, 2).reshape(-1, b, 1, p * q, K), last, out=matrix[rows])

        run_parallel(fill_rows, split_range(a, _TASK_VALUES // max(matrix[0].size, p * K * b * q)))
        return matrix.reshape(a * b * c, -1)

    def diagonal(self) -> Array:
        """Compute the diagonal of a Hermitian matrix, shaped (p, q, r)."""
        U, W, V = (np.diagonal(factor, axis1=-2, axis2=-1) for factor in self.factors)
        return (np.tensordot(U.T, W.transpose(0, 2, 1), 1) @ V).real

    def trace_modes(self, modes: Sequence[int]) -> TensorTrain:
        """Compute the partial trace over ``modes``, which remain with length 1."""
        factors = list(self.factors)
        for mode in modes:
            factors[mode] = np.trace(factors[mode], axis1=-2, axis2=-1)[..., None, None]
        return TensorTrain(*factors)

    def compute_inner_product(self, other: TensorTrain) -> float:
        """Compute the Frobenius inner product of two Hermitian matrices."""
        left_products = np.tensordot(self.U.conj(), other.U, ((1, 2), (1, 2)))
        right_products = np.tensordot(self.V.conj(), other.V, ((1, 2), (1, 2)))
        core = right_products @ np.tensordot(left_products, other.W.reshape(*other.ranks, -1), 1)
        return float(np.vdot(self.W, core).real)

    def matvec(self, x: Array) -> Array:
        """Multiply each tensor of a batch (n, p, q, r), in its precision.

        The batch is split across threads by samples, and a large tensor by slices of its first mode.
        """
        U, W, V = (cast_to_precision(x, factor) for factor in self.factors)
        p, q, r = self.shape
        slice_blocks = split_range(p, max(_MIN_TASK_SLICES, _TASK_VALUES // (sum(self.ranks) * q * r)))

        def multiply_batch(batch: Array) -> Array:
            terms = map_parallel(lambda slices: train_matvec(U[:, :, slices], W, V, batch[:, slices]), slice_blocks)
            total = next(terms)
            for term in terms:
                total += term
            return total

        return map_row_blocks(multiply_batch, x, max(_MIN_BATCH_VALUES, _TASK_FLOPS * p * q * r // self.flops))


def assemble_train(left: Basis, core: Array, right: Basis, spaces: Sequence[MatrixSpace]) -> TensorTrain:
    """Assemble a train from two bases and a core in the order of their columns, sorted by descending singular value."""
    left_order = left.get_order()
    right_order = right.get_order()
    U = spaces[0].to_factors(left.vectors)
    V = spaces[2].to_factors(right.vectors)
    return TensorTrain(U[left_order], core[left_order][:, right_order], V[right_order])
