"""Rejection, from the header alone, of an image whose decoder would need too much memory.

The pixel count is not enough to tell: decoders need from 1 to over 20 bytes per pixel.
"""

import io
import math
import os
import struct
from typing import Any, BinaryIO

from PIL import Image, ImageFile, ImageMode
from PIL.ExifTags import Base as Tag

MEGABYTE = 10**6
MAX_DECODER_BYTES = 800 * MEGABYTE  # The rest of 1 GB is for the libraries and the model.
MAX_SIDE_PIXELS = 250_000  # Decoders also allocate a buffer per row, and a pointer to each row.
# Pillow reads all the metadata when it opens a file, and the whole of a WebP, AVIF or HEIF file.
MAX_HEADER_BYTES = 200 * MEGABYTE
MIN_METERED_FILE_BYTES = 4 * MEGABYTE
HEADER_COPY_COUNT = 2

# The measured peak, for the formats whose decoder keeps several copies of the frame.
PEAK_BYTES_PER_PIXEL = {"GIF": 2, "WEBP": 16, "AVIF": 15}
AVIF_ALPHA_BYTES_PER_PIXEL = 5
# Phones write HEIF as a grid of 8-bit 4:2:0 tiles. Other files need the base plus their samples.
HEIF_GRID_BYTES_PER_PIXEL = 7.1
HEIF_BASE_BYTES_PER_PIXEL = 8.5
HEIF_SAMPLE_COPY_COUNT = 1.5
HEIF_SAMPLES_PER_PIXEL = {420: 1.5, 422: 2}  # By chroma subsampling. The default is 3.
HEIF_ITEM_LIST_BYTES = 1 << 16
MULTICHANNEL_PIXEL_BYTES = 4  # Pillow pads 2 or 3 channels to 4.
PYTHON_DECODER_COPY_COUNT = 4  # For run-length encoded BMP, and for text and 16-bit PPM.
JPEG_COEFFICIENT_BYTES = 2
JPEG_START_OF_SCAN = b"\xff\xda"
PNG_SIGNATURE_BYTES = 8
PNG_CHECKSUM_BYTES = 4
TIFF_YCBCR = 6


class MemoryLimitError(Exception):
    """The message appears in the `detail` column of score files."""


class _MeteredReader(io.BufferedReader):
    """A reader that stops at MAX_HEADER_BYTES, until `is_reading_header` is cleared."""

    header_bytes = 0
    is_reading_header = True

    def read(self, size: int | None = -1, /) -> bytes:
        if not self.is_reading_header:
            return super().read(size)
        if size is None or size < 0:
            size = max(0, os.fstat(self.fileno()).st_size - self.tell())
        self.header_bytes += size
        if self.header_bytes > MAX_HEADER_BYTES:
            raise MemoryLimitError(
                f"over the limit of {MAX_HEADER_BYTES // MEGABYTE} MB for metadata, or for a WebP, "
                "AVIF or HEIC file"
            )
        return super().read(size)


def open_source(source: str | bytes) -> BinaryIO:
    """Open a path or a file's content, to pass to Pillow and then to `check_decoder_memory`."""
    if isinstance(source, bytes):
        return io.BytesIO(source)
    file = io.FileIO(source)
    is_large = os.fstat(file.fileno()).st_size > MIN_METERED_FILE_BYTES
    return _MeteredReader(file) if is_large else io.BufferedReader(file)


def check_decoder_memory(
    image: ImageFile.ImageFile, file: BinaryIO, pixel_count: int, factor: int
) -> None:
    """Raise MemoryLimitError if loading `image` would exceed a limit.

    `pixel_count` is the size of the image before `Image.draft`, and `factor` is the downscaling
    factor of the copy that is made while `image` is in memory.
    """
    if max(image.size) > MAX_SIDE_PIXELS:
        raise MemoryLimitError(f"over the limit of {MAX_SIDE_PIXELS:,} pixels per side")
    required_bytes = int(_get_peak_pixel_bytes(image, file) * image.width * image.height)
    if image.format in ("JPEG", "MPO"):
        coefficient_bytes = _estimate_jpeg_coefficient_bytes(image, pixel_count)
        is_decisive = required_bytes + coefficient_bytes > MAX_DECODER_BYTES // 2
        if is_decisive and _has_multiple_scans(image, file):
            required_bytes += coefficient_bytes
    elif image.format == "TIFF":
        required_bytes += _estimate_tiff_buffer_bytes(image, file, required_bytes)
    elif image.tile and image.tile[0].codec_name in Image.DECODERS:
        required_bytes *= PYTHON_DECODER_COPY_COUNT
    required_bytes += MULTICHANNEL_PIXEL_BYTES * image.width * image.height // factor**2
    if isinstance(file, _MeteredReader):
        file.is_reading_header = False
        required_bytes += HEADER_COPY_COUNT * file.header_bytes
        if image.format == "PNG":
            required_bytes += HEADER_COPY_COUNT * _count_buffered_png_bytes(file)
    if required_bytes > MAX_DECODER_BYTES:
        raise MemoryLimitError(
            f"over the limit of {MAX_DECODER_BYTES // MEGABYTE} MB of decoder memory: this "
            f"{image.format} needs {required_bytes // MEGABYTE:,} MB; downscale it, or convert it "
            "to a baseline JPEG"
        )


