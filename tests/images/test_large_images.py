"""Images near the limits: downscaling in strips, and the memory that decoding takes."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from pipeline.images import conversion, memory_limit
from pipeline.images.conversion import convert_to_pixels, downscale_in_strips
from pipeline.images.decode import NotAnImageError, UnreadableImageError, read_image
from pipeline.images.spec import InputSpec
from tests.images.strategies import pixel_arrays

RGB_SPEC = InputSpec(224, 224, 3, "stretch")
PNG_CHANNEL_COUNTS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # By color type.
# A child's `ru_maxrss` starts at its parent's size, so a small process must start the command.
PRINT_PEAK_MEMORY = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"
)


def encode_image(image, image_format, **options):
    stream = io.BytesIO()
    image.save(stream, image_format, **options)
    return stream.getvalue()


def create_png_chunk(chunk_type, content):
    checksum = zlib.crc32(chunk_type + content)
    return len(content).to_bytes(4) + chunk_type + content + checksum.to_bytes(4)


def create_blank_png(width, height, bit_depth, color_type, transparency=b""):
    """Encode a PNG row by row, without holding its pixels in memory."""
    row = bytes(1 + width * bit_depth * PNG_CHANNEL_COUNTS[color_type] // 8)
    compressor = zlib.compressobj(6 if bit_depth == 1 else 1)
    data = b"".join(compressor.compress(row) for _ in range(height)) + compressor.flush()
    chunks = {
        b"IHDR": struct.pack(">IIBB3x", width, height, bit_depth, color_type),
        b"PLTE": bytes(6) if color_type == 3 else b"",
        b"tRNS": transparency,
        b"IDAT": data,
    }
    body = b"".join(create_png_chunk(name, value) for name, value in chunks.items() if value)
    return b"\x89PNG\r\n\x1a\n" + body + create_png_chunk(b"IEND", b"")


def create_jpeg(width, height, **options):
    """Return a JPEG whose header claims this size. The decoder fills in the missing blocks."""
    content = encode_image(Image.new("RGB", (257, 257)), "JPEG", **options)
    return content.replace(struct.pack(">HH", 257, 257), struct.pack(">HH", height, width), 1)


def create_jpeg_with_a_scan_per_component(width, height):
    content = create_jpeg(width, height, subsampling=0)
    header, _, scan = content.partition(b"\xff\xda\x00\x0c\x03")
    return header + b"\xff\xda\x00\x08\x01" + scan[:2] + scan[6:]


@given(
    pixels=pixel_arrays,
    format_and_mode=st.sampled_from(
        [
            *(("PNG", mode) for mode in ("1", "L", "P", "LA", "RGB", "RGBA")),
            *(("TIFF", mode) for mode in ("RGB", "CMYK")),
            *((name, "RGB") for name in ("JPEG", "WEBP", "AVIF")),
        ]
    ),
    orientation=st.integers(1, 8),
    factor=st.integers(1, 4),
)
def test_strips_equal_downscaling_the_whole_image(
    monkeypatch, pixels, format_and_mode, orientation, factor
):
    monkeypatch.setattr(conversion, "STRIP_PIXELS", 1)
    image_format, mode = format_and_mode
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image = Image.fromarray(np.tile(pixels, 4)[..., :4])
    content = encode_image(image.convert(mode), image_format, exif=exif)
    actual = downscale_in_strips(Image.open(io.BytesIO(content)), factor)
    upright_image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    assert np.array_equal(actual, upright_image.convert(actual.mode).reduce(factor))


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "I;16"])
def test_strips_keep_the_transparent_color_and_the_value_range(mode):
    values = np.array([[0, 100], [200, 0]], np.uint8)
    is_16_bit = mode == "I;16"
    image = Image.fromarray(values * np.uint16(257) if is_16_bit else values).convert(mode)
    content = encode_image(image, "PNG", transparency=image.getpixel((0, 0)))
    downscaled_image = downscale_in_strips(Image.open(io.BytesIO(content)), factor=1)
    pixels = convert_to_pixels(downscaled_image, contrasting_background=False)
    assert pixels[..., 0].tolist() == [[255, 100], [200, 255]]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (create_jpeg(16_000, 15_000, progressive=True, subsampling=0), "decoder memory"),
        (create_jpeg_with_a_scan_per_component(16_000, 15_000), "decoder memory"),
        (create_blank_png(1, 250_001, 8, 0, transparency=bytes(2)), "pixels per side"),
    ],
    ids=["progressive JPEG", "multi-scan JPEG", "narrow PNG"],
)
def test_image_over_a_limit_is_refused(content, expected_message):
    with pytest.raises(UnreadableImageError, match=expected_message) as error_info:
        read_image(content, RGB_SPEC)
    assert not isinstance(error_info.value, NotAnImageError)


@pytest.mark.parametrize("image_format", ["PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM"])
def test_memory_limit_applies_to_every_format(monkeypatch, image_format):
    monkeypatch.setattr(memory_limit, "MAX_DECODER_BYTES", 20_000)
    pixels = np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8)
    with pytest.raises(UnreadableImageError, match="decoder memory"):
        read_image(encode_image(Image.fromarray(pixels), image_format), RGB_SPEC)


def test_file_that_pillow_would_read_whole_is_refused_by_its_size(tmp_path):
    path = tmp_path / "a.webp"
    with path.open("wb") as file:
        file.write(encode_image(Image.new("RGB", (8, 8)), "WEBP"))
        file.truncate(memory_limit.MAX_HEADER_BYTES + 1)
    with pytest.raises(UnreadableImageError, match="over the limit of 200 MB"):
        read_image(str(path), RGB_SPEC)


LARGE_FILES = {
    "palette PNG with transparency": lambda: create_blank_png(16_000, 15_000, 8, 3, b"\0"),
    "palette PNG under 16 kB": lambda: create_blank_png(11_000, 10_000, 1, 3),
    "16-bit PNG": lambda: create_blank_png(16_000, 15_000, 16, 0),
    "wide RGBA PNG": lambda: create_blank_png(250_000, 720, 8, 6),
    "phone JPEG": lambda: create_jpeg(16_320, 12_240, subsampling=0),
    "progressive phone JPEG": lambda: create_jpeg(16_320, 12_240, progressive=True),
}


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="the unit of ru_maxrss depends on the system")
@pytest.mark.parametrize("name", LARGE_FILES)
def test_scoring_a_large_file_peaks_below_1_gb(model_file, tmp_path, name):
    path = tmp_path / "image"
    path.write_bytes(LARGE_FILES[name]())
    score_command = [sys.executable, "-m", "pipeline", "score", path, "--model", model_file]
    command = [sys.executable, "-c", PRINT_PEAK_MEMORY, *score_command]
    _header, row, peak_bytes = subprocess.check_output(command, text=True).splitlines()
    assert ",error," not in row
    assert int(peak_bytes) < 10**9
