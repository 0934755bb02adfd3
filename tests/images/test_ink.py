from typing import NamedTuple

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_handwriting import simulate_photo

from pipeline.images.decode import read_image
from pipeline.images.ink.page_borders import crop_to_sheet
from pipeline.images.ink.segmentation import BLANK_PAGE_WARNING, MULTIPLE_CHARACTERS_WARNING
from pipeline.images.preprocess import preprocess_images
from pipeline.images.spec import InputSpec
from pipeline.models.inference import run_module_on_cpu
from tests.support import INK_SPEC, save_image

# The (x, y) vertices of a digit 3 of height 1.
DIGIT_VERTICES = (
    np.array([(10, 8), (55, 0), (68, 22), (30, 47), (70, 68), (52, 100), (4, 92)]) / 100
)
BLACK = (0, 0, 0)
WHITE = (255, 255, 255)


class InkResult(NamedTuple):
    image: np.ndarray
    warning: str | None


def draw_digit(image, height=160, origin=(120, 100), stroke_width=8, color=(20, 20, 20)):
    vertices = (DIGIT_VERTICES * height + origin).astype(np.int32)
    return cv2.polylines(image, [vertices], False, color, stroke_width, cv2.LINE_AA)


def create_digit_page(size=400, background=(245, 245, 245), **digit_options):
    return draw_digit(np.full((size, size, 3), background, np.uint8), **digit_options)


def create_ruled_page(line_color=(140, 170, 215), is_grid=False):
    image = np.full((400, 400, 3), 245, np.uint8)
    skew = 14  # In pixels, over the length of a line.
    for offset in range(15, 400, 45):
        cv2.line(image, (0, offset), (400, offset + skew), line_color, 2, cv2.LINE_AA)
        if is_grid:
            cv2.line(image, (offset, 0), (offset - skew, 400), line_color, 2, cv2.LINE_AA)
    return image


def add_shadow(image):
    triangle = np.array([(0, 0), (300, 0), (0, 390)])
    illumination = cv2.fillPoly(np.ones(image.shape), [triangle], [0.45] * 3)
    return (image * illumination).astype(np.uint8)


def add_specks(image):
    for center in ((20, 30), (380, 60), (350, 370), (60, 330)):
        cv2.circle(image, center, 3, BLACK, cv2.FILLED)
    return image


def add_desk_background(sheet, margin, angle_degrees):
    transform = cv2.getRotationMatrix2D((200, 200), angle_degrees, 1) + np.array([0, 0, margin])
    size = 400 + 2 * margin
    return cv2.warpAffine(sheet, transform, (size, size), borderValue=(95, 65, 40))


def preprocess_ink(image, steps=(), size=28):
    batch = preprocess_images([image], InputSpec(size, size, 1, "ink", list(steps)))
    return InkResult(batch.images[0, ..., 0], batch.warnings.get(0))


def assert_matches_reference_digit(image):
    actual = preprocess_ink(image)
    expected = preprocess_ink(create_digit_page())
    actual_blurred = cv2.GaussianBlur(actual.image, (0, 0), sigmaX=1)
    expected_blurred = cv2.GaussianBlur(expected.image, (0, 0), sigmaX=1)
    assert actual.warning is None
    assert np.corrcoef(actual_blurred.ravel(), expected_blurred.ravel())[0, 1] > 0.85


