"""Find the climatology or trend that was removed from the samples before the fit.

Anomalies are the residuals of a regression over the samples. They have fewer degrees of freedom than their number, and
a held-out anomaly is a linear combination of the others. Knowing the regressors, a fold repeats the regression on its
training samples alone, which makes its held-out samples independent again.
"""

from math import ceil

import numpy as np
import scipy.linalg
from scipy.sparse import csr_array

from ...config import Config
from ...data.statistics import SampleMetadata
from ...linalg.dense import compute_gram, compute_left_svd
from ...runtime import Array
from ..data_warnings import compute_autocovariance
from ..measurement import MeasuredSamples

NO_REGRESSORS = np.zeros((0, 0))

_RANK_RTOL = 1e-4
_GAP_FILLING_ROUNDS = 10


def form_indicators(codes: Array) -> Array:
    return (codes[:, None] == np.unique(codes)).astype(float)


def _read_series(measured: MeasuredSamples, series_count: int) -> Array:
    """Real columns of unit norm: the series of evenly spaced cells, centered if the fit is, with zeros at gaps."""
    metadata = measured.statistics.metadata
    support = np.flatnonzero(measured.statistics.support)
    cells = support[np.linspace(0, len(support) - 1, min(series_count, len(support))).astype(int)]
    values = measured.samples.measure_rows(lambda block: block.reshape(len(block), -1)[:, cells])
    is_observed = ~np.isnan(values)
    values = np.nan_to_num(values)
    if metadata.center:  # These means are unweighted, as a climatology's are.
        classes = metadata.classes[measured.samples.sample_indices]
        membership = csr_array((np.ones(len(classes)), (classes, np.arange(len(classes)))))
        values = values - (membership @ values / np.maximum(membership @ is_observed, 1))[classes]
    series = np.ascontiguousarray(values * is_observed).view(float)
    norms = np.linalg.norm(series, axis=0)
    return series[:, norms > 0] / norms[norms > 0]


