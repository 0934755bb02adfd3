"""Augment a whole batch at once, on the device that holds it."""

import math

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from pipeline.config.recipe import AugmentationConfig
from pipeline.training.stroke_augmentation import add_european_strokes

ELASTIC_GRID_SIZE = 5  # control points per axis
PHOTO_MEAN = 120  # typical pixel statistics, from 0 to 255
PHOTO_STD = 64
NO_AUGMENTATION = AugmentationConfig()


def augment_batch(
    images: Tensor,
    digits: Tensor,
    flip_flags: Tensor,
    config: AugmentationConfig,
    generator: torch.Generator,
    output_size: int = 0,
) -> Tensor:
    """Augment each image of a [batch, height, width, channels] tensor independently.

    `digits` holds the digit in each image, or -1. `flip_flags` is 1 for the images to mirror if
    `config.flip` is set. A nonzero `output_size` also resizes the images.
    """
    output_size = output_size or images.shape[1]
    if config == NO_AUGMENTATION and output_size == images.shape[1]:
        return images
    images = images.permute(0, 3, 1, 2).float()
    if config.european:
        images = add_european_strokes(images, digits, config.european, generator)
    if config.stroke_width:
        images = _jitter_stroke_width(images, config.stroke_width, generator)
    if config.light:
        draws = _sample_uniform((2, len(images), 1, 1, 1), generator, images.device)
        contrast, brightness = draws * config.light
        images = images + (images - PHOTO_MEAN) * contrast + PHOTO_STD * brightness
    if config.cutout:
        images = _apply_cutout(images, config.cutout, generator)
    grid = _build_sampling_grid(images, flip_flags, config, output_size, generator)
    images = grid_sample(images, grid, padding_mode="border", align_corners=False)
    return images.permute(0, 2, 3, 1).contiguous()


def _sample_uniform(
    shape: tuple[int, ...], generator: torch.Generator, device: torch.device
) -> Tensor:
    """Return uniform random values from -1 to 1."""
    return torch.rand(shape, generator=generator, device=device) * 2 - 1


def _build_sampling_grid(
    images: Tensor,
    flip_flags: Tensor,
    config: AugmentationConfig,
    output_size: int,
    generator: torch.Generator,
) -> Tensor:
    """Return the input coordinates of each output pixel, for `grid_sample`."""
    batch_size = len(images)
    input_size = images.shape[-1]
    device = images.device
    draws = _sample_uniform((6, batch_size, 1, 1), generator, device)
    angle = draws[0] * math.radians(config.rotate)
    zoom = 1 + draws[1] * config.scale
    # Shifts are whole pixels, so that a shift alone does not blur the image.
    shift_x, shift_y = (draws[2:4] * (config.shift + 0.499)).round()
    aspect = 1 + draws[4] * config.aspect
    shear = draws[5] * config.slant
    flip_sign = 1 - 2 * flip_flags[:, None, None] if config.flip else 1

    # Coordinates are in input pixels, from the center.
    coordinates = torch.arange(output_size, device=device) - (output_size - 1) / 2
    coordinates = coordinates * (input_size / output_size)
    x = flip_sign * coordinates * aspect
    y = coordinates[:, None]
    cos = zoom * angle.cos()
    sin = zoom * angle.sin()
    source_x = (cos * x + shift_x) + (shear - sin) * y
    source_y = (sin * x + shift_y) + cos * y
    if config.wobble:
        shape = (2, batch_size, ELASTIC_GRID_SIZE, ELASTIC_GRID_SIZE)
        control_offsets = _sample_uniform(shape, generator, device) * config.wobble
        weights = _compute_interpolation_weights(output_size, device)
        offset_x, offset_y = weights @ control_offsets @ weights.T
        source_x = source_x + offset_x
        source_y = source_y + offset_y
    return torch.stack([source_x, source_y], dim=-1).mul_(2 / input_size)


def _compute_interpolation_weights(size: int, device: torch.device) -> Tensor:
    """Return [size, control points]: raised-cosine weights of the control points at each pixel."""
    positions = torch.linspace(0, ELASTIC_GRID_SIZE - 1, size, device=device)[:, None]
    distances = (positions - torch.arange(ELASTIC_GRID_SIZE, device=device)).abs().clamp(max=1)
    return (distances * math.pi / 2).cos().square()


def _apply_cutout(images: Tensor, cutout_size: int, generator: torch.Generator) -> Tensor:
    size = images.shape[-1]
    draws = _sample_uniform((2, len(images), 1, 1), generator, images.device)
    centers = (size - 1 + draws * (size - cutout_size)) / 2
    distances = (torch.arange(size, device=images.device) - centers).abs()
    row_mask, column_mask = distances < cutout_size / 2
    return images.masked_fill(row_mask[..., :, None] & column_mask[..., None, :], PHOTO_MEAN)


def _jitter_stroke_width(images: Tensor, max_pixels: float, generator: torch.Generator) -> Tensor:
    """Dilate or erode light strokes by a fraction of a pixel, then restore full contrast."""
    amount = _sample_uniform((len(images), 1, 1, 1), generator, images.device) * max_pixels
    sign = amount.sign()
    padded = pad(images * sign, (1, 1, 1, 1))  # erosion is dilation of the negated image
    horizontal_max = torch.maximum(padded[..., 1:-1, :-2], padded[..., 1:-1, 2:])
    vertical_max = torch.maximum(padded[..., :-2, 1:-1], padded[..., 2:, 1:-1])
    neighbor_max = torch.maximum(horizontal_max, vertical_max)
    images = images + amount * (neighbor_max - images * sign).clamp(min=0)
    return images * (255 / images.amax((1, 2, 3), keepdim=True).clamp(min=64))
