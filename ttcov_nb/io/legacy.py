"""What only files of formats 1 and 2 need: two kinds of term, and the conversion of their other contents."""

from dataclasses import dataclass, replace
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from ..covariance.covariance import DefiniteCovariance, TrainCovariance, WeightedTerm
from ..covariance.terms import (
    BoxIndices,
    LowRankTerm,
    Matrices,
    PositiveTerm,
    SeparableTerm,
    Term,
    TrainTerm,
    take_cells,
    take_rows,
)
from ..covariance.whitening import Whitening
from ..data.statistics import SampleMetadata
from ..decomposition.noise import compute_noise_levels
from ..decomposition.train import TensorTrain
from ..estimation.default.components import compute_principal_rows
from ..estimation.estimate import Estimate, FitReport, Hyperparameters, Spectra
from ..estimation.metadata import get_given_options
from ..linalg.dense import compute_left_svd
from ..runtime import Array
from ..runtime.deferred import Deferred
from ..runtime.threads import split_range

# Format 2's names of the kinds of term, with those of format 3.
FORMAT_2_KINDS = {
    "Diagonal": "diagonal",
    "LowRank": "low_rank",
    "Local": "tapered",
    "Separable": "separable",
    "SquaredTrain": "squared_train",
    "Stretched": "stretched",
    "Train": "train",
    "WhitenedTrain": "whitened_train",
}
_BLOCK_VALUES = 2**17


