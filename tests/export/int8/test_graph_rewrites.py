import pytest

from pipeline.export.int8.graph_index import infer_tensor_shapes
from pipeline.export.int8.graph_rewrites import optimize_graph
from tests.export.helpers import build_fp32_graph, collect_op_types, compute_relative_logit_error
from tests.support import create_recipe, run_training


@pytest.mark.integration
def test_optimization_fuses_batch_norms_trims_padding_and_preserves_logits(digits):
    block = [{"layer": "conv", "filters": 8, "padding": 1}, "max_pool", "batch_norm", "relu"]
    network = run_training(digits, create_recipe(block * 3, epochs=1)).result.network
    images = digits.splits["val"].images
    graph = build_fp32_graph(network, images)

    optimized_graph = optimize_graph(graph)

    assert "BatchNormalization" not in collect_op_types(optimized_graph)
    shapes = infer_tensor_shapes(optimized_graph)
    convs = [node for node in optimized_graph.graph.node if node.op_type == "Conv"]
    # The last convolution would output 7 x 7, of which its pool uses 6 x 6.
    assert [shapes[conv.output[0]] for conv in convs] == [(8, 28, 28), (8, 14, 14), (8, 6, 6)]
    assert compute_relative_logit_error(optimized_graph, graph, images) < 1e-4
