"""The models and image directories of the scoring benchmarks, cached under DATA/made."""

import gzip
import json
import os
import shutil
import tempfile
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import ProjectClone
from PIL import Image

CACHE_SUBDIRECTORY = "made"
FASHION_TEST_IMAGES_PATH = Path("/usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz")
IDX_HEADER_BYTES = 16
MAX_IDX_IMAGE_COUNT = 50_000
HOLDOUT_IMAGE_COUNT = 1000


class LinkedImageSet(NamedTuple):
    """A set of hard links to existing files, which are repeated to reach `image_count`."""

    source_pattern: str  # A glob pattern, relative to DATA.
    image_count: int


LINKED_IMAGE_SETS = {
    "cifar": LinkedImageSet("cifar10-png/test/*/*.png", 10_000),
    "cifar-60k": LinkedImageSet("cifar10-png/*/*/*.png", 60_000),
    "photos": LinkedImageSet("photos/**/*.jpg", 1000),
    "photos-10k": LinkedImageSet(f"{CACHE_SUBDIRECTORY}/photos/*.jpg", 10_000),
    "camera": LinkedImageSet("formats/camera/*.jpg", 150),
    "camera-1k": LinkedImageSet("formats/camera/*.jpg", 1000),
    "100k": LinkedImageSet(f"{CACHE_SUBDIRECTORY}/mnist/*.png", 100_000),
    "mnist-300k": LinkedImageSet(f"{CACHE_SUBDIRECTORY}/mnist/*.png", 300_000),
    "1m": LinkedImageSet(f"{CACHE_SUBDIRECTORY}/mnist/*.png", 1_000_000),
}


def prepare_model_directory(data_directory: Path, model_name: str) -> Path:
    """Return a directory with model.onnx, model.fp32.onnx and test-paths.json.

    The model is trained on first use.
    """
    model_directory = data_directory / CACHE_SUBDIRECTORY / "models" / model_name
    if model_directory.exists():
        return model_directory
    with tempfile.TemporaryDirectory() as temp_directory:
        project = ProjectClone(Path(temp_directory, "project"), data_directory)
        waste_override = f"data.source={data_directory}/photos/waste"
        photos_fast_overrides = [waste_override, "train.recipe=photos-fast"]
        overrides_by_model = {
            "mnist": ["data.source=datasets/mnist.yaml"],
            "cifar": [f"data.source={project.write_cifar_descriptor()}"],
            "photos": [waste_override],
            "photos-fast": photos_fast_overrides,
            "resnet18": [*photos_fast_overrides, "train.backbone=resnet18.a1_in1k"],
        }
        metrics = project.run_experiment(*overrides_by_model[model_name])
        print(model_name, metrics)
        model_directory.mkdir(parents=True)
        for model_path in project.directory.glob("artifacts/*.onnx"):
            shutil.copy(model_path, model_directory)
        shutil.copy(project.directory / "artifacts/packed/test-paths.json", model_directory)
    return model_directory


def prepare_image_directory(data_directory: Path, image_set_name: str) -> Path:
    """Return the flat directory of an image set, which is created on first use."""
    image_directory = data_directory / CACHE_SUBDIRECTORY / image_set_name
    if image_directory.exists():
        return image_directory
    image_directory.mkdir(parents=True)
    idx_paths = {
        "mnist": data_directory / "mirror/train-images-idx3-ubyte.gz",
        "mnist-test": data_directory / "mirror/t10k-images-idx3-ubyte.gz",
        "fashion": FASHION_TEST_IMAGES_PATH,
    }
    if image_set_name in idx_paths:
        _convert_idx_to_png(idx_paths[image_set_name], image_directory)
    elif image_set_name == "unseen":
        # Holdout images of the model's classes need the fp32 fallback most often.
        model_directory = prepare_model_directory(data_directory, "photos-fast")
        test_paths = json.loads((model_directory / "test-paths.json").read_bytes())
        _link_images([Path(path) for path in test_paths], HOLDOUT_IMAGE_COUNT, image_directory)
    else:
        source_pattern, image_count = LINKED_IMAGE_SETS[image_set_name]
        if source_pattern.startswith(f"{CACHE_SUBDIRECTORY}/"):
            source_set_name = Path(source_pattern).parent.name
            prepare_image_directory(data_directory, source_set_name)
        _link_images(sorted(data_directory.glob(source_pattern)), image_count, image_directory)
    return image_directory


def _convert_idx_to_png(idx_path: Path, output_directory: Path) -> None:
    content = gzip.decompress(idx_path.read_bytes())
    images = np.frombuffer(content, np.uint8, offset=IDX_HEADER_BYTES).reshape(-1, 28, 28)
    for index, image in enumerate(images[:MAX_IDX_IMAGE_COUNT]):
        Image.fromarray(image).save(output_directory / f"{index:05}.png")


def _link_images(paths: list[Path], link_count: int, output_directory: Path) -> None:
    """Create `link_count` hard links, cycling through `paths`."""
    for index, path in enumerate(islice(cycle(paths), link_count)):
        os.link(path, output_directory / f"IMG_{index:07}{path.suffix}")
