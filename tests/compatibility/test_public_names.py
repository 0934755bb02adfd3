"""The names that programs outside the project use. A release may add names, but not remove any.

test_configuration.py covers the keys of params.yaml, recipes and descriptors, and
test_model_files.py covers the score columns.
"""

import csv
import inspect
import re
import runpy
import subprocess
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from ruamel.yaml import YAML

from pipeline import Scorer

from .helpers import (
    CLASSES,
    FP32_TOLERANCE,
    STORED_DIRECTORY,
    query_store,
    read_json,
    read_model_metadata,
    read_runs,
    read_stored_scores,
    run_command,
    run_pipeline,
)

pytestmark = pytest.mark.integration

REPOSITORY = Path(__file__).parents[2]
COMMAND_OPTIONS = {
    "score": (
        "--model --output -o --list --format --top --probabilities --precision --accuracy "
        "--update --max-errors --device --cluster --log --show"
    ),
    "runs": "--top",
    "compare": "--split --images",
    "sweep": "--trials",
    "promote": "--name --margin --force --rollback",
    "summary": "--classes",
    "ui": "--port --browser --no-browser",
    "info": "",
    "init": "",
    "recipes": "",
    "starter": "",
}
SCORE_FIELDS = ("path", "label", "confidence", "status", "detail", "runners_up", "probabilities")


@pytest.fixture
def model_path(release):
    return STORED_DIRECTORY / release / "fp32.onnx"


def get_parameter_defaults(function):
    parameters = inspect.signature(function).parameters
    return {name: parameter.default for name, parameter in parameters.items()}


def collect_key_paths(value, prefix=""):
    """Return the dotted path of every key in nested dictionaries and lists."""
    paths = set()
    if isinstance(value, dict):
        for key, child in value.items():
            paths |= {f"{prefix}{key}"} | collect_key_paths(child, f"{prefix}{key}.")
    elif isinstance(value, list):
        for child in value:
            paths |= collect_key_paths(child, prefix)
    return paths


def list_files(directory):
    return {path.relative_to(directory) for path in directory.rglob("*") if path.is_file()}


def describe_tensors(path):
    graph = onnx.load(path).graph
    descriptions = []
    for tensor in (*graph.input, *graph.output):
        tensor_type = tensor.type.tensor_type
        shape = [dimension.dim_value for dimension in tensor_type.shape.dim]
        descriptions.append((tensor.name, tensor_type.elem_type, shape))
    return descriptions


@pytest.mark.parametrize("command", COMMAND_OPTIONS)
def test_command_has_its_released_options(command, tmp_path):
    output = run_pipeline(tmp_path, command, "--help")
    # The first column only: the description of one option may mention another.
    declarations = " ".join(re.findall(r"(?m)^  (-[\w-]+(?:(?:,| /) -[\w-]+)*)", output))
    options = set(re.findall(r"--?[\w-]+", declarations))
    assert options >= {"--help", *COMMAND_OPTIONS[command].split()}


def test_console_script_has_its_released_entry_point(tmp_path):
    (entry_point,) = distribution("image-pipeline").entry_points.select(name="pipeline")
    assert entry_point.value == "pipeline.cli:main"
    output = run_command(tmp_path, "pipeline", "--help")
    assert set(output.split()) >= COMMAND_OPTIONS.keys()


def test_released_extras_and_make_targets_exist():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert project["scripts"]["pipeline"] == "pipeline.cli:main"
    assert project["optional-dependencies"].keys() >= {"cluster", "team"}
    targets = re.findall(r"(?m)^([\w-]+):", (REPOSITORY / "Makefile").read_text())
    assert set(targets) >= {"run", "test", "lint"}


def test_released_recipes_and_descriptors_are_still_shipped(stored_project):
    for name in ("recipes", "datasets", "networks"):
        # The fixture generator adds shapes.yaml.
        expected = list_files(stored_project / name) - {Path("shapes.yaml")}
        assert list_files(REPOSITORY / name) >= expected


