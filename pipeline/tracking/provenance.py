"""Identify the Git commit, the DVC experiment and the source code that produced a model."""

import hashlib
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

CODE_PATHS = ("pipeline", "networks", "recipes", "datasets", "dvc.yaml")


def get_git_state() -> dict[str, str]:
    """Return tags for the HEAD commit and for whether CODE_PATHS have uncommitted changes.

    The result is empty outside a Git repository.
    """
    try:
        commit = _run_git("rev-parse", "HEAD")
        changes = _run_git("status", "--porcelain", "--", *CODE_PATHS)
    except (OSError, subprocess.CalledProcessError):
        return {}
    return {"git_commit": commit, "git_uncommitted_code": "yes" if changes else "no"}


def get_dvc_experiment_name() -> str | None:
    """Return the name of the DVC experiment that this process runs in, if any."""
    return os.environ.get("DVC_EXP_NAME")


def get_experiment_tag(experiment_name: str) -> str:
    """Return the key of the run tag that links a run to a DVC experiment.

    Each experiment has a separate key, because DVC's run cache can give several experiments the
    same model, and therefore the same run.
    """
    digest = hashlib.sha256(os.fsencode(experiment_name)).hexdigest()
    return f"mlflow.pipeline.experiment.{digest[:12]}"


def compute_code_fingerprint(files: Iterable[Path]) -> str:
    """Return a hash of the contents of `files` that does not depend on their paths or order."""
    digests = sorted(hashlib.sha256(file.read_bytes()).digest() for file in files)
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _run_git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", *arguments]
    output = subprocess.check_output(command, stderr=subprocess.DEVNULL)
    return output.decode(errors="replace").strip()
