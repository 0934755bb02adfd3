"""Graph construction and comparison that the export tests share."""

import numpy as np
import onnx
import torch

from pipeline.export.novelty import NoveltyScorer
from pipeline.export.onnx_graph import InferenceModule, build_onnx_graph, serialize_model
from pipeline.formats.model_metadata import ModelMetadata
from pipeline.images.spec import InputSpec
from pipeline.scoring.onnx_model import OnnxModel
from tests.support import DIGIT_CLASSES


def build_fp32_graph(network, reference_images):
    _, features = network.eval().forward_with_features(torch.tensor(reference_images))
    novelty = NoveltyScorer(features.detach().numpy())
    return build_onnx_graph(InferenceModule(network, temperature=1, novelty=novelty))


def run_graph(graph, images):
    """Validate a ten-class graph, and return its outputs."""
    onnx.checker.check_model(graph)
    metadata = ModelMetadata(DIGIT_CLASSES, InputSpec(*images.shape[1:], "stretch"), {})
    return OnnxModel(serialize_model(graph, metadata)).predict_images(images)


def compute_centered_logits(graph, images):
    log_probabilities = np.log(run_graph(graph, images).probabilities)
    return log_probabilities - log_probabilities.mean(1, keepdims=True)


def compute_relative_logit_error(graph, reference_graph, images):
    """Return the error in the logits, relative to their variation between images."""
    actual = compute_centered_logits(graph, images)
    expected = compute_centered_logits(reference_graph, images)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected - expected.mean(0))


def collect_op_types(graph):
    return {node.op_type for node in graph.graph.node}
