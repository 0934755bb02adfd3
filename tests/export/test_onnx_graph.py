"""The inputs and the metadata of exported model files."""

import numpy as np
import onnx
import pytest

from pipeline.scoring.onnx_model import OnnxModel
from pipeline.utils.errors import PipelineError
from tests.support import ROOT


def replace_metadata(model_bytes, **changes):
    """Return the parsed model with `changes` applied. A value of None deletes its key."""
    model = onnx.load_from_string(model_bytes)
    metadata = {entry.key: entry.value for entry in model.metadata_props} | changes
    remaining_metadata = {key: value for key, value in metadata.items() if value is not None}
    onnx.helper.set_model_props(model, remaining_metadata)
    return model


def test_model_files_take_uint8_batches_of_any_size(export_result):
    for model_bytes in (export_result.fp32_bytes, export_result.model_bytes):
        (graph_input,) = onnx.load_from_string(model_bytes).graph.input
        tensor_type = graph_input.type.tensor_type
        assert tensor_type.elem_type == onnx.TensorProto.UINT8
        shape = [dimension.dim_param or dimension.dim_value for dimension in tensor_type.shape.dim]
        assert shape == ["batch", 28, 28, 1]


def test_model_files_contain_no_local_paths(export_result):
    for model_bytes in (export_result.fp32_bytes, export_result.model_bytes):
        for path_fragment in (str(ROOT), "site-packages", "network.py", "/tmp"):
            assert path_fragment.encode() not in model_bytes


def test_format_version_1_gives_the_same_probabilities(export_result, digits):
    version_1_graph = replace_metadata(
        export_result.fp32_bytes,
        format_version="1",
        unknown_above=None,
        validation=None,
        numbers=None,
    )
    del version_1_graph.graph.output[1]  # novelty
    version_1_model = OnnxModel(version_1_graph.SerializeToString())
    assert version_1_model.metadata.unknown_above is None
    assert version_1_model.metadata.validation is None
    images = digits.splits["val"].images
    expected = OnnxModel(export_result.fp32_bytes).predict_images(images).probabilities
    assert np.array_equal(version_1_model.predict_images(images).probabilities, expected)


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"format_version": "3"}, "newer release"),
        ({"input": '{"height": 28, "width": 28, "channels": 1, "fit": "new"}'}, "newer release"),
        ({"classes": None}, "lacks the metadata"),
        ({"classes": '["0", "1"]'}, "should name 10 classes"),
    ],
)
def test_model_with_unsupported_metadata_is_rejected(export_result, changes, expected_message):
    model_bytes = replace_metadata(export_result.fp32_bytes, **changes).SerializeToString()
    with pytest.raises(PipelineError, match=expected_message):
        OnnxModel(model_bytes)
