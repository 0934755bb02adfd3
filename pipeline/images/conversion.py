"""Conversion of arrays and of Pillow images in any mode to opaque 8-bit pixels."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from pipeline.images.spec import Pixels

# A transparent image is "light" if under MAX_DARK_FRACTION of its visible pixels are dark.
DARK_PIXEL_THRESHOLD = 160
MAX_DARK_FRACTION = 0.002
UINT16_MAX = 65535

STRIP_PIXELS = 1 << 19
# The EXIF orientations whose top row is stored as a column, and those where it is stored last.
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
REVERSED_ORIENTATIONS = (3, 4, 7, 8)


def downscale_in_strips(image: Image.Image, factor: int) -> Image.Image:
    """Apply the EXIF orientation and average blocks of `factor` x `factor` pixels.

    It converts one strip at a time, because a copy of the whole image could take gigabytes.
    """
    image.load()
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    is_transposed = orientation in TRANSPOSED_ORIENTATIONS
    width, height = image.size[::-1] if is_transposed else image.size
    strip_height = factor * max(1, STRIP_PIXELS // (factor * width))
    output_mode = _select_averaging_mode(image)
    output = Image.new(output_mode, (math.ceil(width / factor), math.ceil(height / factor)))
    for top in range(0, height, strip_height):
        start, stop = top, min(top + strip_height, height)
        if orientation in REVERSED_ORIENTATIONS:
            start, stop = height - stop, height - start
        box = (start, 0, stop, width) if is_transposed else (0, start, width, stop)
        strip = _reduce_bit_depth(ImageOps.exif_transpose(image.crop(box)))
        output.paste(strip.convert(output_mode).reduce(factor), (0, top // factor))
    return output


def convert_array_to_image(array: NDArray[Any]) -> Image.Image:
    if array.shape[2:] == (1,):
        array = array[..., 0]
    if array.shape[2:] not in ((), (3,), (4,)) or array.ndim < 2 or not array.size:
        raise ValueError(f"an array should be height x width (x 1, 3 or 4), not {array.shape}")
    if array.dtype.kind in "fb":  # Floating-point or Boolean.
        array = _scale_to_uint8(array, max_value=1)
    elif array.dtype == np.uint16:
        array = _scale_to_uint8(array, max_value=UINT16_MAX)
    elif array.dtype != np.uint8:
        array = _scale_to_uint8(array, max_value=255)
    return Image.fromarray(array)


def convert_to_pixels(image: Image.Image, contrasting_background: bool) -> Pixels:
    """Convert an image of any Pillow mode to an opaque 8-bit grayscale or RGB array."""
    image = _reduce_bit_depth(image)
    if image.has_transparency_data:
        foreground = image.convert("RGBA")
        color = "black" if contrasting_background and _has_light_foreground(foreground) else "white"
        image = Image.alpha_composite(Image.new("RGBA", image.size, color), foreground)
    if image.mode not in ("L", "RGB"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    return np.atleast_3d(np.asarray(image))


def _select_averaging_mode(image: Image.Image) -> str:
    """Return an 8-bit mode for `image` that has no palette and no color key for transparency."""
    if image.has_transparency_data:
        return "RGBA"
    if image.mode == "CMYK":
        return "CMYK"
    return "L" if Image.getmodebase(image.mode) == "L" else "RGB"


def _reduce_bit_depth(image: Image.Image) -> Image.Image:
    """Scale an integer or floating-point image to 8 bits. `Image.convert` would clip it."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    gray = _scale_to_uint8(values, max_value=UINT16_MAX if image.mode.startswith("I") else 1)
    transparent_value = image.info.get("transparency")
    if transparent_value is None:
        return Image.fromarray(gray)
    alpha = np.uint8(255) * (values != transparent_value)
    return Image.fromarray(np.dstack([gray, alpha]))


def _scale_to_uint8(values: NDArray[Any], max_value: int) -> Pixels:
    if not 0 <= values.min() <= values.max() <= max_value:
        raise ValueError(
            f"pixel values of the type {values.dtype} should lie from 0 to {max_value}"
        )
    return np.asarray(np.rint(values * np.float32(255 / max_value)), np.uint8)


def _has_light_foreground(rgba_image: Image.Image) -> bool:
    """Return whether nearly all visible pixels are too light to be seen on a white background."""
    histogram = rgba_image.convert("L").histogram(mask=rgba_image.getchannel("A"))
    return sum(histogram[:DARK_PIXEL_THRESHOLD]) < MAX_DARK_FRACTION * sum(histogram)