DIGIT_PAGES = {
    "light on dark": create_digit_page(color=WHITE, background=BLACK),
    "chalk on green": create_digit_page(color=(220, 220, 210), background=(30, 70, 50)),
    "yellow on white": create_digit_page(color=(255, 235, 0), background=WHITE),
    "red on green of equal luminance": create_digit_page(color=(255, 0, 0), background=(0, 130, 0)),
    "faint pencil": create_digit_page(color=(195, 195, 195), stroke_width=2),
    "marker": create_digit_page(stroke_width=24),
    "small glyph in a corner": create_digit_page(
        size=1200, height=90, origin=(1050, 1040), stroke_width=3
    ),
    "tight crop": create_digit_page(size=120, height=104, origin=(24, 8), stroke_width=14),
    "bold glyph at the border": create_digit_page(
        size=300, height=170, origin=(0, 6), stroke_width=26, color=(40, 70, 190)
    ),
    "hard shadow": add_shadow(create_digit_page(stroke_width=3)),
    "specks": add_specks(create_digit_page(stroke_width=3)),
    "ruled paper": draw_digit(create_ruled_page(), stroke_width=2, color=(30, 50, 160)),
    "ruled lines as dark as the glyph": draw_digit(
        create_ruled_page(line_color=(60, 60, 60)), stroke_width=3, color=(60, 60, 60)
    ),
    "grid paper in shadow": add_shadow(draw_digit(create_ruled_page(is_grid=True), stroke_width=2)),
    "card on a desk": add_desk_background(
        create_digit_page(stroke_width=6), margin=260, angle_degrees=8
    ),
    "sheet with a narrow desk margin": add_desk_background(
        create_digit_page(), margin=60, angle_degrees=0
    ),
    "in a box": cv2.rectangle(create_digit_page(stroke_width=16), (90, 70), (270, 290), BLACK, 2),
    "in a form field": cv2.rectangle(
        create_digit_page(stroke_width=16), (8, 8), (391, 391), BLACK, 3
    ),
    "touching a box": cv2.rectangle(
        create_digit_page(stroke_width=4), (90, 70), (233, 290), BLACK, 3
    ),
    "in a circle": cv2.circle(create_digit_page(), (180, 180), 130, BLACK, 6),
    "underlined": cv2.line(create_digit_page(), (80, 285), (290, 285), BLACK, 6),
    "marker on dark ruled lines": draw_digit(
        create_ruled_page(line_color=(70, 70, 70)), stroke_width=20
    ),
    "sheet on a dark desk": np.pad(
        create_digit_page(stroke_width=4), ((90, 70), (120, 60), (0, 0)), constant_values=50
    ),
}

NOISY_PAGE = np.random.default_rng(0).normal(200, 6, (400, 400, 3)).astype(np.uint8)
BLANK_PAGES = {
    "white": np.full((28, 28, 1), 255, np.uint8),
    "black": np.zeros((300, 200, 3), np.uint8),
    "one pixel": np.zeros((1, 1, 1), np.uint8),
    "noise": NOISY_PAGE,
    "empty box": cv2.rectangle(NOISY_PAGE.copy(), (90, 70), (270, 290), BLACK, 3),
    "card on a desk": add_desk_background(NOISY_PAGE, margin=200, angle_degrees=8),
    "shadow": add_shadow(NOISY_PAGE),
    "specks": add_specks(NOISY_PAGE.copy()),
    "ruled paper": create_ruled_page(),
    "grid paper in shadow": add_shadow(create_ruled_page(is_grid=True)),
}


@pytest.mark.parametrize("case_name", DIGIT_PAGES)
def test_glyph_is_extracted_from_page(case_name):
    assert_matches_reference_digit(DIGIT_PAGES[case_name])


@given(
    height=st.integers(40, 300),
    x_fraction=st.floats(0, 1),
    y_fraction=st.floats(0, 1),
    stroke_width_fraction=st.floats(0.02, 0.14),
    is_inverted=st.booleans(),
)
def test_output_is_invariant_to_size_position_stroke_width_and_polarity(
    height, x_fraction, y_fraction, stroke_width_fraction, is_inverted
):
    origin = 25 + np.array([x_fraction, y_fraction]) * (350 - height)
    stroke_width = max(1, round(stroke_width_fraction * height))
    image = create_digit_page(height=height, origin=origin, stroke_width=stroke_width)
    assert_matches_reference_digit(~image if is_inverted else image)


@pytest.mark.parametrize("color", [BLACK, WHITE, (255, 240, 0)])
def test_glyph_is_extracted_from_transparent_canvas(tmp_path, color):
    canvas = draw_digit(np.zeros((400, 400, 4), np.uint8), color=(*color, 255))
    canvas[..., :3] = color
    path = save_image(tmp_path / "a.png", canvas)
    assert_matches_reference_digit(read_image(path, INK_SPEC))


@pytest.mark.parametrize("case_name", BLANK_PAGES)
def test_blank_page_gives_warning_and_black_image(case_name):
    result = preprocess_ink(BLANK_PAGES[case_name])
    assert result.warning == BLANK_PAGE_WARNING
    assert not result.image.any()


