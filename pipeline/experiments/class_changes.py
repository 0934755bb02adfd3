"""Find and describe how a candidate model's classes differ from a baseline model's."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.formats.predictions import Prediction

# Fewer relabeled images than this are corrections, even if they are most of a small class.
MIN_REDEFINING_IMAGES = 4
MAX_LISTED_CLASSES = 20


class AddedClass(NamedTuple):
    """A class that only the candidate has, and the candidate's results on its held-out images."""

    name: str
    correct_count: int
    image_count: int

    @property
    def recall(self) -> float:
        return self.correct_count / max(1, self.image_count)

    def format_recall(self) -> str:
        if not self.image_count:
            return f"{self.name!r} (no images to measure its recall)"
        counts = f"{self.correct_count:,} of {self.image_count:,} images"
        return f"{self.name!r} (recall {self.recall:.2%}, {counts})"


@dataclass(frozen=True)
class ClassChanges:
    """The differences in classes. A renamed class is both removed and added."""

    removed: list[str]
    added: list[AddedClass]
    # The name remains, but most of its images have another label, as when two names are swapped.
    redefined: list[str]

    @property
    def names(self) -> set[str]:
        return {*self.removed, *self.redefined, *(added_class.name for added_class in self.added)}

    def format_lines(self) -> Iterator[str]:
        if self.removed:
            yield f"Removed or renamed classes: {_format_list(list(map(repr, self.removed)))}."
        if self.redefined:
            names = _format_list(list(map(repr, self.redefined)))
            yield f"Classes whose images were mostly relabeled: {names}."
        if self.added:
            lowest_recall_first = sorted(self.added, key=lambda added_class: added_class.recall)
            recalls = [added_class.format_recall() for added_class in lowest_recall_first]
            yield f"New classes: {_format_list(recalls)}."


def find_class_changes(
    baseline_classes: Sequence[str],
    candidate_classes: Sequence[str],
    baseline: dict[str, Prediction],
    candidate: dict[str, Prediction],
) -> ClassChanges:
    """Compare the class lists, and the labels of the predictions, which are keyed by image ID."""
    removed_names = set(baseline_classes) - set(candidate_classes)
    added_names = set(candidate_classes) - set(baseline_classes)
    image_counts = Counter(row.label for row in candidate.values())
    correct_counts = Counter(
        row.label for row in candidate.values() if row.predicted_label == row.label
    )
    return ClassChanges(
        removed=sorted(removed_names),
        added=[
            AddedClass(name, correct_counts[name], image_counts[name])
            for name in sorted(added_names)
        ],
        redefined=sorted(_find_mostly_relabeled_classes(baseline, candidate) - removed_names),
    )


def _find_mostly_relabeled_classes(
    baseline: dict[str, Prediction], candidate: dict[str, Prediction]
) -> set[str]:
    shared_keys = baseline.keys() & candidate.keys()
    image_counts = Counter(baseline[key].label for key in shared_keys)
    relabeled_counts = Counter(
        baseline[key].label for key in shared_keys if baseline[key].label != candidate[key].label
    )
    names = {name for name, count in relabeled_counts.items() if 2 * count > image_counts[name]}
    if sum(relabeled_counts[name] for name in names) < MIN_REDEFINING_IMAGES:
        return set()
    return names


def _format_list(items: list[str]) -> str:
    text = ", ".join(items[:MAX_LISTED_CLASSES])
    if len(items) > MAX_LISTED_CLASSES:
        text += f" and {len(items) - MAX_LISTED_CLASSES:,} more"
    return text
