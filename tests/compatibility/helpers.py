"""Access to the stored files, and to the product through its command line."""

import csv
import json
import os
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import onnx
import pytest

STORED_DIRECTORY = Path(__file__).parent / "stored"
# The commits with a full set of stored files. 9aa8a68 released only model format 1.
RELEASES = ["e73dbbe"]
CLASSES = ["circle", "cross", "triangle"]
STORE_PATHS = ("mlflow.db", "mlartifacts")
# Probabilities differ between CPUs, and more so after int8 rounding.
FP32_TOLERANCE = 0.002
INT8_TOLERANCE = 0.02


def extract_paths(release, output_directory, *top_level_names):
    """Extract the named files and directories from whichever archives of `release` have them."""
    for path in (STORED_DIRECTORY / release).glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            members = [member for member in archive if member.name.split("/")[0] in top_level_names]
            archive.extractall(output_directory, members, filter="data")
    for name in top_level_names:
        assert (output_directory / name).exists(), f"No archive of {release} contains {name}"


def extract_project(release, output_directory, *top_level_names):
    """Extract the `pipeline init` project and the scoring images, and then `top_level_names`."""
    with tarfile.open(STORED_DIRECTORY / release / "project.tar.xz") as archive:
        archive.extractall(output_directory, filter="data")
    extract_paths(release, output_directory, "images", *top_level_names)


def run_command(directory, *command, **variables):
    """Return the standard output of a command that must succeed."""
    excluded_prefixes = ("MLFLOW_TRACKING", "MLFLOW_REGISTRY", "MLFLOW_EXPERIMENT", "DVC_", "GIT_")
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)
    }
    environment |= {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "OMP_NUM_THREADS": "1",
        "DVC_NO_ANALYTICS": "1",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "ORT_DISABLE_TELEMETRY": "1",
    }
    result = subprocess.run(
        list(map(str, command)),
        cwd=directory,
        env=environment | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, f"{command} failed:\n{result.stdout}\n{result.stderr}"
    return result.stdout


def run_pipeline(directory, *arguments, **variables):
    return run_command(directory, sys.executable, "-m", "pipeline", *arguments, **variables)


def run_stage(directory, stage, **variables):
    return run_command(directory, sys.executable, "-m", "pipeline.stages", stage, **variables)


def read_json(path):
    return json.loads(path.read_bytes())


def read_model_metadata(path):
    return {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}


def parse_score_csv(text):
    rows = list(csv.DictReader(text.splitlines()))
    for row in rows:
        for column, value in row.items():
            if column.startswith(("confidence", "p_")):
                row[column] = float(value) if value else None
    return rows


def read_stored_scores(release, name):
    return parse_score_csv((STORED_DIRECTORY / release / f"{name}.csv").read_text())


def assert_rows_match(rows, expected_rows, tolerance):
    assert expected_rows
    assert len(rows) == len(expected_rows), f"{len(rows)} rows, expected {len(expected_rows)}"
    for row, expected in zip(rows, expected_rows, strict=True):
        assert list(row) == list(expected), f"columns {list(row)}, expected {list(expected)}"
        assert row == pytest.approx(expected, abs=tolerance), f"got {row}, expected {expected}"


@dataclass(frozen=True)
class RunContents:
    id: str
    name: str
    status: str
    params: dict[str, str]
    tags: dict[str, str]
    metrics: dict[str, float]
    artifacts: dict[str, bytes]


def query_store(directory, statement, *parameters):
    with closing(sqlite3.connect(directory / "mlflow.db")) as connection:
        return connection.execute(statement, parameters).fetchall()


def read_runs(directory, experiment_name="pipeline"):
    """Return the runs of an experiment, oldest first, without the product's tracking code."""
    statement = (
        "SELECT run_uuid, runs.name, status FROM runs JOIN experiments USING (experiment_id) "
        "WHERE experiments.name = ? ORDER BY start_time"
    )
    runs = []
    for run_id, name, status in query_store(directory, statement, experiment_name):
        params, tags, metrics = (
            dict(query_store(directory, f"SELECT key, value FROM {table} WHERE run_uuid=?", run_id))
            for table in ("params", "tags", "latest_metrics")
        )
        paths = (directory / "mlartifacts" / run_id).glob("artifacts/*")
        artifacts = {path.name: path.read_bytes() for path in paths if path.is_file()}
        runs.append(RunContents(run_id, name, status, params, tags, metrics, artifacts))
    return runs
