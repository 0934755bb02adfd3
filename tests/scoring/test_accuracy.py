"""Accuracy against the names of the images' directories."""

import pytest

from pipeline.cli.score_summary import log_summary
from tests.support import save_image


@pytest.mark.parametrize("root_name", ["test", "7/test", "7"])
def test_directory_of_a_class_that_the_model_lacks_is_reported(
    scorer, digits, tmp_path, caplog, root_name
):
    root = tmp_path / root_name
    zero = digits.splits["test"].images[0]
    for relative_path in ("0/a.png", "0/batch/b.png", "trash/c.png", "trash/d.png"):
        save_image(root / relative_path, zero)
    summary = scorer.write(root, output=tmp_path / "s.csv", accuracy=True)
    log_summary(summary, scorer, elapsed_seconds=1)
    assert summary.figures["unlabeled_images"] == 2
    assert "Accuracy is 100.00% on the 2 images" in caplog.text
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "omits 2 of 4 images" in warning
    assert f"{root / 'trash'} (2)" in warning
    assert "50.00%" in warning
