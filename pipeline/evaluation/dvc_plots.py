"""Writes the data files of `dvc plots`.

They are JSON because a CSV reader can interpret a class name as a formula or a number.
"""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np

from pipeline.evaluation.metrics import ClassificationMetrics
from pipeline.evaluation.plots import TrainingCurves


def save_dvc_plot_data(
    output_directory: Path, test_metrics: ClassificationMetrics, curves: TrainingCurves
) -> None:
    tables: dict[str, object] = {
        "per_class": [asdict(result) for result in test_metrics.class_results],
        "confusion": _build_confusion_rows(test_metrics),
    }
    for name in ("train_loss", "epoch_val_accuracy"):
        tables[name] = [{"step": step, name: value} for step, value in curves.get(name, [])]
    for name, rows in tables.items():
        (output_directory / f"{name}.json").write_bytes(json.dumps(rows).encode())


def _build_confusion_rows(metrics: ClassificationMetrics) -> list[dict[str, str]]:
    """Return one row per image, because DVC's confusion template counts the rows itself."""
    # The stored key "answer" holds the predicted class.
    return [
        {"true_class": metrics.classes[row], "answer": metrics.classes[column]}
        for row, column in np.argwhere(metrics.confusion_matrix)
        for _ in range(metrics.confusion_matrix[row, column])
    ]
