"""The default estimator in the applications of a covariance, each beside a standard estimator for it."""

import argparse
from collections.abc import Callable
from functools import partial, reduce
from itertools import product

import numpy as np
from baselines import compute_gaspari_cohn, compute_matern, fit_nonlinear_shrinkage
from cubes import add_data_option, load_cubes, load_gaussian_cubes
from metrics import compute_kriging_error
from reporting import create_parser, print_header, print_row, report_failure, run_sections
from scipy.spatial.distance import cdist
from sklearn.covariance import ledoit_wolf

import ttcov_nb as tt

type Loss = Callable[[np.ndarray], float]

OBSERVATION_NOISE = 0.2  # a standard deviation, relative to the field's


def fit_static_hybrid(rows: np.ndarray, distances: np.ndarray, observation_count: int) -> np.ndarray:
    """Return Gaspari-Cohn localization plus a static Matérn model, tuned for kriging on the last fifth of ``rows``."""
    tapers = [compute_gaspari_cohn(distances / width) for width in (4, 8, 16, 32)]
    correlations = [compute_matern(distances / length) for length in (2, 4, 8)]

    def combine_terms(covariance: np.ndarray, taper: np.ndarray, correlation: np.ndarray, weight: float) -> np.ndarray:
        std = np.sqrt(covariance.diagonal())
        return weight * covariance * taper + (1 - weight) * np.outer(std, std) * correlation

    train, validation = np.split(rows, [len(rows) * 4 // 5])
    train_covariance = np.cov(train, rowvar=False)
    anomalies = validation - train.mean(axis=0)

    def compute_validation_error(settings: tuple[np.ndarray, np.ndarray, float]) -> float:
        covariance = combine_terms(train_covariance, *settings)
        return compute_kriging_error(covariance, anomalies, observation_count, OBSERVATION_NOISE)

    best_settings = min(product(tapers, correlations, (0.3, 0.6, 0.9)), key=compute_validation_error)
    return combine_terms(np.cov(rows, rowvar=False), *best_settings)


def compare_analyses(train: np.ndarray, test: np.ndarray, observation_counts: tuple[int, ...]) -> list[float]:
    """Return our kriging error over the hybrid's, for each number of observations. Land is NaN in every sample."""
    is_valid = train.std(axis=0) > 0
    scale = train[:, is_valid].std(axis=0).mean()
    model = tt.fit(train / scale, progress=False)
    covariance = model.to_dense()[np.ix_(is_valid.ravel(), is_valid.ravel())]
    anomalies = (test / scale - model.mean)[:, is_valid]
    coordinates = np.argwhere(is_valid)
    distances = cdist(coordinates, coordinates)
    ratios = []
    for count in observation_counts:
        hybrid = fit_static_hybrid(train[:, is_valid] / scale, distances, count)
        our_error = compute_kriging_error(covariance, anomalies, count, OBSERVATION_NOISE)
        ratios.append(our_error / compute_kriging_error(hybrid, anomalies, count, OBSERVATION_NOISE))
    return ratios


def run_analysis(arguments: argparse.Namespace) -> None:
    """Analyze the first level of each map, from its last 20 training samples and from up to 100."""
    observation_counts = (5, 20) if arguments.quick else (30, 300)
    columns = ["Field", "Samples", *(f"{count} points" for count in observation_counts)]
    print_header("Analysis error over that of a tuned hybrid of Gaspari-Cohn and Matérn", columns)
    for cube in load_gaussian_cubes(arguments.data):
        if not cube.is_map:
            continue
        maps = cube.samples[:, 0] if cube.samples.ndim == 4 else cube.samples
        step = 4 if arguments.quick else 1
        maps = maps[:, :: step * (1 + maps[0].size // 2000), ::step]
        has_data = np.isfinite(maps).any(axis=0)
        maps = maps[np.isfinite(maps[:, has_data]).all(axis=1)]
        train, test = np.split(maps, [len(maps) * 3 // 4])
        for sample_count in sorted({min(20, len(train)), min(100, len(train))}):
            with report_failure(cube.name):
                ratios = compare_analyses(train[-sample_count:], test, observation_counts)
                print_row(cube.name, sample_count, *(f"{ratio:.2f}" for ratio in ratios))


def compare_classifiers(samples: np.ndarray, labels: np.ndarray, is_train: np.ndarray) -> list[float]:
    """Return the accuracy of linear discriminant analysis with a Ledoit-Wolf covariance, and with ours."""
    rows = samples.reshape(len(samples), -1)
    class_means = np.array([rows[is_train & (labels == label)].mean(axis=0) for label in range(labels.max() + 1)])
    residuals = (rows - class_means[labels])[is_train]
    std = residuals.std(axis=0)
    shrunk = ledoit_wolf(residuals / std, assume_centered=True)[0] * np.outer(std, std)
    ours = tt.fit(samples[is_train], classes=labels[is_train], progress=False).to_dense()
    accuracies = []
    for covariance in (shrunk, ours):
        filters = np.linalg.solve(covariance, class_means.T)
        scores = rows[~is_train] @ filters - np.sum(filters * class_means.T, axis=0) / 2
        accuracies.append(np.mean(scores.argmax(axis=1) == labels[~is_train]))
    return accuracies


def run_discriminant(arguments: argparse.Namespace) -> None:
    """Cross-validate over odd and even trials. The first four letters of a subject's name are its clinical group."""
    print_header("Accuracy of linear discriminant analysis", ["Cube", "Classes", "Ledoit-Wolf", "Default"])
    for cube in load_cubes(arguments.data):
        if cube.subjects is None:
            continue
        samples = cube.subsample_cells(100 if arguments.quick else 4000).samples
        is_even = np.arange(len(samples)) % 2 == 0
        for class_kind, prefix_length in (("clinical groups", 4), ("subjects", None)):
            with report_failure(f"{cube.name}, {class_kind}"):
                classes, labels = np.unique([name[:prefix_length] for name in cube.subjects], return_inverse=True)
                folds = [compare_classifiers(samples, labels, is_train) for is_train in (is_even, ~is_even)]
                accuracies = [f"{accuracy:.0%}" for accuracy in np.mean(folds, axis=0)]
                print_row(cube.name, f"{len(classes)} {class_kind}", *accuracies)


def compare_portfolios(asset_count: int, day_count: int, seed: int) -> np.ndarray:
    """Return the risk of the minimum-variance portfolios by nonlinear shrinkage and by ours, over the optimal risk."""
    rng = np.random.default_rng(seed)
    sector_loadings = np.eye(10)[rng.integers(10, size=asset_count)] * rng.normal(0.6, 0.2, (asset_count, 1))
    market_loadings = rng.normal(1, 0.3, asset_count)
    style_loadings = rng.normal(0, 0.3, (asset_count, 2))
    loadings = np.column_stack([market_loadings, style_loadings, sector_loadings])
    truth = loadings @ loadings.T + np.diag(rng.uniform(0.5, 2, asset_count) ** 2)
    returns = rng.multivariate_normal(np.zeros(asset_count), truth, day_count, method="cholesky")
    risks = []
    for covariance in (fit_nonlinear_shrinkage(returns), tt.fit(returns, progress=False).to_dense(), truth):
        weights = np.linalg.solve(covariance, np.ones(asset_count))
        risks.append(np.sqrt(weights @ truth @ weights) / weights.sum())
    return np.array(risks[:2]) / risks[2]


def run_portfolio(arguments: argparse.Namespace) -> None:
    asset_count = 30 if arguments.quick else 200
    seed_count = 1 if arguments.quick else 5
    title = f"Minimum-variance risk over the optimum, for {asset_count} simulated assets"
    print_header(title, ["Days", "Nonlinear shrinkage", "Default"])
    for day_count in (60, 250, 1000):
        with report_failure(f"{day_count} days"):
            risks = np.mean([compare_portfolios(asset_count, day_count, seed) for seed in range(seed_count)], axis=0)
            print_row(day_count, *(f"{risk:.2f}" for risk in risks))


def fit_stacked(samples: np.ndarray, mode: int) -> np.ndarray:
    """Return the complex covariance from a real default fit to the real and imaginary parts, stacked along ``mode``."""
    cell_count = samples[0].size
    stacked = np.concatenate([samples.real, samples.imag], axis=mode + 1)
    cell_indices = np.arange(cell_count).reshape(samples.shape[1:])
    order = np.concatenate([cell_indices, cell_count + cell_indices], axis=mode).argsort(axis=None)
    covariance = tt.fit(stacked, center=False, progress=False).to_dense()[np.ix_(order, order)]
    blocks = covariance.reshape(2, cell_count, 2, cell_count).swapaxes(1, 2)
    return blocks[0, 0] + blocks[1, 1] + 1j * (blocks[1, 0] - blocks[0, 1])


def print_complex_losses(name: str, samples: np.ndarray, compute_loss: Loss) -> None:
    """Print each estimator's loss in dB. A baseline gets the setting with the smallest final loss."""
    with report_failure(name):
        rows = samples.reshape(len(samples), -1)
        second_moment = rows.T @ rows.conj() / len(rows)
        scaled_identity = np.mean(np.abs(rows) ** 2) * np.eye(rows.shape[1])
        candidates_by_estimator = [
            [second_moment + loading * scaled_identity for loading in np.geomspace(1e-6, 1, 13)],
            [tt.fit(samples, method="kronecker", center=False, progress=False).to_dense()],
            [fit_stacked(samples, mode) for mode in range(3)],
            [tt.fit(samples, center=False, progress=False).to_dense()],
        ]
        losses = [min(map(compute_loss, candidates)) for candidates in candidates_by_estimator]
        print_row(name, len(samples), *(f"{10 * np.log10(loss):.2f}" for loss in losses))


def compute_steering_vectors(element_count: int, sines: np.ndarray | float) -> np.ndarray:
    return np.exp(1j * np.pi * np.multiply.outer(sines, np.arange(element_count)))


def draw_circular_normal(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return (rng.normal(size=shape) + 1j * rng.normal(size=shape)) / np.sqrt(2)


def compute_lmmse_loss(test_samples: np.ndarray, covariance: np.ndarray) -> float:
    """Return the mean squared error of linear channel estimation, for unit-power channels at an SNR of 10 dB."""
    noise_variance = 0.1
    rows = test_samples.reshape(len(test_samples), -1)
    gain = np.linalg.solve(covariance + noise_variance * np.eye(len(covariance)), covariance).conj().T
    signal_error = np.mean(np.abs(rows @ gain.T - rows) ** 2)
    noise_error = noise_variance * np.sum(np.abs(gain) ** 2) / len(covariance)
    return float(signal_error + noise_error)


def compute_sinr_loss(truth: np.ndarray, target: np.ndarray, covariance: np.ndarray) -> float:
    """Return the optimal signal to interference and noise ratio, over that of the filter from ``covariance``."""
    weights = np.linalg.solve(covariance, target)
    optimal_sinr = np.vdot(target, np.linalg.solve(truth, target)).real
    actual_sinr = np.abs(np.vdot(weights, target)) ** 2 / np.vdot(weights, truth @ weights).real
    return float(optimal_sinr / actual_sinr)


def simulate_rays(rng: np.random.Generator, sample_count: int, shape: tuple[int, int, int]) -> np.ndarray:
    """Draw unit-power channels from four clusters of 20 rays."""
    sines = np.repeat(rng.uniform(-1, 1, (3, 4)), 20, axis=1) + 0.04 * rng.normal(size=(3, 80))
    rays = np.einsum("ka,kb,kc->kabc", *map(compute_steering_vectors, shape, sines, strict=True)) / np.sqrt(80)
    return np.tensordot(draw_circular_normal(rng, (sample_count, 80)), rays, axes=1)


def create_interference_sources() -> np.ndarray:
    """Return the sources, as rows, at 8 elements x 10 pulses x 2 channels: 40 dB clutter, two 30 dB jammers, noise."""
    sines = np.linspace(-1, 1, 60)
    patches = np.einsum("ka,kb->kab", compute_steering_vectors(8, sines), compute_steering_vectors(10, sines))
    clutter = patches.reshape(60, 80) * np.sqrt(1e4 / 60)
    jammers = np.kron(compute_steering_vectors(8, np.array([-0.6, 0.45])), np.eye(10)) * np.sqrt(1e3)
    return np.vstack([np.kron(clutter, np.ones((1, 2))), np.kron(jammers, np.eye(2)), np.eye(160)])


def run_complex(arguments: argparse.Namespace) -> None:
    """Measured channels are the ``.npy`` files in ``--data``, whose samples from index 300 on are held out."""
    print_header("Complex data: loss in dB", ["Case", "n", "Diagonal loading", "Separable", "Stacked", "Default"])
    case_count = 1 if arguments.quick else 3
    rng = np.random.default_rng(0)

    for path in sorted(arguments.data.glob("*.npy")) if arguments.data else []:
        channels = np.load(path).astype(complex)
        channels /= np.sqrt(np.mean(np.abs(channels) ** 2))
        train, test = np.split(channels, [300])
        for sample_count in (10, 40, 150)[:case_count]:
            print_complex_losses(path.stem, train[-sample_count:], partial(compute_lmmse_loss, test))

    train, test = np.split(simulate_rays(rng, 440, (8, 4, 16)), [40])
    for sample_count in (10, 20, 40)[:case_count]:
        print_complex_losses("simulated rays", train[:sample_count], partial(compute_lmmse_loss, test))

    sources = create_interference_sources()
    target = reduce(np.kron, [compute_steering_vectors(8, 0.1), compute_steering_vectors(10, -0.7), np.ones(2)])
    compute_loss = partial(compute_sinr_loss, sources.T @ sources.conj(), target)
    for sample_count in (40, 120, 400)[:case_count]:
        rows = draw_circular_normal(rng, (sample_count, len(sources))) @ sources
        print_complex_losses("adaptive filter", rows.reshape(sample_count, 8, 10, 2), compute_loss)


SECTIONS = {
    "analysis": run_analysis,
    "discriminant": run_discriminant,
    "portfolio": run_portfolio,
    "complex": run_complex,
}

if __name__ == "__main__":
    parser = create_parser(__doc__, SECTIONS)
    add_data_option(parser)
    run_sections(SECTIONS, parser.parse_args())
