"""Temperature scaling (Guo et al., 2017), and measures of how reliable confidences are.

Temperature scaling changes the confidence of a prediction, but never its class.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import softmax

from pipeline.formats.packed_dataset import Labels

MIN_TEMPERATURE = 1 / 20
MAX_TEMPERATURE = 20.0
MIN_IMAGES_PER_BIN = 15
MAX_BIN_COUNT = 15


class ReliabilityCurve(NamedTuple):
    """Each array has one value per confidence bin, in order of increasing confidence."""

    mean_confidence: NDArray[np.float64]
    accuracy: NDArray[np.float64]
    image_count: NDArray[np.float64]


def fit_temperature(logits: NDArray[np.float32], labels: Labels) -> float:
    """Return the divisor of `logits` that maximizes the likelihood of `labels`."""
    image_count = len(labels)
    # Without label smoothing, a split with no errors would drive every confidence to 100%.
    smoothing = 1 / (image_count + 1)
    shifted_logits = logits.astype(np.float64) - logits.max(1, keepdims=True)
    mean_label_logit = shifted_logits[np.arange(image_count), labels].mean()
    target_logit = (1 - smoothing) * mean_label_logit + smoothing * shifted_logits.mean()

    def compute_residual(temperature: float) -> float:
        """Return a value that decreases with the temperature, and is 0 at the optimum."""
        probabilities = softmax(shifted_logits / temperature, axis=1)
        return float((probabilities * shifted_logits).sum(1).mean() - target_logit)

    if compute_residual(MIN_TEMPERATURE) <= 0:
        return MIN_TEMPERATURE
    if compute_residual(MAX_TEMPERATURE) >= 0:
        return MAX_TEMPERATURE
    return float(brentq(compute_residual, MIN_TEMPERATURE, MAX_TEMPERATURE))


def compute_reliability_curve(
    confidence: NDArray[np.float32], is_correct: NDArray[np.bool_]
) -> ReliabilityCurve:
    """Sort the images by confidence, and summarize them in bins of equal size."""
    bin_count = np.clip(len(is_correct) // MIN_IMAGES_PER_BIN, 1, MAX_BIN_COUNT)
    bin_statistics = [
        (confidence[indices].mean(), is_correct[indices].mean(), len(indices))
        for indices in np.array_split(np.argsort(confidence), bin_count)
    ]
    return ReliabilityCurve(*np.array(bin_statistics).T)


def compute_calibration_error(
    confidence: NDArray[np.float32], is_correct: NDArray[np.bool_]
) -> float:
    """Return the expected calibration error: the mean of |confidence - accuracy| over the bins."""
    curve = compute_reliability_curve(confidence, is_correct)
    return float(np.average(abs(curve.mean_confidence - curve.accuracy), weights=curve.image_count))


def compute_accuracy_by_coverage(
    confidence: NDArray[np.float32], is_correct: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """Return the accuracy of the k most confident predictions, for k = 1, 2, and so on."""
    correct_counts = is_correct[np.argsort(-confidence)].cumsum()
    return np.asarray(correct_counts / np.arange(1, len(is_correct) + 1))
