"""Holdout splits of in-memory datasets."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline.data.holdout import hold_out_fraction
from pipeline.formats.packed_dataset import Split


@given(st.lists(st.integers(0, 4), min_size=1, max_size=200), st.floats(0, 0.5), st.integers(0, 99))
def test_holdout_is_a_stratified_reproducible_partition(labels, fraction, seed):
    split = Split(np.arange(len(labels)), np.array(labels))
    remaining, holdout = hold_out_fraction(split, fraction, seed)
    _, repeated_holdout = hold_out_fraction(split, fraction, seed)
    assert sorted([*remaining.images, *holdout.images]) == list(split.images)
    assert np.array_equal(holdout.images, repeated_holdout.images)
    for label in set(labels):
        assert label in remaining.labels
        assert abs((holdout.labels == label).sum() - fraction * labels.count(label)) <= 0.5
