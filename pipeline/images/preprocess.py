"""Conversion of decoded images to a network's input array, for both training and scoring."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from pipeline.images.ink.preprocess import preprocess_ink_images
from pipeline.images.spec import InputSpec, Pixels


class PreprocessedBatch(NamedTuple):
    images: Pixels  # [count, height, width, channels]
    warnings: dict[int, str]  # By image index: why the image is not a valid input for the network.


def preprocess_images(images: Sequence[Pixels] | Pixels, spec: InputSpec) -> PreprocessedBatch:
    """Convert grayscale or RGB images of any sizes to one batch with the shape of `spec`."""
    if spec.fit == "ink":
        glyphs, warnings = preprocess_ink_images(images, spec)
        return PreprocessedBatch(glyphs[..., None].repeat(spec.channels, axis=-1), warnings)
    if isinstance(images, np.ndarray) and images.shape[1:] == spec.shape:
        return PreprocessedBatch(images, {})
    batch = np.empty((len(images), *spec.shape), np.uint8)
    for index, image in enumerate(images):
        batch[index] = _stretch_image(image, spec)  # Broadcasts grayscale to three channels.
    return PreprocessedBatch(batch, {})


def _stretch_image(image: Pixels, spec: InputSpec) -> Pixels:
    """Resize `image` to the size of `spec`, without preserving its aspect ratio."""
    height, width = image.shape[:2]
    resized: Any = image
    if (height, width) != (spec.height, spec.width):
        # Bilinear interpolation skips no pixel up to a ratio of 2, and area averaging by exactly 2
        # is fast. Combined, they take a third of the time of area averaging by a fractional ratio.
        downscale_ratio = max(height / spec.height, width / spec.width)
        if downscale_ratio <= 2:
            resized = cv2.resize(image, (spec.width, spec.height))
        else:
            if downscale_ratio <= 4:
                resized = cv2.resize(image, (2 * spec.width, 2 * spec.height))
            resized = cv2.resize(resized, (spec.width, spec.height), interpolation=cv2.INTER_AREA)
    if resized.shape[2:] == (3,) and spec.channels == 1:
        resized = cv2.cvtColor(resized, cv2.COLOR_RGB2GRAY)
    return np.atleast_3d(np.asarray(resized, np.uint8))
