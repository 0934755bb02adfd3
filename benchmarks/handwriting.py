"""Measure the accuracy of the default digit models on handwriting from outside MNIST.

Usage: python benchmarks/handwriting.py DATA

DATA/mirror contains the MNIST files, and each DATA/handwriting/SET/DIGIT directory contains
images of one digit. The results are in docs/benchmarks.md.
"""

import csv
import sys
import tempfile
import zlib
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import numpy as np
from harness import ProjectClone, describe_machine
from PIL import Image
from synthetic_handwriting import simulate_photo

from pipeline.data.readers import read_idx_pair

SIMULATED_PHOTO_COUNT = 200
JPEG_QUALITY = 88


class Accuracies(NamedTuple):
    overall: float
    holdout: float  # On the images outside the development subset.


def is_development_image(path: str) -> bool:
    """Return whether the image is in the development subset, a quarter of each image set.

    The errors on that subset were inspected while the ink preprocessing was developed.
    """
    relative_path = "/".join(Path(path).parts[-3:])
    return zlib.crc32(relative_path.encode()) % 4 == 0


def save_image(pixels: np.ndarray, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, quality=JPEG_QUALITY)


def write_mnist_image_sets(mirror_directory: Path, output_directory: Path) -> list[Path]:
    """Write three image sets from the MNIST test digits, and return their directories.

    The sets are light-on-dark PNG files, dark-on-light PNG files, and simulated 5 MP photos.
    """
    test_split = read_idx_pair(
        mirror_directory / "t10k-images-idx3-ubyte.gz",
        mirror_directory / "t10k-labels-idx1-ubyte.gz",
    )
    light_directory = output_directory / "light"
    dark_directory = output_directory / "dark"
    photo_directory = output_directory / "simulated-5mp"
    photo_interval = len(test_split) // SIMULATED_PHOTO_COUNT
    rng = np.random.default_rng(2)
    digits = test_split.images[..., 0]
    for index, (digit, label) in enumerate(zip(digits, test_split.labels, strict=True)):
        save_image(digit, light_directory / f"{label}/{index}.png")
        save_image(255 - digit, dark_directory / f"{label}/{index}.png")
        if index % photo_interval == 0:
            save_image(simulate_photo([digit], rng), photo_directory / f"{label}/{index}.jpg")
    return [light_directory, dark_directory, photo_directory]


def evaluate_image_set(project: ProjectClone, image_directory: Path) -> Accuracies:
    """Score the images, and print and return the accuracy of `label` regardless of `status`."""
    result = project.run_command("python", "-m", "pipeline", "score", image_directory)
    rows = list(csv.DictReader(result.stdout.splitlines()))
    is_correct = {row["path"]: row["label"] == Path(row["path"]).parent.name for row in rows}
    accuracies = Accuracies(
        overall=mean(is_correct.values()),
        holdout=mean(is_correct[path] for path in is_correct if not is_development_image(path)),
    )
    unknown_count = sum(row["status"] == "unknown" for row in rows)
    print(
        f"  {image_directory.name}: {accuracies.overall:.2%} of {len(rows)}, "
        f"holdout {accuracies.holdout:.2%}, {unknown_count} unknown, {result.seconds:.1f} s",
        flush=True,
    )
    return accuracies


def main(data_directory: Path, temp_directory: Path) -> None:
    print(describe_machine())
    project = ProjectClone(temp_directory / "project", data_directory)
    mnist_directories = write_mnist_image_sets(project.mirror_directory, temp_directory)
    handwriting_directories = sorted((data_directory / "handwriting").iterdir())
    for dataset_name in ("mnist", "mnist-5k"):
        metrics = project.run_experiment(f"data.source=datasets/{dataset_name}.yaml")
        print(
            f"{dataset_name}: test {metrics['test_accuracy']:.2%}, {metrics['train_seconds']:.1f} s"
        )
        accuracies = [
            evaluate_image_set(project, image_directory)
            for image_directory in handwriting_directories
        ]
        means = Accuracies(*np.mean(accuracies, axis=0))
        print(f"  mean of the sets: {means.overall:.2%}, holdout {means.holdout:.2%}")
        for image_directory in mnist_directories:
            evaluate_image_set(project, image_directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(sys.argv[1]).resolve(), Path(directory))
