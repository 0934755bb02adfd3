"""Duplicate detection and crash isolation during a directory scan."""

import io
import os
import shutil
from collections import defaultdict

import cv2
import pytest
from PIL import Image

from pipeline.data.directory import scan
from pipeline.data.directory.listing import list_directory
from pipeline.data.directory.scan import FileScan, scan_directory
from tests.support import create_synthetic_photo, save_image


def find_duplicate_groups(directory):
    """Return the paths in each duplicate group, keyed by the path of its original."""
    listing = list_directory(directory)
    groups = defaultdict(set)
    for path, original_index in zip(listing.paths, scan_directory(listing).originals, strict=True):
        groups[listing.paths[original_index]].add(path)
    return {original: paths for original, paths in groups.items() if len(paths) > 1}


@pytest.mark.integration
def test_decoder_crash_fails_only_that_file(tmp_path, monkeypatch):
    def crash_on_one_file(paths):
        if any(path.endswith("/17.png") for path in paths):
            os._exit(1)
        return [FileScan()] * len(paths)

    for index in range(2 * scan.FILES_PER_CHUNK):
        (tmp_path / f"{index}.png").touch()
    monkeypatch.setattr(scan, "_scan_files", crash_on_one_file)
    listing = list_directory(tmp_path)
    results = zip(listing.paths, scan_directory(listing).problems, strict=True)
    errors = {path: message for path, message in results if message}
    assert errors == {"17.png": "the decoder crashed on this file"}


def test_resized_and_reencoded_images_are_duplicates_but_edited_images_are_not(tmp_path):
    for seed in range(20):
        save_image(tmp_path / f"{seed}.png", create_synthetic_photo(seed))
    image = Image.fromarray(create_synthetic_photo(0))
    image.resize((150, 150)).save(tmp_path / "small.jpg", quality=60)
    image.resize((200, 150), Image.Resampling.LANCZOS).save(tmp_path / "stretched.webp")
    shutil.copy(tmp_path / "1.png", tmp_path / "identical.png")

    equal_luma_colors = {"red": (200, 60, 60), "green": (60, 130, 60)}
    for name, color in equal_luma_colors.items():
        recolored = cv2.circle(create_synthetic_photo(2), (150, 150), 25, color, -1)
        save_image(tmp_path / f"{name}.png", recolored)
    scratched = cv2.line(create_synthetic_photo(3), (40, 40), (70, 60), (0, 0, 0), 4)
    save_image(tmp_path / "scratched.png", scratched)
    for seed in range(5):
        low_contrast_texture = 120 + create_synthetic_photo(seed, 200, 40)[..., 0] // 24
        save_image(tmp_path / f"steel{seed}.bmp", low_contrast_texture)

    assert find_duplicate_groups(tmp_path) == {
        "0.png": {"0.png", "small.jpg", "stretched.webp"},
        "1.png": {"1.png", "identical.png"},
    }


def test_many_duplicates_of_one_image_form_one_group(tmp_path):
    for size in (300, 140):
        stream = io.BytesIO()
        Image.fromarray(create_synthetic_photo(0)).resize((size, size)).save(stream, "jpeg")
        for padding_length in range(12):  # Trailing bytes change the digest but not the pixels.
            content = stream.getvalue() + bytes(padding_length)
            (tmp_path / f"{size}-{padding_length}.jpg").write_bytes(content)
    assert [len(group) for group in find_duplicate_groups(tmp_path).values()] == [24]


def test_real_photos_contain_one_duplicate_pair(real_data):
    groups = list(find_duplicate_groups(real_data / "photos").values())
    assert groups == [{"waste/glass/glass115.jpg", "waste/metal/metal91.jpg"}]
