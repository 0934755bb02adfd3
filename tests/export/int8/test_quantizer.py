import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pipeline.export.int8.graph_rewrites import optimize_graph
from pipeline.export.int8.quantizer import quantize_model
from pipeline.models.network import Network
from tests.export.helpers import build_fp32_graph, compute_relative_logit_error
from tests.support import create_recipe

MAX_RELATIVE_ERROR = 0.05


class BranchingModule(nn.Module):
    """Has a residual sum, groups, dilation, a float operation and uneven channel magnitudes."""

    def __init__(self):
        super().__init__()
        self.first_conv = nn.Conv2d(3, 8, 3, padding=1)
        self.grouped_conv = nn.Conv2d(8, 8, 3, groups=2)
        self.depthwise_conv = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8, bias=False)
        self.channel_magnitudes = torch.logspace(0, -1.5, 8)
        with torch.no_grad():
            self.first_conv.weight *= self.channel_magnitudes[:, None, None, None]
            self.first_conv.bias *= self.channel_magnitudes

    def forward(self, inputs):
        hidden = self.first_conv(inputs).relu()
        residual_sum = (hidden + self.depthwise_conv(hidden)).relu()
        rescaled = residual_sum / self.channel_magnitudes[:, None, None]
        grouped_output = self.grouped_conv(rescaled.tanh())
        return torch.cat([grouped_output.flatten(1), hidden.mean((2, 3))], 1)


def create_random_images(shape):
    return np.random.default_rng(0).integers(256, size=(64, *shape), dtype=np.uint8)


def build_untrained_network(layers, images, **recipe_keys):
    torch.manual_seed(0)
    recipe = create_recipe(layers).model_copy(update=recipe_keys)
    network = Network(recipe, images.shape[1:], 10)
    network.initialize_from_images(torch.tensor(images))
    return network


def compute_quantization_error(network, images):
    fp32_graph = build_fp32_graph(network, images)
    int8_graph = quantize_model(optimize_graph(fp32_graph), images)
    return compute_relative_logit_error(int8_graph, fp32_graph, images)


@pytest.mark.integration
@given(
    shape=st.tuples(st.integers(9, 16), st.sampled_from([9, 12, 14, 16]), st.sampled_from([1, 3])),
    kernel=st.integers(1, 5),
    stride=st.integers(1, 3),
    padding=st.integers(0, 2),
    view_count=st.sampled_from([1, 2, 6]),
)
def test_quantization_preserves_any_input_convolution(shape, kernel, stride, padding, view_count):
    conv = {"layer": "conv", "filters": 8, "kernel": kernel, "stride": stride, "padding": padding}
    images = create_random_images(shape)
    network = build_untrained_network([conv, "relu", "max_pool"], images, views=view_count)
    assert compute_quantization_error(network, images) < MAX_RELATIVE_ERROR


def test_quantization_preserves_a_network_with_branches():
    images = create_random_images((8, 8, 3))
    network = build_untrained_network([{"layer": "conv", "filters": 8}], images)
    network.layers = nn.Sequential(BranchingModule(), nn.Linear(8 * 6 * 6 + 8, 10))
    assert compute_quantization_error(network, images) < MAX_RELATIVE_ERROR
