"""Renders report.html, a self-contained page that needs no other file and no network access."""

from base64 import b64encode
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.evaluation.data_report import DataReport
from pipeline.evaluation.evaluator import Evaluation
from pipeline.formats.data_check import ImageIssue
from pipeline.formats.packed_dataset import PackedDataset
from pipeline.formats.training_record import TrainingRecord
from pipeline.models.summary import COLUMNS, LayerSummary, build_summary_rows
from pipeline.rendering.html import encode_data_uri, render_template

TEMPLATE_FILE = Path(__file__).with_name("report.html")
MAX_THUMBNAILS_PER_SECTION = 24
THUMBNAIL_SIZE_PIXELS = 128


class Thumbnail(NamedTuple):
    data_uri: str  # empty for an image that is in no split, and therefore was not packed
    issue: ImageIssue


class Misclassification(NamedTuple):
    """The field order is the sort order."""

    confidence: float
    split_name: str
    image_index: int


def render_report(
    record: TrainingRecord,
    evaluation: Evaluation,
    data_report: DataReport,
    layers: list[LayerSummary],
    plot_directory: Path,
) -> bytes:
    """Return the HTML page, with the PNG files of `plot_directory` embedded."""
    plots = {
        path.stem: b64encode(path.read_bytes()).decode() for path in plot_directory.glob("*.png")
    }
    index_by_path = {
        path: index for paths in data_report.paths.values() for index, path in enumerate(paths)
    }

    def create_thumbnails(issues: Iterable[ImageIssue]) -> list[Thumbnail]:
        thumbnails = []
        for issue in issues:
            data_uri = ""
            if issue.split:
                image_index = index_by_path[issue.path]
                data_uri = _encode_thumbnail(data_report.dataset, issue.split, image_index)
            thumbnails.append(Thumbnail(data_uri, issue))
        return thumbnails

    return render_template(
        TEMPLATE_FILE,
        record=record,
        splits=evaluation.splits,
        temperature=evaluation.temperature,
        data_report=data_report,
        create_thumbnails=create_thumbnails,
        error_thumbnails=_create_error_thumbnails(evaluation, data_report),
        max_thumbnails=MAX_THUMBNAILS_PER_SECTION,
        plots=plots,
        layer_columns=COLUMNS,
        layer_rows=build_summary_rows(layers),
    )


def _create_error_thumbnails(evaluation: Evaluation, data_report: DataReport) -> list[Thumbnail]:
    """Return the misclassified held-out images with the highest confidence, highest first."""
    errors = [
        Misclassification(float(split.confidence[index]), split_name, int(index))
        for split_name, split in evaluation.splits.items()
        for index in np.flatnonzero(~split.is_correct)
    ]
    errors.sort(reverse=True)

    dataset = data_report.dataset
    thumbnails = []
    for confidence, split_name, index in errors[:MAX_THUMBNAILS_PER_SECTION]:
        paths = data_report.paths[split_name]
        predicted_class = dataset.classes[evaluation.splits[split_name].predictions[index]]
        issue = ImageIssue(
            path=paths[index] if paths else f"image {index:,}",
            label=dataset.classes[dataset.splits[split_name].labels[index]],
            split=split_name,
            detail=f"predicted {predicted_class}, confidence {confidence:.0%}",
        )
        thumbnails.append(Thumbnail(_encode_thumbnail(dataset, split_name, index), issue))
    return thumbnails


def _encode_thumbnail(dataset: PackedDataset, split_name: str, image_index: int) -> str:
    return encode_data_uri(dataset.splits[split_name].images[image_index], THUMBNAIL_SIZE_PIXELS)
