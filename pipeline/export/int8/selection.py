"""Selects int8, int8 with an fp32 fallback, or fp32, by agreement with the fp32 predictions.

Speed is not a criterion, so the selection is reproducible.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx
from scipy.special import bdtr

from pipeline.evaluation.significance import SIGNIFICANCE_LEVEL, compute_sign_test_p_value
from pipeline.export.int8.fp32_fallback import (
    add_fp32_fallback,
    compute_logit_margins,
    compute_margin_threshold,
)
from pipeline.export.int8.graph_index import FloatArray, infer_tensor_shapes
from pipeline.export.int8.graph_rewrites import optimize_graph
from pipeline.export.int8.quantizer import quantize_model
from pipeline.formats.packed_dataset import Labels, Split
from pipeline.images.spec import Pixels
from pipeline.scoring.onnx_model import ModelOutputs

MIN_AGREEMENT = 0.99  # the fraction of fp32 predictions that int8 must reproduce
MIN_COMPARISON_IMAGES = 300  # with fewer, even perfect agreement is not statistically significant
MIN_VALIDATION_IMAGES = 30  # needed to estimate the fallback rate
MAX_FALLBACK_RATE = 0.2


class QuantizationRejectedError(Exception):
    """The model is exported as fp32, for the reason in the message."""


class Int8Selection(NamedTuple):
    graph: onnx.ModelProto
    val_outputs: ModelOutputs
    reason: str


class AgreementResult(NamedTuple):
    is_acceptable: bool
    reason: str


def select_int8_model(
    fp32_graph: onnx.ModelProto,
    train_images: Pixels,
    val_split: Split,
    fp32_val_outputs: ModelOutputs,
    predict_images: Callable[[onnx.ModelProto, Pixels], ModelOutputs],
    compute_unknown_threshold: Callable[[ModelOutputs], float],
) -> Int8Selection:
    """Return plain int8 if the validation split shows that it agrees, else int8 with a fallback.

    Raise QuantizationRejectedError if neither is acceptable.
    """
    calibration_images, extra_images = _split_training_images(train_images, len(val_split))
    optimized_graph = optimize_graph(fp32_graph)
    _check_convolutional(optimized_graph)
    int8_graph = quantize_model(optimized_graph, calibration_images)
    int8_val_outputs = predict_images(int8_graph, val_split.images)

    fp32_predictions = fp32_val_outputs.probabilities.argmax(1)
    int8_predictions = int8_val_outputs.probabilities.argmax(1)
    agreement = evaluate_agreement(fp32_predictions, int8_predictions, val_split.labels)
    changed_count = int((fp32_predictions != int8_predictions).sum())
    if agreement.is_acceptable and is_agreement_significant(changed_count, len(val_split)):
        return Int8Selection(int8_graph, int8_val_outputs, agreement.reason)

    def predict_comparison_set(graph: onnx.ModelProto, val_outputs: ModelOutputs) -> FloatArray:
        """Return the probabilities of the validation images, followed by the extra images'."""
        extra_outputs = predict_images(graph, extra_images)
        return np.concatenate([val_outputs.probabilities, extra_outputs.probabilities])

    fp32_probabilities = predict_comparison_set(fp32_graph, fp32_val_outputs)
    int8_probabilities = predict_comparison_set(int8_graph, int8_val_outputs)
    margin_threshold = compute_margin_threshold(fp32_probabilities, int8_probabilities)
    fallback_rate = _check_fallback_rate(int8_val_outputs.probabilities, margin_threshold)
    unknown_threshold = compute_unknown_threshold(int8_val_outputs)
    fallback_graph = add_fp32_fallback(
        int8_graph, optimized_graph, margin_threshold, unknown_threshold
    )
    fallback_val_outputs = predict_images(fallback_graph, val_split.images)
    fallback_probabilities = predict_comparison_set(fallback_graph, fallback_val_outputs)
    agreement = evaluate_agreement(
        fp32_probabilities.argmax(1), fallback_probabilities.argmax(1), val_split.labels
    )
    if not agreement.is_acceptable:
        raise QuantizationRejectedError(agreement.reason)
    reason = (
        f"{agreement.reason}, with an fp32 fallback for images with a small logit margin "
        f"({fallback_rate:.0%} of the validation images)"
    )
    return Int8Selection(fallback_graph, fallback_val_outputs, reason)


