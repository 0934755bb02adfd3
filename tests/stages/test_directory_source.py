"""End-to-end tests that train on an image directory, with real DVC and MLflow."""

import csv
import re
import shlex
import shutil

import pytest

from pipeline import Scorer
from tests.scratch_project import list_executed_stages


def read_split_by_path(project):
    return {
        path: split_name
        for split_name in ("train", "val", "test")
        for path in project.read_artifact_json(f"packed/{split_name}-paths.json")
    }


def read_conflicting_labels(project, run):
    """Return the labels of the label conflicts in the run's data_check.csv artifact."""
    path = project.get_mlflow_client().download_artifacts(run.info.run_id, "data_check.csv")
    with open(path) as file:
        return {row["label"] for row in csv.DictReader(file) if row["finding"] == "two labels"}


def test_lenet_trains_on_17_starter_images_per_class(project):
    project.set_params(
        source="data/starter-digits", recipe="lenet5-bn", epochs="null", train_per_class=17
    )
    assert "Preprocessed 170 training, 20 validation and 30 test" in project.run_command(
        "dvc repro"
    )
    assert project.read_artifact_json("export.json")["onnx_test_accuracy"] > 0.7


def test_mlp_trains_on_100_files_labeled_by_file_name(project, tmp_path):
    starter_directory = project.root / "data/starter-digits"
    flat_directory = tmp_path / "flat"
    flat_directory.mkdir()
    for number in range(100):
        index, digit = divmod(number, 10)
        source_file = starter_directory / f"{digit}/{digit}-{index:02}.bmp"
        shutil.copy(source_file, flat_directory / f"{number}.bmp")
    project.set_params(
        source=flat_directory, recipe="mlp-16x16", epochs="null", labels=r"'(\\d)\\.bmp'"
    )

    assert "Found 10 classes" in project.run_command("dvc repro")

    split_by_path = read_split_by_path(project)
    rows = Scorer(project.root / "artifacts/model.onnx").score(flat_directory)
    train_rows = [row for row in rows if split_by_path[row.path] == "train"]
    correct_count = sum(row.path.endswith(f"{row.label}.bmp") for row in train_rows)
    assert correct_count / len(train_rows) == pytest.approx(1, abs=0.03)


def test_new_image_preserves_split_assignments_and_checkout_restores_each_version(project):
    starter_directory = project.root / "data/starter-digits"
    source_directory = project.root / "data/custom"
    model_file = project.root / "artifacts/model.onnx"

    # First version: two classes whose names need escaping, and one label conflict.
    shutil.copytree(starter_directory / "3", source_directory / "=three")
    shutil.copytree(starter_directory / "7", source_directory / "<i>seven")
    shutil.copy(starter_directory / "3/3-00.bmp", source_directory / "<i>seven/duplicate.bmp")
    shutil.copy(project.root / "artifacts/model.fp32.onnx", project.root / "networks/first.onnx")
    (project.root / "stray.JPG").touch()
    project.set_params(source="data/custom", start_from="networks/first.onnx", epochs=20)
    project.run_command("dvc add data")
    assert "Duplicates with conflicting labels" in project.run_command("dvc repro")
    project.commit_all()
    tracked_files = project.run_command("git ls-files")
    assert ".bmp" not in tracked_files
    assert ".JPG" not in tracked_files
    assert Scorer(model_file).classes == ["<i>seven", "=three"]
    run = project.list_runs()[0]
    assert run.data.metrics.keys() >= {"test_balanced_accuracy", "images_per_second"}
    assert read_conflicting_labels(project, run) == {"<i>seven", "'=three"}
    first_split_by_path = read_split_by_path(project)
    first_model_bytes = model_file.read_bytes()

    # Second version: one more image.
    new_image_file = source_directory / "=three/new.bmp"
    shutil.copy(starter_directory / "8/8-00.bmp", new_image_file)
    project.run_command("dvc add data")
    assert len(list_executed_stages(project.run_command("dvc repro"))) == 5
    assert read_split_by_path(project).items() > first_split_by_path.items()
    project.commit_all()
    second_model_info = project.run_command("python -m pipeline info")

    project.run_command("git checkout -q HEAD~")
    project.run_command("dvc checkout")
    assert not new_image_file.exists()
    assert model_file.read_bytes() == first_model_bytes

    # The second model records a commit that predates its data. The commands that `pipeline info`
    # prints must restore that data anyway.
    _, _, retrain_commands = second_model_info.partition("To train it again:")
    restore_commands, _, run_options = retrain_commands.partition("dvc exp run")
    project.run_command(f"sh -ec {shlex.quote(restore_commands)}")
    (restored_source,) = re.findall(r"data\.source='?([\w./-]+)", run_options)
    assert (project.root / restored_source / "=three/new.bmp").exists()
