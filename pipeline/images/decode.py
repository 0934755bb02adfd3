"""Image decoding to opaque 8-bit pixels with EXIF orientation applied, for training and scoring.

The error messages of this module appear in the `detail` column of score files, so they are public.
"""

import errno
import math
import os
import re
import stat
import struct
import warnings
from functools import cache
from typing import Any, BinaryIO

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from pipeline.images.conversion import (
    convert_array_to_image,
    convert_to_pixels,
    downscale_in_strips,
)
from pipeline.images.memory_limit import check_decoder_memory, open_source
from pipeline.images.spec import InputSpec, Pixels

# Pillow detects the format from the content. Its other decoders are disabled, because one of them
# runs Ghostscript.
SUPPORTED_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "HEIF", "PPM")
MAX_PIXELS = 250_000_000  # The largest phone photos have 200 million pixels.
LARGE_IMAGE_PIXELS = 1 << 24  # A larger image is downscaled before it is copied to an array.
MIN_SHORT_SIDE = 64
MIN_INK_LONG_SIDE = 600  # Keeps a thin pen stroke visible in a downscaled photo.

MAX_SMALL_FILE_BYTES = 1 << 14
PNG_HEADER_BYTES = 33  # The signature and the IHDR chunk.
PNG_DIMENSIONS = struct.Struct(">16xII")
# OpenCV ignores transparency, animation and orientation chunks, and warns about color profiles.
PILLOW_ONLY_PNG_CHUNKS = re.compile(rb"tRNS|acTL|eXIf|Raw profile|adobe.xmp|iCCP")

# The errors of `os.stat` which show that there is no file at a path.
MISSING_FILE_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)

ImageSource = str | bytes | Image.Image | NDArray[Any]  # A path, a file's content, or pixels.

cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)


class UnreadableImageError(Exception):
    """The source cannot be decoded. The message states the cause."""


class NotAnImageError(UnreadableImageError):
    """The source is missing or has no valid image header. An I/O error does not show that."""


def read_image(source: ImageSource, spec: InputSpec) -> Pixels:
    """Return [height, width, 1 or 3]. A JPEG is decoded at the lowest resolution `spec` needs."""
    is_ink = spec.fit == "ink"
    min_short_side = max(MIN_SHORT_SIDE, spec.height, spec.width)
    min_long_side = MIN_INK_LONG_SIDE if is_ink else 0
    return decode_image(source, min_short_side, min_long_side, contrasting_background=is_ink)


def decode_image(
    source: ImageSource, min_short_side: int, min_long_side: int, contrasting_background: bool
) -> Pixels:
    """Return [height, width, 1 or 3], or raise UnreadableImageError.

    A large image may be downscaled, but not below `min_short_side` and `min_long_side` pixels
    unless it would still exceed LARGE_IMAGE_PIXELS.

    Transparent pixels become white. With `contrasting_background`, they become black if the
    visible pixels are light.
    """
    try:
        if isinstance(source, str):
            source = _read_file_if_small(source)
        if isinstance(source, bytes):
            pixels = _decode_small_png(source)
            if pixels is not None:
                return pixels
        if isinstance(source, np.ndarray):
            source = convert_array_to_image(source)
        if isinstance(source, Image.Image):  # Transpose a copy: the caller's image must not change.
            return convert_to_pixels(ImageOps.exif_transpose(source), contrasting_background)
        return _decode_with_pillow(source, min_short_side, min_long_side, contrasting_background)
    except UnreadableImageError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise UnreadableImageError(f"over the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Decoders raise many exception types for corrupt files.
        message = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UnreadableImageError(" ".join(message.split())) from error


def _read_file_if_small(path: str) -> str | bytes:
    """Return the content of a small file, or the unchanged `path` of a larger one."""
    try:
        file_stat = os.stat(path)
    except OSError as error:
        if error.errno not in MISSING_FILE_ERRNOS:
            raise
        message = "a broken link" if os.path.islink(path) else error.strerror
        raise NotAnImageError(message) from error
    if stat.S_ISDIR(file_stat.st_mode):
        raise UnreadableImageError("a folder that cannot be listed")
    if not stat.S_ISREG(file_stat.st_mode):  # Opening a named pipe would block indefinitely.
        raise NotAnImageError("not a regular file")
    if not file_stat.st_size:
        raise NotAnImageError("the file is empty")
    if file_stat.st_size > MAX_SMALL_FILE_BYTES:
        return path
    with open(path, "rb", buffering=0) as file:
        return file.read(MAX_SMALL_FILE_BYTES)


def _decode_small_png(content: bytes) -> Pixels | None:
    """Decode a small, opaque 8-bit PNG with OpenCV, which takes a fraction of Pillow's time.

    Return None for any other content, which Pillow must decode.
    """
    if content[1:4] != b"PNG" or not PNG_HEADER_BYTES < len(content) <= MAX_SMALL_FILE_BYTES:
        return None
    width, height = PNG_DIMENSIONS.unpack_from(content)
    if width * height > LARGE_IMAGE_PIXELS:
        return None
    # Pixel data that directly follows the header is not searched, which would take a fifth of the
    # decoding time. A chunk starts with a 4-byte length and a 4-byte type.
    chunk_header = content[PNG_HEADER_BYTES : PNG_HEADER_BYTES + 8]
    search_start = 0
    if chunk_header[4:] == b"IDAT":
        search_start = PNG_HEADER_BYTES + 8 + int.from_bytes(chunk_header[:4])
    if PILLOW_ONLY_PNG_CHUNKS.search(content, search_start):
        return None
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None or pixels.dtype != np.uint8 or pixels.shape[2:] == (4,):
        return None
    if pixels.ndim == 2:
        return np.asarray(pixels[..., None])
    return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))


def _decode_with_pillow(
    source: str | bytes, min_short_side: int, min_long_side: int, contrasting_background: bool
) -> Pixels:
    _configure_pillow()
    # Pillow warns about malformed metadata, which does not affect the pixels.
    with warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        with open_source(source) as file:
            image = _open_image(file)
            pixel_count = image.width * image.height
            short_side = max(min_short_side, min_long_side * min(image.size) // max(image.size))
            image.draft(None, (short_side, short_side))
            factor = _select_downscaling_factor(image, short_side)
            check_decoder_memory(image, file, pixel_count, factor)
            if factor == 1:
                ImageOps.exif_transpose(image, in_place=True)
                return convert_to_pixels(image, contrasting_background)
            downscaled_image = downscale_in_strips(image, factor)
            del image  # Frees the full-size pixels and the decoder's buffers.
            return convert_to_pixels(downscaled_image, contrasting_background)


def _select_downscaling_factor(image: Image.Image, short_side: int) -> int:
    min_factor = math.ceil(math.sqrt(image.width * image.height / LARGE_IMAGE_PIXELS))
    return max(min_factor, min(image.size) // (2 * short_side)) if min_factor > 1 else 1


@cache
def _configure_pillow() -> None:
    import pi_heif

    pi_heif.register_heif_opener(decode_threads=1, thumbnails=False, depth_images=False)
    Image.preinit()
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS


def _open_image(file: BinaryIO) -> ImageFile.ImageFile:
    try:
        return Image.open(file, formats=SUPPORTED_FORMATS)
    except UnidentifiedImageError as error:
        raise NotAnImageError("not an image in a known format") from error
    except (OSError, ValueError) as error:  # A text file can start with the signature BM or P1.
        if getattr(error, "errno", None):
            raise
        raise NotAnImageError(str(error)) from error
