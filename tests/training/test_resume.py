"""Interrupted trainings, and tracking server outages."""

import shutil
import signal
import socket
import time

import psutil
import pytest

from pipeline.models.storage import compute_weights_fingerprint
from pipeline.training import checkpoints
from pipeline.training.checkpoints import CheckpointManager
from pipeline.utils.errors import Interrupted
from tests.scratch_project import run_mlflow_server
from tests.support import create_recipe, find_free_port, run_training, wait_until

DROPOUT_LAYERS = [{"layer": "dense", "units": 20}, "batch_norm", "dropout"]
TRAIN_COMMAND = "python -m pipeline.stages train"
CHECKPOINT_PATTERN = ".pipeline/checkpoints/*/last.ckpt"


class InterruptingCheckpointManager(CheckpointManager):
    """Saves a checkpoint at `step`, then interrupts the training."""

    def __init__(self, directory, step):
        super().__init__(directory)
        self.step = step

    def save_if_due(self, trainer):
        if trainer.global_step == self.step:
            super().save_if_due(trainer)
            raise Interrupted(signal.SIGTERM)


@pytest.mark.parametrize(
    "recipe",
    [
        create_recipe("digits-fast", epochs=2, min_steps=0, augment={"shift": 2}, validate_every=7),
        create_recipe(DROPOUT_LAYERS, epochs=2, batch_size=250, validate_every=1, patience=99),
        create_recipe([], epochs=28, batch_size="all", optimiser="adaptive", lr=3),
    ],
    ids=["muon", "dropout", "adaptive"],
)
def test_resumed_training_matches_uninterrupted_training(digits, recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "MIN_INTERVAL_SECONDS", 0)
    expected = run_training(digits, recipe)
    curves = {}
    for step in (3, 7, 14, 15, 27):  # within an epoch, at a validation, and around an epoch's end
        manager = InterruptingCheckpointManager(tmp_path, step)
        with pytest.raises(Interrupted):
            run_training(digits, recipe, checkpoints=manager, curves=curves)
    result, _ = run_training(digits, recipe, checkpoints=CheckpointManager(tmp_path), curves=curves)
    expected_fingerprint = compute_weights_fingerprint(expected.result.network)
    assert compute_weights_fingerprint(result.network) == expected_fingerprint
    assert curves == expected.curves


def interrupt_training(project, stop_signal):
    """Run the train stage, signal it shortly after its next checkpoint, and return its output."""
    start_time = time.time()

    def has_new_checkpoint():
        paths = project.root.glob(CHECKPOINT_PATTERN)
        return any(path.stat().st_mtime > start_time for path in paths)

    with project.start_command(TRAIN_COMMAND) as process:
        wait_until(has_new_checkpoint)
        time.sleep(0.3)
        process.send_signal(stop_signal)
        output, _ = process.communicate()
    assert "Traceback" not in output
    expected_status = -stop_signal if stop_signal == signal.SIGKILL else 128 + stop_signal
    assert process.returncode == expected_status
    assert not list((project.root / "artifacts").glob("*trained*"))
    wait_until(lambda: project.list_runs()[0].info.status == "KILLED")
    return output


def test_three_interruptions_give_the_same_weights_in_one_run(project):
    project.set_params(epochs=280, batch_size=64, recipe="mlp-16x16")
    recipe_file = project.root / "recipes/mlp-16x16.yaml"
    recipe_file.write_text(recipe_file.read_text().replace("adaptive", "sgd"))
    project.run_command("dvc repro train")
    expected = project.read_artifact_json("trained/training.json")
    shutil.rmtree(project.root / "artifacts/trained")
    stop_signals = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
    outputs = [interrupt_training(project, stop_signal) for stop_signal in stop_signals]
    assert ["Resuming" in output for output in outputs] == [False, True, True]
    project.run_command(TRAIN_COMMAND)
    record = project.read_artifact_json("trained/training.json")
    assert record["provenance"] == expected["provenance"]
    assert record["curves"] == expected["curves"]
    run, *other_runs = project.list_runs()
    assert run.info.status == "FINISHED"
    assert len(other_runs) == 2
    history = project.get_mlflow_client().get_metric_history(run.info.run_id, "train_loss")
    logged_curve = sorted([point.step, point.value] for point in history)
    assert logged_curve == expected["curves"]["train_loss"]
    assert not list(project.root.glob(".pipeline/checkpoints/*"))


def test_changed_parameters_start_a_new_training(project):
    shutil.rmtree(project.root / "artifacts/trained")
    project.set_params(epochs=1000)
    interrupt_training(project, signal.SIGTERM)
    project.set_params(epochs=1)
    assert "Resuming" not in project.run_command(TRAIN_COMMAND)
    assert [run.info.status for run in project.list_runs()] == ["FINISHED", "KILLED", "FINISHED"]


def test_unresponsive_server_is_reported(project):
    with socket.create_server(("127.0.0.1", 0)) as server:
        uri = f"http://127.0.0.1:{server.getsockname()[1]}"
        output = project.run_command(TRAIN_COMMAND, fails=True, MLFLOW_TRACKING_URI=uri)
    assert "MLflow at" in output


def test_server_outage_loses_neither_model_nor_metrics(project):
    from mlflow import MlflowClient

    port = find_free_port()
    uri = f"http://127.0.0.1:{port}"
    environment = {"MLFLOW_TRACKING_URI": uri, "MLFLOW_EXPERIMENT_NAME": "team"}
    project.set_params(epochs=8)
    with run_mlflow_server(project, port, "sqlite:///mlflow.db") as server:
        process = project.start_command("dvc repro", **environment)
        next(line for line in process.stdout if line.startswith("Training  "))
        for child in psutil.Process(server.pid).children(recursive=True):
            child.kill()
    output, _ = process.communicate()
    assert process.returncode == 0, output
    assert "Nothing is lost" in output
    accuracy = project.read_artifact_json("export.json")["onnx_test_accuracy"]
    shutil.rmtree(project.root / "artifacts")  # as DVC does after a temporary experiment
    with run_mlflow_server(project, port, "sqlite:///mlflow.db"):
        project.run_command("python -m pipeline runs", **environment)
        client = MlflowClient(uri)
        (run,) = client.search_runs([client.get_experiment_by_name("team").experiment_id])
        assert run.info.status == "FINISHED"
        assert run.data.metrics["onnx_test_accuracy"] == accuracy
        assert len(client.get_metric_history(run.info.run_id, "train_loss")) > 30
        assert "model.onnx" in {file.path for file in client.list_artifacts(run.info.run_id)}
