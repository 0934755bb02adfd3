"""A temporary copy of the project, in which tests run real commands."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support import ROOT, is_port_open, wait_until


class Project:
    """A Git repository that holds a copy of the working tree."""

    PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def __init__(self, root):
        self.root = root

    @classmethod
    def create_from_working_tree(cls, root):
        command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        for name in subprocess.check_output(command, cwd=ROOT, text=True).split("\0"):
            if (ROOT / name).is_file() and name != "dvc.lock":
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, root / name)
        project = cls(root)
        project.set_params(source="datasets/mnist-5k.yaml", recipe="auto", epochs=2)
        project.run_command("git init -q")
        project.run_command("git config user.name test")
        project.run_command("git config user.email test@localhost")
        project.commit_all()
        return project

    def commit_all(self):
        self.run_command("git add -A")
        self.run_command("git commit -q -m state")

    def start_command(self, command, output=subprocess.PIPE, **environment):
        return subprocess.Popen(
            shlex.split(command),
            cwd=self.root,
            env=os.environ | {"PATH": self.PATH, "COLUMNS": "300"} | environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            text=True,
        )

    @contextmanager
    def run_in_background(self, command, **environment):
        """Start a server, and kill it and its child processes when the block exits."""
        with self.start_command(command, subprocess.DEVNULL, **environment) as server:
            try:
                yield server
            finally:
                for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()

    def run_command(self, command, fails=False, **environment):
        """Return the combined output, after checking the exit status against `fails`."""
        process = self.start_command(command, **environment)
        output, _ = process.communicate()
        assert bool(process.returncode) == fails, output
        assert "Traceback" not in output, output
        return output

    def set_params(self, **values):
        text = (self.root / "params.yaml").read_text()
        for key, value in values.items():
            text, match_count = re.subn(rf"(?m)^( *{key}:).*", rf"\1 {value}", text)
            assert match_count == 1
        (self.root / "params.yaml").write_text(text)

    def read_artifact_json(self, name):
        return json.loads((self.root / "artifacts" / name).read_bytes())

    def get_mlflow_client(self):
        from mlflow import MlflowClient

        return MlflowClient(f"sqlite:///{self.root}/mlflow.db")

    def list_runs(self):
        """Return the training runs, newest first."""
        client = self.get_mlflow_client()
        return client.search_runs([client.get_experiment_by_name("pipeline").experiment_id])


@contextmanager
def run_mlflow_server(project, port, store_uri):
    command = (
        f"python -m mlflow server --host 127.0.0.1 --port {port} --workers 1 "
        "--artifacts-destination served"
    )
    environment = {
        "MLFLOW_BACKEND_STORE_URI": store_uri,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    with project.run_in_background(command, **environment) as server:
        wait_until(lambda: is_port_open(port), 120)
        yield server


def list_executed_stages(output):
    return re.findall(r"Running stage '(\w+)'", output)
