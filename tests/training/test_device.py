"""Device selection, precision, compilation and GPU training."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from pipeline.training import compilation, device
from pipeline.training.augmentation import augment_batch
from pipeline.training.device import DeviceConfig, select_device
from pipeline.training.optimizers import build_optimizer
from pipeline.utils.errors import PipelineError
from tests.support import (
    SMALL_CNN,
    build_recipe_network,
    compute_accuracy,
    create_recipe,
    run_training,
)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_missing_device_is_an_error():
    with pytest.raises(PipelineError, match=r"train\.device is cuda"):
        select_device("cuda")


@pytest.mark.parametrize(("has_bf16", "expected"), [(False, "32-true"), (True, "bf16-mixed")])
def test_cpu_precision_follows_bf16_support(monkeypatch, has_bf16, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    precisions = {
        name: DeviceConfig("cpu").resolve_for_recipe(create_recipe(name)).precision
        for name in ("cifar-fast", "mlp-16x16", "photos")
    }
    assert precisions == {"cifar-fast": expected, "mlp-16x16": "32-true", "photos": "32-true"}


def test_training_in_bf16_learns(digits):
    recipe = create_recipe(SMALL_CNN, optimiser="muon", lr=0.03, augment={"shift": 1})
    bf16 = run_training(digits, recipe, device=DeviceConfig("cpu", "bf16-mixed"))
    fp32 = run_training(digits, recipe, device=DeviceConfig("cpu", "32-true"))
    assert compute_accuracy(bf16.result.network, digits.splits["val"]) > 0.7
    assert bf16.curves["train_loss"] != fp32.curves["train_loss"]


def test_thread_count_respects_the_container_limit(monkeypatch):
    monkeypatch.setattr(device, "count_usable_cores", lambda: 1)
    original_count = torch.get_num_threads()
    torch.set_num_threads(8)
    try:
        select_device("cpu")
        assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(original_count)


@pytest.mark.parametrize(
    ("config", "remaining_steps", "expected"),
    [
        (DeviceConfig("cuda"), 5000, "eager"),
        (DeviceConfig("cuda"), 50_000, "compiled"),
        (DeviceConfig("cuda", compile=False), 50_000, "eager"),
        (DeviceConfig("cpu"), 50_000, "eager"),
    ],
)
def test_only_long_gpu_training_is_compiled(monkeypatch, config, remaining_steps, expected):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(compilation, "_get_synchronized_time", lambda: clock.seconds)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: "compiled")
    compiler = compilation.AutoCompiler("eager", config)
    for step in range(60):
        clock.seconds = step / 10
        compiler.count_step(remaining_steps)
    assert compiler.forward == expected


@pytest.mark.parametrize("name", ["digits", "cifar-96"])
def test_training_step_reads_no_tensor_value(name):
    """The meta device holds no values, so it rejects every operation that would synchronize."""
    config = create_recipe(name).training
    network = build_recipe_network(name).to("meta")
    optimizer = build_optimizer(network, config)
    for group in optimizer.param_groups:
        group.update(fused=False, foreach=False)  # the meta device lacks these kernels
    images = torch.empty(8, *network.shape, dtype=torch.uint8, device="meta")
    labels = torch.empty(8, dtype=torch.long, device="meta")
    images = augment_batch(images, labels, labels, config.augment, torch.Generator())
    torch.nn.functional.cross_entropy(network(images), labels).backward()
    optimizer.step()
    assert len(optimizer.state) == sum(weight.requires_grad for weight in network.parameters())


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "16-mixed"])
def test_default_recipe_learns_on_a_gpu(digits, precision):
    assert select_device().accelerator == "cuda"
    result, _ = run_training(
        digits, create_recipe("digits"), device=DeviceConfig("cuda", precision)
    )
    assert compute_accuracy(result.network, digits.splits["val"]) > 0.97


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_compiled_network_learns_on_a_gpu(digits):
    config = DeviceConfig("cuda", compile=True)
    result, _ = run_training(digits, create_recipe("digits-fast"), device=config)
    assert compute_accuracy(result.network, digits.splits["val"]) > 0.95


@pytest.mark.gpu
def test_head_trains_on_a_gpu_after_feature_extraction(synthetic_photos):
    layers = [{"layer": "pretrained", "name": "test_resnet.r160_in1k"}, "batch_norm"]
    recipe = create_recipe(layers, epochs=20, batch_size=32)
    losses = run_training(synthetic_photos, recipe, device="cuda").curves["train_loss"]
    assert losses[40] < losses[1]
