"""Stop when the validation loss no longer improves, and restore the best weights."""

import math
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from torch import nn


@dataclass
class EarlyStopping:
    """Unlike Lightning's callback, this keeps the best weights without writing a checkpoint."""

    patience: int  # validations without improvement
    best_loss: float = math.inf
    validations_since_best: int = 0
    best_weights: dict[str, Any] = field(default_factory=dict)

    @property
    def should_stop(self) -> bool:
        return self.validations_since_best >= self.patience

    def record_validation(self, loss: float, network: nn.Module) -> None:
        self.validations_since_best += 1
        if loss < self.best_loss:
            self.best_loss = loss
            self.validations_since_best = 0
            self.best_weights = deepcopy(network.state_dict())

    def restore_best_weights(self, network: nn.Module) -> None:
        if self.validations_since_best:
            network.load_state_dict(self.best_weights)
