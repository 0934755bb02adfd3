"""Estimation of the polarity, contrast and width of the pen strokes in one channel.

Each level of an image pyramid is compared with its median-filtered copy. A median filter preserves
the edge of a shadow but removes a stroke, so the difference contains the strokes. Its sign gives
the polarity, and the level at which it is strongest gives the stroke width.
"""

from enum import Enum, auto
from typing import NamedTuple

import cv2
import numpy as np

from pipeline.images.ink.operations import (
    Channel,
    Mask,
    apply_otsu_threshold,
    compute_darkness,
    compute_distance_to_edge,
    compute_histogram,
    create_square_kernel,
    find_nth_largest,
    resize_to_size,
)

MAX_SHADOW_DARKNESS = 175  # Out of 255: the most light that a shadow removes.

MEDIAN_KERNEL_SIZE = 5
MIN_LEVEL_SIZE = 7
MIN_RELIABLE_LEVEL_SIZE = 20  # Smaller levels respond to the desk around the page.
BASE_STROKE_WIDTH = 6  # The upper bound for level 0, in pixels. It doubles with each level.
LEVEL_WEIGHT_DECAY = 0.72  # Coarser levels count less, because shadows are wider than strokes.

# On a light background, dark strokes are more probable than light ones.
LIGHT_BACKGROUND_THRESHOLD = 110
DARK_STROKE_PRIOR_WEIGHT = 3

# A bold glyph is one that is clearly visible in a thumbnail.
THUMBNAIL_SIZE = 32
MAX_BOLD_STROKE_RADIUS = 5.5  # In thumbnail pixels.
MIN_BOLD_CONTRAST_TO_NOISE = 3
MAX_BOLD_BORDER_FRACTION = 0.03  # A shadow covers more of the image border.
MAX_OUTSIDE_DETAIL_RATIO = 0.18  # Detail away from the bold glyph, relative to its contrast.
MIN_TIGHT_CROP_HEIGHT_FRACTION = 0.7
MAX_TIGHT_CROP_CENTER_OFFSET = 0.15  # As a fraction of the image width.


class Polarity(Enum):
    LIGHT_ON_DARK = auto()
    DARK_ON_LIGHT = auto()


class StrokeAnalysis(NamedTuple):
    channel: Channel  # Inverted if necessary, so that the strokes are dark on light.
    contrast: float  # From 0 to 255.
    max_width: int  # An upper bound on the stroke width, in pixels.
    is_bold: bool


class PyramidLevel(NamedTuple):
    channel: Channel
    median: Channel  # `channel` after a median filter.


def analyze_strokes(channel: Channel) -> StrokeAnalysis:
    pyramid = _build_pyramid(channel)
    reliable_level_count = max(
        1, sum(max(level.channel.shape) >= MIN_RELIABLE_LEVEL_SIZE for level in pyramid)
    )

    # A bold glyph's holes and gaps are as narrow as its strokes, which misleads the pyramid's
    # polarity estimate, so the thumbnail's estimate takes precedence.
    fine_detail = cv2.absdiff(pyramid[0].channel, pyramid[0].median)
    bold_polarity = _detect_bold_glyph_polarity(channel, fine_detail)
    polarity = bold_polarity or _estimate_polarity(pyramid[:reliable_level_count])
    if polarity is Polarity.LIGHT_ON_DARK:
        channel = ~channel
        pyramid = [PyramidLevel(~level.channel, ~level.median) for level in pyramid]

    contrasts = [_measure_level_contrast(level) for level in pyramid]
    level_index = _select_stroke_level(contrasts, reliable_level_count)
    return StrokeAnalysis(
        channel=channel,
        contrast=contrasts[level_index],
        max_width=BASE_STROKE_WIDTH * 2**level_index,
        is_bold=bold_polarity is not None,
    )


