"""Full-batch gradient descent with momentum and an adaptive learning rate (MATLAB's traingdx)."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

LR_INCREASE_FACTOR = 1.05
LR_DECREASE_FACTOR = 0.7
MAX_LOSS_RATIO = 1.04  # an update that raises the loss by more than this is rejected


class AdaptiveDescent(torch.optim.Optimizer):
    """Each step accepts or rejects the previous update by the new loss, then updates again."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, momentum: float) -> None:
        # The accepted loss is in the parameter group, so that checkpoints include it.
        super().__init__(parameters, {"lr": lr, "momentum": momentum, "accepted_loss": math.inf})

    @property
    def accepted_loss(self) -> float:
        return float(self.param_groups[0]["accepted_loss"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        assert closure, "AdaptiveDescent needs a closure that returns the loss"
        loss = closure()
        loss_value = float(loss.detach())
        (group,) = self.param_groups
        if not self.state:  # the first step
            group["accepted_loss"] = loss_value
            self._update_weights(momentum=0, is_accepted=True)
        elif loss_value <= MAX_LOSS_RATIO * self.accepted_loss:
            if loss_value < self.accepted_loss:
                group["lr"] *= LR_INCREASE_FACTOR
            group["accepted_loss"] = loss_value
            self._update_weights(group["momentum"], is_accepted=True)
        else:
            group["lr"] *= LR_DECREASE_FACTOR
            self.restore_accepted_weights()
            self._update_weights(momentum=0, is_accepted=False)
        return loss

    @torch.no_grad()
    def restore_accepted_weights(self) -> None:
        for weight, state in self.state.items():
            weight.copy_(state["accepted_weight"])

    @torch.no_grad()
    def _update_weights(self, momentum: float, is_accepted: bool) -> None:
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is None:
                continue
            state = self.state[weight]
            if is_accepted:
                state["accepted_weight"] = weight.clone()
                state["accepted_gradient"] = weight.grad.clone()
            descent = -group["lr"] * state["accepted_gradient"]
            state["update"] = momentum * state.get("update", 0) + (1 - momentum) * descent
            weight.add_(state["update"])
