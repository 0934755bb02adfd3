"""Readers for the IDX, CIFAR-10 and CSV formats. They never unpickle data or extract to disk."""

import gzip
import math
import struct
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from pipeline.config.descriptor import Descriptor
from pipeline.data.holdout import hold_out_last
from pipeline.formats.packed_dataset import Split
from pipeline.images.spec import Pixels
from pipeline.utils.errors import PipelineError

CIFAR_TRAIN_FILES = [f"data_batch_{number}.bin" for number in range(1, 6)]
CIFAR_TEST_FILES = ["test_batch.bin"]
CIFAR_IMAGE_SHAPE = (3, 32, 32)  # channels first, as stored
CIFAR_RECORD_BYTES = 1 + math.prod(CIFAR_IMAGE_SHAPE)  # the label, then the pixels
IDX_UINT8_MAGIC = 0x800  # The magic number of a uint8 file is this plus its dimension count.


class PublishedSplits(NamedTuple):
    train: Split
    test: Split


def read_published_splits(descriptor: Descriptor, paths: dict[str, Path]) -> PublishedSplits:
    """Return the training and test images in their published order. `paths` is keyed by role."""
    if descriptor.format == "idx":
        train = read_idx_pair(paths["train_images"], paths["train_labels"])
        test = read_idx_pair(paths["test_images"], paths["test_labels"])
    elif descriptor.format == "cifar":
        train, test = read_cifar(paths["archive"])
    else:
        train, test = hold_out_last(read_csv(paths["table"]), descriptor.test_per_class or 0)
    if len(train) < 2 or not len(test):
        raise PipelineError(
            f"The dataset has {len(train)} training and {len(test)} test images, but needs at "
            "least 2 and 1."
        )
    max_label = max(train.labels.max(), test.labels.max())
    if max_label >= len(descriptor.classes):
        raise PipelineError(
            f"The dataset contains the label {max_label}, but its descriptor lists only "
            f"{len(descriptor.classes)} classes. Labels start at 0."
        )
    return PublishedSplits(train, test)


def read_idx_pair(images_path: Path, labels_path: Path) -> Split:
    images = _read_idx_array(images_path, dimension_count=3)
    labels = _read_idx_array(labels_path, dimension_count=1)
    if len(images) != len(labels):
        raise PipelineError(
            f"{images_path.name} has {len(images)} images, "
            f"but {labels_path.name} has {len(labels)} labels."
        )
    return Split(images[..., None], labels.astype(np.int64))


def read_cifar(path: Path) -> PublishedSplits:
    """Read the tar archive of the binary version of CIFAR-10."""
    expected_names = CIFAR_TRAIN_FILES + CIFAR_TEST_FILES
    batches = {}
    with _convert_read_errors(path, "a binary CIFAR-10 archive"), tarfile.open(path, "r|*") as tar:
        for member in tar:
            name = PurePosixPath(member.name).name
            if name in expected_names and (stream := tar.extractfile(member)):
                content = np.frombuffer(stream.read(), np.uint8)
                batches[name] = content.reshape(-1, CIFAR_RECORD_BYTES)
        for name in expected_names:
            if name not in batches:
                raise ValueError(f"{name} is missing")
    return PublishedSplits(
        train=_parse_cifar_batches([batches[name] for name in CIFAR_TRAIN_FILES]),
        test=_parse_cifar_batches([batches[name] for name in CIFAR_TEST_FILES]),
    )


def read_csv(path: Path) -> Split:
    """Read a file in which each row holds the pixels of a square grayscale image, then a label."""
    with _convert_read_errors(path, "CSV rows of pixel values and a label"):
        rows = np.loadtxt(path, np.uint8, delimiter=",", ndmin=2)
        size = math.isqrt(rows.shape[1] - 1)
        images = rows[:, :-1].reshape(len(rows), size, size, 1)
        return Split(images, rows[:, -1].astype(np.int64))


def _parse_cifar_batches(batches: list[Pixels]) -> Split:
    records = np.concatenate(batches)
    channels_first = records[:, 1:].reshape(-1, *CIFAR_IMAGE_SHAPE)
    images = np.ascontiguousarray(channels_first.transpose(0, 2, 3, 1))
    return Split(images, records[:, 0].astype(np.int64))


def _read_idx_array(path: Path, dimension_count: int) -> Pixels:
    with _convert_read_errors(path, "an IDX file"):
        content = path.read_bytes()
        if path.suffix == ".gz":
            content = gzip.decompress(content)
        header = struct.Struct(f">{dimension_count + 1}I")
        magic, *shape = header.unpack_from(content)
        if magic != IDX_UINT8_MAGIC + dimension_count:
            raise ValueError(f"it is not a uint8 array with {dimension_count} dimensions")
        return np.frombuffer(content, np.uint8, offset=header.size).reshape(shape)


@contextmanager
def _convert_read_errors(path: Path, format_description: str) -> Iterator[None]:
    """Re-raise I/O and parsing errors as a PipelineError that names the file."""
    try:
        yield
    except (ValueError, EOFError, OSError, struct.error, zlib.error, tarfile.TarError) as error:
        raise PipelineError(
            f"{path.name} cannot be read as {format_description}: {error}"
        ) from error
