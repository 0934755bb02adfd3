"""Select the accelerator, the number of processes and the precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from pipeline.config.recipe import Recipe
from pipeline.utils.cpu import count_usable_cores
from pipeline.utils.errors import PipelineError

FP32_PRECISION = "32-true"


@dataclass(frozen=True)
class DeviceConfig:
    accelerator: str  # cpu, cuda or mps
    precision: Any = "auto"  # or one of Lightning's precision names
    device_count: int = 1  # per machine
    machine_count: int = 1
    compile: bool | None = None  # None compiles only a long training on a GPU
    cuda_graphs: bool | None = None  # None enables them on CUDA; elsewhere, True emulates replays

    @property
    def process_count(self) -> int:
        return self.device_count * self.machine_count

    def resolve_for_recipe(self, recipe: Recipe) -> Self:
        """Replace precision `auto`, after checking that the recipe supports the process count."""
        if self.process_count > 1:
            _check_distributed_support(recipe, self.process_count)
        if self.precision != "auto":
            return self
        if recipe.requires_fp32 or recipe.is_frozen:  # a head alone is no faster in half precision
            return replace(self, precision=FP32_PRECISION)
        return replace(self, precision=_select_fastest_precision(self.accelerator))


def select_device(
    accelerator: str = "auto",
    precision: str = "auto",
    device_count: int = 1,
    machine_count: int = 1,
    compile: bool | None = None,
) -> DeviceConfig:
    limit_threads()
    available_counts = {
        "cuda": torch.cuda.device_count(),
        "mps": torch.mps.device_count(),
        "cpu": device_count,
    }
    if accelerator == "auto":
        accelerator = next(name for name, count in available_counts.items() if count)
    available_count = available_counts[accelerator]
    if not available_count:
        raise PipelineError(
            f"train.device is {accelerator}, but torch {torch.__version__} finds no such device. "
            "Install a torch build that supports it, or set train.device to auto."
        )
    if device_count > available_count:
        raise PipelineError(
            f"train.devices is {device_count}, but the number of {accelerator} devices on this "
            f"machine is {available_count}."
        )
    if accelerator == "mps" and machine_count > 1:
        raise PipelineError(
            f"train.machines is {machine_count}, so train.device must be cuda or cpu, not mps."
        )
    return DeviceConfig(accelerator, precision, device_count, machine_count, compile)


def limit_threads(process_count: int = 1) -> None:
    """Divide the usable cores among the processes. torch ignores a container's CPU limit."""
    core_count = min(torch.get_num_threads(), count_usable_cores())
    torch.set_num_threads(max(1, core_count // process_count))


@contextmanager
def allow_tf32(device: DeviceConfig) -> Iterator[None]:
    """Under mixed precision on CUDA, let the remaining fp32 matrix products (Muon's) use TF32."""
    previous_precision = torch.get_float32_matmul_precision()
    if device.accelerator == "cuda" and device.precision != FP32_PRECISION:
        torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous_precision)


def _select_fastest_precision(accelerator: str) -> str:
    if accelerator == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return "bf16-mixed" if has_bf16 else "16-mixed"
    # Every CPU with AMX also has AVX-512 BF16. Other CPUs emulate bf16 slowly.
    if accelerator == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return "bf16-mixed"
    return FP32_PRECISION


def _check_distributed_support(recipe: Recipe, process_count: int) -> None:
    if recipe.is_frozen or recipe.training.optimiser == "adaptive":
        reason = "trains only a head" if recipe.is_frozen else "uses the adaptive optimizer"
        raise PipelineError(
            f"This recipe {reason}, so it must run in one process. Set train.devices and "
            "train.machines to 1."
        )
    min_batch_size = 2 * process_count  # batch norm needs two images in each process
    if int(recipe.training.batch_size) < min_batch_size:
        raise PipelineError(
            f"Each batch is divided among {process_count} processes, so train.batch_size must be "
            f"at least {min_batch_size}, got {recipe.training.batch_size}."
        )
