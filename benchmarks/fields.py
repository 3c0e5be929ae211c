"""Seeded synthetic fields, land masks and cloud masks. The last two axes of every shape are the map."""

import numpy as np
from scipy.ndimage import gaussian_filter

Shape = tuple[int, ...]


def draw_smooth_noise(rng: np.random.Generator, count: int, shape: Shape, width: float) -> np.ndarray:
    """Draw ``count`` unit-variance fields of white noise, filtered by a Gaussian of ``width`` cells along the map."""
    level_widths = [0.7] * (len(shape) - 2)
    map_widths = [width] * min(len(shape), 2)
    noise = gaussian_filter(rng.standard_normal((count, *shape)), (0, *level_widths, *map_widths), mode="wrap")
    return noise / noise.std()


def make_field(
    sample_count: int, shape: Shape, land_fraction: float = 0.0, seed: int = 0, autocorrelation: float = 0.0
) -> np.ndarray:
    """Draw Gaussian samples of a nonstationary field in one, two or three modes.

    A sample is ``amplitude * (sqrt(w) * fine + sqrt(1 - w) * coarse) + patterns + noise``. The correlation length
    (through ``w``) and the amplitude vary along the map's diagonals, so the covariance is not separable. There are
    three large-scale patterns, and the white noise has standard deviation 0.1. Land is NaN in every sample.
    With ``autocorrelation``, the samples are AR(1) in time, plus as much white noise again that is independent.
    """
    rng = np.random.default_rng(seed)
    map_shape = shape[-2:]
    coordinates = np.meshgrid(*(np.arange(length) / length for length in map_shape), indexing="ij")
    fine_weight = np.sin(np.pi * (coordinates[0] + 2 * coordinates[-1])) ** 2
    amplitude = np.exp(0.5 * np.sin(2 * np.pi * (2 * coordinates[0] - coordinates[-1])))

    samples = np.sqrt(fine_weight) * draw_smooth_noise(rng, sample_count, shape, width=2)
    samples += np.sqrt(1 - fine_weight) * draw_smooth_noise(rng, sample_count, shape, width=6)
    samples *= amplitude

    pattern_rng = np.random.default_rng((seed, 1))
    patterns = draw_smooth_noise(pattern_rng, 3, shape, width=min(map_shape) / 8)
    scores = rng.standard_normal((sample_count, 3)) * [0.5, 0.35, 0.25]
    samples += np.tensordot(scores, patterns, axes=1)
    samples += 0.1 * rng.standard_normal(samples.shape)

    if autocorrelation:
        for index in range(1, sample_count):
            samples[index] = autocorrelation * samples[index - 1] + (1 - autocorrelation**2) ** 0.5 * samples[index]
        samples += 0.1 * np.random.default_rng(seed + 1).standard_normal(samples.shape)

    samples[:, make_land_mask(shape, land_fraction, seed)] = np.nan
    return samples


def make_land_mask(shape: Shape, fraction: float, seed: int = 0) -> np.ndarray:
    """Return a mask of a few continents that cover ``fraction`` of the map, the same at every level."""
    map_shape = shape[-2:]
    height = draw_smooth_noise(np.random.default_rng((seed, 2)), 1, map_shape, width=min(map_shape) / 16)[0]
    return np.broadcast_to(height > np.quantile(height, 1 - fraction), shape)


def add_clouds(samples: np.ndarray, fraction: float, seed: int = 0) -> np.ndarray:
    """Return a copy of ``samples`` with ``fraction`` of each one set to NaN, in patches about 20 cells wide."""
    density = draw_smooth_noise(np.random.default_rng((seed, 3)), len(samples), samples.shape[1:], width=6)
    thresholds = np.quantile(density, 1 - fraction, axis=tuple(range(1, samples.ndim)), keepdims=True)
    return np.where(density > thresholds, np.nan, samples)
