"""The schema of calibration.json, which the evaluate stage writes for the export stage."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class Calibration:
    """The field names are the stored JSON keys."""

    training_id: str  # `TrainingRecord.id` of the model that was calibrated
    temperature: float  # the exported model divides its logits by this value

    def save(self, path: Path) -> None:
        path.write_bytes(json.dumps(asdict(self)).encode())

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_bytes()))
