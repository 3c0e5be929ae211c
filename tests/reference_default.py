"""The default estimator of docs/method.md with dense matrices, for complete real samples and given hyperparameters."""

from functools import reduce

import numpy as np
import reference
from scipy.linalg import expm, sqrtm
from scipy.optimize import brentq
from scipy.sparse.csgraph import laplacian, minimum_spanning_tree
from scipy.stats import chi2

OTHER_AXES = [(1, 2), (0, 2), (0, 1)]
TAPER_WIDTHS = {"narrow": 0.1, "medium": 0.3, "wide": 0.62}


def form_kronecker_product(matrices):
    return reduce(np.kron, matrices)


def compute_cell_scales(variance, sample_count, power):
    """Standard deviations between each cell's own and a product of one scale a label."""
    product = np.ones(variance.shape)
    for axes in OTHER_AXES * 30:
        product = product * (variance / product).mean(axes, keepdims=True)
    log_ratios = np.log(variance / product) * (1 - 1 / sample_count)
    return np.sqrt(product * np.exp(log_ratios - (1 - power) * 2 * np.tanh(log_ratios / 2)))


def fit_separable_root(X, divisor):
    """The Kronecker product of each mode's scaled eigenvectors, in the maximum-likelihood separable fit."""
    covariances = [np.eye(length) for length in X.shape[1:]]
    for mode in [0, 1, 2] * 20:
        whitened = X
        for other in {0, 1, 2} - {mode}:
            inverse_root = np.linalg.inv(np.linalg.cholesky(covariances[other]))
            whitened = reference.multiply_mode(whitened, inverse_root, other + 1)
        fibers = np.moveaxis(whitened, mode + 1, 0).reshape(len(covariances[mode]), -1)
        covariances[mode] = fibers @ fibers.T / (divisor * X[0].size / len(fibers))
    eigenpairs = map(np.linalg.eigh, covariances)
    return form_kronecker_product([vectors * np.sqrt(values) for values, vectors in eigenpairs])


def estimate_entry_variance(whitened_covariance, fit, divisor):
    """The sampling variance of one entry, from the residual about ``fit``. It is at least ``1 / divisor``."""
    cell_count = len(whitened_covariance)
    squared_residual = np.sum(whitened_covariance**2) - np.sum(fit**2)
    return max(1 / divisor, squared_residual / (cell_count * (cell_count + 1)))


def smooth_variances(variances, entry_variance):
    """A truncated HOSVD of the log variances, rescaled so that each label's mean ratio is 1."""
    log_variances = np.log(variances) - np.log(variances).mean()
    projected = log_variances
    for mode in range(3):
        unfolding = reference.unfold(log_variances, mode)
        vectors, singular_values, _ = np.linalg.svd(unfolding, full_matrices=False)
        noise_level = (2 * entry_variance) ** 0.5 * np.sqrt(unfolding.shape).sum()
        basis = vectors[:, singular_values > noise_level]
        projected = reference.multiply_mode(projected, basis @ basis.T, mode)
    smoothed = np.exp(projected)
    for axes in OTHER_AXES:
        smoothed *= (variances / smoothed).mean(axes, keepdims=True)
    return smoothed


def compute_pinned_basis(unfolding, rank):
    """The normalized identity, and then the leading left singular vectors orthogonal to it."""
    identity = np.eye(round(len(unfolding) ** 0.5)).ravel() / len(unfolding) ** 0.25
    vectors = np.linalg.svd(unfolding - np.outer(identity, identity @ unfolding), full_matrices=False)[0]
    return np.column_stack([identity, vectors[:, : rank - 1]])


def fit_train_root(whitened_covariance, shape, ranks, divisor):
    """``I + E``, where ``2 E + E^2`` equals the shrunk HardTTh residual, in the span of its outer factors."""
    p, q, r = shape
    identity = np.eye(len(whitened_covariance))
    Y = reference.rearrange(whitened_covariance, *shape)
    U = compute_pinned_basis(reference.unfold(Y, 0), ranks[0])
    for _ in range(20):
        V = compute_pinned_basis(reference.unfold(reference.multiply_mode(Y, U.T, 0), 2), ranks[1])
        U = compute_pinned_basis(reference.unfold(reference.multiply_mode(Y, V.T, 2), 0), ranks[0])
    entry_variance = estimate_entry_variance(whitened_covariance, reference.project_outer_modes(Y, U, V), divisor)

    core = np.einsum("aj,abc,ck->jbk", U, reference.rearrange(whitened_covariance - identity, *shape), V)
    energy = np.sum(core**2, axis=1)
    freedom = np.full(ranks, q * q + q, float)
    freedom[1:] += (p * p + p) * (energy / energy.sum(axis=1, keepdims=True))[1:]
    freedom[:, 1:] += (r * r + r) * (energy / energy.sum(axis=0))[:, 1:]
    core *= np.maximum(0, 1 - entry_variance * freedom / energy)[:, None]
    residual = reference.unrearrange(np.einsum("aj,jbk,ck->abc", U, core, V))

    # Where R is small, the widened outer factors leave the exact root. Otherwise the fit's own span limits it.
    if np.linalg.eigvalsh(identity + residual)[0] > 0:
        return sqrtm(identity + residual)
    E = np.zeros_like(residual)
    for _ in range(30):
        square = reference.unrearrange(reference.project_outer_modes(reference.rearrange(E @ E, *shape), U, V))
        E += (residual - 2 * E - square) / 4
    return identity + E


