"""Reproduce the paper's Tables 2, 3, 5, 6, 7 and 8, with its repeat counts, and its Figures 1 and 2."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize
from metrics import compute_relative_error
from reporting import create_parser, print_header, print_row, report_failure, run_sections

import ttcov_nb as tt
from ttcov_nb.kernels import rearrange, unfold, unrearrange

type Penalty = tuple[float, float]

SHAPE = (10, 10, 10)
RANKS = (7, 9)
METHODS = ("tt_hosvd", "hardtth", "tucker", "tucker_hooi", "prls")
METHOD_COLUMNS = tuple(f'`"{method}"`' for method in METHODS)

# The published means and standard deviations: of the raw input's error, and then of each of METHODS.
PUBLISHED_COVARIANCE_ERRORS = {
    500: ((1.22, 0.02), (0.269, 0.008), (0.238, 0.013), (0.252, 0.007), (0.240, 0.013), (0.238, 0.017)),
    2000: ((0.611, 0.009), (0.154, 0.006), (0.082, 0.005), (0.150, 0.005), (0.082, 0.005), (0.216, 0.012)),
    4000: ((0.430, 0.007), (0.105, 0.008), (0.054, 0.002), (0.105, 0.007), (0.054, 0.002), (0.217, 0.015)),
}
PUBLISHED_TENSOR_ERRORS = {
    7: ((0.3643, 0.0135), (0.0449, 0.0018), (0.0357, 0.0015), (0.0439, 0.0016), (0.0357, 0.0015), (0.113, 0.0037)),
    8: ((0.3508, 0.0004), (0.0251, 0.0001), (0.0279, 0.0003)),
}
# The same for the sin-theta distances of U and V, before and after the iterations.
PUBLISHED_DISTANCES = {
    500: ((1.0, 0.0), (1.0, 0.0), (1.0, 0.0), (1.0, 0.0)),
    2000: ((1.0, 0.0), (1.0, 0.0), (0.33, 0.08), (0.46, 0.17)),
    5000: ((0.8, 0.3), (1.0, 0.0), (0.17, 0.04), (0.21, 0.03)),
    6000: ((0.8, 0.2), (0.9, 0.14), (0.13, 0.03), (0.18, 0.05)),
    7000: ((0.6, 0.3), (0.9, 0.2), (0.13, 0.02), (0.17, 0.02)),
}


def print_published_and_measured(
    label: int,
    published: Sequence[tuple[float, float]],
    run_trial: Callable[[int], list[float]],
    seed_count: int,
    digits: int,
) -> None:
    """Print the paper's row, and below it the mean and standard deviation of ``run_trial(seed)``."""
    print_row(label, "paper", *(f"{mean:g} ± {std:g}" for mean, std in published))
    with report_failure(str(label)):
        trials = [run_trial(seed) for seed in range(seed_count)]
        statistics = zip(np.mean(trials, axis=0), np.std(trials, axis=0, ddof=1))
        print_row(label, "here", *(f"{mean:.{digits}f} ± {std:.{digits}f}" for mean, std in statistics))


def simulate_covariance(sample_count: int, seed: int) -> tuple[np.ndarray, tt.Model]:
    """Return a sample covariance of the paper's model, and the true model."""
    truth = tt.simulate.tensor_train(0, SHAPE, RANKS, seed).truth
    rows = truth.sample(sample_count, seed=(sample_count, seed)).reshape(sample_count, -1)
    return rows.T @ rows / sample_count, truth


def tune_prls(compute_error: Callable[[Penalty], float], tensor: np.ndarray) -> float:
    """Return PRLS's smallest error. As in the paper, its penalties are tuned against the truth on a log scale."""
    noise_level = np.median(np.linalg.svdvals(unfold(tensor, 0)))

    def compute_objective(log_penalty: np.ndarray) -> float:
        return compute_error(tuple(noise_level * np.exp(log_penalty)))

    options = {"maxfev": 20, "initial_simplex": [[1, -1], [0.5, -1], [1, -2.5]]}
    return scipy.optimize.minimize(compute_objective, [1, -1], method="Nelder-Mead", options=options).fun


def compute_method_errors(
    compute_error: Callable[..., float], tensor: np.ndarray, methods: Sequence[str]
) -> list[float]:
    """Return ``compute_error(method)`` for each method, and the best ``compute_error("prls", penalty)``."""
    return [
        tune_prls(partial(compute_error, method), tensor) if method == "prls" else compute_error(method)
        for method in methods
    ]


def compute_covariance_errors(sample_count: int, seed: int) -> list[float]:
    covariance, truth = simulate_covariance(sample_count, seed)
    expected = truth.to_dense()

    def compute_error(method: str, penalty: Penalty | None = None) -> float:
        model = tt.fit_covariance(covariance, SHAPE, RANKS, method, penalty=penalty)
        return compute_relative_error(model.to_dense(), expected)

    errors = compute_method_errors(compute_error, rearrange(covariance, *SHAPE), METHODS)
    return [compute_relative_error(covariance, expected), *errors]


