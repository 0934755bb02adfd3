"""Runs the first convolution directly on the uint8 pixels, which is lossless and faster.

ONNX Runtime's fast int8 kernel needs a multiple of 4 input channels, but an image has 1 or 3. Each
row of width * channels bytes is therefore reshaped into packs of 4 bytes, which act as 4 channels,
and the filters are rearranged to match.
"""

from math import ceil, gcd
from typing import NamedTuple

import numpy as np
import onnx

from pipeline.export.int8.graph_index import FloatArray, GraphIndex, get_attribute
from pipeline.export.int8.weight_rounding import QuantizedFilters
from pipeline.export.tracing import INPUT_NAME

PACK_SIZE = 4


class InputNormalization(NamedTuple):
    pixels_name: str  # the uint8 tensor that is normalized
    mean: FloatArray
    std: FloatArray


class PackedConvolution(NamedTuple):
    """A convolution over packed rows, which computes several adjacent output columns per step."""

    filters: QuantizedFilters
    strides: list[int]
    pads: list[int]
    output_width: int  # after unpacking; may exceed that of the original convolution


def find_input_normalization(
    tensor_name: str, graph_index: GraphIndex
) -> InputNormalization | None:
    """Return how the tensor is computed from the pixels, if it is the normalized image."""
    nodes_by_type = {}
    for op_type in ("Transpose", "Div", "Sub", "Cast"):  # Network.normalize_images, in reverse
        node = graph_index.producers.get(tensor_name)
        if node is None or node.op_type != op_type:
            return None
        nodes_by_type[op_type] = node
        tensor_name = node.input[0]
    # With test-time augmentation, the pixels are a concatenation of views.
    if tensor_name != INPUT_NAME and graph_index.producers[tensor_name].op_type != "Concat":
        return None
    # Both constants repeat the per-channel values for each column.
    std = graph_index.get_constant(nodes_by_type["Div"].input[1])[0]
    mean = graph_index.get_constant(nodes_by_type["Sub"].input[1])[0]
    return InputNormalization(pixels_name=tensor_name, mean=mean, std=std)


def supports_packing(conv: onnx.NodeProto, input_shape: tuple[int, ...]) -> bool:
    channels, _, width = input_shape
    is_ungrouped = get_attribute(conv, "group", 1) == 1
    is_undilated = max(get_attribute(conv, "dilations", [1])) == 1
    return is_ungrouped and is_undilated and width * channels % PACK_SIZE == 0


def pack_convolution(
    conv: onnx.NodeProto, filters: QuantizedFilters, input_width: int, output_width: int
) -> PackedConvolution:
    """Return the convolution over packed rows that is equivalent to `conv` with `filters`."""
    filter_count, channels, kernel_height, kernel_width = filters.weights.shape
    stride_y, stride_x = get_attribute(conv, "strides")
    pad_top, pad_left, pad_bottom, _ = get_attribute(conv, "pads")

    stride_bytes = stride_x * channels
    kernel_bytes = kernel_width * channels
    # The smallest number of output columns after which the kernel is aligned to a pack again.
    columns_per_step = PACK_SIZE // gcd(stride_bytes, PACK_SIZE)
    pad_left_packs = ceil(pad_left * channels / PACK_SIZE)
    offset_bytes = pad_left_packs * PACK_SIZE - pad_left * channels
    span_bytes = offset_bytes + (columns_per_step - 1) * stride_bytes + kernel_bytes
    kernel_packs = ceil(span_bytes / PACK_SIZE)

    # Each output column of a step gets a shifted copy of the filters, padded with zeros.
    kernel_rows = filters.weights.transpose(0, 2, 3, 1).reshape(filter_count, kernel_height, -1)
    shifted_shape = (columns_per_step, filter_count, kernel_height, kernel_packs * PACK_SIZE)
    shifted_weights = np.zeros(shifted_shape, np.int8)
    for column in range(columns_per_step):
        start = offset_bytes + column * stride_bytes
        shifted_weights[column, :, :, start : start + kernel_bytes] = kernel_rows
    packed_weights = shifted_weights.reshape(-1, kernel_height, kernel_packs, PACK_SIZE)

    row_packs = pad_left_packs + input_width * channels // PACK_SIZE
    stride_packs = columns_per_step * stride_bytes // PACK_SIZE
    min_step_count = ceil(output_width / columns_per_step)
    pad_right_packs = max(0, (min_step_count - 1) * stride_packs + kernel_packs - row_packs)
    step_count = (row_packs + pad_right_packs - kernel_packs) // stride_packs + 1
    return PackedConvolution(
        filters=QuantizedFilters(
            weights=packed_weights.transpose(0, 3, 1, 2),
            bias=np.tile(filters.bias, columns_per_step),
            scales=np.tile(filters.scales, columns_per_step),
        ),
        strides=[stride_y, stride_packs],
        pads=[pad_top, pad_left_packs, pad_bottom, pad_right_packs],
        output_width=step_count * columns_per_step,
    )
