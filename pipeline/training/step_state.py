"""Snapshots of the state that a training step changes, for checking a captured step."""

import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn


class TensorSnapshot:
    """The values of `tensors`, and the state of the default generator of `device`."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self._tensors = [tensor.detach() for tensor in tensors]
        self._values = [tensor.clone() for tensor in self._tensors]
        if device.type == "cuda":
            self._generator = torch.cuda.default_generators[device.index]
        else:
            self._generator = torch.default_generator
        self._generator_state = self._generator.get_state()

    def restore_values(self) -> None:
        for tensor, value in zip(self._tensors, self._values, strict=True):
            tensor.copy_(value)
        self._generator.set_state(self._generator_state)


def get_host_state(network: nn.Module, device: torch.device) -> dict[str, object]:
    """Return Python-side state by description. A graph replay would not update any of it."""
    state: dict[str, object] = {
        "the state of Python's random module": random.getstate(),
        "the state of numpy.random": [np.asarray(part).tobytes() for part in np.random.get_state()],
    }
    if device.type != "cpu":
        state["the state of torch's CPU generator"] = torch.get_rng_state().numpy().tobytes()
    for module in network.modules():
        attributes = vars(module) | dict(module.named_buffers(recurse=False))
        for name, value in attributes.items():
            description = f"{type(module).__name__}.{name}"
            if isinstance(value, Tensor):
                value = value.data_ptr()
            elif isinstance(value, list):
                value = len(value)
            elif not isinstance(value, int | float | str):
                continue
            previous_values = state.get(description, ())
            state[description] = (previous_values, value)  # modules of one class share the key
    return state
