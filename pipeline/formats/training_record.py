"""training.json: the metadata stored with the weights, from which an MLflow run can be rebuilt."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from pipeline.utils.files import write_atomically

TRAINING_RECORD_FILE = "training.json"


@dataclass
class TrainingRecord:
    """The schema of training.json. The field names are the stored keys."""

    id: str  # the value of the MLflow tag `training_id`
    name: str  # the run name
    started: float  # the start time, as a Unix timestamp in seconds
    params: dict[str, str]  # the resolved parameters, without `auto` or `null`
    provenance: dict[str, str]  # fingerprints and versions of the data, the code and the weights
    recipe: dict[str, Any]  # the resolved recipe
    # The (step, value) points of each metric.
    curves: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    train_seconds: float = 0  # the training duration
    # The params.yaml values, by the dotted keys that `dvc exp run -S` accepts.
    settings: dict[str, Any] = field(default_factory=dict)

    def append_metrics(self, step: int, values: dict[str, float]) -> None:
        """Add a point to each curve, except at the recorded steps that a resumed run repeats."""
        for name, value in values.items():
            points = self.curves.setdefault(name, [])
            if points:
                last_step, _ = points[-1]
                if step <= last_step:
                    continue
            points.append((step, value))

    def save(self, directory: Path) -> None:
        with write_atomically(directory / TRAINING_RECORD_FILE) as temp_path:
            temp_path.write_bytes(json.dumps(asdict(self)).encode())

    @staticmethod
    def exists_in(directory: Path) -> bool:
        return (directory / TRAINING_RECORD_FILE).exists()

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls(**json.loads((directory / TRAINING_RECORD_FILE).read_bytes()))
