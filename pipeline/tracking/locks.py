"""Locks that serialize a project's processes where MLflow has no atomic get-or-create call."""

from filelock import BaseFileLock, FileLock

from pipeline.config.project_root import get_state_directory


def get_project_lock(name: str) -> BaseFileLock:
    """Return the lock `name`, which the project's queued and temporary experiments share."""
    return FileLock(get_state_directory("locks") / f"{name}.lock")
