"""The HTML preview page of `pipeline score --show`."""

import numpy as np
from PIL import Image

from pipeline.scoring import preview
from tests.scratch_project import Project


def test_page_shows_the_original_the_input_and_top_predictions(model_file, image_directory, page):
    Project(image_directory).run_command(
        f"python -m pipeline score . --show --model '{model_file}'"
    )
    page.goto((image_directory / "pipeline-show.html").as_uri())
    items = page.locator("figure")
    assert items.count() == 5
    assert "<b>zero.PNG" in items.last.inner_text()
    images = items.last.locator("img")
    assert images.evaluate_all("images => images.map(image => image.naturalWidth)") == [112, 28]
    assert items.last.locator("meter").count() == 3
    assert not page.external_requests


def test_page_shows_in_memory_images(scorer, image_directory, tmp_path):
    path = image_directory / "a/deep/<b>zero.PNG"
    inputs = [path.read_bytes(), Image.open(path), np.asarray(Image.open(path))]
    scorer.write(inputs, output=tmp_path / "s.csv", sheet=tmp_path / "s.html")
    html = (tmp_path / "s.html").read_text()
    assert html.count('alt="Original image" src="data:image/') == len(inputs)
    assert html.count("<meter") == len(inputs) * preview.PREDICTIONS_PER_ITEM


def test_page_keeps_only_the_least_confident_images(scorer, image_directory, monkeypatch):
    monkeypatch.setattr(preview, "MAX_PREVIEW_ITEMS", 4)
    page_path = image_directory / "s.html"
    summary = scorer.write(image_directory, output=image_directory / "s.csv", sheet=page_path)
    assert summary.status_counts.total() == 5
    assert "4 least confident of 5" in page_path.read_text()
    assert "zero.PNG" not in page_path.read_text()
