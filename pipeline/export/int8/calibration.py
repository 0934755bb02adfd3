"""Calibration: activation ranges and convolution input statistics on sample images."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import ceil, prod

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.lib.stride_tricks import sliding_window_view

from pipeline.export.int8.graph_index import FloatArray, GraphIndex, get_attribute
from pipeline.export.int8.weight_rounding import PatchMoments
from pipeline.export.tracing import INPUT_NAME
from pipeline.formats.packed_dataset import iterate_batches
from pipeline.images.spec import Pixels

MAX_ACTIVATION_VALUES = 1 << 24  # held in memory per batch, over all calibrated tensors
NON_CHANNEL_AXES = (0, 2, 3)


@dataclass
class CalibrationStatistics:
    # The per-channel range of each tensor, by name. Every range includes zero.
    minimums: dict[str, FloatArray] = field(default_factory=dict)
    maximums: dict[str, FloatArray] = field(default_factory=dict)
    # The moments of each convolution's input patches, by the name of its output.
    patch_moments: dict[str, PatchMoments] = field(default_factory=dict)

    def update_range(self, name: str, activations: FloatArray) -> None:
        tensor = torch.from_numpy(activations)
        batch_minimums = tensor.amin(NON_CHANNEL_AXES).numpy()
        batch_maximums = tensor.amax(NON_CHANNEL_AXES).numpy()
        self.minimums[name] = np.minimum(self.minimums.get(name, 0), batch_minimums)
        self.maximums[name] = np.maximum(self.maximums.get(name, 0), batch_maximums)


def collect_calibration_statistics(
    model: onnx.ModelProto, convs: list[onnx.NodeProto], tensor_names: Iterable[str], images: Pixels
) -> CalibrationStatistics:
    """Run `model` on `images`. `tensor_names` must include the input of each of `convs`."""
    names = sorted(tensor_names)
    session = _create_session_with_outputs(model, names)
    graph_index = GraphIndex(model.graph)
    filter_shapes = [graph_index.get_constant(conv.input[1]).shape[1:] for conv in convs]
    statistics = CalibrationStatistics()
    for conv, filter_shape in zip(convs, filter_shapes, strict=True):
        statistics.patch_moments[conv.output[0]] = PatchMoments(prod(filter_shape))

    rng = np.random.default_rng(0)
    first_activations = session.run(names, {INPUT_NAME: images[:1]})
    activations_per_image = sum(values.size for values in first_activations)
    max_batch_values = MAX_ACTIVATION_VALUES * images[0].size // activations_per_image
    for batch in iterate_batches(images, max_batch_values):
        activations = dict(zip(names, session.run(names, {INPUT_NAME: batch}), strict=True))
        for name, values in activations.items():
            statistics.update_range(name, values)
        for conv, filter_shape in zip(convs, filter_shapes, strict=True):
            moments = statistics.patch_moments[conv.output[0]]
            patches = _extract_patches(conv, filter_shape[1:], activations[conv.input[0]])
            sample_size = ceil(moments.target_patch_count * len(batch) / len(images))
            moments.add_patches(_sample_patches(patches, sample_size, rng))
    return statistics


def _create_session_with_outputs(
    model: onnx.ModelProto, tensor_names: list[str]
) -> onnxruntime.InferenceSession:
    """Return a session in which the intermediate `tensor_names` are graph outputs."""
    instrumented_model = onnx.ModelProto()
    instrumented_model.CopyFrom(model)
    instrumented_model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tensor_names)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # more threads would contend with torch's for the cores
    return onnxruntime.InferenceSession(
        instrumented_model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def _extract_patches(
    conv: onnx.NodeProto, kernel_shape: tuple[int, ...], inputs: FloatArray
) -> FloatArray:
    """Return a view of shape [batch, rows, columns, channels, kernel height, kernel width]."""
    pads = get_attribute(conv, "pads", [0, 0, 0, 0])
    if any(pads):
        top, left, bottom, right = pads
        inputs = np.pad(inputs, [(0, 0), (0, 0), (top, bottom), (left, right)])
    stride_y, stride_x = get_attribute(conv, "strides", [1, 1])
    dilation_y, dilation_x = get_attribute(conv, "dilations", [1, 1])
    kernel_height, kernel_width = kernel_shape
    window_shape = ((kernel_height - 1) * dilation_y + 1, (kernel_width - 1) * dilation_x + 1)
    windows = sliding_window_view(inputs, window_shape, (2, 3))
    return np.moveaxis(windows[:, :, ::stride_y, ::stride_x, ::dilation_y, ::dilation_x], 1, 3)


def _sample_patches(patches: FloatArray, max_count: int, rng: np.random.Generator) -> FloatArray:
    """Return up to `max_count` random patches: [count, channels, kernel height, kernel width]."""
    positions_shape = patches.shape[:3]
    patch_count = prod(positions_shape)
    flat_indices = rng.choice(patch_count, min(patch_count, max_count), replace=False)
    return patches[np.unravel_index(flat_indices, positions_shape)]
