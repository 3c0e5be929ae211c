"""Tapers for localization, learned from the labels' correlations, so that they need no coordinates and no order.

A taper is the heat kernel ``exp(-t L)`` of the graph that links each label to those that it correlates with most,
scaled to a unit diagonal (Kondor and Lafferty, 2002). L is the graph's Laplacian. Its Nystrom approximation from
evenly spaced labels has a root whose columns are each concentrated around one of them, which makes it sparse.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...config import Config
from ...covariance.whitening import Whitening
from ...linalg.dense import decompose_symmetric
from ...linalg.elementwise import invert_nonzero, to_double, to_single
from ...runtime import Array, Shape

_DIFFUSION_TIMES = np.geomspace(1e-2, 1e7, 200)


class LabelGraph(NamedTuple):
    """The graph of one mode's labels, by the increasing eigenvalues of its Laplacian and their eigenvectors."""

    is_node: Array  # False for a label without variance
    axis_count: int  # 1 for an axis of a grid, and 2 for a surface
    eigenvalues: Array
    eigenvectors: Array
    mean_correlations: Array  # of each node with all the nodes


def _find_spanning_tree(distances: Array) -> Array:
    """Each node's parent in a minimum spanning tree, by Prim's algorithm. SciPy's sorts all m^2 edges instead."""
    parents = np.zeros(len(distances), int)
    is_outside = np.ones(len(distances), bool)
    tree_distances = np.full(len(distances), np.inf)
    node = 0
    for _ in range(len(distances) - 1):
        is_outside[node] = False
        tree_distances[node] = np.inf
        is_closer = is_outside & (distances[node] < tree_distances)
        parents[is_closer] = node
        tree_distances[is_closer] = distances[node, is_closer]
        node = int(tree_distances.argmin())
    return parents


def _form_laplacian(correlations: Array, neighbor_count: int) -> Array:
    """The Laplacian of the nearest-neighbor graph, which a spanning tree keeps connected."""
    distances = -correlations
    np.fill_diagonal(distances, np.inf)
    adjacency = np.zeros(distances.shape, bool)
    np.put_along_axis(adjacency, np.argpartition(distances, neighbor_count)[:, :neighbor_count], True, axis=1)
    adjacency[np.arange(1, len(distances)), _find_spanning_tree(distances)[1:]] = True
    adjacency |= adjacency.T
    return np.diag(adjacency.sum(axis=1, dtype=float)) - adjacency


def _compute_root_eigenvalues(exponents: Array, config: Config) -> Array:
    """``exp(-t lambda / 2)``, cut off smoothly. Its tail would add small-scale variance that smooth fields lack."""
    return np.exp(-exponents / 2 - (exponents / config.taper_cutoff) ** config.taper_cutoff_power)


def _find_diffusion_time(eigenvalues: Array, width: float, config: Config) -> float:
    """The time at which the heat kernel's mean entry, the inverse of its trace, is ``width``."""
    traces = np.sum(_compute_root_eigenvalues(np.outer(_DIFFUSION_TIMES, eigenvalues), config) ** 2, axis=1)
    target_trace = min(1 / width, len(eigenvalues) / 2)
    return float(np.exp(np.interp(-target_trace, -traces, np.log(_DIFFUSION_TIMES))))


def _normalize_rows(matrix: Array) -> Array:
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)


def _select_centers(unit_root: Array, tie_breaker: Array, max_taper: float) -> list[int]:
    """Evenly spaced labels: each is the nearest to the earlier ones whose taper with them is below ``max_taper``."""
    centers = []
    largest_tapers = np.zeros(len(unit_root))
    while len(candidates := np.flatnonzero(largest_tapers < max_taper)):
        center = candidates[np.argmax((largest_tapers + tie_breaker)[candidates])]
        centers.append(center)
        largest_tapers = np.maximum(largest_tapers, unit_root @ unit_root[center])
    return centers


def _compute_heat_root(graph: LabelGraph, width: float, config: Config) -> Array:
    """A root, with rows of unit length, of the taper whose mean entry is ``width``. It has low rank, or is sparse."""
    threshold = config.min_taper_root_entry
    time = _find_diffusion_time(graph.eigenvalues, width, config)
    root_eigenvalues = _compute_root_eigenvalues(time * graph.eigenvalues, config)
    is_kept = root_eigenvalues > threshold
    unit_root = _normalize_rows(graph.eigenvectors[:, is_kept] * root_eigenvalues[is_kept])
    if unit_root.shape[1] <= config.max_dense_taper_rank:
        return unit_root
    tie_breaker = -0.01 * graph.mean_correlations  # independent of the labels' order
    centers = _select_centers(unit_root, tie_breaker, config.max_center_taper)
    # The Nystrom root T[:, centers] T[centers, centers]**-0.5 of the taper T
    columns = unit_root @ unit_root[centers].T
    values, vectors = np.linalg.eigh(columns[centers])
    inverse_roots = invert_nonzero(np.sqrt(values * (values > threshold**2)))
    local_root = columns @ (vectors * inverse_roots @ vectors.T)
    return _normalize_rows(local_root - np.clip(local_root, -threshold, threshold))


def fit_label_graphs(correlations: Sequence[Array], whitening: Whitening, config: Config) -> list[LabelGraph | None]:
    """A graph for each mode, or None for a short or singular one: a taper would destroy its linear relation.

    A mode is treated as one axis of a grid, or as a surface if it has the only graph or is very long.
    """
    masks = [matrix.diagonal() > 0 for matrix in correlations]
    modes = [
        mode
        for mode in range(3)
        if masks[mode].sum() >= config.min_tapered_labels and not whitening.null_vectors[mode].size
    ]
    graphs: list[LabelGraph | None] = [None, None, None]
    for mode in modes:
        mask = masks[mode]
        axis_count = 2 if len(modes) == 1 or mask.sum() > config.max_axis_labels else 1
        mode_correlations = correlations[mode][np.ix_(mask, mask)]
        laplacian = _form_laplacian(mode_correlations, neighbor_count=2 * axis_count)
        if laplacian.size >= config.min_single_precision_values:
            laplacian = to_single(laplacian)
        eigenvalues, eigenvectors = map(to_double, decompose_symmetric(laplacian))
        graphs[mode] = LabelGraph(mask, axis_count, eigenvalues.clip(0), eigenvectors, mode_correlations.mean(axis=1))
    return graphs


def fit_tapers(graphs: Sequence[LabelGraph | None], shape: Shape, config: Config) -> dict[str, tuple[Array, ...]]:
    """For each width, a root of each mode's taper. That of a mode without a graph is constant."""
    roots = {name: [np.ones((length, 1)) for length in shape] for name, _ in config.taper_widths}
    for mode, graph in enumerate(graphs):
        if graph is None:
            continue
        # On a long axis the widths shrink by powers of `narrowing`: from 1 for the narrowest to 0 for the widest.
        narrowest_span = config.taper_widths[0][1] * len(graph.eigenvalues) ** (1 / graph.axis_count)
        narrowing = min(1, config.max_narrow_taper_labels / narrowest_span)
        for (name, width), exponent in zip(config.taper_widths, np.linspace(1, 0, len(config.taper_widths))):
            heat_root = _compute_heat_root(graph, (width * narrowing**exponent) ** graph.axis_count, config)
            roots[name][mode] = np.zeros((shape[mode], heat_root.shape[1]))
            roots[name][mode][graph.is_node] = heat_root
    return {name: tuple(matrices) for name, matrices in roots.items()} if any(graphs) else {}
