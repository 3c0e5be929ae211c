"""What a fit selected, and measures of how far to trust it."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ..config import Config
from ..covariance.covariance import DefiniteCovariance
from ..covariance.definite import compute_smallest_eigenvalue
from ..covariance.traces import compute_partial_trace, compute_traced_norm
from ..decomposition.noise import compute_effective_dimensions
from ..decomposition.theorem import GAUSSIAN_OMEGA, compute_sin_theta, compute_theorem_terms
from ..estimation.estimate import Estimate
from ..kernels.rearrangement import rearrange
from ..labeled.array_layout import Layout, Quantity
from ..runtime import Array, Ranks
from ..runtime.blas import limit_blas_threads
from ..runtime.progress import show_progress
from .fit_warnings import find_fit_warnings

# Up to this many cells, the theorem uses the whole of a truth that is more than a train.
_MAX_DENSE_TRUTH_CELLS = 4096


class Spectrum(NamedTuple):
    """The leading singular values of one unfolding, the number of components kept, and the level of sampling noise."""

    values: Any
    kept: int
    noise_level: float


def _expose_field(name: str, doc: str) -> Any:
    """A read-only property for a field of `FitReport`."""

    def get_field(self: Diagnostics) -> Any:
        value = getattr(self._estimate.report, name)
        if isinstance(value, dict):
            return frozendict(value)
        return value.copy() if isinstance(value, np.ndarray) else value

    return property(get_field, doc=doc)


def _format_value(value: Any) -> str:
    return f"({', '.join(map(_format_value, value))})" if isinstance(value, tuple) else f"{value:.5g}"


class Diagnostics:
    """What a fit selected and why. Anything costly is computed when it is first requested."""

    method: str = _expose_field("method", "The estimator.")
    rank_rule: str = _expose_field("rank_rule", "How the ranks were chosen.")
    n_samples: int = _expose_field("n_samples", "Samples fitted; 0 if unknown.")
    n_empty: int = _expose_field("n_empty", "Samples dropped because they were all NaN.")
    n_gaps: int = _expose_field("n_gaps", "Values missing from the fitted cells and samples.")
    redraw_rounds: int = _expose_field("redraw_rounds", "How many times the default method redrew the gaps.")
    choices: Mapping[str, Any] = _expose_field("choices", "The weights and other settings that the fit chose.")
    criterion: str = _expose_field("criterion", "What the scores measure. Higher is better.")
    scores: Mapping[Ranks, float] = _expose_field(
        "scores", "The held-out score of each rank pair that was scored in full."
    )
    score: float = _expose_field("score", "The held-out score of the chosen fit; NaN if nothing was held out.")
    separable_score: float = _expose_field("separable_score", "The held-out score of the separable fit.")
    screen: Array = _expose_field("screen", "Entry [J - 1, K - 1] estimates the score gained over ranks (1, 1).")
    changes: Array = _expose_field("changes", "The relative change of the fit in each iteration.")
    outliers: Array = _expose_field("outliers", "The indices of the samples that were excluded as outliers.")
    held_out_coverage: float = _expose_field(
        "held_out_coverage", "The fraction of held-out values inside their 95% interval, given their neighbors."
    )
    held_out_mean_distance: float = _expose_field(
        "mean_distance", "The mean squared Mahalanobis distance per cell of held-out samples; 1 if calibrated."
    )

    def __init__(self, estimate: Estimate, layout: Layout, config: Config) -> None:
        self._config = config
        self._estimate = estimate
        self._covariance = estimate.covariance
        self._layout = layout

    @property
    def ranks(self) -> Ranks:
        """The tensor train's ranks (J, K)."""
        return self._estimate.train.ranks

    @property
    def n_masked(self) -> int:
        """Cells left out because they have no data."""
        return int(np.isnan(self._estimate.mean).sum()) - self._layout.padding_count

    @property
    def n_constant(self) -> int:
        """Cells that never vary."""
        return int(np.count_nonzero(~self._covariance.support & ~np.isnan(self._estimate.mean)))

    @property
    def n_null(self) -> tuple[int, ...]:
        """For each mode, how many combinations of labels never vary, as the default and separable fits find them."""
        counts = [0, 0, 0]
        if isinstance(self._covariance, DefiniteCovariance):
            counts = [null.shape[1] for null in self._covariance.whitening.null_vectors]
        return tuple(count for count, sizes in zip(counts, self._layout.sizes) if sizes)

    @property
    def n_parameters(self) -> int:
        """How many numbers the estimate stores."""
        arrays = [array for _, term in self._covariance.terms.values() for array in term.get_arrays()]
        if isinstance(self._covariance, DefiniteCovariance) and self._covariance.whitening.cell_scales is not None:
            arrays.append(self._covariance.whitening.cell_scales)
        return sum({id(array): array.size for array in arrays}.values())

    @property
    @limit_blas_threads()
    def variance_shares(self) -> dict[str, float]:
        """Each term's share of a cell's variance, averaged over the cells."""
        total = self._covariance.diagonal
        varies = total != 0
        return {
            name: float(np.sum(variance[varies] / total[varies]) / max(1, varies.sum()))
            for name, variance in self._covariance.compute_term_variances().items()
        }

    @property
    def held_out_distances(self) -> Array:
        """Squared Mahalanobis distances of samples under refits that did not see them, in the samples' order.

        Take a detection threshold from these, since the training samples' own distances are far too low. Only the
        default method has them. Outliers and empty samples are omitted, and a sample with gaps is scaled to all cells.

        Raises
        ------
        ValueError
            If the model was saved or pickled before they were computed.
        """
        distances = self._estimate.report.held_out_distances
        if not distances.is_available:
            raise ValueError(
                "held_out_distances need the samples, and were not computed before this model was saved or pickled. "
                "Read model.diagnostics.held_out_distances before saving, or from model.refit(data)"
            )
        with show_progress(True):
            return distances.get().copy()

    @property
    @limit_blas_threads()
    def spectra(self) -> tuple[Spectrum, Spectrum]:
        """The first and third unfoldings' spectra. For the default method they are those of the whitened samples."""
        left, right, noise_levels = self._estimate.report.spectra.get()
        spectra = []
        for values, rank, level in zip((left, right), self.ranks, noise_levels):
            series = self._layout.wrap_series(values.copy(), Quantity.RATIO, "singular_value", "component")
            spectra.append(Spectrum(series, rank, float(level)))
        return spectra[0], spectra[1]

    @limit_blas_threads()
    def partial_trace(self, modes: Any) -> Any:
        """The estimate with some modes traced out.

        Parameters
        ----------
        modes : sequence of int or str
            Modes counted from 0, or for a labeled model the names of their dims.
        """
        traced_modes = self._layout.get_mode_indices(modes)
        remaining_modes = [mode for mode in range(3) if mode not in traced_modes]
        with show_progress(True):
            return self._layout.wrap_matrix(
                compute_partial_trace(self._covariance, traced_modes, self._config), remaining_modes
            )

    @cached_property
    @limit_blas_threads()
    def effective_dimensions(self) -> tuple[float, float, float]:
        """The paper's r_1, r_2 and r_3: about how many directions of each mode carry variance."""
        with show_progress(True):
            return compute_effective_dimensions(partial(compute_traced_norm, self._covariance, config=self._config))

    @cached_property
    @limit_blas_threads()
    def smallest_eigenvalue(self) -> float:
        """Over the cells that vary; for the default and separable fits, the smallest that is not zero, to 1%."""
        with show_progress(True):
            return compute_smallest_eigenvalue(self._covariance, self._config)

    def _get_comparable(self, model: Any) -> Diagnostics:
        other: Diagnostics = model.diagnostics
        if other._covariance.shape != self._covariance.shape:
            raise ValueError(
                f"the other model has shape {other._covariance.shape}, and this one {self._covariance.shape}"
            )
        return other

    @limit_blas_threads()
    def sin_theta(self, other: Any) -> tuple[float, float]:
        """The sin-theta distances from the spans of U and of V to those of another model, such as the truth."""
        train = self._estimate.train
        other_train = self._get_comparable(other)._estimate.train
        return compute_sin_theta(train.U, other_train.U), compute_sin_theta(train.V, other_train.V)

    @limit_blas_threads()
    def theorem(self, truth: Any = None, delta: float = 0.05, omega: float = GAUSSIAN_OMEGA) -> dict[str, float | bool]:
        """Theorem 2.2's conditions, sample size and bound, term by term.

        Its constants make the bound a rate, not an error bar: see `Model.sampling_error` for one.

        Parameters
        ----------
        truth : Model, optional
            The true covariance. Without it this estimate is used, and the bias terms vanish.
        delta : float
            The probability with which the bound may fail.
        omega : float
            The constant of Assumption 2.1. The default is that of Gaussian data.
        """
        if not self.n_samples:
            raise ValueError("the theorem needs the number of samples: pass n_samples= to fit_covariance")
        if not 0 < delta < 1:
            raise ValueError(f"delta must lie between 0 and 1, got {delta!r}")
        target = self if truth is None else self._get_comparable(truth)
        covariance = target._covariance
        if truth is None or covariance.as_train() or covariance.support.size > _MAX_DENSE_TRUTH_CELLS:
            core = target._estimate.train.W
            tensor = core.reshape(*core.shape[:2], -1).swapaxes(1, 2).copy()
        else:
            tensor = rearrange(covariance.to_dense(), *covariance.shape)
        norm = compute_traced_norm(covariance, (), self._config)
        dimensions = target.effective_dimensions
        return compute_theorem_terms(
            tensor, norm, dimensions, self.ranks, self.n_samples, len(self.changes), delta, omega
        )

    @property
    @limit_blas_threads()
    def warnings(self) -> list[str]:
        """Reasons for care, in plain words."""
        return find_fit_warnings(self._estimate)

    def __repr__(self) -> str:
        lines = {"method": self.method, "ranks": f"{self.ranks} ({self.rank_rule})"}
        lines |= {name: _format_value(value) for name, value in self.choices.items()}
        if self.criterion:
            scores = sorted(self.scores.items(), key=lambda item: -item[1])
            lines["criterion"] = self.criterion
            lines["score"] = _format_value(self.score)
            lines["separable_score"] = _format_value(self.separable_score)
            lines["scores"] = ", ".join(f"{ranks}: {score:.4f}" for ranks, score in scores)
        rows = [f"  {name:<19} {text}" for name, text in lines.items()]
        return "\n".join(["<ttcov_nb.Diagnostics>", *rows, *(f"  ! {warning}" for warning in self.warnings)])
