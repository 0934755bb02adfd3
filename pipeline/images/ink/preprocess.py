"""Batch entry point of the ink mode: segment and normalize the glyph in each image."""

from collections.abc import Sequence

import cv2
import numpy as np

from pipeline.images.ink.normalization import (
    MNIST_IMAGE_SIZE,
    is_mnist_normalized,
    normalize_geometry,
    normalize_stroke_width,
)
from pipeline.images.ink.segmentation import segment_glyph
from pipeline.images.spec import InputSpec, Pixels

MNIST_SHAPE = (MNIST_IMAGE_SIZE, MNIST_IMAGE_SIZE)


def preprocess_ink_images(
    images: Sequence[Pixels] | Pixels, spec: InputSpec
) -> tuple[Pixels, dict[int, str]]:
    """Return light-on-black glyphs of shape [count, size, size], and warnings by image index."""
    mnist_sized_images = _stack_mnist_sized_images(images)
    is_normalized = is_mnist_normalized(mnist_sized_images)
    if spec.height == MNIST_IMAGE_SIZE and not spec.ink:
        # Images that are already normalized pass through unchanged.
        outputs = mnist_sized_images
        pending_indices = np.flatnonzero(~is_normalized).tolist()
    else:
        outputs = np.zeros((len(images), spec.height, spec.height), np.uint8)
        pending_indices = list(range(len(images)))

    warnings = {}
    for index in pending_indices:
        if is_normalized[index]:
            outputs[index] = normalize_geometry(mnist_sized_images[index], spec)
            continue
        glyph = segment_glyph(images[index], denoise="denoise" in spec.ink)
        if glyph.mask.size:
            outputs[index] = normalize_geometry(normalize_stroke_width(glyph.mask), spec)
        else:
            outputs[index] = 0
        if glyph.warning:
            warnings[index] = glyph.warning
    return outputs, warnings


def _stack_mnist_sized_images(images: Sequence[Pixels] | Pixels) -> Pixels:
    """Return [count, 28, 28] in light-on-black grayscale, with zeros for images of other sizes."""
    if isinstance(images, np.ndarray) and images.shape[1:] == (*MNIST_SHAPE, 1):
        stack = images[..., 0].copy()
    else:
        stack = np.zeros((len(images), *MNIST_SHAPE), np.uint8)
        grayscale_shape = (*MNIST_SHAPE, 1)
        for index, image in enumerate(images):
            if image.shape == grayscale_shape:
                stack[index] = image[..., 0]
            elif image.shape[:2] == MNIST_SHAPE:
                stack[index] = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    has_white_corner = stack[:, 0, 0] == 255
    stack[has_white_corner] ^= 255  # Invert.
    return stack
