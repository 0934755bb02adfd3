import json

import numpy as np
import onnx
import pytest
import torch

from pipeline.export.novelty import NoveltyScorer
from pipeline.export.onnx_graph import InferenceModule, build_onnx_graph
from pipeline.formats.packed_dataset import Split
from pipeline.models.network import Network
from pipeline.models.warm_start import load_exported_weights
from pipeline.utils.errors import PipelineError
from tests.support import DIGIT_CLASSES, create_dataset, create_recipe, run_training


def test_warm_start_matches_output_weights_by_class_name(model_file, network, digits):
    classes = ["7", "new", "2"]
    test_split = digits.splits["test"]
    subset = test_split[np.isin(test_split.labels, [7, 2])]
    labels = np.where(subset.labels == 2, classes.index("2"), classes.index("7"))
    split = Split(subset.images, labels)
    dataset = create_dataset(split, split[:0], split, classes=classes)
    recipe = create_recipe("digits-fast", epochs=1, min_steps=0, lr=1e-12)

    warm_started = run_training(dataset, recipe, start_from=model_file).result.network

    parameter_pairs = zip(warm_started.named_parameters(), network.parameters(), strict=True)
    for (name, actual), exported in parameter_pairs:
        is_output_layer = len(actual) == len(classes)
        if is_output_layer:
            assert torch.allclose(actual[[0, 2]], exported[[7, 2]]), name
        else:
            assert torch.allclose(actual, exported), name
    assert torch.equal(warm_started.mean, network.mean)


def build_network(hidden_sizes, head="classes"):
    layers = [
        layer for units in hidden_sizes for layer in ({"layer": "dense", "units": units}, "relu")
    ]
    return Network(create_recipe(layers, {"head": head}), (8, 8, 1), len(DIGIT_CLASSES))


def export_to_file(network, path):
    novelty = NoveltyScorer(np.eye(network.feature_count, dtype=np.float32))
    graph = build_onnx_graph(InferenceModule(network, 1.0, novelty))
    onnx.helper.set_model_props(graph, {"classes": json.dumps(DIGIT_CLASSES)})
    onnx.save(graph, path)
    return path


@pytest.mark.parametrize(("exported_head", "head"), [("classes", "number"), ("number", "classes")])
def test_model_with_another_head_is_rejected(tmp_path, exported_head, head):
    path = export_to_file(build_network([16], exported_head), tmp_path / "model.onnx")
    with pytest.raises(PipelineError, match=f"Set train.head to {exported_head}"):
        load_exported_weights(build_network([16], head), DIGIT_CLASSES, path)


def test_regression_output_layer_is_loaded(tmp_path):
    exported = build_network([16], "number")
    network = build_network([16], "number")
    load_exported_weights(network, DIGIT_CLASSES, export_to_file(exported, tmp_path / "model.onnx"))
    assert all(map(torch.equal, network.parameters(), exported.parameters()))


def test_model_with_additional_layers_is_rejected(tmp_path):
    path = export_to_file(build_network([16, 10]), tmp_path / "model.onnx")
    with pytest.raises(PipelineError, match="different architecture"):
        load_exported_weights(build_network([16]), DIGIT_CLASSES, path)
