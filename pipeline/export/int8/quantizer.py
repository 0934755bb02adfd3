"""Rewrites a graph's convolutions to int8, in the QDQ format that ONNX Runtime fuses.

In QDQ format, each quantized operator is a float operator between DequantizeLinear and
QuantizeLinear nodes.
"""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto

from pipeline.export.int8.calibration import CalibrationStatistics, collect_calibration_statistics
from pipeline.export.int8.graph_index import (
    FloatArray,
    GraphIndex,
    collect_input_names,
    select_required_nodes,
)
from pipeline.export.int8.input_convolution import (
    PACK_SIZE,
    InputNormalization,
    find_input_normalization,
    pack_convolution,
    supports_packing,
)
from pipeline.export.int8.quantization_params import QuantizationParams, QuantizationPlan
from pipeline.export.int8.weight_rounding import QuantizedFilters, quantize_filters
from pipeline.formats.packed_dataset import sample_evenly
from pipeline.images.spec import Pixels

MAX_CALIBRATION_IMAGES = 256
MAX_CALIBRATION_VALUES = 1 << 24
NHWC_TO_NCHW = [0, 3, 1, 2]
NCHW_TO_NHWC = [0, 2, 3, 1]
NHWC_WIDTH_AXIS = 2


def quantize_model(model: onnx.ModelProto, images: Pixels) -> onnx.ModelProto:
    """Quantize a model that `optimize_graph` returned, calibrating on a sample of `images`."""
    plan = QuantizationPlan(model)
    sample = np.array(sample_evenly(images, MAX_CALIBRATION_IMAGES, MAX_CALIBRATION_VALUES))
    statistics = collect_calibration_statistics(model, plan.convs, plan.tensor_names, sample)
    builder = _QdqGraphBuilder(GraphIndex(model.graph), plan, statistics)
    fused_output_names = {node.output[0]: name for name, node in plan.nodes_by_output.items()}
    for node in model.graph.node:
        output_name = node.output[0]
        if output_name in fused_output_names:
            builder.add_int8_node(node, fused_output_names[output_name])
        elif output_name not in plan.nodes_by_output:
            builder.add_float_node(node)
        # Any other node is a fused ReLU, which QuantizeLinear implements by saturating at zero.

    nodes = select_required_nodes([output.name for output in model.graph.output], builder.nodes)
    input_names = collect_input_names(nodes)
    initializers = [
        initializer
        for initializer in (*model.graph.initializer, *builder.initializers)
        if initializer.name in input_names
    ]
    graph = onnx.helper.make_graph(
        nodes, "int8", model.graph.input, model.graph.output, initializers
    )
    return onnx.helper.make_model(
        graph, opset_imports=model.opset_import, ir_version=model.ir_version
    )


