import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from pipeline.export.int8.selection import (
    MIN_COMPARISON_IMAGES,
    QuantizationRejectedError,
    _split_training_images,
    evaluate_agreement,
    is_agreement_significant,
)


def evaluate_error_counts(fp32_error_count, int8_error_count):
    """Evaluate two models that misclassify the first images of a validation split of 1,000."""
    rows = np.arange(1000)
    labels = np.zeros(len(rows), np.int64)
    fp32_predictions = np.where(rows < fp32_error_count, 1, labels)
    int8_predictions = np.where(rows < int8_error_count, 1, labels)
    return evaluate_agreement(fp32_predictions, int8_predictions, labels)


def test_int8_is_accepted_without_a_significant_accuracy_loss():
    assert evaluate_error_counts(fp32_error_count=0, int8_error_count=4).is_acceptable
    assert evaluate_error_counts(fp32_error_count=6, int8_error_count=0).is_acceptable


def test_int8_is_rejected_for_a_significant_accuracy_loss():
    result = evaluate_error_counts(fp32_error_count=0, int8_error_count=6)
    assert not result.is_acceptable
    assert "misclassifies 6" in result.reason


def test_int8_is_rejected_for_low_agreement_even_if_more_accurate():
    result = evaluate_error_counts(fp32_error_count=11, int8_error_count=0)
    assert not result.is_acceptable
    assert "99% is required" in result.reason


@given(image_count=st.integers(1, 10_000), changed_count=st.integers(0, 120))
def test_agreement_significance_matches_the_binomial_test(image_count, changed_count):
    p_value = binom.cdf(changed_count, image_count, 0.01)
    assert is_agreement_significant(changed_count, image_count) == (p_value < 0.05)


def test_perfect_agreement_is_significant_on_the_smallest_comparison_set():
    assert is_agreement_significant(changed_count=0, image_count=MIN_COMPARISON_IMAGES)


@given(train_count=st.integers(1, 400), val_count=st.integers(0, 99))
def test_rejection_states_exactly_how_many_images_are_missing(train_count, val_count):
    with pytest.raises(QuantizationRejectedError) as error:
        _split_training_images(np.zeros(train_count), val_count)
    shortfalls = {
        name: int(count) for count, name in re.findall(r"(\d+) more (\w+)", str(error.value))
    }
    train_count += shortfalls["training"]
    val_count += shortfalls.get("validation", 0)

    _, extra_images = _split_training_images(np.zeros(train_count), val_count)
    assert val_count + len(extra_images) == MIN_COMPARISON_IMAGES
    with pytest.raises(QuantizationRejectedError, match="needs 1 more training"):
        _split_training_images(np.zeros(train_count - 1), val_count)
