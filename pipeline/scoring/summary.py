"""Aggregate statistics of a scoring job, and detection of drift from the validation data."""

import math
import os
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from pipeline.formats.model_metadata import ModelMetadata
from pipeline.scoring.results import Score, Status

MIN_PREDICTIONS_FOR_DRIFT = 30
# A difference counts as drift if it exceeds both its minimum size and MIN_STANDARD_ERRORS.
MIN_UNKNOWN_FRACTION_INCREASE = 0.05
MIN_CONFIDENCE_DECREASE = 0.05
MIN_CLASS_FRACTION_INCREASE = 0.15
MIN_STANDARD_ERRORS = 3
# A lower bound for the standard error's estimate, which would be zero at a fraction of zero.
MIN_BASELINE_UNKNOWN_FRACTION = 0.02


@dataclass
class Summary:
    """The running totals of a scoring job."""

    model_metadata: ModelMetadata
    measures_accuracy: bool = False
    status_counts: Counter[Status] = field(default_factory=Counter)
    label_counts: Counter[str] = field(default_factory=Counter)  # By predicted label.
    confidence_sum: float = 0
    skipped_count: int = 0  # Files that are hidden or are not images.
    reused_count: int = 0  # Rows loaded from the journal of a previous job.
    # By status: the images in a class directory, and those of them that are predicted correctly.
    labeled_counts: Counter[Status] = field(default_factory=Counter)
    correct_counts: Counter[Status] = field(default_factory=Counter)
    # By directory: the readable images that the accuracy omits, as no class matches their path.
    unlabeled_counts: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        classes = self.model_metadata.classes
        self._classes_by_name = {name.casefold(): name for name in classes}
        self._classes_by_name |= {name: name for name in classes}
        self._get_true_label = lru_cache(maxsize=1024)(self._find_directory_class)
        self._is_class_parent = lru_cache(maxsize=1024)(self._has_class_subdirectory)

    def add_scores(self, scores: list[Score]) -> None:
        self.status_counts.update([score.status for score in scores])
        self.label_counts.update([score.label for score in scores if score.label])
        self.confidence_sum += sum([score.confidence or 0 for score in scores])
        if self.measures_accuracy:
            self._count_correct_predictions(scores)

    @property
    def figures(self) -> dict[str, float]:
        """The job's metrics by name. A metric that is undefined for this job is omitted."""
        row_count = self.status_counts.total()
        metrics: dict[str, float] = {"images": row_count}
        metrics |= {f"{status}_rows": count for status, count in self.status_counts.items()}
        if self.label_counts:
            readable_count = row_count - self.status_counts["error"]
            metrics["mean_confidence"] = self.confidence_sum / self.label_counts.total()
            metrics["unknown_share"] = self.status_counts["unknown"] / readable_count
        if self.labeled_counts:
            metrics["accuracy"] = self.correct_counts.total() / self.labeled_counts.total()
        if self.labeled_counts["ok"]:
            metrics["ok_accuracy"] = self.correct_counts["ok"] / self.labeled_counts["ok"]
        if self.unlabeled_counts:
            metrics["unlabeled_images"] = self.unlabeled_counts.total()
        return metrics

    def detect_drift(self) -> list[str]:
        """Return a phrase for each significant difference from the validation images.

        The phrases are also the value of the MLflow tag `drift`.
        """
        baseline = self.model_metadata.validation
        prediction_count = self.label_counts.total()
        if not baseline or prediction_count < MIN_PREDICTIONS_FOR_DRIFT:
            return []
        sample_size_factor = math.sqrt(1 / prediction_count + 1 / baseline.images)

        def is_significant(difference: float, min_difference: float, proportion: float) -> bool:
            std = math.sqrt(proportion * (1 - proportion))
            return difference > max(min_difference, MIN_STANDARD_ERRORS * sample_size_factor * std)

        metrics = self.figures
        phrases = []
        if is_significant(
            metrics["unknown_share"] - baseline.unknown_share,
            MIN_UNKNOWN_FRACTION_INCREASE,
            proportion=max(MIN_BASELINE_UNKNOWN_FRACTION, baseline.unknown_share),
        ):
            phrases.append("more are unknown")
        if is_significant(
            baseline.mean_confidence - metrics["mean_confidence"],
            MIN_CONFIDENCE_DECREASE,
            proportion=baseline.mean_confidence,
        ):
            phrases.append("confidence is lower")

        # Test only the class whose fraction of the predictions increased most.
        classes = self.model_metadata.classes
        fractions = {name: self.label_counts[name] / prediction_count for name in classes}
        baseline_fractions = dict(zip(classes, baseline.answer_shares, strict=True))
        label = max(classes, key=lambda name: fractions[name] - baseline_fractions[name])
        fraction = fractions[label]
        baseline_fraction = baseline_fractions[label]
        if is_significant(
            fraction - baseline_fraction,
            MIN_CLASS_FRACTION_INCREASE,
            proportion=(fraction + baseline_fraction) / 2,
        ):
            phrases.append(f"{fraction:.0%} are called {label}, against {baseline_fraction:.0%}")
        return phrases

    def _count_correct_predictions(self, scores: list[Score]) -> None:
        for score in scores:
            if score.status == "error":
                continue
            directory = os.path.dirname(score.path)
            true_label = self._get_true_label(directory)
            if true_label:
                self.labeled_counts[score.status] += 1
                self.correct_counts[score.status] += int(score.label == true_label)
            else:
                self.unlabeled_counts[directory or os.curdir] += 1

    def _find_directory_class(self, directory: str) -> str:
        """Return the innermost class name in the path of `directory`, or "" if there is none.

        A sibling of a class directory is a class that the model lacks, so it does not inherit a
        label from its ancestors.
        """
        path = Path(os.path.abspath(directory))
        ancestors = [path, *path.parents]
        for index, ancestor in enumerate(ancestors):
            class_name = self._match_class_name(ancestor.name)
            if class_name:
                is_other_class = any(map(self._is_class_parent, ancestors[1 : index + 1]))
                return "" if is_other_class else class_name
        return ""

    def _has_class_subdirectory(self, directory: Path) -> bool:
        _, subdirectory_names, _ = next(os.walk(directory), ("", [], []))
        return any(map(self._match_class_name, subdirectory_names))

    def _match_class_name(self, directory_name: str) -> str:
        """Return the class of that name or "". An exact match precedes a case-insensitive one."""
        name = unicodedata.normalize("NFC", directory_name)
        return self._classes_by_name.get(name) or self._classes_by_name.get(name.casefold(), "")
