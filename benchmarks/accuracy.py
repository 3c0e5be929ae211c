"""The accuracy of the default estimator: on simulated covariances, on real cubes, and beside other estimators."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from baselines import BASELINE_NAMES, compute_matern, fit_baselines
from cubes import Cube, add_data_option, load_gaussian_cubes
from metrics import compute_coverage, compute_kriging_error, compute_negative_log_likelihood, compute_relative_error
from reporting import (
    create_parser,
    format_duration,
    format_shape,
    print_header,
    print_row,
    report_failure,
    run_sections,
)
from scipy.spatial.distance import cdist
from timing import measure_call

import ttcov_nb as tt

# Takes a sample count and a seed, and returns samples and their true covariance.
type Simulator = Callable[[int, int], tuple[np.ndarray, np.ndarray]]

# Crops that the likelihood section scores instead of the whole cube, by file name.
LIKELIHOOD_CROPS = {
    "nyc_taxi": {"[:, :20, :20]": np.s_[:, :20, :20]},
    "storm1996": {"[:, :, ::2, ::3]": np.s_[:, :, ::2, ::3], "": np.s_[:]},
}


def simulate_train(
    sample_count: int, seed: int, shape: tuple[int, int, int], ranks: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    samples, truth = tt.simulate.tensor_train(sample_count, shape, ranks, seed=seed)
    return samples, truth.to_dense()


def simulate_factors(sample_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    loadings = rng.standard_normal((600, 8)) / np.sqrt(8)
    truth = loadings @ loadings.T + 0.5 * np.eye(600)
    rows = rng.standard_normal((sample_count, 600)) @ np.linalg.cholesky(truth).T
    return rows.reshape(sample_count, 20, 30), truth


def simulate_matern(sample_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    coordinates = np.argwhere(np.ones((20, 30)))
    truth = compute_matern(cdist(coordinates, coordinates) / 4)
    rows = np.random.default_rng(seed).standard_normal((sample_count, 600)) @ np.linalg.cholesky(truth).T
    return rows.reshape(sample_count, 20, 30), truth


def run_frobenius(arguments: argparse.Namespace) -> None:
    """`"hardtth"` is given the true ranks, where there are any. The default chooses its own."""
    seed_count = 1 if arguments.quick else 8
    paper_model = partial(simulate_train, shape=(10, 10, 10), ranks=(7, 9))
    small_train = partial(simulate_train, shape=(5, 6, 7), ranks=(2, 3))
    cases: list[tuple[str, Simulator, int, tuple[int, int] | None]] = [
        ("the paper's model, 10 x 10 x 10", paper_model, 500, (7, 9)),
        ("the paper's model, 10 x 10 x 10", paper_model, 2000, (7, 9)),
        ("8 factors plus noise, 20 x 30", simulate_factors, 1000, None),
        ("a train of ranks (2, 3), 5 x 6 x 7", small_train, 200, (2, 3)),
        ("a train of ranks (2, 3), 5 x 6 x 7", small_train, 3000, (2, 3)),
        ("a train of ranks (2, 3), 5 x 6 x 7", small_train, 30_000, (2, 3)),
        ("a Matérn field of length 4, 20 x 30", simulate_matern, 50, None),
    ]
    columns = ["Truth", "n", "`np.cov`", "Default", '`"hardtth"`', "True ranks found"]
    print_header(f"Relative Frobenius error, mean of {seed_count} seeds", columns)
    for name, simulate, sample_count, true_ranks in cases:
        with report_failure(name):
            errors = []
            found_count = 0
            for seed in range(seed_count):
                samples, truth = simulate(sample_count, seed)
                model = tt.fit(samples, progress=False)
                estimates = [np.cov(samples.reshape(sample_count, -1), rowvar=False), model.to_dense()]
                if true_ranks:
                    estimates.append(tt.fit(samples, true_ranks, "hardtth", progress=False).to_dense())
                errors.append([compute_relative_error(estimate, truth) for estimate in estimates])
                found_count += model.ranks == true_ranks
            cells = [f"{error:.3f}" for error in np.mean(errors, axis=0)]
            cells += [f"{found_count} of {seed_count}"] if true_ranks else ["", ""]
            print_row(name, sample_count, *cells)


def iterate_crops(cubes: list[Cube]) -> Iterator[Cube]:
    for cube in cubes:
        for suffix, index in LIKELIHOOD_CROPS.get(cube.name, {"": np.s_[:]}).items():
            yield replace(cube, name=cube.name + suffix, samples=cube.samples[index])


def run_likelihood(arguments: argparse.Namespace) -> None:
    """Fit the first three quarters of each cube's samples, without groups, and score the complete ones of the rest."""
    columns = ["Cube", "Fitted shape", "Negative log-likelihood", "Median variance ratio", "Fit time"]
    print_header("Held-out negative log-likelihood per cell, less its constant", columns)
    for cube in iterate_crops(load_gaussian_cubes(arguments.data)):
        with report_failure(cube.name):
            samples = cube.subsample_cells(100 if arguments.quick else 8000).samples
            train, test = np.split(samples, [len(samples) * 3 // 4])
            model, seconds = measure_call(partial(tt.fit, train, progress=False))

            is_valid = model.variance() > 0
            anomalies = (test - model.mean)[:, is_valid]
            anomalies = anomalies[np.isfinite(anomalies).all(axis=1)]
            covariance = model.to_dense()[np.ix_(is_valid.ravel(), is_valid.ravel())]
            loss = compute_negative_log_likelihood(covariance, anomalies)
            variance_ratio = np.median(model.variance()[is_valid] / np.nanvar(train[:, is_valid], axis=0, ddof=1))
            print_row(
                cube.name, format_shape(train.shape), f"{loss:.3f}", f"{variance_ratio:.2f}", format_duration(seconds)
            )


def measure_coverage(model: tt.Model, test: np.ndarray) -> float:
    """Return how often the 95% interval of ``impute`` holds a true value, with a fifth of the cells hidden."""
    is_hidden = np.random.default_rng(0).random(test.shape[1:]) < 0.2
    filled, std = model.impute(np.where(is_hidden, np.nan, test), return_std=True)
    is_scored = is_hidden & (std > 0) & np.isfinite(test)
    return compute_coverage((filled - test)[is_scored], std[is_scored])


def compare_baselines(cube: Cube) -> list[str]:
    """Return the cells of one cube's row. The baselines take no gaps, so the separable fit fills them for all."""
    train, test = cube.split_samples()
    separable = tt.fit(train.samples, method="kronecker", progress=False)
    train_samples = separable.impute(train.samples)
    model = tt.fit(train_samples, groups=train.subjects, progress=False)
    is_valid = model.variance() > 0
    covariances = fit_baselines(train_samples, is_valid.ravel())
    covariances.append(model.to_dense()[np.ix_(is_valid.ravel(), is_valid.ravel())])

    anomalies = (separable.impute(test.samples) - model.mean)[:, is_valid]
    losses = [compute_negative_log_likelihood(covariance, anomalies) for covariance in covariances]
    cells = [f"**{loss:.3f}**" if loss == min(losses) else f"{loss:.3f}" for loss in losses]

    std = train_samples[:, is_valid].std(axis=0, ddof=1)
    standardized = [covariance / np.outer(std, std) for covariance in covariances]
    for observed_fraction, noise in ((0.5, 0.0), (0.03, 0.2)):
        count = int(np.ceil(observed_fraction * len(std)))
        errors = [compute_kriging_error(covariance, anomalies / std, count, noise) for covariance in standardized]
        cells.append(f"{errors[-1] / np.nanmin(errors[:-1]):.3f}")
    cells.append(f"{measure_coverage(model, test.samples[:60]):.0%}")
    return cells


def run_baselines(arguments: argparse.Namespace) -> None:
    max_cell_count = 60 if arguments.quick else 1000
    title = (
        f"Held-out negative log-likelihood on at most {max_cell_count:,} cells; the default's kriging error over the "
        "best baseline's, from half the cells and from 3% with noise; and the coverage of its 95% intervals"
    )
    print_header(title, ["Cube", *BASELINE_NAMES, "Default", "From half", "From 3%", "Coverage"])
    for cube in load_gaussian_cubes(arguments.data):
        with report_failure(cube.name):
            print_row(cube.name, *compare_baselines(cube.subsample_cells(max_cell_count)))


SECTIONS = {"frobenius": run_frobenius, "likelihood": run_likelihood, "baselines": run_baselines}

if __name__ == "__main__":
    parser = create_parser(__doc__, SECTIONS)
    add_data_option(parser)
    run_sections(SECTIONS, parser.parse_args())
