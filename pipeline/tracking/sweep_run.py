"""The MLflow parent run of a sweep, under which the UI groups the runs of its trials."""

from types import TracebackType
from typing import Self

from mlflow.entities import Param

from pipeline.tracking.heartbeat import HEARTBEAT_TAG, create_heartbeat
from pipeline.tracking.outbox import synchronize_store
from pipeline.tracking.run import get_termination_status
from pipeline.tracking.run_search import find_experiment_runs, search_runs
from pipeline.tracking.store import DESCRIPTION_TAG, Store, tracking_errors, tracking_warnings


class SweepRun:
    """A context manager that keeps the parent run RUNNING. A resumed sweep reuses its run."""

    def __init__(self, store: Store, sweep_name: str, search_space: dict[str, str]) -> None:
        self.store = store
        self.client = store.client
        with tracking_errors(store.uri):
            self.run_id = self._get_or_create_run(sweep_name)
            params = [Param(key, value) for key, value in search_space.items()]
            self.client.log_batch(self.run_id, params=params)

    def __enter__(self) -> Self:
        with tracking_errors(self.store.uri):
            self._send_heartbeat()
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with tracking_warnings(self.store.uri, "The status of the sweep's run was not updated."):
            self.client.set_terminated(self.run_id, get_termination_status(error))

    def attach_trial(self, experiment_name: str, trial_number: int) -> float | None:
        """Make a DVC experiment's runs children of this run, and return its validation accuracy.

        The accuracy is that of the newest run that has one, or None if no run does.
        """
        val_accuracy = None
        with tracking_errors(self.store.uri):
            self._send_heartbeat()
            synchronize_store(self.store)
            for run in reversed(find_experiment_runs(self.store, experiment_name)):
                self.client.set_tag(run.info.run_id, "mlflow.parentRunId", self.run_id)
                val_accuracy = run.data.metrics.get("val_accuracy", val_accuracy)
            if val_accuracy is not None:
                self.client.log_metric(
                    self.run_id, "trial_val_accuracy", val_accuracy, step=trial_number
                )
        return val_accuracy

    def _get_or_create_run(self, sweep_name: str) -> str:
        if existing_runs := search_runs(self.store, f"tags.sweep = '{sweep_name}'"):
            return str(existing_runs[0].info.run_id)
        description = "A hyperparameter sweep. Each child run is one trial."
        tags = {"sweep": sweep_name, DESCRIPTION_TAG: description}
        run = self.client.create_run(self.store.experiment_id, tags=tags, run_name=sweep_name)
        return str(run.info.run_id)

    def _send_heartbeat(self) -> None:
        self.client.set_tag(self.run_id, HEARTBEAT_TAG, create_heartbeat().format_tag_value())
        self.client.update_run(self.run_id, "RUNNING")
