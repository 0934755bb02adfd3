"""Queued experiments, and the commands that use their runs, with real DVC and MLflow."""

import base64
import csv
import re
import shutil
from typing import NamedTuple

import pytest
import requests

from tests.scratch_project import Project
from tests.support import find_free_port, is_port_open, wait_until

pytestmark = pytest.mark.integration

# Appended to a training module, this adds an "x" to a file each time that the module is imported.
MARKER_CODE = """
import os
with open(os.environ["DVC_ROOT"] + "/edit-marker", "a") as marker_file:
    marker_file.write("x")
"""


class ScoreRow(NamedTuple):
    path: str
    label: str
    confidence: str
    status: str
    detail: str


@pytest.fixture(scope="module")
def queued_project(tmp_path_factory):
    """A project in which two workers created the store and ran four experiments. Read-only."""
    project = Project.create_from_working_tree(tmp_path_factory.mktemp("queued") / "mes essais")
    project.run_command("python -m pipeline starter")
    # DVC can fail if two workers cache the same stage concurrently.
    project.run_command("dvc repro preprocess")
    project.run_command("dvc exp run --queue -n lr -S train.lr=0.0001,0.03,0.1")
    with (project.root / "pipeline/training/trainer.py").open("a") as file:
        file.write(MARKER_CODE)
    project.run_command("dvc exp run --queue -n edited -S train.lr=0.1 -S data.split_seed=1")
    project.run_command("git checkout pipeline params.yaml")
    project.run_command("dvc exp run --run-all --jobs 2")
    return project


@pytest.fixture
def project_copy(queued_project, tmp_path):
    return Project(shutil.copytree(queued_project.root, tmp_path / "copy", symlinks=True))


def score_starter_digits(project, model_uri):
    output = project.run_command(
        f"python -m pipeline score data/starter-digits --model {model_uri}"
    )
    rows = csv.reader(output.splitlines())
    return [ScoreRow(*row) for row in rows if row[0].startswith("data/")]


def test_each_queued_experiment_runs_the_code_recorded_when_it_was_queued(queued_project):
    runs = {run.info.run_name: run for run in queued_project.list_runs()}
    assert sorted(runs) == ["edited", "lr-1", "lr-2", "lr-3"]
    assert {run.info.status for run in runs.values()} == {"FINISHED"}
    assert all("onnx_test_accuracy" in run.data.metrics for run in runs.values())
    assert (queued_project.root / "edit-marker").read_text() == "x"
    fingerprints = {name: run.data.tags["code_fingerprint"] for name, run in runs.items()}
    assert fingerprints["lr-1"] == fingerprints["lr-2"] == fingerprints["lr-3"]
    assert fingerprints["edited"] != fingerprints["lr-1"]


def test_ui_compares_two_runs_and_shows_a_confusion_matrix(queued_project, page):
    command = f"python -m pipeline ui --no-browser --port {find_free_port()}"
    with queued_project.start_command(command) as server:
        try:
            url_line = next(line for line in server.stdout if "The MLflow UI is at" in line)
            page.goto(url_line.split()[-1])
            page.set_default_timeout(90_000)
            page.set_viewport_size({"width": 1920, "height": 950})
            page.get_by_role("button", name="Close").last.click()  # Close MLflow's side panel.
            page.get_by_role("columnheader", name="val_accuracy").first.wait_for()
            for name in ("lr-1", "lr-3"):
                page.get_by_role("row").filter(has_text=name).get_by_role("checkbox").first.click()
            page.get_by_role("button", name="Compare", exact=True).click()
            page.get_by_text("Comparing 2 Runs").first.wait_for()
            page.get_by_text("confusion.png").first.click()
            image = page.locator("img[src^='blob:']").last
            assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") > 500
        finally:
            server.terminate()
    assert not page.external_requests


def test_leaderboard_ranks_runs_by_validation_accuracy(queued_project):
    table_rows = queued_project.run_command("python -m pipeline runs").splitlines()[2:]
    runs = sorted(queued_project.list_runs(), key=lambda run: -run.data.metrics["val_accuracy"])
    assert [row.split()[1] for row in table_rows] == [run.info.run_name for run in runs]
    assert any("different validation split" in row for row in table_rows)


