import pytest
import torch

from pipeline.models.summary import COLUMNS, build_summary_rows, summarize_layers
from tests.models.helpers import build_network
from tests.support import ROOT, assert_onnx_parity, build_recipe_network

PUBLISHED_PARAMETER_COUNTS = {
    "lenet5-bn": 52_186,
    "cifar-quick": 116_906,
    "conv5-fc100": 366_806,
    "conv5-fc1024": 3_274_634,
    "conv3-fc64": 220_234,
    "mlp-16x16": 6_451,
}
RECIPE_NAMES = sorted(path.stem for path in ROOT.glob("recipes/*.yaml"))


@pytest.mark.parametrize(("recipe_name", "expected_count"), PUBLISHED_PARAMETER_COUNTS.items())
def test_parameter_count_matches_the_published_count(recipe_name, expected_count):
    network = build_recipe_network(recipe_name)
    assert sum(parameter.numel() for parameter in network.parameters()) == expected_count
    total_row = build_summary_rows(summarize_layers(network))[-1]
    assert total_row[COLUMNS.index("Parameters")] == f"{expected_count:,}"


@pytest.mark.integration
@pytest.mark.parametrize("recipe_name", RECIPE_NAMES)
def test_bundled_recipe_exports_to_onnx(recipe_name):
    assert_onnx_parity(build_recipe_network(recipe_name))


def test_output_layer_is_appended_only_if_the_recipe_lacks_one():
    output_layer = {"layer": "dense", "units": 10}
    assert len(build_network(output_layer).layers) == 1
    assert len(build_network(output_layer, "relu").layers) == 3


def test_regression_head_gives_the_nearest_class_the_highest_logit():
    head = build_recipe_network("mlp-16x16").head
    logits = head(torch.tensor([[-2.0], [3.4], [6.6], [12.0]]))
    assert logits.argmax(1).tolist() == [0, 3, 7, 9]


def test_weights_are_initialized_as_the_recipe_specifies():
    _, linear = build_recipe_network("conv5-fc100").layers[6]
    linear.requires_grad_(False)
    assert 0.19 < linear.weight.abs().max() <= 0.2
    assert torch.all(linear.bias == 0.1)
    first_conv = build_recipe_network("cifar-quick").layers[0]
    assert first_conv.weight.std().item() == pytest.approx(1e-4, rel=0.1)
