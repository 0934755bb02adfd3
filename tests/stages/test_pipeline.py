"""End-to-end tests that run real DVC and MLflow in temporary copies of the project."""

import json
import shutil

import pytest

from pipeline import Scorer
from tests.scratch_project import Project, list_executed_stages

pytestmark = pytest.mark.integration

METRIC_NAMES = {"val_accuracy", "test_accuracy", "onnx_test_accuracy", "train_seconds"}
ARTIFACT_NAMES = {
    "confusion.png",
    "curves.png",
    "feature_maps.png",
    "filters.png",
    "layers.txt",
    "model.onnx",
    "recipe.yaml",
    "report.html",
}


def assert_run_is_complete(project, run):
    assert run.info.status == "FINISHED"
    assert run.data.metrics.keys() >= METRIC_NAMES
    artifacts = project.get_mlflow_client().list_artifacts(run.info.run_id)
    assert {artifact.path for artifact in artifacts} >= ARTIFACT_NAMES


def read_dvc_metrics(project):
    revisions = json.loads(project.run_command("dvc metrics show --json"))
    workspace_files = revisions[""]["data"].values()
    return {name: value for file in workspace_files for name, value in file["data"].items()}


def test_fresh_clone_trains_a_model_that_classifies_the_starter_digits(completed_project):
    executed_stages = list_executed_stages(completed_project.first_output)
    assert executed_stages == ["fetch", "preprocess", "train", "evaluate", "export"]
    assert "Using the ink fit mode" in completed_project.first_output
    scorer = Scorer(completed_project.root / "artifacts/model.onnx")
    rows = list(scorer.score(completed_project.root / "data/starter-digits"))
    assert len(rows) == 220
    assert sum(f"/{row.label}/" in row.path for row in rows) > 190


def test_second_repro_runs_no_stage_and_data_dvc_is_up_to_date(completed_project):
    assert list_executed_stages(completed_project.run_command("dvc repro")) == []
    assert "up to date" in completed_project.run_command("dvc status")
    assert completed_project.run_command("git status --porcelain").split()[1:] == ["dvc.lock"]


def test_mlflow_run_matches_dvc_metrics_params_and_provenance(completed_project):
    (run,) = completed_project.list_runs()
    assert_run_is_complete(completed_project, run)

    dvc_metrics = read_dvc_metrics(completed_project)
    for name in METRIC_NAMES:
        assert dvc_metrics[name] == pytest.approx(run.data.metrics[name], abs=1e-3)
    test_accuracy = dvc_metrics["test_accuracy"]
    assert dvc_metrics["onnx_test_accuracy"] == pytest.approx(test_accuracy, abs=0.01)

    assert run.data.params["train.recipe"] == "digits"
    assert run.data.params["train.lr"] == "0.08"
    head_commit = completed_project.run_command("git rev-parse HEAD").strip()
    assert run.data.tags["git_commit"] == head_commit
    dataset_metadata = completed_project.read_artifact_json("packed/dataset.json")
    assert run.data.tags["data_fingerprint"] == dataset_metadata["fingerprint"]


def test_report_is_self_contained(completed_project, page, tmp_path):
    report_copy = tmp_path / "report.html"
    shutil.copy(completed_project.root / "artifacts/report.html", report_copy)
    page.goto(report_copy.as_uri())
    metrics = completed_project.read_artifact_json("evaluation/metrics.json")
    assert f"{metrics['test_accuracy']:.2%}" in page.inner_text("body")
    assert "Receptive field" in page.inner_text("body")
    assert page.locator("#errors img").count() > 5
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert not page.external_requests


def test_run_is_recreated_from_the_workspace_after_the_store_is_deleted(project):
    (project.root / "mlflow.db").unlink()
    shutil.rmtree(project.root / "mlartifacts")
    run_name = project.read_artifact_json("trained/training.json")["name"]
    assert run_name in project.run_command("python -m pipeline runs")
    (run,) = project.list_runs()
    assert_run_is_complete(project, run)


def test_new_learning_rate_skips_data_stages_and_writes_only_to_the_project_copy(
    project, completed_project
):
    project.set_params(lr="5e-2")
    assert list_executed_stages(project.run_command("dvc repro")) == ["train", "evaluate", "export"]
    new_run, old_run = project.list_runs()
    assert "lr=0.05" in new_run.info.run_name
    assert_run_is_complete(project, new_run)
    assert old_run.info.artifact_uri.startswith(project.root.as_uri())
    assert len(list((completed_project.root / "mlartifacts").iterdir())) == 1


