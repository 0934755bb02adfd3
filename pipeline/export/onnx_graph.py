"""Builds the ONNX graph of a network with its temperature and novelty score, and serializes it."""

import onnx
import torch
from torch import Tensor, nn

from pipeline.export.novelty import NoveltyScorer
from pipeline.export.tracing import trace_to_onnx
from pipeline.formats.model_metadata import ModelMetadata
from pipeline.models.network import Network

OUTPUT_NAMES = ("probabilities", "novelty")


class InferenceModule(nn.Module):
    """Maps uint8 images to calibrated probabilities and novelty scores."""

    def __init__(self, network: Network, temperature: float, novelty: NoveltyScorer) -> None:
        super().__init__()
        # The two submodule names are the prefixes of the ONNX initializer names.
        self.network = network
        self.novelty = novelty
        self.temperature = temperature
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.network.forward_with_views(images, self.network.views)
        probabilities = torch.softmax(outputs.logits / self.temperature, dim=1)
        return probabilities, self.novelty(outputs.features)


def build_onnx_graph(module: InferenceModule) -> onnx.ModelProto:
    graph = onnx.load_from_string(trace_to_onnx(module, module.network.shape, OUTPUT_NAMES))
    onnx.checker.check_model(graph)
    return graph


def serialize_model(graph: onnx.ModelProto, metadata: ModelMetadata) -> bytes:
    """Replace the metadata of `graph` in place, and return the content of the model file."""
    onnx.helper.set_model_props(graph, metadata.to_onnx_properties())
    return bytes(graph.SerializeToString())
