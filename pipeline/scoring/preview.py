"""An HTML page that shows scored images next to the network's input and its top predictions."""

import heapq
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pipeline.images.decode import ImageSource, UnreadableImageError, read_image
from pipeline.images.preprocess import preprocess_images
from pipeline.rendering.html import encode_data_uri, render_template
from pipeline.scoring.inputs import ScoringInput
from pipeline.scoring.onnx_model import OnnxModel
from pipeline.scoring.results import Score
from pipeline.utils.files import temporary_sibling_path
from pipeline.utils.overwrite import replace_output

TEMPLATE_PATH = Path(__file__).with_name("preview.html")
MAX_PREVIEW_ITEMS = 300
PREDICTIONS_PER_ITEM = 3
THUMBNAIL_SIZE_PIXELS = 160
SINGLE_IMAGE_SIZE_PIXELS = 512


class _PreviewItem(NamedTuple):
    score: Score
    original_uri: str = ""  # Both data URIs are empty if the image is unreadable.
    preprocessed_uri: str = ""
    top_predictions: Sequence[tuple[str, float]] = ()  # (class, probability)


class _Candidate(NamedTuple):
    priority: tuple[bool, float, int]  # Unique, and lowest for the most confident score.
    score: Score
    item: _PreviewItem | None  # None for a file, which is decoded when the page is written.


class PreviewPage:
    """A page of the least confident images of a job."""

    def __init__(self, model: OnnxModel, path: Path, force: bool) -> None:
        self._model = model
        self._path = path
        self._force = force
        self._candidates: list[_Candidate] = []  # A min-heap.
        self._score_count = 0

    def add_scores(self, inputs: list[ScoringInput], scores: list[Score]) -> None:
        sources = {item.path: item.source for item in inputs}
        for score in scores:
            self._score_count += 1
            priority = (score.status != "ok", -(score.confidence or 0), -self._score_count)
            if len(self._candidates) == MAX_PREVIEW_ITEMS:
                if priority < self._candidates[0].priority:
                    continue
                heapq.heappop(self._candidates)
            source = sources[score.path]
            # An in-memory image is rendered now, because retaining it could exhaust the memory.
            item = None if isinstance(source, str) else self._create_item(score, source)
            heapq.heappush(self._candidates, _Candidate(priority, score, item))

    def write_file(self) -> None:
        items = [
            item or self._create_item(score, score.path)
            for _priority, score, item in sorted(self._candidates, reverse=True)
        ]
        html = render_template(TEMPLATE_PATH, items=items, total_count=self._score_count)
        with temporary_sibling_path(self._path) as temp_path:
            temp_path.write_bytes(html)
            replace_output(temp_path, self._path, self._force)

    def _create_item(self, score: Score, source: ImageSource) -> _PreviewItem:
        if score.status == "error":
            return _PreviewItem(score)
        metadata = self._model.metadata
        try:
            original = read_image(source, metadata.input)
        except UnreadableImageError:  # The file has changed since it was scored.
            return _PreviewItem(score)
        batch = preprocess_images([original], metadata.input).images
        top_predictions = []
        if score.label:
            probabilities = self._model.predict_images(batch).probabilities[0]
            for index in (-probabilities).argsort()[:PREDICTIONS_PER_ITEM]:
                top_predictions.append((metadata.classes[index], float(probabilities[index])))
        image_size = SINGLE_IMAGE_SIZE_PIXELS if self._score_count == 1 else THUMBNAIL_SIZE_PIXELS
        return _PreviewItem(
            score,
            original_uri=encode_data_uri(original, image_size),
            preprocessed_uri=encode_data_uri(batch[0], image_size),
            top_predictions=top_predictions,
        )
