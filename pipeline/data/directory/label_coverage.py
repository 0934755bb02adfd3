"""The fraction of a directory's images that have a label."""

from collections.abc import Sequence
from typing import NamedTuple

MIN_LABELED_FRACTION = 0.5  # the default of data.min_labeled_fraction


class LabelCoverage(NamedTuple):
    labeled_count: int
    unlabeled_indices: list[int]

    @property
    def image_count(self) -> int:
        return self.labeled_count + len(self.unlabeled_indices)

    @property
    def fraction(self) -> float:
        return self.labeled_count / max(1, self.image_count)

    def format_counts(self) -> str:
        return f"{self.labeled_count:,} of {self.image_count:,} images"


def compute_label_coverage(
    class_names: Sequence[str], splits: Sequence[str | None]
) -> LabelCoverage:
    """Count the images that are expected to have a label.

    That excludes images outside all split directories, and a holdout split without any label, such
    as the test directory of a competition.
    """
    labeled_splits = {split for name, split in zip(class_names, splits, strict=True) if name}
    counted_splits = (labeled_splits | {"", "train"}) - {None}
    indices = [index for index, split in enumerate(splits) if split in counted_splits]
    unlabeled_indices = [index for index in indices if not class_names[index]]
    return LabelCoverage(len(indices) - len(unlabeled_indices), unlabeled_indices)
