"""Run a recipe's training and validation steps in a PyTorch loop, without Lightning or tracking.

Usage: python benchmarks/peers/bare_loop.py PACKED RECIPE SEED

The measured time covers the same work as the pipeline's `train_seconds`.
"""

import json
import sys
import time
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from pipeline.config.recipe import load_recipe
from pipeline.formats.packed_dataset import PackedDataset
from pipeline.models.storage import compute_weights_fingerprint
from pipeline.training.data_module import TrainingDataModule
from pipeline.training.device import FP32_PRECISION, select_device
from pipeline.training.optimizers import build_optimizer, build_schedule
from pipeline.training.trainer import create_initial_network
from pipeline.utils.cpu import retain_freed_memory
from pipeline.utils.process import optimize_imports


def main(dataset: PackedDataset, recipe_path: Path, seed: int) -> None:
    recipe = load_recipe(recipe_path).resolve_for_dataset(len(dataset.splits["train"]))
    config = recipe.training
    device = torch.device("cpu")
    use_autocast = select_device("cpu").resolve_for_recipe(recipe).precision != FP32_PRECISION
    # As in a stage, exclude the imported objects from garbage collection.
    with optimize_imports():
        retain_freed_memory()

    start_time = time.perf_counter()
    torch.manual_seed(seed)
    network = create_initial_network(dataset, recipe)
    data_module = TrainingDataModule(dataset, config, seed)
    optimizer = build_optimizer(network, config)
    scheduler = build_schedule(optimizer, config, config.steps, data_module.steps_per_epoch)
    for step, (images, labels) in enumerate(data_module.iterate_training_batches(device), start=1):
        with torch.autocast("cpu", enabled=use_autocast):
            logits = network(images)
            losses = cross_entropy(
                logits, labels, label_smoothing=config.label_smoothing, reduction="none"
            )
        optimizer.zero_grad()
        (losses.sum() / len(losses)).backward()
        optimizer.step()
        scheduler.step()
        if step % config.validate_every == 0:
            with torch.no_grad(), torch.autocast("cpu", enabled=use_autocast):
                for images, labels in data_module.create_validation_batches(device):
                    network.eval()
                    cross_entropy(network(images), labels)
            network.train()
    seconds = time.perf_counter() - start_time

    fingerprint = compute_weights_fingerprint(network)
    print(json.dumps({"train_seconds": seconds, "weights_fingerprint": fingerprint}))


if __name__ == "__main__":
    main(PackedDataset.load(Path(sys.argv[1])), Path(sys.argv[2]), int(sys.argv[3]))
