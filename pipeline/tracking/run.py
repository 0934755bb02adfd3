"""Log each trained model to one MLflow run. Logging is idempotent, so uploads can be retried."""

import json
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag, ViewType
from mlflow.exceptions import MlflowException

from pipeline.formats.training_record import TrainingRecord
from pipeline.tracking.heartbeat import HEARTBEAT_TAG, create_heartbeat, run_watchdog
from pipeline.tracking.store import (
    DESCRIPTION_TAG,
    Store,
    TrackingError,
    convert_to_milliseconds,
    tracking_errors,
    tracking_warnings,
)
from pipeline.utils.errors import Interrupted

# MLflow cannot create a run with a specified ID, so this tag links a model to its run.
TRAINING_ID_TAG = "training_id"
# This metric is logged after the artifacts, so a run that has it also has its exported files.
EXPORT_COMPLETE_METRIC = "onnx_test_accuracy"
UPLOAD_INTERVAL_SECONDS = 5
DEFERRED_UPLOAD_MESSAGE = "Nothing is lost: a later stage completes the run."


def find_run_id(store: Store, training_id: str, include_deleted: bool = False) -> str | None:
    view_type = ViewType.ALL if include_deleted else ViewType.ACTIVE_ONLY
    query = f"tags.{TRAINING_ID_TAG} = '{training_id}'"
    with tracking_errors(store.uri):
        runs = store.client.search_runs([store.experiment_id], query, view_type, max_results=1)
    return str(runs[0].info.run_id) if runs else None


def get_termination_status(error: BaseException | None) -> str:
    """Return the MLflow status of a run that ended with `error`, which is None on success."""
    if error is None:
        return "FINISHED"
    if isinstance(error, Interrupted):
        return "KILLED"
    return "FAILED"