def _find_null_regressors(series: Array, config: Config) -> Array:
    """The null space of the samples' Gram matrix, if it looks like that of a regression.

    Duplicated or interpolated samples, and data of low rank, have a null space too. But only a regression's hat matrix
    has off-diagonal entries that are skewed to the positive side, since it averages similar samples.
    """
    sample_count = len(series)
    eigenvalues, eigenvectors = np.linalg.eigh(compute_gram(series))
    smallest = np.maximum(eigenvalues[: sample_count // 2 + 3], 1e-10 * eigenvalues.mean())
    gap_indices = np.flatnonzero(smallest[1:] > config.min_gram_gap * smallest[:-1])
    null_vectors = eigenvectors[:, : gap_indices.max(initial=-1) + 1]
    hat_entries = (null_vectors @ null_vectors.T)[np.triu_indices(sample_count, 1)]
    is_regression = np.mean(hat_entries**3) > config.min_hat_skewness * np.mean(hat_entries**2) ** 1.5
    return null_vectors if is_regression else null_vectors[:, :0]


def _compute_phase_ratios(series: Array, periods: Array) -> Array:
    """For each period, the variance of the series' phase means over the least of 1 and the adjacent periods'."""
    autocovariance = compute_autocovariance(series)
    extended = np.append(periods, periods[-1] + 1)
    lag_sums = np.array([autocovariance[period::period].sum() for period in extended])
    # The sum of squares of the phase sums, over its expectation for independent centered samples.
    variances = np.maximum(1 + 2 * lag_sums / autocovariance[0], 1e-12) / (1 - 1 / extended)
    previous_variances = np.append(variances[1], variances[:-2])
    return variances[:-1] / np.minimum(np.minimum(previous_variances, variances[1:]), 1)


def _find_periodic_regressors(series: Array, sample_indices: Array, observed_fraction: float, config: Config) -> Array:
    """The phase indicators of a period whose phase means all but vanish.

    This finds a climatology that leaves no exact null space: if cells are fewer than samples, if gaps were made later,
    or if the samples are part of a longer record of anomalies.
    """
    # Dropped samples become rows of zeros, so that the others keep their phases.
    times = sample_indices - sample_indices[0]
    sample_count = times[-1] + 1
    observed_fraction *= len(sample_indices) / sample_count
    selected = series[:, :: ceil(series.shape[1] / config.min_series_count)]
    series = np.zeros((sample_count, selected.shape[1]))
    series[times] = selected
    periods = np.arange(2, sample_count // 2 + 1)
    # Clipping the spectrum keeps a strong cycle from dominating the test.
    vectors, singular_values = compute_left_svd(series)
    nonzero_values = singular_values[singular_values > _RANK_RTOL * singular_values[0]]
    clipped = np.minimum(singular_values, np.quantile(nonzero_values, config.spectrum_clipping_quantile))
    effective_series_count = np.sum(clipped**2) ** 2 / np.sum(clipped**4)
    ratios = np.clip(_compute_phase_ratios(vectors * clipped, periods), config.min_phase_ratio, 1)
    # The root of the likelihood ratio statistic for a variance.
    z_scores = np.sqrt((periods - 1) * effective_series_count * (ratios - 1 - np.log(ratios)))
    best = z_scores.argmax()

    # With the correlation -c between each two of a phase's m + 1 samples, the other m explain m c^2 / (1 - (m - 1) c).
    other_count = sample_count / periods[best] - 1
    deficit = np.clip((1 - _compute_phase_ratios(series, periods)[best]) / observed_fraction, 0, 1)
    correlation = deficit / other_count
    explained_fraction = other_count * correlation**2 / (1 - (other_count - 1) * correlation)

    # Differences at the period correlate by -1/2 at that lag alone, and anomalies equally at all its multiples.
    distant_lags = np.arange(2 * periods[best], sample_count, periods[best])
    autocovariance = compute_autocovariance(series)
    if len(distant_lags):
        distant_sum = autocovariance[distant_lags].sum() / autocovariance[0] * sample_count / observed_fraction
        is_equicorrelated = -distant_sum / np.sum(sample_count - distant_lags) > correlation / 2
    else:
        is_equicorrelated = correlation > config.min_pair_correlation
    is_significant = z_scores[best] > config.climatology_z_score
    if is_significant and is_equicorrelated and explained_fraction > config.max_explained_fraction:
        return form_indicators(times % periods[best])
    return np.zeros((len(sample_indices), 0))


def _count_removed_dof(basis: Array, is_observed: Array, classes: Array, center: bool) -> float:
    """About how many degrees of freedom the ``basis`` removes from a typical series, beyond its own class means.

    A regressor that is constant wherever a cell is observed, as its period of record is, removes none.
    """
    total = np.sum(basis**2, axis=1) @ is_observed.sum(axis=1)
    explained = 0.0
    for code in np.unique(classes) if center else ():
        members = is_observed[classes == code]
        explained += np.sum((basis[classes == code].T @ members) ** 2 / np.maximum(members.sum(axis=0), 1))
    return float(basis.shape[1] * (1 - explained / total))


def find_regressors(measured: MeasuredSamples, config: Config) -> Array:
    """Orthonormal columns that span the removed regressors and the class means, with a row for each sample index.

    There are no columns unless something beyond the class means was removed.
    """
    samples = measured.samples
    statistics = measured.statistics
    sample_count = len(samples)
    is_examined = (
        sample_count >= config.min_outlier_samples and np.ptp(samples.sample_indices) < config.max_regression_samples
    )
    if not is_examined or not statistics.support.any():
        return NO_REGRESSORS
    uses_gram = sample_count <= min(config.max_gram_samples, statistics.support.sum() / 1.5)
    series = _read_series(
        measured, max(config.min_series_count, 4 * sample_count) if uses_gram else config.min_series_count
    )
    if not series.size:
        return NO_REGRESSORS

    candidates = [_find_null_regressors(series, config)] if uses_gram else []
    candidates.append(_find_periodic_regressors(series, samples.sample_indices, statistics.observed_fraction, config))
    regressors = max(candidates, key=lambda columns: columns.shape[1])
    if not regressors.size:
        return NO_REGRESSORS
    classes = statistics.metadata.classes[samples.sample_indices]
    if statistics.metadata.center:
        indicators = form_indicators(classes)
        regressors = np.hstack([regressors, indicators / np.linalg.norm(indicators, axis=0)])
    basis = scipy.linalg.orth(regressors, _RANK_RTOL)
    removed_dof = _count_removed_dof(basis, series != 0, classes, statistics.metadata.center)
    is_informative = removed_dof > 0.5 and basis.shape[1] <= sample_count - config.min_training_samples
    if not is_informative:
        return NO_REGRESSORS
    table = np.tile(basis.mean(axis=0), (len(statistics.metadata.classes), 1))  # A dropped sample has the mean alone.
    table[samples.sample_indices] = basis
    return table


def compute_dof_ratio(regressors: Array, sample_indices: Array, metadata: SampleMetadata) -> float:
    """The fraction of these samples' degrees of freedom that the ``regressors`` leave."""
    if not regressors.size:
        return 1.0
    rank = np.linalg.matrix_rank(regressors[sample_indices], rtol=_RANK_RTOL)
    mean_count = metadata.center * len(np.unique(metadata.classes[sample_indices]))
    return max(len(sample_indices) - rank, 1) / (len(sample_indices) - mean_count)


def repeat_regression(deviations: Array, regressors: Array, is_test: Array) -> Array:
    """The residuals of centered samples from a regression on the training samples alone.

    ``regressors`` has a row for each sample. Held-out residuals are scaled to the variance of the original samples.
    """
    flat = deviations.reshape(len(deviations), -1)
    prediction = regressors @ np.linalg.pinv(regressors[~is_test], rtol=_RANK_RTOL)  # from the training samples
    training = np.nan_to_num(flat[~is_test])
    is_gap = np.isnan(flat[~is_test])
    for _ in range(_GAP_FILLING_ROUNDS if is_gap.any() else 0):
        training = np.where(is_gap, prediction[~is_test] @ training, training)
    residuals = flat - prediction @ training

    # A held-out residual is a @ (I - H) @ z, for independent samples z and the hat matrix H.
    test_prediction = prediction[is_test]
    leverage_part = regressors[is_test] - test_prediction @ regressors[~is_test]
    variances = 1 + np.sum(test_prediction**2, axis=1) - np.sum(leverage_part**2, axis=1)
    residuals[is_test] *= np.where(variances > _RANK_RTOL, variances, np.nan)[:, None] ** -0.5
    return residuals.reshape(deviations.shape)
