"""Whitening and identity initialization."""

import numpy as np
import torch

from pipeline.formats.packed_dataset import Split
from pipeline.models.network import Network
from pipeline.training.trainer import create_initial_network
from tests.support import SMALL_CNN, create_dataset, create_recipe, run_training


def test_whitening_layer_still_whitens_after_training(synthetic_photos):
    noise = np.random.default_rng(0).integers(0, 256, (64, 32, 32, 3), np.uint8)
    images = synthetic_photos.splits["train"].images // 2 + noise // 2
    split = Split(images, np.arange(64) % 10)
    dataset = create_dataset(split, split, split, synthetic_photos.input)
    recipe = create_recipe(["whiten", "relu", *SMALL_CNN], optimiser="muon", batch_size=16)
    network = run_training(dataset, recipe).result.network
    outputs = network.layers[0](network.normalize_images(torch.tensor(images)))
    channels, negated_channels = outputs.transpose(0, 1).flatten(1).chunk(2)
    assert torch.allclose(channels @ channels.T / channels.shape[1], torch.eye(12), atol=0.01)
    assert torch.equal(channels, -negated_channels)


def test_whitening_of_blank_images_is_finite(synthetic_photos):
    blank = Split(np.zeros((4, 32, 32, 3), np.uint8), np.arange(4))
    dataset = create_dataset(blank, blank, blank, synthetic_photos.input)
    network = create_initial_network(dataset, create_recipe("cifar-fast"))
    assert network.layers[0].weight.isfinite().all()


def test_identity_filters_copy_the_input_channels():
    conv = {"layer": "conv", "filters": 5, "padding": 1, "bias": False}
    layer = Network(create_recipe([conv], {"init": "identity"}), (8, 8, 3), 2).layers[0]
    inputs = torch.randn(2, 3, 8, 8)
    assert torch.allclose(layer(inputs)[:, :3], inputs)
    assert layer(inputs)[:, 3:].std() > 0.1
