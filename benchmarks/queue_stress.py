"""Count the finished runs of four queued experiments on two workers, in a new project per round.

The workers create the MLflow store and log to it concurrently. The exit status is 1 if any
experiment lacks a finished run, and the projects are then kept for inspection.

Usage: python benchmarks/queue_stress.py [ROUNDS]
"""

import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import SUBPROCESS_ENVIRONMENT, ProjectClone, describe_machine, time_command
from PIL import Image

DEFAULT_ROUND_COUNT = 20
EXPERIMENT_COUNT = 4
WORKER_COUNT = 2
IMAGES_PER_CLASS = 15
BRIGHTNESS_BY_CLASS = {"dark": 0, "light": 128}
RECIPE = """
input: {size: 8, channels: 1}
network: [{layer: conv, filters: 4, kernel: 3}, relu]
training: {epochs: 2, batch_size: 8, lr: 0.01}
"""
# The export stage logs this metric last.
RUN_COUNT_QUERY = """
SELECT count(*), count(*) FILTER (WHERE status = 'FINISHED' AND key IS NOT NULL) FROM runs
LEFT JOIN latest_metrics ON latest_metrics.run_uuid = runs.run_uuid AND key = 'onnx_test_accuracy'
"""


class RoundResult(NamedTuple):
    run_count: int
    finished_run_count: int
    dvc_experiment_count: int


def create_template_project(temp_directory: Path) -> Path:
    """Commit a project with tiny data and a tiny recipe, in which no stage has run."""
    project = ProjectClone(temp_directory / "template", temp_directory)
    generator = np.random.default_rng(0)
    for class_name, brightness in BRIGHTNESS_BY_CLASS.items():
        class_directory = project.directory / "data/tiny" / class_name
        class_directory.mkdir(parents=True)
        for index in range(IMAGES_PER_CLASS):
            pixels = generator.integers(brightness, brightness + 128, (16, 16), np.uint8)
            Image.fromarray(pixels).save(class_directory / f"{index}.png")
    (project.directory / "recipes/tiny.yaml").write_text(RECIPE)
    project.set_params("data.source=data/tiny", "data.fit=stretch", "train.recipe=tiny")
    # Each experiment checks out the whole commit.
    project.run_command("git", "rm", "-r", "--quiet", "benchmarks", "docs", "tests")
    project.run_command("dvc", "add", "data")
    project.run_command("git", "add", "--all")
    project.run_command("git", "commit", "--message", "Add tiny data and a tiny recipe")
    return project.directory


def run_round(project_directory: Path) -> RoundResult:
    seeds = ",".join(map(str, range(EXPERIMENT_COUNT)))
    time_command("dvc", "exp", "run", "--queue", "-S", f"seed={seeds}", cwd=project_directory)
    with project_directory.with_suffix(".log").open("w") as log_file:
        subprocess.run(
            ["dvc", "exp", "run", "--run-all", "--jobs", str(WORKER_COUNT)],
            cwd=project_directory,
            env=SUBPROCESS_ENVIRONMENT,
            stdout=log_file,
            stderr=subprocess.STDOUT,
        )
    experiments = time_command("dvc", "exp", "list", "--name-only", cwd=project_directory).stdout
    run_count = finished_run_count = 0
    if (project_directory / "mlflow.db").exists():
        with closing(sqlite3.connect(project_directory / "mlflow.db")) as connection:
            run_count, finished_run_count = connection.execute(RUN_COUNT_QUERY).fetchone()
    return RoundResult(run_count, finished_run_count, len(experiments.split()))


def main(round_count: int) -> None:
    SUBPROCESS_ENVIRONMENT.pop("MLFLOW_TRACKING_URI", None)
    temp_directory = Path(tempfile.mkdtemp(prefix="queue-stress-"))
    template_directory = create_template_project(temp_directory)
    finished_run_count = 0
    failed_round_count = 0
    for round_number in range(1, round_count + 1):
        start_time = time.perf_counter()
        project_directory = temp_directory / f"round-{round_number}"
        shutil.copytree(template_directory, project_directory)
        result = run_round(project_directory)
        finished_run_count += result.finished_run_count
        failed_round_count += any(count != EXPERIMENT_COUNT for count in result)
        print(
            f"Round {round_number}: {result.finished_run_count} of {result.run_count} runs "
            f"finished, and DVC has {result.dvc_experiment_count} experiments, "
            f"in {time.perf_counter() - start_time:.0f} s",
            flush=True,
        )
    expected_count = round_count * EXPERIMENT_COUNT
    print(f"{finished_run_count} of {expected_count} runs finished on {describe_machine()}")
    if failed_round_count:
        sys.exit(f"Failed rounds: {failed_round_count}. Projects and logs: {temp_directory}")
    shutil.rmtree(temp_directory, ignore_errors=True)  # An idle DVC worker may still write here.


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_ROUND_COUNT)
