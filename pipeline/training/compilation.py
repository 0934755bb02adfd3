"""Apply torch.compile when the remaining training is long enough to repay the compilation."""

import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from pipeline.training.device import DeviceConfig

TIMING_START_STEP = 10
TIMING_END_STEP = 40
MIN_REMAINING_SECONDS = 900  # compilation takes a minute or two


class AutoCompiler:
    """Holds the network's forward function, and compiles it on request or by the step time."""

    def __init__(self, network: nn.Module, device: DeviceConfig) -> None:
        self.forward: Callable[[Tensor], Tensor] = network
        self._is_automatic = device.compile is None and device.accelerator == "cuda"
        self._step_count = 0
        self._start_time = 0.0
        if device.compile:
            self._compile_network()

    def count_step(self, remaining_steps: int) -> bool:
        """Return whether this call replaced `forward` with its compiled version."""
        self._step_count += 1
        if self._is_automatic and self._step_count == TIMING_START_STEP:
            self._start_time = _get_synchronized_time()
        if self._is_automatic and self._step_count == TIMING_END_STEP:
            elapsed_seconds = _get_synchronized_time() - self._start_time
            step_seconds = elapsed_seconds / (TIMING_END_STEP - TIMING_START_STEP)
            if step_seconds * remaining_steps > MIN_REMAINING_SECONDS:
                self._compile_network()
                return True
        return False

    def _compile_network(self) -> None:
        torch._dynamo.config.suppress_errors = True  # run eagerly if no C compiler is installed
        torch.backends.cudnn.benchmark = True
        self.forward = torch.compile(self.forward, dynamic=False)


def _get_synchronized_time() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()