def test_example_network_keeps_its_names_and_weight_keys(stored_project):
    current = runpy.run_path(REPOSITORY / "networks/residual.py")
    expected = runpy.run_path(stored_project / "networks/residual.py")
    constructor_arguments = {
        "Block": {"channels": 2},
        "Net": {"channels": 1, "classes": 2, "width": 4},
    }
    for name, arguments in constructor_arguments.items():
        expected_keys = expected[name](**arguments).state_dict().keys()
        assert current[name](**arguments).state_dict().keys() == expected_keys


def test_dvc_yaml_keeps_its_stages_outputs_metrics_and_plots(stored_project):
    current = YAML(typ="safe").load(REPOSITORY / "dvc.yaml")
    expected = YAML(typ="safe").load(stored_project / "dvc.yaml")
    for name in ("fetch", "preprocess", "train", "evaluate", "export"):
        assert current["stages"][name]["cmd"] == f"python -m pipeline.stages {name}"
        for output in expected["stages"][name]["outs"]:
            assert output in current["stages"][name]["outs"]
    assert set(current["metrics"]) >= set(expected["metrics"])
    assert collect_key_paths(current["plots"]) >= collect_key_paths(expected["plots"])


def test_scorer_keeps_its_parameters_and_defaults():
    defaults = get_parameter_defaults(Scorer)
    assert next(iter(defaults)) == "model"
    assert Path(defaults["model"]) == Path("artifacts/model.onnx")
    expected = {
        "precision": None,
        "top": 1,
        "probabilities": False,
        "device": "cpu",
        "cluster": None,
    }
    assert defaults.items() >= expected.items()


def test_scorer_write_keeps_its_parameters_and_defaults():
    expected = {
        "output": None,
        "format": None,
        "sheet": None,
        "update": False,
        "max_errors": None,
        "accuracy": False,
    }
    assert get_parameter_defaults(Scorer.write).items() >= expected.items()


def test_score_keeps_its_fields_in_order(release, model_path, stored_project):
    expected = next(row for row in read_stored_scores(release, "fp32") if row["status"] == "ok")
    path = stored_project / expected["path"]
    scorer = Scorer(model_path, top=2, probabilities=True)
    (score,) = scorer.score(path)
    assert scorer.classes == CLASSES
    assert score._fields[: len(SCORE_FIELDS)] == SCORE_FIELDS
    confidence = pytest.approx(expected["confidence"], abs=FP32_TOLERANCE)
    assert score[:5] == (str(path), expected["label"], confidence, "ok", "")
    second_confidence = pytest.approx(expected["confidence_2"], abs=FP32_TOLERANCE)
    assert score.runners_up == ((expected["label_2"], second_confidence),)
    probabilities = tuple(expected[f"p_{name}"] for name in CLASSES)
    assert score.probabilities == pytest.approx(probabilities, abs=FP32_TOLERANCE)


def test_scorer_accepts_every_documented_input_type(model_path, stored_project):
    path = stored_project / "images/cross/cross-0.png"
    with Image.open(path) as image:
        array = np.asarray(image)
        inputs = (path.read_bytes(), image, array, array[np.newaxis], [array / 255])
        scores = list(Scorer(model_path).score(*inputs))
    assert [score.path for score in scores] == ["<0>", "<1>", "<2>", "<3>", "<4>"]
    assert {score.label for score in scores} == {"cross"}


def test_summary_figures_match_the_stored_scoring_run(release, stored_project, tmp_path):
    scorer = Scorer(STORED_DIRECTORY / release / "int8.onnx")
    summary = scorer.write(stored_project / "images", output=tmp_path / "new.csv", accuracy=True)
    (run,) = read_runs(stored_project, "pipeline-scoring")
    expected = {key: value for key, value in run.metrics.items() if key != "seconds"}
    assert {key: summary.figures[key] for key in expected} == pytest.approx(expected, abs=0.01)


