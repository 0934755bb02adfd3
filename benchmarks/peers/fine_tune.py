"""Fine-tune a resnet18 at 224 pixels for 10 epochs, and print the test accuracy.

Usage: python benchmarks/peers/fine_tune.py DIRECTORY SEED

DIRECTORY contains train/ and test/. This is the conventional way to train on an image directory.
"""

import os
import sys

import timm
import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

EPOCH_COUNT = 10
BATCH_SIZE = 32
IMAGE_SIZE = 224
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def create_loader(directory: str, *image_transforms: object, shuffle: bool) -> DataLoader:
    normalize = transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)
    transform = transforms.Compose([*image_transforms, transforms.ToTensor(), normalize])
    dataset = ImageFolder(directory, transform)
    return DataLoader(dataset, BATCH_SIZE, shuffle, num_workers=len(os.sched_getaffinity(0)))


def main(directory: str, seed: int) -> None:
    torch.manual_seed(seed)
    train_loader = create_loader(
        f"{directory}/train",
        transforms.RandomResizedCrop(IMAGE_SIZE, scale=(0.5, 1)),
        transforms.RandomHorizontalFlip(),
        shuffle=True,
    )
    test_loader = create_loader(
        f"{directory}/test",
        transforms.Resize(256),
        transforms.CenterCrop(IMAGE_SIZE),
        shuffle=False,
    )
    class_count = len(train_loader.dataset.classes)
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=class_count)
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-3)
    step_count = EPOCH_COUNT * len(train_loader)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    for _ in range(EPOCH_COUNT):
        for images, labels in train_loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(images), labels).backward()
            optimizer.step()
            scheduler.step()

    network.eval()
    correct_count = 0
    with torch.no_grad():
        for images, labels in test_loader:
            correct_count += int((network(images).argmax(1) == labels).sum())
    print(correct_count / len(test_loader.dataset))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
