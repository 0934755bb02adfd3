"""Adds an fp32 fallback to an int8 graph: images with a small logit margin are rerun in fp32."""

import math

import numpy as np
import onnx

from pipeline.export.int8.graph_index import FloatArray, collect_input_names, select_required_nodes

MARGIN_ERROR_QUANTILE = 0.9  # the margin threshold is this quantile of int8's error in the margin
MIN_PROBABILITY = 1e-30  # keeps the logarithm finite

# In ONNX text syntax. The fp32 network's nodes are inserted after the then_branch's first node.
FALLBACK_GRAPH_TEMPLATE = """
fp32_fallback (uint8 images, float int8_probabilities, float novelty) => (float probabilities) {{
    two = Constant <value = int64[1] {{2}}> ()
    zero = Constant <value = int64 {{0}}> ()
    min_ratio = Constant <value = float {{{min_ratio:.6f}}}> ()
    top_probabilities, top_classes = TopK (int8_probabilities, two)
    top1_probability, top2_probability = Split <axis = 1, num_outputs = 2> (top_probabilities)
    min_top1_probability = Mul (top2_probability, min_ratio)
    is_low_margin_column = Less (top1_probability, min_top1_probability)
    unknown_threshold = Constant <value = float {{{unknown_threshold:.6f}}}> ()
    is_known = LessOrEqual (novelty, unknown_threshold)
    axis = Constant <value = int64[1] {{1}}> ()
    is_low_margin = Squeeze (is_low_margin_column, axis)
    needs_fallback = And (is_low_margin, is_known)
    nonzero_indices = NonZero (needs_fallback)
    fallback_rows = Gather (nonzero_indices, zero)
    fallback_count = Size (fallback_rows)
    has_fallback_rows = Greater (fallback_count, zero)
    probabilities = If (has_fallback_rows) <
        then_branch = run_fp32 () => (float[batch, classes] merged_probabilities) {{
            "fp32/images" = Gather (images, fallback_rows)
            scatter_indices = Unsqueeze (fallback_rows, axis)
            merged_probabilities = ScatterND (
                int8_probabilities, scatter_indices, "fp32/probabilities"
            )
        }},
        else_branch = keep_int8 () => (float[batch, classes] unchanged_probabilities) {{
            unchanged_probabilities = Identity (int8_probabilities)
        }}
    >
}}
"""


def compute_logit_margins(probabilities: FloatArray, ranked_by: FloatArray) -> FloatArray:
    """Return each row's logit difference between the two classes that lead in `ranked_by`."""
    top_classes = np.argsort(-ranked_by)[:, :2]
    top_probabilities = np.take_along_axis(probabilities, top_classes, 1)
    log_probabilities = np.log(top_probabilities.clip(MIN_PROBABILITY))
    return np.asarray(log_probabilities[:, 0] - log_probabilities[:, 1])


def compute_margin_threshold(
    fp32_probabilities: FloatArray, int8_probabilities: FloatArray
) -> float:
    """Return the logit margin above which quantization error rarely changes a prediction."""
    int8_margins = compute_logit_margins(int8_probabilities, ranked_by=fp32_probabilities)
    fp32_margins = compute_logit_margins(fp32_probabilities, ranked_by=fp32_probabilities)
    return float(np.quantile(abs(int8_margins - fp32_margins), MARGIN_ERROR_QUANTILE))


def add_fp32_fallback(
    int8_model: onnx.ModelProto,
    fp32_model: onnx.ModelProto,
    margin_threshold: float,
    unknown_threshold: float,
) -> onnx.ModelProto:
    """Return a copy of `int8_model` that runs `fp32_model` below `margin_threshold`.

    `fp32_model` is the optimized graph from which `int8_model` was quantized. An image whose
    novelty exceeds `unknown_threshold` keeps its int8 probabilities, so that a directory of
    out-of-distribution images is not scored twice.
    """
    model = onnx.ModelProto()
    model.CopyFrom(int8_model)
    (softmax,) = (node for node in model.graph.node if node.output == ["probabilities"])
    softmax.output[0] = "int8_probabilities"
    fallback_text = FALLBACK_GRAPH_TEMPLATE.format(
        min_ratio=math.exp(margin_threshold), unknown_threshold=unknown_threshold
    )
    fallback_graph = onnx.parser.parse_graph(fallback_text)
    if_node = fallback_graph.node[-1]
    then_branch = if_node.attribute[0].g
    _insert_fp32_network(then_branch, fp32_model.graph, int8_model.graph)
    model.graph.node.extend(fallback_graph.node)
    return model


def _insert_fp32_network(
    branch: onnx.GraphProto, fp32_graph: onnx.GraphProto, outer_graph: onnx.GraphProto
) -> None:
    """Copy the nodes and weights that compute the probabilities into `branch`."""
    nodes = select_required_nodes(["probabilities"], fp32_graph.node)
    initializer_names = {initializer.name for initializer in fp32_graph.initializer}

    def add_prefix(name: str) -> str:
        # An empty name stands for an omitted optional input.
        return name if not name or name in initializer_names else f"fp32/{name}"

    for index, node in enumerate(nodes, 1):
        branch.node.insert(index, node)
        branch.node[index].input[:] = [add_prefix(name) for name in node.input]
        branch.node[index].output[:] = [add_prefix(name) for name in node.output]
    # Weights that were not quantized, such as the head's, are already in the outer graph.
    outer_names = {initializer.name for initializer in outer_graph.initializer}
    missing_names = collect_input_names(nodes) - outer_names
    branch.initializer.extend(
        initializer for initializer in fp32_graph.initializer if initializer.name in missing_names
    )