class TrainingRun:
    """The MLflow run of a training record. The constructor creates it if it does not exist."""

    def __init__(self, store: Store, record: TrainingRecord) -> None:
        self.store = store
        self.client = store.client
        self.record = record
        if existing_run_id := find_run_id(store, record.id):
            self.run_id = existing_run_id
        else:
            with tracking_errors(store.uri):
                self.run_id = self._create_run()

    @contextmanager
    def track_training(self) -> Iterator[None]:
        """Upload the learning curves while the block runs, and terminate the run when it exits.

        A tracking error is only a warning, so it can neither stop the training nor lose the model.
        """
        with tracking_warnings(self.store.uri, DEFERRED_UPLOAD_MESSAGE):
            self.set_tags(_create_heartbeat_tags())
            # A resumed run was terminated before, possibly under another experiment's name.
            self.client.update_run(self.run_id, "RUNNING", self.record.name)
            self._log_metadata()
            self.log_recipe()
        stop_event = threading.Event()
        uploader = threading.Thread(target=self._upload_progress, args=(stop_event,), daemon=True)
        status = "FINISHED"
        with run_watchdog():
            uploader.start()
            try:
                yield
            except BaseException as error:
                status = get_termination_status(error)
                raise
            finally:
                stop_event.set()
                uploader.join(timeout=UPLOAD_INTERVAL_SECONDS)
                with tracking_warnings(self.store.uri, DEFERRED_UPLOAD_MESSAGE):
                    self.finalize_training(status)

    def finalize_training(self, status: str = "FINISHED") -> None:
        """Log the record's curves and metadata and set `status`, unless the run has it already."""
        record = self.record
        with tracking_errors(self.store.uri):
            if self.client.get_run(self.run_id).info.status == status:
                return
            self._log_curves()
            self._log_metadata()
            end_time = None
            if record.train_seconds:
                self.log_metrics({"train_seconds": record.train_seconds})
                end_time = convert_to_milliseconds(record.started + record.train_seconds)
            self.client.set_terminated(self.run_id, status, end_time)

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        """Log, at step 0, each metric whose value differs from the value that the run has."""
        with tracking_errors(self.store.uri):
            logged_metrics = self.client.get_run(self.run_id).data.metrics
            timestamp = convert_to_milliseconds(time.time())
            changed_metrics = [
                Metric(key, value, timestamp, step=0)
                for key, value in metrics.items()
                if logged_metrics.get(key) != value
            ]
            self.client.log_batch(self.run_id, changed_metrics)

    def log_recipe(self) -> None:
        with tracking_errors(self.store.uri):
            self.client.log_dict(self.run_id, self.record.recipe, "recipe.yaml")

    def log_artifacts(self, files: Iterable[Path]) -> None:
        with tracking_errors(self.store.uri):
            for path in files:
                self.client.log_artifact(self.run_id, str(path))

    def set_tags(self, tags: Mapping[str, str]) -> None:
        run_tags = [RunTag(key, value) for key, value in tags.items()]
        with tracking_errors(self.store.uri):
            self.client.log_batch(self.run_id, tags=run_tags)

    def _upload_progress(self, stop_event: threading.Event) -> None:
        """Upload new curve points and a heartbeat periodically, so that the UI shows them live.

        This runs in a background thread, so that a slow server cannot delay a training step.
        """
        while not stop_event.wait(UPLOAD_INTERVAL_SECONDS):
            with suppress(TrackingError), tracking_errors(self.store.uri):
                self._log_curves()
                self.set_tags(_create_heartbeat_tags())

    def _create_run(self) -> str:
        run = self.client.create_run(
            self.store.experiment_id,
            start_time=convert_to_milliseconds(self.record.started),
            tags={TRAINING_ID_TAG: self.record.id} | _create_heartbeat_tags(),
            run_name=self.record.name,
        )
        return str(run.info.run_id)

    def _log_metadata(self) -> None:
        """Log the record's parameters, tags and dataset."""
        params = [Param(key, value) for key, value in self.record.params.items()]
        tags = [RunTag(key, value) for key, value in _build_run_tags(self.record).items()]
        self.client.log_batch(self.run_id, params=params, tags=tags)
        dataset_inputs = [_build_dataset_input(self.record)]
        try:
            self.client.log_inputs(self.run_id, dataset_inputs)
        except MlflowException:
            # MLflow's get-or-create of the dataset fails if another run inserts it concurrently.
            # The second attempt finds that row.
            self.client.log_inputs(self.run_id, dataset_inputs)

    def _log_curves(self) -> None:
        """Log the curve points that the run does not have yet."""
        # Iterate over copies, because the training thread appends to the curves concurrently.
        for key, points in list(self.record.curves.items()):
            history = self.client.get_metric_history(self.run_id, key)
            logged_steps = {metric.step for metric in history}
            timestamp = convert_to_milliseconds(time.time())
            new_metrics = [
                Metric(key, value, timestamp, step)
                for step, value in list(points)
                if step not in logged_steps
            ]
            self.client.log_batch(self.run_id, new_metrics)


def _create_heartbeat_tags() -> dict[str, str]:
    return {HEARTBEAT_TAG: create_heartbeat().format_tag_value()}


def _build_run_tags(record: TrainingRecord) -> dict[str, str]:
    recipe_name = record.params["train.recipe"]
    dataset_name = record.params["data.name"]
    split_sizes = record.provenance["data_splits"]
    description = record.recipe.get("description", "")
    tags = record.provenance | {
        "mlflow.source.name": "dvc.yaml",
        "mlflow.source.type": "LOCAL",
        DESCRIPTION_TAG: f"{recipe_name} on {dataset_name} ({split_sizes} images). {description}",
    }
    if "git_commit" in record.provenance:
        tags["mlflow.source.git.commit"] = record.provenance["git_commit"]
    return tags


def _build_dataset_input(record: TrainingRecord) -> DatasetInput:
    dataset_name = record.params["data.name"]
    dataset = Dataset(
        name=dataset_name,
        digest=record.provenance["data_fingerprint"][:16],
        source_type="local",
        source=json.dumps({"uri": record.settings.get("data.source", dataset_name)}),
        profile=json.dumps({"images": record.provenance["data_splits"]}),
    )
    return DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])
