"""Reference implementations of the paper's formulas and of Gaussian conditioning, with dense matrices."""

import numpy as np


def compute_relative_error(estimate, truth):
    return np.linalg.norm(np.asarray(estimate) - truth) / np.linalg.norm(truth)


def rearrange(S, p, q, r):
    return S.reshape(p, q, r, p, q, r).transpose(0, 3, 1, 4, 2, 5).reshape(p * p, q * q, r * r)


def unrearrange(Y):
    p, q, r = (round(length**0.5) for length in Y.shape)
    return Y.reshape(p, p, q, q, r, r).transpose(0, 2, 4, 1, 3, 5).reshape(p * q * r, -1)


def unfold(T, mode):
    return T.transpose(mode, (mode + 1) % 3, (mode + 2) % 3).reshape(T.shape[mode], -1)


def multiply_mode(T, M, mode):
    return np.moveaxis(np.tensordot(M, T, (1, mode)), 0, mode)


def compute_partial_trace(S, p, q, r, modes):
    kept_modes = [mode for mode in range(3) if mode not in modes]
    column_axes = [mode if mode in modes else mode + 3 for mode in range(3)]
    output_axes = kept_modes + [mode + 3 for mode in kept_modes]
    size = int(np.prod([(p, q, r)[mode] for mode in kept_modes]))
    return np.einsum(S.reshape(p, q, r, p, q, r), [0, 1, 2, *column_axes], output_axes).reshape(size, size)


def compute_leading_vectors(T, mode, rank):
    """The leading left singular vectors of an unfolding."""
    return np.linalg.svd(unfold(T, mode), full_matrices=False)[0][:, :rank]


def project_outer_modes(Y, U, V):
    return multiply_mode(multiply_mode(Y, U @ U.conj().T, 0), V @ V.conj().T, 2)


def hardtth(Y, ranks, n_iter=10):
    J, K = ranks
    U = compute_leading_vectors(Y, 0, J)
    V = compute_leading_vectors(multiply_mode(Y, U.conj().T, 0), 2, K)
    for _ in range(n_iter):
        U = compute_leading_vectors(multiply_mode(Y, V.conj().T, 2), 0, J)
        V = compute_leading_vectors(multiply_mode(Y, U.conj().T, 0), 2, K)
    return project_outer_modes(Y, U, V)


def tt_hosvd(Y, ranks):
    return project_outer_modes(Y, compute_leading_vectors(Y, 0, ranks[0]), compute_leading_vectors(Y, 2, ranks[1]))


def tucker(Y, ranks, n_iter):
    J, K = ranks
    U = compute_leading_vectors(Y, 0, J)
    M = compute_leading_vectors(Y, 1, J * K)
    V = compute_leading_vectors(Y, 2, K)
    for _ in range(n_iter):
        U = compute_leading_vectors(multiply_mode(multiply_mode(Y, M.conj().T, 1), V.conj().T, 2), 0, J)
        M = compute_leading_vectors(multiply_mode(multiply_mode(Y, U.conj().T, 0), V.conj().T, 2), 1, J * K)
        V = compute_leading_vectors(multiply_mode(multiply_mode(Y, U.conj().T, 0), M.conj().T, 1), 2, K)
    return multiply_mode(project_outer_modes(Y, U, V), M @ M.conj().T, 1)


def prls(Y, penalties):
    for mode, penalty in zip((0, 2), penalties):
        moved = np.moveaxis(Y, mode, 0)
        U, singular_values, Vt = np.linalg.svd(moved.reshape(len(moved), -1), full_matrices=False)
        thresholded = (U * np.maximum(singular_values - penalty / 2, 0)) @ Vt
        Y = np.moveaxis(thresholded.reshape(moved.shape), 0, mode)
    return Y


def run_flip_flop(X, divisor):
    factors = [np.eye(length) for length in X.shape[1:]]
    for _ in range(300):
        for mode in range(3):
            Z = X
            for other in {0, 1, 2} - {mode}:
                Z = multiply_mode(Z, np.linalg.inv(np.linalg.cholesky(factors[other])), other + 1)
            Z = np.moveaxis(Z, mode + 1, 0).reshape(X.shape[mode + 1], -1)
            factors[mode] = Z @ Z.conj().T / (Z.shape[1] / len(X) * divisor)
    return np.kron(np.kron(factors[0], factors[1]), factors[2])


def compute_sample_covariance(X):
    return np.atleast_2d(np.cov(X.reshape(len(X), -1), rowvar=False))


def compute_coverage(C, deviations):
    """The fraction of the values of centered samples inside their 95% interval, given the rest of their sample."""
    precision = np.linalg.inv(C)
    z_scores = deviations.reshape(len(deviations), -1) @ precision / np.sqrt(precision.diagonal())
    return np.mean(np.abs(z_scores) < 1.96)


def compute_dense_train(U, W, V):
    return sum(np.kron(np.kron(U[j], W[j, k]), V[k]) for j in range(len(U)) for k in range(len(V)))


def krige(C, mean, x, noise=0.0):
    """The conditional mean and standard deviation of one flat sample, which keeps its observed values."""
    is_gap = np.isnan(x)
    analysis, covariance = condition(C, mean, np.eye(len(x))[~is_gap], x[~is_gap], noise)
    std = np.where(is_gap | (noise > 0), np.sqrt(np.abs(covariance.diagonal())), 0.0)
    return np.where(is_gap, analysis, x), std


def condition(C, mean, H, y, noise):
    """The posterior mean and covariance, given ``y = H @ x + error``."""
    gain = C @ H.conj().T @ np.linalg.inv(H @ C @ H.conj().T + np.diag(np.broadcast_to(noise, len(y))))
    return mean + gain @ (y - H @ mean), C - gain @ H @ C


def reconstruct_tensor(factors):
    return np.einsum("aj,jbk,ck->abc", *factors)
