"""The schema of a recipe's `input` section, the only section that the preprocess stage reads."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from pipeline.config.validation import StrictModel, read_yaml, validate_config
from pipeline.images.spec import FitMode, InkStep


class RecipeInput(StrictModel):
    size: Annotated[int, Field(ge=8, le=1024)]  # the image height and width in pixels
    channels: Literal[1, 3]
    fit: FitMode | None = None  # by default, the data source's fit mode
    ink: list[InkStep] = Field(default_factory=list)  # optional ink preprocessing steps


class _InputOnlyRecipe(StrictModel):
    input: RecipeInput


def load_recipe_input(path: Path) -> RecipeInput:
    recipe = read_yaml(path)
    if isinstance(recipe, dict):
        recipe = {key: value for key, value in recipe.items() if key == "input"}
    return validate_config(_InputOnlyRecipe, recipe, path).input
