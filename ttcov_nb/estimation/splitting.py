"""Split samples into folds."""

import numpy as np

from ..config import Config
from ..data.statistics import SampleMetadata
from ..runtime import Array


def _partition_by_weight(weights: Array, fold_count: int) -> Array:
    """The fold of each item, for contiguous folds of about equal weight."""
    preceding_weights = np.cumsum(weights) - weights
    return (preceding_weights * min(fold_count, len(weights)) // weights.sum()).astype(int)


def _partition_groups(groups: Array, fold_count: int) -> Array:
    """Each sample's fold. Groups are taken in order of appearance, and each fold gets about as many."""
    _, first_indices, codes = np.unique(groups, return_index=True, return_inverse=True)
    codes = np.argsort(np.argsort(first_indices))[codes]
    return _partition_by_weight(np.ones(len(first_indices)), fold_count)[codes]


def count_folds(value_count: int, config: Config) -> int:
    """The more values there are, the fewer folds need to be held out."""
    if value_count < config.max_all_folds_values:
        return config.fold_count
    return 2 if value_count < config.min_single_fold_values else 1


def assign_folds(sample_indices: Array, metadata: SampleMetadata, config: Config) -> Array:
    """Each sample's fold: whole groups if there are any, and otherwise contiguous blocks of each class."""
    if metadata.groups is not None:
        return _partition_groups(metadata.groups[sample_indices], config.fold_count)
    classes = metadata.classes[sample_indices]
    folds = np.empty(len(sample_indices), int)
    for code in np.unique(classes):
        is_member = classes == code
        folds[is_member] = _partition_by_weight(metadata.weights[sample_indices[is_member]], config.fold_count)
    return folds


def split_folds(sample_indices: Array, metadata: SampleMetadata, config: Config) -> list[Array]:
    """Boolean masks of the folds.

    The last fold comes first, since predicting it resembles forecasting, and its neighbor last. A fold that would
    leave too few training samples is omitted.
    """
    classes = metadata.classes[sample_indices]
    folds = assign_folds(sample_indices, metadata, config)
    last = config.fold_count - 1
    masks = []
    for fold in (last, *range(1, last - 1), 0, last - 1):
        is_test = folds == fold
        training_count = np.count_nonzero(~is_test) - len(np.unique(classes[~is_test])) + 1
        if is_test.any() and training_count >= config.min_training_samples:
            masks.append(is_test)
    return masks
