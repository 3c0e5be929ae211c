"""Dense covariance estimators to compare with. Each is tuned on the last fifth of its training samples."""

from collections.abc import Callable, Iterable
from functools import cache, reduce
from itertools import product

import numpy as np
import scipy.linalg
from metrics import compute_negative_log_likelihood
from sklearn.covariance import ledoit_wolf

import ttcov_nb as tt

BASELINE_NAMES = ("Ledoit-Wolf", "Nonlinear shrinkage", "Separable", "Vecchia", "Hybrid")


def compute_gaspari_cohn(distance: np.ndarray) -> np.ndarray:
    """Return the fifth-order taper of Gaspari and Cohn (1999, equation 4.10), which is zero from ``distance=2``."""
    inner = np.polyval([-1 / 4, 1 / 2, 5 / 8, -5 / 3, 0, 1], distance)
    outer = np.polyval([1 / 12, -1 / 2, 5 / 8, 5 / 3, -5, 4], distance) - 2 / (3 * np.maximum(distance, 1))
    return np.select([distance <= 1, distance < 2], [inner, outer])


def compute_matern(distance: np.ndarray) -> np.ndarray:
    """Return the Matérn correlation of smoothness 3/2, at a ``distance`` in correlation lengths."""
    scaled_distance = np.sqrt(3) * distance
    return (1 + scaled_distance) * np.exp(-scaled_distance)


def create_grid_taper(shape: tuple[int, ...], relative_width: float) -> np.ndarray:
    """Return a product of tapers along the modes of over six labels, of half-width ``relative_width * length``."""
    factors = []
    for length in shape:
        lags = scipy.linalg.toeplitz(np.arange(length))
        factors.append(compute_gaspari_cohn(lags / (relative_width * length)) if length > 6 else np.ones(lags.shape))
    return reduce(np.kron, factors)


def fit_nonlinear_shrinkage(rows: np.ndarray) -> np.ndarray:
    """Return the analytical nonlinear shrinkage estimate of Ledoit and Wolf (2020), with an Epanechnikov kernel."""
    degrees_of_freedom = len(rows) - 1
    cell_count = rows.shape[1]
    concentration = cell_count / degrees_of_freedom
    all_eigenvalues, eigenvectors = np.linalg.eigh(np.cov(rows, rowvar=False))
    eigenvalues = np.maximum(all_eigenvalues[-min(degrees_of_freedom, cell_count) :], 1e-12 * all_eigenvalues[-1])

    # Kernel estimates of the spectral density and of its Hilbert transform.
    sqrt5 = np.sqrt(5)
    bandwidth = degrees_of_freedom ** (-1 / 3)
    local_bandwidths = bandwidth * eigenvalues
    offsets = (eigenvalues[:, None] - eigenvalues) / local_bandwidths
    parabola = 3 / (4 * sqrt5) * (1 - offsets**2 / 5)
    density = np.mean(np.maximum(parabola, 0) / local_bandwidths, axis=1)
    log_ratio = np.log(np.abs((sqrt5 - offsets) / (sqrt5 + offsets)) + 1e-300)
    kernel_transform = (parabola * log_ratio - 0.3 * offsets) / np.pi
    is_distant = np.abs(offsets) >= 1e3  # The formula loses its precision there, so use its asymptote.
    kernel_transform[is_distant] = -1 / (np.pi * offsets[is_distant])
    hilbert = np.mean(kernel_transform / local_bandwidths, axis=1)

    if concentration <= 1:
        scale = np.pi * concentration * eigenvalues
        shrunk = eigenvalues / ((scale * density) ** 2 + (1 - concentration - scale * hilbert) ** 2)
    else:
        log_at_zero = np.log((1 + sqrt5 * bandwidth) / (1 - sqrt5 * bandwidth))
        transform_at_zero = 0.3 / bandwidth**2 + 3 / (4 * sqrt5 * bandwidth) * (1 - 0.2 / bandwidth**2) * log_at_zero
        null_eigenvalue = 1 / ((concentration - 1) * transform_at_zero * np.mean(1 / eigenvalues))
        null_eigenvalues = np.full(cell_count - degrees_of_freedom, null_eigenvalue)
        shrunk = np.concatenate([null_eigenvalues, 1 / (np.pi**2 * eigenvalues * (density**2 + hilbert**2))])
    return (eigenvectors * shrunk) @ eigenvectors.T


