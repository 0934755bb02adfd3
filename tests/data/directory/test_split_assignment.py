"""Properties of the hash-based assignment of images to splits."""

from collections import Counter, defaultdict
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.data.directory.split_assignment import (
    ImageRecord,
    _hash_to_unit_interval,
    assign_splits,
)
from pipeline.data.holdout import SplitConfig
from pipeline.formats.packed_dataset import SPLITS


class Sample(NamedTuple):
    label: int
    image_id: int  # Samples with the same ID are duplicates.
    resolution: int  # The duplicate with the highest resolution is the original.
    writer_id: int


SEEDS = st.integers(0, 2**32 - 1)
SAMPLE_LISTS = st.lists(
    st.builds(Sample, st.integers(0, 2), st.integers(0, 40), st.integers(0, 2), st.integers(0, 9)),
    min_size=20,
    max_size=120,
)


def create_distinct_records(count, class_count=1):
    return [ImageRecord(index % class_count, str(index), str(index)) for index in range(count)]


def create_records(samples, group_by_writer=False):
    max_resolution = defaultdict(int)
    for sample in samples:
        max_resolution[sample.image_id] = max(max_resolution[sample.image_id], sample.resolution)
    return [
        ImageRecord(
            label=sample.label,
            digest=f"{sample.image_id}.{sample.resolution}",
            canonical_digest=f"{sample.image_id}.{max_resolution[sample.image_id]}",
            group=str(sample.writer_id) if group_by_writer else "",
        )
        for sample in samples
    ]


@given(st.floats(0, 0.5), SEEDS)
def test_splits_match_their_fractions_and_val_fraction_does_not_affect_test(val_fraction, seed):
    images = create_distinct_records(1500)
    splits = assign_splits(images, SplitConfig(val_fraction=val_fraction, seed=seed))
    without_val = assign_splits(images, SplitConfig(val_fraction=0, seed=seed))
    assert [split == "test" for split in splits] == [split == "test" for split in without_val]
    assert splits.count("test") / 1500 == pytest.approx(0.15, abs=0.04)
    assert splits.count("val") / 1500 == pytest.approx(0.85 * val_fraction, abs=0.05)


@given(SEEDS)
def test_class_of_ten_images_occurs_in_every_split(seed):
    images = create_distinct_records(50, class_count=5)
    splits = assign_splits(images, SplitConfig(seed=seed))
    assert len({(image.label, split) for image, split in zip(images, splits, strict=True)}) == 15


@given(SAMPLE_LISTS, st.integers(10, 19), SEEDS)
def test_adding_images_or_duplicates_moves_no_training_image_to_test(samples, initial_count, seed):
    samples = [sample._replace(label=sample.image_id % 3) for sample in samples]
    config = SplitConfig(seed=seed)
    splits_before = assign_splits(create_records(samples[:initial_count]), config)
    splits_after = assign_splits(create_records(samples), config)
    assert ("train", "test") not in set(zip(splits_before, splits_after, strict=False))


@pytest.mark.parametrize("image_count", [3, 4, 5])
@pytest.mark.parametrize("is_grouped", [False, True])
def test_smallest_classes_occur_in_every_split_for_any_seed(image_count, is_grouped):
    images = create_distinct_records(2 * image_count, class_count=2)
    if is_grouped:
        images = [image._replace(group=str(index // 2)) for index, image in enumerate(images)]
    for seed in range(1000):
        splits = assign_splits(images, SplitConfig(seed=seed))
        assert set(splits[::2]) == set(splits[1::2]) == set(SPLITS), seed


def test_two_images_suffice_without_a_validation_split():
    for seed in range(300):
        splits = assign_splits(create_distinct_records(2), SplitConfig(val_fraction=0, seed=seed))
        assert sorted(splits) == ["test", "train"], seed


def assign_by_hash(images, seed):
    """Return the splits of one class under the released rule, which may leave a split empty."""
    hashes = [_hash_to_unit_interval(image.digest, seed) for image in images]
    splits = []
    for value in hashes:
        if value < 0.15 or value == min(hashes):
            splits.append("test")
        else:
            splits.append("val" if value > 1 - 0.085 or value == max(hashes) else "train")
    return splits


@pytest.mark.parametrize("image_count", [3, 4, 20])
def test_class_that_the_hashes_alone_can_split_keeps_its_splits(image_count):
    images = create_distinct_records(image_count)
    for seed in range(500):
        expected = assign_by_hash(images, seed)
        if set(expected) == set(SPLITS):
            assert assign_splits(images, SplitConfig(seed=seed)) == expected, seed


def test_growing_a_small_class_moves_a_training_image_to_test_only_if_unavoidable():
    images = create_distinct_records(12)
    for seed in range(1000):
        splits_before = assign_splits(images[:3], SplitConfig(seed=seed))
        splits_after = assign_splits(images, SplitConfig(seed=seed))
        if splits_after[splits_before.index("train")] == "test":
            assert assign_by_hash(images[:3], seed) == ["test"] * 3, seed


@given(SAMPLE_LISTS, st.booleans(), st.sampled_from([None, 4]), SEEDS)
def test_duplicates_and_groups_never_span_generated_splits(
    samples, group_by_writer, train_per_class, seed
):
    images = create_records(samples, group_by_writer)
    config = SplitConfig(train_per_class=train_per_class, seed=seed)
    splits_by_key = defaultdict(set)
    for image, assignment in zip(images, assign_splits(images, config), strict=True):
        for key in (image.canonical_digest, image.group):
            if key and assignment in SPLITS:
                splits_by_key[key].add(assignment)
    assert max(map(len, splits_by_key.values())) == 1


@given(st.lists(st.sampled_from(SPLITS), min_size=10, max_size=60), SEEDS)
def test_predefined_splits_are_preserved(predefined_splits, seed):
    records = create_distinct_records(len(predefined_splits))
    images = [
        record._replace(predefined_split=split)
        for record, split in zip(records, predefined_splits, strict=True)
    ]
    for image, split in zip(images, assign_splits(images, SplitConfig(seed=seed)), strict=True):
        is_generated_holdout = image.predefined_split == "train" and split not in predefined_splits
        assert split == image.predefined_split or is_generated_holdout


@given(SEEDS)
def test_train_per_class_is_exact(seed):
    images = create_distinct_records(220, class_count=10)
    splits = assign_splits(images, SplitConfig(train_per_class=17, seed=seed))
    counts = Counter((image.label, split) for image, split in zip(images, splits, strict=True))
    counts_per_class = {(split, count) for (_, split), count in counts.items()}
    assert counts_per_class == {("train", 17), ("val", 2), ("test", 3)}
