"""Detection of classes that differ by pen or background color, which the ink mode discards.

Color that only correlates with the class, as when each digit is written on its own sheet, does not
count: the glyph shapes must also fail to separate the two classes.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import combinations, islice
from typing import NamedTuple

import cv2
import numpy as np

from pipeline.images.ink.operations import Array, resize_to_size
from pipeline.images.ink.preprocess import preprocess_ink_images
from pipeline.images.spec import InputSpec, Pixels

logger = logging.getLogger(__name__)

INK_DETECTION_SPEC = InputSpec(28, 28, 1, "ink")
MAX_CLASS_COUNT = 100  # Only the first classes are compared, because the cost is quadratic.
# Images per class. The full sample is read only if color separates the screening sample.
SCREENING_SAMPLE_SIZE = 6
CLASS_SAMPLE_SIZE = 40

COLOR_REGIONS = ("background", "pen")
THUMBNAIL_SIZE = 192
PEN_PIXEL_FRACTION = 0.003  # The pixels that differ most from the background give the pen color.
MIN_COLOR_DISTANCE = 10  # In CIELAB units, between the median colors of two classes.
MAX_FALSE_POSITIVE_RATE = 0.01  # Of a separation by color by chance, over all pairs of classes.

# Limits on the accuracy of a nearest-neighbor classifier for two classes; chance is 0.5.
MIN_SCREENING_ACCURACY = 0.75
MIN_COLOR_ACCURACY = 0.9
MAX_SHAPE_ACCURACY = 0.7

ORIENTATION_COUNT = 8
SHAPE_GRID_SIZE = 7
SHAPE_BLUR_SIGMA = 2


class _Features(NamedTuple):
    colors: Array  # [images, COLOR_REGIONS, 3]
    shapes: Array  # [images, features]


def has_color_defined_classes(
    classes: Sequence[str], read_class_images: Callable[[int], Iterable[Pixels]]
) -> bool:
    """Return whether color separates two classes that shape does not, and log the evidence.

    `read_class_images` lazily yields a deterministic sample of the class with the given index.
    """

    @cache
    def get_features(label: int) -> _Features:
        return _extract_features(islice(read_class_images(label), CLASS_SAMPLE_SIZE))

    class_count = min(len(classes), MAX_CLASS_COUNT)
    max_p_value = MAX_FALSE_POSITIVE_RATE / math.comb(class_count, 2)
    for first, second, region in _find_candidate_pairs(class_count, read_class_images):
        first_colors, first_shapes = get_features(first)
        second_colors, second_shapes = get_features(second)
        color_accuracy = _compute_color_accuracy(first_colors[:, region], second_colors[:, region])
        image_count = 2 * min(len(first_colors), len(second_colors))
        is_significant = _compute_p_value(color_accuracy, image_count) < max_p_value
        if color_accuracy < MIN_COLOR_ACCURACY or not is_significant:
            continue
        shape_accuracy = _compute_neighbor_accuracy(first_shapes, second_shapes)
        if shape_accuracy <= MAX_SHAPE_ACCURACY:
            logger.info(
                f"The ink fit mode would discard the {COLOR_REGIONS[region]} color, which "
                f"separates the classes {classes[first]} and {classes[second]}: it identifies "
                f"{color_accuracy:.0%} of {image_count} sampled images, and the glyph shape only "
                f"{shape_accuracy:.0%}. These classes need a recipe with 3 input channels."
            )
            return True
    return False


def _find_candidate_pairs(
    class_count: int, read_class_images: Callable[[int], Iterable[Pixels]]
) -> Iterator[tuple[int, int, int]]:
    """Yield two labels and the index of a region whose color separates their screening samples."""
    colors_by_label = {}
    for label in range(class_count):
        images = islice(read_class_images(label), SCREENING_SAMPLE_SIZE)
        if colors := [_measure_colors(image) for image in images]:
            colors_by_label[label] = np.array(colors)
    for first, second in combinations(colors_by_label, 2):
        for region in range(len(COLOR_REGIONS)):
            accuracy = _compute_color_accuracy(
                colors_by_label[first][:, region], colors_by_label[second][:, region]
            )
            if accuracy >= MIN_SCREENING_ACCURACY:
                yield first, second, region


def _extract_features(images: Iterable[Pixels]) -> _Features:
    colors = []
    shapes = []
    for image in images:
        colors.append(_measure_colors(image))
        shapes.append(_compute_shape_features(image))
    return _Features(np.array(colors), np.array(shapes))


def _measure_colors(image: Pixels) -> Array:
    """Return the CIELAB color of each of COLOR_REGIONS."""
    if max(image.shape[:2]) > THUMBNAIL_SIZE:
        image = resize_to_size(image, THUMBNAIL_SIZE)
    pixels = np.atleast_3d(image).astype(np.float32) / 255
    rgb = np.broadcast_to(pixels, (*pixels.shape[:2], 3))
    colors = cv2.cvtColor(np.ascontiguousarray(rgb), cv2.COLOR_RGB2Lab).reshape(-1, 3)
    background = np.median(colors, axis=0)
    distances = np.linalg.norm(colors - background, axis=1)
    is_pen = distances >= np.quantile(distances, 1 - PEN_PIXEL_FRACTION)
    return np.array([background, np.median(colors[is_pen], axis=0)])


def _compute_shape_features(image: Pixels) -> Array:
    """Return a histogram of oriented gradients of the glyph that the ink mode extracts."""
    glyphs, _ = preprocess_ink_images([image], INK_DETECTION_SPEC)
    vertical, horizontal = np.gradient(glyphs[0].astype(np.float32))
    angles = np.linspace(0, 2 * np.pi, ORIENTATION_COUNT, endpoint=False)
    responses = horizontal[..., None] * np.cos(angles) + vertical[..., None] * np.sin(angles)
    energies = np.maximum(responses, 0) ** 2
    step = INK_DETECTION_SPEC.height // SHAPE_GRID_SIZE
    pooled = cv2.GaussianBlur(energies, (0, 0), SHAPE_BLUR_SIGMA)[
        step // 2 :: step, step // 2 :: step
    ]
    return np.ravel(np.sqrt(pooled / max(pooled.sum(), 1)))


def _compute_color_accuracy(first: Array, second: Array) -> float:
    """Return the nearest-neighbor accuracy, or 0 if the color difference is barely visible."""
    distance = np.linalg.norm(np.median(first, axis=0) - np.median(second, axis=0))
    return _compute_neighbor_accuracy(first, second) if distance >= MIN_COLOR_DISTANCE else 0


def _compute_neighbor_accuracy(first: Array, second: Array) -> float:
    """Return the leave-one-out accuracy on equally many feature vectors of each class."""
    count = min(len(first), len(second))
    features = np.concatenate([first[:count], second[:count]])
    distances = np.linalg.norm(features[:, None] - features, axis=2)
    np.fill_diagonal(distances, np.inf)
    is_first = np.arange(2 * count) < count
    own_distances = np.where(is_first[:, None] == is_first, distances, np.inf).min(axis=1)
    other_distances = np.where(is_first[:, None] != is_first, distances, np.inf).min(axis=1)
    return float((own_distances < other_distances).mean())  # A tie counts as an error.


def _compute_p_value(accuracy: float, image_count: int) -> float:
    """Return the probability that random guesses reach `accuracy`."""
    error_count = round((1 - accuracy) * image_count)
    outcome_count = sum(math.comb(image_count, count) for count in range(error_count + 1))
    return float(outcome_count / 2**image_count)
