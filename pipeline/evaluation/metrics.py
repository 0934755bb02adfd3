"""Accuracy, precision and recall, computed from a confusion matrix."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.formats.packed_dataset import Labels

Z_SCORE_95 = 1.959964


@dataclass(frozen=True)
class ClassResult:
    """The metrics of one class. The field names are the keys of per_class.json."""

    name: str
    images: int  # the number of images with this label
    precision: float | None  # None if the class was never predicted
    recall: float | None  # None if the class has no images


class ConfidenceInterval(NamedTuple):
    low: float
    high: float


class ConfusionCell(NamedTuple):
    true_class: str
    predicted_class: str
    image_count: int


@dataclass(frozen=True)
class ClassificationMetrics:
    classes: list[str]
    confusion_matrix: NDArray[np.int64]  # [true class, predicted class]

    @classmethod
    def from_scores(cls, classes: list[str], labels: Labels, scores: NDArray[np.float32]) -> Self:
        """Build the confusion matrix from [image, class] logits or probabilities."""
        confusion_matrix = np.zeros((len(classes), len(classes)), np.int64)
        np.add.at(confusion_matrix, (labels, scores.argmax(1)), 1)
        return cls(classes, confusion_matrix)

    @property
    def image_count(self) -> int:
        return int(self.confusion_matrix.sum())

    @property
    def accuracy(self) -> float:
        return int(self.confusion_matrix.trace()) / self.image_count

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have images, which gives rare ones equal weight."""
        recalls = [result.recall for result in self.class_results if result.recall is not None]
        return float(np.mean(recalls))

    @property
    def accuracy_interval(self) -> ConfidenceInterval:
        """The 95% Wilson score interval, which remains valid near 100% and for few images."""
        accuracy = self.accuracy
        correction = Z_SCORE_95**2 / self.image_count
        center = (accuracy + correction / 2) / (1 + correction)
        radicand = correction * accuracy * (1 - accuracy) + correction**2 / 4
        half_width = math.sqrt(radicand) / (1 + correction)
        return ConfidenceInterval(max(0.0, center - half_width), min(1.0, center + half_width))

    @property
    def class_results(self) -> list[ClassResult]:
        correct_counts = self.confusion_matrix.diagonal().tolist()
        prediction_counts = self.confusion_matrix.sum(0).tolist()
        image_counts = self.confusion_matrix.sum(1).tolist()
        return [
            ClassResult(
                name=name,
                images=image_counts[index],
                precision=_divide_or_none(correct_counts[index], prediction_counts[index]),
                recall=_divide_or_none(correct_counts[index], image_counts[index]),
            )
            for index, name in enumerate(self.classes)
        ]

    def list_most_frequent_errors(self, max_count: int) -> list[ConfusionCell]:
        """Return the largest off-diagonal cells of the confusion matrix, largest first."""
        matrix = self.confusion_matrix
        cells = [
            ConfusionCell(self.classes[row], self.classes[column], int(matrix[row, column]))
            for row, column in np.argwhere(matrix)
            if row != column
        ]
        cells.sort(key=lambda cell: -cell.image_count)
        return cells[:max_count]


def _divide_or_none(numerator: int, denominator: int) -> float | None:
    return numerator / denominator if denominator else None
