"""Label error detection on synthetic features."""

import numpy as np

from pipeline.evaluation.label_errors import LABEL_ERROR_THRESHOLD, score_label_errors


def test_only_corrupted_labels_exceed_the_threshold_despite_a_rare_class():
    rng = np.random.default_rng(0)
    true_labels = np.repeat([0, 1, 2], [150, 130, 12])
    class_means = rng.normal(size=(3, 400))
    features = class_means[true_labels] + 2 * rng.normal(size=(len(true_labels), 400))
    corrupted_indices = [3, 70, 200, 290]
    labels = true_labels.copy()
    labels[corrupted_indices] = (true_labels[corrupted_indices] + 1) % 3

    result = score_label_errors(features.astype(np.float16), labels, class_count=3)

    assert np.flatnonzero(result.scores > LABEL_ERROR_THRESHOLD).tolist() == corrupted_indices
    suggested_labels = result.alternative_labels[corrupted_indices]
    assert suggested_labels.tolist() == true_labels[corrupted_indices].tolist()
