"""Quantizes convolution weights with GPTQ error compensation, which minimizes the output error."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.export.int8.graph_index import FloatArray

# A CPU without VNNI adds pairs of uint8 * int8 products in 16 bits; larger weights would overflow.
MAX_QUANTIZED_WEIGHT = 64
MAX_QUANTIZED_BIAS = 2**24
MIN_SCALE = 1e-20
MAX_BLOCK_SIZE = 600  # rounding errors are compensated within blocks of this many weights
UPDATE_BATCH_SIZE = 32  # the errors of this many weights are propagated in one matrix product
DAMPING_FRACTION = 0.01  # of the mean variance, added to the covariance's diagonal
INPUT_ROUNDING_VARIANCE = 1 / 12  # of rounding the activations to integers
MIN_PATCH_COUNT = 1000
PATCHES_PER_WEIGHT = 8


class PatchMoments:
    """Accumulates the mean and the block-diagonal covariance of a convolution's input patches."""

    def __init__(self, weights_per_filter: int) -> None:
        self.block_size = max(
            size for size in range(1, MAX_BLOCK_SIZE + 1) if weights_per_filter % size == 0
        )
        self.target_patch_count = max(MIN_PATCH_COUNT, PATCHES_PER_WEIGHT * self.block_size)
        self._patch_count = 0
        self._sum = torch.zeros(())
        self._outer_product_sum = torch.zeros(())

    def add_patches(self, patches: FloatArray) -> None:
        blocks = torch.from_numpy(patches).reshape(len(patches), -1, self.block_size)
        blocks = blocks.transpose(0, 1)  # [blocks, patches, block size]
        self._patch_count += len(patches)
        self._sum = self._sum + blocks.sum(1)
        self._outer_product_sum = torch.baddbmm(self._outer_product_sum, blocks.mT, blocks)

    def compute_quantized_moments(
        self, scales: FloatArray, offsets: FloatArray
    ) -> tuple[Tensor, Tensor]:
        """Return the mean and the covariance of (patch - offsets) / scales.

        Their shapes are [blocks, block size] and [blocks, block size, block size].
        """
        mean = self._sum.double() / self._patch_count
        second_moment = self._outer_product_sum / self._patch_count
        covariance = second_moment - mean[..., None] * mean[:, None]
        block_scales = torch.tensor(scales).view(-1, self.block_size)
        quantized_mean = (mean - torch.tensor(offsets).view_as(mean)) / block_scales
        quantized_covariance = covariance / block_scales[..., None] / block_scales[:, None]
        return quantized_mean, quantized_covariance


class QuantizedFilters(NamedTuple):
    weights: NDArray[np.int8]
    bias: NDArray[np.int32]
    scales: FloatArray  # one per filter, for both its weights and its bias


def quantize_filters(
    filters: FloatArray, bias: FloatArray, input_mean: Tensor, input_covariance: Tensor
) -> QuantizedFilters:
    """Round `filters`, [filters, weights per filter], given the moments of their quantized input.

    As in GPTQ (Frantar et al., 2022), the weights that are not yet rounded compensate for each
    rounding error. The bias absorbs the mean of the remaining error.
    """
    filter_count, weights_per_filter = filters.shape
    block_size = input_mean.shape[1]
    group_count = input_mean.numel() // weights_per_filter
    weight_scales = abs(filters).max(1) / MAX_QUANTIZED_WEIGHT
    scales = np.maximum(weight_scales, abs(bias) / MAX_QUANTIZED_BIAS).clip(MIN_SCALE)

    # [groups, filters per group, blocks, block size]
    unrounded = torch.tensor(filters / scales[:, None])
    unrounded = unrounded.view(group_count, filter_count // group_count, -1, block_size)
    blocks = unrounded.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format)
    covariance = input_covariance.view(group_count, -1, block_size, block_size)
    rounded = _round_with_error_compensation(blocks, covariance).permute(0, 3, 1, 2)

    mean_errors = (unrounded - rounded) * input_mean.view(group_count, 1, -1, block_size)
    bias_correction = mean_errors.sum((2, 3)).flatten().numpy()
    return QuantizedFilters(
        weights=rounded.reshape(filters.shape).numpy().astype(np.int8),
        bias=np.rint(bias / scales + bias_correction).astype(np.int32),
        scales=scales,
    )


def _round_with_error_compensation(weights: Tensor, covariance: Tensor) -> Tensor:
    """Round `weights`, [..., block size, filters], row by row. Both arguments are overwritten."""
    coefficients = _compute_compensation_coefficients(covariance)
    for start in range(0, weights.shape[-2], UPDATE_BATCH_SIZE):
        batch_rows = slice(start, start + UPDATE_BATCH_SIZE)
        later_rows = slice(start + UPDATE_BATCH_SIZE, None)
        batch = weights[..., batch_rows, :].numpy()  # shares its memory with `weights`
        batch_coefficients = coefficients[..., batch_rows, batch_rows].numpy()
        errors = np.empty_like(batch)
        for row in range(batch.shape[-2]):
            values = batch[..., row, :]
            rounded_values = np.rint(values).clip(-MAX_QUANTIZED_WEIGHT, MAX_QUANTIZED_WEIGHT)
            errors[..., row, :] = values - rounded_values
            row_coefficients = batch_coefficients[..., row:, row, None]
            batch[..., row:, :] -= row_coefficients * errors[..., row, None, :]
        later_coefficients = coefficients[..., later_rows, batch_rows]
        weights[..., later_rows, :] -= later_coefficients @ torch.from_numpy(errors)
    return weights.round()


def _compute_compensation_coefficients(covariance: Tensor) -> Tensor:
    """Return, at [..., i, j], the fraction of weight j's error that is subtracted from weight i."""
    variances = covariance.diagonal(0, -2, -1)
    variances += DAMPING_FRACTION * variances.mean(-1, keepdim=True) + INPUT_ROUNDING_VARIANCE
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
    cholesky_factor = torch.linalg.cholesky(inverse)
    coefficients: Tensor = cholesky_factor / cholesky_factor.diagonal(0, -2, -1)[..., None, :]
    return coefficients.float()
