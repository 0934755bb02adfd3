"""Upload results to MLflow, and queue in .pipeline/outbox those that the store does not accept."""

import json
import logging
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Self

from filelock import BaseFileLock, Timeout

from pipeline.config.project_root import get_state_directory
from pipeline.formats.training_record import TrainingRecord
from pipeline.tracking.heartbeat import terminate_dead_runs
from pipeline.tracking.locks import get_project_lock
from pipeline.tracking.run import EXPORT_COMPLETE_METRIC, TrainingRun
from pipeline.tracking.store import Store, TrackingError, open_store
from pipeline.utils.files import write_directory_atomically

logger = logging.getLogger(__name__)

# After failed uploads have taken this long, a command leaves the other entries to the next one.
FAILED_UPLOADS_TIMEOUT_SECONDS = 10
METADATA_FILENAME = "facts.json"
ARTIFACTS_SUBDIRECTORY = "files"


@dataclass(frozen=True)
class OutboxEntry:
    """The results for one training run. A queued entry is a directory with this layout:

    training.json   `record`
    facts.json      the JSON array [`metrics`, `tags`]
    files/          a copy of each of `artifact_files`
    """

    record: TrainingRecord
    metrics: Mapping[str, float]
    tags: Mapping[str, str]
    artifact_files: Sequence[Path]

    def save_to_directory(self, directory: Path) -> None:
        self.record.save(directory)
        (directory / METADATA_FILENAME).write_text(json.dumps([self.metrics, self.tags]))
        (directory / ARTIFACTS_SUBDIRECTORY).mkdir()
        for path in self.artifact_files:
            shutil.copy(path, directory / ARTIFACTS_SUBDIRECTORY)

    @classmethod
    def load_from_directory(cls, directory: Path) -> Self:
        metrics, tags = json.loads((directory / METADATA_FILENAME).read_bytes())
        return cls(
            record=TrainingRecord.load(directory),
            metrics=metrics,
            tags=tags,
            artifact_files=list((directory / ARTIFACTS_SUBDIRECTORY).iterdir()),
        )


def synchronize_store(store: Store) -> Store:
    """Upload the queued entries, terminate dead runs and return `store`. Failures are warnings."""
    remaining_seconds: float = FAILED_UPLOADS_TIMEOUT_SECONDS
    for training_id in _list_queued_training_ids():
        start_time = time.monotonic()
        # If the lock is held, another process is uploading this run's entries.
        with suppress(Timeout), _get_run_lock(training_id).acquire(blocking=False):
            if not _upload_queued_entries(store, training_id):
                remaining_seconds -= time.monotonic() - start_time
        if remaining_seconds <= 0:
            break
    terminate_dead_runs(store)
    return store


def upload_results(
    record: TrainingRecord,
    metrics: Mapping[str, float],
    tags: Mapping[str, str],
    artifact_files: Sequence[Path],
) -> None:
    """Log the results to the run of `record`. If the store fails, queue them and warn."""
    new_entry = OutboxEntry(record, metrics, tags, artifact_files)
    with _get_run_lock(record.id):
        # An older entry must not be uploaded later, because it would overwrite these results.
        queued_entries = _load_queued_entries(record.id)
        entry = reduce(_merge_entries, [*queued_entries.values(), new_entry])
        try:
            store = open_store()
            _upload_entry(store, entry)
        except TrackingError as error:
            store = None
            _warn_about_failed_upload(error, record, _enqueue_entry(entry))
        for directory in queued_entries:
            shutil.rmtree(directory)
    if store:
        synchronize_store(store)


def _get_run_lock(training_id: str) -> BaseFileLock:
    """Return the lock that stops concurrent uploads from each creating a run for one model."""
    return get_project_lock(f"run-{training_id}")


def _list_queued_training_ids() -> list[str]:
    """Return the IDs, least recently attempted first, so that failing entries starve no others."""
    attempt_times = {}
    for directory in get_state_directory("outbox").glob("[0-9]*-*"):
        _, _, training_id = directory.name.partition("-")
        with suppress(FileNotFoundError):  # Another process has just uploaded the entry.
            attempt_times[training_id] = directory.stat().st_mtime_ns
    return sorted(attempt_times, key=attempt_times.__getitem__)


def _load_queued_entries(training_id: str) -> dict[Path, OutboxEntry]:
    """Return the run's readable entries by directory, oldest first."""
    entries = {}
    for directory in sorted(get_state_directory("outbox").glob(f"[0-9]*-{training_id}")):
        try:
            entries[directory] = OutboxEntry.load_from_directory(directory)
        except (OSError, ValueError, TypeError) as error:
            logger.warning(f"Skipped the unreadable entry {directory}: {error}. Delete it.")
    return entries


def _merge_entries(older: OutboxEntry, newer: OutboxEntry) -> OutboxEntry:
    files_by_name = {path.name: path for path in (*older.artifact_files, *newer.artifact_files)}
    return OutboxEntry(
        record=newer.record,
        metrics={**older.metrics, **newer.metrics},
        tags={**older.tags, **newer.tags},
        artifact_files=list(files_by_name.values()),
    )


def _upload_queued_entries(store: Store, training_id: str) -> bool:
    """Upload and delete the run's entries. If the store fails, keep them, warn and return False."""
    queued_entries = _load_queued_entries(training_id)
    if not queued_entries:
        return True
    entry = reduce(_merge_entries, queued_entries.values())
    try:
        _upload_entry(store, entry)
    except TrackingError as error:
        for directory in queued_entries:
            os.utime(directory)
        _warn_about_failed_upload(error, entry.record, *queued_entries)
        return False
    for directory in queued_entries:
        shutil.rmtree(directory)
    return True


def _enqueue_entry(entry: OutboxEntry) -> Path:
    entry_directory = get_state_directory("outbox") / f"{time.time_ns()}-{entry.record.id}"
    with write_directory_atomically(entry_directory) as temp_directory:
        entry.save_to_directory(temp_directory)
    return entry_directory


def _upload_entry(store: Store, entry: OutboxEntry) -> None:
    run = TrainingRun(store, entry.record)
    run.finalize_training()
    run.set_tags(entry.tags)
    # With its metrics, a run can be ranked even if the artifact server rejects a file.
    metrics = {key: value for key, value in entry.metrics.items() if key != EXPORT_COMPLETE_METRIC}
    run.log_metrics(metrics)
    run.log_recipe()
    run.log_artifacts(entry.artifact_files)
    if EXPORT_COMPLETE_METRIC in entry.metrics:
        run.log_metrics(entry.metrics)


def _warn_about_failed_upload(
    error: TrackingError, record: TrainingRecord, *entry_directories: Path
) -> None:
    logger.warning(
        f"{error}\nNothing is lost: the results of {record.name} are queued in "
        f"{' and '.join(map(str, entry_directories))}. Later stages and `pipeline runs` retry "
        "the upload, until it succeeds or you delete the entry."
    )
