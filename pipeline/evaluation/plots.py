"""Plots the training curves, confusion matrix and calibration for the report and for MLflow."""

import warnings
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from pipeline.evaluation.calibration import (
    compute_accuracy_by_coverage,
    compute_calibration_error,
    compute_reliability_curve,
)
from pipeline.evaluation.evaluator import Evaluation
from pipeline.evaluation.metrics import ClassificationMetrics

TrainingCurves = dict[str, list[tuple[int, float]]]  # (step, value) points by metric name

PLOT_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a class name may contain dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "savefig.dpi": 120,
}
MIN_PLOTTED_COVERAGE = 0.1  # the accuracy of fewer images is mostly noise
MAX_HEATMAP_CLASS_COUNT = 30  # with more classes, the cells would be too small to see
MAX_TICK_LABEL_LENGTH = 20
MAX_UNROTATED_TICK_LABEL_LENGTH = 3
# The font covers Latin, Greek and Cyrillic. The report's tables show names in any script.
MAX_SUPPORTED_CHARACTER = "\u052f"


def save_plots(output_directory: Path, evaluation: Evaluation, curves: TrainingCurves) -> None:
    test_metrics = evaluation.splits["test"].metrics
    with mpl.rc_context(PLOT_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        _plot_training_curves(curves).savefig(output_directory / "curves.png")
        _plot_confusion_matrix(test_metrics).savefig(output_directory / "confusion.png")
        _plot_confidence(evaluation).savefig(output_directory / "confidence.png")


def _plot_training_curves(curves: TrainingCurves) -> Figure:
    figure = Figure(figsize=(9, 3.2))
    figure.subplots_adjust(left=0.08, right=0.98, bottom=0.16, top=0.9, wspace=0.25)
    loss_axes, accuracy_axes = figure.subplots(1, 2, sharex=True)
    loss_axes.set(title="Loss", xlabel="step")
    loss_axes.plot(*np.transpose(curves["train_loss"]), label="training")
    if "val_loss" in curves:
        loss_axes.plot(*np.transpose(curves["val_loss"]), ".-", label="validation")
        accuracy_axes.plot(*np.transpose(curves["epoch_val_accuracy"]), ".-", color="C1")
        accuracy_axes.set(title="Validation accuracy", xlabel="step")
        _, auto_top = accuracy_axes.get_ylim()
        accuracy_axes.set_ylim(top=min(1.002, auto_top))
        accuracy_axes.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        accuracy_axes.remove()
    loss_axes.set_ylim(bottom=0)
    loss_axes.legend()
    return figure


def _plot_confidence(evaluation: Evaluation) -> Figure:
    figure = Figure(figsize=(9, 3.6))
    figure.subplots_adjust(left=0.09, right=0.98, bottom=0.14, top=0.9, wspace=0.3)
    reliability_axes, coverage_axes = figure.subplots(1, 2)
    _draw_reliability_diagram(reliability_axes, evaluation)
    _draw_accuracy_by_coverage(coverage_axes, evaluation)
    for axes in (reliability_axes, coverage_axes):
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend()
    return figure


def _draw_reliability_diagram(axes: Axes, evaluation: Evaluation) -> None:
    test_split = evaluation.splits["test"]
    series = [("uncalibrated", test_split.uncalibrated_confidence, "C7")]
    if "val" in evaluation.splits:
        series.append(("calibrated", test_split.confidence, "C0"))

    diagonal_start = 0.9
    for name, confidence, color in series:
        curve = compute_reliability_curve(confidence, test_split.is_correct)
        calibration_error = compute_calibration_error(confidence, test_split.is_correct)
        label = f"{name}: ECE {calibration_error:.1%}"
        axes.plot(curve.mean_confidence, curve.accuracy, "o-", color=color, label=label)
        diagonal_start = min(diagonal_start, curve.mean_confidence.min(), curve.accuracy.min())
    axes.plot([diagonal_start, 1], [diagonal_start, 1], ":", color="black", linewidth=1)
    axes.set(title="Calibration on the test split", xlabel="confidence", ylabel="accuracy")


def _draw_accuracy_by_coverage(axes: Axes, evaluation: Evaluation) -> None:
    for split_name, label, color in (("val", "validation", "C1"), ("test", "test", "C0")):
        if split_name not in evaluation.splits:
            continue
        split = evaluation.splits[split_name]
        accuracy = compute_accuracy_by_coverage(split.confidence, split.is_correct)
        coverage = np.arange(1, len(accuracy) + 1) / len(accuracy)
        is_plotted = coverage >= MIN_PLOTTED_COVERAGE
        axes.plot(coverage[is_plotted], accuracy[is_plotted], color=color, label=label)
    axes.set(title="Accuracy by coverage", xlabel="coverage (most confident predictions first)")
    # Limit the margin above 100% to a twentieth of the axis range.
    auto_bottom, auto_top = axes.get_ylim()
    axes.set_ylim(top=min(1 + (auto_top - auto_bottom) / 20, auto_top))


def _plot_confusion_matrix(metrics: ClassificationMetrics) -> Figure:
    class_count = len(metrics.classes)
    is_heatmap = class_count <= MAX_HEATMAP_CLASS_COUNT
    size_inches = 3 + 0.35 * class_count if is_heatmap else 7
    figure = Figure(figsize=(size_inches, size_inches), layout="constrained")
    axes = figure.subplots()
    axes.set(title="Confusion matrix (test split)", xlabel="predicted class", ylabel="true class")
    if is_heatmap:
        _draw_confusion_heatmap(axes, metrics)
    else:
        _draw_confusion_scatter(axes, metrics)
    return figure


def _draw_confusion_scatter(axes: Axes, metrics: ClassificationMetrics) -> None:
    rows, columns = np.nonzero(metrics.confusion_matrix)
    is_diagonal = rows == columns
    colors = np.where(is_diagonal, "#74c476", "#cb181d")  # green, red
    marker_sizes = np.where(
        is_diagonal, 4, 4 * metrics.confusion_matrix[rows, columns].clip(max=25)
    )
    axes.scatter(columns + 1, rows + 1, marker_sizes, colors, linewidths=0)
    axis_limit = len(metrics.classes) + 1
    title = "Confusion matrix (test split), by class number"
    axes.set(title=title, xlim=(0, axis_limit), ylim=(axis_limit, 0))


def _draw_confusion_heatmap(axes: Axes, metrics: ClassificationMetrics) -> None:
    # Errors have a separate color scale, because the diagonal would dominate a common one.
    is_diagonal = np.eye(len(metrics.classes), dtype=bool)
    error_counts = np.where(is_diagonal, np.nan, metrics.confusion_matrix)
    axes.imshow(np.where(is_diagonal, 0.3, np.nan), cmap="Greens", vmin=0, vmax=1)
    axes.imshow(error_counts, cmap="Reds", vmin=0, vmax=2 * max(1, np.nanmax(error_counts)))
    _set_class_ticks(axes, metrics.classes)
    for row, column in np.argwhere(metrics.confusion_matrix):
        cell_text = str(metrics.confusion_matrix[row, column])
        axes.text(column, row, cell_text, ha="center", va="center", size=9, in_layout=False)


def _set_class_ticks(axes: Axes, classes: list[str]) -> None:
    if max("".join(classes)) > MAX_SUPPORTED_CHARACTER:
        tick_labels = [f"class {number}" for number in range(1, len(classes) + 1)]
    else:
        tick_labels = [_truncate_tick_label(name) for name in classes]

    positions = range(len(classes))
    if max(map(len, tick_labels)) > MAX_UNROTATED_TICK_LABEL_LENGTH:
        axes.set_xticks(positions, tick_labels, rotation=45, ha="right")
    else:
        axes.set_xticks(positions, tick_labels, rotation=0, ha="center")
    axes.set_yticks(positions, tick_labels)


def _truncate_tick_label(label: str) -> str:
    if len(label) <= MAX_TICK_LABEL_LENGTH:
        return label
    return f"{label[: MAX_TICK_LABEL_LENGTH - 1]}…"
