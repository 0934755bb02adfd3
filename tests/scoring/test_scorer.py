"""`Scorer`: its input types, labels and statuses."""

import errno
import os
import struct
import sys
import zlib
from pkgutil import resolve_name

import cv2
import numpy as np
import pytest
from PIL import Image

from pipeline import Scorer
from pipeline.models.inference import run_module_on_cpu
from pipeline.scoring.onnx_model import OnnxModel
from pipeline.utils.errors import PipelineError
from tests.support import save_image


def replace_png_size(png_bytes, width, height):
    """Return `png_bytes` with other dimensions, and a valid checksum, in its IHDR chunk."""
    header = struct.pack(">II", width, height) + png_bytes[24:29]
    checksum = struct.pack(">I", zlib.crc32(b"IHDR" + header))
    return png_bytes[:16] + header + checksum + png_bytes[33:]


def measure_ok_rows(model_file, split, precision):
    """Return the fraction of rows that have the status "ok", and their accuracy."""
    scores = list(Scorer(model_file, precision=precision).score(split.images))
    # `int` also checks that an unsure row has a label.
    is_correct = np.array([int(score.label) for score in scores]) == split.labels
    is_ok = np.array([score.status == "ok" for score in scores])
    return is_ok.mean(), is_correct[is_ok].mean()


def test_file_labels_match_the_network_predictions(scorer, network, digits, tmp_path):
    images = digits.splits["test"].images[::4]
    for index, image in enumerate(images):
        save_image(tmp_path / f"{index:03}.png", 255 - image if index % 2 else image)
    labels = [int(score.label) for score in scorer.score(tmp_path)]
    assert labels == run_module_on_cpu(network, images).argmax(1).tolist()


def test_each_image_file_gets_one_row_in_order(scorer, image_directory):
    (image_directory / "a/loop").symlink_to(image_directory)
    scores = list(scorer.score(image_directory, image_directory / "a"))
    assert [(score.status, score.detail) for score in scores] == [
        ("ok", ""),
        ("unknown", "several characters, not one"),
        ("unknown", "a blank page, with no mark"),
        ("error", "the file is empty"),
        ("error", "not an image in a known format"),
    ]
    assert scores[0].label == "0"
    assert [bool(score.label) for score in scores] == [True, True, False, False, False]


def test_invalid_files_neither_block_nor_abort_the_job(scorer, image_directory):
    png_bytes = (image_directory / "a/deep/<b>zero.PNG").read_bytes()
    directory = image_directory / "invalid"
    directory.mkdir()
    (directory / "1-truncated.png").write_bytes(png_bytes[:-60])
    (directory / "2-link.png").symlink_to("missing")
    (directory / "3-loop.png").symlink_to("3-loop.png")
    os.mkfifo(directory / "4-pipe.png")
    (directory / "5-huge.png").write_bytes(replace_png_size(png_bytes, 20_000, 20_000))
    (directory / "6-no-suffix").write_bytes(png_bytes)
    # This text starts with the magic number of a BMP file.
    (directory / "7-cars.txt").write_text("BMW and other cars, in a list of some length")
    scores = scorer.score(directory, [directory / "8-missing.png", directory / "6-no-suffix"])
    assert [score.detail.split(" (")[0] for score in scores] == [
        "image file is truncated",
        "a broken link",
        "a broken link",
        "not a regular file",
        "over the limit of 250,000,000 pixels",
        "",
        "No such file or directory",
    ]


@pytest.mark.parametrize("error_number", [errno.EACCES, errno.EIO])
@pytest.mark.parametrize(
    ("function_name", "padding_bytes"),
    [("os.stat", 0), ("builtins.open", 0), ("PIL.Image.open", 100_000)],
)
def test_inaccessible_file_without_a_suffix_gets_an_error_row(
    scorer, image_directory, monkeypatch, function_name, padding_bytes, error_number
):
    directory = image_directory / "a/deep"
    path = (directory / "<b>zero.PNG").rename(directory / "zero")
    path.write_bytes(path.read_bytes() + bytes(padding_bytes))
    real_function = resolve_name(function_name)

    # File permissions do not restrict root, which runs the tests in a container.
    def fail_on_path(file, *arguments, **options):
        if getattr(file, "name", file) == str(path):
            raise OSError(error_number, os.strerror(error_number))
        return real_function(file, *arguments, **options)

    monkeypatch.setattr(function_name, fail_on_path)
    (score,) = scorer.score(directory)
    assert (score.status, score.detail) == ("error", os.strerror(error_number))


def test_device_applies_to_an_open_model(model_file):
    model = OnnxModel(model_file.read_bytes())
    assert Scorer(model).model is model
    with pytest.raises(PipelineError, match="device must be cpu or cuda, got tpu"):
        Scorer(model, device="tpu")
    model.device = "cuda"
    assert Scorer(model, device="cpu").model.device == "cpu"


def test_paths_bytes_images_and_arrays_get_the_same_prediction(scorer, image_directory):
    path = image_directory / "a/deep/<b>zero.PNG"
    image = Image.open(path)
    pixels = np.asarray(image)
    single_inputs = [path.read_bytes(), image, pixels, pixels / 255, pixels.astype(np.uint16) * 257]
    batch = np.stack([pixels] * 40)
    rgb_pixels = np.dstack([pixels] * 3)
    scores = list(scorer.score(path, *single_inputs, batch, [rgb_pixels]))
    assert [score.path for score in scores] == [str(path), *(f"<{index}>" for index in range(46))]
    predictions = {(score.label, round(score.confidence, 2)) for score in scores}
    assert predictions == {("0", round(scores[0].confidence, 2))}
    invalid_inputs = [pixels * 2.0, b"", pixels[0]]
    assert [score.status for score in scorer.score(*invalid_inputs)] == ["error"] * 3


@pytest.mark.integration
def test_higher_precision_gives_fewer_but_more_accurate_ok_rows(model_file, digits):
    test_split = digits.splits["test"]
    lenient_ok_fraction, lenient_accuracy = measure_ok_rows(model_file, test_split, precision=0.5)
    strict_ok_fraction, strict_accuracy = measure_ok_rows(model_file, test_split, precision=1)
    assert lenient_ok_fraction > strict_ok_fraction > 0.5
    assert lenient_accuracy < strict_accuracy
    assert strict_accuracy > 0.99


@pytest.mark.integration
def test_out_of_distribution_images_are_unknown_and_reported_as_drift(scorer, digits, tmp_path):
    test_split = digits.splits["test"]
    output = tmp_path / "s.csv"
    assert not scorer.write(test_split.images, output=output).detect_drift()

    star_images = np.full((40, 90, 90), 255, np.uint8)
    for index, image in enumerate(star_images):
        cv2.drawMarker(image, (45, 45), 0, cv2.MARKER_STAR, 30 + index, 3)
    summary = scorer.write(star_images, output=output)
    assert summary.status_counts["unknown"] > 30
    assert "unlike the training images" in output.read_text()
    assert "more are unknown" in summary.detect_drift()

    single_class_images = test_split.images[test_split.labels == 1]
    (drift_phrase,) = scorer.write(single_class_images, output=output).detect_drift()
    assert "are called 1" in drift_phrase


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject non-UTF-8 file names")
def test_non_utf8_file_name_keeps_its_bytes(scorer, image_directory):
    (image_directory / "b-two.png").rename(image_directory / os.fsdecode(b"caf\xe9.png"))
    output = image_directory / "s.csv"
    scorer.write(image_directory, output=output, sheet=image_directory / "s.html")
    assert b"caf\xe9.png" in output.read_bytes()
