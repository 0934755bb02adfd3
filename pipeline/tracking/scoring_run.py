"""Log a scoring job as an MLflow run."""

import time
from collections.abc import Mapping

from mlflow.entities import Metric, Param

from pipeline.tracking.store import Store, convert_to_milliseconds, tracking_warnings


def log_scoring_job(
    store: Store,
    params: Mapping[str, object],
    metrics: Mapping[str, float],
    tags: dict[str, str],
    elapsed_seconds: float,
    error_message: str,
) -> None:
    """Create a run for a job that has just ended. An empty `error_message` means success."""
    end_time = convert_to_milliseconds(time.time())
    start_time = end_time - convert_to_milliseconds(elapsed_seconds)
    all_metrics = {**metrics, "seconds": elapsed_seconds}
    run_name = f"score {params['input']}"
    with tracking_warnings(store.uri, "The job was not fully logged. Its rows are not affected."):
        run = store.client.create_run(store.experiment_id, start_time, tags, run_name)
        store.client.log_batch(
            run.info.run_id,
            metrics=[Metric(key, value, end_time, step=0) for key, value in all_metrics.items()],
            params=[Param(key, str(value)) for key, value in params.items()],
        )
        store.client.set_terminated(run.info.run_id, "FAILED" if error_message else "FINISHED")
