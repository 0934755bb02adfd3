"""Assignment of images to splits by content hash, so that it is stable when images are added."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from pipeline.data.holdout import SplitConfig
from pipeline.formats.packed_dataset import SPLITS

# Reasons to exclude an image. These texts are stored in check.json.
EXCLUDED_OVER_CLASS_LIMIT = "exceeds data.train_per_class"
EXCLUDED_AS_LEAKAGE = "a duplicate of it, or a member of its group, is in another split"


class ImageRecord(NamedTuple):
    label: int
    digest: str
    canonical_digest: str  # the digest of the largest image among its duplicates
    group: str = ""  # the text that data.group matches
    predefined_split: str = ""  # set by a split directory or a label table

    @property
    def split_key(self) -> str:
        """The key that is hashed to select a split. Duplicates and group members share it."""
        return f"group {self.group}" if self.group else self.canonical_digest


def assign_splits(images: Sequence[ImageRecord], config: SplitConfig) -> list[str]:
    """Return train, val or test for each image, or the reason to exclude it.

    A holdout split that is not predefined is generated from the training images.
    """
    predefined_splits = {image.predefined_split for image in images}
    test_fraction = 0 if "test" in predefined_splits else config.test_fraction
    val_fraction = 0 if "val" in predefined_splits else config.val_fraction * (1 - test_fraction)
    assignments = [image.predefined_split or "train" for image in images]
    hashes = {
        image.split_key: _hash_to_unit_interval(image.split_key, config.seed) for image in images
    }
    class_members = _group_training_images(images, assignments, hashes)

    if config.train_per_class:
        for members in class_members:
            remaining = members[: -config.train_per_class]
            splits = _divide_holdout(len(remaining), test_fraction, val_fraction)
            for index, split in zip(remaining, splits, strict=True):
                assignments[index] = split
    else:
        class_keys = [
            list(dict.fromkeys(images[index].split_key for index in members))
            for members in class_members
        ]
        split_by_key = _assign_keys(class_keys, hashes, test_fraction, val_fraction)
        for index in chain.from_iterable(class_members):
            image = images[index]
            split = split_by_key[image.split_key]
            is_leak = split == "test" and not _is_eligible_for_test_split(
                image, test_fraction, config.seed
            )
            assignments[index] = EXCLUDED_AS_LEAKAGE if is_leak else split

    # val comes first, so that a conflict between val and test excludes the validation image.
    generated_splits = [split for split in ("val", "test") if split not in predefined_splits]
    _exclude_leakage([image.canonical_digest for image in images], assignments, generated_splits)
    _exclude_leakage([image.group for image in images], assignments, generated_splits)
    return assignments


def _hash_to_unit_interval(key: str, seed: int) -> float:
    digest = hashlib.sha256(f"{seed} {key}".encode(errors="surrogateescape")).digest()
    return int.from_bytes(digest[:6]) / 2**48


def _group_training_images(
    images: Sequence[ImageRecord], assignments: list[str], hashes: dict[str, float]
) -> list[list[int]]:
    """Return the indices of each class's training images, in ascending order of hash."""
    order = sorted(
        (hashes[image.split_key], image.digest, index) for index, image in enumerate(images)
    )
    indices_by_label: dict[int, list[int]] = defaultdict(list)
    for _, _, index in order:
        if assignments[index] == "train":
            indices_by_label[images[index].label].append(index)
    return list(indices_by_label.values())


def _assign_keys(
    class_keys: list[list[str]], hashes: dict[str, float], test_fraction: float, val_fraction: float
) -> dict[str, str]:
    """Return the split of each key. `class_keys` has each class's keys, by ascending hash."""
    # However small a class is, its lowest hash goes to test and its highest to validation.
    lowest_keys = {keys[0] for keys in class_keys}
    highest_keys = {keys[-1] for keys in class_keys}
    split_by_key = {}
    for key in chain.from_iterable(class_keys):
        if test_fraction and (hashes[key] < test_fraction or key in lowest_keys):
            split_by_key[key] = "test"
        elif val_fraction and (hashes[key] > 1 - val_fraction or key in highest_keys):
            split_by_key[key] = "val"
        else:
            split_by_key[key] = "train"

    split_count = 1 + bool(test_fraction) + bool(val_fraction)
    for keys in class_keys:
        if len(keys) >= split_count:
            _fill_empty_splits(keys, split_by_key, needs_val=bool(val_fraction))
    return split_by_key


def _fill_empty_splits(keys: list[str], split_by_key: dict[str, str], needs_val: bool) -> None:
    """Reassign keys of one class if chance left its training or validation split empty.

    A key returns to the split of its hash when the class grows. Training therefore takes a test
    key only if the class has no other, and validation is refilled from test instead.
    """

    def select_keys(split: str) -> list[str]:
        return [key for key in keys if split_by_key[key] == split]

    if not select_keys("train"):
        val_keys = select_keys("val")
        split_by_key[val_keys[0] if val_keys else keys[-1]] = "train"
    if needs_val and not select_keys("val"):
        test_keys = select_keys("test")
        spare_keys = test_keys if len(test_keys) > 1 else select_keys("train")
        split_by_key[spare_keys[-1]] = "val"


def _is_eligible_for_test_split(image: ImageRecord, test_fraction: float, seed: int) -> bool:
    """Return False for a duplicate that may have been trained on before its original was added."""
    if image.group or image.digest == image.canonical_digest:
        return True
    return _hash_to_unit_interval(image.digest, seed) < test_fraction


def _divide_holdout(count: int, test_fraction: float, val_fraction: float) -> list[str]:
    """Return `count` assignments to test and val, in the ratio of the two fractions."""
    if test_fraction and val_fraction:
        val_count = max(1, round(count * val_fraction / (test_fraction + val_fraction)))
        val_count = min(val_count, max(0, count - 1))
        return ["test"] * (count - val_count) + ["val"] * val_count
    if test_fraction:
        return ["test"] * count
    if val_fraction:
        return ["val"] * count
    return [EXCLUDED_OVER_CLASS_LIMIT] * count


def _exclude_leakage(keys: list[str], assignments: list[str], generated_splits: list[str]) -> None:
    """Exclude each image of a generated split whose nonempty key also occurs in another split."""
    for split in generated_splits:
        other_splits = set(SPLITS) - {split}
        keys_in_other_splits = {
            key
            for key, assignment in zip(keys, assignments, strict=True)
            if key and assignment in other_splits
        }
        for index, key in enumerate(keys):
            if assignments[index] == split and key in keys_in_other_splits:
                assignments[index] = EXCLUDED_AS_LEAKAGE
