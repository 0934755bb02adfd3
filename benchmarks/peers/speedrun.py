"""Train with the MNIST speedrun recipe of tuomaso/train_mnist_fast.

Usage: python benchmarks/peers/speedrun.py DIRECTORY SEED

DIRECTORY/MNIST/raw contains the decompressed IDX files. Only the training loop is timed.
"""

import json
import sys
import time

import torch
from torch import nn
from torchvision import datasets

BATCH_SIZE = 256
MNIST_MEAN = 0.1307
MNIST_STD = 0.3081


def load_split(directory: str, is_train: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the normalized images and the labels."""
    dataset = datasets.MNIST(directory, is_train)
    images = (dataset.data[:, None] / 255 - MNIST_MEAN) / MNIST_STD
    return images, dataset.targets


def build_network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 24, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(24, 32, 3),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(800, 256),
        nn.ReLU(),
        nn.Linear(256, 10),
    )


def main(directory: str, seed: int) -> None:
    torch.manual_seed(seed)
    train_images, train_labels = load_split(directory, is_train=True)
    batches = list(zip(train_images.split(BATCH_SIZE), train_labels.split(BATCH_SIZE), strict=True))
    network = build_network()
    optimizer = torch.optim.Adam(network.parameters(), betas=(0.7, 0.9))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, max_lr=0.01, total_steps=len(batches), cycle_momentum=False
    )

    start_time = time.perf_counter()
    for images, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images), labels).backward()
        optimizer.step()
        scheduler.step()
    seconds = time.perf_counter() - start_time

    test_images, test_labels = load_split(directory, is_train=False)
    with torch.no_grad():
        accuracy = float((network(test_images).argmax(1) == test_labels).double().mean())
    print(json.dumps({"train_seconds": seconds, "test_accuracy": accuracy}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
