"""Segmentation of the glyph in a photo, scan or drawing into a binary mask."""

from typing import NamedTuple

import cv2
import numpy as np

from pipeline.images.ink.components import select_glyph_components
from pipeline.images.ink.contrast import compute_ink_contrast
from pipeline.images.ink.operations import (
    Array,
    Channel,
    Mask,
    apply_threshold,
    create_square_kernel,
    crop_to_mask,
    find_nth_largest,
    measure_strokes,
    resize_to_size,
)
from pipeline.images.ink.page_borders import crop_to_sheet, detect_enclosure
from pipeline.images.ink.ruled_lines import detect_ruled_lines
from pipeline.images.spec import Pixels

# These texts appear in the `detail` column of score files, so they are public.
BLANK_PAGE_WARNING = "a blank page, with no mark"
MULTIPLE_CHARACTERS_WARNING = "several characters, not one"
NOT_HANDWRITING_WARNING = "not pen strokes on a plain ground"

MAX_WORKING_SIZE = 720
MIN_WORKING_SIZE = 56  # A smaller image is upscaled, which gives its contours subpixel precision.
UPSCALED_SIZE = 2 * MIN_WORKING_SIZE
MIN_SMOOTHING_SIZE = 112  # A larger image is blurred to suppress paper texture and sensor noise.
MIN_INK_INTENSITY = 20
MIN_GLYPH_SIZE = 6

# Thresholds as fractions of the peak ink intensity.
ENCLOSURE_THRESHOLD_FRACTION = 0.3
MIN_INK_THRESHOLD_FRACTION = 0.2
MAX_INK_THRESHOLD_FRACTION = 0.3
LOCAL_THRESHOLD_FRACTION = 0.45  # Of the nearby peak.

# Ink on a ruled line is part of it up to GAIN * line intensity + OFFSET.
LINE_TOLERANCE_GAIN = 1.2
LINE_TOLERANCE_OFFSET = 5
# The peak ink intensity that a glyph needs, relative to the mean intensity of the ruled lines.
MIN_PEAK_TO_LINE_RATIO = 0.55
MIN_PEAK_TO_LINE_RATIO_AT_BORDER = 1.4

# A glyph is several touching characters if it exceeds all three ratios. The last two exclude a
# single dash.
MIN_TOUCHING_ASPECT_RATIO = 1.9
MIN_TOUCHING_STROKE_LENGTH_TO_WIDTH_RATIO = 1.8
MIN_TOUCHING_HEIGHT_TO_STROKE_WIDTH_RATIO = 4

EDGE_THUMBNAIL_SIZE = 48
EDGE_GRADIENT_THRESHOLD = 12
MAX_BACKGROUND_EDGE_DENSITY = 0.1  # 99% of handwriting images are below this.


class Glyph(NamedTuple):
    mask: Mask  # Cropped to the glyph. Its size is 0 if the page is blank.
    warning: str = ""
    ink_fraction: float = 0  # The glyph's fraction of all ink in the image.


class InkLayers(NamedTuple):
    ink: Channel
    ruled_lines: Channel
    ink_without_lines: Channel
    confident_ink: Channel  # Excludes both ruled lines and possible shadows.


NO_GLYPH = Glyph(np.zeros((0, 0), np.uint8), BLANK_PAGE_WARNING)


def segment_glyph(image: Pixels, denoise: bool = False) -> Glyph:
    """Find the glyph in [height, width, 1 or 3]. `denoise` applies a 3 x 3 median filter first."""
    page = crop_to_sheet(image[..., 0] if image.shape[2] == 1 else image)
    original_size = max(page.shape[:2])
    if original_size > MAX_WORKING_SIZE:
        page = resize_to_size(page, MAX_WORKING_SIZE)
    if denoise:
        page = cv2.medianBlur(page, 3)
    if original_size > MIN_SMOOTHING_SIZE:
        page = cv2.GaussianBlur(page, (3, 3), sigmaX=0.7)

    layers = _separate_layers(page, original_size)
    if original_size < MIN_WORKING_SIZE:
        layers = InkLayers(*(resize_to_size(layer, UPSCALED_SIZE) for layer in layers))
    glyph = _extract_glyph(layers)

    # Shadows also add edges to the background, but then the glyph is small relative to the page.
    is_large = max(glyph.mask.shape) > max(layers.ink.shape) / 2
    if (
        is_large
        and not glyph.warning
        and compute_background_edge_density(page) > MAX_BACKGROUND_EDGE_DENSITY
    ):
        return glyph._replace(warning=NOT_HANDWRITING_WARNING)
    return glyph


def compute_background_edge_density(image: Pixels) -> float:
    """Return the lower of the edge pixel fractions after removing dark or light strokes."""
    thumbnail = resize_to_size(image, EDGE_THUMBNAIL_SIZE)
    if thumbnail.ndim == 3:
        thumbnail = thumbnail.mean(axis=2).astype(np.uint8)
    densities = []
    for operation in (cv2.MORPH_CLOSE, cv2.MORPH_OPEN):
        background = cv2.morphologyEx(thumbnail, operation, create_square_kernel(9))
        gradient = cv2.morphologyEx(background, cv2.MORPH_GRADIENT, create_square_kernel(3))
        densities.append(float((gradient > EDGE_GRADIENT_THRESHOLD).mean()))
    return min(densities)


