"""Build a recipe's optimizer and learning rate schedule."""

from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from pipeline.config.recipe import TrainingConfig
from pipeline.models.backbone import Backbone
from pipeline.training.adaptive_descent import AdaptiveDescent
from pipeline.training.muon import MuonAdam


def build_optimizer(network: nn.Module, config: TrainingConfig) -> torch.optim.Optimizer:
    backbones = (module for module in network.modules() if isinstance(module, Backbone))
    pretrained_weights = dict.fromkeys(
        weight for backbone in backbones for weight in backbone.parameters()
    )
    new_weights = [weight for weight in network.parameters() if weight not in pretrained_weights]
    groups: list[dict[str, Any]] = [{"params": new_weights}]
    if pretrained_weights:  # without weight decay, which would erode the pretrained features
        backbone_lr = config.lr * config.backbone_lr_ratio
        groups.append({"params": list(pretrained_weights), "lr": backbone_lr, "weight_decay": 0})
    match config.optimiser:
        case "muon":
            return MuonAdam(network, config)
        case "adaptive":
            return AdaptiveDescent(new_weights, config.lr, config.momentum)
        case "sgd":
            fused = not new_weights[0].is_cpu  # saves kernel launches on a GPU
            return torch.optim.SGD(
                groups, config.lr, config.momentum, weight_decay=config.weight_decay, fused=fused
            )
        case "adam":
            betas = (config.momentum, 0.999)
            return torch.optim.Adam(
                groups, config.lr, betas, weight_decay=config.weight_decay, fused=True
            )


def build_schedule(
    optimizer: torch.optim.Optimizer, config: TrainingConfig, step_count: int, steps_per_epoch: int
) -> LambdaLR:
    warmup_steps = config.warmup * step_count

    def compute_lr_factor(step: int) -> float:
        if step < warmup_steps:
            return (step + 1) / (warmup_steps + 1)
        match config.schedule:
            case "linear":
                return (step_count - step) / (step_count - warmup_steps)
            case "step":
                return config.drop_to ** (step // steps_per_epoch // config.drop_every)
            case "constant":
                return 1

    return LambdaLR(optimizer, compute_lr_factor)
