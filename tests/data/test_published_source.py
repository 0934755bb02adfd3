"""PublishedSource, with the bundled dataset descriptors."""

import gzip
from pathlib import Path

import numpy as np
import pytest

from pipeline.config.descriptor import load_descriptor
from pipeline.data.download import fetch_files
from pipeline.data.holdout import SplitConfig
from pipeline.data.manifest import PublishedManifest
from pipeline.data.published_source import PublishedSource
from pipeline.data.readers import read_published_splits
from pipeline.images.ink.detection import is_ink_dataset
from pipeline.utils.errors import PipelineError
from tests.support import INK_SPEC, ROOT

# Installed by Debian's dataset-fashion-mnist package.
FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
IDX_IMAGE_HEADER_BYTES = 16


def create_published_source(dataset_name):
    descriptor = load_descriptor(ROOT / f"datasets/{dataset_name}.yaml")
    return PublishedSource(PublishedManifest(descriptor, fetch_files(dataset_name, descriptor)))


def read_split_images(dataset_name, seed):
    streams = create_published_source(dataset_name).create_streams(INK_SPEC, SplitConfig(seed=seed))
    return {split: np.concatenate(list(stream.batches)) for split, stream in streams.items()}


def test_split_seed_changes_the_validation_split_but_not_the_test_split():
    first = read_split_images("mnist-5k", seed=0)
    second = read_split_images("mnist-5k", seed=1)
    assert [len(images) for images in first.values()] == [3600, 400, 1000]
    assert np.array_equal(first["test"], second["test"])
    assert not np.array_equal(first["val"], second["val"])


def test_mnist_test_split_equals_the_published_file(real_data, monkeypatch):
    monkeypatch.setenv("PIPELINE_MIRROR", str(real_data / "mirror"))
    test_images = read_split_images("mnist", seed=0)["test"]
    content = gzip.decompress((real_data / "mirror/t10k-images-idx3-ubyte.gz").read_bytes())
    assert test_images.tobytes() == content[IDX_IMAGE_HEADER_BYTES:]


def test_mnist_files_are_rejected_as_fashion_mnist(real_data, tmp_path, monkeypatch):
    monkeypatch.setenv("PIPELINE_MIRROR", str(real_data / "mirror"))
    monkeypatch.setenv("PIPELINE_CACHE", str(tmp_path))
    with pytest.raises(PipelineError, match="a different file"):
        create_published_source("fashion-mnist")


@pytest.mark.skipif(
    not FASHION_MNIST_DIRECTORY.exists(), reason="dataset-fashion-mnist is not installed"
)
def test_fashion_mnist_is_not_detected_as_ink(monkeypatch):
    monkeypatch.setenv("PIPELINE_MIRROR", str(FASHION_MNIST_DIRECTORY))
    source = create_published_source("fashion-mnist")
    assert source.default_fit_mode == "stretch"
    train_images = read_published_splits(source.descriptor, source.paths).train.images
    assert not is_ink_dataset(train_images[:60])
