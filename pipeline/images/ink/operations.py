"""Basic image operations that the ink modules share."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Channel = Array  # uint8 intensities, [height, width].
Mask = Array  # [height, width], nonzero on the foreground.

MIN_BACKGROUND_INTENSITY = 48  # Dividing by a darker background would amplify noise into ink.


class StrokeDimensions(NamedTuple):
    width: float
    length: float  # The total over all strokes.


def resize_to_size(image: Array, size: int) -> Array:
    """Resize `image` so that its longer side is `size` pixels, preserving the aspect ratio."""
    factor = size / max(image.shape[:2])
    height = max(1, round(image.shape[0] * factor))
    width = max(1, round(image.shape[1] * factor))
    interpolation = cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC
    return cv2.resize(image, (width, height), interpolation=interpolation)


def crop_to_mask(image: Array, mask: Mask) -> Array:
    """Crop `image` to the bounding box of the nonzero pixels of `mask`."""
    left, top, width, height = cv2.boundingRect(mask)
    return image[top : top + height, left : left + width]


def convert_to_gray(image: Array) -> Channel:
    return image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def create_square_kernel(size: int) -> Mask:
    """Return a square structuring element. An even `size` is rounded up to an odd one."""
    odd_size = size | 1
    return np.ones((odd_size, odd_size), np.uint8)


def apply_threshold(channel: Channel, threshold: float) -> Mask:
    """Return a mask that is 255 where `channel` exceeds `threshold`, and 0 elsewhere."""
    _, mask = cv2.threshold(channel, threshold, 255, cv2.THRESH_BINARY)
    return mask


def apply_otsu_threshold(channel: Channel) -> Mask:
    """Return a mask that is 1 on the lighter of Otsu's two classes, and 0 on the darker."""
    _, mask = cv2.threshold(channel, 0, 1, cv2.THRESH_OTSU)
    return mask


def compute_histogram(channel: Channel) -> Array:
    return cv2.calcHist([channel], [0], None, [256], [0, 256]).ravel()


def find_nth_largest(channel: Channel, rank: float) -> int:
    """Return the intensity of the `rank`-th brightest pixel: a maximum that ignores outliers."""
    cumulative_counts = compute_histogram(channel)[::-1].cumsum()
    return 255 - int(cumulative_counts.searchsorted(min(rank, channel.size)))


def compute_darkness(channel: Channel, background: Channel) -> Channel:
    """Return (background - channel) / background, scaled to the range from 0 to 255."""
    difference = cv2.subtract(background, channel)
    return cv2.divide(difference, np.maximum(background, MIN_BACKGROUND_INTENSITY), scale=255)


def compute_distance_to_edge(mask: Mask) -> Array:
    """Return each foreground pixel's distance to the background or to the image border."""
    return cv2.distanceTransform(np.pad(mask, 1), cv2.DIST_L2, 3)[1:-1, 1:-1]


def measure_strokes(mask: Mask) -> StrokeDimensions:
    """Estimate stroke length as half the contour perimeter, and width as area over length."""
    contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    perimeter = sum(cv2.arcLength(contour, closed=True) for contour in contours)
    length = max(1, perimeter / 2)
    return StrokeDimensions(width=cv2.countNonZero(mask) / length, length=length)
