"""Save the training state periodically, so that a resumed training ends with the same weights."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO

from pipeline.models.inference import Features
from pipeline.training import collectives
from pipeline.utils.files import write_atomically

MIN_INTERVAL_SECONDS = 3.0
MAX_TIME_FRACTION = 0.02  # of the training time that saving may take
FEATURE_BLOCK_SIZE = 1024  # images per cached feature file


class CheckpointManager(pl.Callback):
    """`before_save` runs before each checkpoint, so that the caller can save matching state."""

    def __init__(self, directory: Path, before_save: Callable[[], None] = lambda: None) -> None:
        self.directory = directory
        self.before_save = before_save
        self.path = directory / "last.ckpt"
        self.restored_seconds = 0.0  # the training time that the restored state represents
        self._start_time = time.perf_counter()
        self._next_save_time = self._start_time + MIN_INTERVAL_SECONDS

    def load_or_compute_features(
        self, split_name: str, image_count: int, compute: Callable[[slice], Features]
    ) -> Features:
        """Cache the features in blocks, because they can take much longer than the training."""
        blocks = []
        for start in range(0, image_count, FEATURE_BLOCK_SIZE):
            path = self.directory / f"{split_name}-{start}.npz"
            is_cached = path.exists()
            if not is_cached:
                start_time = time.perf_counter()
                features = compute(slice(start, start + FEATURE_BLOCK_SIZE))
                with write_atomically(path) as temp_path, temp_path.open("wb") as stream:
                    np.savez(stream, features=features, seconds=time.perf_counter() - start_time)
            with np.load(path) as block:
                blocks.append(block["features"])
                if is_cached:
                    self.restored_seconds += float(block["seconds"])
        return np.concatenate(blocks)

    def get_resume_path(self) -> Path | None:
        """Return the checkpoint path, or None. Rank 0 broadcasts its file to the other ranks."""
        if collectives.get_world_size() > 1:
            local_content = self.path.read_bytes() if self.path.exists() else b""
            content = collectives.broadcast_from_rank_zero(local_content)
            if content and collectives.get_rank() > 0:
                self.path.write_bytes(content)
        return self.path if self.path.exists() else None

    def save_if_due(self, trainer: pl.Trainer) -> None:
        now = time.perf_counter()
        is_due = collectives.broadcast_from_rank_zero(now >= self._next_save_time)
        if is_due and not trainer.should_stop:
            self.before_save()
            trainer.save_checkpoint(self.path, weights_only=False)
            save_seconds = time.perf_counter() - now
            self._next_save_time = now + max(MIN_INTERVAL_SECONDS, save_seconds / MAX_TIME_FRACTION)

    def on_save_checkpoint(
        self, trainer: pl.Trainer, _: object, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["seconds"] = self.restored_seconds + time.perf_counter() - self._start_time
        device = trainer.strategy.root_device
        rng_states = {"cpu": torch.get_rng_state()}  # dropout draws from the default generators
        if device.type == "cuda":
            rng_states["cuda"] = torch.cuda.get_rng_state(device)
        checkpoint["rng_states"] = collectives.gather_from_all_ranks(rng_states)

    def on_load_checkpoint(
        self, trainer: pl.Trainer, _: object, checkpoint: dict[str, Any]
    ) -> None:
        self.restored_seconds = checkpoint["seconds"]
        rng_states = checkpoint["rng_states"][collectives.get_rank()]
        torch.set_rng_state(rng_states["cpu"])
        if "cuda" in rng_states:
            torch.cuda.set_rng_state(rng_states["cuda"], trainer.strategy.root_device)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's default moves the file across file systems, which is not atomic."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, *_: Any, **__: Any) -> None:
        with write_atomically(Path(path)) as temp_path, temp_path.open("wb") as stream:
            torch.save(checkpoint, stream)
            stream.flush()
            os.fsync(stream.fileno())
