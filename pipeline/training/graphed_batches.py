"""Gather and augment training batches in a CUDA graph."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.training import cuda_graphs

logger = logging.getLogger(__name__)


class Batch(NamedTuple):
    images: Tensor
    labels: Tensor


class BatchIndices(NamedTuple):
    rows: Tensor  # indices into the training split
    flip_flags: Tensor  # for each row, 1 if its image is flipped in this epoch


BatchBuilder = Callable[[BatchIndices], Batch]


class GraphedBatchBuilder:
    """Replays `build_batch`, which draws its random numbers from a freshly seeded `generator`."""

    def __init__(self, build_batch: BatchBuilder, generator: torch.Generator) -> None:
        self._build_batch = build_batch
        self._generator = generator
        self._replay: cuda_graphs.Replay | None = None

    def __call__(self, indices: BatchIndices) -> Batch:
        if self._replay is None:
            with cuda_graphs.use_capture_stream(indices.rows.device):
                self._capture_and_check(indices)
        else:
            self._indices.rows.copy_(indices.rows)
            self._indices.flip_flags.copy_(indices.flip_flags)
            self._replay()
        # The next replay overwrites the static buffers.
        return Batch(self._batch.images.clone(), self._batch.labels.clone())

    def _run_eagerly(self) -> None:
        self._batch = self._build_batch(self._indices)

    def _capture_and_check(self, indices: BatchIndices) -> None:
        self._indices = BatchIndices(indices.rows.clone(), indices.flip_flags.clone())
        seed = self._generator.initial_seed()
        expected = self._build_batch(self._indices)
        self._generator.manual_seed(seed)
        try:
            self._replay = cuda_graphs.capture_graph(
                self._run_eagerly, indices.rows.device, self._generator
            )
            self._replay()
            if not all(map(torch.equal, self._batch, expected)):
                raise RuntimeError("the replayed batch differs from the eager batch")
        except RuntimeError as error:
            logger.info(f"Augmenting without a CUDA graph: {cuda_graphs.describe_error(error)}")
            self._replay = self._run_eagerly
            self._batch = expected
