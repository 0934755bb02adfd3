"""What a comparison needs from an exported model: its classes and its held-out predictions."""

from dataclasses import dataclass
from typing import Self

from pipeline.formats.predictions import PredictionsBySplit, load_predictions
from pipeline.scoring.onnx_model import OnnxModel


@dataclass(frozen=True)
class ModelResults:
    classes: list[str]
    predictions: PredictionsBySplit

    @classmethod
    def parse_artifacts(cls, model_bytes: bytes, predictions_json: bytes, model_name: str) -> Self:
        """Parse model.onnx and answers.json. Errors use `model_name`."""
        # The predictions would omit a class that has no held-out images.
        classes = OnnxModel(model_bytes, model_name).metadata.classes
        return cls(classes, load_predictions(predictions_json))
