"""Fit the default estimator's terms, each positive semidefinite by construction, and combine them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ...config import Config
from ...covariance.covariance import DefiniteCovariance, WeightedTerm
from ...covariance.terms import (
    DiagonalTerm,
    LowRankTerm,
    PositiveTerm,
    ScaledTerm,
    SeparableTerm,
    SquaredTrainTerm,
    TaperedTerm,
    Term,
)
from ...covariance.whitening import Whitening
from ...data.samples import Samples
from ...linalg.elementwise import square_magnitude
from ...runtime import Array
from ..estimate import Hyperparameters
from ..separable.flip_flop import compute_shrinkage, has_several_modes, run_flip_flop
from ..separable.scaling import fit_cell_scales, standardize_samples, whiten_samples
from ..separable.spectral import fit_spectral_scales
from .components import Components, compute_principal_rows, fit_components, remove_components
from .residual_train import ResidualTrain, WhitenedSamples, fit_residual_train
from .train_root import compute_train_root
from .training import TrainingData

KRONECKER_TERM = "kronecker"  # the separable fit of the preprocessing, which is used alone or not at all
STRUCTURED_TERMS = (KRONECKER_TERM, "separable", "spectral", "train")


@dataclass(frozen=True, eq=False)
class FittedTerms:
    """The terms that do not depend on the ranks, in standardized units, and what the train term is fitted to."""

    terms: dict[str, Term]
    whitening: Whitening
    components: Components
    whitened: WhitenedSamples  # without the components
    empirical_variance: Array  # of the samples without the components


def compute_clipping_scales(variance: Array, lower: Array, upper: Array, whitening: Whitening) -> Array:
    """The cell scales that clip ``variance`` to [lower, upper]. Labels in a linear relation share their scale."""
    varies = (variance > 0) & (upper > 0)
    ratios = np.divide(np.clip(variance, lower, upper), variance, out=np.ones(variance.shape), where=varies)
    return np.exp(whitening.average_related_labels(np.log(ratios), varies) / 2)


def clip_variances(covariance: DefiniteCovariance, bounds: Array) -> DefiniteCovariance:
    """Rescale each cell whose variance lies outside its ``bounds``, which keeps the matrix positive definite."""
    lower, upper = bounds
    return covariance.rescale(compute_clipping_scales(covariance.diagonal, lower, upper, covariance.whitening))


def _clip_term(term: PositiveTerm, empirical_variance: Array, whitening: Whitening, config: Config) -> Term:
    """Rescale a structured term's cells, so that its variances are within a factor of the empirical term's."""
    target = empirical_variance + 1e-12
    ratio = config.max_term_variance_ratio
    return ScaledTerm(term, compute_clipping_scales(term.diagonal(), target / ratio, target * ratio, whitening))


def _fit_sample_terms(
    remainder: Samples, components: Components, training: TrainingData, whitening: Whitening
) -> dict[str, Term]:
    """The terms that are made of the samples themselves."""
    subset = remainder.take_subset()
    rows = whitening.project_onto_span(subset.source) / subset.divisor**0.5
    terms: dict[str, Term] = {
        "leading": LowRankTerm(whitening.project_onto_span(components.rows)),
        **{f"local_{width}": TaperedTerm(rows, taper_roots) for width, taper_roots in training.tapers.items()},
        "empirical": LowRankTerm(rows),
    }
    if not whitening.is_singular:  # A diagonal term would destroy a linear relation among the labels.
        terms["diagonal"] = DiagonalTerm(square_magnitude(rows).sum(axis=0, dtype=float))
    return terms


def _split_components(rows: Samples, scaling: Whitening, n_leading: int, config: Config) -> tuple[Components, Samples]:
    """The leading principal components of the standardized rows, and what remains of those rows."""
    standardized = standardize_samples(rows, scaling.inverse_scales, config).condense().materialize()
    components = fit_components(standardized, n_leading)
    return components, remove_components(standardized, components).materialize()


def fit_terms(training: TrainingData, rows: Samples, cell_power: float, n_leading: int) -> FittedTerms:
    """Scale the cells of the ``rows``, remove the leading principal components, and fit the terms to the remainder."""
    config = training.config
    scaling = fit_cell_scales(training.separable, training.row_variance, training.statistics.count, cell_power)
    components, remainder = _split_components(rows, scaling, n_leading, config)

    shrinkage = compute_shrinkage(scaling, training.statistics, config)
    separable = run_flip_flop(
        remainder.take_subset(), scaling, shrinkage, config.mode_neighbor_count, config.term_rtol, config
    )
    whitened = WhitenedSamples.from_samples(whiten_samples(remainder, separable))
    entry_variance = whitened.estimate_entry_variance(whitened.samples.cell_count)
    spectral_scales = fit_spectral_scales(whitened.samples, entry_variance)

    terms = _fit_sample_terms(remainder, components, training, separable)
    empirical_variance = terms["empirical"].diagonal()
    roots = tuple(separable.roots)
    terms["separable"] = _clip_term(SeparableTerm(roots), empirical_variance, separable, config)
    terms["spectral"] = _clip_term(SeparableTerm(roots, spectral_scales), empirical_variance, separable, config)
    whitening = replace(separable, spectral_scales=spectral_scales)
    return FittedTerms(terms, whitening, components, whitened, empirical_variance)


def create_train_term(fitted: FittedTerms, residual: ResidualTrain, config: Config) -> Term:
    """``A (I + E)^2 A^H``, where A is the separable root and ``(I + E)^2`` approximates ``I + residual``."""
    root = compute_train_root(residual, config).premultiply(fitted.whitening.roots)
    return _clip_term(SquaredTrainTerm(root.factors), fitted.empirical_variance, fitted.whitening, config)


def _weight_terms(terms: Mapping[str, Term], hyperparameters: Hyperparameters) -> dict[str, WeightedTerm]:
    """The terms that have a positive weight."""
    leading = terms["leading"]
    weights = {**hyperparameters.weights, "leading": float(isinstance(leading, LowRankTerm) and len(leading.rows) > 0)}
    return {name: WeightedTerm(weights[name], term) for name, term in terms.items() if weights.get(name)}


def fit_weighted_terms(
    training: TrainingData, rows: Samples, hyperparameters: Hyperparameters
) -> tuple[DefiniteCovariance, ResidualTrain | None]:
    """Fit the terms to the ``rows``, weight them, and clip the variances of their sum."""
    config = training.config
    support = training.statistics.support
    if KRONECKER_TERM in hyperparameters.weights:
        separable = DefiniteCovariance.from_whitening(training.separable, support, KRONECKER_TERM)
        return clip_variances(separable, training.variance_bounds), None

    fitted = fit_terms(training, rows, hyperparameters.cell_power, hyperparameters.n_leading)
    terms = dict(fitted.terms)
    uses_train = bool(hyperparameters.weights.get("train"))
    residual = None
    # At ranks (1, 1), an unused train is the separable fit.
    if has_several_modes(fitted.whitening) and (uses_train or hyperparameters.ranks != (1, 1)):
        tolerance = config.train_tolerance
        residual = fit_residual_train(fitted.whitened, hyperparameters.ranks, hyperparameters.n_iter, tolerance, config)
        if uses_train:
            terms["train"] = create_train_term(fitted, residual, config)
    covariance = DefiniteCovariance(_weight_terms(terms, hyperparameters), support, fitted.whitening)
    return clip_variances(covariance, training.variance_bounds), residual


def refit_sample_terms(
    training: TrainingData, rows: Samples, hyperparameters: Hyperparameters, whitening: Whitening
) -> dict[str, WeightedTerm]:
    """The weighted terms that are made of samples, for other ``rows`` in the units of a fit's ``whitening``."""
    components, remainder = _split_components(rows, whitening, hyperparameters.n_leading, training.config)
    return _weight_terms(_fit_sample_terms(remainder, components, training, whitening), hyperparameters)


def replace_rows_with_components(covariance: DefiniteCovariance) -> DefiniteCovariance:
    """Replace the samples that several terms share by their principal components, so that no file holds one."""
    terms = dict(covariance.terms)
    principal_rows = None
    for name, (weight, term) in covariance.terms.items():
        if name != "leading" and isinstance(term, TaperedTerm | LowRankTerm):
            principal_rows = compute_principal_rows(term.rows) if principal_rows is None else principal_rows
            terms[name] = WeightedTerm(weight, replace(term, rows=principal_rows))
    return replace(covariance, terms=terms)
