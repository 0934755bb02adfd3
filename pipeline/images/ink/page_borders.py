"""Detection of what surrounds a glyph: the desk under a sheet of paper, or a box or a circle."""

import cv2
import numpy as np

from pipeline.images.ink.operations import (
    Array,
    Mask,
    apply_otsu_threshold,
    compute_distance_to_edge,
    convert_to_gray,
    create_square_kernel,
    crop_to_mask,
    measure_strokes,
    resize_to_size,
)

THUMBNAIL_SIZE = 128  # The resolution at which the sheet is detected.
MIN_SHEET_SHORT_SIDE = THUMBNAIL_SIZE / 8
MIN_SHEET_ASPECT_RATIO = 0.3
MIN_SHEET_RECTANGULARITY = 0.86
MIN_SHEET_SOLIDITY = 0.7  # The fraction of the sheet's pixels that are light.
MIN_SHEET_LIGHT_COVERAGE = 0.85  # The fraction of all light pixels that are on the sheet.

MIN_ENCLOSURE_SHORT_SIDE = 30
MIN_ENCLOSURE_AREA_FRACTION = 0.6  # Of its bounding box.
MIN_BOX_RECTANGULARITY = 0.94
MAX_BOX_LINE_WIDTH_FRACTION = 0.06  # Of the box's shorter side.
MIN_ENCLOSED_GLYPH_HEIGHT_FRACTION = 0.3  # Of the enclosure's height.


def crop_to_sheet(image: Array) -> Array:
    """Crop to a light sheet of paper on a darker surface. Return `image` itself if there is none.

    Any part of the surface that remains in the crop is filled with the paper's color.
    """
    height, width = image.shape[:2]
    if max(height, width) < THUMBNAIL_SIZE or min(height, width) < THUMBNAIL_SIZE / 2:
        return image
    stride = max(1, max(height, width) // (3 * THUMBNAIL_SIZE))
    thumbnail = resize_to_size(np.ascontiguousarray(image[::stride, ::stride]), THUMBNAIL_SIZE)
    sheet_mask = _detect_sheet(thumbnail)
    if sheet_mask is None:
        return image

    sheet_mask = cv2.erode(sheet_mask, create_square_kernel(5))
    paper_color = np.median(thumbnail[sheet_mask > 0], axis=0).astype(np.uint8)
    sheet_mask = cv2.resize(sheet_mask, (width, height), interpolation=cv2.INTER_NEAREST)
    cropped_image = crop_to_mask(image, sheet_mask)
    cropped_mask = crop_to_mask(sheet_mask, sheet_mask)
    if image.ndim == 3:
        cropped_mask = cropped_mask[..., None]
    return np.where(cropped_mask, cropped_image, paper_color)


def _detect_sheet(thumbnail: Array) -> Mask | None:
    """Return the convex hull of the largest light region, if that region is a sheet of paper."""
    light_mask = apply_otsu_threshold(convert_to_gray(thumbnail))
    closed_mask = cv2.morphologyEx(light_mask, cv2.MORPH_CLOSE, create_square_kernel(3))
    contours = _find_outer_contours(closed_mask)
    if not contours:
        return None
    hull = cv2.convexHull(contours[0])
    sheet_mask = _fill_contour(hull, light_mask.shape)

    # The lit part of a shadowed page touches at least two image borders.
    borders = (sheet_mask[0], sheet_mask[-1], sheet_mask[:, 0], sheet_mask[:, -1])
    if sum(border.any() for border in borders) > 1:
        return None
    _, side_lengths, _ = cv2.minAreaRect(hull)
    if min(side_lengths) <= max(MIN_SHEET_ASPECT_RATIO * max(side_lengths), MIN_SHEET_SHORT_SIDE):
        return None
    # A bold, light 0 is round and hollow.
    is_light = light_mask[sheet_mask > 0]
    is_round = _compute_rectangularity(hull) <= MIN_SHEET_RECTANGULARITY
    if is_round or is_light.mean() < MIN_SHEET_SOLIDITY:
        return None
    # One cell of grid paper contains only a small part of the light pixels.
    if is_light.sum() < MIN_SHEET_LIGHT_COVERAGE * light_mask.sum():
        return None
    return sheet_mask


def detect_enclosure(ink_mask: Mask) -> Mask | None:
    """Return a Boolean mask of the largest contour's line, if it is a box or encloses a glyph."""
    contours = _find_outer_contours(ink_mask)
    if not contours:
        return None
    contour = contours[0]
    _, _, width, height = cv2.boundingRect(contour)
    short_side = min(width, height)
    min_area = MIN_ENCLOSURE_AREA_FRACTION * width * height
    if cv2.contourArea(contour) < min_area or short_side < MIN_ENCLOSURE_SHORT_SIDE:
        return None

    interior_mask = _fill_contour(contour, ink_mask.shape)
    distance_to_contour = compute_distance_to_edge(interior_mask)
    is_near_contour = (distance_to_contour > 0) & (distance_to_contour < short_side / 8)
    line_width = measure_strokes(ink_mask * is_near_contour).width
    is_box = (
        _compute_rectangularity(contour) > MIN_BOX_RECTANGULARITY
        and line_width < MAX_BOX_LINE_WIDTH_FRACTION * short_side
    )
    if is_box or _has_enclosed_glyph(ink_mask, contour, interior_mask):
        return np.asarray((interior_mask > 0) & (distance_to_contour < 1.5 * line_width + 2))
    return None


def _has_enclosed_glyph(ink_mask: Mask, contour: Array, interior_mask: Mask) -> bool:
    """Return whether `contour` contains a tall component that is not connected to it."""
    _, labels = cv2.connectedComponents(ink_mask)
    contour_x, contour_y = contour[0, 0]
    is_enclosed = (interior_mask > 0) & (labels > 0) & (labels != labels[contour_y, contour_x])
    min_height = MIN_ENCLOSED_GLYPH_HEIGHT_FRACTION * _measure_contour_height(contour)
    inner_contours = _find_outer_contours(is_enclosed.astype(np.uint8))
    return any(_measure_contour_height(inner) > min_height for inner in inner_contours)


def _find_outer_contours(mask: Mask) -> list[Array]:
    """Return the external contours, sorted by decreasing area."""
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return sorted(contours, key=cv2.contourArea, reverse=True)


def _fill_contour(contour: Array, mask_shape: tuple[int, ...]) -> Mask:
    return cv2.fillPoly(np.zeros(mask_shape, np.uint8), [contour], 1)


def _measure_contour_height(contour: Array) -> int:
    _, _, _, height = cv2.boundingRect(contour)
    return height


def _compute_rectangularity(contour: Array) -> float:
    """Return the area over that of the rotated bounding box: 1 if rectangular, 0.79 if elliptic."""
    _, (width, height), _ = cv2.minAreaRect(contour)
    return cv2.contourArea(contour) / max(1, width * height)
