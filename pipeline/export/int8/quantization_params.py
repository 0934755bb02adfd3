"""Selects the tensors to quantize, and computes their scales, zero points and equalization."""

from typing import NamedTuple

import numpy as np
import onnx

from pipeline.export.int8.calibration import CalibrationStatistics
from pipeline.export.int8.graph_index import FloatArray, GraphIndex, infer_tensor_shapes

# The strength of per-channel equalization. At 1, every channel would span all 256 levels, and a
# channel with a small calibrated range would clip on new images.
EQUALIZATION_EXPONENT = 0.7
MIN_RELATIVE_MAGNITUDE = 0.02  # of a channel, relative to the largest channel
MIN_MAGNITUDE = 1e-12
MIN_RANGE = 1e-6
UINT8_MAX = 255


class QuantizationParams(NamedTuple):
    """real value = (uint8 value - zero_point) * scale * channel scale + channel offset"""

    scale: float
    zero_point: int
    channel_scales: FloatArray  # the per-channel equalization factors
    channel_offsets: FloatArray  # nonzero only for the input image


class QuantizationPlan:
    """The nodes that run in int8: convolutions, and the additions and max pools between them."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph_index = GraphIndex(model.graph)
        self.shapes = infer_tensor_shapes(model)
        # In graph order. The key is the output of the ReLU that is fused into a node, if any.
        self.nodes_by_output: dict[str, onnx.NodeProto] = {}
        # Tensors that are connected by an addition or a pool must have the same channel scales.
        self._equalization_groups: dict[str, list[str]] = {}
        for node in model.graph.node:
            if _is_constant_2d_conv(node, graph_index):
                self._add_node(node, graph_index.get_fused_output_name(node), [])
            elif node.op_type == "Add" and self._has_quantized_inputs_of_one_shape(node):
                self._add_node(node, graph_index.get_fused_output_name(node), list(node.input))
            elif node.op_type == "MaxPool" and self._has_quantized_inputs_of_one_shape(node):
                self._add_node(node, node.output[0], list(node.input))
        self.convs = [node for node in self.nodes_by_output.values() if node.op_type == "Conv"]
        self.tensor_names = {*self.nodes_by_output, *(conv.input[0] for conv in self.convs)}

    def compute_params(self, statistics: CalibrationStatistics) -> dict[str, QuantizationParams]:
        """Return the quantization parameters of each of `tensor_names`.

        The outputs of int8 nodes are equalized per channel, which is free because the factors are
        folded into convolution weights. The outputs of float nodes are not equalized.
        """
        params = {}
        for name in self.tensor_names - self.nodes_by_output.keys():
            unit_scales = np.ones_like(statistics.minimums[name])
            params[name] = _compute_tensor_params(statistics, name, unit_scales)
        for name, node in self.nodes_by_output.items():
            if node.op_type == "MaxPool":
                params[name] = params[node.input[0]]
            else:
                scales = _compute_channel_scales(statistics, self._equalization_groups[name])
                params[name] = _compute_tensor_params(statistics, name, scales)
        return params

    def _has_quantized_inputs_of_one_shape(self, node: onnx.NodeProto) -> bool:
        is_quantized = all(name in self.nodes_by_output for name in node.input)
        return is_quantized and len({self.shapes.get(name) for name in node.input}) == 1

    def _add_node(self, node: onnx.NodeProto, output_name: str, linked_names: list[str]) -> None:
        """Register `node`, and merge the equalization groups of its output and `linked_names`."""
        self.nodes_by_output[output_name] = node
        members = [member for name in linked_names for member in self._equalization_groups[name]]
        group = list(dict.fromkeys([*members, output_name]))
        self._equalization_groups |= dict.fromkeys(group, group)


def _is_constant_2d_conv(node: onnx.NodeProto, graph_index: GraphIndex) -> bool:
    """Return whether `node` is a 2-D convolution whose weights and bias are constants."""
    return (
        node.op_type == "Conv"
        and all(graph_index.is_constant(name) for name in node.input[1:])
        and graph_index.get_constant(node.input[1]).ndim == 4
    )


def _compute_channel_scales(statistics: CalibrationStatistics, group: list[str]) -> FloatArray:
    """Return equalization factors from each channel's magnitude, averaged over `group`."""
    magnitudes_by_tensor = [
        np.maximum(statistics.maximums[name], -statistics.minimums[name]) for name in group
    ]
    magnitudes = np.mean(magnitudes_by_tensor, axis=0).clip(MIN_MAGNITUDE)
    relative_magnitudes = np.maximum(magnitudes / magnitudes.max(), MIN_RELATIVE_MAGNITUDE)
    return np.asarray(relative_magnitudes**EQUALIZATION_EXPONENT)


def _compute_tensor_params(
    statistics: CalibrationStatistics, tensor_name: str, channel_scales: FloatArray
) -> QuantizationParams:
    """Map the calibrated range of the equalized tensor to the uint8 range."""
    minimum = (statistics.minimums[tensor_name] / channel_scales).min()
    maximum = (statistics.maximums[tensor_name] / channel_scales).max()
    scale = max(float(maximum - minimum), MIN_RANGE) / UINT8_MAX
    return QuantizationParams(
        scale=scale,
        zero_point=round(-float(minimum) / scale),
        channel_scales=channel_scales,
        channel_offsets=np.zeros_like(channel_scales),
    )
