"""Data, recipes and training runs that several test modules share."""

import socket
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import torch
from PIL import Image

from pipeline.config.recipe import Recipe, TrainingConfig, load_recipe
from pipeline.config.recipe_input import load_recipe_input
from pipeline.data.directory.listing import list_directory
from pipeline.data.directory.scan import scan_directory
from pipeline.data.directory.source import DirectorySource
from pipeline.export.novelty import NoveltyScorer
from pipeline.export.onnx_graph import InferenceModule, build_onnx_graph
from pipeline.formats.packed_dataset import PackedDataset
from pipeline.images.spec import InputSpec
from pipeline.models.inference import run_inference, run_module_on_cpu
from pipeline.models.network import Network
from pipeline.training.device import select_device
from pipeline.training.trainer import TrainingResult, train_network

ROOT = Path(__file__).parent.parent
INK_SPEC = InputSpec(28, 28, 1, "ink")
DIGIT_CLASSES = list("0123456789")
SMALL_CNN = [{"layer": "conv", "filters": 8, "kernel": 7, "stride": 3}, "batch_norm", "relu"]


class TrainingOutput(NamedTuple):
    result: TrainingResult
    curves: dict  # {metric name: {step: value}}


def create_dataset(train, val, test, spec=INK_SPEC, classes=DIGIT_CLASSES):
    splits = {"train": train, "val": val, "test": test}
    return PackedDataset("digits", classes, spec, splits, "")


def create_directory_source(directory):
    listing = list_directory(directory)
    return DirectorySource(listing, scan_directory(listing))


def create_synthetic_photo(seed, size=300, cell_count=9):
    """Return an RGB image of smooth random colour patches."""
    shape = (cell_count, cell_count, 3)
    patches = np.random.default_rng(seed).integers(40, 216, shape, np.uint8)
    return np.array(Image.fromarray(patches).resize((size, size)))


def create_recipe(name_or_layers, recipe_keys=None, **training_keys):
    """Return a bundled recipe, or a recipe of the listed layers, with `training_keys` replaced."""
    if isinstance(name_or_layers, str):
        recipe = load_recipe(ROOT / f"recipes/{name_or_layers}.yaml")
        training = TrainingConfig(**recipe.training.model_dump() | training_keys)
        return recipe.model_copy(update={"training": training})
    training = {"epochs": 1, "batch_size": 100, "lr": 0.01} | training_keys
    content = {"input": {"size": 28}, "network": name_or_layers, "training": training}
    return Recipe.model_validate(content | (recipe_keys or {}))


def build_recipe_network(name):
    """Return the untrained ten-class network of a bundled recipe."""
    recipe_input = load_recipe_input(ROOT / f"recipes/{name}.yaml")
    shape = (recipe_input.size, recipe_input.size, recipe_input.channels)
    return Network(create_recipe(name), shape, 10)


def run_training(
    dataset, recipe, seed=0, device="cpu", start_from=None, checkpoints=None, curves=None
):
    curves = {} if curves is None else curves

    def record_metrics(step, metrics):
        for name, value in metrics.items():
            curves.setdefault(name, {})[step] = value

    recipe = recipe.resolve_for_dataset(len(dataset.splits["train"]))
    if isinstance(device, str):
        # fp32 on every CPU, so that results do not depend on bf16 support.
        device = select_device(device, "32-true" if device == "cpu" else "auto")
    result = train_network(dataset, recipe, seed, device, record_metrics, start_from, checkpoints)
    return TrainingOutput(result, curves)


def extract_features(network, split):
    return run_inference(network, split.images, "cpu", "").features


def assert_onnx_parity(network):
    images = np.random.default_rng(0).integers(0, 256, (5, *network.shape), np.uint8)
    reference_features = run_inference(network, images[:2], "cpu", "").features
    module = InferenceModule(network, 1.0, NoveltyScorer(reference_features))
    session = onnxruntime.InferenceSession(build_onnx_graph(module).SerializeToString())
    onnx_outputs = session.run(None, {"images": images[2:]})
    torch_outputs = module(torch.tensor(images[2:]))
    for actual, expected in zip(onnx_outputs, torch_outputs, strict=True):
        assert np.allclose(actual, expected.detach(), atol=1e-4)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.asarray(pixels)
    Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(path, **options)
    return str(path)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition was still false after {timeout} s."
        time.sleep(0.02)


def compute_accuracy(network, split):
    return (run_module_on_cpu(network, split.images).argmax(1) == split.labels).mean()
