"""Run a recipe through all five DVC stages on a GPU, in a copy of the project."""

import json
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from harness import REPOSITORY_ROOT, SUBPROCESS_ENVIRONMENT
from ruamel.yaml import YAML

PROJECT_DIRECTORIES = ("pipeline", "networks", "recipes", "datasets")
PROJECT_FILES = ("dvc.yaml", "params.yaml", ".dvcignore", ".dvc/config")
STAGE_COUNT = 5


@dataclass(frozen=True)
class StagesResult:
    passed: bool
    summary: str


def run_stages(recipe_name: str, source: Path, project: Path, device: str) -> StagesResult:
    """Create `project`, and run `dvc repro` in it. The output goes to its repro.log."""
    _create_project(project, recipe_name, source, device)
    start_time = time.perf_counter()
    process = _run_dvc(project, "repro")
    seconds = time.perf_counter() - start_time
    (project / "repro.log").write_text(process.stdout)
    if process.returncode or process.stdout.count("Running stage") != STAGE_COUNT:
        return StagesResult(False, f"dvc repro failed:\n{process.stdout[-1500:]}")
    record = json.loads((project / "artifacts/trained/training.json").read_bytes())
    metrics = json.loads((project / "artifacts/evaluation/metrics.json").read_bytes())
    metrics |= json.loads((project / "artifacts/export.json").read_bytes())
    fallbacks = [line for line in process.stdout.splitlines() if "without a CUDA graph" in line]
    summary = (
        f"{STAGE_COUNT} stages in {seconds:.0f} s, training {metrics['train_seconds']:.1f} s, "
        f"test {metrics['test_accuracy']:.2%}, in ONNX Runtime {metrics['onnx_test_accuracy']:.2%}"
    )
    passed = record["params"]["train.device"] == device and not fallbacks
    return StagesResult(passed, " ".join([summary, *fallbacks]))


def _create_project(project: Path, recipe_name: str, source: Path, device: str) -> None:
    for name in PROJECT_DIRECTORIES:
        shutil.copytree(REPOSITORY_ROOT / name, project / name)
    (project / ".dvc").mkdir()
    for name in PROJECT_FILES:
        shutil.copy(REPOSITORY_ROOT / name, project / name)
    with (project / ".dvc/config.local").open("w") as file:
        file.write("[core]\n    no_scm = true\n")
    yaml = YAML()
    params = yaml.load(project / "params.yaml")
    params["data"]["source"] = str(source)
    params["train"].update(recipe=recipe_name, device=device)
    yaml.dump(params, project / "params.yaml")


def _run_dvc(project: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", "dvc", *arguments],
        cwd=project,
        env=SUBPROCESS_ENVIRONMENT | {"DVC_NO_ANALYTICS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
