"""The metadata stored in model.onnx. Scoring needs only this and the graph."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self, get_args

from pipeline.images.spec import FitMode, InkStep, InputSpec

FORMAT_VERSION = 2
# Below this confidence, a prediction is more likely wrong than correct, regardless of validation.
MIN_CONFIDENCE = 0.5
UNREACHABLE_CONFIDENCE = 2.0


@dataclass(frozen=True)
class ValidationStatistics:
    """The model's results on the validation split. The field names are the stored keys."""

    images: int  # the number of validation images
    answer_shares: list[float]  # the fraction of the images predicted as each class
    mean_confidence: float
    unknown_share: float  # the fraction of the images whose novelty exceeds the threshold
    # (confidence threshold, precision of the predictions at or above it); both values ascend.
    precision_from: list[tuple[float, float]]

    def get_confidence_threshold(self, precision: float) -> float:
        """Return the lowest threshold that reaches `precision`, or a value above 1 if none does."""
        for threshold, measured_precision in self.precision_from:
            if measured_precision >= precision:
                return max(MIN_CONFIDENCE, threshold)
        return UNREACHABLE_CONFIDENCE


@dataclass(frozen=True)
class ModelMetadata:
    """The schema of the ONNX metadata. Each field is stored as JSON in a property of its name.

    A file of format version 1 has no novelty output, and none of the keys after `source_run`.
    """

    format_version: int = field(default=FORMAT_VERSION, kw_only=True)
    classes: list[str]  # the class names, in the order of the probabilities
    input: InputSpec  # the preprocessing that the graph expects
    source_run: dict[str, str]  # the name, ID and provenance of the training run
    unknown_above: float | None = None  # the novelty threshold for the status `unknown`
    validation: ValidationStatistics | None = None  # None without a validation split
    numbers: str = "fp32"  # the number format of the graph: fp32 or int8
    metrics: dict[str, float] = field(default_factory=dict)  # measured on the PyTorch network
    settings: dict[str, Any] = field(default_factory=dict)  # the params.yaml values, by dotted key

    def to_onnx_properties(self) -> dict[str, str]:
        return {key: json.dumps(value) for key, value in asdict(self).items()}

    @classmethod
    def from_onnx_properties(cls, properties: Mapping[str, str]) -> Self:
        """Parse `properties`. Raise ValueError if they do not fully specify the preprocessing."""
        try:
            format_version = int(properties["format_version"])
            if format_version > FORMAT_VERSION:
                raise ValueError(
                    f"its format version, {format_version}, needs a newer release of this package"
                )
            keys = [schema_field.name for schema_field in fields(cls)]
            values = {key: json.loads(properties[key]) for key in keys if key in properties}
            values["input"] = _parse_input_spec(values["input"])
            if values.get("validation"):
                values["validation"] = ValidationStatistics(**values["validation"])
            return cls(**values)
        except (KeyError, TypeError) as error:
            raise ValueError("it lacks the metadata that the export stage writes") from error


def _parse_input_spec(stored: dict[str, Any]) -> InputSpec:
    spec = InputSpec(**stored)
    unsupported_steps = {spec.fit, *spec.ink} - {*get_args(FitMode), *get_args(InkStep)}
    if unsupported_steps:
        raise ValueError(
            f"its preprocessing step, {min(unsupported_steps)}, needs a newer release of this "
            "package"
        )
    return spec
