"""DirectorySource: fit mode detection, streams and the data check."""

import os

import cv2
import numpy as np
import pytest

from pipeline.data.directory.listing import find_empty_directories, list_directory
from pipeline.data.directory.source import DirectorySource
from pipeline.data.holdout import SplitConfig
from pipeline.utils.errors import PipelineError
from tests.support import INK_SPEC, create_directory_source, create_synthetic_photo, save_image


@pytest.fixture
def digit_directory(tmp_path, mnist_5k):
    """Two classes of 30 blue-on-cream digits, with class names that are unrelated to the digits."""
    _, test_split = mnist_5k
    for class_name, digit in (("cat 10", 3), ("cat 2", 7)):
        for index, image in enumerate(test_split.images[test_split.labels == digit][:30]):
            colored = (250, 240, 220) - image / 255 * (220, 190, 60)
            resized = cv2.resize(colored.astype(np.uint8), (90, 90))
            save_image(tmp_path / class_name / f"{index}.png", resized)
    return tmp_path


def read_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def test_glyphs_on_a_plain_background_select_ink_regardless_of_class_names(digit_directory):
    source = create_directory_source(digit_directory)
    assert source.classes == ["cat 2", "cat 10"]
    assert source.default_fit_mode == "ink"
    assert source.select_default_recipe(None) == "digits"
    assert source.select_default_recipe("stretch") == "photos"


def test_textures_select_stretch_despite_digit_class_names(tmp_path):
    for seed in range(20):
        save_image(tmp_path / f"{seed % 10}/{seed}.png", create_synthetic_photo(seed, 64))
    assert create_directory_source(tmp_path).default_fit_mode == "stretch"


@pytest.mark.parametrize(
    ("directory", "expected_fit"),
    [
        ("handwriting/paper-crops", "ink"),
        ("handwriting/canvas", "ink"),
        ("handwriting/drawn-28px", "ink"),
        ("handwriting/phone", "ink"),
        ("handwriting/scans", "ink"),
        ("handwriting/tight-28px", "ink"),
        ("photos/waste", "stretch"),
        ("photos/food", "stretch"),
    ],
)
def test_fit_mode_is_detected_on_real_images(real_data, directory, expected_fit):
    source = DirectorySource(list_directory(real_data / directory), None)
    assert source.default_fit_mode == expected_fit


@pytest.mark.integration
def test_unusable_files_are_reported_and_the_directory_is_not_modified(digit_directory):
    (digit_directory / "cat 2/broken.png").write_bytes(b"not an image")
    (digit_directory / "cat 2/Thumbs.db").touch()
    (digit_directory / "dog").mkdir()
    for name in (".ipynb_checkpoints/0.png", "__MACOSX/cat 2/0.png", "cat 2/._1.png", "root.png"):
        save_image(digit_directory / name, np.zeros((9, 9), np.uint8))
    modification_times = read_modification_times(digit_directory)

    source = create_directory_source(digit_directory)
    streams = source.create_streams(INK_SPEC, SplitConfig())
    assert sum(len(batch) for stream in streams.values() for batch in stream.batches) == 60
    issues = source.data_check.unreadable + source.data_check.left_out
    assert [(issue.path, issue.detail) for issue in issues] == [
        (f"{digit_directory}/cat 2/broken.png", "not an image in a known format"),
        (f"{digit_directory}/root.png", "not in a class directory"),
    ]
    assert find_empty_directories(source.listing) == [digit_directory / "dog"]
    assert read_modification_times(digit_directory) == modification_times


@pytest.mark.parametrize(
    ("extra_files", "split_config", "message"),
    [
        (["a/0", "a/1"], SplitConfig(), "The class a is too small to split: it has 2 images"),
        (["a/0", "a/0b", "a/0c", "a/0d"], SplitConfig(), "or 1 when duplicates and groups count"),
        (["a/empty"], SplitConfig(), "The class a is empty"),
        (["test/cat 2/0", "test/a/1"], SplitConfig(), "The class a has no training images"),
        ([], SplitConfig(train_per_class=31), "has 30 images, but data.train_per_class is 31"),
        ([], SplitConfig(train_per_class=30), "leaves no image for validation"),
    ],
)
def test_class_that_cannot_be_split_is_reported(
    digit_directory, extra_files, split_config, message
):
    for name in extra_files:
        seed = 1 if "1" in name else 0
        path = save_image(digit_directory / f"{name}.png", create_synthetic_photo(seed, 40))
        if "empty" in name:
            os.truncate(path, 0)
    with pytest.raises(PipelineError, match=message):
        create_directory_source(digit_directory).create_streams(INK_SPEC, split_config)


def test_duplicates_across_predefined_splits_are_retained_and_reported(tmp_path):
    for seed in range(24):
        split_name = "Train" if seed < 20 else "TEST"
        save_image(tmp_path / f"{split_name}/{seed % 2}/{seed}.png", create_synthetic_photo(seed))
    duplicate = cv2.resize(create_synthetic_photo(0), (200, 200))
    leaked_path = save_image(tmp_path / "TEST/1/leak.jpg", duplicate)

    source = create_directory_source(tmp_path)
    assert leaked_path in source.create_streams(INK_SPEC, SplitConfig())["test"].paths
    data_check = source.data_check
    assert data_check.find_leaked_paths("test") == {leaked_path}
    assert data_check.label_conflicts == data_check.families
    assert data_check.cross_split_duplicates == data_check.families
