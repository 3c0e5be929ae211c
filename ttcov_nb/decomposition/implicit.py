"""Second moments that are never formed: each contraction with factors is one pass over the samples."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from ..config import DEFAULT_CONFIG, Config
from ..data.samples import Samples
from ..linalg.dense import orthonormalize
from ..linalg.elementwise import square_magnitude, to_double, to_single
from ..runtime import Array, Ranks, Shape
from ..runtime.threads import split_range
from .basis import Basis, compute_subspace_change
from .contractions import contract_outer_modes, contract_to_first_mode, contract_to_last_mode
from .pair_initialization import compute_unprojected_vectors
from .parity import ANTISYMMETRIC, PARITIES, SYMMETRIC, MatrixSpace
from .train import TensorTrain, assemble_train
from .unfolding import Unfolding, compute_leading_basis

_MAX_BLOCK_VALUES = 2**21


def estimate_pass_flops(sample_count: int, shape: Shape, ranks: Ranks) -> float:
    """Estimate the cost of one contraction of all the samples."""
    p, q, r = shape
    J, K = ranks
    return 2.0 * sample_count * p * q * r * (J * p + J * K * q + K * r)


def _sum_squared_inner_products(rows: Array, block: Array) -> float:
    return float(square_magnitude(block.reshape(len(block), -1) @ rows.conj().T).sum(dtype=float))


def _merge_parities(space: MatrixSpace, vectors: Sequence[Array]) -> Array:
    """Add the i-th symmetric and the i-th antisymmetric factor into one matrix, for every i.

    Contractions never mix the parities, so one pass serves both, and `_split_parities` separates the results.
    """
    count = max(columns.shape[1] for columns in vectors)
    merged = np.zeros((count, space.length, space.length), complex if space.is_complex else float)
    for parity, columns in enumerate(vectors):
        merged[: columns.shape[1]] += space.to_matrices(columns.T, parity)
    return merged


def _split_parities(space: MatrixSpace, merged: Array, counts: Sequence[int]) -> list[Array]:
    """Extract ``counts[parity]`` coordinate vectors of each parity from merged matrices, as columns."""
    return [space.to_coordinates(merged[:count], parity).T for parity, count in enumerate(counts)]


class ImplicitMoments:
    """A `Contractible` for large grids, whose truncated SVDs are warm-started subspace iterations."""

    is_matrix = False

    def __init__(self, samples: Samples, config: Config = DEFAULT_CONFIG) -> None:
        self.samples = samples
        self.shape = samples.shape
        self.config = config
        self._spaces = [MatrixSpace(length, samples.is_complex) for length in samples.shape]
        p, q, r = self.shape
        # A block must have enough samples that its products cost more than adding up its result.
        preferred_block_values = min(max(2 * p * p * q, 8 * q * q, 4 * max(p, r) ** 2), _MAX_BLOCK_VALUES)
        self._block_values = max(samples.config.block_values, preferred_block_values)

    def project(self, left: Basis, right: Basis) -> TensorTrain:
        """See `Moments`."""
        core = self._compute_core(self._spaces[0].to_factors(left.vectors), self._spaces[2].to_factors(right.vectors))
        return assemble_train(left, core, right, self._spaces)

    def compute_squared_norm(self) -> float:
        """Compute the squared Frobenius norm, ``sum_il |<x_i, x_l>|^2 / divisor^2``."""
        samples = self.samples
        total = 0.0
        for indices in split_range(len(samples), samples.config.max_materialized_values // samples.cell_count):
            rows = samples.take(indices).to_array().reshape(-1, samples.cell_count)
            total += samples.sum_blocks(partial(_sum_squared_inner_products, rows))
        return total / samples.divisor**2

    def compute_truncated_svd(
        self,
        mode: int,
        rank: int,
        other: Basis | None = None,
        previous: Basis | None = None,
        pin_identity: bool = False,
    ) -> Basis:
        """See `Contractible`."""
        if pin_identity and other is not None and self.shape[1] == 1:
            # The projected unfolding has one column per factor of `other`, so one pass computes all of it.
            return self._select_basis(
                mode, self._working_moments._form_unfolding(mode, other.vectors), rank, pin_identity
            )

        if previous is not None:
            basis = previous
        elif pin_identity:
            basis = self._subset_moments._initialize_pinned_basis(mode, rank)
        else:
            basis = self._working_moments._initialize_basis(mode, rank, is_approximate=other is not None)
        if other is None:
            return basis

        for _ in range(self._count_subspace_steps(rank, other, pin_identity)):
            images, old_values = self._working_moments._run_subspace_step(mode, basis, other)
            old_basis = basis
            basis = self._select_basis(mode, images, rank, pin_identity)
            if old_basis.is_unconverged:
                change = compute_subspace_change((basis,), (old_basis,))
                basis = basis._replace(is_unconverged=change > self.config.early_subspace_change)
            new_values = np.sort(basis.get_kept_values())[::-1]
            old_values = np.concatenate([old_values, np.zeros(rank)])[:rank]
            if np.all(new_values <= (1 + self.config.subspace_rtol) * old_values + 1e-12 * new_values[0]):
                break
        return basis

    def _count_subspace_steps(self, rank: int, other: Basis, pin_identity: bool) -> int:
        """Count the steps that one truncated SVD may take."""
        if pin_identity:  # Exact SVDs are not required, and the next iteration gains as much as a second step.
            return 1
        pass_flops = estimate_pass_flops(len(self.samples), self.shape, (rank, other.rank))
        return int(np.clip(self.config.max_subspace_flops / pass_flops, 1, self.config.max_subspace_steps))

    @cached_property
    def _working_moments(self) -> ImplicitMoments:
        """The moments on which bases are iterated: in single precision if the samples cannot be materialized."""
        samples = self.samples
        if samples.is_materializable:
            return self
        # Dividing by about the root mean square keeps squares within the range of float32.
        subset_norm = float(np.linalg.norm(samples.take_subset().source)) or 1.0
        scale = subset_norm / samples.config.max_materialized_values**0.5
        single = samples.map(lambda block, _: to_single(block * (1 / scale)))
        return ImplicitMoments(replace(single, divisor=single.divisor / scale**2), self.config)

    @cached_property
    def _subset_moments(self) -> ImplicitMoments:
        """The moments of as many samples as can be materialized, for steps far from convergence."""
        return ImplicitMoments(self.samples.take_subset(), self.config)

    def _contract(self, contraction: Callable[[Array, Array, Array], Array], first: Array, second: Array) -> Array:
        """Apply a function of `contractions` to all the samples, and accumulate in double precision."""
        total = self.samples.sum_blocks(lambda block: to_double(contraction(first, second, block)), self._block_values)
        return total / self.samples.divisor

    def _compute_core(self, U: Array, V: Array) -> Array:
        """Compute ``U^T x_1 V^T x_3 Y`` as matrices (J, K, q, q)."""
        q = self.shape[1]
        return self._contract(contract_outer_modes, U, V).reshape(len(U), q, len(V), q).transpose(0, 2, 1, 3)

    def _multiply_unfolding(self, mode: int, probes: Array, other_factors: Array) -> Array:
        """Multiply the unfolding, projected on ``other_factors``, by probes (count, len(other_factors), q, q)."""
        row_count = len(probes) * self.shape[1]
        if mode == 0:
            core = probes.transpose(0, 2, 1, 3).reshape(row_count, -1)
            return self._contract(contract_to_first_mode, core, other_factors)
        core = probes.transpose(0, 3, 1, 2).reshape(row_count, -1)
        return self._contract(contract_to_last_mode, core, other_factors)

    def _form_unfolding(self, mode: int, other_vectors: Sequence[Array]) -> list[Array]:
        """Form each parity's block of the projected unfolding, for a middle mode of length 1."""
        merged = _merge_parities(self._spaces[2 - mode], other_vectors)
        images = self._multiply_unfolding(mode, np.eye(len(merged))[:, :, None, None], merged)
        return _split_parities(self._spaces[mode], images, [vectors.shape[1] for vectors in other_vectors])

    def _initialize_basis(self, mode: int, rank: int, is_approximate: bool) -> Basis:
        """Compute the truncated SVD of the unprojected unfolding from pairs of samples."""
        vectors = compute_unprojected_vectors(self.samples, mode, rank, is_approximate, self.config)
        return self._select_basis(mode, vectors, rank, pin_identity=False)._replace(is_unconverged=True)

    def _sketch_basis(self, mode: int, rank: int) -> Basis:
        """Start a matrix's pinned basis by a randomized SVD, on a few of the samples (Halko et al., 2011)."""
        rng = np.random.default_rng(0)
        rows = np.unique(np.linspace(0, len(self.samples) - 1, self.config.sketch_sample_count).astype(int))
        few = ImplicitMoments(self.samples.take(rows), self.config)
        probes = [orthonormalize(rng.normal(size=(size, min(rank, size)))) for size in self._spaces[mode].dimensions]
        images = few._form_unfolding(2 - mode, probes)
        return self._select_basis(mode, few._form_unfolding(mode, images), rank, pin_identity=True)

    def _initialize_pinned_basis(self, mode: int, rank: int) -> Basis:
        """Combine the singular vectors of a partial trace with the well-separated ones of the unprojected unfolding.

        The partial trace, which projects the other outer mode on the identity, is cheap and has far less noise.
        It misses the components whose other factor has zero trace.
        """
        if self.shape[1] == 1:  # The partial trace is a single column.
            return self._sketch_basis(mode, rank)
        unprojected = compute_unprojected_vectors(self.samples, mode, rank, True, self.config)
        basis = self._select_basis(mode, unprojected, rank, pin_identity=True)._replace(is_unconverged=True)

        other_space = self._spaces[2 - mode]
        identity = Basis(
            vectors=(other_space.unit_identity[:, None], np.zeros((other_space.dimensions[ANTISYMMETRIC], 0))),
            values=(np.ones(1), np.zeros(0)),
        )
        for _ in range(self.config.identity_start_steps):
            images, _ = self._run_subspace_step(mode, basis, identity)
            basis = self._select_basis(mode, images, rank, pin_identity=True)

        # Subtract the noise from each squared singular value. The smallest one estimates it.
        noise = self.config.pair_noise_margin * np.sum(np.vstack(unprojected)[:, -1] ** 2)
        candidates = []
        for image, vectors in zip(images, unprojected):
            squared_values = np.sum(vectors**2, axis=0) + 1e-300
            signal_fractions = np.maximum(1 - noise / squared_values, 1e-6)
            candidates.append(np.hstack([image, vectors * np.sqrt(signal_fractions)]))
        return self._select_basis(mode, candidates, rank, pin_identity=True)

    def _select_basis(self, mode: int, images: Sequence[Array], rank: int, pin_identity: bool) -> Basis:
        """Select the leading left singular vectors of each parity's ``images``, and the oversampling ones."""
        pinned = self._spaces[mode].unit_identity if pin_identity else None
        unfoldings = [
            Unfolding([images[SYMMETRIC]], len(images[SYMMETRIC]), pinned),
            Unfolding([images[ANTISYMMETRIC]], len(images[ANTISYMMETRIC])),
        ]
        basis = compute_leading_basis(unfoldings, rank, self.config)
        oversampling_vectors = []
        for image, vectors in zip(images, basis.vectors):
            residual = image - vectors @ (vectors.T @ image)
            oversampling_vectors.append(np.linalg.svd(residual, full_matrices=False)[0] if image.size > 0 else image)
        return basis._replace(oversampling_vectors=tuple(oversampling_vectors))

    def _create_trial_vectors(self, mode: int, basis: Basis) -> list[Array]:
        """Extend the kept vectors of each parity to a common number, with oversampling and then random vectors."""
        counts = [vectors.shape[1] for vectors in basis.vectors]
        width = max(counts)
        next_value = max(values[count:].max(initial=0.0) for values, count in zip(basis.values, counts))
        if next_value >= self.config.min_oversampled_singular_value * basis.get_kept_values().min():
            width += 1

        rng = np.random.default_rng(mode)
        trials = []
        for vectors, oversampling_vectors in zip(basis.vectors, basis.oversampling_vectors):
            dimension = len(vectors)
            if dimension > 0:
                candidates = np.hstack([vectors, oversampling_vectors, rng.normal(size=(dimension, width))])
                vectors = orthonormalize(candidates[:, : min(width, dimension)])
            trials.append(vectors)
        return trials

    def _run_subspace_step(self, mode: int, basis: Basis, other: Basis) -> tuple[list[Array], Array]:
        """Run one step of subspace iteration on the projected unfolding M, from trial vectors T.

        Returns each parity's block of ``M @ orth(M.T @ T)``, and the singular values of ``M.T @ T``.
        """
        space = self._spaces[mode]
        trials = self._create_trial_vectors(mode, basis)
        trial_factors = _merge_parities(space, trials)
        other_factors = self._spaces[2 - mode].to_factors(other.vectors)

        # The first pass gives only directions for the second, so an early step takes it over a subset.
        moments = self._subset_moments if basis.is_unconverged else self
        if mode == 0:
            core = moments._compute_core(trial_factors, other_factors)
        else:
            core = moments._compute_core(other_factors, trial_factors).swapaxes(0, 1)

        trial_counts = [vectors.shape[1] for vectors in trials]
        probes, singular_values = self._orthonormalize_core(core, trial_counts, other.vectors[SYMMETRIC].shape[1])
        images = self._multiply_unfolding(mode, probes, other_factors)
        image_counts = [len(values) for values in singular_values]
        return _split_parities(space, images, image_counts), np.sort(np.concatenate(singular_values))[::-1]

    def _orthonormalize_core(
        self, core: Array, trial_counts: Sequence[int], symmetric_count: int
    ) -> tuple[Array, list[Array]]:
        """Orthonormalize the rows of a merged core (trial factors, other factors, q, q) separately for each parity.

        The first ``symmetric_count`` other factors are symmetric. A slice's parity is the sum of those of its two
        factors. Returns the merged orthonormal rows, and each parity's singular values.
        """
        middle_space = self._spaces[1]
        other_slices = (slice(symmetric_count), slice(symmetric_count, None))
        probes = np.zeros(core.shape, core.dtype)
        values_by_parity = []
        for parity, count in enumerate(trial_counts):
            parts = [
                middle_space.to_coordinates(core[:count, other_slices[other_parity]], parity ^ other_parity)
                for other_parity in PARITIES
            ]
            part_sizes = [part.shape[1] * part.shape[2] for part in parts]
            rows = np.hstack([part.reshape(count, size) for part, size in zip(parts, part_sizes)])
            vectors, values, _ = np.linalg.svd(rows.T, full_matrices=False)
            values_by_parity.append(values)
            for other_parity, piece in enumerate(np.split(vectors.T, part_sizes[:1], axis=1)):
                coordinates = piece.reshape(len(values), *parts[other_parity].shape[1:])
                matrices = middle_space.to_matrices(coordinates, parity ^ other_parity)
                probes[: len(values), other_slices[other_parity]] += matrices
        return probes, values_by_parity