def fit_vecchia(rows: np.ndarray, neighbor_count: int, ridge: float) -> np.ndarray:
    """Regress each cell, with a ridge, on the ``neighbor_count`` earlier cells that are most correlated with it."""
    covariance = np.cov(rows, rowvar=False)
    variances = covariance.diagonal()
    std = np.sqrt(np.maximum(variances, 1e-6 * variances.mean()))
    correlation = covariance / np.outer(std, std)
    precision_factor = np.eye(len(std))
    residual_variances = np.ones(len(std))
    for cell in range(1, len(std)):
        neighbors = np.argsort(-np.abs(correlation[cell, :cell]))[:neighbor_count]
        gram = correlation[np.ix_(neighbors, neighbors)]
        cross_correlation = correlation[neighbors, cell]
        inverse = np.linalg.inv(gram + ridge * np.eye(len(neighbors)))
        coefficients = inverse @ cross_correlation
        precision_factor[cell, neighbors] = -coefficients
        residual = correlation[cell, cell] - 2 * coefficients @ cross_correlation + coefficients @ gram @ coefficients
        leverage = np.sum(inverse * gram) / len(rows)
        residual_variances[cell] = max(residual, 1e-8) / max(1 - leverage, 0.05) ** 2  # generalized cross-validation
    root = std[:, None] * scipy.linalg.solve_triangular(precision_factor, np.diag(residual_variances**0.5), lower=True)
    return root @ root.T


def fit_baselines(samples: np.ndarray, is_valid: np.ndarray) -> list[np.ndarray]:
    """Return the estimates of `BASELINE_NAMES` on the flat cells ``is_valid``, where ``samples`` must be complete.

    The hybrid is a convex combination of a Gaspari-Cohn tapered sample covariance and the separable fit.
    """
    shape = samples.shape[1:]
    rows = samples.reshape(len(samples), -1)[:, is_valid]
    std = rows.std(axis=0, ddof=1)
    valid_block = np.ix_(is_valid, is_valid)

    def tune_estimator(estimator: Callable[..., np.ndarray], candidates: Iterable[tuple[float, ...]]) -> np.ndarray:
        """Select the arguments of ``estimator(sample_count, *arguments)`` by likelihood, and fit all the samples."""
        fit_count = len(rows) * 4 // 5
        validation = rows[fit_count:] - rows[:fit_count].mean(axis=0)
        best = min(
            candidates, key=lambda values: compute_negative_log_likelihood(estimator(fit_count, *values), validation)
        )
        return estimator(len(rows), *best)

    @cache
    def fit_separable(sample_count: int, standardize: bool) -> np.ndarray:
        scale = np.maximum(rows[:sample_count].std(axis=0), 0.1 * std) if standardize else np.ones(len(std))
        scaled = np.full((sample_count, is_valid.size), np.nan)
        scaled[:, is_valid] = rows[:sample_count] / scale
        model = tt.fit(scaled.reshape(sample_count, *shape), method="kronecker", progress=False)
        return model.to_dense()[valid_block] * np.outer(scale, scale)

    @cache
    def fit_tapered(sample_count: int, relative_width: float) -> np.ndarray:
        return np.cov(rows[:sample_count], rowvar=False) * create_grid_taper(shape, relative_width)[valid_block]

    def fit_hybrid(sample_count: int, standardize: bool, relative_width: float, weight: float) -> np.ndarray:
        separable = fit_separable(sample_count, standardize)
        return (1 - weight) * separable + weight * fit_tapered(sample_count, relative_width)

    def fit_vecchia_to_prefix(sample_count: int, neighbor_count: int, ridge: float) -> np.ndarray:
        return fit_vecchia(rows[:sample_count], neighbor_count, ridge)

    units = np.outer(std, std)
    hybrid_candidates = product((False, True), (0.12, 0.25, 0.5, 1, np.inf), (0.05, 0.2, 0.4, 0.6, 0.8, 0.95))
    return [
        ledoit_wolf(rows / std)[0] * units,
        fit_nonlinear_shrinkage(rows / std) * units,
        tune_estimator(fit_separable, [(False,), (True,)]),
        tune_estimator(fit_vecchia_to_prefix, product((10, 20, 40, 80), (0.01, 0.1, 1))),
        tune_estimator(fit_hybrid, hybrid_candidates),
    ]
