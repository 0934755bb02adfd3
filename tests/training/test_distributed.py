"""Distributed training. CPU processes exercise the same code as GPUs."""

import shutil
import signal
from functools import partial

import numpy as np
import psutil
import pytest
import torch

from pipeline.formats.packed_dataset import Split
from pipeline.models.inference import run_module_on_cpu
from pipeline.training import collectives
from pipeline.training.data_module import TrainingDataModule
from pipeline.training.device import DeviceConfig
from pipeline.training.launcher import launch_process_group
from pipeline.utils.errors import PipelineError
from tests.scratch_project import Project
from tests.support import create_dataset, create_recipe, find_free_port, run_training, wait_until
from tests.training.test_resume import CHECKPOINT_PATTERN, TRAIN_COMMAND, interrupt_training

TWO_PROCESSES = DeviceConfig("cpu", "32-true", device_count=2)
LINEAR_RECIPE = create_recipe([], epochs=2, batch_size=45, optimiser="sgd")
BATCH_NORM_RECIPE = create_recipe([{"layer": "dense", "units": 9}, "batch_norm"], batch_size=45)
SMALL_RECIPE_YAML = """
input: {size: 28, channels: 1}
network: [{layer: conv, filters: 4, kernel: 7, stride: 3}, batch_norm, relu, dropout]
training: {epochs: 1, batch_size: 90, optimiser: muon, lr: 0.03, augment: {shift: 2}}
"""


def run_on_each_rank(dataset):
    """Return each rank's batch rows, and the outputs of the linear and batch norm trainings."""
    images = dataset.splits["train"].images
    split = Split(images, np.arange(len(images)))  # label = row index
    indexed_dataset = create_dataset(split, split, split, classes=["x"] * len(images))
    config = LINEAR_RECIPE.resolve_for_dataset(len(images)).training
    data_module = TrainingDataModule(indexed_dataset, config, seed=0)
    batches = data_module.iterate_training_batches(torch.device("cpu"))
    rows_by_rank = collectives.gather_from_all_ranks([batch.labels.tolist() for batch in batches])
    linear = run_training(dataset, LINEAR_RECIPE, device=TWO_PROCESSES)
    batch_norm = run_training(dataset, BATCH_NORM_RECIPE, device=TWO_PROCESSES)
    return rows_by_rank, linear, batch_norm


@pytest.mark.integration
def test_two_processes_cover_each_epoch_and_validate_exactly(digits):
    val = digits.splits["train"][-1001:]  # rank 1's shard of the last batch is empty
    dataset = create_dataset(digits.splits["train"][:450], val, val)
    with launch_process_group(TWO_PROCESSES, partial(run_on_each_rank, dataset)):
        (rank_0_rows, rank_1_rows), linear, batch_norm = run_on_each_rank(dataset)
    assert len(rank_0_rows[0]) == 23
    assert len(rank_1_rows[0]) == 22
    for epoch in (slice(10), slice(10, 20)):
        assert sorted(np.concatenate(rank_0_rows[epoch] + rank_1_rows[epoch])) == list(range(450))

    single_process = run_training(dataset, LINEAR_RECIPE)
    expected_weights = single_process.result.network.parameters()
    for actual, expected in zip(linear.result.network.parameters(), expected_weights, strict=True):
        assert torch.allclose(actual, expected, atol=1e-6)
    expected_losses = single_process.curves["train_loss"]
    assert linear.curves["train_loss"] == pytest.approx(expected_losses, rel=1e-4)

    logits = torch.tensor(run_module_on_cpu(batch_norm.result.network, val.images))
    labels = torch.tensor(val.labels)
    expected_accuracy = int((logits.argmax(1) == labels).sum()) / 1001
    assert batch_norm.curves["epoch_val_accuracy"] == {10: expected_accuracy}
    expected_loss = torch.nn.functional.cross_entropy(logits, labels).item()
    assert batch_norm.curves["val_loss"][10] == pytest.approx(expected_loss, rel=1e-5)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (create_recipe("photos"), "trains only a head"),
        (create_recipe("mlp-16x16"), "adaptive optimizer"),
        (create_recipe([], batch_size=3), "must be at least 4"),
    ],
)
def test_recipes_that_cannot_be_distributed_are_rejected(recipe, message):
    with pytest.raises(PipelineError, match=message):
        TWO_PROCESSES.resolve_for_recipe(recipe.resolve_for_dataset(100))


def prepare_small_training(project, **params):
    (project.root / "artifacts/recipe/digits.yaml").write_text(SMALL_RECIPE_YAML)
    shutil.rmtree(project.root / "artifacts/trained")
    project.set_params(**params)


def test_two_processes_resume_to_the_same_weights_in_one_run(project):
    prepare_small_training(project, devices=2, epochs=30)
    project.run_command(TRAIN_COMMAND)
    expected = project.read_artifact_json("trained/training.json")
    shutil.rmtree(project.root / "artifacts/trained")
    interrupt_training(project, signal.SIGTERM)
    assert len(list(project.root.glob(".pipeline/checkpoints/*/*.ckpt"))) == 1
    assert "Resuming" in project.run_command(TRAIN_COMMAND)
    record = project.read_artifact_json("trained/training.json")
    assert record["provenance"] == expected["provenance"]
    assert record["curves"] == expected["curves"]
    assert [run.data.params["train.devices"] for run in project.list_runs()] == ["2", "2", "1"]
    assert project.list_runs()[0].info.status == "FINISHED"


def test_ranks_listen_on_loopback_and_a_dead_worker_fails_the_training(project):
    prepare_small_training(project, devices=2, epochs=10_000)
    with project.start_command(TRAIN_COMMAND) as process:
        wait_until(lambda: list(project.root.glob(CHECKPOINT_PATTERN)))
        rank_zero = psutil.Process(process.pid)
        (worker,) = (child for child in rank_zero.children() if child.net_connections("tcp"))
        connections = rank_zero.net_connections("tcp") + worker.net_connections("tcp")
        worker.kill()
        output, _ = process.communicate(timeout=100)
    assert {connection.laddr.ip for connection in connections} <= {"127.0.0.1", "::1"}
    assert process.returncode == 1, output
    assert "Traceback" not in output
    assert "Training in 2 processes failed" in output


def train_on_two_machines(first_machine, second_machine, fails):
    """Return the output of the first machine."""
    environment = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with second_machine.start_command(TRAIN_COMMAND, NODE_RANK="1", **environment) as process:
        output = first_machine.run_command(TRAIN_COMMAND, fails, NODE_RANK="0", **environment)
        assert process.wait() == int(fails)
    return output


def test_two_machines_train_one_model(project, tmp_path):
    prepare_small_training(project, machines=2, epochs=2)
    second_machine = Project(shutil.copytree(project.root, tmp_path / "second", symlinks=True))
    assert "NODE_RANK" in second_machine.run_command(TRAIN_COMMAND, fails=True)
    second_machine.set_params(seed=1)
    assert "differ in their seed" in train_on_two_machines(project, second_machine, fails=True)
    second_machine.set_params(seed=0)
    train_on_two_machines(project, second_machine, fails=False)
    assert project.list_runs()[0].data.params["train.machines"] == "2"
    assert (project.root / "artifacts/trained").exists()
    assert len(second_machine.list_runs()) == 1
    assert not (second_machine.root / "artifacts/trained").exists()
