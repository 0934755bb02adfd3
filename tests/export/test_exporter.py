"""The selection of fp32, int8 or int8 with the fp32 fallback in a complete export."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from pipeline.export.exporter import export_network
from pipeline.export.int8 import selection, weight_rounding
from pipeline.formats.model_metadata import ModelMetadata
from pipeline.scoring.onnx_model import OnnxModel
from tests.export.helpers import collect_op_types
from tests.support import extract_features


def export_with_split_sizes(network, dataset, **split_sizes):
    splits = {name: split[: split_sizes.get(name)] for name, split in dataset.splits.items()}
    features = extract_features(network, splits["train"][:1000])
    metadata = ModelMetadata(dataset.classes, dataset.input, {})
    return export_network(network, 1, features, replace(dataset, splits=splits), metadata)


def compute_agreement_with_fp32(result, images):
    fp32_outputs = OnnxModel(result.fp32_bytes).predict_images(images)
    outputs = OnnxModel(result.model_bytes).predict_images(images)
    return np.mean(fp32_outputs.probabilities.argmax(1) == outputs.probabilities.argmax(1))


def has_fp32_fallback(result):
    return "If" in collect_op_types(onnx.load_from_string(result.model_bytes))


def test_int8_is_selected_when_it_agrees_with_fp32(export_result, digits):
    assert OnnxModel(export_result.fp32_bytes).metadata.numbers == "fp32"
    assert OnnxModel(export_result.model_bytes).metadata.numbers == "int8"
    assert compute_agreement_with_fp32(export_result, digits.splits["test"].images) >= 0.99
    assert has_fp32_fallback(export_result) == ("fp32 fallback" in export_result.format_reason)


def test_int8_weights_cannot_overflow_int16_without_vnni(export_result):
    initializers = onnx.load_from_string(export_result.model_bytes).graph.initializer
    arrays = map(onnx.numpy_helper.to_array, initializers)
    max_weight = max(abs(array.astype(int)).max() for array in arrays if array.dtype == np.int8)
    assert 2 * 255 * max_weight < 2**15


@pytest.mark.parametrize("split_sizes", [{"val": 29}, {"val": 50, "train": 498}])
def test_fp32_is_selected_with_too_few_images(network, digits, split_sizes):
    result = export_with_split_sizes(network, digits, **split_sizes)
    assert result.model_bytes == result.fp32_bytes
    assert result.format_reason.startswith(f"{split_sizes['val']} validation and")


def test_small_validation_split_requires_the_fp32_fallback(network, digits):
    result = export_with_split_sizes(network, digits, val=50)
    assert result.number_format == "int8"
    assert "50 validation and 250 training" in result.format_reason
    assert has_fp32_fallback(result)


def test_fp32_fallback_compensates_for_low_precision_weights(network, digits, monkeypatch):
    monkeypatch.setattr(weight_rounding, "MAX_QUANTIZED_WEIGHT", 3)
    monkeypatch.setattr(selection, "MAX_FALLBACK_RATE", 0.5)
    result = export_with_split_sizes(network, digits)
    assert "with an fp32 fallback" in result.format_reason
    assert compute_agreement_with_fp32(result, digits.splits["test"].images) >= 0.99


def test_fp32_is_selected_when_the_fallback_rate_is_too_high(network, digits, monkeypatch):
    monkeypatch.setattr(weight_rounding, "MAX_QUANTIZED_WEIGHT", 3)
    monkeypatch.setattr(selection, "MAX_FALLBACK_RATE", 0.001)
    result = export_with_split_sizes(network, digits)
    assert result.model_bytes == result.fp32_bytes
    assert "would need the fp32 fallback" in result.format_reason
