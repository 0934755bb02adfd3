"""Train with the recipe of PyTorch's MNIST example until the test accuracy reaches 99%.

Usage: python benchmarks/peers/pytorch_example.py DIRECTORY

DIRECTORY/MNIST/raw contains the decompressed IDX files.
"""

import json
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

TARGET_ACCURACY = 0.99
MAX_EPOCHS = 14
TEST_IMAGE_COUNT = 10_000
MNIST_MEAN = 0.1307
MNIST_STD = 0.3081


def create_loader(directory: str, is_train: bool, batch_size: int) -> DataLoader:
    normalize = transforms.Normalize(MNIST_MEAN, MNIST_STD)
    transform = transforms.Compose([transforms.ToTensor(), normalize])
    return DataLoader(datasets.MNIST(directory, is_train, transform), batch_size)


def build_network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(9216, 128),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(128, 10),
    )


def compute_test_accuracy(network: nn.Module, test_loader: DataLoader) -> float:
    network.eval()
    correct_count = 0
    with torch.no_grad():
        for images, labels in test_loader:
            correct_count += int((network(images).argmax(1) == labels).sum())
    return correct_count / TEST_IMAGE_COUNT


def main(directory: str) -> None:
    torch.manual_seed(1)
    train_loader = create_loader(directory, is_train=True, batch_size=64)
    test_loader = create_loader(directory, is_train=False, batch_size=1000)
    network = build_network()
    optimizer = torch.optim.Adadelta(network.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.7)
    epoch_count = 0
    accuracy = 0.0
    while accuracy < TARGET_ACCURACY and epoch_count < MAX_EPOCHS:
        network.train()
        for images, labels in train_loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images), labels).backward()
            optimizer.step()
        scheduler.step()
        accuracy = compute_test_accuracy(network, test_loader)
        epoch_count += 1
    print(json.dumps({"epochs": epoch_count, "test_accuracy": accuracy}))


if __name__ == "__main__":
    main(sys.argv[1])
