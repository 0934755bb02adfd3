"""Combine a recipe, the user's overrides and the dataset into the training that will run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.config.recipe import Recipe
from pipeline.models.backbone import fetch_pretrained_weights

WARM_START_LR_FACTOR = 0.1  # applies when training continues from an exported model


class TrainingPlan(NamedTuple):
    recipe: Recipe  # resolved for the dataset
    start_from: Path | None  # an exported model, or the backbone's weights


def plan_training(
    recipe: Recipe,
    train_image_count: int,
    accelerator: str,
    overrides: Mapping[str, Any],
    backbone: str | None = None,
    start_from: Path | None = None,
) -> TrainingPlan:
    """Resolve the recipe, and download its backbone's weights unless `start_from` replaces them.

    `overrides` holds keyword arguments of `Recipe.resolve_for_dataset`.
    """
    if accelerator == "cuda":
        recipe = recipe.apply_gpu_overrides()
    recipe = recipe.replace_backbone(backbone)
    if start_from and is_exported_model(start_from):
        overrides = {"lr": round(recipe.training.lr * WARM_START_LR_FACTOR, 12), **overrides}
    recipe = recipe.resolve_for_dataset(train_image_count, **overrides)
    if recipe.backbone and not start_from:
        start_from = fetch_pretrained_weights(recipe.backbone.name)
    return TrainingPlan(recipe, start_from)


def is_exported_model(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"
