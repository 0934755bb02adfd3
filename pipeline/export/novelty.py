"""The novelty score: the cosine distance from an image's features to the nearest reference image.

The reference images are a sample of the training split.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pipeline.formats.packed_dataset import Labels
from pipeline.models.inference import Features

TARGET_REFERENCE_COUNT = 1000  # exceeded only to reach MIN_REFERENCES_PER_CLASS
MIN_REFERENCES_PER_CLASS = 20
MAX_REFERENCE_COUNT = 20_000
MAX_SVD_ROWS = 1000
# Features are projected to an eighth of their length, or scoring a small network would slow down.
REDUCTION_FACTOR = 8
MIN_COMPONENT_COUNT = 64
DUPLICATE_SIMILARITY = 0.999  # two images with a higher cosine similarity are duplicates
DISTANCE_BATCH_SIZE = 1000


class NoveltyScorer(nn.Module):
    """Stores the reference features projected onto their principal components.

    The part of an image's features outside that subspace increases its distance.
    """

    # These two names are also the names of ONNX initializers.
    axes: Tensor  # the principal components, [features, components]
    kept: Tensor  # the projected unit-length reference features, [components, references]

    def __init__(self, reference_features: Features) -> None:
        super().__init__()
        unit_features = _normalize_rows(torch.tensor(reference_features).float())
        reference_count, feature_count = unit_features.shape
        target_component_count = max(MIN_COMPONENT_COUNT, feature_count // REDUCTION_FACTOR)
        component_count = min(reference_count, feature_count, target_component_count)
        svd_sample = unit_features[:: math.ceil(reference_count / MAX_SVD_ROWS)]
        components = torch.linalg.svd(svd_sample, full_matrices=False).Vh
        self.register_buffer("axes", components[:component_count].T.contiguous())
        self.register_buffer("kept", _normalize_rows(unit_features @ self.axes).T.contiguous())

    def forward(self, features: Tensor) -> Tensor:
        return 1 - self._compute_similarities(features).amax(1)

    def compute_reference_distances(self, reference_features: Features) -> NDArray[np.float32]:
        """Return each reference image's distance to the nearest one that is not its duplicate."""
        unit_features = _normalize_rows(torch.tensor(reference_features).float())
        distances = []
        for batch in unit_features.split(DISTANCE_BATCH_SIZE):
            is_duplicate = batch @ unit_features.T > DUPLICATE_SIMILARITY
            similarities = self._compute_similarities(batch).masked_fill(is_duplicate, 0)
            distances.append(1 - similarities.amax(1))
        return torch.cat(distances).numpy()

    def _compute_similarities(self, features: Tensor) -> Tensor:
        """Return the cosine similarity to each reference image, [batch, references]."""
        return _normalize_rows(features) @ self.axes @ self.kept


def select_reference_rows(labels: Labels) -> NDArray[np.intp]:
    """Return evenly spaced rows of each class, so that a rare class is not scored as unknown."""
    class_indices = np.unique(labels)
    class_count = len(class_indices)
    rows_per_class = max(TARGET_REFERENCE_COUNT // class_count, MIN_REFERENCES_PER_CLASS)
    rows_per_class = min(rows_per_class, MAX_REFERENCE_COUNT // class_count)
    if len(labels) <= TARGET_REFERENCE_COUNT:
        return np.arange(len(labels))
    selected_rows = []
    for class_index in class_indices:
        class_rows = np.flatnonzero(labels == class_index)
        step = math.ceil(len(class_rows) / rows_per_class)
        selected_rows.append(class_rows[::step])
    return np.concatenate(selected_rows)


def _normalize_rows(rows: Tensor) -> Tensor:
    """Scale each row to unit L2 norm."""
    return rows / (rows.square().sum(1, keepdim=True) + 1e-12).sqrt()
