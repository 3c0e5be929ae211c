"""Measures of accuracy, computed without the library."""

import numpy as np
import scipy.linalg

NORMAL_QUANTILE_975 = 1.96


def compute_relative_error(estimate: np.ndarray, truth: np.ndarray) -> float:
    """Return the relative error in the Frobenius norm."""
    return float(np.linalg.norm(estimate - truth) / np.linalg.norm(truth))


def compute_negative_log_likelihood(covariance: np.ndarray, anomalies: np.ndarray) -> float:
    """Return the mean of ``(x' inv(C) x + logdet(C)) / (2 d)`` over the rows x of ``anomalies``, which have d cells.

    That is the Gaussian negative log-likelihood per cell, less its constant. It is infinite for a singular C.
    """
    try:
        factor = scipy.linalg.cholesky(covariance, lower=True, check_finite=False)
    except np.linalg.LinAlgError:
        return np.inf
    whitened = scipy.linalg.solve_triangular(factor, anomalies.T, lower=True, check_finite=False)
    return float(np.mean(whitened**2) / 2 + np.log(factor.diagonal()).mean())


def compute_kriging_error(covariance: np.ndarray, anomalies: np.ndarray, observation_count: int, noise: float) -> float:
    """Return the RMS error at the unobserved cells, over five random sets of ``observation_count`` observed cells.

    ``noise`` is the standard deviation of the error that is added to each observation.
    """
    rng = np.random.default_rng(0)
    mean_squares = []
    for _ in range(5):
        is_observed = rng.permutation(len(covariance)) < observation_count
        observations = anomalies[:, is_observed] + rng.normal(0, noise, (len(anomalies), observation_count))
        observed_covariance = covariance[np.ix_(is_observed, is_observed)] + noise**2 * np.eye(observation_count)
        coefficients = np.linalg.solve(observed_covariance, observations.T).T
        errors = coefficients @ covariance[is_observed] - anomalies
        mean_squares.append(np.mean(errors[:, ~is_observed] ** 2))
    return float(np.sqrt(np.mean(mean_squares)))


def find_scored_gaps(cloudy: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the mask of the gaps that have a true value, in cells that are observed at least once."""
    return np.isnan(cloudy) & np.isfinite(truth) & np.isfinite(cloudy).any(axis=0)


def compute_gap_error(filled: np.ndarray, cloudy: np.ndarray, truth: np.ndarray) -> float:
    """Return the RMS error over `find_scored_gaps`. It is NaN if one of them was left unfilled."""
    errors = (filled - truth)[find_scored_gaps(cloudy, truth)]
    return float(np.sqrt(np.mean(errors**2)))


def compute_coverage(errors: np.ndarray, std: np.ndarray) -> float:
    """Return the fraction of ``errors`` inside their 95% intervals."""
    return float(np.mean(np.abs(errors) < NORMAL_QUANTILE_975 * std))