class _QdqGraphBuilder:
    """Emits each quantized tensor in both uint8 and float; the caller prunes the unused nodes.

    A method that emits nodes returns the name of the last output.
    """

    def __init__(
        self, graph_index: GraphIndex, plan: QuantizationPlan, statistics: CalibrationStatistics
    ) -> None:
        self.nodes: list[NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._graph_index = graph_index
        self._shapes = plan.shapes
        self._patch_moments = statistics.patch_moments
        # These three are keyed by the name of a tensor in the fp32 graph.
        self._params = plan.compute_params(statistics)
        self._uint8_names: dict[str, str] = {}  # its quantized version, NCHW
        self._pixel_names: dict[str, str] = {}  # for the normalized image, the raw pixels, NHWC

    def add_float_node(self, node: NodeProto) -> None:
        """Copy `node`, and quantize those of its outputs that an int8 node consumes."""
        self.nodes.append(node)
        for name in node.output:
            if name not in self._params:
                continue
            normalization = find_input_normalization(name, self._graph_index)
            if normalization is None:
                self._uint8_names[name] = self._emit_quantize(name, self._params[name])
            else:
                self._use_raw_pixels(name, normalization)

    def add_int8_node(self, node: NodeProto, output_name: str) -> None:
        """Emit the quantized version of `node`, and its float output under `output_name`."""
        params = self._params[output_name]
        if node.op_type == "Conv":
            uint8_output = self._emit_conv(node, output_name)
        else:
            inputs = [self._emit_dequantized_input(name) for name in node.input]
            uint8_output = self._emit_quantize(self._emit_node_copy(node, *inputs), params)
        self._uint8_names[output_name] = uint8_output
        equalized_output = self._emit_dequantize(uint8_output, params)
        self._emit_node("Mul", equalized_output, params.channel_scales[:, None, None])
        self.nodes[-1].output[0] = output_name

    def _use_raw_pixels(self, name: str, normalization: InputNormalization) -> None:
        """Treat the pixels as the quantized version of the normalized image called `name`."""
        # All channels are padded with the one zero point, which only approximates each one's mean.
        zero_point = round(float(normalization.mean.mean()))
        channel_scales = np.reciprocal(normalization.std)
        self._params[name] = QuantizationParams(
            scale=1,
            zero_point=zero_point,
            channel_scales=channel_scales,
            channel_offsets=(zero_point - normalization.mean) * channel_scales,
        )
        pixels_name = normalization.pixels_name
        self._pixel_names[name] = pixels_name
        self._uint8_names[name] = self._emit_node("Transpose", pixels_name, perm=NHWC_TO_NCHW)

    def _emit_conv(self, conv: NodeProto, output_name: str) -> str:
        input_name = conv.input[0]
        filters = self._quantize_conv_filters(conv, output_name)
        if input_name in self._pixel_names and supports_packing(conv, self._shapes[input_name]):
            return self._emit_packed_conv(conv, filters, output_name)
        inputs = self._emit_dequantized_input(input_name)
        weights, bias = self._emit_filters(filters, self._params[input_name])
        outputs = self._emit_node_copy(conv, inputs, weights, bias)
        return self._emit_quantize(outputs, self._params[output_name])

    def _emit_packed_conv(
        self, conv: NodeProto, filters: QuantizedFilters, output_name: str
    ) -> str:
        input_name = conv.input[0]
        input_params = self._params[input_name]
        _, _, input_width = self._shapes[input_name]
        filter_count, _, output_width = self._shapes[output_name]
        packed = pack_convolution(conv, filters, input_width, output_width)

        # In the target shape of Reshape, 0 keeps the size of that axis.
        pixels = self._pixel_names[input_name]
        inputs = self._emit_node("Reshape", pixels, np.array([0, 0, -1, PACK_SIZE]))
        inputs = self._emit_node("Transpose", inputs, perm=NHWC_TO_NCHW)
        inputs = self._emit_dequantize(inputs, input_params)
        weights, bias = self._emit_filters(packed.filters, input_params)
        outputs = self._emit_node(
            "Conv", inputs, weights, bias, strides=packed.strides, pads=packed.pads
        )
        outputs = self._emit_quantize(outputs, self._params[output_name])

        # Unpack the output columns from the channels, and drop any surplus columns.
        outputs = self._emit_node("Transpose", outputs, perm=NCHW_TO_NHWC)
        outputs = self._emit_node("Reshape", outputs, np.array([0, 0, -1, filter_count]))
        if packed.output_width > output_width:
            starts = np.array([0])
            ends = np.array([output_width])
            axes = np.array([NHWC_WIDTH_AXIS])
            outputs = self._emit_node("Slice", outputs, starts, ends, axes)
        return self._emit_node("Transpose", outputs, perm=NHWC_TO_NCHW)

    def _quantize_conv_filters(self, conv: NodeProto, output_name: str) -> QuantizedFilters:
        """Fold the input's quantization and the output's equalization into quantized filters."""
        input_params = self._params[conv.input[0]]
        output_scales = self._params[output_name].channel_scales
        weights = self._graph_index.get_constant(conv.input[1])
        bias = self._graph_index.get_constant(conv.input[2]) if len(conv.input) > 2 else 0
        filter_count, channels_per_group, kernel_height, kernel_width = weights.shape
        group_count = len(input_params.channel_scales) // channels_per_group
        filters = weights.reshape(filter_count, -1)

        # The scale and the offset of each element of an input patch.
        kernel_area = kernel_height * kernel_width
        input_scales = input_params.channel_scales * np.float32(input_params.scale)
        patch_scales = input_scales.repeat(kernel_area)
        patch_offsets = input_params.channel_offsets.repeat(kernel_area)

        scaled_filters = _multiply_by_group(filters, patch_scales, group_count)
        offset_bias = bias + _multiply_by_group(filters, patch_offsets, group_count).sum(1)
        moments = self._patch_moments.pop(conv.output[0])  # frees the large covariance afterwards
        mean, covariance = moments.compute_quantized_moments(patch_scales, patch_offsets)
        quantized = quantize_filters(
            scaled_filters / output_scales[:, None], offset_bias / output_scales, mean, covariance
        )
        return quantized._replace(weights=quantized.weights.reshape(weights.shape))

    def _emit_filters(
        self, filters: QuantizedFilters, input_params: QuantizationParams
    ) -> tuple[str, str]:
        """Store `filters`, and return the names of the dequantized weights and bias."""
        weight_scales = filters.scales / np.float32(input_params.scale)
        weights = self._emit_dequantized_constant(filters.weights, weight_scales)
        bias = self._emit_dequantized_constant(filters.bias, filters.scales)
        return weights, bias

    def _emit_dequantized_constant(self, values: NDArray[Any], scales: FloatArray) -> str:
        zero_points = np.zeros(len(scales), values.dtype)
        return self._emit_node("DequantizeLinear", values, scales, zero_points, axis=0)

    def _emit_dequantized_input(self, name: str) -> str:
        return self._emit_dequantize(self._uint8_names[name], self._params[name])

    def _emit_quantize(self, name: str, params: QuantizationParams) -> str:
        scale = np.float32(params.scale)
        return self._emit_node("QuantizeLinear", name, scale, np.uint8(params.zero_point))

    def _emit_dequantize(self, name: str, params: QuantizationParams) -> str:
        """Dequantize without the channel scales, which are folded into the next weights."""
        scale = np.float32(params.scale)
        return self._emit_node("DequantizeLinear", name, scale, np.uint8(params.zero_point))

    def _emit_node_copy(self, node: NodeProto, *input_names: str) -> str:
        output_name = self._emit_node(node.op_type, *input_names)
        self.nodes[-1].attribute.extend(node.attribute)
        return output_name

    def _emit_node(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Append a node. Each input is a tensor name, or a value to store as an initializer."""
        input_names = [
            value if isinstance(value, str) else self._add_initializer(value) for value in inputs
        ]
        output_name = f"int8/{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op_type, input_names, [output_name], **attributes))
        return output_name

    def _add_initializer(self, values: Any) -> str:
        name = f"int8/constant{len(self.initializers)}"
        self.initializers.append(onnx.numpy_helper.from_array(np.asarray(values), name))
        return name


def _multiply_by_group(filters: FloatArray, factors: FloatArray, group_count: int) -> FloatArray:
    """Multiply each row of `filters` by the part of `factors` for its convolution group."""
    factors_by_filter = factors.reshape(group_count, -1).repeat(len(filters) // group_count, 0)
    return np.asarray(filters * factors_by_filter)
