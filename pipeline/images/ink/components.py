"""Selection of the connected components that form the glyph.

The remaining components are noise, underlines, page edges or neighboring characters. The "main"
component is the one most likely to belong to the glyph, and most thresholds are relative to it.
"""

from typing import NamedTuple

import cv2
import numpy as np

from pipeline.images.ink.operations import Array, Channel, Mask, create_square_kernel

MAX_COMPONENTS = 24
MIN_INTRUDER_CENTER_OFFSET = 0.3  # As a fraction of the image's width or height.
MIN_FLAT_ASPECT_RATIO = 4
MAX_TIGHT_CROP_MARGIN_FRACTION = 0.05  # Of the image size.

# Factors that lower a component's score in the selection of the main component.
INTRUDER_SCORE_FACTOR = 0.2
FLAT_SCORE_FACTOR = 0.4

# An underline is longer than both of these multiples of the main component's dimensions.
MIN_UNDERLINE_TO_WIDTH_RATIO = 1.4
MIN_UNDERLINE_TO_HEIGHT_RATIO = 0.8

# A component is a stroke, rather than noise, above these ratios to the main component.
MIN_STROKE_MASS_RATIO = 0.04
MIN_STROKE_SIZE_RATIO = 0.15
MAX_STROKE_GAP_FRACTION = 0.25  # Of the glyph size. A stroke that is closer joins the glyph.

# A stroke may be another character within these ratios to the main component.
MIN_CHARACTER_MASS_RATIO = 0.2
MIN_CHARACTER_HEIGHT_RATIO = 0.6
MAX_CHARACTER_HEIGHT_RATIO = 1.7

# Limits for characters in a row, as multiples of the glyph height.
MIN_CHARACTER_GAP = 0.12
MAX_CHARACTER_OVERLAP = 0.1
MAX_SINGLE_CHARACTER_WIDTH = 1.15

# Limits for characters in a column.
MIN_COLUMN_HEIGHT_TO_WIDTH_RATIO = 2.8
MIN_CHARACTER_WIDTH_TO_HEIGHT_RATIO = 0.35


class GlyphSelection(NamedTuple):
    mask: Mask  # The glyph's part of the ink mask.
    has_multiple_characters: bool
    ink_fraction: float  # The glyph's fraction of the total ink mass.


class Components(NamedTuple):
    """Properties of the connected components. Each array has one row per component."""

    boxes: Array  # [count, 4]: left, top, right and bottom.
    masses: Array  # The sum of the squared relative darkness of the component's pixels.
    widths: Array
    heights: Array
    sizes: Array  # The larger of width and height.
    margins: Array  # The distance to the nearest image border.
    is_intruder: Array  # Touches the border off center, like a neighbor, a shadow or a page edge.
    is_flat: Array


