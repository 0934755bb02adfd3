"""Detection of datasets that suit the ink mode: single glyphs on a plain background."""

from collections.abc import Iterable

from pipeline.images.ink.operations import compute_distance_to_edge, measure_strokes
from pipeline.images.ink.segmentation import (
    MAX_BACKGROUND_EDGE_DENSITY,
    compute_background_edge_density,
    segment_glyph,
)
from pipeline.images.spec import Pixels

SAMPLE_SIZE = 60  # The number of images that callers sample from a dataset.
EARLY_EXIT_IMAGE_COUNT = SAMPLE_SIZE // 4  # With no glyph in this many images, they are photos.
MIN_GLYPH_IMAGE_FRACTION = 0.6  # Handwriting datasets reach about 0.9; photos are far lower.
MIN_GLYPH_INK_FRACTION = 0.8

# Limits on the strokes of a glyph, as multiples of the glyph size.
MAX_PEAK_STROKE_WIDTH = 0.33
MAX_MEAN_STROKE_WIDTH = 0.2
MAX_TOTAL_STROKE_LENGTH = 6


def is_ink_dataset(images: Iterable[Pixels]) -> bool:
    image_count = 0
    glyph_count = 0
    for image in images:
        image_count += 1
        if is_glyph_on_plain_background(image):
            glyph_count += 1
        if image_count == EARLY_EXIT_IMAGE_COUNT and glyph_count == 0:
            break
    return glyph_count > MIN_GLYPH_IMAGE_FRACTION * image_count


def is_glyph_on_plain_background(image: Pixels) -> bool:
    """Return whether one glyph of a few thin strokes has most of the ink, and the rest is flat."""
    glyph = segment_glyph(image)
    if not glyph.mask.size or glyph.ink_fraction < MIN_GLYPH_INK_FRACTION:
        return False
    glyph_size = max(glyph.mask.shape)
    strokes = measure_strokes(glyph.mask)
    peak_stroke_width = 2 * compute_distance_to_edge(glyph.mask).max()
    return bool(
        peak_stroke_width < MAX_PEAK_STROKE_WIDTH * glyph_size
        and strokes.width < MAX_MEAN_STROKE_WIDTH * glyph_size
        and strokes.length < MAX_TOTAL_STROKE_LENGTH * glyph_size
        and compute_background_edge_density(image) < MAX_BACKGROUND_EDGE_DENSITY
    )
