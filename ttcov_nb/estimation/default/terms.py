"""Fit the default estimator's terms, each positive semidefinite by construction, and combine them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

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
from ...linalg.elementwise import square_magnitude
from ...runtime import Array
from ..estimate import Hyperparameters
from ..preprocessing import TrainingData
from ..separable.flip_flop import compute_shrinkage, has_several_modes, run_flip_flop
from ..separable.scaling import fit_cell_scales, standardize_samples, whiten_samples
from ..separable.spectral import fit_spectral_scales
from .components import Components, compute_principal_rows, fit_components, remove_components
from .residual_train import ResidualTrain, WhitenedSamples, fit_residual_train
from .train_root import compute_train_root
from .variances import clip_variances, compute_clipping_scales


@dataclass(frozen=True, eq=False)
class FittedTerms:
    """The terms that do not depend on the ranks, in standardized units, and what the train term is fitted to."""

    terms: dict[str, Term]
    whitening: Whitening
    components: Components
    whitened: WhitenedSamples  # without the components
    empirical_variance: Array  # of the samples without the components


def _clip_term(term: PositiveTerm, empirical_variance: Array, whitening: Whitening, config: Config) -> Term:
    """Rescale a structured term's cells, so that its variances are within a factor of the empirical term's."""
    target = empirical_variance + 1e-12
    ratio = config.max_term_variance_ratio
    return ScaledTerm(term, compute_clipping_scales(term.diagonal(), target / ratio, target * ratio, whitening))


def fit_terms(training: TrainingData, cell_power: float, n_leading: int, config: Config) -> FittedTerms:
    """Scale the cells, remove the leading principal components, and fit the terms to the remainder."""
    statistics = training.statistics
    scaling = fit_cell_scales(training.separable, training.variance, statistics.count, cell_power)
    standardized = standardize_samples(training.rows, scaling.inverse_scales, config).condense().materialize()

    components = fit_components(standardized, n_leading)
    remainder = remove_components(standardized, components).materialize()
    subset = remainder.take_subset()

    separable = run_flip_flop(subset, scaling, compute_shrinkage(scaling, statistics, config), config.term_rtol, config)
    whitened = WhitenedSamples.from_samples(whiten_samples(remainder, separable), training.informative_fraction)
    spectral_scales = fit_spectral_scales(
        whitened.samples, whitened.estimate_entry_variance(whitened.samples.cell_count)
    )

    roots = tuple(separable.roots)
    rows = separable.project_onto_span(subset.source) / subset.divisor**0.5
    empirical_variance = square_magnitude(rows).sum(axis=0, dtype=float)
    terms: dict[str, Term] = {
        "leading": LowRankTerm(separable.project_onto_span(components.rows)),
        "separable": _clip_term(SeparableTerm(roots), empirical_variance, separable, config),
        "spectral": _clip_term(SeparableTerm(roots, spectral_scales), empirical_variance, separable, config),
        **{f"local_{width}": TaperedTerm(rows, taper_roots) for width, taper_roots in training.tapers.items()},
        "empirical": LowRankTerm(rows),
    }
    if not separable.is_singular:  # A diagonal term would destroy a linear relation among the labels.
        terms["diagonal"] = DiagonalTerm(empirical_variance)
    whitening = replace(separable, spectral_scales=spectral_scales)
    return FittedTerms(terms, whitening, components, whitened, empirical_variance)


def create_train_term(fitted: FittedTerms, residual: ResidualTrain, config: Config) -> Term:
    """``A (I + E)^2 A^H``, where A is the separable root and ``(I + E)^2`` approximates ``I + residual``."""
    root = compute_train_root(residual, config).premultiply(fitted.whitening.roots)
    return _clip_term(SquaredTrainTerm(root.factors), fitted.empirical_variance, fitted.whitening, config)


def _combine_terms(
    fitted: FittedTerms, train_term: Term | None, weights: Mapping[str, float], support: Array
) -> DefiniteCovariance:
    """The weighted sum of the terms that have a positive weight."""
    principal_rows = None
    weighted_terms = {}
    if len(fitted.components.rows):
        weighted_terms["leading"] = WeightedTerm(1.0, fitted.terms["leading"])
    for name, term in (fitted.terms | {"train": train_term}).items():
        if term is None or name == "leading" or not weights.get(name):
            continue
        if isinstance(term, TaperedTerm | LowRankTerm):
            # These terms share the samples. Their principal components replace them, so that a model holds no sample.
            principal_rows = compute_principal_rows(term.rows) if principal_rows is None else principal_rows
            term = replace(term, rows=principal_rows)
        weighted_terms[name] = WeightedTerm(weights[name], term)
    return DefiniteCovariance(weighted_terms, support, fitted.whitening)


def fit_weighted_terms(
    training: TrainingData, hyperparameters: Hyperparameters, config: Config
) -> tuple[DefiniteCovariance, FittedTerms, ResidualTrain | None]:
    """Fit the terms, weight them, and clip the variances of their sum."""
    fitted = fit_terms(training, hyperparameters.cell_power, hyperparameters.n_leading, config)
    uses_train = bool(hyperparameters.weights.get("train"))
    residual = None
    train_term = None
    # At ranks (1, 1), an unused train is the separable fit.
    if has_several_modes(fitted.whitening) and (uses_train or hyperparameters.ranks != (1, 1)):
        tolerance = config.train_tolerance
        residual = fit_residual_train(fitted.whitened, hyperparameters.ranks, hyperparameters.n_iter, tolerance, config)
        if uses_train:
            train_term = create_train_term(fitted, residual, config)
    covariance = _combine_terms(fitted, train_term, hyperparameters.weights, training.statistics.support)
    return clip_variances(covariance, training.variance_bounds), fitted, residual
