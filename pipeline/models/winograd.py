"""Winograd 3 x 3 convolution for CPUs, which needs up to six times fewer multiplications.

A convolution is a product of polynomials. The Toom-Cook algorithm evaluates the input and the
filter at a few points, multiplies the values, and interpolates the result (for neural networks,
see Lavin and Gray, 2016). Each of the three steps is a matrix product, so autograd's backward
pass saves as much as the forward pass.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

KERNEL_SIZE = 3
# Infinity is the tenth point. The error stays near 1e-4 of the outputs' standard deviation, and
# would be larger with more points.
INTERPOLATION_POINTS = (0, 1, -1, 1 / 2, -1 / 2, 2, -2, 4 / 3, -3 / 4)
MAX_TILE_SIZE = len(INTERPOLATION_POINTS) - 1
# Below these sizes, the extra memory traffic costs more than the multiplications save.
MIN_CHANNEL_COUNT = 32
MIN_BATCH_SIZE = 64


class AxisTransforms(NamedTuple):
    """The transform matrices for one spatial axis, which is divided into tiles."""

    input_transform: Tensor  # [points * tiles, input size]
    filter_transform: Tensor  # [points, 3]
    output_transform: Tensor  # [output size, points * tiles]
    tile_count: int


class WinogradConv(nn.Conv2d):
    """A 3 x 3 convolution of stride 1. Small batches, as in ONNX tracing, use plain Conv2d."""

    is_enabled = True
    # The kernel size of a pool that follows. Rows and columns that it would drop are not computed.
    next_pool_size = 1

    def forward(self, inputs: Tensor) -> Tensor:
        if not self._should_use_winograd(inputs):
            return super().forward(inputs)
        _, _, height, width = inputs.shape
        vertical = _build_axis_transforms(height, int(self.padding[0]), self.next_pool_size)
        horizontal = _build_axis_transforms(width, int(self.padding[1]), self.next_pool_size)
        outputs = _compute_convolution(inputs, self.weight, vertical, horizontal)
        return outputs if self.bias is None else outputs + self.bias[:, None, None]

    def _should_use_winograd(self, inputs: Tensor) -> bool:
        return (
            self.is_enabled
            and min(self.in_channels, self.out_channels) >= MIN_CHANNEL_COUNT
            and inputs.is_cpu
            and not torch.is_autocast_enabled("cpu")  # bf16 has too little precision
            and not torch.compiler.is_compiling()  # it would rebuild the transforms in every step
            and inputs.shape[0] >= MIN_BATCH_SIZE
        )


@contextmanager
def disable_winograd() -> Iterator[None]:
    """Use plain convolutions, whose rounding errors match those of the exported model."""
    WinogradConv.is_enabled = False
    try:
        yield
    finally:
        WinogradConv.is_enabled = True


def _compute_convolution(
    inputs: Tensor, weight: Tensor, vertical: AxisTransforms, horizontal: AxisTransforms
) -> Tensor:
    batch_size, channels, height, width = inputs.shape
    filter_count = len(weight)
    # The size of the transformed input: points * tiles along each axis.
    row_count = len(vertical.input_transform)
    column_count = len(horizontal.input_transform)

    # Evaluate the input: [rows, columns, batch * channels].
    values = vertical.input_transform @ inputs.permute(2, 3, 0, 1).reshape(height, -1)
    horizontal_input_transform = horizontal.input_transform.expand(row_count, -1, -1)
    values = horizontal_input_transform @ values.view(row_count, width, -1)

    # Evaluate the filters: [vertical points, vertical tiles, horizontal points, filters, channels].
    filter_transform = torch.kron(vertical.filter_transform, horizontal.filter_transform)
    filters = filter_transform @ weight.permute(2, 3, 0, 1).reshape(KERNEL_SIZE**2, -1)
    filters = filters.view(len(vertical.filter_transform), 1, -1, filter_count, channels)
    filters = filters.expand(-1, vertical.tile_count, -1, -1, -1)

    # Multiply at each point, summing over the input channels.
    values = values.view(-1, horizontal.tile_count * batch_size, channels)
    products = values @ filters.flatten(0, 2).mT

    # Interpolate: [output height, output width, batch, filters].
    horizontal_output_transform = horizontal.output_transform.expand(row_count, -1, -1)
    outputs = horizontal_output_transform @ products.view(row_count, column_count, -1)
    outputs = vertical.output_transform @ outputs.view(row_count, -1)
    outputs = outputs.view(len(vertical.output_transform), -1, batch_size, filter_count)
    return outputs.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


@cache
@torch.inference_mode(False)  # the cached tensors may later be used in training
def _build_axis_transforms(input_size: int, padding: int, pool_size: int) -> AxisTransforms:
    padded_size = input_size + 2 * padding
    output_size = (padded_size - KERNEL_SIZE + 1) // pool_size * pool_size
    tile_count = math.ceil(output_size / MAX_TILE_SIZE)
    tile_size = math.ceil(output_size / tile_count)
    point_count = tile_size + KERNEL_SIZE - 1

    tile_input_transform = _build_vandermonde_matrix(point_count, point_count).inverse().T
    tile_output_transform = _build_vandermonde_matrix(point_count, tile_size).T
    input_transform = torch.zeros(point_count, tile_count, padded_size + tile_count * tile_size)
    output_transform = torch.zeros(tile_count * tile_size, point_count, tile_count)
    for tile_index in range(tile_count):
        start = tile_index * tile_size
        input_transform[:, tile_index, start : start + point_count] = tile_input_transform
        output_transform[start : start + tile_size, :, tile_index] = tile_output_transform
    # The padding is zero, so the columns that would multiply it are omitted.
    input_transform = input_transform.flatten(0, 1)[:, padding : padding + input_size]
    return AxisTransforms(
        input_transform=input_transform.contiguous(),
        filter_transform=_build_vandermonde_matrix(point_count, KERNEL_SIZE).float(),
        output_transform=output_transform.flatten(1)[:output_size],
        tile_count=tile_count,
    )


def _build_vandermonde_matrix(point_count: int, coefficient_count: int) -> Tensor:
    """Return the matrix that evaluates a polynomial at each point, the last being infinity."""
    finite_points = torch.tensor(INTERPOLATION_POINTS[: point_count - 1], dtype=torch.float64)
    finite_rows = finite_points[:, None] ** torch.arange(coefficient_count)
    infinity_row = torch.eye(coefficient_count)[-1:]  # selects the leading coefficient
    return torch.cat([finite_rows, infinity_row])
