"""Upload the outputs of the evaluate and export stages to the model's MLflow run."""

import filecmp
import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path

from pipeline.formats.calibration import Calibration
from pipeline.formats.predictions import load_predictions
from pipeline.formats.training_record import TrainingRecord
from pipeline.project.paths import (
    CALIBRATION_FILE,
    EVALUATION_DIRECTORY,
    EVALUATION_METRICS_FILE,
    EXPORT_METRICS_FILE,
    MODEL_FILE,
    MODEL_FP32_FILE,
    PREDICTIONS_FILE,
    REPORT_FILE,
)
from pipeline.tracking.provenance import get_dvc_experiment_name, get_experiment_tag
from pipeline.tracking.upload_process import upload_in_subprocess


def is_evaluated(record: TrainingRecord) -> bool:
    """Return whether the evaluation in the workspace belongs to the model of `record`.

    Running stages individually can leave another model's evaluation in the workspace.
    """
    if not CALIBRATION_FILE.exists():
        return False
    return Calibration.load(CALIBRATION_FILE).training_id == record.id


def upload_stage_outputs(
    record: TrainingRecord,
    export_tags: Mapping[str, str] | None = None,
    upload: Callable[..., None] = upload_in_subprocess,
) -> None:
    """Upload the evaluation outputs and, if `export_tags` is not None, the export outputs.

    The export stage uploads the evaluation again, because DVC may have restored it from the run
    cache without running the evaluate stage.
    """
    metrics = json.loads(EVALUATION_METRICS_FILE.read_bytes())
    tags: dict[str, str] = {}
    artifact_files = _list_evaluation_files()
    if export_tags is not None:
        metrics |= json.loads(EXPORT_METRICS_FILE.read_bytes())
        tags.update(export_tags, validation_fingerprint=_compute_validation_fingerprint())
        artifact_files += _list_export_files()
    if experiment_name := get_dvc_experiment_name():
        tags[get_experiment_tag(experiment_name)] = experiment_name
    upload(record, metrics, tags, artifact_files)


def _compute_validation_fingerprint() -> str:
    """Return a hash of the IDs of the validation images that the exported model was measured on."""
    image_ids = sorted(load_predictions(PREDICTIONS_FILE.read_bytes())["val"])
    return hashlib.sha256(" ".join(image_ids).encode()).hexdigest()


def _list_evaluation_files() -> list[Path]:
    paths = sorted(EVALUATION_DIRECTORY.iterdir())
    return [REPORT_FILE, *(path for path in paths if path != EVALUATION_METRICS_FILE)]


def _list_export_files() -> list[Path]:
    files = [MODEL_FILE, PREDICTIONS_FILE]
    if not filecmp.cmp(MODEL_FILE, MODEL_FP32_FILE, shallow=False):
        files.append(MODEL_FP32_FILE)
    return files