def select_glyph_components(ink_mask: Mask, darkness: Channel, peak: float) -> GlyphSelection:
    """Find the glyph in `ink_mask`. Pixels are weighted by `darkness`, capped at `peak`."""
    image_size = max(ink_mask.shape)
    # Pencil and chalk strokes are fragmented. Dilation merges the fragments into one component.
    kernel_size = max(3, image_size // 50)
    dilated = cv2.dilate(ink_mask, create_square_kernel(kernel_size))
    label_count, labels, stats, _ = cv2.connectedComponentsWithStats(dilated)

    ink_indices = np.flatnonzero(ink_mask)
    relative_darkness = (darkness.ravel()[ink_indices] / peak).clip(max=1)
    masses = np.bincount(labels.ravel()[ink_indices], relative_darkness**2, label_count) + 1e-9
    heaviest_labels = np.argsort(-masses[1:])[:MAX_COMPONENTS] + 1  # Label 0 is the background.

    boxes = _compute_undilated_boxes(stats[heaviest_labels], kernel_size, ink_mask.shape)
    components = _measure_components(boxes, masses[heaviest_labels], ink_mask.shape)
    main_index = _select_main_component(components)
    is_stroke = _identify_strokes(components, main_index, image_size)
    in_glyph = _grow_glyph(boxes, main_index, is_stroke)

    glyph_labels = heaviest_labels[in_glyph]
    mask_value_by_label = np.zeros(label_count, np.uint8)
    mask_value_by_label[glyph_labels] = 255
    return GlyphSelection(
        mask=mask_value_by_label.take(np.asarray(labels, np.int32)) & ink_mask,
        has_multiple_characters=_has_other_character(components, main_index, is_stroke, in_glyph),
        ink_fraction=masses[glyph_labels].sum() / masses.sum(),
    )


def _compute_undilated_boxes(stats: Array, kernel_size: int, image_shape: tuple[int, ...]) -> Array:
    """Convert OpenCV's component statistics to the bounding boxes before the dilation."""
    height, width = image_shape
    boxes = stats[:, :4].astype(float)  # Left, top, width and height.
    boxes[:, 2:] += boxes[:, :2]
    # An edge on the image border stays there, because the border limited its dilation.
    is_interior_edge = (boxes > 0) & (boxes < (width, height, width, height))
    inward_shift = np.array([1, 1, -1, -1]) * (kernel_size // 2)
    boxes += np.where(is_interior_edge, inward_shift, 0)
    return boxes


def _measure_components(boxes: Array, masses: Array, image_shape: tuple[int, ...]) -> Components:
    image_extent = image_shape[::-1]  # Width and height.
    top_left = boxes[:, :2]
    bottom_right = boxes[:, 2:]
    extents = _compute_extents(boxes)
    widths, heights = extents.T
    margins = np.minimum(top_left, image_extent - bottom_right).min(axis=1)
    center_offsets = abs((top_left + extents / 2) / image_extent - 0.5).max(axis=1)
    return Components(
        boxes=boxes,
        masses=masses,
        widths=widths,
        heights=heights,
        sizes=extents.max(axis=1),
        margins=margins,
        is_intruder=(margins == 0) & (center_offsets > MIN_INTRUDER_CENTER_OFFSET),
        is_flat=widths > MIN_FLAT_ASPECT_RATIO * heights,
    )


def _select_main_component(components: Components) -> int:
    scores = np.sqrt(components.masses * components.sizes)
    scores[components.is_intruder] *= INTRUDER_SCORE_FACTOR
    scores[components.is_flat] *= FLAT_SCORE_FACTOR
    return int(np.argmax(scores))


def _identify_strokes(components: Components, main_index: int, image_size: int) -> Array:
    """Return which components may be strokes, rather than noise, underlines or intruders."""
    min_underline_width = max(
        MIN_UNDERLINE_TO_WIDTH_RATIO * components.widths[main_index],
        MIN_UNDERLINE_TO_HEIGHT_RATIO * components.heights[main_index],
    )
    _, tops, _, bottoms = components.boxes.T
    is_below_main = tops >= bottoms[main_index]
    is_underline = components.is_flat & (components.widths > min_underline_width) & is_below_main
    is_stroke = (
        (components.masses > MIN_STROKE_MASS_RATIO * components.masses[main_index])
        & (components.sizes > MIN_STROKE_SIZE_RATIO * components.sizes[main_index])
        & ~is_underline
    )
    # In a tight crop, the glyph's strokes also touch the border.
    is_tight_crop = components.margins[main_index] < MAX_TIGHT_CROP_MARGIN_FRACTION * image_size
    if not is_tight_crop:
        is_stroke &= ~components.is_intruder
    return np.asarray(is_stroke)


def _grow_glyph(boxes: Array, main_index: int, is_stroke: Array) -> Array:
    """Return which components form the glyph: the main one and, iteratively, nearby strokes."""
    in_glyph: Array = np.arange(len(boxes)) == main_index
    while True:
        glyph_box = _merge_boxes(boxes[in_glyph])
        max_gap = MAX_STROKE_GAP_FRACTION * _compute_extents(glyph_box).max()
        is_near = _compute_gaps(boxes, glyph_box).max(axis=1) < max_gap
        is_added = is_stroke & is_near & ~in_glyph
        if not is_added.any():
            return in_glyph
        in_glyph |= is_added


def _has_other_character(
    components: Components, main_index: int, is_stroke: Array, in_glyph: Array
) -> bool:
    """Return whether a character-sized component is separate from the main component."""
    boxes = components.boxes
    heights = components.heights
    is_character_sized = (
        is_stroke
        & ~components.is_intruder
        & ~components.is_flat
        & (components.masses > MIN_CHARACTER_MASS_RATIO * components.masses[main_index])
        & (heights > MIN_CHARACTER_HEIGHT_RATIO * heights[main_index])
        & (heights < MAX_CHARACTER_HEIGHT_RATIO * heights[main_index])
    )
    is_character_sized[main_index] = False

    x_gaps, y_gaps = _compute_gaps(boxes, boxes[main_index]).T
    glyph_width, glyph_height = _compute_extents(_merge_boxes(boxes[in_glyph]))
    # The halves of a broken 0 or 4 nearly touch, and together are no wider than one character.
    if glyph_width > MAX_SINGLE_CHARACTER_WIDTH * glyph_height:
        min_x_gap = -MAX_CHARACTER_OVERLAP * glyph_height
    else:
        min_x_gap = MIN_CHARACTER_GAP * glyph_height
    is_in_row = (x_gaps > min_x_gap) & (heights > MIN_CHARACTER_HEIGHT_RATIO * glyph_height)
    is_in_column = (
        (y_gaps > 0)
        & (glyph_height > MIN_COLUMN_HEIGHT_TO_WIDTH_RATIO * glyph_width)
        & (components.widths > MIN_CHARACTER_WIDTH_TO_HEIGHT_RATIO * heights)
    )
    is_separate = ~in_glyph | is_in_row | is_in_column
    return bool((is_character_sized & is_separate).any())


def _compute_extents(boxes: Array) -> Array:
    """Return the width and height of one box, or of each box."""
    return np.asarray(boxes[..., 2:] - boxes[..., :2])


def _merge_boxes(boxes: Array) -> Array:
    return np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])


def _compute_gaps(boxes: Array, reference_box: Array) -> Array:
    """Return each box's x and y distance to `reference_box`, negative where they overlap."""
    gaps_before = reference_box[:2] - boxes[:, 2:]
    gaps_after = boxes[:, :2] - reference_box[2:]
    return np.asarray(np.maximum(gaps_before, gaps_after))
