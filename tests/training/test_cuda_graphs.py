"""The graphed training step. On a CPU, a replay calls the step again on the same static buffers."""

import random
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

from pipeline.config.recipe import load_recipe
from pipeline.models.storage import compute_weights_fingerprint
from pipeline.training import checkpoints, cuda_graphs, data_module
from pipeline.training.checkpoints import CheckpointManager
from pipeline.training.data_module import TrainingDataModule
from pipeline.training.device import DeviceConfig
from pipeline.training.graphed_step import should_capture
from pipeline.training.plan import plan_training
from pipeline.utils.errors import Interrupted, PipelineError
from tests.support import ROOT, compute_accuracy, create_dataset, create_recipe, run_training
from tests.training.test_resume import InterruptingCheckpointManager

LAYERS = [
    {"layer": "conv", "filters": 8, "stride": 2, "bias": False},
    "max_pool",
    "batch_norm",
    "silu",
    {"layer": "conv", "filters": 16, "bias": False},
    "batch_norm",
    "silu",
    "global_max_pool",
    {"layer": "dropout", "rate": 0.1},
]
SETTINGS = {"epochs": 2, "batch_size": 50, "schedule": "linear", "warmup": 0.2}
STEP_COUNT = 20


class CountingModule(nn.Module):
    call_count = 0

    def forward(self, values):
        self.call_count += 1
        return values * min(1, self.call_count / 10)


class PythonRandomModule(nn.Module):
    def forward(self, values):
        return values * (1 + 1e-6 * random.random())


class BranchingModule(nn.Module):
    def forward(self, values):
        return values / 2 if values.max() > 100 else values


class SynchronizingModule(nn.Module):
    def forward(self, values):
        if values.is_cuda:
            torch.cuda.synchronize()
        return values


