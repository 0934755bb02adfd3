"""Builds the torch module for one layer of a recipe."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipeline.config.layer_specs import (
    BatchNormSpec,
    ConvSpec,
    CustomModuleSpec,
    DenseSpec,
    DropoutSpec,
    Initialization,
    LayerSpec,
    PoolSpec,
    PretrainedSpec,
    ResidualSpec,
    WhitenSpec,
    WindowSpec,
)
from pipeline.models.backbone import Backbone
from pipeline.models.custom_module import build_custom_module
from pipeline.models.winograd import WinogradConv

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "linear": nn.Identity,
}
MAX_LAYER_VALUES = 400_000_000  # weights or outputs of one layer; ONNX files are limited to 2 GB


class Padding(NamedTuple):
    """Pixels of padding, in the order that torch's padding modules take."""

    left: int
    right: int
    top: int
    bottom: int


class GlobalMaxPool(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        maxima: Tensor
        if inputs.is_cuda:  # the adaptive CUDA kernel has no channels-last version
            maxima = nn.functional.max_pool2d(inputs, tuple(inputs.shape[2:]))
        else:
            maxima = nn.functional.adaptive_max_pool2d(inputs, (1, 1))
        return maxima


class RegressionHead(nn.Module):
    """Converts a scalar output y to the logits -(y - k)², whose argmax k is y rounded."""

    positions: Tensor  # the class indices k

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.register_buffer("positions", torch.arange(class_count).float(), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        return -(inputs - self.positions).square()


class PaddedAveragePool(nn.Module):
    """Average pooling that excludes the padding from each window's mean."""

    valid_fraction: Tensor  # the fraction of each window that is not padding

    def __init__(self, spec: PoolSpec, input_size: Sequence[int], padding: Padding) -> None:
        super().__init__()
        self.pool = nn.Sequential(
            nn.ZeroPad2d(padding), nn.AvgPool2d(spec.kernel, spec.effective_stride)
        )
        valid_fraction = self.pool(torch.ones(1, 1, *input_size))
        self.register_buffer("valid_fraction", valid_fraction, persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        means: Tensor = self.pool(inputs) / self.valid_fraction
        return means


class ResidualBlock(nn.Sequential):
    """Adds the output of its layers to their input."""

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = inputs + super().forward(inputs)  # type: ignore[no-untyped-call]
        return outputs


def build_layer(
    spec: LayerSpec,
    input_shape: Sequence[int],
    output_count: int,
    default_init: Initialization | None = None,
    pretrained_weights_path: Path | None = None,
) -> nn.Module:
    """Return the module for `spec`, or raise ValueError if it cannot take `input_shape`.

    `input_shape` is [channels, height, width] or [features]. `output_count` is the number of
    outputs of the whole network, which a custom module may need.
    """
    if isinstance(spec, ConvSpec):
        return _build_conv(spec, input_shape, spec.init or default_init)
    if isinstance(spec, WhitenSpec):
        return _build_whitening_conv(spec, input_shape)
    if isinstance(spec, ResidualSpec):
        return _build_residual_block(spec, input_shape, output_count, default_init)
    if isinstance(spec, PoolSpec):
        return _build_pool(spec, input_shape)
    if isinstance(spec, DenseSpec):
        return _build_dense(spec, input_shape, spec.init or default_init)
    if isinstance(spec, DropoutSpec):
        return nn.Dropout(spec.rate)
    if isinstance(spec, CustomModuleSpec):
        inferred_arguments = {
            "channels": input_shape[0],
            "size": input_shape[-1],
            "classes": output_count,
            "in_channels": input_shape[0],
            "num_classes": output_count,
        }
        return build_custom_module(spec, inferred_arguments)
    if isinstance(spec, PretrainedSpec):
        return Backbone(spec, input_shape, pretrained_weights_path)
    if isinstance(spec, BatchNormSpec):
        return _build_batch_norm(spec, input_shape)
    if spec.layer == "flatten":
        return nn.Flatten()
    if spec.layer == "global_max_pool":
        _check_spatial_input(input_shape)
        return GlobalMaxPool()
    return ACTIVATIONS[spec.layer]()


def _build_conv(
    spec: ConvSpec, input_shape: Sequence[int], init: Initialization | None
) -> nn.Module:
    padding = _compute_padding(spec, input_shape)
    channels, height, width = input_shape
    padded_height = height + padding.top + padding.bottom
    padded_width = width + padding.left + padding.right
    _check_value_count(spec.filters * channels * spec.kernel**2)
    _check_value_count(spec.filters * padded_height * padded_width)

    # Conv2d supports only symmetric padding; asymmetric padding needs a separate module.
    is_symmetric = padding.left == padding.right and padding.top == padding.bottom
    conv_padding = (padding.top, padding.left) if is_symmetric else 0
    conv_class = WinogradConv if spec.kernel == 3 and spec.stride == 1 else nn.Conv2d
    conv = conv_class(
        channels, spec.filters, spec.kernel, spec.stride, conv_padding, bias=spec.bias
    )
    _initialize_weights(conv, init)
    conv.weight.data = conv.weight.data.to(memory_format=torch.channels_last)
    return conv if is_symmetric else nn.Sequential(nn.ZeroPad2d(padding), conv)


def _build_whitening_conv(spec: WhitenSpec, input_shape: Sequence[int]) -> nn.Module:
    """Return a frozen convolution, whose filters `Network.initialize_from_images` sets."""
    patch_length = input_shape[0] * spec.kernel**2
    window_options = spec.model_dump(exclude={"layer"})
    conv_spec = ConvSpec(layer="conv", filters=2 * patch_length, bias=False, **window_options)
    return _build_conv(conv_spec, input_shape, None).requires_grad_(False)


def _build_residual_block(
    spec: ResidualSpec,
    input_shape: Sequence[int],
    output_count: int,
    default_init: Initialization | None,
) -> ResidualBlock:
    block = ResidualBlock()
    dummy_batch = torch.zeros(2, *input_shape)
    for inner_spec in spec.layers:
        module = build_layer(inner_spec, dummy_batch.shape[1:], output_count, default_init)
        block.append(module)
        dummy_batch = module.eval()(dummy_batch)
    if dummy_batch.shape[1:] != tuple(input_shape):
        raise ValueError(
            "its layers must keep the size and the channel count of their input, but they output "
            f"{dummy_batch.shape[1]} channels of {dummy_batch.shape[-1]} px. "
            f"Use filters: {input_shape[0]} and padding: same."
        )
    return block


def _build_pool(spec: PoolSpec, input_shape: Sequence[int]) -> nn.Module:
    padding = _compute_padding(spec, input_shape)
    if max(padding) >= spec.kernel:
        raise ValueError(
            f"a pool's padding must be smaller than its kernel ({spec.kernel}), got {max(padding)}"
        )
    pool_class = nn.MaxPool2d if spec.layer == "max_pool" else nn.AvgPool2d
    pool = pool_class(spec.kernel, spec.effective_stride)
    if not any(padding):
        return pool
    if spec.layer == "avg_pool":
        return PaddedAveragePool(spec, input_shape[1:], padding)
    # Unlike zero padding, replicated border pixels never change a window's maximum.
    return nn.Sequential(nn.ReplicationPad2d(padding), pool)


def _build_dense(
    spec: DenseSpec, input_shape: Sequence[int], init: Initialization | None
) -> nn.Module:
    input_count = math.prod(input_shape)
    _check_value_count(input_count * spec.units)
    linear = nn.Linear(input_count, spec.units)
    _initialize_weights(linear, init)
    return nn.Sequential(nn.Flatten(), linear)


def _build_batch_norm(spec: BatchNormSpec, input_shape: Sequence[int]) -> nn.Module:
    batch_norm_class = nn.BatchNorm2d if len(input_shape) == 3 else nn.BatchNorm1d
    batch_norm = batch_norm_class(input_shape[0], momentum=spec.momentum)
    batch_norm.weight.requires_grad_(spec.scale)
    return batch_norm


def _compute_padding(spec: WindowSpec, input_shape: Sequence[int]) -> Padding:
    """Return the padding of `spec`, or raise ValueError if its kernel does not fit the input."""
    _check_spatial_input(input_shape)
    _, height, width = input_shape
    for size in (height, width):
        if spec.compute_slide_range(size) < 0:
            raise ValueError(
                "its kernel is larger than its padded input. The output size is "
                f"{spec.format_output_size(size)}, and must be at least 1. "
                "Use a smaller kernel, more padding, or fewer strides and pools before this layer."
            )
    return Padding(*spec.compute_padding(width), *spec.compute_padding(height))


def _check_spatial_input(input_shape: Sequence[int]) -> None:
    if len(input_shape) != 3:
        raise ValueError(
            "it needs an input with a height and a width, but an earlier layer has flattened it"
        )


def _check_value_count(value_count: int) -> None:
    if value_count > MAX_LAYER_VALUES:
        raise ValueError(
            f"it would have {value_count:,} weights or outputs; the limit is {MAX_LAYER_VALUES:,}"
        )


def _initialize_weights(module: nn.Conv2d | nn.Linear, init: Initialization | None) -> None:
    """Initialize `module` in place. With `init=None`, it keeps torch's default initialization."""
    if init is None:
        return
    if init == "identity":
        if isinstance(module, nn.Conv2d):
            nn.init.dirac_(module.weight[: module.in_channels])
        else:  # near-zero weights, so that training need not undo a random projection
            nn.init.normal_(module.weight, std=1 / module.in_features)
        return
    if init.truncated:
        nn.init.trunc_normal_(module.weight, std=init.std, a=-2 * init.std, b=2 * init.std)
    else:
        nn.init.normal_(module.weight, std=init.std)
    if module.bias is not None:
        nn.init.constant_(module.bias, init.bias)
