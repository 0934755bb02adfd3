import os
import sys

import pytest
from filelock import FileLock

from .helpers import RELEASES, STORE_PATHS, extract_project, run_command


@pytest.fixture(scope="session", params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="session")
def stored_project(release, tmp_path_factory):
    """The project, with its artifacts and MLflow store, as the release wrote it. Read-only."""
    directory = tmp_path_factory.mktemp("stored-project")
    extract_project(release, directory, "artifacts", *STORE_PATHS)
    return directory


@pytest.fixture(scope="session")
def reproduced_project(release, tmp_path_factory):
    """The stored project after `dvc repro` with the current code. pytest-xdist workers share it."""
    shared_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        shared_directory = shared_directory.parent
    directory = shared_directory / f"reproduced-{release}"
    marker = directory.with_suffix(".complete")
    with FileLock(directory.with_suffix(".lock")):
        if not marker.exists():
            extract_project(release, directory)
            settings = ["user.name=user", "user.email=user@example.org", "commit.gpgsign=false"]
            options = [word for setting in settings for word in ("-c", setting)]
            run_command(directory, "git", "init")
            run_command(directory, "git", "add", "--all")
            run_command(directory, "git", *options, "commit", "--message", "Add the project")
            run_command(directory, sys.executable, "-m", "dvc", "repro")
            marker.touch()
    return directory
