"""Run a DVC command in a subprocess."""

import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from pipeline.utils.errors import Interrupted

# The explicit import installs the hooks even if this package is on the path without its .pth file.
DVC_LAUNCHER_SCRIPT = """
import sys
import pipeline.project.dvc_hooks
from dvc.cli import main
sys.exit(main())
"""


def run_dvc(*arguments: str, log_file: Path | None = None) -> int:
    """Run `dvc` with `arguments` and return its exit status. Output goes to `log_file` or stderr.

    If this process is interrupted, it terminates the running stage too, and waits for DVC so that
    the stage has time to end its MLflow run.
    """
    command = [sys.executable, "-c", DVC_LAUNCHER_SCRIPT, *arguments]
    destination = log_file or sys.stderr.fileno()
    with open(destination, "wb", closefd=log_file is not None) as output:
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            return int(process.wait())
        except Interrupted:
            _terminate_dvc_and_stages(process)
            process.wait()
            raise


def _terminate_dvc_and_stages(dvc_process: psutil.Popen) -> None:
    with suppress(psutil.Error):
        for child in dvc_process.children(recursive=True):
            if "pipeline.stages" in child.cmdline():
                child.send_signal(signal.SIGTERM)
        dvc_process.send_signal(signal.SIGTERM)