@pytest.fixture(autouse=True)
def _leave_project_directory(tmp_path, monkeypatch):
    """Inside a project, a custom module must be in networks/, and this file's modules are not."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return DeviceConfig(request.param, "32-true", cuda_graphs=True)


@pytest.fixture(scope="module")
def dataset(digits):
    return create_dataset(
        digits.splits["train"][:500], digits.splits["val"][:100], digits.splits["test"]
    )


def create_custom_recipe(module_class):
    layer = {"layer": "module", "path": f"{__name__}.{module_class.__name__}"}
    return create_recipe([*LAYERS, layer], **SETTINGS)


def assert_matches_eager(dataset, recipe, device):
    """Return the result of the training with graphs enabled."""
    result, curves = run_training(dataset, recipe, device=device)
    eager_result, eager_curves = run_training(
        dataset, recipe, device=replace(device, cuda_graphs=False)
    )
    assert eager_result.replayed_steps == 0
    assert curves["train_loss"] == pytest.approx(eager_curves["train_loss"], rel=0.005)
    assert curves["val_loss"] == pytest.approx(eager_curves["val_loss"], rel=0.005)
    torch.testing.assert_close(
        result.network.state_dict(), eager_result.network.state_dict(), rtol=0.02, atol=0.02
    )
    return result


@pytest.mark.parametrize(
    "settings",
    [
        {"optimiser": "adam"},
        {"optimiser": "sgd", "lr": 0.1, "weight_decay": 0.01},
        {"optimiser": "muon", "lr": 0.03, "weight_decay": 0.1},
        {"optimiser": "muon", "lr": 0.03, "renormalise": True, "dense_lr_ratio": 0.1},
    ],
    ids=["adam", "sgd", "muon", "muon-renormalise"],
)
def test_graphed_training_matches_eager_training(dataset, device, settings):
    augment = {"shift": 2, "flip": True}
    recipe = create_recipe(LAYERS, sizes=[20, 28], augment=augment, **SETTINGS | settings)
    result = assert_matches_eager(dataset, recipe, device)
    assert result.replayed_steps == STEP_COUNT - 4  # each size has a warm-up and a capture step


def test_graphed_batches_equal_eager_batches(dataset, device, caplog):
    recipe = create_recipe("digits", epochs=3, min_steps=0, batch_size=100, settle=0.3)
    training = recipe.resolve_for_dataset(500).training
    graphed, eager = (
        list(
            TrainingDataModule(dataset, training, 0, use_graphs).iterate_training_batches(
                torch.device(device.accelerator)
            )
        )
        for use_graphs in (True, False)
    )
    torch.testing.assert_close(graphed, eager, rtol=0, atol=0)
    assert "without a CUDA graph" not in caplog.text


def test_resumed_training_gives_identical_weights(dataset, device, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "MIN_INTERVAL_SECONDS", 0)
    recipe = create_recipe(LAYERS, optimiser="muon", augment={"shift": 2}, **SETTINGS)
    expected, expected_curves = run_training(dataset, recipe, device=device)
    curves = {}
    for step in (3, 10, 11):
        with pytest.raises(Interrupted):
            run_training(
                dataset,
                recipe,
                0,
                device,
                checkpoints=InterruptingCheckpointManager(tmp_path, step),
                curves=curves,
            )
    resumed, _ = run_training(
        dataset, recipe, 0, device, checkpoints=CheckpointManager(tmp_path), curves=curves
    )
    assert resumed.replayed_steps == STEP_COUNT - 11 - 2
    assert compute_weights_fingerprint(resumed.network) == compute_weights_fingerprint(
        expected.network
    )
    assert curves == expected_curves


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"loss_goal": 2.0}, "loss goal"),
        ({"patience": 1, "validate_every": 4, "lr": 0.3}, "plateau"),
    ],
)
def test_early_stopping_applies(dataset, device, settings, reason):
    result, _ = run_training(
        dataset, create_recipe(LAYERS, epochs=30, batch_size=50, **settings), device=device
    )
    assert result.stopped_by == reason
    assert result.replayed_steps == result.steps - 2 < 298


def test_divergence_is_detected(dataset, device):
    recipe = create_recipe([], optimiser="sgd", lr=1e9, **SETTINGS)
    with pytest.raises(PipelineError, match="Training diverged"):
        run_training(dataset, recipe, device=device)


@pytest.mark.parametrize(
    ("module_class", "reason"),
    [(CountingModule, "CountingModule.call_count"), (PythonRandomModule, "random module")],
)
def test_host_state_causes_a_fallback(dataset, device, module_class, reason, caplog):
    result = assert_matches_eager(dataset, create_custom_recipe(module_class), device)
    assert result.replayed_steps == 0
    assert reason in caplog.text


def test_incorrect_replay_causes_a_fallback(dataset, device, monkeypatch, caplog):
    monkeypatch.setattr(cuda_graphs, "capture_graph", lambda *_: lambda: None)
    monkeypatch.setattr(data_module, "GraphedBatchBuilder", lambda builder, _: builder)
    result = assert_matches_eager(dataset, create_recipe(LAYERS, **SETTINGS), device)
    assert result.replayed_steps == 0
    assert "the replayed weight update differs" in caplog.text


def test_failed_capture_causes_a_fallback(dataset, device, monkeypatch, caplog):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("no memory for the graph")

    monkeypatch.setattr(cuda_graphs, "capture_graph", raise_out_of_memory)
    result = assert_matches_eager(
        dataset, create_recipe(LAYERS, augment={"shift": 1}, **SETTINGS), device
    )
    assert result.replayed_steps == 0
    assert caplog.text.count("a CUDA graph: OutOfMemoryError: no memory") == 2


@pytest.mark.parametrize(
    ("name", "device", "reason"),
    [
        ("digits", DeviceConfig("cuda", "bf16-mixed", device_count=2), "2 processes"),
        ("digits", DeviceConfig("cuda", "16-mixed"), "16-mixed"),
        ("mlp-16x16", DeviceConfig("cuda", "32-true"), "adaptive"),
    ],
)
def test_unsupported_training_logs_the_reason(name, device, reason, caplog):
    assert not should_capture(create_recipe(name), device)
    assert reason in caplog.text


def test_graphs_are_the_default_only_on_cuda():
    assert should_capture(create_recipe("digits"), DeviceConfig("cuda", "bf16-mixed"))
    assert not should_capture(create_recipe("digits"), DeviceConfig("cpu", "32-true"))


def test_gpu_values_apply_only_on_cuda():
    gpu_values = {"batch_size": 400, "lr": 0.5, "augment": {"shift": 3}}
    recipe = create_recipe([], {"gpu": gpu_values}, augment={"shift": 1, "flip": True})
    assert plan_training(recipe, 1000, "cpu", {}).recipe.training.batch_size == 100
    config = plan_training(recipe, 1000, "cuda", {"lr": 0.2}).recipe.training
    assert config.batch_size == 400
    assert config.lr == 0.2  # params.yaml overrides both sections
    assert config.augment.shift == 3
    assert config.augment.flip


@pytest.mark.parametrize(
    ("gpu_values", "message"),
    [("{batchsize: 4}", "did you mean batch_size"), ("{lr: -1}", "lr: should be greater than 0")],
)
def test_invalid_gpu_values_are_reported_on_load(tmp_path, gpu_values, message):
    path = tmp_path / "recipe.yaml"
    path.write_text(f"{(ROOT / 'recipes/digits.yaml').read_text()}gpu: {gpu_values}\n")
    with pytest.raises(PipelineError, match=f"gpu section.*{message}"):
        load_recipe(path)


@pytest.mark.gpu
def test_default_recipe_replays_on_a_gpu(digits, caplog):
    result, _ = run_training(digits, create_recipe("digits"), device="cuda")
    assert result.replayed_steps >= result.steps - 4
    assert compute_accuracy(result.network, digits.splits["val"]) > 0.97
    assert "without a CUDA graph" not in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("module_class", [BranchingModule, SynchronizingModule])
def test_synchronizing_module_causes_a_fallback(dataset, module_class, caplog):
    device = DeviceConfig("cuda", "32-true")
    result = assert_matches_eager(dataset, create_custom_recipe(module_class), device)
    assert result.replayed_steps == 0
    assert "Training without a CUDA graph" in caplog.text
    assert (
        run_training(
            dataset, create_recipe(LAYERS, **SETTINGS), device=device
        ).result.replayed_steps
        > 0
    )
