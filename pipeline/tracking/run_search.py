"""Find MLflow runs by name, ID or dataset, and download their exported artifacts."""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from mlflow.entities import Run, ViewType

from pipeline.tracking.provenance import get_experiment_tag
from pipeline.tracking.run import EXPORT_COMPLETE_METRIC
from pipeline.tracking.store import Store, tracking_errors
from pipeline.utils.errors import PipelineError

MODEL_ARTIFACT = "model.onnx"
PREDICTIONS_ARTIFACT = "answers.json"  # The model's predictions on the held-out splits.
RUN_NAME_TAG = "mlflow.runName"
TRAINED_RUNS_FILTER = "metrics.train_seconds >= 0"
NEWEST_FIRST = "start_time DESC"
MAX_NAME_MATCHES = 10
MAX_PAGE_SIZE = 1000
SHORT_RUN_ID_LENGTH = 7
# MLflow's filter syntax has no escape sequences, so a string literal cannot hold these characters.
UNQUOTABLE_PATTERN = re.compile(r"""['"\\]""")


def search_runs(
    store: Store,
    query: str,
    max_results: int = 1,
    sort_order: str = NEWEST_FIRST,
    predicate: Callable[[Run], bool] | None = None,
) -> list[Run]:
    """Return the active runs that match `query` and `predicate`, which is applied on the client.

    Ties in `sort_order` go to the newest run.
    """
    runs = _iterate_runs(store, query, sort_order, min(max_results, MAX_PAGE_SIZE))
    return list(islice(filter(predicate, runs), max_results))


def get_dataset_name(run: Run) -> str:
    """Return the name of the run's dataset, or "" for a run that another program logged."""
    return str(run.data.params.get("data.name", ""))


def find_newest_run(store: Store, excluded_datasets: list[str]) -> Run | None:
    """Return the newest trained run whose dataset is not in `excluded_datasets`."""
    excluded_names = ["", *excluded_datasets]
    exclusions = [
        f"params.`data.name` != '{name}'"
        for name in excluded_names
        if not UNQUOTABLE_PATTERN.search(name)
    ]
    query = " AND ".join([TRAINED_RUNS_FILTER, *exclusions])
    runs = search_runs(
        store, query, predicate=lambda run: get_dataset_name(run) not in excluded_names
    )
    return runs[0] if runs else None


def find_best_runs(store: Store, dataset_name: str, max_results: int) -> list[Run]:
    """Return the dataset's trained runs in descending order of validation accuracy."""
    return search_runs(
        store,
        f"{TRAINED_RUNS_FILTER} AND {_format_like_filter('params.`data.name`', dataset_name)}",
        max_results,
        sort_order="metrics.val_accuracy DESC",
        predicate=lambda run: get_dataset_name(run) == dataset_name,
    )


def find_experiment_runs(store: Store, name: str) -> list[Run]:
    """Return the runs named `name` or, if there are none, those of that DVC experiment."""
    named_runs = _find_runs_by_tag(store, RUN_NAME_TAG, name)
    return named_runs or _find_runs_by_tag(store, get_experiment_tag(name), name)


def find_run_by_name(store: Store, name: str) -> Run:
    """Return the one run that `name` identifies, preferring finished runs.

    `name` is a run name, a DVC experiment name, or a prefix of a run ID or training ID. A default
    run name ends with such a prefix of its training ID.
    """
    runs = find_experiment_runs(store, name) or _find_runs_by_id_prefix(store, name)
    if not runs:
        raise PipelineError(f"There is no run named {name}. Use `pipeline runs` to list the runs.")
    finished_runs = [run for run in runs if run.info.status == "FINISHED"]
    candidates = finished_runs or runs
    if len(candidates) > 1:
        run_ids = ", ".join(get_short_run_id(run) for run in candidates)
        raise PipelineError(f"Several runs match {name}. Specify one of their IDs: {run_ids}.")
    return candidates[0]


def get_short_run_id(run: Run) -> str:
    return str(run.info.run_id[:SHORT_RUN_ID_LENGTH])


@contextmanager
def download_exported_files(store: Store, run: Run, *artifact_names: str) -> Iterator[list[Path]]:
    """Yield temporary copies of artifacts that the export stage logged to `run`."""
    if EXPORT_COMPLETE_METRIC not in run.data.metrics:
        raise PipelineError(
            f"The run {run.info.run_name} has no exported model: its export stage has not "
            "finished, or its upload is still queued in .pipeline/outbox."
        )
    with tempfile.TemporaryDirectory() as temp_directory:
        with tracking_errors(store.uri):
            paths = [
                store.client.download_artifacts(run.info.run_id, name, temp_directory)
                for name in artifact_names
            ]
        yield [Path(path) for path in paths]


def _iterate_runs(store: Store, query: str, sort_order: str, page_size: int) -> Iterator[Run]:
    """Yield the matching runs, fetching pages of growing size as they are consumed."""
    order_by = list(dict.fromkeys([sort_order, NEWEST_FIRST]))
    page_token = None
    while True:
        with tracking_errors(store.uri):
            page = store.client.search_runs(
                [store.experiment_id], query, ViewType.ACTIVE_ONLY, page_size, order_by, page_token
            )
        yield from page
        if not page.token:
            return
        page_token = page.token
        page_size = min(2 * page_size, MAX_PAGE_SIZE)


def _find_runs_by_tag(store: Store, key: str, value: str) -> list[Run]:
    query = _format_like_filter(f"tags.`{key}`", value)
    return search_runs(
        store, query, MAX_NAME_MATCHES, predicate=lambda run: run.data.tags[key] == value
    )


def _find_runs_by_id_prefix(store: Store, prefix: str) -> list[Run]:
    if not re.fullmatch("[0-9a-f]{6,32}", prefix):
        return []
    for key in ("run_id", "tags.training_id"):
        if runs := search_runs(store, f"{key} LIKE '{prefix}%'", MAX_NAME_MATCHES):
            return runs
    return []


def _format_like_filter(field: str, value: str) -> str:
    """Return a filter that matches `value` and possibly others, which the caller must discard."""
    return f"{field} LIKE '{UNQUOTABLE_PATTERN.sub('_', value)}'"
