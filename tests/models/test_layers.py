import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config.layer_specs import PoolSpec
from pipeline.config.recipe import load_recipe
from pipeline.models.layers import build_layer
from pipeline.models.summary import summarize_layers
from pipeline.utils.errors import PipelineError
from tests.models.helpers import build_network
from tests.support import assert_onnx_parity


def test_built_in_layer_types_export_to_onnx():
    network = build_network(
        {"layer": "conv", "filters": 4, "kernel": 4, "padding": "same"},
        "batch_norm",
        "gelu",
        {"layer": "max_pool", "kernel": 2, "stride": 1, "padding": "same"},
        "tanh",
        {"layer": "avg_pool", "kernel": 3, "stride": 2, "padding": "same"},
        "linear",
        "avg_pool",
        {"layer": "dense", "units": 7},
        "batch_norm",
        "sigmoid",
        "dropout",
    )
    assert_onnx_parity(network)


@given(
    size=st.integers(8, 20),
    kernel=st.integers(1, 9),
    stride=st.integers(1, 4),
    layer_type=st.sampled_from(["conv", "max_pool", "avg_pool"]),
)
def test_same_padding_divides_the_size_by_the_stride(size, kernel, stride, layer_type):
    layer = {"layer": layer_type, "kernel": kernel, "stride": stride, "padding": "same"}
    if layer_type == "conv":
        layer["filters"] = 1
    first_layer = summarize_layers(build_network(layer, size=size))[0]
    expected_size = math.ceil(size / stride)
    assert first_layer.output.shape == (1, expected_size, expected_size)


@pytest.mark.parametrize("layer_type", ["max_pool", "avg_pool"])
def test_pool_ignores_its_padding(layer_type):
    spec = PoolSpec(layer=layer_type, kernel=4, stride=2, padding="same")
    pool = build_layer(spec, input_shape=(1, 5, 5), output_count=10)
    assert torch.allclose(pool(torch.full((1, 1, 5, 5), -3.0)), torch.tensor(-3.0))


def test_oversized_kernel_error_shows_the_output_size_formula():
    pool = {"layer": "max_pool", "kernel": 7}
    conv = {"layer": "conv", "filters": 2, "kernel": 5}
    with pytest.raises(PipelineError) as error:
        build_network(pool, "relu", conv)
    assert "Layer 3 of the recipe (conv), with an input of 4 x 4 x 1" in str(error.value)
    assert "(W - F + 2P) / S + 1 = (4 - 5 + 0) / 1 + 1 = 0" in str(error.value)


@pytest.mark.parametrize(
    ("layers", "expected_message"),
    [
        ([{"layer": "dense", "units": 5}, "max_pool"], "Layer 2 .* flattened"),
        ([{"layer": "dense", "units": 10**9}], "the limit is"),
        ([{"layer": "module", "path": "no_such.Net"}], "No module named 'no_such'"),
        ([{"layer": "module", "path": "fractions.Fraction"}], "not a torch.nn.Module"),
    ],
)
def test_layer_that_cannot_be_built_is_reported(layers, expected_message):
    with pytest.raises(PipelineError, match=expected_message):
        build_network(*layers)


@pytest.mark.parametrize(
    ("layer_yaml", "expected_message"),
    [
        ("maxpool", "network.2: 'maxpool' is not known; did you mean max_pool"),
        ("softmax", "remove the softmax layer"),
        ("{layer: module, path: networks/mine.py}", "an import path such as"),
        ("{layer: conv, filter: 3}", "network.2.conv.filter: unknown key; did you mean filters"),
        ("{layer: max_pool, padding: full}", "padding: should be same or an integer"),
    ],
)
def test_invalid_layer_in_a_recipe_file_is_reported(tmp_path, layer_yaml, expected_message):
    recipe_path = tmp_path / "recipe.yaml"
    recipe_path.write_text(f"input: {{}}\nnetwork: [relu, {layer_yaml}]")
    with pytest.raises(PipelineError, match=expected_message):
        load_recipe(recipe_path)
