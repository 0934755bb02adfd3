import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline.export.thresholds import compute_precision_curve
from pipeline.formats.model_metadata import ValidationStatistics

UNREACHABLE_THRESHOLD = 2


@given(
    predictions=st.lists(st.tuples(st.integers(50, 100), st.booleans()), min_size=1),
    precision=st.floats(0.1, 1),
)
def test_confidence_threshold_is_the_lowest_that_reaches_the_precision(predictions, precision):
    confidences = np.array([percentage for percentage, _ in predictions]) / 100
    is_correct = np.array([correct for _, correct in predictions])
    statistics = ValidationStatistics(
        images=0,
        answer_shares=[],
        mean_confidence=0,
        unknown_share=0,
        precision_from=compute_precision_curve(confidences, is_correct),
    )
    sufficient_thresholds = [
        threshold
        for threshold in confidences
        if is_correct[confidences >= threshold].mean() >= precision
    ]
    expected_threshold = min(sufficient_thresholds, default=UNREACHABLE_THRESHOLD)
    assert statistics.get_confidence_threshold(precision) == expected_threshold
