"""Manage the directories in .pipeline/checkpoints from which interrupted training resumes."""

import hashlib
import json
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from pipeline.config.project_root import get_state_directory
from pipeline.formats.training_record import TrainingRecord
from pipeline.utils.errors import PipelineError

# The provenance entries that affect the weights. Their order is part of the directory name's hash.
HASHED_PROVENANCE_KEYS = (
    "data_fingerprint",
    "code_fingerprint",
    "start_fingerprint",
    "torch_version",
)
MAX_AGE_SECONDS = 30 * 24 * 3600
LOCK_TIMEOUT_SECONDS = 1


@contextmanager
def open_checkpoint_directory(record: TrainingRecord) -> Iterator[Path]:
    """Lock and yield the checkpoint directory of the training that `record` describes.

    The directory is deleted if the block succeeds, or raises a PipelineError before the first
    checkpoint. Otherwise it remains, so that the training can resume.
    """
    checkpoints_root = get_state_directory("checkpoints")
    _delete_expired_directories(checkpoints_root)
    directory = checkpoints_root / compute_directory_name(record)
    directory.mkdir(exist_ok=True)
    lock = FileLock(directory / "lock")
    try:
        lock.acquire(timeout=LOCK_TIMEOUT_SECONDS)
    except Timeout:  # Another process is running an identical training.
        directory = Path(tempfile.mkdtemp(dir=checkpoints_root))
    should_delete = False
    try:
        yield directory
        should_delete = True
    except PipelineError:
        should_delete = not (directory / "last.ckpt").exists()
        raise
    finally:
        lock.release()
        if should_delete:
            shutil.rmtree(directory, ignore_errors=True)


def compute_directory_name(record: TrainingRecord) -> str:
    """Return a hash of everything that affects the weights, so only an identical run resumes."""
    provenance_values = [record.provenance.get(key) for key in HASHED_PROVENANCE_KEYS]
    hash_input = json.dumps([record.params, record.recipe, provenance_values])
    return hashlib.sha256(hash_input.encode()).hexdigest()[:24]


def _delete_expired_directories(checkpoints_root: Path) -> None:
    for directory in checkpoints_root.glob("*/"):
        if directory.stat().st_mtime < time.time() - MAX_AGE_SECONDS:
            shutil.rmtree(directory, ignore_errors=True)
