"""The `DataSource` for a published dataset, such as MNIST, that a descriptor defines."""

import hashlib
import math
from functools import cached_property

import numpy as np

from pipeline.data.holdout import SplitConfig, hold_out_fraction
from pipeline.data.manifest import PublishedManifest
from pipeline.data.readers import PublishedSplits, read_published_splits
from pipeline.formats.data_check import DataCheck
from pipeline.formats.packed_dataset import Split, SplitStream, compute_image_ids
from pipeline.images.ink.color_detection import has_color_defined_classes
from pipeline.images.ink.detection import SAMPLE_SIZE, is_ink_dataset
from pipeline.images.preprocess import preprocess_images
from pipeline.images.spec import FitMode, InputSpec

MAX_PREPROCESS_BATCH_BYTES = 1 << 26


class PublishedSource:
    """A published dataset. Its files are not read until the images are needed."""

    def __init__(self, manifest: PublishedManifest) -> None:
        self.descriptor = manifest.descriptor
        self.paths = manifest.paths
        self.classes = self.descriptor.classes
        self.data_check = DataCheck()  # Stays empty, because only directories are checked.

    @cached_property
    def default_fit_mode(self) -> FitMode:
        if self.descriptor.fit:
            return self.descriptor.fit
        train = self._splits.train
        order = np.random.RandomState(0).permutation(len(train))
        if not is_ink_dataset(train.images[order[:SAMPLE_SIZE]]):
            return "stretch"
        needs_color = has_color_defined_classes(
            self.classes,
            lambda label: (train.images[index] for index in order[train.labels[order] == label]),
        )
        return "stretch" if needs_color else "ink"

    def select_default_recipe(self, fit: FitMode | None) -> str:
        return "cifar-fast" if self.descriptor.format == "cifar" else "digits"

    def create_streams(self, spec: InputSpec, split_config: SplitConfig) -> dict[str, SplitStream]:
        """Return a stream per split: test as published, and val drawn from the training images."""
        train, val = hold_out_fraction(
            self._splits.train, split_config.val_fraction, split_config.seed
        )
        return {
            "train": _create_stream(train, spec, include_ids=False),
            "val": _create_stream(val, spec, include_ids=True),
            "test": _create_stream(self._splits.test, spec, include_ids=True),
        }

    @cached_property
    def _splits(self) -> PublishedSplits:
        return read_published_splits(self.descriptor, self.paths)


def _create_stream(split: Split, spec: InputSpec, include_ids: bool) -> SplitStream:
    digests = []
    if include_ids:
        digests = [hashlib.sha256(image.data).hexdigest() for image in split.images]
    batch_size = MAX_PREPROCESS_BATCH_BYTES // math.prod(spec.shape)
    batches = (
        preprocess_images(split.images[start : start + batch_size], spec).images
        for start in range(0, len(split), batch_size)
    )
    return SplitStream(batches, split.labels, compute_image_ids(digests))
