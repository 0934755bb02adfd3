import io
import os
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from pipeline.images.decode import UnreadableImageError, decode_image, read_image
from pipeline.images.preprocess import preprocess_images
from pipeline.images.spec import InputSpec
from tests.images.strategies import pixel_arrays
from tests.support import save_image

RGB_SPEC = InputSpec(32, 32, 3, "stretch")


def create_rotation_exif():
    """Return EXIF data that tells a viewer to rotate the image 90 degrees clockwise."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif


def decode_with_imagemagick(path):
    options = "-auto-orient -colorspace sRGB -background white -alpha remove -depth 8"
    if path.suffix == ".png":
        options = f"-set colorspace sRGB {options}"  # Disables gamma correction.
    command = ["convert", f"{path}[0]", *options.split(), "-type", "TrueColor", "ppm:-"]
    return np.asarray(Image.open(io.BytesIO(subprocess.check_output(command))), np.int16)


@given(pixel_arrays, st.sampled_from(["PNG", "BMP", "TIFF"]))
def test_lossless_formats_round_trip_regardless_of_suffix(tmp_path, pixels, image_format):
    path = save_image(tmp_path / "a.jpg", pixels, format=image_format)
    assert np.array_equal(read_image(path, RGB_SPEC), pixels)


@given(st.binary(max_size=8), st.integers(0, 300), st.sampled_from(["PNG", "JPEG", "GIF", "BMP"]))
def test_corrupt_file_gives_pixels_or_error_message(tmp_path, junk_bytes, offset, image_format):
    path = tmp_path / "a"
    save_image(path, np.arange(400, dtype=np.uint8).reshape(20, 20), format=image_format)
    path.write_bytes(path.read_bytes()[:offset] + junk_bytes)
    try:
        size_or_message = read_image(str(path), RGB_SPEC).size
    except UnreadableImageError as error:
        size_or_message = str(error)
    assert size_or_message


def test_16_bit_values_are_scaled_instead_of_clipped(tmp_path):
    path = save_image(tmp_path / "a.png", np.array([[0, 257 * 100, 65535]], np.uint16))
    assert read_image(path, RGB_SPEC).ravel().tolist() == [0, 100, 255]


def test_exif_orientation_is_applied(tmp_path):
    expected = np.arange(6, dtype=np.uint8).reshape(2, 3, 1)
    path = save_image(tmp_path / "a.png", np.rot90(expected), exif=create_rotation_exif())
    assert np.array_equal(read_image(path, RGB_SPEC), expected)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_named_pipe_is_rejected_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "a.png")
    with pytest.raises(UnreadableImageError, match="not a regular file"):
        read_image(str(tmp_path / "a.png"), RGB_SPEC)


@given(
    pixels=pixel_arrays,
    mode=st.sampled_from(["1", "L", "P", "RGB", "LA", "RGBA"]),
    has_transparency=st.booleans(),
    is_rotated=st.booleans(),
)
def test_png_bytes_and_pillow_image_decode_identically(pixels, mode, has_transparency, is_rotated):
    image = Image.fromarray(pixels.repeat(3, axis=2)[..., :3]).convert(mode)
    options = {}
    if is_rotated:
        options["exif"] = create_rotation_exif()
    if has_transparency and mode in ("L", "P", "RGB"):
        options["transparency"] = image.getpixel((0, 0))
    stream = io.BytesIO()
    image.save(stream, "png", **options)

    actual = read_image(stream.getvalue(), RGB_SPEC)
    expected = read_image(Image.open(stream), RGB_SPEC)
    assert np.array_equal(actual, expected)


def test_all_eight_exif_orientations_of_real_photo_match(real_data):
    paths = sorted(real_data.glob("formats/orientation/*"))
    decoded_images = [read_image(str(path), RGB_SPEC) for path in paths]
    images = preprocess_images(decoded_images, RGB_SPEC).images
    assert len(paths) == 8
    assert abs(images.astype(int) - images[0]).mean(axis=(1, 2, 3)).max() < 3


@pytest.mark.skipif(not shutil.which("convert"), reason="ImageMagick is not installed")
def test_real_files_of_all_formats_match_imagemagick(real_data):
    paths = sorted(real_data.glob("formats/*/*"))
    unreadable_names = []
    mean_differences = {}
    for path in paths:
        try:
            actual = decode_image(str(path), 10_000, 0, contrasting_background=False)
        except UnreadableImageError:
            unreadable_names.append(path.name)
            continue
        mean_differences[path.name] = abs(decode_with_imagemagick(path) - actual).mean()

    assert len(paths) == 218
    assert unreadable_names == ["rgb32bf.bmp"]
    del mean_differences["transparency.avif"]  # ImageMagick 6 ignores an AVIF's alpha channel.
    mismatches = {name: value for name, value in mean_differences.items() if value > 2}
    assert mismatches == {}
