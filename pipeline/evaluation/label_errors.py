"""Finds likely label errors by leave-one-out ridge regression on the network's features."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.formats.packed_dataset import Labels
from pipeline.models.inference import Features

RIDGE_PENALTY_PER_FEATURE = 0.7
LABEL_ERROR_THRESHOLD = (
    0.3  # a label that scores above this value is reported as a likely label error
)
BATCH_SIZE = 4096
NORMALIZATION_SAMPLE_SIZE = 4096


class LabelErrorScores(NamedTuple):
    """Each array has one value per image."""

    # The regression output for the alternative label minus that for the label; about -1 to 1.
    scores: NDArray[np.float32]
    # The class with the highest regression output, other than the label.
    alternative_labels: Labels


def score_label_errors(features: Features, labels: Labels, class_count: int) -> LabelErrorScores:
    """Score each label by how strongly a model fitted to all other images contradicts it.

    Ridge regression has closed-form leave-one-out predictions, so no image influences its own
    score, and two passes over `features` are enough.
    """
    sample = features[:: max(1, len(features) // NORMALIZATION_SAMPLE_SIZE)].astype(np.float32)
    mean = sample.mean(0)
    std = sample.std(0) + 0.01 * sample.std() + 1e-6
    # Weight by 1 / sqrt(class size). Otherwise, all images of a rare class get high error scores.
    weights = np.bincount(labels)[labels] ** -0.5
    weights /= weights.mean()

    # First pass: solve the weighted normal equations.
    input_size = len(mean) + 1  # the features and the intercept
    gram_matrix = RIDGE_PENALTY_PER_FEATURE * input_size * np.eye(input_size)
    class_sums = np.zeros((class_count, input_size))
    for rows, inputs in _iterate_regression_inputs(features, mean, std):
        weighted_inputs = inputs * weights[rows, None]
        gram_matrix += weighted_inputs.T @ inputs
        np.add.at(class_sums, labels[rows], weighted_inputs)
    inverse_gram_matrix = np.linalg.inv(gram_matrix)
    coefficients = inverse_gram_matrix @ class_sums.T

    # Second pass: remove each image's own contribution from its outputs.
    scores = np.empty(len(labels), np.float32)
    alternative_labels = np.empty_like(labels)
    for rows, inputs in _iterate_regression_inputs(features, mean, std):
        label_indices = (np.arange(len(inputs)), labels[rows])
        leverage = ((inputs @ inverse_gram_matrix) * inputs).sum(1) * weights[rows]
        outputs = inputs @ coefficients
        outputs[label_indices] -= leverage
        outputs /= (1 - leverage)[:, None]
        label_outputs = outputs[label_indices]
        outputs[label_indices] = -np.inf
        scores[rows] = outputs.max(1) - label_outputs
        alternative_labels[rows] = outputs.argmax(1)
    return LabelErrorScores(scores, alternative_labels)


def _iterate_regression_inputs(
    features: Features, mean: NDArray[np.float32], std: NDArray[np.float32]
) -> Iterator[tuple[slice, NDArray[np.float64]]]:
    """Yield the rows of each batch, and its standardized features with an intercept column."""
    # The constant is so large that the ridge penalty on its coefficient is negligible.
    intercept_scaling = 10 * len(mean) ** 0.5
    for start in range(0, len(features), BATCH_SIZE):
        rows = slice(start, start + BATCH_SIZE)
        standardized = (features[rows].astype(np.float64) - mean) / std
        yield rows, np.column_stack([standardized, np.full(len(standardized), intercept_scaling)])
