"""Calibrate the constant of the paper's rule (13) on some models, then test each rank rule on the paper's model."""

import argparse
from functools import partial

import numpy as np
from reporting import create_parser, print_header, print_row, report_failure, run_sections

import ttcov_nb as tt

CALIBRATION_MODELS = (
    partial(tt.simulate.cp, shape=(6, 5, 7), rank=3),
    partial(tt.simulate.cp, shape=(12, 9), rank=2),
    partial(tt.simulate.kronecker, shape=(8, 6, 5)),
    partial(tt.simulate.block_toeplitz, shape=(8, 4, 6)),
)
THRESHOLD_MULTIPLIERS = (0.7, 0.8, 0.9, 1.0, 1.1, 1.25, 1.5, 2.0)
PAPER_SHAPE = (10, 10, 10)
PAPER_RANKS = (7, 9)


def compute_second_moment(samples: np.ndarray) -> np.ndarray:
    rows = samples.reshape(len(samples), -1)
    return rows.T @ rows / len(rows)


def run_calibration(arguments: argparse.Namespace) -> None:
    """The threshold is proportional to ``n ** -0.5``, so passing ``n_samples=n / c**2`` multiplies it by c."""
    sample_counts = [300] if arguments.quick else [100, 300, 1000, 3000, 10000] * 4
    columns = ["Multiple of the library's threshold", *map(str, THRESHOLD_MULTIPLIERS)]
    print_header("Rule (13) on CP, Kronecker and block-Toeplitz models", columns)
    is_found = []
    for simulate in CALIBRATION_MODELS:
        for seed, sample_count in enumerate(sample_counts):
            samples, truth = simulate(sample_count, seed=seed)
            fit = partial(tt.fit_covariance, compute_second_moment(samples), samples.shape[1:], "threshold")
            models = [fit(n_samples=round(sample_count / multiplier**2)) for multiplier in THRESHOLD_MULTIPLIERS]
            is_found.append([model.ranks == truth.ranks for model in models])
    print_row("True ranks found", *(f"{fraction:.0%}" for fraction in np.mean(is_found, axis=0)))


def select_ranks_by_each_rule(sample_count: int, seed: int) -> list[tuple[int, int]]:
    truth = tt.simulate.tensor_train(0, PAPER_SHAPE, PAPER_RANKS, seed=seed).truth
    samples = truth.sample(sample_count, seed=1000 + seed)
    covariance = compute_second_moment(samples)
    # The expected relative Frobenius error of a Gaussian sample covariance.
    tolerance = float(np.sqrt((np.trace(covariance) ** 2 / np.sum(covariance**2) + 1) / sample_count))
    fit_covariance = partial(tt.fit_covariance, covariance, PAPER_SHAPE)
    models = [
        tt.fit(samples, method="hardtth", center=False, progress=False),
        fit_covariance(),
        fit_covariance("threshold", n_samples=sample_count),
        fit_covariance("effective"),
        fit_covariance(tolerance),
    ]
    return [model.ranks for model in models]


def run_paper_model(arguments: argparse.Namespace) -> None:
    seed_count = 1 if arguments.quick else 10
    rules = ['`"auto"`, `"hardtth"`', '`"auto"`, `fit_covariance`', '`"threshold"`', '`"effective"`', "tolerance"]
    print_header(f"How many of {seed_count} runs find the ranks {PAPER_RANKS}, and the median ranks", ["n", *rules])
    for sample_count in [500] if arguments.quick else [500, 2000, 8000, 32000]:
        with report_failure(f"n = {sample_count}"):
            ranks = np.array([select_ranks_by_each_rule(sample_count, seed) for seed in range(seed_count)])
            found_counts = (ranks == PAPER_RANKS).all(axis=2).sum(axis=0)
            medians = np.median(ranks, axis=0)
            print_row(sample_count, *(f"{count} ({J:.0f}, {K:.0f})" for count, (J, K) in zip(found_counts, medians)))


SECTIONS = {"calibration": run_calibration, "paper_model": run_paper_model}

if __name__ == "__main__":
    run_sections(SECTIONS, create_parser(__doc__, SECTIONS).parse_args())