def test_failed_scoring_job_keeps_its_exit_status_and_paths(model_path, stored_project, tmp_path):
    (tmp_path / "scores.csv").write_text("previous output")
    options = ["--model", model_path, "--output", "scores.csv", "--max-errors", "0", "--show"]
    options.append("--force")
    command = [sys.executable, "-m", "pipeline", "score", stored_project / "images", *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert (tmp_path / "scores.csv").read_text() == "previous output"
    expected_names = {"scores.failed.csv", ".scores.csv.journal", "pipeline-show.html"}
    assert {path.name for path in tmp_path.iterdir()} >= expected_names


def test_usage_error_has_exit_status_2(tmp_path):
    command = [sys.executable, "-m", "pipeline", "score", "--top", "0", "images"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 2


@pytest.mark.parametrize("name", ["model.onnx", "model.fp32.onnx"])
def test_new_model_has_the_stored_tensors_and_keys(name, reproduced_project, stored_project):
    path = reproduced_project / "artifacts" / name
    stored_path = stored_project / "artifacts" / name
    tensors = describe_tensors(path)[:3]
    assert [tensor[0] for tensor in tensors] == ["images", "probabilities", "novelty"]
    assert tensors == describe_tensors(stored_path)
    expected = collect_key_paths(read_model_metadata(stored_path))
    assert collect_key_paths(read_model_metadata(path)) >= expected


def test_new_artifacts_have_the_stored_file_names(reproduced_project, stored_project):
    assert list_files(reproduced_project / "artifacts") >= list_files(stored_project / "artifacts")


def test_new_artifacts_have_the_stored_json_keys(reproduced_project, stored_project):
    for stored_path in stored_project.glob("artifacts/**/*.json"):
        path = reproduced_project / stored_path.relative_to(stored_project)
        assert collect_key_paths(read_json(path)) >= collect_key_paths(read_json(stored_path)), path


@pytest.mark.parametrize("name", ["class_counts.csv", "data_check.csv", "suspect_labels.csv"])
def test_new_table_has_the_stored_columns(name, reproduced_project, stored_project):
    columns, expected = (
        next(csv.reader((project / "artifacts/evaluation" / name).read_text().splitlines()))
        for project in (reproduced_project, stored_project)
    )
    assert columns[: len(expected)] == expected


@pytest.mark.parametrize("attribute", ["params", "tags", "metrics", "artifacts"])
def test_new_training_run_has_the_stored_names(attribute, reproduced_project, stored_project):
    (run,) = read_runs(reproduced_project)
    expected = getattr(read_runs(stored_project)[-1], attribute).keys()
    assert expected
    assert expected - getattr(run, attribute).keys() == set()


def test_new_scoring_run_has_the_stored_names(model_path, stored_project, tmp_path):
    options = ("--model", model_path, "--accuracy", "--log")
    run_pipeline(tmp_path, "score", stored_project / "images", *options)
    (run,) = read_runs(tmp_path, "pipeline-scoring")
    (expected,) = read_runs(stored_project, "pipeline-scoring")
    assert run.params.keys() >= expected.params.keys()
    assert run.tags.keys() >= expected.tags.keys()
    assert run.metrics.keys() >= expected.metrics.keys()


def test_new_registered_model_has_the_stored_names(reproduced_project, stored_project):
    run_pipeline(reproduced_project, "promote")
    for statement in (
        "SELECT name, alias FROM registered_model_aliases",
        "SELECT key FROM registered_model_tags",
        "SELECT key FROM model_version_tags",
        "SELECT key FROM experiment_tags",
    ):
        expected = set(query_store(stored_project, statement))
        assert expected
        assert set(query_store(reproduced_project, statement)) >= expected
    (path,) = reproduced_project.glob("mlartifacts/models/*/artifacts/MLmodel")
    stored_path = next(stored_project.glob("mlartifacts/models/*/artifacts/MLmodel"))
    signature = YAML(typ="safe").load(path)["signature"]
    assert signature["inputs"] == YAML(typ="safe").load(stored_path)["signature"]["inputs"]
    assert list_files(path.parent / "artifacts") >= list_files(stored_path.parent / "artifacts")
