"""Create the MLflow run of a model that `dvc checkout` or `dvc pull` restored.

Those commands run no stage, so nothing else would log the model to this project's store.
"""

import logging

from pipeline.formats.training_record import TrainingRecord
from pipeline.project.paths import (
    EXPORT_METRICS_FILE,
    MODEL_FILE,
    MODEL_FP32_FILE,
    PREDICTIONS_FILE,
    REPORT_FILE,
    TRAINED_DIRECTORY,
)
from pipeline.project.result_upload import is_evaluated, upload_stage_outputs
from pipeline.scoring.model_loader import load_model
from pipeline.tracking.outbox import synchronize_store, upload_results
from pipeline.tracking.run import find_run_id
from pipeline.tracking.store import Store, open_store

logger = logging.getLogger(__name__)

REQUIRED_OUTPUTS = (
    TRAINED_DIRECTORY,
    REPORT_FILE,
    MODEL_FILE,
    MODEL_FP32_FILE,
    PREDICTIONS_FILE,
    EXPORT_METRICS_FILE,
)


def open_synchronized_store() -> Store:
    """Open the store, upload the queued results, and log the workspace's model if it has no run."""
    store = synchronize_store(open_store())
    _recover_workspace_run(store)
    return store


def _recover_workspace_run(store: Store) -> None:
    """Log the workspace's outputs if they are complete and all belong to one unlogged model."""
    if not all(path.exists() for path in REQUIRED_OUTPUTS):
        return
    record = TrainingRecord.load(TRAINED_DIRECTORY)
    if not is_evaluated(record) or find_run_id(store, record.id, include_deleted=True):
        return
    metadata = load_model(MODEL_FILE).metadata
    if metadata.source_run["training_id"] != record.id:
        return
    upload_stage_outputs(record, export_tags={"numbers": metadata.numbers}, upload=upload_results)
    logger.info(f"Created an MLflow run for the model in the workspace: {record.name}")
