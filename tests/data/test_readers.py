"""The IDX and CIFAR-10 readers."""

import gzip
import io
import struct
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from pipeline.data.readers import CIFAR_TEST_FILES, CIFAR_TRAIN_FILES, read_cifar, read_idx_pair
from pipeline.utils.errors import PipelineError

IMAGE_BATCHES = arrays(np.uint8, array_shapes(min_dims=3, max_dims=3, max_side=6))
CIFAR_FILES = CIFAR_TRAIN_FILES + CIFAR_TEST_FILES


def write_idx(path, values, missing_byte_count=0):
    header = struct.pack(f">{values.ndim + 1}I", 0x800 + values.ndim, *values.shape)
    content = header + values.tobytes()
    path.write_bytes(gzip.compress(content[: len(content) - missing_byte_count]))
    return path


@given(IMAGE_BATCHES)
def test_idx_files_round_trip(tmp_path, images):
    labels = images[:, 0, 0]
    images_path = write_idx(tmp_path / "images.gz", images)
    labels_path = write_idx(tmp_path / "labels.gz", labels)
    split = read_idx_pair(images_path, labels_path)
    assert np.array_equal(split.images[..., 0], images)
    assert np.array_equal(split.labels, labels)


@given(IMAGE_BATCHES, st.integers(1, 17))
def test_truncated_idx_file_is_named_in_the_error(tmp_path, images, missing_byte_count):
    images_path = write_idx(tmp_path / "images.gz", images, missing_byte_count)
    labels_path = write_idx(tmp_path / "labels.gz", images[:, 0, 0])
    with pytest.raises(PipelineError, match=r"images\.gz cannot be read"):
        read_idx_pair(images_path, labels_path)


@given(st.integers(0, 999), st.permutations(CIFAR_FILES))
def test_cifar_batches_round_trip_in_any_archive_order(tmp_path, seed, member_names):
    images = np.random.default_rng(seed).integers(0, 256, (6, 32, 32, 3), np.uint8)
    archive_path = tmp_path / "cifar.tar.gz"
    with tarfile.open(archive_path, "w:gz") as archive:
        for name in member_names:
            label = CIFAR_FILES.index(name)
            record = bytes([label]) + images[label].transpose(2, 0, 1).tobytes()
            member = tarfile.TarInfo(f"batches/{name}")
            member.size = len(record)
            archive.addfile(member, io.BytesIO(record))
    train, test = read_cifar(archive_path)
    assert np.array_equal(np.concatenate([train.images, test.images]), images)
    assert [*train.labels, *test.labels] == [0, 1, 2, 3, 4, 5]
