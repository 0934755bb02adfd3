"""The metrics that the evaluate stage stores."""

import numpy as np

from pipeline.evaluation.evaluator import Evaluation


def test_metrics_include_balanced_accuracy_and_accuracy_without_leaked_images():
    evaluation = Evaluation.from_logits(
        classes=list("abc"),
        labels={"test": np.array([0, 0, 0, 1])},
        logits={"test": np.eye(3, dtype=np.float32)[[0, 0, 0, 0]]},
        leak_masks={"test": np.array([True, True, False, False])},
        single_view_logits={},
    )
    metrics = evaluation.collect_metrics()
    assert metrics["test_accuracy"] == 0.75
    assert metrics["test_balanced_accuracy"] == 0.5
    assert metrics["test_accuracy_without_copies"] == 0.5
