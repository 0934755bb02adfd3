"""Calibrates a network's logits on the held-out splits and computes their metrics."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from pipeline.evaluation.calibration import compute_calibration_error, fit_temperature
from pipeline.evaluation.metrics import ClassificationMetrics
from pipeline.formats.packed_dataset import Labels

METRIC_DECIMALS = 5


@dataclass(frozen=True)
class SplitEvaluation:
    """The metrics of one split. Each array has one value per image."""

    metrics: ClassificationMetrics
    predictions: Labels
    is_correct: NDArray[np.bool_]
    uncalibrated_confidence: NDArray[np.float32]
    confidence: NDArray[np.float32]
    # None unless some of the images are leaked, that is, have a duplicate in another split.
    metrics_without_leaks: ClassificationMetrics | None
    # None unless the model uses test-time augmentation.
    single_view_accuracy: float | None


@dataclass(frozen=True)
class Evaluation:
    temperature: float
    splits: dict[str, SplitEvaluation]  # "test", and "val" if the dataset has that split

    @classmethod
    def from_logits(
        cls,
        classes: list[str],
        labels: dict[str, Labels],
        logits: dict[str, NDArray[np.float32]],
        leak_masks: dict[str, NDArray[np.bool_]],
        single_view_logits: dict[str, NDArray[np.float32]],
    ) -> Self:
        """Fit the temperature on the validation split, and evaluate every split in `logits`.

        Each dictionary is keyed by split name. `leak_masks` may omit a split that has no leaked
        images, and `single_view_logits` is empty without test-time augmentation.
        """
        temperature = fit_temperature(logits["val"], labels["val"]) if "val" in logits else 1.0
        splits = {
            name: _evaluate_split(
                classes,
                labels[name],
                logits[name],
                temperature,
                leak_masks.get(name),
                single_view_logits.get(name),
            )
            for name in logits
        }
        return cls(temperature, splits)

    def collect_metrics(self) -> dict[str, float]:
        """Return the scalar metrics under the names that metrics.json and MLflow use."""
        values = {}
        for name, split in self.splits.items():
            balanced_accuracy = split.metrics.balanced_accuracy
            values[f"{name}_accuracy"] = split.metrics.accuracy
            values[f"{name}_balanced_accuracy"] = round(balanced_accuracy, METRIC_DECIMALS)
            if split.single_view_accuracy is not None:
                values[f"{name}_single_view_accuracy"] = split.single_view_accuracy
            if split.metrics_without_leaks and split.metrics_without_leaks.image_count:
                values[f"{name}_accuracy_without_copies"] = split.metrics_without_leaks.accuracy

        test_split = self.splits["test"]
        interval = test_split.metrics.accuracy_interval
        calibration_error = compute_calibration_error(test_split.confidence, test_split.is_correct)
        values["test_accuracy_low"] = round(interval.low, METRIC_DECIMALS)
        values["test_accuracy_high"] = round(interval.high, METRIC_DECIMALS)
        values["test_calibration_error"] = round(calibration_error, METRIC_DECIMALS)
        return values


def _evaluate_split(
    classes: list[str],
    labels: Labels,
    logits: NDArray[np.float32],
    temperature: float,
    is_leaked: NDArray[np.bool_] | None,
    single_view_logits: NDArray[np.float32] | None,
) -> SplitEvaluation:
    metrics_without_leaks = None
    if is_leaked is not None and is_leaked.any():
        metrics_without_leaks = ClassificationMetrics.from_scores(
            classes, labels[~is_leaked], logits[~is_leaked]
        )

    single_view_accuracy = None
    if single_view_logits is not None:
        single_view_metrics = ClassificationMetrics.from_scores(classes, labels, single_view_logits)
        single_view_accuracy = single_view_metrics.accuracy

    predictions = logits.argmax(1)
    return SplitEvaluation(
        metrics=ClassificationMetrics.from_scores(classes, labels, logits),
        predictions=predictions,
        is_correct=predictions == labels,
        uncalibrated_confidence=softmax(logits, axis=1).max(1),
        confidence=softmax(logits / temperature, axis=1).max(1),
        metrics_without_leaks=metrics_without_leaks,
        single_view_accuracy=single_view_accuracy,
    )
