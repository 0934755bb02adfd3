"""The Lightning data module. Batches are gathered on the device, or streamed to it from disk."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache, partial

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor

from pipeline.config.recipe import AugmentationConfig, TrainingConfig
from pipeline.formats.packed_dataset import PackedDataset, Split
from pipeline.training import collectives
from pipeline.training.augmentation import augment_batch
from pipeline.training.graphed_batches import Batch, BatchBuilder, BatchIndices, GraphedBatchBuilder

MAX_VALIDATION_BATCH_SIZE = 500
MAX_VALIDATION_BATCH_VALUES = 1 << 22


class RandomStream(IntEnum):
    SHUFFLE = 0
    FLIP = 1
    AUGMENTATION = 2


@dataclass
class BatchLoader:
    """The part of a DataLoader that Lightning needs: a length and an iterator."""

    batch_count: int
    create_iterator: Callable[[], Iterator[Batch]]

    def __len__(self) -> int:
        return self.batch_count

    def __iter__(self) -> Iterator[Batch]:
        return self.create_iterator()


class DeviceSplit:
    """A split whose images are copied to the GPU if they fit, and otherwise stay memory-mapped."""

    def __init__(self, split: Split, device: torch.device) -> None:
        self.labels = torch.tensor(split.labels, device=device)
        with warnings.catch_warnings(action="ignore"):  # torch warns that the map is read-only
            self.images = torch.from_numpy(split.images)
        if device.type == "cuda":
            free_bytes, _ = torch.cuda.mem_get_info(device)
            if self.images.nbytes < free_bytes / 3:
                self.images = self.images.to(device)

    def select_rows(self, rows: Tensor) -> Batch:
        images = self.images.index_select(0, rows.to(self.images.device))
        return Batch(images.to(self.labels.device), self.labels[rows])


class TrainingDataModule(pl.LightningDataModule):
    trainer: pl.Trainer

    def __init__(
        self, dataset: PackedDataset, config: TrainingConfig, seed: int, use_graphs: bool = False
    ) -> None:
        super().__init__()
        self.dataset = dataset
        self.config = config
        self.seed = seed
        self.use_graphs = use_graphs
        self.batch_size = int(config.batch_size)
        self.step_count = config.steps or 0
        # The last partial batch is dropped. It holds different images in each epoch.
        self.steps_per_epoch = len(dataset.splits["train"]) // self.batch_size
        self.augmentation = config.augment
        if dataset.input.fit != "ink":
            self.augmentation = config.augment.remove_ink_augmentations()
        self.final_augmentation = AugmentationConfig(european=self.augmentation.european)

    def train_dataloader(self) -> BatchLoader:
        """Present all steps as one Lightning epoch, which starts at the restored global step."""
        device = self.trainer.strategy.root_device
        return BatchLoader(
            self.step_count, lambda: self.iterate_training_batches(device, self.trainer.global_step)
        )

    def val_dataloader(self) -> BatchLoader:
        return self.create_validation_batches(self.trainer.strategy.root_device)

    def iterate_training_batches(
        self, device: torch.device, first_step: int = 0
    ) -> Iterator[Batch]:
        split = DeviceSplit(self.dataset.splits["train"], device)
        image_count = len(split.labels)
        digit_by_label = torch.tensor(_map_classes_to_digits(self.dataset.classes), device=device)
        generator = torch.Generator(device)

        def build_batch(config: AugmentationConfig, size: int, indices: BatchIndices) -> Batch:
            images, labels = split.select_rows(indices.rows)
            digits = digit_by_label[labels]
            images = augment_batch(images, digits, indices.flip_flags, config, generator, size)
            return Batch(images, labels)

        @lru_cache(maxsize=1)
        def get_batch_builder(config: AugmentationConfig, size: int) -> BatchBuilder:
            builder = partial(build_batch, config, size)
            if self.use_graphs and split.images.device == split.labels.device:
                return GraphedBatchBuilder(builder, generator)
            return builder

        # Flipping each image in alternate epochs repeats less than random flips (Jordan, 2024).
        self._seed_generator(generator, RandomStream.FLIP)
        initial_flips = torch.randint(2, (image_count,), generator=generator, device=device)
        for step in range(first_step, self.step_count):
            epoch, batch_index = divmod(step, self.steps_per_epoch)
            if batch_index == 0 or step == first_step:
                self._seed_generator(generator, RandomStream.SHUFFLE, epoch)
                order = torch.randperm(image_count, generator=generator, device=device)
                flip_flags = (initial_flips + epoch) % 2
            start = batch_index * self.batch_size
            rows = collectives.get_shard(order[start : start + self.batch_size])
            builder = get_batch_builder(self._get_augmentation(step), self._get_image_size(step))
            self._seed_generator(generator, RandomStream.AUGMENTATION, step, collectives.get_rank())
            yield builder(BatchIndices(rows, flip_flags[rows]))

    def create_validation_batches(self, device: torch.device) -> BatchLoader:
        split = DeviceSplit(self.dataset.splits["val"], device)
        values_per_image = self.dataset.splits["train"].images[0].size
        batch_size = min(MAX_VALIDATION_BATCH_SIZE, MAX_VALIDATION_BATCH_VALUES // values_per_image)
        global_batch_size = max(1, batch_size) * collectives.get_world_size()
        rows = torch.arange(len(split.labels), device=device)
        shards = [collectives.get_shard(batch_rows) for batch_rows in rows.split(global_batch_size)]
        return BatchLoader(len(shards), lambda: map(split.select_rows, shards))

    def _get_augmentation(self, step: int) -> AugmentationConfig:
        if step < (1 - self.config.settle) * self.step_count:
            return self.augmentation
        return self.final_augmentation

    def _get_image_size(self, step: int) -> int:
        """Return the size under progressive resizing, or 0 for the input size."""
        sizes = self.config.sizes or [0]
        return sizes[((step + 1) * len(sizes) - 1) // self.step_count]

    def _seed_generator(
        self, generator: torch.Generator, stream: RandomStream, counter: int = 0, rank: int = 0
    ) -> None:
        """Derive the state from the epoch or step, so that checkpoints need not store it."""
        seed_sequence = np.random.SeedSequence([self.seed, counter, stream, rank])
        generator.manual_seed(int(seed_sequence.generate_state(1)[0]))


def _map_classes_to_digits(classes: list[str]) -> list[int]:
    """Return each class's digit, or -1. Classes named 0, 1, 2 are digits only if all ten exist."""
    if sorted(classes) == list("0123456789"):
        return [int(name) for name in classes]
    return [-1] * len(classes)
