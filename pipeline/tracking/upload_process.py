"""Upload a stage's results from a subprocess, which imports MLflow while the stage is running."""

import pickle
import subprocess
import sys
from functools import cache
from importlib import import_module

from pipeline.utils.errors import PipelineError
from pipeline.utils.log import configure_logging
from pipeline.utils.process import handle_exit, optimize_imports


@cache
def start_upload_process() -> subprocess.Popen[bytes]:
    """Return the subprocess that waits for one payload on stdin, starting it if necessary.

    If the stage exits without sending a payload, the pipe closes and the subprocess exits too.
    """
    command = [sys.executable, "-m", "pipeline.tracking.upload_process"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def upload_in_subprocess(*arguments: object) -> None:
    """Call `outbox.upload_results(*arguments)` in the subprocess, and wait for it to exit."""
    process = start_upload_process()
    start_upload_process.cache_clear()
    process.communicate(pickle.dumps(arguments))
    if process.returncode:
        raise PipelineError(
            "The results could be neither uploaded to MLflow nor queued in .pipeline/outbox: "
            f"the upload process exited with status {process.returncode}."
        )


def _upload_from_stdin() -> None:
    with optimize_imports():
        from pipeline.tracking.outbox import upload_results

        # MLflow would import this slow module on first use, while the stage is waiting.
        import_module("mlflow.store.tracking.sqlalchemy_store")
    if payload := sys.stdin.buffer.read():
        upload_results(*pickle.loads(payload))


if __name__ == "__main__":
    configure_logging()
    with handle_exit():
        _upload_from_stdin()
