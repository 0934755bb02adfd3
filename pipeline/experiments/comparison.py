"""Compare two models' predictions on the held-out images that they have in common."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pipeline.evaluation.significance import SIGNIFICANCE_LEVEL, compute_sign_test_p_value
from pipeline.experiments.class_changes import ClassChanges, find_class_changes
from pipeline.experiments.model_results import ModelResults
from pipeline.formats.predictions import Prediction

HeldOutSplit = Literal["val", "test"]
SPLIT_DISPLAY_NAMES = {"val": "validation", "test": "test"}


class SplitAccuracy(NamedTuple):
    """One model's result on all of its own images in a split, with its own labels."""

    image_count: int
    correct_count: int

    def format_summary(self) -> str:
        if not self.image_count:
            return "has no such images"
        return f"has {self.correct_count / self.image_count:.2%} on {self.image_count:,}"


class PairedPrediction(NamedTuple):
    """Both models' predicted labels for one image."""

    image_name: str
    label: str
    baseline_prediction: str
    candidate_prediction: str


@dataclass(frozen=True)
class Comparison:
    """A paired comparison of a candidate model with a baseline model."""

    split: HeldOutSplit
    image_count: int  # The compared images: both models have them, and both have their class.
    baseline_correct_count: int
    fixed: list[PairedPrediction]  # Only the candidate is correct.
    broken: list[PairedPrediction]  # Only the baseline is correct.
    relabeled_count: int  # Of the compared images.
    class_changes: ClassChanges
    baseline_total: SplitAccuracy
    candidate_total: SplitAccuracy

    @property
    def accuracy_delta(self) -> float:
        """The candidate's accuracy minus the baseline's."""
        return (len(self.fixed) - len(self.broken)) / self.image_count

    @property
    def p_value(self) -> float:
        """The two-sided p-value of McNemar's exact test that the models are equally accurate."""
        smaller_count, larger_count = sorted([len(self.fixed), len(self.broken)])
        return min(1, 2 * compute_sign_test_p_value(smaller_count, larger_count))

    @property
    def is_significant(self) -> bool:
        return self.p_value < SIGNIFICANCE_LEVEL

    def format_summary(self) -> str:
        baseline_accuracy = self.baseline_correct_count / self.image_count
        candidate_accuracy = baseline_accuracy + self.accuracy_delta
        return (
            f"{baseline_accuracy:.2%} to {candidate_accuracy:.2%}, with {len(self.fixed):,} fixed "
            f"and {len(self.broken):,} broken (p = {self.p_value:.2g})"
        )

    def format_data_changes(self, baseline_name: str, candidate_name: str) -> Iterator[str]:
        """Yield a line for each difference in classes, images or labels that limits the result."""
        yield from self.class_changes.format_lines()
        split_name = SPLIT_DISPLAY_NAMES[self.split]
        if self.image_count < max(
            self.baseline_total.image_count, self.candidate_total.image_count
        ):
            yield (
                f"The data has changed, so only the {self.image_count:,} {split_name} images that "
                "both models have, in classes that both have, are compared."
            )
            yield (
                f"Accuracy on each model's own {split_name} images: {baseline_name} "
                f"{self.baseline_total.format_summary()}, and {candidate_name} "
                f"{self.candidate_total.format_summary()}."
            )
        if self.relabeled_count:
            yield (
                f"Relabeled images: {self.relabeled_count:,}. "
                f"The labels of {candidate_name} are used."
            )


def compare_models(
    baseline_results: ModelResults, candidate_results: ModelResults, split: HeldOutSplit
) -> Comparison:
    """Compare the predictions on the images of `split` that both models have.

    If an image was relabeled, the candidate's label is used, because it is the more recent one.
    Images of a changed class are omitted: one model would be wrong on them by definition.
    """
    baseline = baseline_results.predictions[split]
    candidate = candidate_results.predictions[split]
    class_changes = find_class_changes(
        baseline_results.classes, candidate_results.classes, baseline, candidate
    )
    changed_classes = class_changes.names
    shared_keys = [
        key
        for key in candidate
        if key in baseline
        and changed_classes.isdisjoint([baseline[key].label, candidate[key].label])
    ]
    baseline_correct_count = 0
    fixed = []
    broken = []
    for key in shared_keys:
        pair = PairedPrediction(
            image_name=candidate[key].name,
            label=candidate[key].label,
            baseline_prediction=baseline[key].predicted_label,
            candidate_prediction=candidate[key].predicted_label,
        )
        is_candidate_correct = pair.candidate_prediction == pair.label
        if pair.baseline_prediction == pair.label:
            baseline_correct_count += 1
            if not is_candidate_correct:
                broken.append(pair)
        elif is_candidate_correct:
            fixed.append(pair)
    return Comparison(
        split=split,
        image_count=len(shared_keys),
        baseline_correct_count=baseline_correct_count,
        fixed=fixed,
        broken=broken,
        relabeled_count=sum(baseline[key].label != candidate[key].label for key in shared_keys),
        class_changes=class_changes,
        baseline_total=_count_correct_predictions(baseline),
        candidate_total=_count_correct_predictions(candidate),
    )


def _count_correct_predictions(predictions: dict[str, Prediction]) -> SplitAccuracy:
    correct_count = sum(row.predicted_label == row.label for row in predictions.values())
    return SplitAccuracy(image_count=len(predictions), correct_count=correct_count)
