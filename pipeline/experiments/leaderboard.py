"""Format the output of `pipeline runs`: each dataset's runs, ranked by validation accuracy."""

from collections.abc import Iterator
from typing import NamedTuple

from mlflow.entities import Run

from pipeline.rendering.text_table import format_table
from pipeline.tracking.registry import list_champion_run_ids
from pipeline.tracking.run_search import (
    find_best_runs,
    find_newest_run,
    get_dataset_name,
    get_short_run_id,
)
from pipeline.tracking.store import Store


class MetricColumn(NamedTuple):
    header: str
    metric_key: str
    format_spec: str


METRIC_COLUMNS = (
    MetricColumn("validation", "val_accuracy", ".2%"),
    MetricColumn("seconds", "train_seconds", ",.1f"),
    MetricColumn("MB", "model_megabytes", ".1f"),
    MetricColumn("images/s", "images_per_second", ",.0f"),
)
COLUMN_ALIGNMENTS = "><<>>>>"  # The rank, the run name, the run ID and METRIC_COLUMNS.
MAX_DATASETS = 10
VALIDATION_FINGERPRINT_TAG = "validation_fingerprint"  # See project/publish.py.


def format_leaderboard(store: Store, max_runs_per_dataset: int) -> Iterator[str]:
    """Yield one table per dataset, starting with the most recently trained dataset."""
    dataset_names: list[str] = []
    champion_run_ids = list_champion_run_ids(store)
    while newest_run := find_newest_run(store, excluded_datasets=dataset_names):
        if len(dataset_names) == MAX_DATASETS:
            yield (
                f"Only the {MAX_DATASETS} most recently trained datasets are listed. "
                "`pipeline ui` shows the runs of all datasets.\n"
            )
            return
        dataset_name = get_dataset_name(newest_run)
        dataset_names.append(dataset_name)
        runs = find_best_runs(store, dataset_name, max_runs_per_dataset)
        yield f"{dataset_name}\n{_format_runs_table(runs, champion_run_ids)}"
    if not dataset_names:
        yield "There are no finished runs yet. Run `dvc repro` to train a model."


def _format_runs_table(runs: list[Run], champion_run_ids: set[str]) -> str:
    param_keys = _find_varying_params(runs)
    validation_fingerprints = _list_validation_fingerprints(runs)
    metric_headers = [column.header for column in METRIC_COLUMNS]
    param_headers = [key.split(".")[-1] for key in param_keys]
    rows = [["", "run", "id", *metric_headers, *param_headers, ""]]
    for rank, run in enumerate(runs, start=1):
        rows.append(
            [
                str(rank),
                run.info.run_name,
                get_short_run_id(run),
                *(_format_metric(run, column) for column in METRIC_COLUMNS),
                *(run.data.params.get(key, "-") for key in param_keys),
                _format_annotations(run, champion_run_ids, validation_fingerprints),
            ]
        )
    return format_table(rows, COLUMN_ALIGNMENTS)


def _find_varying_params(runs: list[Run]) -> list[str]:
    keys = sorted({key for run in runs for key in run.data.params})
    return [key for key in keys if len({run.data.params.get(key) for run in runs}) > 1]


def _list_validation_fingerprints(runs: list[Run]) -> list[str]:
    """Return the distinct fingerprints of the validation splits, in order of first appearance."""
    fingerprints = (run.data.tags.get(VALIDATION_FINGERPRINT_TAG) for run in runs)
    return list(dict.fromkeys(fingerprint for fingerprint in fingerprints if fingerprint))


def _format_metric(run: Run, column: MetricColumn) -> str:
    if column.metric_key not in run.data.metrics:
        return "-"
    return format(run.data.metrics[column.metric_key], column.format_spec)


def _format_annotations(
    run: Run, champion_run_ids: set[str], validation_fingerprints: list[str]
) -> str:
    """Label a champion, and a run whose validation split differs from that of the best run."""
    annotations = []
    if run.info.run_id in champion_run_ids:
        annotations.append("champion")
    if VALIDATION_FINGERPRINT_TAG in run.data.tags:
        split_index = validation_fingerprints.index(run.data.tags[VALIDATION_FINGERPRINT_TAG])
        if split_index > 0:
            annotations.append(f"different validation split ({split_index + 1})")
    return ", ".join(annotations)
