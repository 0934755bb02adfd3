"""Computes the novelty threshold and the precision curve from validation outputs."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pipeline.evaluation.calibration import compute_accuracy_by_coverage
from pipeline.formats.model_metadata import ModelMetadata, ValidationStatistics
from pipeline.formats.packed_dataset import Labels
from pipeline.scoring.onnx_model import ModelOutputs

FALSE_UNKNOWN_RATE = 0.012  # the target fraction of in-distribution images scored as unknown
UNKNOWN_THRESHOLD_MARGIN = 1e-4
MIN_VALIDATION_DISTANCES = 300  # with fewer, the reference images' distances are included
MAX_CURVE_POINTS = 300  # of the stored precision curve, not counting its last point


def add_thresholds(
    metadata: ModelMetadata,
    val_outputs: ModelOutputs,
    val_labels: Labels,
    reference_distances: NDArray[np.float32],
) -> ModelMetadata:
    """Return `metadata` with the novelty threshold and, given labels, the validation statistics."""
    unknown_threshold = compute_unknown_threshold(val_outputs, reference_distances)
    image_count = len(val_labels)
    if not image_count:
        return replace(metadata, unknown_above=unknown_threshold)
    predictions = val_outputs.probabilities.argmax(1)
    confidences = val_outputs.probabilities.max(1)
    class_fractions = np.bincount(predictions, minlength=len(metadata.classes)) / image_count
    statistics = ValidationStatistics(
        images=image_count,
        answer_shares=class_fractions.round(4).tolist(),
        mean_confidence=float(confidences.mean()),
        unknown_share=float((val_outputs.novelty > unknown_threshold).mean()),
        precision_from=compute_precision_curve(confidences, predictions == val_labels),
    )
    return replace(metadata, unknown_above=unknown_threshold, validation=statistics)


def compute_unknown_threshold(
    val_outputs: ModelOutputs, reference_distances: NDArray[np.float32]
) -> float:
    """Return the novelty that about FALSE_UNKNOWN_RATE of new in-distribution images exceed."""
    distances = val_outputs.novelty
    if len(distances) < MIN_VALIDATION_DISTANCES:
        distances = np.concatenate([distances, reference_distances])
    quantile = np.quantile(distances, 1 - FALSE_UNKNOWN_RATE, method="weibull")
    return float(quantile) + UNKNOWN_THRESHOLD_MARGIN


def compute_precision_curve(
    confidences: NDArray[np.float32], is_correct: NDArray[np.bool_]
) -> list[tuple[float, float]]:
    """Return (confidence threshold, precision) pairs, both strictly increasing.

    A threshold is included only if it gives a higher precision than every lower threshold.
    """
    sorted_confidences = np.sort(confidences)
    precisions = compute_accuracy_by_coverage(confidences, is_correct)[::-1]
    # A threshold cannot separate equal confidences, so only the first of each is a candidate.
    _, first_indices = np.unique(sorted_confidences, return_index=True)
    points = []
    best_precision = -math.inf
    for index in first_indices:
        if precisions[index] > best_precision:
            best_precision = float(precisions[index])
            points.append((float(sorted_confidences[index]), best_precision))
    step = math.ceil(len(points) / MAX_CURVE_POINTS)
    return [*points[:-1:step], points[-1]]