def _build_pyramid(channel: Channel) -> list[PyramidLevel]:
    """Return `channel` at full resolution and at each halving down to MIN_LEVEL_SIZE."""
    pyramid: list[PyramidLevel] = []
    while not pyramid or max(channel.shape) >= MIN_LEVEL_SIZE:
        pyramid.append(PyramidLevel(channel, cv2.medianBlur(channel, MEDIAN_KERNEL_SIZE)))
        height, width = channel.shape
        half_size = ((width + 1) // 2, (height + 1) // 2)
        channel = cv2.resize(channel, half_size, interpolation=cv2.INTER_AREA)
    return pyramid


def _estimate_polarity(pyramid: list[PyramidLevel]) -> Polarity:
    """Compare the pixels that are lighter than their local median with those that are darker."""
    light_energy = sum(_sum_cubes(cv2.subtract(level.channel, level.median)) for level in pyramid)
    dark_energy = sum(_sum_cubes(cv2.subtract(level.median, level.channel)) for level in pyramid)
    if pyramid[0].channel.mean() > LIGHT_BACKGROUND_THRESHOLD:
        dark_energy *= DARK_STROKE_PRIOR_WEIGHT
    return Polarity.LIGHT_ON_DARK if light_energy > dark_energy else Polarity.DARK_ON_LIGHT


def _sum_cubes(difference: Channel) -> float:
    """Sum the cubed intensities, so that a few strong pixels outweigh widespread noise."""
    return float(compute_histogram(difference) @ np.arange(256) ** 3)


def _measure_level_contrast(level: PyramidLevel) -> int:
    darkness = compute_darkness(level.channel, background=level.median)
    return find_nth_largest(darkness, rank=max(6, max(darkness.shape) / 6))


def _select_stroke_level(contrasts: list[int], reliable_level_count: int) -> int:
    """Return the index of the pyramid level that matches the stroke width."""
    scores = [contrast * LEVEL_WEIGHT_DECAY**index for index, contrast in enumerate(contrasts)]
    best_index = scores.index(max(scores))
    # Anything darker than a shadow is a wide stroke, even if finer lines have a higher score.
    for index in range(best_index + 1, reliable_level_count):
        if contrasts[index] > MAX_SHADOW_DARKNESS:
            best_index = index
    return best_index


def _detect_bold_glyph_polarity(channel: Channel, fine_detail: Channel) -> Polarity | None:
    """Return the polarity of a glyph that is clearly visible in a thumbnail, or None."""
    thumbnail = resize_to_size(channel, THUMBNAIL_SIZE)
    light_mask = apply_otsu_threshold(thumbnail)
    border = np.concatenate([light_mask[0], light_mask[-1], light_mask[:, 0], light_mask[:, -1]])
    # The foreground is the class that covers less of the border and of the image.
    if border.mean() + light_mask.mean() < 1:
        polarity = Polarity.LIGHT_ON_DARK
        foreground_mask = light_mask
        border_fraction = border.mean()
    else:
        polarity = Polarity.DARK_ON_LIGHT
        foreground_mask = 1 - light_mask
        border_fraction = 1 - border.mean()
    if foreground_mask.all() or not foreground_mask.any():
        return None

    background_values = thumbnail[foreground_mask == 0]
    contrast = abs(thumbnail[foreground_mask == 1].mean() - background_values.mean())
    is_darker_than_shadow = contrast > MAX_SHADOW_DARKNESS / 255 * thumbnail.max()
    # A median absolute deviation of 0 indicates a digital canvas.
    has_flat_background = np.median(abs(background_values - np.median(background_values))) == 0
    may_be_shadow = not (
        _is_tight_crop(foreground_mask)
        or is_darker_than_shadow
        or has_flat_background
        or border_fraction < MAX_BOLD_BORDER_FRACTION
    )
    is_stroke_like = compute_distance_to_edge(foreground_mask).max() < MAX_BOLD_STROKE_RADIUS
    exceeds_noise = contrast > MIN_BOLD_CONTRAST_TO_NOISE * background_values.std()
    if may_be_shadow or not is_stroke_like or not exceeds_noise:
        return None

    # A shadow always reaches the image border.
    if polarity is Polarity.DARK_ON_LIGHT and border_fraction == 0:
        return polarity
    # If there are pen strokes elsewhere, the foreground is a shadow or a glare.
    if _measure_detail_outside(foreground_mask, fine_detail) < MAX_OUTSIDE_DETAIL_RATIO * contrast:
        return polarity
    return None


def _is_tight_crop(mask: Mask) -> bool:
    """Return whether the foreground is horizontally centered and spans most of the height."""
    image_height, image_width = mask.shape
    left, _, width, height = cv2.boundingRect(mask)
    center_offset = abs((left + width / 2) / image_width - 0.5)
    is_tall = height > MIN_TIGHT_CROP_HEIGHT_FRACTION * image_height
    return bool(is_tall and center_offset < MAX_TIGHT_CROP_CENTER_OFFSET)


def _measure_detail_outside(thumbnail_mask: Mask, fine_detail: Channel) -> int:
    """Return the peak of the full-resolution `fine_detail` away from the mask's foreground."""
    height, width = fine_detail.shape
    neighborhood = cv2.dilate(thumbnail_mask, create_square_kernel(5))
    neighborhood = cv2.resize(neighborhood, (width, height), interpolation=cv2.INTER_NEAREST)
    return find_nth_largest(fine_detail * (1 - neighborhood), rank=max(height, width) / 6)
