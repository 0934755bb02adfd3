import math
import sys

import numpy as np
import psutil
import pytest
import torch

from pipeline.formats.packed_dataset import Split
from pipeline.images.preprocess import preprocess_images
from pipeline.images.spec import InputSpec
from pipeline.models.inference import run_module_on_cpu
from pipeline.models.storage import compute_weights_fingerprint
from pipeline.utils.errors import PipelineError
from tests.support import SMALL_CNN, compute_accuracy, create_dataset, create_recipe, run_training


def compute_trained_fingerprint(dataset, recipe, seed=0):
    return compute_weights_fingerprint(run_training(dataset, recipe, seed).result.network)


def test_weights_depend_only_on_the_seed(digits):
    augmentation = create_recipe("digits").training.augment
    recipe = create_recipe([*SMALL_CNN, "dropout"], augment=augmentation)
    expected = compute_trained_fingerprint(digits, recipe, seed=1)
    assert compute_trained_fingerprint(digits, recipe, seed=1) == expected
    assert compute_trained_fingerprint(digits, recipe, seed=2) != expected


@pytest.mark.parametrize("optimizer", ["adam", "sgd", "muon"])
def test_each_optimizer_learns(digits, optimizer):
    recipe = create_recipe(SMALL_CNN, optimiser=optimizer, epochs=2, lr=0.03)
    result, _ = run_training(digits, recipe)
    assert compute_accuracy(result.network, digits.splits["val"]) > 0.8


@pytest.mark.integration
@pytest.mark.parametrize("name", ["cifar-fast", "cifar-94", "cifar-96"])
def test_cifar_recipes_reduce_the_loss_in_ten_steps(synthetic_photos, name):
    split = synthetic_photos.splits["val"]
    dataset = create_dataset(split, split, split, synthetic_photos.input)
    losses = run_training(dataset, create_recipe(name, epochs=10, min_steps=0)).curves["train_loss"]
    assert losses[10] < losses[1] - 0.3


def test_divergence_error_names_the_learning_rate(digits):
    with pytest.raises(PipelineError, match=r"diverged.*Lower train\.lr"):
        run_training(digits, create_recipe(SMALL_CNN, optimiser="sgd", lr=1e20))


@pytest.mark.integration
def test_number_head_reaches_its_loss_goal_on_100_images(digits):
    spec = InputSpec(16, 16, 1, "ink", ["binarise", "fill"])
    train = digits.splits["train"]
    rows = np.concatenate([np.flatnonzero(train.labels == label)[:10] for label in range(10)])
    subset = Split(preprocess_images(train.images[rows], spec).images, train.labels[rows])
    dataset = create_dataset(subset, subset[:0], subset, spec)
    result, curves = run_training(dataset, create_recipe("mlp-16x16"))
    assert compute_accuracy(result.network, subset) == 1
    assert result.stopped_by == "loss goal"
    assert max(curves["train_loss"]) == result.steps < 2500
    logits = run_module_on_cpu(result.network, subset.images)
    assert -logits[np.arange(100), subset.labels].mean() <= 0.001


def test_validation_interval_spans_epochs(digits):
    result, curves = run_training(digits, create_recipe(SMALL_CNN, steps=50, validate_every=20))
    assert result.steps == 50
    assert list(curves["val_loss"]) == [20, 40]


def test_early_stopping_restores_the_best_weights(digits):
    train = digits.splits["train"][:100]
    val = digits.splits["val"]
    recipe = create_recipe([{"layer": "dense", "units": 50}], epochs=200, patience=3)
    result, curves = run_training(create_dataset(train, val, val), recipe)
    losses = curves["val_loss"]
    assert result.stopped_by == "plateau"
    assert min(losses, key=losses.get) == result.steps - 3
    logits = torch.tensor(run_module_on_cpu(result.network, val.images))
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(val.labels))
    assert loss.item() == pytest.approx(min(losses.values()), rel=1e-4)
    with pytest.raises(PipelineError, match="needs validation data"):
        run_training(create_dataset(train, val[:0], val), recipe)


def test_ink_augmentations_are_ignored_with_the_stretch_fit(digits):
    dataset = create_dataset(*digits.splits.values(), spec=InputSpec(28, 28, 1, "stretch"))
    recipe = create_recipe(SMALL_CNN, augment={"european": 0.5, "stroke_width": 0.5})
    expected = compute_trained_fingerprint(dataset, create_recipe(SMALL_CNN))
    assert compute_trained_fingerprint(dataset, recipe) == expected


def test_settle_disables_augmentation_for_the_final_steps(digits):
    settings = {"epochs": 2, "augment": {"rotate": 180}}
    baseline_recipe = create_recipe(SMALL_CNN, **settings)
    settle_recipe = create_recipe(SMALL_CNN, **settings, settle=0.5)
    baseline_losses = run_training(digits, baseline_recipe).curves["train_loss"]
    losses = run_training(digits, settle_recipe).curves["train_loss"]
    assert losses[36] == baseline_losses[36]
    assert losses[72] < baseline_losses[72] / 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_data_larger_than_memory_is_streamed(tmp_path):
    shape = (512, 512, 3)
    image_count = 2 * psutil.virtual_memory().total // math.prod(shape)
    path = tmp_path / "images.npy"
    np.lib.format.open_memmap(path, "w+", np.uint8, (image_count, *shape))
    split = Split(np.load(path, mmap_mode="r"), np.arange(image_count) % 10)
    dataset = create_dataset(split, split[:20], split[:20], InputSpec(*shape, "stretch"))
    layers = [{"layer": "avg_pool", "kernel": 64}]
    recipe = create_recipe(layers, epochs=None, steps=3, batch_size=8)
    assert run_training(dataset, recipe).result.steps == 3