def test_editing_the_scorer_cli_or_report_does_not_retrain(project):
    edited_paths = [
        "scoring/scorer.py",
        "scoring/onnx_model.py",
        "cli/__init__.py",
        "evaluation/report.py",
    ]
    for path in edited_paths:
        source_file = project.root / "pipeline" / path
        source_file.write_bytes(source_file.read_bytes() + b"# edited\n")
    assert list_executed_stages(project.run_command("dvc repro")) == ["evaluate", "export"]
    (run,) = project.list_runs()
    for name in METRIC_NAMES:
        assert len(project.get_mlflow_client().get_metric_history(run.info.run_id, name)) == 1


def test_run_is_recreated_for_a_model_restored_from_the_dvc_cache(project):
    for directory_name in ("artifacts", "mlartifacts"):
        shutil.rmtree(project.root / directory_name)
    for file_name in ("dvc.lock", "mlflow.db"):
        (project.root / file_name).unlink()
    assert list_executed_stages(project.run_command("dvc repro")) == ["export"]
    (run,) = project.list_runs()
    assert_run_is_complete(project, run)


def test_temporary_experiment_logs_to_the_project_store(project):
    project.commit_all()
    project.run_command("dvc exp run --temp -S train.recipe=lenet5-bn -S data.val_fraction=0")
    new_run, _ = project.list_runs()
    assert new_run.data.params["train.recipe"] == "lenet5-bn"
    assert new_run.data.metrics.keys() & METRIC_NAMES == METRIC_NAMES - {"val_accuracy"}
    assert (project.root / "mlartifacts" / new_run.info.run_id / "artifacts/model.onnx").exists()


def test_custom_module_trains_on_a_directory_and_is_a_stage_dependency(project):
    (project.root / "recipes/custom.yaml").write_text(
        "input: {size: 20, channels: 1, ink: [deslant]}\n"
        "network: networks.residual.Net\n"
        "training: {epochs: 20, batch_size: 32, lr: 0.003}"
    )
    project.set_params(source="data/starter-digits", recipe="custom", epochs="null")
    assert "Using the ink fit mode" in project.run_command("dvc repro")
    assert project.read_artifact_json("export.json")["onnx_test_accuracy"] > 0.6
    assert Scorer(project.root / "artifacts/model.onnx").model.metadata.input.ink == ["deslant"]
    project.run_command("dvc plots show")
    (project.root / "networks/residual.py").write_text("# edited")
    assert "networks" in project.run_command("dvc status train")


def test_unknown_parameter_fails_with_a_one_line_error(project):
    project.set_params(epochs="2\n  epoch: 3")
    output = project.run_command("dvc repro", fails=True)
    assert "Error: params.yaml: train.epoch: unknown key; did you mean epochs?" in output


def test_starter_command_does_not_modify_user_data(tmp_path):
    project = Project.create_from_working_tree(tmp_path)
    (tmp_path / "data.dvc").write_text("outs:\n- md5: 0123.dir\n  path: data\n")
    output = project.run_command("python -m pipeline starter")
    assert "data.dvc does not track the starter digits" in output
    (tmp_path / "data").mkdir()
    assert "data/ already exists" in project.run_command("python -m pipeline starter")
    assert not list((tmp_path / "data").iterdir())


def test_recipes_command_lists_every_recipe(completed_project):
    output = completed_project.run_command("python -m pipeline recipes")
    listed_names = [line.split()[0] for line in output.splitlines()]
    expected_names = sorted(path.stem for path in completed_project.root.glob("recipes/*.yaml"))
    assert listed_names == expected_names


def test_summary_command_describes_a_recipe_or_suggests_a_name(completed_project):
    command = "python -m pipeline summary"
    assert completed_project.run_command(command).startswith("digits: 28 x 28 x 1")
    assert "52,186" in completed_project.run_command(f"{command} lenet5-bn")
    error_output = completed_project.run_command(f"{command} lenet5", fails=True)
    assert "did you mean lenet5-bn" in error_output


def test_train_stage_does_not_spin_on_a_busy_machine(project):
    with project.run_in_background('python -c "while True: pass"'):
        output = project.run_command("python -m pipeline.stages train", OMP_DISPLAY_ENV="VERBOSE")
    if "GOMP_SPINCOUNT" not in output:
        pytest.skip("torch does not use the GNU OpenMP runtime")
    assert "GOMP_SPINCOUNT = '0'" in output
