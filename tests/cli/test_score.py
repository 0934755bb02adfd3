"""The `pipeline score` command, run as a subprocess."""

import csv
import json
import resource
import subprocess
import sys

import numpy as np
import pyarrow.parquet
import pytest

from tests.scoring.support import create_mixed_directory
from tests.scratch_project import Project

pytestmark = pytest.mark.integration


@pytest.fixture
def image_directory(tmp_path, digits):
    return create_mixed_directory(tmp_path / "images", digits)


def run_with_resource_limits(command, directory):
    """Run `command` with 1 GB of data memory and 10 seconds of CPU time."""

    def set_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    return subprocess.run(
        command, cwd=directory, capture_output=True, text=True, preexec_fn=set_limits, timeout=120
    )


def test_score_writes_csv_and_imports_no_training_library(model_file, image_directory):
    command = f"python -X importtime -m pipeline score . --model '{model_file}' --output ../s.csv"
    output = Project(image_directory).run_command(command)
    imported_modules = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "onnxruntime" in imported_modules
    assert not imported_modules & {"torch", "mlflow", "dvc", "pytorch_lightning"}
    assert "Skipped files that are hidden or are not images: 2" in output
    header, *rows = csv.reader((image_directory.parent / "s.csv").read_text().splitlines())
    assert header == ["path", "label", "confidence", "status", "detail"]
    assert [(image_directory / path).is_file() for path, *_ in rows] == [True] * 5


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("missing --model MODEL", "missing: no such file or directory"),
        ("a", "There is no model file"),
        ("a --model b-two.png", "cannot be opened as an ONNX model"),
        ("d-empty.png --model MODEL", "No image could be read"),
        ("a --model MODEL --device cuda", "CUDA"),
        ("a --model MODEL --precision 95", "greater than 0 and at most 1, got 95"),
        ("a --model MODEL --output b-two.png", "has the suffix of an image"),
    ],
)
def test_invalid_arguments_fail_with_an_explanation(
    model_file, image_directory, arguments, expected_message
):
    command = f"python -m pipeline score {arguments.replace('MODEL', str(model_file))}"
    assert expected_message in Project(image_directory).run_command(command, fails=True)


def test_force_is_required_to_overwrite_other_files(model_file, image_directory):
    project = Project(image_directory)
    command = f"python -m pipeline score a --model {model_file} --output labels.csv --show"
    paths = [image_directory / "labels.csv", image_directory / "pipeline-show.html"]
    for path in paths:
        path.write_text("user content")
    (error_line,) = project.run_command(command, fails=True).splitlines()
    assert "--force" in error_line
    assert {path.read_text() for path in paths} == {"user content"}
    project.run_command(f"{command} --force")
    project.run_command(command)
    assert all("zero.PNG" in path.read_text() for path in paths)


def test_deep_directory_tree_gets_a_one_line_error(model_file, tmp_path):
    depth = 1500
    project = Project(tmp_path)
    project.run_command(f"mkdir -p {'d/' * depth}")
    command = [sys.executable, "-m", "pipeline", "score", "d", "--model", model_file]
    try:
        result = run_with_resource_limits(command, tmp_path)
    finally:
        project.run_command("rm -r d")  # `shutil.rmtree` would exceed the recursion limit.
    assert result.returncode == 1
    (error_line,) = result.stderr.splitlines()
    assert "d/d exceeds the limit of 100 levels" in error_line


def test_path_list_may_have_a_bom_crlf_quotes_and_duplicates(model_file, image_directory):
    path_list = '\ufeffb-two.png\r\n\r\n"a" \r\n./b-two.png\r\nmissing.png'
    (image_directory / "list.txt").write_bytes(path_list.encode())
    output = Project(image_directory).run_command(
        f"python -m pipeline score --list list.txt --model {model_file} --format jsonl --top 3"
    )
    rows = [json.loads(line) for line in output.splitlines() if "{" in line]
    assert [row["path"] for row in rows] == ["b-two.png", "a/deep/<b>zero.PNG", "missing.png"]
    assert rows[1]["confidence"] > rows[1]["confidence_2"] >= rows[1]["confidence_3"]


def test_accuracy_is_reported_and_logged_to_mlflow(project):
    output = project.run_command(
        "python -m pipeline score data --accuracy --log --output s.parquet"
    )
    rows = pyarrow.parquet.read_table(project.root / "s.parquet").to_pylist()
    expected_accuracy = np.mean([f"/{row['label']}/" in row["path"] for row in rows])
    assert f"Accuracy is {expected_accuracy:.2%} on the 220 images" in output
    client = project.get_mlflow_client()
    (run,) = client.search_runs([client.get_experiment_by_name("pipeline-scoring").experiment_id])
    assert run.data.metrics["images"] == 220
    assert run.data.metrics["accuracy"] == expected_accuracy


def test_sigint_during_an_import_exits_without_an_import_error(model_file, image_directory):
    # Like a compiled library, this stub converts an interruption to an ImportError.
    (image_directory / "onnxruntime.py").write_text(
        "import signal\n"
        "try: signal.raise_signal(signal.SIGINT)\n"
        "except BaseException: raise ImportError\n"
    )
    command = f"python -m pipeline score a --model {model_file}"
    output = Project(image_directory).run_command(command, fails=True)
    assert output.strip() == "Stopped by SIGINT. Run the command again to resume."
