"""The split settings, and stratified holdout splits of in-memory datasets."""

from dataclasses import dataclass

import numpy as np

from pipeline.formats.packed_dataset import Split

SPLIT_DISPLAY_NAMES = {"train": "training", "val": "validation", "test": "test"}


@dataclass(frozen=True)
class SplitConfig:
    test_fraction: float = 0.15
    val_fraction: float = 0.1  # of the images that are not in the test split
    # If set, all other images are held out, in the proportion that the two fractions imply.
    train_per_class: int | None = None
    seed: int = 0


def hold_out_fraction(split: Split, fraction: float, seed: int) -> tuple[Split, Split]:
    """Return the remaining images and a random `fraction` of each class.

    At least one image of each class remains.
    """
    rng = np.random.RandomState(seed)  # Unlike Generator, it is stable across NumPy releases.
    is_holdout = np.zeros(len(split), bool)
    for label in np.unique(split.labels):
        indices = rng.permutation(np.flatnonzero(split.labels == label))
        holdout_count = min(round(len(indices) * fraction), len(indices) - 1)
        is_holdout[indices[:holdout_count]] = True
    return split[~is_holdout], split[is_holdout]


def hold_out_last(split: Split, count_per_class: int) -> tuple[Split, Split]:
    """Return the remaining images and the last images of each class, independent of any seed."""
    is_holdout = np.zeros(len(split), bool)
    for label in np.unique(split.labels):
        reversed_indices = np.flatnonzero(split.labels == label)[::-1]
        is_holdout[reversed_indices[:count_per_class]] = True
    return split[~is_holdout], split[is_holdout]