def compute_taper(X, mode, width):
    """The heat kernel of mean entry ``width``, on the 2-nearest-neighbor graph joined with a spanning tree."""
    length = X.shape[mode + 1]
    if length <= 6:
        return np.ones((length, length))
    correlations = np.corrcoef(np.moveaxis(X, mode + 1, 0).reshape(length, -1))
    distances = 2 - np.abs(correlations) + 9 * np.eye(length)
    adjacency = minimum_spanning_tree(distances).toarray() > 0
    adjacency[np.arange(length)[:, None], np.argsort(distances)[:, :2]] = True
    L = laplacian((adjacency | adjacency.T).astype(float))
    target_trace = min(1 / width, length / 2)
    diffusion_time = brentq(lambda time: np.trace(expm(-time * L)) - target_trace, 1e-3, 1e4)
    heat = expm(-diffusion_time * L)
    return heat / np.sqrt(np.outer(heat.diagonal(), heat.diagonal()))


def clip_variances(C, lower, upper):
    """Rescale the cells of C, so that its diagonal lies in [lower, upper]."""
    scales = np.sqrt(np.clip(C.diagonal(), lower, upper) / C.diagonal())
    return C * np.outer(scales, scales)


def fit_terms(X, cell_power, n_leading, ranks):
    """Every term by name, in data units."""
    X = X - X.mean(axis=0)
    divisor = len(X) - 1
    shape = X.shape[1:]
    scales = compute_cell_scales(X.var(axis=0, ddof=1), len(X), cell_power)
    rows = (X / scales).reshape(len(X), -1)
    left, singular_values, right = np.linalg.svd(rows, full_matrices=False)
    leading = left[:, :n_leading] * singular_values[:n_leading] @ right[:n_leading]
    remainder = rows - leading
    S = remainder.T @ remainder / divisor

    A = fit_separable_root(remainder.reshape(X.shape), divisor)
    whitened_covariance = np.linalg.solve(A, np.linalg.solve(A, S).T)
    entry_variance = estimate_entry_variance(whitened_covariance, np.eye(len(S)), divisor)
    whitened_variances = (divisor * whitened_covariance.diagonal().reshape(shape) + 1) / (divisor + 1)
    train_root = A @ fit_train_root(whitened_covariance, shape, ranks, divisor)
    structured_terms = {
        "separable": A @ A.T,
        "spectral": A * smooth_variances(whitened_variances, entry_variance).ravel() @ A.T,
        "train": train_root @ train_root.T,
    }

    terms = {"leading": leading.T @ leading / divisor, "empirical": S, "diagonal": np.diag(S.diagonal())}
    for name, term in structured_terms.items():
        terms[name] = clip_variances(term, S.diagonal() / 1.5, S.diagonal() * 1.5)
    for name, width in TAPER_WIDTHS.items():
        tapers = [compute_taper(X / X.std(axis=0), mode, width) for mode in range(3)]
        terms[f"local_{name}"] = S * form_kronecker_product(tapers)
    return {name: term * np.outer(scales, scales) for name, term in terms.items()}


def match_large_scales(C, X, weights):
    """The covariance in which the indices ``weights @ x`` have the samples' covariance, shrunk to C's."""
    indices = (X - X.mean(axis=0)).reshape(len(X), -1) @ weights.T
    model_block = weights @ C @ weights.T
    regression = np.linalg.solve(model_block, weights @ C)
    return C + regression.T @ ((indices.T @ indices + model_block) / len(X) - model_block) @ regression


def estimate_covariance(X, choices, ranks, index_weights):
    """The weighted sum, matched to the indices, with each variance clipped to its 99% chi-squared interval."""
    terms = fit_terms(X, choices["cell_power"], choices["n_leading"], ranks)
    C = sum(choices.get(f"{name}_weight", 0) * term for name, term in terms.items())
    freedom = len(X) - 1
    lower, upper = np.outer(freedom / chi2.ppf([0.995, 0.005], freedom), X.var(axis=0, ddof=1))
    return clip_variances(match_large_scales(clip_variances(C, lower, upper), X, index_weights), lower, upper)
