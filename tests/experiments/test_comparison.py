"""The paired comparison of two models, and the promotion rule that uses it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from pipeline.experiments.comparison import compare_models
from pipeline.experiments.model_results import ModelResults
from pipeline.experiments.promotion import find_rejection_reason
from pipeline.formats.predictions import Prediction
from tests.tracking.helpers import create_predictions

IMAGE_COUNT = 2000
MARGIN = 0.005


def compare_predictions(baseline, candidate):
    """Compare two models whose classes are the labels and predicted labels of their images."""
    results = []
    for predictions in (baseline, candidate):
        classes = {label for _, *labels in predictions.values() for label in labels}
        results.append(ModelResults(sorted(classes), {"val": predictions, "test": {}}))
    return compare_models(*results, "val")


def create_comparison(fixed_count, broken_count, image_count=IMAGE_COUNT):
    results = []
    for errors in ("b" * fixed_count, "a" * fixed_count + "b" * broken_count):
        predictions = create_predictions("a" * image_count, errors.ljust(image_count, "a"))
        results.append(ModelResults(["a", "b"], {"val": predictions, "test": {}}))
    return compare_models(*results, "val")


@given(st.integers(0, 900), st.integers(1, 900))
def test_p_value_matches_scipy(fixed_count, broken_count):
    comparison = create_comparison(fixed_count, broken_count)
    expected_p_value = binomtest(fixed_count, fixed_count + broken_count).pvalue
    assert comparison.p_value == pytest.approx(expected_p_value, abs=1e-9)
    assert comparison.accuracy_delta == (fixed_count - broken_count) / IMAGE_COUNT


def test_changed_data_is_compared_on_shared_images_with_the_candidate_labels():
    baseline = {
        "1": Prediction("x", "a", "a"),
        "2": Prediction("y", "a", "b"),
        "3": Prediction("z", "a", "a"),
    }
    candidate = {
        "1": Prediction("x", "b", "b"),
        "2": Prediction("y", "a", "b"),
        "4": Prediction("w", "a", "b"),
    }
    comparison = compare_predictions(baseline, candidate)
    assert comparison.image_count == 2
    assert comparison.relabeled_count == 1
    assert "The data has changed" in next(comparison.format_data_changes("A", "B"))
    assert comparison.accuracy_delta == 0.5


@pytest.mark.parametrize(("fixed_count", "broken_count"), [(20, 5), (20, 25)])
def test_promotion_accepts_a_better_or_insignificantly_worse_model(fixed_count, broken_count):
    assert find_rejection_reason(create_comparison(fixed_count, broken_count), MARGIN) is None


@pytest.mark.parametrize(
    ("fixed_count", "broken_count", "image_count", "expected_prefix"),
    [
        (100, 120, IMAGE_COUNT, "the validation accuracy is 1.00 percentage points below"),
        (0, 8, IMAGE_COUNT, "the drop in validation accuracy is within --margin"),
        (5, 0, 10, "the model has 10"),
    ],
)
def test_promotion_states_the_rejection_reason(
    fixed_count, broken_count, image_count, expected_prefix
):
    comparison = create_comparison(fixed_count, broken_count, image_count)
    assert find_rejection_reason(comparison, MARGIN).startswith(expected_prefix)


def test_promotion_rejects_swapped_class_names():
    labels = "abc" * 30
    swapped_labels = "bac" * 30
    comparison = compare_predictions(
        create_predictions(labels, labels), create_predictions(swapped_labels, "bbc" * 30)
    )
    assert comparison.class_changes.redefined == ["a", "b"]
    assert comparison.fixed == []
    assert "relabeled" in find_rejection_reason(comparison, MARGIN)


def test_promotion_accepts_a_corrected_label_in_a_small_class():
    labels = "ab" * 20
    comparison = compare_predictions(
        create_predictions(labels + "c", labels + "c"),
        create_predictions(labels + "ac", labels + "ac"),
    )
    assert find_rejection_reason(comparison, MARGIN) is None


def test_images_moved_to_a_new_class_do_not_hide_a_loss_on_the_other_images():
    labels = "a" * 50 + "b" * 50
    new_labels = "c" * 20 + labels[20:]
    comparison = compare_predictions(
        create_predictions(labels, labels),
        create_predictions(new_labels, new_labels[:90] + "a" * 10),
    )
    assert "12.50 percentage points below" in find_rejection_reason(comparison, MARGIN)
