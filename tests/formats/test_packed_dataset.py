"""Writing and loading of packed datasets."""

import numpy as np
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays

from pipeline.formats.packed_dataset import PackedDataset, SplitStream, write_packed_dataset
from pipeline.images.spec import InputSpec


def write_and_load(directory, images):
    """Pack `images` as both the train and the test split, with an empty validation split."""
    spec = InputSpec(*images.shape[1:], "stretch")
    labels = np.arange(len(images))
    stream = SplitStream(batches=[images[:1], images[1:]], labels=labels, ids=labels)
    empty_stream = SplitStream(batches=[], labels=labels[:0], ids=labels[:0])
    streams = {"train": stream, "val": empty_stream, "test": stream}
    write_packed_dataset(directory, "name", ["a"], spec, streams)
    return PackedDataset.load(directory)


@given(arrays(np.uint8, array_shapes(min_dims=3, max_dims=3, max_side=6)))
def test_dataset_round_trips_and_its_fingerprint_depends_on_the_pixels(tmp_path, pixels):
    images = pixels[..., None]
    dataset = write_and_load(tmp_path, images)
    assert np.array_equal(dataset.splits["test"].images, images)
    assert not len(dataset.splits["val"].images)
    assert dataset.fingerprint == write_and_load(tmp_path, images).fingerprint
    assert dataset.fingerprint != write_and_load(tmp_path, ~images).fingerprint
