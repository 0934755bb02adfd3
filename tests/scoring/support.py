"""Input files that the scoring tests and the CLI tests share."""

import numpy as np

from pipeline.utils.overwrite import replace_output
from tests.support import save_image


def write_previous_output(path):
    """Write "previous" to `path`, and record it as the program's own output."""
    temp_path = path.with_suffix(".tmp")
    temp_path.write_text("previous")
    replace_output(temp_path, path)


def create_mixed_directory(directory, digits):
    """Write a digit, a pair of digits, a blank page, two unreadable images and two other files."""
    zero = 255 - digits.splits["test"].images[0].repeat(4, 0).repeat(4, 1)
    save_image(directory / "a/deep/<b>zero.PNG", zero)
    save_image(directory / "b-two.png", np.hstack([zero, zero]))
    save_image(directory / "c-blank.jpg", np.full((50, 50), 255, np.uint8))
    (directory / "d-empty.png").touch()
    (directory / "e-text.jpg").write_text("hello")
    (directory / "notes.txt").touch()
    (directory / "._b-two.png").touch()
    return directory
