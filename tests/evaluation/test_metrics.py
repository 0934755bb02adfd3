"""Classification metrics, compared with scikit-learn and SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import precision_recall_fscore_support

from pipeline.evaluation.metrics import ClassificationMetrics


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=80))
def test_metrics_match_scikit_learn_and_scipy(label_prediction_pairs):
    labels, predictions = np.transpose(label_prediction_pairs)
    metrics = ClassificationMetrics.from_scores(list("abcd"), labels, np.eye(4)[predictions])

    expected_precision, expected_recall, _, _ = precision_recall_fscore_support(
        labels, predictions, labels=range(4), zero_division=np.nan
    )
    precision = np.array([result.precision for result in metrics.class_results], float)
    recall = np.array([result.recall for result in metrics.class_results], float)
    assert np.allclose(precision, expected_precision, equal_nan=True)
    assert np.allclose(recall, expected_recall, equal_nan=True)

    correct_count = int((labels == predictions).sum())
    expected_interval = binomtest(correct_count, len(labels)).proportion_ci(method="wilson")
    assert metrics.accuracy_interval == pytest.approx(tuple(expected_interval), abs=1e-6)
