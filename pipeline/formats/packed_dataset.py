"""The output of the preprocess stage: dataset.json and a few memory-mappable arrays per split."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.images.spec import InputSpec, Pixels

Labels = NDArray[np.int64]
ImageIds = NDArray[np.uint64]

SPLITS = ("train", "val", "test")
DATASET_METADATA_FILE = "dataset.json"
CPU_BATCH_VALUES = 1 << 19  # the maximum number of array elements in a batch on a CPU
MAX_BATCH_SIZE = 256


@dataclass(frozen=True)
class DatasetMetadata:
    """The schema of dataset.json. The field names are the stored keys."""

    name: str  # the dataset name: that of the source directory or the descriptor file
    classes: list[str]  # the class names, in label order
    input: InputSpec  # the preprocessing that was applied to the images
    fingerprint: str  # the SHA-256 of the classes, `input`, the split sizes, pixels and labels

    def save(self, directory: Path) -> None:
        (directory / DATASET_METADATA_FILE).write_text(json.dumps(asdict(self), indent=2))

    @classmethod
    def load(cls, directory: Path) -> Self:
        values = json.loads((directory / DATASET_METADATA_FILE).read_bytes())
        values["input"] = InputSpec(**values["input"])
        return cls(**values)


@dataclass(frozen=True)
class Split:
    images: NDArray[Any]  # [count, height, width, channels], or the images' backbone features
    labels: Labels  # indices into the class list

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, selection: NDArray[np.bool_] | slice) -> "Split":
        return Split(self.images[selection], self.labels[selection])


@dataclass(frozen=True)
class SplitStream:
    """A split whose images are produced in batches, so that it need not fit in memory."""

    batches: Iterable[Pixels]
    labels: Labels
    ids: ImageIds  # content hashes that are independent of the recipe; empty for the train split
    paths: list[str] = field(default_factory=list)  # empty for a published dataset


@dataclass(frozen=True)
class PackedDataset:
    """The splits of a dataset, with the fields of its `DatasetMetadata`."""

    name: str
    classes: list[str]
    input: InputSpec
    splits: dict[str, Split]
    fingerprint: str

    @classmethod
    def load(cls, directory: Path) -> Self:
        metadata = DatasetMetadata.load(directory)
        splits = {
            # Read-only, because Linux rejects a writable mapping that is larger than memory.
            split: Split(
                images=np.load(directory / f"{split}-images.npy", mmap_mode="r"),
                labels=np.load(directory / f"{split}-labels.npy"),
            )
            for split in SPLITS
        }
        return cls(metadata.name, metadata.classes, metadata.input, splits, metadata.fingerprint)


def load_paths(directory: Path) -> dict[str, list[str]]:
    """Return each split's image paths in array order. They are empty for a published dataset."""
    return {split: json.loads((directory / f"{split}-paths.json").read_bytes()) for split in SPLITS}


def load_ids(directory: Path) -> dict[str, ImageIds]:
    return {split: np.load(directory / f"{split}-ids.npy") for split in SPLITS}


def compute_image_ids(digests: Iterable[str]) -> ImageIds:
    """Return the first 64 bits of each hexadecimal digest."""
    return np.array([int(digest[:16], 16) for digest in digests], np.uint64)


def write_packed_dataset(
    directory: Path,
    name: str,
    classes: list[str],
    spec: InputSpec,
    streams: Mapping[str, SplitStream],
) -> None:
    """Consume `streams`, and write their arrays and dataset.json into `directory`."""
    split_sizes = [len(streams[split].labels) for split in SPLITS]
    fingerprint = hashlib.sha256(json.dumps([classes, asdict(spec), split_sizes]).encode())
    for split, image_count in zip(SPLITS, split_sizes, strict=True):
        stream = streams[split]
        with (directory / f"{split}-images.npy").open("wb") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": (image_count, *spec.shape)}
            np.lib.format.write_array_header_1_0(file, header)
            for batch in map(np.ascontiguousarray, stream.batches):
                fingerprint.update(batch.data)
                file.write(batch.data)
        fingerprint.update(np.ascontiguousarray(stream.labels).data)
        np.save(directory / f"{split}-labels.npy", stream.labels)
        np.save(directory / f"{split}-ids.npy", stream.ids)
        (directory / f"{split}-paths.json").write_bytes(json.dumps(stream.paths).encode())
    DatasetMetadata(name, classes, spec, fingerprint.hexdigest()).save(directory)


def iterate_batches(
    images: NDArray[Any], max_elements: int = CPU_BATCH_VALUES
) -> Iterator[NDArray[Any]]:
    """Yield batches of at most `max_elements` array elements, but at least one image.

    That is hundreds of digits or a few photos, which keeps a network's activations small.
    """
    batch_size = _limit_image_count(images, MAX_BATCH_SIZE, max_elements)
    return (images[start : start + batch_size] for start in range(0, len(images), batch_size))


def sample_evenly(images: NDArray[Any], max_count: int, max_elements: int) -> NDArray[Any]:
    """Return evenly spaced images, so that all classes are represented even in sorted data.

    The stride is rounded down, so the result can exceed either limit by up to a factor of two.
    """
    count = _limit_image_count(images, max_count, max_elements)
    stride = max(1, len(images) // count)
    return images[::stride]


def _limit_image_count(images: NDArray[Any], max_count: int, max_elements: int) -> int:
    """Return the largest number of images within both limits, but at least 1."""
    elements_per_image = max(1, images[:1].size)
    return max(1, min(max_count, max_elements // elements_per_image))
