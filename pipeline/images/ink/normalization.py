"""Normalization of a glyph's stroke width, size, slant and position to the MNIST conventions."""

import cv2
import numpy as np

from pipeline.images.ink.operations import (
    Array,
    Channel,
    Mask,
    apply_threshold,
    crop_to_mask,
    measure_strokes,
    resize_to_size,
)
from pipeline.images.spec import InputSpec, Pixels

MNIST_IMAGE_SIZE = 28
MNIST_GLYPH_SIZE = 20
MNIST_MIN_PEAK_INTENSITY = 200
BINARY_THRESHOLD = 127

WORKING_GLYPH_SIZE = 100  # The glyph size in pixels while its stroke width is adjusted.
MIN_STROKE_WIDTH = 0.11 * WORKING_GLYPH_SIZE
MAX_STROKE_WIDTH = 0.16 * WORKING_GLYPH_SIZE
MAX_SLANT = 0.7  # Horizontal shift per pixel of height.


def is_mnist_normalized(images: Pixels) -> Array:
    """Return which images of [count, 28, 28] are already clean, scaled and centered like MNIST's.

    Normalizing such an image again would only blur it.
    """
    row_sums = np.einsum("nyx->ny", images, dtype=np.int32)
    column_sums = np.einsum("nyx->nx", images, dtype=np.int32)
    profiles = np.stack([row_sums, column_sums])  # [2, count, 28]
    has_ink = profiles > 0
    leading_margins = has_ink.argmax(axis=-1)
    trailing_margins = has_ink[..., ::-1].argmax(axis=-1)
    glyph_sizes = (MNIST_IMAGE_SIZE - leading_margins - trailing_margins).max(axis=0)
    centroids = profiles @ np.arange(MNIST_IMAGE_SIZE) / profiles.sum(axis=-1).clip(min=1)

    is_scaled = abs(glyph_sizes - MNIST_GLYPH_SIZE) <= 1
    is_centered = (abs(centroids - MNIST_IMAGE_SIZE / 2) < 1).all(axis=0)
    is_bright = images.max(axis=(1, 2), initial=0) > MNIST_MIN_PEAK_INTENSITY
    return np.asarray(is_scaled & is_centered & is_bright)


def normalize_stroke_width(mask: Mask) -> Channel:
    """Return an antialiased glyph with strokes dilated or eroded toward the standard range."""
    threshold: float = BINARY_THRESHOLD
    if max(mask.shape) > WORKING_GLYPH_SIZE:
        # Downscaling dims a thin stroke, which would vanish at the default threshold.
        downscale_ratio = max(mask.shape) / WORKING_GLYPH_SIZE
        threshold = min(threshold, 64 * measure_strokes(mask).width / downscale_ratio)
    mask = apply_threshold(resize_to_size(mask, WORKING_GLYPH_SIZE), threshold)
    mask = np.pad(mask, WORKING_GLYPH_SIZE // 10)

    stroke_width = measure_strokes(mask).width
    if stroke_width < MIN_STROKE_WIDTH:
        dilation_radius = (MIN_STROKE_WIDTH - stroke_width) / 2
        distance_to_stroke = cv2.distanceTransform(~mask, cv2.DIST_L2, 5)
        coverage = dilation_radius + 1 - distance_to_stroke
    else:
        erosion_radius = max(0, min((stroke_width - MAX_STROKE_WIDTH) / 2, stroke_width / 4))
        distance_to_background = cv2.distanceTransform(mask, cv2.DIST_L2, 5)
        coverage = distance_to_background - erosion_radius
    return np.asarray(255 * coverage.clip(0, 1), np.uint8)


def normalize_geometry(glyph: Channel, spec: InputSpec) -> Channel:
    """Crop, scale and center a light-on-black glyph, applying the optional steps in `spec.ink`."""
    output_size = spec.height
    if "binarise" in spec.ink:
        glyph = apply_threshold(glyph, BINARY_THRESHOLD)
    if not glyph.any():
        return np.zeros((output_size, output_size), np.uint8)
    if "deslant" in spec.ink:
        glyph = _remove_slant(glyph)
    glyph = crop_to_mask(glyph, mask=glyph)

    if "fill" in spec.ink:  # Center the bounding box.
        glyph = resize_to_size(glyph, output_size)
        height, width = glyph.shape
        x_offset = (output_size - width) // 2
        y_offset = (output_size - height) // 2
    else:  # Center the centroid.
        glyph = resize_to_size(glyph, round(output_size * MNIST_GLYPH_SIZE / MNIST_IMAGE_SIZE))
        moments = cv2.moments(glyph)
        mass = max(moments["m00"], 1)
        x_offset = round(output_size / 2 - moments["m10"] / mass)
        y_offset = round(output_size / 2 - moments["m01"] / mass)
    translation = np.array([[1.0, 0, x_offset], [0, 1, y_offset]])
    centered = cv2.warpAffine(glyph, translation, (output_size, output_size))
    return apply_threshold(centered, BINARY_THRESHOLD) if "binarise" in spec.ink else centered


def _remove_slant(glyph: Channel) -> Channel:
    """Shear `glyph` horizontally so that the x and y coordinates of its ink are uncorrelated."""
    moments = cv2.moments(glyph)
    slant = np.clip(moments["mu11"] / max(moments["mu02"], 1), -MAX_SLANT, MAX_SLANT)
    height, width = glyph.shape
    shear = np.array([[1, -slant, height], [0, 1, 0]])
    return cv2.warpAffine(glyph, shear, (width + 2 * height, height))