def evaluate_agreement(
    fp32_predictions: Labels, int8_predictions: Labels, val_labels: Labels
) -> AgreementResult:
    """Accept int8 if it reaches MIN_AGREEMENT and is not significantly less accurate than fp32.

    The predictions are for the validation images, followed by any extra training images.
    """
    agreement = (fp32_predictions == int8_predictions).mean()
    val_count = len(val_labels)
    extra_count = len(fp32_predictions) - val_count
    image_counts = f"{val_count:,} validation"
    if extra_count > 0:
        image_counts += f" and {extra_count} training"
    summary = f"int8 matches {agreement:.2%} of the fp32 predictions on {image_counts} images"
    if agreement < MIN_AGREEMENT:
        return AgreementResult(False, f"{summary}, but {MIN_AGREEMENT:.0%} is required")

    is_fp32_correct = fp32_predictions[:val_count] == val_labels
    is_int8_correct = int8_predictions[:val_count] == val_labels
    regressed_count = int((is_fp32_correct & ~is_int8_correct).sum())
    improved_count = int((is_int8_correct & ~is_fp32_correct).sum())
    if compute_sign_test_p_value(improved_count, regressed_count) < SIGNIFICANCE_LEVEL:
        reason = (
            f"int8 misclassifies {regressed_count} validation images that fp32 classifies "
            f"correctly, and corrects only {improved_count}"
        )
        return AgreementResult(False, reason)
    return AgreementResult(True, summary)


def is_agreement_significant(changed_count: int, image_count: int) -> bool:
    """Return whether a one-sided binomial test shows that the agreement exceeds MIN_AGREEMENT."""
    return bool(bdtr(changed_count, image_count, 1 - MIN_AGREEMENT) < SIGNIFICANCE_LEVEL)


def _split_training_images(train_images: Pixels, val_count: int) -> tuple[Pixels, Pixels]:
    """Return the calibration images, and disjoint extra images that complete the comparison set.

    Training images rarely have a small logit margin, so they cannot justify int8 without the
    fallback. They do measure the quantization error.
    """
    calibration_images = train_images[::2]
    remaining_images = train_images[1::2]
    required_val_count = max(val_count, MIN_VALIDATION_IMAGES)
    extra_count = max(0, MIN_COMPARISON_IMAGES - required_val_count)
    shortfalls = []
    if val_count < required_val_count:
        shortfalls.append(f"{required_val_count - val_count} more validation")
    if len(remaining_images) < extra_count:
        shortfalls.append(f"{2 * extra_count - len(train_images)} more training")
    if shortfalls:
        raise QuantizationRejectedError(
            f"{val_count} validation and {len(train_images):,} training images are too few to "
            f"verify int8, which needs {' and '.join(shortfalls)} images"
        )
    extra_rows = np.linspace(0, len(remaining_images) - 1, extra_count).astype(int)
    return calibration_images, remaining_images[extra_rows]


def _check_convolutional(model: onnx.ModelProto) -> None:
    """Reject a model without convolutions, or a transformer.

    A transformer spends its time in per-token dense layers, which lose too much accuracy in int8.
    """
    shapes = infer_tensor_shapes(model)
    nodes = model.graph.node
    is_transformer = any(
        node.op_type == "MatMul" and len(shapes.get(node.input[0], ())) > 1 for node in nodes
    )
    if is_transformer or not any(node.op_type == "Conv" for node in nodes):
        raise QuantizationRejectedError("only convolutional networks are quantized")


def _check_fallback_rate(val_probabilities: FloatArray, margin_threshold: float) -> float:
    """Return the fraction of images below `margin_threshold`, or raise if it is too large."""
    margins = compute_logit_margins(val_probabilities, ranked_by=val_probabilities)
    fallback_rate = float((margins < margin_threshold).mean())
    if not fallback_rate <= MAX_FALLBACK_RATE:
        raise QuantizationRejectedError(
            f"int8 would need the fp32 fallback for {fallback_rate:.0%} of the validation images, "
            f"and the limit is {MAX_FALLBACK_RATE:.0%}"
        )
    return fallback_rate