@pytest.mark.parametrize("second_origin", [(245, 105), (120, 290)])
def test_multiple_characters_give_warning(second_origin):
    image = draw_digit(create_digit_page(size=480), origin=second_origin)
    assert preprocess_ink(image).warning == MULTIPLE_CHARACTERS_WARNING


def test_multiple_characters_in_tight_crop_give_warning():
    image = draw_digit(create_digit_page(), origin=(245, 100))
    assert preprocess_ink(image[97:262, 122:360]).warning == MULTIPLE_CHARACTERS_WARNING


@given(st.integers(0, 999), st.sampled_from([1, 2, 5, 27, 70, 130, 900]), st.integers(1, 800))
def test_random_polylines_give_glyph_or_blank_page_warning(seed, height, width):
    rng = np.random.default_rng(seed)
    image = np.full((height, width, 3), rng.integers(0, 256, 3), np.uint8)
    is_closed = seed % 2 == 1
    for _ in range(rng.integers(6)):
        vertices = (rng.uniform(-0.1, 1.1, (4, 2)) * (width, height)).astype(np.int32)
        color = rng.integers(0, 256, 3).tolist()
        stroke_width = int(rng.integers(1, 30))
        cv2.polylines(image, [vertices], is_closed, color, stroke_width)
    if seed % 3 == 0:
        image = image.swapaxes(0, 1)
    result = preprocess_ink(image)
    assert result.image.any() == (result.warning != BLANK_PAGE_WARNING)


def test_grid_cell_is_not_detected_as_sheet():
    grid_page = create_ruled_page(line_color=(90, 90, 90), is_grid=True)
    image = cv2.resize(grid_page[:130, :130], (400, 400))
    assert crop_to_sheet(image) is image


def test_glyph_with_broken_stroke_is_one_character():
    image = create_digit_page()
    image[172:180] = 245
    assert_matches_reference_digit(image)


def test_mnist_images_are_unchanged_in_either_polarity(mnist_5k):
    _, test_split = mnist_5k
    expected = test_split.images
    inverted_rgb_images = 255 - expected.repeat(3, axis=3)
    for images in (expected, list(expected), list(inverted_rgb_images)):
        batch = preprocess_images(images, INK_SPEC)
        assert np.array_equal(batch.images, expected)
        assert not batch.warnings


def test_binarize_and_fill_steps_give_binary_glyph_of_full_height():
    image = preprocess_ink(create_digit_page(), steps=["binarise", "fill"], size=16).image
    assert set(image.ravel()) == {0, 255}
    assert image[0].any()
    assert image[-1].any()


def test_deslant_step_makes_slanted_stroke_vertical():
    slanted = cv2.line(np.full((200, 200, 3), 255, np.uint8), (130, 40), (70, 160), BLACK, 9)

    def measure_glyph_width(steps):
        return preprocess_ink(slanted, steps).image.any(axis=0).sum()

    assert measure_glyph_width(steps=[]) > 9
    assert measure_glyph_width(steps=["deslant"]) < 6


def test_denoise_step_removes_impulse_noise():
    clean_page = create_digit_page(size=100, height=60, origin=(30, 20), stroke_width=5)
    noisy_page = clean_page.copy()
    noisy_page[np.random.default_rng(0).random((100, 100)) < 0.08] = 0
    expected = preprocess_ink(clean_page).image.astype(int)

    def compute_mean_error(steps):
        return abs(preprocess_ink(noisy_page, steps).image - expected).mean()

    assert compute_mean_error(steps=["denoise"]) < compute_mean_error(steps=[]) / 2


@pytest.mark.integration
def test_simulated_phone_photos_are_classified_correctly(mnist_5k, network):
    _, test_split = mnist_5k
    samples = test_split[::25]
    rng = np.random.default_rng(1)
    photos = [simulate_photo([digit[..., 0]], rng, (486, 648)) for digit in samples.images]
    images = preprocess_images(photos, INK_SPEC).images
    predictions = run_module_on_cpu(network, images).argmax(1)
    assert (predictions == samples.labels).mean() >= 0.8
