"""The heartbeat tag, and the watchdog that terminates the run of a killed process."""

import time
from dataclasses import replace

import pytest

from pipeline.tracking.heartbeat import (
    REMOTE_HEARTBEAT_TIMEOUT_SECONDS,
    Heartbeat,
    create_heartbeat,
)
from tests.scratch_project import Project
from tests.support import wait_until

KILLED_PROCESS_SCRIPT = """
import os, signal
from pipeline.tracking.heartbeat import HEARTBEAT_TAG, create_heartbeat, run_watchdog
from pipeline.tracking.store import open_store

store = open_store()
tags = {HEARTBEAT_TAG: create_heartbeat().format_tag_value()}
store.client.create_run(store.experiment_id, tags=tags)
with run_watchdog():
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_tag_value_has_the_released_format():
    tag_value = "0123456789ab 42 1700000000.25 1700000060.5"
    heartbeat = Heartbeat(
        host_id="0123456789ab", pid=42, process_start_time=1700000000.25, timestamp=1700000060.5
    )
    assert heartbeat.format_tag_value() == tag_value
    assert Heartbeat.parse_tag_value(tag_value) == heartbeat


def test_local_process_is_dead_if_its_pid_was_reused():
    heartbeat = create_heartbeat()
    assert not heartbeat.is_process_dead()
    assert replace(heartbeat, process_start_time=0.0).is_process_dead()


def test_remote_process_is_dead_after_the_timeout():
    heartbeat = replace(create_heartbeat(), host_id="remote")
    assert not heartbeat.is_process_dead()
    expired_timestamp = time.time() - REMOTE_HEARTBEAT_TIMEOUT_SECONDS - 1
    assert replace(heartbeat, timestamp=expired_timestamp).is_process_dead()


@pytest.mark.integration
def test_watchdog_terminates_the_run_of_a_killed_process(tmp_path):
    (tmp_path / "script.py").write_text(KILLED_PROCESS_SCRIPT)
    project = Project(tmp_path)
    project.run_command("python script.py", fails=True)
    wait_until(lambda: [run.info.status for run in project.list_runs()] == ["KILLED"])