@dataclass(frozen=True, eq=False)
class StretchedTerm(PositiveTerm):
    """Format 2: the term with the root ``R + patterns.T @ scores``, where R is the root of ``term``.

    Its matrix is that of ``term``, plus ``patterns.T @ partners.conj()`` and the adjoint of that.
    """

    term: PositiveTerm
    patterns: Array  # (k, p, q, r)
    scores: Array  # (k, latent values)
    partners: Array  # (k, p, q, r)

    @property
    def latent_shape(self) -> tuple[int, ...]:
        return self.term.latent_shape

    def apply_root(self, z: Array) -> Array:
        coefficients = z.reshape(len(z), -1) @ self.scores.T
        return self.term.apply_root(z) + LowRankTerm(self.patterns).apply_root(coefficients)

    def apply_root_adjoint(self, x: Array) -> Array:
        update = LowRankTerm(self.patterns).apply_root_adjoint(x) @ self.scores.conj()
        return self.term.apply_root_adjoint(x) + update.reshape(len(x), *self.latent_shape)

    def diagonal(self) -> Array:
        return self.term.diagonal() + 2 * np.sum(self.patterns * self.partners.conj(), axis=0).real

    def to_dense(self) -> Array:
        left = np.concatenate([self.patterns, self.partners]).reshape(2 * len(self.scores), -1)
        right = np.concatenate([self.partners, self.patterns]).reshape(left.shape)
        matrix = self.term.to_dense().astype(left.dtype, copy=False)
        for rows in split_range(len(matrix), _BLOCK_VALUES // len(matrix)):
            matrix[rows] += left[:, rows].T @ right.conj()
        return matrix

    def take(self, indices: BoxIndices) -> StretchedTerm:
        patterns = take_cells(self.patterns, indices)
        return StretchedTerm(self.term.take(indices), patterns, self.scores, take_cells(self.partners, indices))


def _compute_quadratic_forms(root: Array, scale_vectors: Array, factor: Array) -> Array:
    """At (i, m, n): ``(root[i] * scale_vectors[m]) @ factor @ (root[i] * scale_vectors[n])``."""
    scaled = root[:, None] * scale_vectors
    return scaled @ factor @ scaled.swapaxes(1, 2)


def _find_column_basis(matrix: Array) -> Array:
    vectors, singular_values = compute_left_svd(matrix)
    return vectors[:, singular_values > 1e-13 * singular_values[0]].T


@dataclass(frozen=True, eq=False)
class WhitenedTrainTerm(Term):
    """Format 1: ``R @ T @ R.T``, for a real tensor train T and the root R of a `SeparableTerm`."""

    factors: Matrices
    roots: Matrices
    spectral_scales: Array  # of low multilinear rank

    def matvec(self, x: Array) -> Array:
        separable = SeparableTerm(self.roots, self.spectral_scales)
        return separable.apply_root(TensorTrain(*self.factors).matvec(separable.apply_root_adjoint(x)))

    def diagonal(self) -> Array:
        """From a Tucker decomposition of the spectral scales along the outer modes."""
        U, W, V = self.factors
        p, _, r = self.spectral_scales.shape
        first_basis = _find_column_basis(self.spectral_scales.reshape(p, -1))
        last_basis = _find_column_basis(self.spectral_scales.reshape(-1, r).T)
        core = np.tensordot(first_basis, self.spectral_scales @ last_basis.T, 1).swapaxes(1, 2)
        core_ranks = core.shape[:2]

        def compute_slice_diagonal(j: int, k: int) -> Array:
            first = _compute_quadratic_forms(self.roots[0], first_basis, U[j])
            middle = _compute_quadratic_forms(self.roots[1], core.reshape(prod(core_ranks), -1), W[j, k])
            last = _compute_quadratic_forms(self.roots[2], last_basis, V[k])
            middle = middle.reshape(-1, *core_ranks, *core_ranks)
            return np.einsum("amo,bmnop,cnp->abc", first, middle, last, optimize=True)

        return reduce(np.add, (compute_slice_diagonal(j, k) for j, k in np.ndindex(W.shape[:2])))

    def to_dense(self) -> Array:
        shape = [len(root) for root in self.roots]
        return self.matvec(np.eye(prod(shape)).reshape(-1, *shape)).reshape(prod(shape), -1)

    def take(self, indices: BoxIndices) -> WhitenedTrainTerm:
        return WhitenedTrainTerm(self.factors, take_rows(self.roots, indices), self.spectral_scales)


def read_format_1(
    arrays: dict[str, Array], train: TensorTrain, whitening: Whitening | None, report: FitReport, noise_variance: float
) -> Estimate:
    """The estimate in a file of format 1, whose terms were all in whitened coordinates."""
    noise_covariance = train if whitening is None else TensorTrain.create_identity(train.shape)
    noise_levels = np.array(compute_noise_levels(train, noise_covariance, noise_variance))
    report = replace(
        report,
        spectra=Deferred(Spectra(arrays["left_spectrum"], arrays["right_spectrum"], noise_levels)),
        n_effective=max(report.n_samples - report.centered, 0),
        penalties=report.choices.get("penalty"),
    )
    support = arrays["support"] != 0
    if whitening is None:
        return Estimate(TrainCovariance.from_train(train, support), arrays["mean"], train, report)

    roots = tuple(whitening.roots)
    if report.method == "kronecker":
        terms = {"separable": WeightedTerm(1.0, SeparableTerm(roots))}
    elif whitening.spectral_scales is None:
        terms = {"train": WeightedTerm(1.0, TrainTerm(train.transform(roots).factors))}
    else:
        terms = {"train": WeightedTerm(1.0, WhitenedTrainTerm(train.factors, roots, whitening.spectral_scales))}
    for name, sign in (("added", 1.0), ("removed", -1.0)):
        if name in arrays and arrays[name].any():  # These rows are the whitened samples themselves.
            rows = SeparableTerm(roots, whitening.spectral_scales).apply_root(compute_principal_rows(arrays[name]))
            terms[name] = WeightedTerm(sign, LowRankTerm(rows))
    factors = train.transform(whitening.scaled_roots).normalize()
    return Estimate(DefiniteCovariance(terms, support, whitening), arrays["mean"], factors, report)


def upgrade_format_2(estimate: Estimate, arrays: dict[str, Array]) -> Estimate:
    """Format 2 stored the hyperparameters among the choices, and each sample's weight, class and group."""
    report = estimate.report
    choices = report.choices
    report = replace(report, penalties=choices.get("penalty"))

    given: dict[str, Any] = {name: arrays[name] for name in ("weights", "classes", "groups") if arrays[name].size}
    if given:
        sample_count = max(len(values) for values in given.values())
        uniform = SampleMetadata.create_uniform(sample_count, report.centered)
        metadata = uniform._replace(**given)
        report = replace(report, metadata=metadata, sample_options=get_given_options(metadata))

    hyperparameters = None
    if "cell_power" in choices and "n_leading" in choices and "separable_weight" in choices:
        weights = {name.removesuffix("_weight"): value for name, value in choices.items() if name.endswith("_weight")}
        hyperparameters = Hyperparameters(
            choices["cell_power"], choices["n_leading"], estimate.train.ranks, report.n_iter, weights
        )
    return estimate._replace(report=report, hyperparameters=hyperparameters)
