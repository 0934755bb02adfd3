"""answers.json: the exported model's predictions on holdout images, for comparing two runs."""

import json
from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

from pipeline.formats.packed_dataset import ImageIds, Labels


class Prediction(NamedTuple):
    """The result for one image. It is stored as a JSON array, so the field order is fixed."""

    name: str  # the file path, or the split and index of an image in a published dataset
    label: str  # the true class name
    predicted_label: str


class PredictionsBySplit(TypedDict):
    """The schema of answers.json. Each split is keyed by image ID, as 16 hexadecimal digits."""

    val: dict[str, Prediction]  # empty without a validation split
    test: dict[str, Prediction]


def index_predictions(
    ids: ImageIds,
    names: Sequence[str],
    labels: Labels,
    predicted_labels: Labels,
    classes: list[str],
    leaked_names: Container[str],
) -> dict[str, Prediction]:
    """Return the predictions by image ID, so that identical images count once.

    `leaked_names` are omitted: they have a duplicate among the images used to build the model.
    """
    rows = zip(ids, names, labels, predicted_labels, strict=True)
    return {
        f"{image_id:016x}": Prediction(name, classes[label], classes[predicted_label])
        for image_id, name, label, predicted_label in rows
        if name not in leaked_names
    }


def save_predictions(path: Path, predictions: PredictionsBySplit) -> None:
    path.write_text(json.dumps(predictions))


def load_predictions(content: bytes) -> PredictionsBySplit:
    stored = json.loads(content)
    return PredictionsBySplit(val=_parse_split(stored["val"]), test=_parse_split(stored["test"]))


def _parse_split(rows: dict[str, list[str]]) -> dict[str, Prediction]:
    return {image_id: Prediction(*row) for image_id, row in rows.items()}
