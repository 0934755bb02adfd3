"""`data.fit: auto` keeps color if, and only if, the classes depend on it."""

import cv2
import numpy as np
import pytest

from pipeline.data.directory.listing import list_directory
from pipeline.data.directory.source import DirectorySource
from tests.support import save_image

WHITE = (250, 250, 250)
YELLOW = (250, 240, 170)
BLACK = (20, 20, 20)
RED = (200, 30, 30)
BLUE = (30, 50, 170)
GREEN = (20, 130, 60)
PENS = (BLACK, RED, BLUE, GREEN)


@pytest.fixture
def write_class(tmp_path, mnist_5k):
    """A function that writes a class directory of random glyphs, pens and backgrounds."""
    split, _ = mnist_5k
    rng = np.random.default_rng(0)

    def write_images(name, digits, pens, backgrounds=(WHITE,), count=20):
        glyphs = split.images[np.isin(split.labels, digits)]
        for index, glyph in enumerate(rng.choice(glyphs, count, replace=False)):
            opacity = glyph / 255
            colors = opacity * rng.choice(pens) + (1 - opacity) * rng.choice(backgrounds)
            image = (colors * rng.uniform(0.9, 1)).astype(np.uint8)
            save_image(tmp_path / name / f"{index}.png", cv2.resize(image, (64, 64)))

    return write_images


def open_source(directory):
    return DirectorySource(list_directory(directory), None)


@pytest.mark.parametrize("count", [6, 40])
def test_pen_color_that_defines_the_classes_selects_stretch(write_class, tmp_path, caplog, count):
    write_class("red", range(10), [RED], count=count)
    write_class("blue", range(10), [BLUE], count=count)
    source = open_source(tmp_path)
    assert source.default_fit_mode == "stretch"
    assert source.select_default_recipe(None) == "photos"
    assert "pen color, which separates the classes blue and red" in caplog.text


def test_background_color_that_defines_the_classes_selects_stretch(write_class, tmp_path, caplog):
    write_class("original", range(10), PENS, [WHITE])
    write_class("copy", range(10), PENS, [YELLOW])
    assert open_source(tmp_path).default_fit_mode == "stretch"
    assert "background color" in caplog.text


def test_color_that_separates_only_two_of_the_classes_selects_stretch(write_class, tmp_path):
    for digit in (0, 1, 3):
        write_class(str(digit), [digit], [BLACK])
    write_class("red 3", [3], [RED])
    assert open_source(tmp_path).default_fit_mode == "stretch"


@pytest.mark.parametrize("count", [3, 20])
def test_mixed_pens_and_backgrounds_keep_ink(write_class, tmp_path, count):
    for digit in range(10):
        write_class(str(digit), [digit], PENS, [WHITE, YELLOW], count)
    assert open_source(tmp_path).default_fit_mode == "ink"


def test_one_pen_per_class_keeps_ink_if_the_shapes_differ(write_class, tmp_path):
    for digit in range(10):
        write_class(str(digit), [digit], [PENS[digit % len(PENS)]])
    assert open_source(tmp_path).default_fit_mode == "ink"
