"""Graph optimizations before quantization, which reduce computation and preserve the outputs."""

import tempfile
from pathlib import Path

import onnx
import onnxruntime
from onnx import NodeProto

from pipeline.export.int8.graph_index import GraphIndex, get_attribute, infer_tensor_shapes


def optimize_graph(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy with constants folded and batch norms fused into their convolutions."""
    reordered_model = onnx.ModelProto()
    reordered_model.CopyFrom(model)
    _move_max_pools_later(reordered_model.graph)
    optimized_model = _apply_basic_runtime_optimizations(reordered_model)
    _trim_padding_before_pools(optimized_model)
    del optimized_model.graph.value_info[:]
    del optimized_model.opset_import[:]
    optimized_model.opset_import.extend(model.opset_import)
    return optimized_model


def _apply_basic_runtime_optimizations(model: onnx.ModelProto) -> onnx.ModelProto:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as temp_directory:
        optimized_path = Path(temp_directory, "optimized.onnx")
        options.optimized_model_filepath = str(optimized_path)
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return onnx.load(optimized_path)


def _move_max_pools_later(graph: onnx.GraphProto) -> None:
    """Move max pools after batch norms and ReLUs, so that those can fuse with the convolution."""
    graph_index = GraphIndex(graph)
    for index in range(len(graph.node) - 1):
        pool = graph.node[index]
        successor = graph.node[index + 1]
        if pool.op_type != "MaxPool" or successor.input[:1] != pool.output[:]:
            continue
        commutes = _commutes_with_max(successor, graph_index)
        if commutes and len(graph_index.consumers[pool.output[0]]) == 1:
            _swap_consecutive_nodes(pool, successor)


def _commutes_with_max(node: NodeProto, graph_index: GraphIndex) -> bool:
    """Return whether `node` is a ReLU, or a batch norm whose scales are all positive."""
    if node.op_type != "BatchNormalization":
        return bool(node.op_type == "Relu")
    scale_name = node.input[1]
    return graph_index.is_constant(scale_name) and graph_index.get_constant(scale_name).min() > 0


def _swap_consecutive_nodes(first: NodeProto, second: NodeProto) -> None:
    """Exchange the operations of two chained nodes in place, leaving the tensor names in order."""
    input_name = first.input[0]
    intermediate_name = first.output[0]
    output_name = second.output[0]
    first_bytes = first.SerializeToString()
    first.ParseFromString(second.SerializeToString())
    second.ParseFromString(first_bytes)
    first.input[0] = input_name
    first.output[0] = intermediate_name
    second.input[0] = intermediate_name
    second.output[0] = output_name


def _trim_padding_before_pools(model: onnx.ModelProto) -> None:
    """Reduce the padding of convolutions so that they do not compute rows that a max pool drops.

    For example, pooling 7 rows by 2 drops the last row. The same applies to columns.
    """
    graph_index = GraphIndex(model.graph)
    shapes = infer_tensor_shapes(model)
    for node in model.graph.node:
        if node.op_type != "Conv":
            continue
        pool = graph_index.get_sole_consumer(graph_index.get_fused_output_name(node), "MaxPool")
        if pool is not None and _is_non_overlapping_pool(pool):
            output_size = shapes.get(node.output[0], ())[1:]
            _trim_end_padding(node, output_size, get_attribute(pool, "kernel_shape"))


def _is_non_overlapping_pool(pool: NodeProto) -> bool:
    """Return whether the windows tile the input from its corner and drop any remainder."""
    return (
        not get_attribute(pool, "ceil_mode")
        and not any(get_attribute(pool, "pads", []))
        and get_attribute(pool, "strides") == get_attribute(pool, "kernel_shape")
        and max(get_attribute(pool, "dilations", [1])) == 1
    )


def _trim_end_padding(conv: NodeProto, output_size: tuple[int, ...], pool_size: list[int]) -> None:
    for attribute in conv.attribute:
        if attribute.name != "pads":
            continue
        pads = attribute.ints  # the start of each axis, followed by the end of each axis
        strides = get_attribute(conv, "strides")
        for axis, size in enumerate(output_size):
            unused_input_count = size % pool_size[axis] * strides[axis]
            end_index = len(pool_size) + axis
            pads[end_index] = max(0, pads[end_index] - unused_input_count)
