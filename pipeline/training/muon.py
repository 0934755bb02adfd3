"""Muon (Jordan et al., 2024) for convolution filters, and Adam for all other parameters."""

from collections import defaultdict
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.config.recipe import TrainingConfig

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 3


class MuonAdam(torch.optim.Adam):
    """A single optimizer, as Lightning's automatic optimization requires.

    torch.optim.Muon cannot be used, because it rejects 4-D weights.
    """

    def __init__(self, network: nn.Module, config: TrainingConfig) -> None:
        weights = list(network.parameters())
        filters = [weight for weight in weights if weight.ndim == 4]
        dense_weights = [weight for weight in weights if weight.ndim == 2]
        other_weights = [weight for weight in weights if weight.ndim not in (2, 4)]
        dense_lr_ratio = config.dense_lr_ratio or config.adam_lr_ratio
        groups: list[dict[str, Any]] = [
            {"params": filters, "lr": config.lr},
            {"params": dense_weights, "lr": config.lr * dense_lr_ratio},
            {"params": other_weights, "lr": config.lr * config.adam_lr_ratio},
        ]
        super().__init__(groups, betas=(0.8, 0.95), fused=True)
        # In fp16 the gradient scaler must skip an overflowed step, as the Muon update would not.
        self._step_supports_amp_scaling = False
        self.config = config

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        filter_group = self.param_groups[0]
        # A filter has no gradient if it is frozen, or unused in a custom module.
        filters = [weight for weight in filter_group["params"] if weight.grad is not None]
        if filters:
            self._update_filters(filters, filter_group["lr"])
        super().step()
        return loss

    @torch.no_grad()
    def _update_filters(self, filters: list[Any], lr: float | Tensor) -> None:
        for weight in filters:
            state = self.state[weight]
            if not state:  # Adam.load_state_dict expects `step` in every state
                state.update(velocity=torch.zeros_like(weight), step=torch.tensor(0.0))
        gradients = [weight.grad for weight in filters]
        velocities = [self.state[weight]["velocity"] for weight in filters]
        torch._foreach_mul_(velocities, self.config.momentum)
        torch._foreach_add_(velocities, gradients)
        torch._foreach_add_(gradients, velocities, alpha=self.config.momentum)  # Nesterov momentum
        if self.config.weight_decay:
            torch._foreach_mul_(filters, 1 - lr * self.config.weight_decay)
        updates = orthogonalize_gradients(gradients)
        if isinstance(lr, Tensor):  # in a CUDA graph; `alpha` accepts only a host value
            torch._foreach_sub_(filters, torch._foreach_mul(updates, lr))
        else:
            torch._foreach_add_(filters, updates, alpha=-lr)
        for weight in filters:
            if self.config.renormalise:
                weight.mul_(len(weight) ** 0.5 / weight.norm().clamp(min=1e-12))
            weight.grad = None  # so that Adam skips this weight


def orthogonalize_gradients(gradients: list[Tensor]) -> list[Tensor]:
    """Push the singular values of each gradient, as a matrix with one row per filter, toward 1.

    Gradients with the same filter count are processed as one batch.
    """
    matrices = [gradient.permute(0, 2, 3, 1).flatten(1) for gradient in gradients]
    indices_by_filter_count = defaultdict(list)
    for index, matrix in enumerate(matrices):
        indices_by_filter_count[len(matrix)].append(index)
    updates = list(gradients)
    for indices in indices_by_filter_count.values():
        grams = torch.stack([matrices[index] @ matrices[index].T for index in indices])
        for index, transform in zip(indices, _compute_newton_schulz_transforms(grams), strict=True):
            channels_last_shape = gradients[index].permute(0, 2, 3, 1).shape
            update = (transform @ matrices[index]).view(channels_last_shape)
            updates[index] = update.permute(0, 3, 1, 2)
    return updates


def _compute_newton_schulz_transforms(grams: Tensor) -> Tensor:
    """Return, for each Gram matrix XXᵀ, the matrix P for which PX is the orthogonalized X.

    Each iteration multiplies X by a polynomial in XXᵀ, so only that small matrix is needed.
    """
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    squared_norms = grams.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-14
    grams = grams / squared_norms
    factors: list[Tensor] = []
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        if factors:
            grams = factors[-1] @ grams @ factors[-1]
        factor = torch.baddbmm(grams, grams, grams, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        factors.append(factor)
    return reduce(torch.bmm, factors) * squared_norms.rsqrt()