def _separate_layers(page: Array, original_size: int) -> InkLayers:
    """Compute the ink contrast, erase an enclosing box or circle, and separate the ruled lines."""
    ink, confident_ink = compute_ink_contrast(page)

    peak = find_nth_largest(ink, rank=original_size / 4)
    enclosure_threshold = max(MIN_INK_INTENSITY, ENCLOSURE_THRESHOLD_FRACTION * peak)
    enclosure_mask = detect_enclosure(apply_threshold(ink, enclosure_threshold))
    if enclosure_mask is not None:
        is_erased = cv2.dilate(enclosure_mask.astype(np.uint8), create_square_kernel(5)) > 0
        ink = np.where(is_erased, 0, ink)
        confident_ink = np.where(is_erased, 0, confident_ink)

    ruled_lines = detect_ruled_lines(ink)
    max_line_intensity = cv2.convertScaleAbs(
        ruled_lines, alpha=LINE_TOLERANCE_GAIN, beta=LINE_TOLERANCE_OFFSET
    )
    is_line_only = (ruled_lines > 0) & (ink <= max_line_intensity)
    return InkLayers(
        ink=ink,
        ruled_lines=ruled_lines,
        ink_without_lines=np.where(is_line_only, 0, ink),
        confident_ink=cv2.subtract(confident_ink, ruled_lines),
    )


def _extract_glyph(layers: InkLayers) -> Glyph:
    image_height, image_width = layers.ink.shape
    image_size = max(image_height, image_width)
    peak = find_nth_largest(layers.confident_ink, rank=max(12, image_size / 8))
    line_mask = apply_threshold(layers.ruled_lines, 0)
    line_intensity = cv2.mean(layers.ruled_lines, line_mask)[0]
    if peak < max(MIN_INK_INTENSITY, MIN_PEAK_TO_LINE_RATIO * line_intensity):
        return NO_GLYPH

    # A low global threshold finds the components. A local threshold then determines their shape.
    threshold = min(MAX_INK_THRESHOLD_FRACTION * peak, line_intensity)
    threshold = max(MIN_INK_THRESHOLD_FRACTION * peak, threshold)
    ink_mask = apply_threshold(layers.ink_without_lines, threshold)
    if layers.ruled_lines.any():  # Reconnect the strokes that were cut by the removal of a line.
        kernel = create_square_kernel(max(5, image_size // 40))
        closed_mask = cv2.morphologyEx(ink_mask, cv2.MORPH_CLOSE, kernel)
        ink_mask |= closed_mask & line_mask & apply_threshold(layers.ink, threshold)
    if not ink_mask.any():
        return NO_GLYPH

    selection = select_glyph_components(ink_mask, layers.confident_ink, peak)
    left, top, width, height = cv2.boundingRect(selection.mask)
    margin = min(left, top, image_width - left - width, image_height - top - height)
    is_at_border = margin < image_size / 50
    is_line_fragment = is_at_border and peak < MIN_PEAK_TO_LINE_RATIO_AT_BORDER * line_intensity
    is_speck = max(width, height) < max(MIN_GLYPH_SIZE, image_size / 40)
    if is_line_fragment or is_speck:
        return NO_GLYPH

    mask = _apply_local_threshold(layers.ink, selection.mask)
    has_multiple_characters = selection.has_multiple_characters or _has_touching_characters(mask)
    warning = MULTIPLE_CHARACTERS_WARNING if has_multiple_characters else ""
    return Glyph(mask, warning, selection.ink_fraction)


def _apply_local_threshold(ink: Channel, coarse_mask: Mask) -> Mask:
    """Threshold the ink in `coarse_mask` relative to the nearby peak, and crop the result.

    Unlike a global threshold, this preserves the faint parts of a stroke.
    """
    glyph_ink = crop_to_mask(ink & coarse_mask, coarse_mask)
    stroke_width = measure_strokes(crop_to_mask(coarse_mask, coarse_mask)).width
    local_peak = cv2.dilate(glyph_ink, create_square_kernel(round(1.5 * stroke_width)))
    mask = (glyph_ink > local_peak * LOCAL_THRESHOLD_FRACTION).astype(np.uint8) * 255
    return crop_to_mask(mask, mask)


def _has_touching_characters(mask: Mask) -> bool:
    height, width = mask.shape
    strokes = measure_strokes(mask)
    return bool(
        width > MIN_TOUCHING_ASPECT_RATIO * height
        and strokes.length > MIN_TOUCHING_STROKE_LENGTH_TO_WIDTH_RATIO * width
        and height > MIN_TOUCHING_HEIGHT_TO_STROKE_WIDTH_RATIO * strokes.width
    )