def test_compare_reports_parameter_differences_and_significance(queued_project):
    output = queued_project.run_command("python -m pipeline compare lr-1 lr-3")
    assert re.search(r"train.lr +0.0001 +0.1", output)
    assert "Accuracy on 400 validation images" in output
    assert "B is significantly better" in output


def test_compare_accepts_a_run_id_prefix_and_reports_changed_data(queued_project):
    run_ids = {run.info.run_name: run.info.run_id for run in queued_project.list_runs()}
    output = queued_project.run_command(f"python -m pipeline compare {run_ids['edited'][:7]} lr-3")
    assert "The data has changed" in output


def test_compare_rejects_an_unknown_run_name(queued_project):
    output = queued_project.run_command("python -m pipeline compare missing lr-1", fails=True)
    assert "no run named missing" in output


def test_promote_rejects_a_worse_model_and_rolls_back(project_copy, queued_project):
    champion_uri = "models:/mnist-5k@champion"
    assert "version 1" in project_copy.run_command("python -m pipeline promote lr-1")
    version_1_rows = score_starter_digits(project_copy, champion_uri)
    assert "version 2" in project_copy.run_command("python -m pipeline promote lr-3")
    assert "points below" in project_copy.run_command("python -m pipeline promote lr-1", fails=True)
    version_2_rows = score_starter_digits(project_copy, champion_uri)
    assert version_2_rows != version_1_rows
    assert version_2_rows == score_starter_digits(project_copy, "runs:/lr-3/model.onnx")
    output = project_copy.run_command(f"python -m pipeline info {champion_uri}")
    assert "dvc exp branch lr-3" in output

    # A registered version must survive a new export of its run, and a move of the project.
    for model_file in project_copy.root.glob("mlartifacts/*/artifacts/model.onnx"):
        model_file.write_bytes(b"overwritten by a new export")
    moved_project = Project(project_copy.root.rename(project_copy.root.with_name("moved")))
    rollback_command = "python -m pipeline promote --rollback"
    assert "to version 1." in moved_project.run_command(rollback_command)
    assert score_starter_digits(moved_project, champion_uri) == version_1_rows
    assert "no previous champion" in moved_project.run_command(rollback_command, fails=True)
    assert not project_copy.root.exists()
    assert not list(queued_project.root.glob("mlartifacts/models"))


def test_mlflow_loads_and_serves_the_champion_with_the_scorer_predictions(project_copy, tmp_path):
    output = project_copy.run_command("python -m pipeline promote lr-3 --name digits")
    assert "Warning" not in output
    model_uri = "models:/digits@champion"
    expected_rows = score_starter_digits(project_copy, model_uri)[::40]
    assert not list(project_copy.root.glob("mlartifacts/**/*pkl*"))

    client_project = Project(tmp_path)
    environment = {"MLFLOW_TRACKING_URI": f"sqlite:///{project_copy.root}/mlflow.db"}
    sample_row = expected_rows[2]
    (tmp_path / "load_model.py").write_text(
        "import mlflow\n"
        f"content = open('{project_copy.root}/{sample_row.path}', 'rb').read()\n"
        f"model = mlflow.pyfunc.load_model('{model_uri}')\n"
        "print(model.predict({'image': [content]}).label[0])\n"
    )
    output = client_project.run_command("python load_model.py", **environment)
    assert output.split()[-1] == sample_row.label

    image_files = [project_copy.root / row.path for row in expected_rows]
    request_rows = [[base64.b64encode(path.read_bytes()).decode()] for path in image_files]
    request_body = {"dataframe_split": {"columns": ["image"], "data": request_rows}}
    port = find_free_port()
    serve_command = (
        f"python -m mlflow models serve -m {model_uri} --env-manager local -h 127.0.0.1 -p {port}"
    )
    with client_project.run_in_background(serve_command, **environment):
        wait_until(lambda: is_port_open(port), timeout=120)
        response = requests.post(f"http://127.0.0.1:{port}/invocations", json=request_body)
    actual = [
        (prediction["label"], f"{prediction['confidence']:.4f}", prediction["status"])
        for prediction in response.json()["predictions"]
    ]
    assert actual == [(row.label, row.confidence, row.status) for row in expected_rows]
