import numpy as np

from pipeline.export.novelty import select_reference_rows


def test_reference_rows_include_every_image_of_a_rare_class():
    labels = np.repeat([0, 1], [5000, 30])
    reference_labels = labels[select_reference_rows(labels)]
    assert np.bincount(reference_labels).tolist() == [500, 30]
