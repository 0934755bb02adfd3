"""Detect runs whose process has died, which MLflow would otherwise show as RUNNING forever."""

import hashlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import psutil
from mlflow.entities import Run

from pipeline.config.project_root import get_project_root
from pipeline.tracking.store import Store, tracking_warnings

HEARTBEAT_TAG = "mlflow.pipeline.process"  # The UI hides tags that start with "mlflow.".
REMOTE_HEARTBEAT_TIMEOUT_SECONDS = 900
START_TIME_TOLERANCE_SECONDS = 2

# The watchdog blocks until its stdin closes. Empty input means that the parent was killed. Only
# then does it import MLflow, which is why this is a script and not a `python -m` entry point.
WATCHDOG_SCRIPT = """
import sys, time
if not sys.stdin.read():
    time.sleep(0.2)  # Let the parent process finish exiting.
    from pipeline.tracking.heartbeat import terminate_dead_runs
    from pipeline.tracking.store import open_store
    terminate_dead_runs(open_store())
"""


@dataclass(frozen=True)
class Heartbeat:
    """The schema of HEARTBEAT_TAG, whose value is these fields in order, separated by spaces."""

    host_id: str
    pid: int
    process_start_time: float  # Unix time. It distinguishes processes that reuse a pid.
    timestamp: float  # Unix time.

    @classmethod
    def parse_tag_value(cls, value: str) -> Self:
        host_id, pid, process_start_time, timestamp = value.split()
        return cls(host_id, int(pid), float(process_start_time), float(timestamp))

    def format_tag_value(self) -> str:
        return f"{self.host_id} {self.pid} {self.process_start_time} {self.timestamp}"

    def is_process_dead(self) -> bool:
        """Check the process table on this host, or the heartbeat's age for another host."""
        if self.host_id != _get_host_id():
            return time.time() > self.timestamp + REMOTE_HEARTBEAT_TIMEOUT_SECONDS
        try:
            process = psutil.Process(self.pid)
            start_time_difference = abs(process.create_time() - self.process_start_time)
            is_pid_reused = start_time_difference > START_TIME_TOLERANCE_SECONDS
            return bool(is_pid_reused or process.status() == psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return True


def create_heartbeat() -> Heartbeat:
    """Return a heartbeat for this process at the current time."""
    return Heartbeat(
        host_id=_get_host_id(),
        pid=os.getpid(),
        process_start_time=psutil.Process().create_time(),
        timestamp=time.time(),
    )


def terminate_dead_runs(store: Store) -> None:
    """Set the status of every RUNNING run whose process has died to KILLED."""
    with tracking_warnings(store.uri, "The run of a killed process may still show as RUNNING."):
        for run in store.client.search_runs([store.experiment_id], "status = 'RUNNING'"):
            # Read the run again: it may have finished or been resumed since the search.
            if _is_run_dead(run) and _is_run_dead(store.client.get_run(run.info.run_id)):
                store.client.set_terminated(run.info.run_id, "KILLED")


@contextmanager
def run_watchdog() -> Iterator[None]:
    """Run a subprocess that terminates this process's run if it is killed inside the block."""
    watchdog = subprocess.Popen(
        [sys.executable, "-c", WATCHDOG_SCRIPT],
        cwd=get_project_root(),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield
    finally:
        watchdog.communicate(b"exit")  # Any non-empty input signals a clean exit.


def _is_run_dead(run: Run) -> bool:
    tag_value = run.data.tags.get(HEARTBEAT_TAG)
    if run.info.status != "RUNNING" or not tag_value:
        return False
    return Heartbeat.parse_tag_value(tag_value).is_process_dead()


def _get_host_id() -> str:
    return hashlib.sha256(socket.gethostname().encode()).hexdigest()[:12]
