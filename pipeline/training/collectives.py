"""Collective operations between the ranks of a distributed training.

With a single process, each function is the identity or does nothing.
"""

from typing import Any, TypeVar

import torch
from torch import distributed

T = TypeVar("T")


def get_rank() -> int:
    """Return this process's rank. Only rank 0 reports metrics and keeps checkpoints."""
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def get_shard(rows: torch.Tensor) -> torch.Tensor:
    """Return this rank's rows. Shards may differ in size, so that no row is repeated or dropped."""
    return rows[get_rank() :: get_world_size()]


def gather_from_all_ranks(value: T) -> list[T]:
    """Return every process's `value`, in rank order."""
    values: list[Any] = [value] * get_world_size()
    if get_world_size() > 1:
        distributed.all_gather_object(values, value)
    return values


def broadcast_from_rank_zero(value: T) -> T:
    values = [value]
    if get_world_size() > 1:
        distributed.broadcast_object_list(values)
    return values[0]


def broadcast_buffers(module: torch.nn.Module) -> None:
    """Overwrite this rank's batch norm statistics with rank 0's, which are the ones exported."""
    if get_world_size() > 1:
        for buffer in module.buffers():
            distributed.broadcast(buffer, 0)
