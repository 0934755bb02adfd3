"""Exports a trained network to ONNX in fp32, and in int8 if that preserves its predictions."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import onnx

from pipeline.export.int8.selection import QuantizationRejectedError, select_int8_model
from pipeline.export.novelty import NoveltyScorer
from pipeline.export.onnx_graph import InferenceModule, build_onnx_graph, serialize_model
from pipeline.export.parity import check_parity
from pipeline.export.thresholds import add_thresholds, compute_unknown_threshold
from pipeline.formats.model_metadata import ModelMetadata
from pipeline.formats.packed_dataset import Labels, PackedDataset
from pipeline.images.spec import Pixels
from pipeline.models.inference import Features
from pipeline.models.network import Network
from pipeline.scoring.onnx_model import ModelOutputs, OnnxModel

MAX_VALIDATION_IMAGES = 10_000
MAX_ERROR_LENGTH = 200  # characters


class ExportResult(NamedTuple):
    fp32_bytes: bytes  # the content of model.fp32.onnx
    model_bytes: bytes  # the content of model.onnx
    number_format: str  # of `model_bytes`: fp32 or int8
    format_reason: str  # why `number_format` was selected
    parity_error: float  # the largest difference in a probability between fp32 ONNX and PyTorch
    validation_rows: slice  # the rows of the validation split that were used
    validation_predictions: Labels  # of `model_bytes`, for `validation_rows`


def export_network(
    network: Network,
    temperature: float,
    reference_features: Features,
    dataset: PackedDataset,
    metadata: ModelMetadata,
) -> ExportResult:
    """Build both model files, each with thresholds from its outputs on the validation split.

    `reference_features` belong to the training images against which novelty is measured.
    """
    module = InferenceModule(network, temperature, NoveltyScorer(reference_features))
    fp32_graph = build_onnx_graph(module)
    reference_distances = module.novelty.compute_reference_distances(reference_features)
    train_split = dataset.splits["train"]
    validation_rows = _select_validation_rows(len(dataset.splits["val"]))
    val_split = dataset.splits["val"][validation_rows]

    def predict_images(graph: onnx.ModelProto, images: Pixels) -> ModelOutputs:
        return OnnxModel(serialize_model(graph, metadata)).predict_images(images)

    fp32_model = OnnxModel(serialize_model(fp32_graph, metadata))
    parity_images = val_split.images if len(val_split) else train_split.images
    parity_error = check_parity(module, fp32_model, parity_images)
    fp32_outputs = fp32_model.predict_images(val_split.images)
    fp32_metadata = add_thresholds(metadata, fp32_outputs, val_split.labels, reference_distances)
    fp32_bytes = serialize_model(fp32_graph, fp32_metadata)
    fp32_result = ExportResult(
        fp32_bytes=fp32_bytes,
        model_bytes=fp32_bytes,
        number_format=metadata.numbers,
        format_reason="",
        parity_error=parity_error,
        validation_rows=validation_rows,
        validation_predictions=fp32_outputs.probabilities.argmax(1),
    )

    try:
        int8 = select_int8_model(
            fp32_graph,
            train_split.images,
            val_split,
            fp32_outputs,
            predict_images,
            partial(compute_unknown_threshold, reference_distances=reference_distances),
        )
    except QuantizationRejectedError as error:
        return fp32_result._replace(format_reason=str(error))
    except Exception as error:  # rewriting a custom module's graph may raise any exception
        reason = f"quantization failed with {repr(error)[:MAX_ERROR_LENGTH]}"
        return fp32_result._replace(format_reason=reason)

    int8_metadata = add_thresholds(
        replace(metadata, numbers="int8"), int8.val_outputs, val_split.labels, reference_distances
    )
    return fp32_result._replace(
        model_bytes=serialize_model(int8.graph, int8_metadata),
        number_format=int8_metadata.numbers,
        format_reason=int8.reason,
        validation_predictions=int8.val_outputs.probabilities.argmax(1),
    )


def _select_validation_rows(image_count: int) -> slice:
    """Return at most MAX_VALIDATION_IMAGES evenly spaced rows."""
    step = max(1, math.ceil(image_count / MAX_VALIDATION_IMAGES))
    return slice(None, None, step)
