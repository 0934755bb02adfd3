"""Time a 12-trial sweep that is interrupted once, then apply its best trial and retrain.

Usage: python benchmarks/sweep.py
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import SUBPROCESS_ENVIRONMENT, ProjectClone, describe_machine

SEARCH_SPACE = ("train.lr=0.01..0.3", "train.epochs=1..4")
SWEEP_COMMAND = (sys.executable, "-m", "pipeline", "sweep", *SEARCH_SPACE)
LOG_DIRECTORY = ".pipeline/sweeps"
INTERRUPTED_TRIAL_NUMBER = 5
POLL_INTERVAL_SECONDS = 0.1


def has_trial_started_training(project: ProjectClone, trial_number: int) -> bool:
    log_paths = project.directory.glob(f"{LOG_DIRECTORY}/*-{trial_number}.log")
    return any("Training" in path.read_text() for path in log_paths)


def run_interrupted_sweep(project: ProjectClone) -> str:
    """Terminate a sweep during a trial, resume it, and return the resumed sweep's output."""
    with subprocess.Popen(
        SWEEP_COMMAND, cwd=project.directory, env=SUBPROCESS_ENVIRONMENT
    ) as process:
        while not has_trial_started_training(project, INTERRUPTED_TRIAL_NUMBER):
            time.sleep(POLL_INTERVAL_SECONDS)
        process.terminate()
    return project.run_command(*SWEEP_COMMAND).stdout


def print_executed_stages(project: ProjectClone) -> None:
    log_paths = list(project.directory.glob(f"{LOG_DIRECTORY}/*-*-*.log"))
    stages = set()
    for path in log_paths:
        stages.update(re.findall(r"Running stage '(\w+)'", path.read_text()))
    print(f"{len(log_paths)} trials ran these stages: {sorted(stages)}")


def main(temp_directory: Path) -> None:
    project = ProjectClone(temp_directory / "project", temp_directory)
    start_time = time.perf_counter()
    sweep_output = run_interrupted_sweep(project)
    seconds = time.perf_counter() - start_time
    print(f"{sweep_output}{seconds:.0f} s on {describe_machine()}")
    print_executed_stages(project)

    apply_command = sweep_output.splitlines()[-1]
    project.run_command(*apply_command.split())
    project.run_command("dvc", "repro", "--force", "--single-item", "train", "evaluate")
    print(f"Best trial, retrained: validation {project.read_metrics()['val_accuracy']:.2%}")
    print(project.run_command(sys.executable, "-m", "pipeline", "runs").stdout)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
