"""Initializes a network from the weights of an ONNX model that this pipeline exported."""

import json
from pathlib import Path

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from torch import nn

from pipeline.models.network import Network
from pipeline.utils.errors import PipelineError

INITIALIZER_PREFIX = "network."  # an ONNX initializer's name is this plus the state_dict key


def load_exported_weights(network: Network, classes: list[str], path: Path) -> None:
    """Copy the weights of the model at `path` into `network`.

    In the output layer, rows are matched by class name, and new classes keep their initial weights.
    """
    exported_weights, exported_classes = _read_weights_and_classes(path)
    state_dict = network.state_dict()
    if any(key.endswith(".weight") for key in exported_weights.keys() - state_dict.keys()):
        raise _create_architecture_error(path)
    output_layer_name = _find_output_layer_name(network)
    for key, target in state_dict.items():
        if key.endswith("num_batches_tracked"):
            continue
        source = exported_weights.get(key, np.empty(0))
        is_output_layer = key.rpartition(".")[0] == output_layer_name
        if is_output_layer and source.size and source.shape[1:] == target.shape[1:]:
            _check_same_head(len(source), len(target), path)
            if len(source) == len(exported_classes) and len(target) == len(classes):
                rows_by_class = dict(zip(exported_classes, source, strict=True))
                for class_index, class_name in enumerate(classes):
                    if class_name in rows_by_class:
                        target[class_index] = torch.tensor(rows_by_class[class_name])
                continue
        if source.shape != target.shape:
            raise _create_architecture_error(path)
        target.copy_(torch.tensor(source))


def _check_same_head(exported_output_count: int, output_count: int, path: Path) -> None:
    exported_head = "number" if exported_output_count == 1 else "classes"
    head = "number" if output_count == 1 else "classes"
    if exported_head != head:
        raise PipelineError(
            f"train.start_from: {path} has the `{exported_head}` head, but this run uses `{head}`, "
            f"so its output layer cannot be loaded. Set train.head to {exported_head}."
        )


def _create_architecture_error(path: Path) -> PipelineError:
    return PipelineError(
        f"train.start_from: {path} has a different architecture than this recipe. "
        "`pipeline info` shows the recipe that it was trained with."
    )


def _find_output_layer_name(network: Network) -> str | None:
    names = [name for name, module in network.named_modules() if isinstance(module, nn.Linear)]
    return names[-1] if names else None


def _read_weights_and_classes(path: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return an fp32 model file's weights by state_dict key, and its class names."""
    try:
        model = onnx.load(path, load_external_data=False)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        classes = json.loads(metadata["classes"])
    except (DecodeError, KeyError) as error:
        raise PipelineError(
            f"train.start_from: {path} is not a model that this pipeline exported."
        ) from error
    weights = {
        initializer.name: onnx.numpy_helper.to_array(initializer)
        for initializer in model.graph.initializer
    }
    for node in model.graph.node:
        # The exporter stores equal tensors once, and aliases them with Identity nodes.
        if node.op_type == "Identity" and node.input[0] in weights:
            weights[node.output[0]] = weights[node.input[0]]
        elif node.op_type == "DequantizeLinear":
            raise PipelineError(
                f"train.start_from: {path} is an int8 model. Use model.fp32.onnx from the same run."
            )
    weights_by_key = {
        name.removeprefix(INITIALIZER_PREFIX): values for name, values in weights.items()
    }
    return weights_by_key, classes