def _get_peak_pixel_bytes(image: Image.Image, file: BinaryIO) -> float:
    if image.format == "HEIF":
        return _get_heif_pixel_bytes(image, file)
    if image.format == "AVIF" and image.has_transparency_data:
        return PEAK_BYTES_PER_PIXEL["AVIF"] + AVIF_ALPHA_BYTES_PER_PIXEL
    if image.format in PEAK_BYTES_PER_PIXEL:
        return PEAK_BYTES_PER_PIXEL[image.format]
    mode = ImageMode.getmode(image.mode)
    return MULTICHANNEL_PIXEL_BYTES if len(mode.bands) > 1 else int(mode.typestr[-1])


def _get_heif_pixel_bytes(image: Image.Image, file: BinaryIO) -> float:
    sample_count = HEIF_SAMPLES_PER_PIXEL.get(image.info.get("chroma", 0), 3)
    sample_count += image.has_transparency_data
    sample_bytes = sample_count * math.ceil(image.info["bit_depth"] / 8)
    file.seek(0)
    if sample_bytes == HEIF_SAMPLES_PER_PIXEL[420] and b"grid" in file.read(HEIF_ITEM_LIST_BYTES):
        return HEIF_GRID_BYTES_PER_PIXEL
    return float(HEIF_BASE_BYTES_PER_PIXEL + HEIF_SAMPLE_COPY_COUNT * sample_bytes)


def _estimate_jpeg_coefficient_bytes(image: Any, pixel_count: int) -> int:
    block_counts = [horizontal * vertical for _, horizontal, vertical, _ in image.layer]
    return int(JPEG_COEFFICIENT_BYTES * pixel_count * sum(block_counts) // max(1, *block_counts))


def _has_multiple_scans(image: Any, file: BinaryIO) -> bool:
    """Return whether libjpeg must buffer every coefficient, whatever the output resolution."""
    if image.info.get("progressive"):
        return True
    file.seek(2)
    while len(segment := file.read(5)) == 5:
        marker, length, component_count = struct.unpack(">2sHB", segment)
        if marker == JPEG_START_OF_SCAN:
            return bool(component_count < len(image.layer))
        file.seek(length - 3, os.SEEK_CUR)
    return True


def _estimate_tiff_buffer_bytes(image: Any, file: BinaryIO, image_bytes: int) -> int:
    """Return the memory for one strip or tile, the memory-mapped file and a rotated copy."""
    tags = image.tag_v2
    height = tags[Tag.ImageLength]
    block_width = tags.get(Tag.TileWidth, tags[Tag.ImageWidth])
    block_height = tags.get(Tag.TileLength, min(height, tags.get(Tag.RowsPerStrip, height)))
    sample_bits = max(tags.get(Tag.BitsPerSample, [1]))
    pixel_bits = sample_bits * tags.get(Tag.SamplesPerPixel, 1)
    # libtiff may convert color to 32-bit RGBA, in addition to its own buffer.
    if tags.get(Tag.PhotometricInterpretation) == TIFF_YCBCR:
        pixel_bits += 32
    block_bytes: int = block_width * block_height * pixel_bits // 8
    if image.use_load_libtiff:
        buffer_bytes = block_bytes + file.seek(0, os.SEEK_END)
    else:  # Pillow streams a single uncompressed strip, but reads each of several at once.
        buffer_bytes = 2 * block_bytes if len(image.tile) > 1 else 0
    is_rotated = image.getexif().get(Tag.Orientation, 1) != 1
    return buffer_bytes + (image_bytes if is_rotated else 0)


def _count_buffered_png_bytes(file: BinaryIO) -> int:
    """Return the size of the chunks that Pillow may read whole, even after the pixel data."""
    metadata_bytes = max_data_bytes = 0
    file.seek(PNG_SIGNATURE_BYTES)
    while len(header := file.read(8)) == 8 and header[4:] != b"IEND":
        length = int.from_bytes(header[:4])
        if header[4:] in (b"IDAT", b"fdAT"):
            max_data_bytes = max(max_data_bytes, length)
        else:
            metadata_bytes += length
        file.seek(length + PNG_CHECKSUM_BYTES, os.SEEK_CUR)
    return metadata_bytes + max_data_bytes