def compute_subspace_distances(sample_count: int, seed: int) -> list[float]:
    covariance, truth = simulate_covariance(sample_count, seed)
    distances = []
    for method in ("tt_hosvd", "hardtth"):
        distances.extend(tt.fit_covariance(covariance, SHAPE, RANKS, method).diagnostics.sin_theta(truth))
    return distances


def compute_tensor_errors(noise: float, factors: str, methods: Sequence[str], seed: int) -> list[float]:
    tensor, expected = tt.simulate.noisy_tensor(SHAPE, RANKS, noise, factors, seed)

    def compute_error(method: str, penalty: Penalty | None = None) -> float:
        U, W, V = tt.decompose(tensor, RANKS, method, penalty=penalty)
        return compute_relative_error(np.tensordot(U, W, 1) @ V.T, expected)

    return [compute_relative_error(tensor, expected), *compute_method_errors(compute_error, tensor, methods)]


def run_covariance(arguments: argparse.Namespace) -> None:
    print_header("Tables 2, 3 and 5: relative Frobenius error", ["n", "Source", "Sample", *METHOD_COLUMNS])
    seed_counts = {500: 2} if arguments.quick else {500: 32, 2000: 16, 4000: 16}
    for sample_count, seed_count in seed_counts.items():
        run_trial = partial(compute_covariance_errors, sample_count)
        print_published_and_measured(sample_count, PUBLISHED_COVARIANCE_ERRORS[sample_count], run_trial, seed_count, 3)


def run_subspaces(arguments: argparse.Namespace) -> None:
    print_header("Table 6: sin-theta distances", ["n", "Source", "U₀", "V₀", "U_T", "V_T"])
    for sample_count, published in PUBLISHED_DISTANCES.items():
        run_trial = partial(compute_subspace_distances, sample_count)
        print_published_and_measured(sample_count, published, run_trial, 2 if arguments.quick else 16, 2)


def run_tensors(arguments: argparse.Namespace) -> None:
    print_header("Tables 7 and 8: tensor denoising", ["Table", "Source", "Noisy tensor", *METHOD_COLUMNS])
    for table_number, factors in ((7, "random"), (8, "inverse_square")):
        published = PUBLISHED_TENSOR_ERRORS[table_number]
        noise, _ = published[0]
        run_trial = partial(compute_tensor_errors, noise, factors, METHODS[: len(published) - 1])
        print_published_and_measured(table_number, published, run_trial, 2 if arguments.quick else 16, 4)


def draw_spectra(path: Path) -> None:
    tensor, truth = tt.simulate.noisy_tensor(SHAPE, RANKS, 0.3643, seed=0)
    figure, (matrix_ax, unfolding_ax) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    matrix_ax.semilogy(np.linalg.svdvals(unrearrange(truth)), label="truth")
    matrix_ax.semilogy(np.linalg.svdvals(unrearrange(tensor)), label="with noise")
    for mode in (0, 2):
        singular_values = np.linalg.svdvals(unfold(tensor, mode))[:30]
        unfolding_ax.semilogy(np.arange(1, 31), singular_values, "o", markersize=4, label=f"unfolding {mode + 1}")
    for ax, title in ((matrix_ax, "The matrix S"), (unfolding_ax, "Its unfoldings, with noise")):
        ax.set(title=title, xlabel="index", ylabel="singular value")
        ax.legend()
    figure.savefig(path, dpi=90)


def draw_noise_sweep(path: Path, level_count: int) -> None:
    noise_levels = np.geomspace(0.1, 30, level_count)
    methods = ("tt_hosvd", "hardtth")
    errors = []
    spectra = []
    for noise in noise_levels:
        errors.append(compute_tensor_errors(noise, "random", methods, seed=0)[1:])
        tensor, _ = tt.simulate.noisy_tensor(SHAPE, RANKS, noise, seed=0)
        spectra.append(np.linalg.svdvals(unfold(tensor, 0))[[0, RANKS[0] - 1, RANKS[0]]])

    figure, (error_ax, spectrum_ax) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    error_ax.loglog(noise_levels, errors, "o-", markersize=3, label=methods)
    spectrum_ax.loglog(noise_levels, spectra, label=("first", "last of the signal", "first of the noise"))
    for ax, label in ((error_ax, "relative error"), (spectrum_ax, "singular value of unfolding 1")):
        ax.set(xlabel="noise, relative to the signal", ylabel=label)
        ax.legend()
    figure.savefig(path, dpi=90)


def run_figures(arguments: argparse.Namespace) -> None:
    if arguments.output_directory is None:
        print("\nThe figures need --output-directory.")
        return
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    draw_spectra(arguments.output_directory / "figure1.png")
    draw_noise_sweep(arguments.output_directory / "figure2.png", 3 if arguments.quick else 16)


SECTIONS = {"covariance": run_covariance, "subspaces": run_subspaces, "tensors": run_tensors, "figures": run_figures}

if __name__ == "__main__":
    parser = create_parser(__doc__, SECTIONS)
    parser.add_argument("--output-directory", type=Path, metavar="DIR", help="where to draw, such as docs/images")
    run_sections(SECTIONS, parser.parse_args())
